"""A front runs the public functions on one library's arrays. To add one, add a row here."""

import sys

from packmul._fronts import numpy as _numpy
from packmul._fronts.interface import Front

NUMPY: Front = _numpy


def torch_front() -> Front:
    import packmul._fronts.torch.front as front  # several times quicker than the form with `from`

    return front


def jax_front() -> Front:
    from packmul._fronts.jax import front

    return front


# A library, the name of its array type, and what imports its front.
# JAX's arrays that have values go to NumPy's, as DLPack arrays. `packmul.jax` traces them first.
_FRONTS = (("torch", "Tensor", torch_front), ("jax.core", "Tracer", jax_front))


def front_of(array: object) -> Front:
    """NumPy's takes whatever no other does. No library is imported just to ask."""
    for library, kind, load in _FRONTS:
        module = sys.modules.get(library)
        if module is not None and isinstance(array, getattr(module, kind)):
            return load()
    return NUMPY
