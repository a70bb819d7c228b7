"""Kinds of file that hold named tensors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Tensors: TypeAlias = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Stored:
    """Where a tensor lies."""

    path: Path
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Store(Protocol):
    @property
    def tensors(self) -> Mapping[str, Stored]: ...

    def read(self, name: str, part: slice | None = None) -> NDArray[Any]:
        """A tensor, or a slice of its first axis. It may be a read-only view of the file."""
