"""Taking an array of any front as one of another."""

from typing import Any

from numpy.typing import NDArray

from packmul import _dtypes
from packmul._fronts import NUMPY, front_of, torch_front
from packmul._fronts.interface import Array as Array
from packmul._fronts.interface import Front


def as_numpy(array: object, what: str) -> NDArray[Any]:
    """A NumPy view of any array on the CPU. `what` names it in errors."""
    return front_of(array).to_numpy(array, what)


def as_own(front: Front, array: Array, what: str) -> Array:
    """An argument may come as another kind of array than the one that chose the front."""
    return array if front.owns(array) else front.from_numpy(as_numpy(array, what))


def as_tensor(array: Array) -> Array:
    return as_own(torch_front(), array, "an argument")


def as_own_indices(front: Front, array: Array, what: str) -> Array:
    """Indices may also be a list."""
    listed = isinstance(array, (list, tuple, int))
    return front.from_integers(array) if listed else as_own(front, array, what)


def as_integers(array: object, what: str) -> NDArray[Any]:
    return _dtypes.integers(as_own_indices(NUMPY, array, what), what)


def to_core(array: object, what: str) -> NDArray[Any]:
    return _dtypes.to_core(as_numpy(array, what), what)
