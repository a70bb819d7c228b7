"""The finished parts of a long run, kept so that the same command can go on if it is killed."""

import contextlib
import hashlib
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from packmul._files import swap
from packmul._files.stores import Tensors
from packmul._files.stores.safetensors import SafetensorsStore
from packmul._tensor import QuantizedTensor, from_tensors

_BLIND = "uncalibrated"


class Journal:
    """An entry is found only by a run that was given the same facts before it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._facts = hashlib.sha256()
        self.layers_found = self.layers_added = 0

    def depends_on(self, *facts: object) -> None:
        """Entries from here on hold only for these, by their `repr`."""
        self._facts.update(repr(facts).encode(errors="backslashreplace"))

    def remember(self, name: str, make: Callable[[], Tensors]) -> Tensors:
        if (tensors := self.find(name)) is None:
            self.add(name, tensors := make())
        return tensors

    def layer(self, name: str) -> tuple[QuantizedTensor, list[int]] | None:
        """A rounded weight, and those of its matrices that had no inputs."""
        if (tensors := self.find(f"layer {name}")) is None:
            return None
        self.layers_found += 1
        blind = tensors.pop(_BLIND).tolist()
        return from_tensors("packmul", tensors), blind

    def add_layer(self, name: str, q: QuantizedTensor, blind: Sequence[int]) -> None:
        self.add(f"layer {name}", q.to_tensors() | {_BLIND: np.array(blind, np.int64)})
        self.layers_added += 1

    def find(self, name: str) -> Tensors | None:
        try:
            store = SafetensorsStore([self._path(name)])
        except (FileNotFoundError, ValueError):
            return None
        return {key: np.array(store.read(key)) for key in store.tensors}

    def add(self, name: str, tensors: Tensors) -> None:
        self._folder.mkdir(exist_ok=True)
        partial = self._folder / "partial"
        partial.unlink(missing_ok=True)
        try:
            save_file({k: np.require(v, requirements="C") for k, v in tensors.items()}, partial)
        except SafetensorError as error:
            raise OSError(f"can't write to {self._folder}: {error}") from None
        swap.sync(partial)
        partial.replace(self._path(name))

    def _path(self, name: str) -> Path:
        key = hashlib.sha256(self._facts.digest() + name.encode(errors="backslashreplace"))
        return self._folder / key.hexdigest()[:32]


@contextlib.contextmanager
def journaling(folder: Path) -> Iterator[Journal]:
    """After bad input, the folder goes unless it holds rounded layers or an earlier run's work."""
    if folder.is_symlink():
        raise FileExistsError(f"{folder} is a link; remove it")
    earlier, journal = folder.exists(), Journal(folder)
    try:
        yield journal
    except (ValueError, TypeError):
        if not (earlier or journal.layers_added):
            discard(folder)
        raise
    except KeyboardInterrupt:
        if not folder.exists():
            raise
        raise KeyboardInterrupt(f"the same command will go on from what is in {folder}") from None


def discard(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
