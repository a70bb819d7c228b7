"""Handing NumPy, PyTorch and DLPack arrays to the C++ library, and taking its results back."""

import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from packmul import _core
from packmul._dtypes import RAW_BFLOAT16, named

Array: TypeAlias = Any  # a NumPy array or a torch tensor, which can't be named without torch

FLOAT_NAMES = ("float32", "float16", "bfloat16")
_FLOAT32 = np.dtype(np.float32)
_USABLE = frozenset(np.dtype(name) for name in ("f4", "f2", "f8", "u1", "i1", "u4", "i4", "i8"))


def is_torch(array: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def is_on_gpu(array: Any) -> bool:
    """Or anywhere else but the CPU."""
    return is_torch(array) and not array.is_cpu


def as_numpy(array: object, what: str) -> NDArray[Any]:
    """A NumPy view of any array on the CPU. `what` names it in errors."""
    if isinstance(array, np.ndarray):
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
    if is_torch(array):
        from packmul._torch.arrays import to_numpy

        return to_numpy(array, what)
    if isinstance(array, np.generic):
        return np.asarray(array)
    if hasattr(array, "__dlpack__"):
        return np.asarray(from_core(_core.view_as_numpy(array)))
    raise TypeError(f"{what} must be a NumPy, PyTorch or DLPack array, not {type(array).__name__}")


def as_integers(array: object, what: str) -> NDArray[Any]:
    """Like `as_numpy`, for indices, which may be a list or of any integer type."""
    if isinstance(array, (list, tuple, int)):
        array = np.asarray(array, dtype=None if np.size(array) else np.int64)
    values = as_numpy(array, what)
    if values.dtype.kind not in "iu":
        raise TypeError(f"{what} must be integers, not {values.dtype}")
    return values.astype(np.int64, copy=False)


def to_core(array: object, what: str) -> NDArray[Any]:
    if type(array) is np.ndarray and array.dtype is _FLOAT32 and array.flags.c_contiguous:
        return array  # the usual case, in a fraction of the time
    values = as_numpy(array, what)
    if values.dtype not in _USABLE:
        if values.dtype != RAW_BFLOAT16 and values.dtype.type.__name__ != "bfloat16":
            raise TypeError(f"{what} can't be an array of {values.dtype}")
        values = values.view(np.uint16)
    return values if values.flags.c_contiguous else values.copy()


def from_core(array: NDArray[Any], as_torch: bool = False) -> Array:
    values = array.view(named("bfloat16")) if array.dtype == np.uint16 else array
    if as_torch:
        from packmul._torch.arrays import from_numpy

        return from_numpy(values)
    return values


def float_name(dtype: object, what: str) -> str:
    """The name of a NumPy or PyTorch float type that weights can have."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in FLOAT_NAMES:
        raise TypeError(f"{what} must be float32, float16 or bfloat16, not {name}")
    return name
