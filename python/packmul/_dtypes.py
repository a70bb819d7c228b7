"""Types by name, and NumPy arrays in the types that the C++ library takes."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

FLOAT_NAMES = ("float32", "float16", "bfloat16")
# The bits of a bfloat16, for arrays that are only handed on to C++.
RAW_BFLOAT16 = np.dtype([("bfloat16", np.uint16)])

_FLOAT32 = np.dtype(np.float32)
_USABLE = frozenset(np.dtype(name) for name in ("f4", "f2", "f8", "u1", "i1", "u4", "i4", "i8"))


@functools.cache
def named(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # noqa: F401  (it can take a second, so it waits until needed)
    return np.dtype(name)


def float_name(dtype: object, what: str) -> str:
    """The name of a NumPy or PyTorch float type that weights can have."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in FLOAT_NAMES:
        raise TypeError(f"{what} must be float32, float16 or bfloat16, not {name}")
    return name


def integers(values: NDArray[Any], what: str) -> NDArray[Any]:
    if values.dtype.kind not in "iu":
        raise TypeError(f"{what} must be integers, not {values.dtype}")
    return values.astype(np.int64, copy=False)


def to_core(values: NDArray[Any], what: str) -> NDArray[Any]:
    """Contiguous, with bfloat16 as uint16."""
    if values.dtype is not _FLOAT32 and values.dtype not in _USABLE:
        if values.dtype != RAW_BFLOAT16 and values.dtype.type.__name__ != "bfloat16":
            raise TypeError(f"{what} can't be an array of {values.dtype}")
        values = values.view(np.uint16)
    return values if values.flags.c_contiguous else values.copy()


def from_core(array: NDArray[Any]) -> NDArray[Any]:
    return array.view(named("bfloat16")) if array.dtype == np.uint16 else array
