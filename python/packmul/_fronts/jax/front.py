"""The names that `Front` asks for."""

import operator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from packmul._dtypes import named as dtype_named
from packmul._fronts.jax.grouped import gmm, tgmm
from packmul._fronts.jax.ops import dequantize, embedding, fake_quantize, linear, matmul, quantize

__all__ = [
    "dequantize",
    "dtype_named",
    "embedding",
    "fake_quantize",
    "from_integers",
    "from_numpy",
    "gmm",
    "index",
    "is_on_host",
    "linear",
    "matmul",
    "moved",
    "owns",
    "plan",
    "quantize",
    "tgmm",
    "to_numpy",
]


def owns(array: object) -> bool:
    return isinstance(array, jax.Array)


def is_on_host(array: object) -> bool:
    return False


def from_numpy(array: NDArray[Any]) -> jax.Array:
    return jnp.asarray(array)


def from_integers(numbers: Any) -> jax.Array:
    made = jnp.asarray(numbers)
    return made if made.size else made.astype(np.int32)


def index(number: Any) -> Any:
    return number if isinstance(number, jax.core.Tracer) else operator.index(number)


def to_numpy(array: object, what: str) -> NoReturn:
    raise TypeError(f"{what} is being traced by JAX, so it has no values here; use packmul.jax")


def moved(array: object, device: object) -> NoReturn:
    to_numpy(array, "the packed weight")


def plan(storage: object, spec: str, rows: int, dtype: str, precision: str, op: str) -> NoReturn:
    to_numpy(storage, "plan: q")
