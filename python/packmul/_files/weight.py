from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Weight:
    """One parameter of a model, which may be stored as several tensors."""

    name: str
    keys: tuple[str, ...]  # of the stored tensors
    # Gives a QuantizedTensor if it is packed, and otherwise an array. Given a slice of the first
    # axis, it reads only that.
    load: Callable[..., Any]
    shape: tuple[int, ...] = ()  # these two are unknown until a packed weight is loaded
    dtype: np.dtype[Any] | None = None
    rearranged: bool = False  # from the stored floats, by fusing or transposing
    # For a packed weight: its shape if slabs of it can be read and joined, and otherwise ().
    sliced_shape: Callable[[], tuple[int, ...]] = tuple

    @property
    def packed(self) -> bool:
        return self.dtype is None
