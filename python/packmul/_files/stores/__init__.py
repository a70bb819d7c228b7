"""Kinds of file that hold named tensors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Tensors: TypeAlias = dict[str, NDArray[Any]]

# Each view of a file holds it open, and a file may have thousands of small tensors.
_LARGEST_COPIED = 8 << 20


@dataclass(frozen=True)
class Stored:
    """Where a tensor lies."""

    path: Path
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    blocks: str | None = None  # the name of their type, if its bytes are blocks of packed values

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Store:
    """Some files' tensors, by name. Each kind of file has a subclass that reads its headers."""

    # The tool whose names they have, where the kind of file tells.
    tool: ClassVar[str | None] = None

    def __init__(self) -> None:
        self.tensors: dict[str, Stored] = {}

    def add(self, name: str, stored: Stored) -> None:
        if name in self.tensors:
            raise ValueError(f"{name} is in both {self.tensors[name].path} and {stored.path}")
        self.tensors[name] = stored

    def read(self, name: str, part: slice | None = None) -> NDArray[Any]:
        """A tensor, or a slice of its first axis. A large one is a read-only view of the file."""
        stored = self.tensors[name]
        if part is not None:
            begin, end, _ = part.indices(stored.shape[0])
            skipped = begin * math.prod(stored.shape[1:]) * stored.dtype.itemsize
            stored = replace(
                stored, start=stored.start + skipped, shape=(end - begin, *stored.shape[1:])
            )
        if stored.nbytes > _LARGEST_COPIED:
            data = np.asarray(np.memmap(stored.path, np.uint8, "r", stored.start, stored.nbytes))
        else:
            data = np.fromfile(stored.path, np.uint8, stored.nbytes, offset=stored.start)
        return data.view(stored.dtype).reshape(stored.shape)


class Writer(Protocol):
    nbytes: int

    def add(self, tensors: Mapping[str, NDArray[Any]]) -> None: ...

    def finish(self, config: Mapping[str, Any], source: Path) -> None:
        """`source` is the folder that has the tokenizer and the like."""
