"""Writing a GGUF file, whose header can be written only once all its tensors are known."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packmul._files.file_destination import RESULT
from packmul._files.stores import Stored


class FileWriter:
    """Tensors wait in a file of `folder`."""

    def __init__(
        self, folder: Path, blocks: Mapping[str, str], metadata: Callable[[], Mapping[str, Any]]
    ) -> None:
        """`blocks` has the type of each packed tensor by the time that it is added."""
        self._folder, self._blocks, self._metadata = folder, blocks, metadata
        self._waiting = folder / "tensors"
        self._tensors: dict[str, Stored] = {}
        self.nbytes = 0

    def add(self, tensors: Mapping[str, NDArray[Any]]) -> None:
        with self._waiting.open("ab") as file:
            for name, tensor in tensors.items():
                self._tensors[name] = Stored(self._waiting, self.nbytes, tensor.shape, tensor.dtype)
                self.nbytes += file.write(np.ascontiguousarray(tensor).view(np.uint8).data)

    def finish(self, config: Mapping[str, Any], source: Path) -> None:
        import gguf

        metadata = dict(self._metadata())
        writer = gguf.GGUFWriter(self._folder / RESULT, metadata.pop("general.architecture"))
        value_types = gguf.GGUFValueType
        for key, value in metadata.items():
            own = value_types.UINT32 if type(value) is int else value_types.get_type(value)
            writer.add_key_value(key, value, own)
        floats = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
        for name, stored in self._tensors.items():
            kind = gguf.GGMLQuantizationType[self._blocks.get(name) or floats[stored.dtype.name]]
            writer.add_tensor_info(name, stored.shape, stored.dtype, stored.nbytes, kind)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for stored in self._tensors.values():
                writer.write_tensor_data(
                    np.memmap(stored.path, np.uint8, "r", stored.start, stored.nbytes)
                )
        finally:
            writer.close()
