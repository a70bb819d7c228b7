"""Laying out a call for the handlers in bindings/xla, and checking what is known while tracing."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from packmul import _core
from packmul._dtypes import float_name
from packmul._shapes import parse_spec

for _platform in ("cpu", "CUDA"):
    for _name, _handler in _core.xla_handlers(_platform == "CUDA").items():
        jax.ffi.register_ffi_target(f"packmul_{_name}", _handler, platform=_platform)


def call(
    op: str, shape: Sequence[int], dtype: Any, operands: Mapping[str, Any], **settings: Any
) -> Array:
    """Operands and settings that are None are left out. The result has no gradient."""
    given = {name: array for name, array in operands.items() if array is not None}
    arrays = placed_alike(*map(jax.lax.stop_gradient, given.values()))
    settings |= {f"at_{name}": at for at, name in enumerate(given)} | {"rank": len(shape)}
    like = jax.typeof(arrays[0])
    settings["sharded"] = bool(like.mat.varying)
    attributes = {name: _attribute(value) for name, value in settings.items() if value is not None}
    result = jax.ShapeDtypeStruct(
        tuple(shape),
        dtype,
        sharding=like.sharding.update(spec=jax.P()) if like.mat.varying else None,
        manual_axis_type=like.mat if like.mat.varying else None,
    )
    run = jax.ffi.ffi_call(f"packmul_{op}", result, vmap_method="expand_dims")
    out: Array = run(*arrays, **attributes)
    return out


def _attribute(value: str | int | float) -> object:
    if isinstance(value, str):
        return value
    return np.float32(value) if isinstance(value, float) else np.int64(value)


def placed_alike(*arrays: Any) -> list[Any]:
    """All are then whole on each device, and under `shard_map` vary over every axis that one does.

    A gradient that is written by hand needs that done before it, so that JAX undoes it afterwards.
    """
    arrays = tuple(map(_whole, arrays))
    own = [None if each is None else jax.typeof(each).mat.varying for each in arrays]
    every = frozenset().union(*filter(None, own))
    return [
        each
        if axes is None or axes == every
        else jax.lax.pcast(each, (*every - axes,), to="varying")
        for each, axes in zip(arrays, own, strict=True)
    ]


def _whole(array: Any) -> Any:
    sharding = None if array is None else jax.typeof(array).sharding
    if sharding is None or not any(sharding.spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=jax.P()))


def floats(array: Array, what: str) -> Array:
    float_name(array.dtype, what)
    return array


def integers(array: Array, what: str) -> Array:
    if array.dtype.kind not in "iu":
        raise TypeError(f"{what} must be integers, not {array.dtype}")
    return array.astype(np.int64 if array.dtype.itemsize == 8 else np.int32)


def packed_shape(storage: Array, spec: str, op: str) -> tuple[int, ...]:
    tensor = parse_spec(spec)
    if storage.dtype != np.int8:
        raise TypeError(f"{op}: a packed weight's bytes have been cast to {storage.dtype}")
    if storage.size != tensor.nbytes:
        cause = (
            "it is a stack, which vmap, scan or shard_map must take apart first"
            if storage.size % tensor.nbytes == 0
            else "its bytes can't be cut; packmul.jax.split makes shares for shard_map"
        )
        raise ValueError(
            f"{op}: a packed weight of shape {list(tensor.shape)} has {tensor.nbytes} bytes, but "
            f"this one has {storage.size}: {cause}"
        )
    return tuple(tensor.shape)
