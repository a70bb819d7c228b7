"""Reading GGUF files, which are not trusted.

The `gguf` package's own reader believes every count, and makes several arrays for each token of a
vocabulary: some ten seconds and 650 MB for Llama 3's. So the header is walked here.
"""

import functools
import mmap
import os
import re
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from packmul._dtypes import RAW_BFLOAT16, named
from packmul._files.stores import Store, Stored

MOST_TENSORS = 65536
MOST_KEYS = 65536
MOST_STRINGS = 4_000_000  # in all the lists of a file
LARGEST_HEADER = 256_000_000

_MAGIC = b"GGUF"
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_SPLIT = re.compile(r"(.*)-\d{5}-of-\d{5}(\.gguf)")


@dataclass(frozen=True)
class Header:
    metadata: Mapping[str, Any]  # lists of numbers are arrays
    tensors: Mapping[str, Stored]


class GgufStore(Store):
    tool: ClassVar[str | None] = "gguf"

    def __init__(self, paths: Iterable[Path], raw: bool = False) -> None:
        super().__init__()
        for path in paths:
            for name, stored in read_header(path).tensors.items():
                if raw and stored.dtype.name == "bfloat16":
                    stored = Stored(path, stored.start, stored.shape, RAW_BFLOAT16)
                self.add(name, stored)


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def parts_of(path: Path) -> list[Path]:
    """All the files of a model, from the first, given any."""
    count = read_header(path).metadata.get("split.count", 1)
    if type(count) is not int or not 0 <= count < 100_000:
        raise ValueError(f"{path}: split.count must be a count of files, not {count!r}")
    if count <= 1:
        return [path]
    if not (found := _SPLIT.fullmatch(path.name)):
        raise ValueError(
            f"{path} is one of {count} parts, so its name must end like -00001-of-{count:05}.gguf"
        )
    parts, tensors = [], 0
    for index in range(count):
        parts.append(path.with_name(f"{found[1]}-{index + 1:05}-of-{count:05}{found[2]}"))
        if not parts[-1].is_file():
            raise FileNotFoundError(f"{parts[-1]}, a part of the model, is missing")
        header = read_header(parts[-1])
        if header.metadata.get("split.no") != index:
            raise ValueError(f"{parts[-1]} says that it is another part than number {index + 1}")
        tensors += len(header.tensors)
    if (expected := header.metadata.get("split.tensors.count", tensors)) != tensors:
        raise ValueError(f"{path}: its parts have {tensors} tensors, but should have {expected}")
    return parts


def read_header(path: Path) -> Header:
    status = path.stat()
    return _read_header(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@functools.lru_cache(maxsize=1)  # opening a model asks for it several times
def _read_header(path: Path, *_: int) -> Header:
    if not is_gguf(path):
        raise ValueError(f"{path} is not a GGUF file")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            return _Cursor(path, data, os.fstat(file.fileno()).st_size).header()
        except ValueError as error:
            raise ValueError(f"{path} is damaged or unreadable: {error}") from None


class _Cursor:
    def __init__(self, path: Path, data: mmap.mmap, size: int) -> None:
        self._path, self._data, self._size = path, data, size
        self._at, self._strings, self._within = len(_MAGIC), 0, "its header"

    def header(self) -> Header:
        version = self._number("I")
        if version not in (2, 3):
            raise ValueError(
                "it is big-endian"
                if version and not version & 0xFFFF
                else f"it has GGUF version {version}, and only 2 and 3 are read"
            )
        tensors = self._count("tensors", MOST_TENSORS)
        metadata: dict[str, Any] = {}
        for _ in range(self._count("keys", MOST_KEYS)):
            key = self._name(metadata)
            metadata[key] = self._value(self._number("I"))
        entries: dict[str, tuple[tuple[int, ...], int, int]] = {}
        for _ in range(tensors):
            name = self._name(entries)
            if not 1 <= (rank := self._number("I")) <= 4:
                raise ValueError(f"{name} has {rank} axes")
            shape = tuple(self._number("Q") for _ in range(rank))[::-1]
            entries[name] = shape, self._number("I"), self._number("Q")
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise ValueError(f"general.alignment must be a power of two, not {alignment!r:.100}")
        start = self._at + -self._at % alignment
        stored = {name: self._stored(name, start, *entry) for name, entry in entries.items()}
        end = start
        for name, each in sorted(stored.items(), key=lambda item: item[1].start):
            if each.start < end:
                raise ValueError(f"{name} overlaps another tensor")
            if (end := each.start + each.nbytes) > self._size:
                raise ValueError(f"it ends before {name} does")
        return Header(metadata, stored)

    def _stored(self, name: str, start: int, shape: tuple[int, ...], code: int, at: int) -> Stored:
        import gguf

        if 0 in shape:
            raise ValueError(f"{name} has the empty shape {shape}")
        if code not in gguf.GGML_QUANT_SIZES:
            raise ValueError(f"{name} has ggml's type number {code}, which is not known")
        kind = gguf.GGMLQuantizationType(code)
        if kind.name in _FLOATS:
            return Stored(self._path, start + at, shape, named(_FLOATS[kind.name]))
        values, size = gguf.GGML_QUANT_SIZES[kind]
        if shape[-1] % values:
            raise ValueError(
                f"the rows of {name}, of shape {shape}, are not whole {kind.name} blocks"
            )
        shape = (*shape[:-1], shape[-1] // values * size)
        return Stored(self._path, start + at, shape, np.dtype(np.uint8), kind.name)

    def _take(self, count: int) -> bytes:
        end = self._at + count
        if end > self._size:
            raise ValueError(f"it ends within {self._within}")
        if end > LARGEST_HEADER:
            raise ValueError(f"its header is over the limit of {LARGEST_HEADER:,} bytes")
        self._at = end
        return self._data[end - count : end]

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(code)))[0]

    def _count(self, what: str, most: int) -> int:
        if (count := int(self._number("Q"))) > most:
            raise ValueError(f"it counts {count:,} {what}, but the limit is {most:,}")
        return count

    def _text(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _name(self, taken: Mapping[str, Any]) -> str:
        if len(name := self._text()) > 1000:
            raise ValueError(f"it has a name of {len(name):,} characters")
        if name in taken:
            raise ValueError(f"it has {name} twice")
        self._within = name
        return name

    def _value(self, kind: int) -> Any:
        if kind == _ARRAY:
            return self._list(self._number("I"))
        return self._text() if kind == _STRING else self._number(self._code(kind))

    def _list(self, kind: int) -> Any:
        if kind == _STRING:
            count = self._count(f"strings in {self._within}", MOST_STRINGS - self._strings)
            self._strings += count
            return [self._text() for _ in range(count)]
        dtype = np.dtype(f"<{self._code(kind)}")
        return np.frombuffer(self._take(self._number("Q") * dtype.itemsize), dtype)

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise ValueError(f"{self._within} has a value of type {kind}, which is not read")
        return _NUMBERS[kind]
