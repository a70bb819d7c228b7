"""The MXFP4 experts of gpt-oss."""

from collections.abc import Iterator

from packmul._files.reader import Entry, UnrecordedReader, present, stems
from packmul._files.stores import Store


class GptOssReader(UnrecordedReader):
    method = "mxfp4"
    title = "gpt-oss MXFP4"
    layout = "gpt_oss"

    def entries(self, store: Store) -> Iterator[Entry]:
        for name in stems(store, "_blocks", "_scales"):
            keys = {part: f"{name}_{part}" for part in ("blocks", "scales")}
            yield Entry(name, present(store, keys), {"group_size": 32})
