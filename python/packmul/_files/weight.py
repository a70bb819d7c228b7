import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from packmul._functions import dequantize

MIXED = "mixed"  # the `decoded_from` of a stack whose experts are not packed alike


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
    ordered: bool = False  # it may be in act-order, even if it turns out not to be
    decoded_from: str | None = None  # a packed type that we can't hold, and give as floats
    scheme: tuple[Any, ...] = ()  # its format and group size, as far as the config tells

    @property
    def packed(self) -> bool:
        return self.dtype is None

    def logical_shape(self) -> tuple[int, ...]:
        """Even if it is packed, when this may have to read it."""
        return self.sliced_shape() or self.load().shape if self.packed else self.shape

    def in_float32(self, decoded_from: str) -> "Weight":
        def load(part: slice | None = None) -> Any:
            own = self.load(part)
            return dequantize(own, np.float32) if self.packed else own.astype(np.float32)

        shape, dtype = self.logical_shape(), np.dtype(np.float32)
        return Weight(self.name, self.keys, load, shape, dtype, True, decoded_from=decoded_from)

    def less_one(self) -> "Weight":
        """For norms that a tool stores as 1 + weight. In float32, that is exact."""
        return replace(
            self,
            load=lambda part=None: self.load(part).astype(np.float32) - 1,
            dtype=np.dtype(np.float32),
            rearranged=True,
        )

    def transposed(self) -> "Weight":
        """These floats, with their last two axes swapped."""

        def load(part: slice | None = None) -> Any:
            return self.load(part).mT if len(self.shape) > 2 else self.load().T[part or ...]

        shape = (*self.shape[:-2], *self.shape[:-3:-1])
        return replace(self, load=load, shape=shape, rearranged=True)


@contextlib.contextmanager
def naming(what: object) -> Iterator[None]:
    """For code that sees only tensors, and can't say which weight they belong to."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"{what}: {error}") from None
