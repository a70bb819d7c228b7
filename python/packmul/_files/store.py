"""Reading and writing sharded safetensors."""

import contextlib
import math
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from packmul._files.folder import INDEX, write_json

# A shard is held in memory until it is written.
SHARD_BYTES = 512 << 20

_TYPES = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint"}


@dataclass(frozen=True)
class Stored:
    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Store:
    """The tensors of some safetensors files, by name."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.tensors: dict[str, Stored] = {}
        for path in paths:
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118 (it is no dict)
                    if name in self.tensors:
                        raise ValueError(f"{name} is in both {self.tensors[name].path} and {path}")
                    header = file.get_slice(name)
                    dtype = _dtype(header.get_dtype(), f"{path}: {name}")
                    self.tensors[name] = Stored(path, tuple(header.get_shape()), dtype)

    def read(self, name: str, part: slice | None = None) -> NDArray[Any]:
        """A tensor, or a slice of its first axis."""
        # The file is mapped anew each time, so that the pages of earlier tensors are let go.
        with _opened(self.tensors[name].path) as file:
            tensor: NDArray[Any] = (
                file.get_tensor(name) if part is None else file.get_slice(name)[part]
            )
            return tensor


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="np") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or is not a safetensors file: {error}") from None


def _dtype(code: str, what: str) -> np.dtype[Any]:
    if code == "BOOL":
        return np.dtype(bool)
    kind = code.rstrip("0123456789")
    if kind not in _TYPES or code in ("F4", "F6", "F8"):
        raise ValueError(f"{what} has the type {code}, which packmul does not read")
    return np.dtype(_TYPES[kind] + code.removeprefix(kind))


class ShardWriter:
    """Writes tensors as they come, into files named as Transformers and mlx-lm expect."""

    def __init__(self, folder: Path, framework: str, shard_bytes: int = SHARD_BYTES) -> None:
        self._folder, self._framework, self._shard_bytes = folder, framework, shard_bytes
        self._pending: dict[str, NDArray[Any]] = {}
        self._shards: list[list[str]] = []
        self._written = 0
        self.nbytes = 0

    def add(self, tensors: Mapping[str, NDArray[Any]]) -> None:
        """The tensors go into one shard."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._pending and self.nbytes - self._written + size > self._shard_bytes:
            self._flush()
        self._pending |= {name: np.require(t, requirements="C") for name, t in tensors.items()}
        self.nbytes += size

    def finish(self) -> None:
        self._flush()
        count = len(self._shards)
        weight_map: dict[str, str] = {}
        for i, names in enumerate(self._shards):
            file = (
                f"model-{i + 1:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"
            )
            (self._folder / f"{i}.shard").rename(self._folder / file)
            weight_map |= dict.fromkeys(names, file)
        if count > 1 or self._framework == "mlx":
            index = {"metadata": {"total_size": self.nbytes}, "weight_map": weight_map}
            write_json(self._folder / INDEX, index)

    def _flush(self) -> None:
        path = self._folder / f"{len(self._shards)}.shard"
        try:
            save_file(self._pending, path, metadata={"format": self._framework})
        except SafetensorError as error:
            raise OSError(f"can't write the weights: {error}") from None
        path.chmod(self._folder.stat().st_mode & 0o666)  # safetensors makes it private
        self._shards.append(list(self._pending))
        self._pending, self._written = {}, self.nbytes


def check_destination(out: Path, source: Path | None, overwrite: bool) -> None:
    if source is not None and source.resolve().is_relative_to(out.resolve()):
        raise ValueError(f"{out} holds the input; write somewhere else")
    if not out.exists():
        return
    if not out.is_dir():
        raise FileExistsError(f"{out} exists and is not a folder")
    if any(out.iterdir()):
        if not (out / "config.json").exists():
            raise FileExistsError(f"{out} exists and holds something other than a model")
        if not overwrite:
            raise FileExistsError(f"{out} exists; give --overwrite to replace it")


@contextlib.contextmanager
def all_or_nothing(out: Path) -> Iterator[Path]:
    """A folder to fill, which replaces `out` if the block succeeds and vanishes if it does not."""
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=f".{out.name}.partial-", dir=out.parent))
    new, old = work / "new", work / "old"
    try:
        new.mkdir()
        yield new
        if out.exists():
            out.rename(old)
        new.rename(out)
    finally:
        if old.exists() and not out.exists():
            old.rename(out)
        shutil.rmtree(work, ignore_errors=True)
