"""Reading and writing sharded safetensors."""

import contextlib
import json
import math
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from packmul._dtypes import RAW_BFLOAT16, named
from packmul._files import side_files
from packmul._files.folder import CONFIG, INDEX, LARGEST_JSON, write_json
from packmul._files.stores import Store, Stored

# A shard is held in memory until it is written.
SHARD_BYTES = 512 << 20

_MOST_AXES = 32

_TYPES = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint"}
_FLOAT8 = {"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"}


class SafetensorsStore(Store):
    def __init__(self, paths: Iterable[Path], raw: bool = False) -> None:
        super().__init__()
        for path in paths:
            for name, stored in _read_header(path, raw).items():
                self.add(name, stored)


def _read_header(path: Path, raw: bool) -> dict[str, Stored]:
    """The library checks the file. It can only copy tensors out, so their places are read here."""
    try:
        # The library calls a file missing when it may not be read.
        with path.open("rb"), safe_open(path, framework="np"):
            pass
    except SafetensorError as error:
        raise ValueError(
            f"{path} is damaged or is not a safetensors file: {_cause(path, error)}"
        ) from None
    start, entries = _parse_header(path)
    tensors = {}
    for name, entry in entries.items():
        if len(entry["shape"]) > _MOST_AXES or math.prod(n or 1 for n in entry["shape"]) >> 56:
            raise ValueError(f"{path}: {name} has the absurd shape {entry['shape'][:_MOST_AXES]}")
        code = entry["dtype"]
        dtype = RAW_BFLOAT16 if raw and code == "BF16" else _dtype(code, f"{path}: {name}")
        tensors[name] = Stored(path, start + entry["data_offsets"][0], tuple(entry["shape"]), dtype)
    return tensors


def _parse_header(path: Path) -> tuple[int, dict[str, Any]]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(min(length, LARGEST_JSON)))
    entries.pop("__metadata__", None)
    return 8 + length, entries


def _cause(path: Path, error: SafetensorError) -> str:
    """The library's errors name no tensor."""
    with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        start, entries = _parse_header(path)
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            begin, end = entry["data_offsets"]
            if start + end > path.stat().st_size:
                return f"it ends before {name} does"
            shape = [int(length) for length in entry["shape"][:_MOST_AXES]]
            if math.prod(shape) * _dtype(entry["dtype"], name).itemsize != end - begin:
                return f"{name} has {end - begin} bytes, which its shape {shape} does not fit"
    return str(error)


def _dtype(code: str, what: str) -> np.dtype[Any]:
    if code == "BOOL":
        return np.dtype(bool)
    if code in _FLOAT8:
        return named(_FLOAT8[code])
    kind = code.rstrip("0123456789")
    if kind not in _TYPES or code in ("F4", "F6", "F8"):
        raise ValueError(f"{what} has the type {code}, which packmul does not read")
    return named(_TYPES[kind] + code.removeprefix(kind))


class ShardWriter:
    """Writes tensors as they come, into files named as Transformers and mlx-lm expect."""

    def __init__(
        self,
        folder: Path,
        framework: str,
        always_indexed: bool = False,
        shard_bytes: int = SHARD_BYTES,
    ) -> None:
        self._always_indexed = always_indexed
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
        if size > self._shard_bytes:  # it need not wait in memory while the next is made
            self._flush()

    def finish(self, config: Mapping[str, Any], source: Path) -> None:
        if self._pending or not self._shards:
            self._flush()
        count = len(self._shards)
        weight_map: dict[str, str] = {}
        for i, names in enumerate(self._shards):
            file = (
                f"model-{i + 1:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"
            )
            (self._folder / f"{i}.shard").rename(self._folder / file)
            weight_map |= dict.fromkeys(names, file)
        if count > 1 or self._always_indexed:
            index = {"metadata": {"total_size": self.nbytes}, "weight_map": weight_map}
            write_json(self._folder / INDEX, index)
        write_json(self._folder / CONFIG, dict(config))
        for name in side_files.of(source):
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, self._folder / name)

    def _flush(self) -> None:
        path = self._folder / f"{len(self._shards)}.shard"
        try:
            save_file(self._pending, path, metadata={"format": self._framework})
        except SafetensorError as error:
            raise OSError(f"can't write the weights to {self._folder}: {error}") from None
        path.chmod(self._folder.stat().st_mode & 0o666)  # safetensors makes it private
        self._shards.append(list(self._pending))
        self._pending, self._written = {}, self.nbytes
