"""The public functions choose JAX's front for traced arrays, so tracing them is all it takes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from packmul._arrays import as_numpy
from packmul._fronts.jax import front
from packmul._jax import trees as _registered  # noqa: F401
from packmul._tensor import QuantizedTensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_INDICES = ("ids", "group_sizes")
_ARRAYS = ("w", "x", "q", "bias", "lhs", "rhs", "existing_out", *_INDICES)


def traced(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    op, names = function.__name__, tuple(inspect.signature(function).parameters)

    def run(operands: dict[str, Any], settings: tuple[tuple[str, type, Any], ...]) -> Any:
        return function(**operands, **{name: value for name, _, value in settings})  # type: ignore[call-arg]

    run.__name__ = op
    compiled = jax.jit(run, static_argnums=1, inline=True)

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(names, arguments, strict=False))
        if len(given) < len(arguments) or given.keys() & keywords:
            return function(*arguments, **keywords)  # for Python's own error
        operands, settings = {}, []
        for name, value in (given | keywords).items():
            if name in _ARRAYS:
                operands[name] = _operand(value, name, op)
            elif name == "group_offset" and isinstance(value, jax.Array):
                operands[name] = value
            else:
                settings.append((name, *_setting(value, f"{op}: {name}")))
        with jax.disable_jit(False):
            return compiled(operands, tuple(settings))

    return call


def _operand(value: Any, name: str, op: str) -> Any:
    if value is None or isinstance(value, jax.Array | QuantizedTensor):
        return value
    if name in _INDICES and isinstance(value, list | tuple | int):
        return front.from_integers(value)
    if name == "q":
        raise TypeError(f"{op}: the weight must be a QuantizedTensor, not {type(value).__name__}")
    values = as_numpy(value, f"{op}: {name}")
    if name in _INDICES and values.dtype.kind in "iu":  # which JAX would narrow without a word
        beyond = values[values != values.astype(np.int32)]
        if beyond.size:
            raise ValueError(f"{op}: {beyond[0]} in {name} is out of range")
    return values


def _setting(value: Any, what: str) -> tuple[type, Any]:
    """With its type, since 1 and 1.0 are equal keys but not equal arguments."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{what} must be known while tracing; make it a static argument")
    if isinstance(value, jax.Array | np.ndarray) and not value.ndim:
        value = value.item()
    return type(value), value
