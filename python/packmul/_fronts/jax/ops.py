"""Rounding, and the operations on packed weights, with their gradients."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from packmul import _core
from packmul._dtypes import float_name, named
from packmul._fronts.jax.calls import call, floats, integers, packed_shape, placed_alike
from packmul._options import FakeOptions, precision_named
from packmul._shapes import parse_spec


def quantize(w: Array, format: str, options: _core.Options) -> tuple[str, Array]:
    unread = (0, float_name(w.dtype, "quantize: w"), w.shape)
    spec, size = _core.Gpu.describe_quantized(unread, format, options)
    return spec, call("quantize", [size], np.int8, {"w": w}, format=format, **options.settings())


def dequantize(storage: Array, spec: str, dtype: str | None) -> Array:
    shape, kind = packed_shape(storage, spec, "dequantize"), named(dtype or parse_spec(spec).dtype)
    return call("dequantize", shape, kind, {"storage": storage}, spec=spec)


def embedding(ids: Array, storage: Array, spec: str, dtype: str | None) -> Array:
    width, kind = packed_shape(storage, spec, "embedding")[-1:], dtype or parse_spec(spec).dtype
    operands = {"ids": integers(ids, "embedding: ids"), "storage": storage}
    return call("embedding", (*ids.shape, *width), named(kind), operands, spec=spec)


def linear(
    x: Array, storage: Array, spec: str, bias: Array | None, precision: str, grad_precision: str
) -> Array:
    if bias is not None:
        floats(bias, "linear: bias")
    return _product("linear", spec, precision, grad_precision, *placed_alike(x, storage, bias))


def matmul(x: Array, storage: Array, spec: str, precision: str) -> Array:
    return _product("matmul", spec, precision, "exact", *placed_alike(x, storage, None))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2, 3))
def _product(
    op: str, spec: str, precision: str, backward: str, x: Array, storage: Array, bias: Array | None
) -> Array:
    shape = packed_shape(storage, spec, op)
    if len(shape) != 2:
        raise ValueError(f"{op}: the weight must have 2 axes, not shape {list(shape)}")
    outputs, inputs = shape if op == "linear" else shape[::-1]
    if x.shape[-1:] != (inputs,):
        raise ValueError(
            f"{op}: the last axis of x must be {inputs} for a weight of shape {list(shape)}, but x "
            f"has shape {list(x.shape)}"
        )
    if bias is not None and bias.shape != (outputs,):
        raise ValueError(f"linear: bias must have shape [{outputs}], not {list(bias.shape)}")
    operands = {"x": floats(x, f"{op}: x"), "storage": storage, "bias": bias}
    precision = precision_named(precision, f"{op}: precision")
    return call(op, (*x.shape[:-1], outputs), x.dtype, operands, spec=spec, precision=precision)


def _product_forward(*arguments: Any) -> tuple[Array, Any]:
    return _product(*arguments), arguments[-2:]


def _product_backward(
    op: str, spec: str, precision: str, backward: str, kept: Any, grad: Array
) -> tuple[Array | None, ...]:
    storage, bias = kept
    other = "matmul" if op == "linear" else "linear"
    by_x = _product(other, spec, backward, "exact", grad, storage, None)
    if bias is None:
        return by_x, None, None
    return by_x, None, grad.sum(tuple(range(grad.ndim - 1)), np.float32).astype(bias.dtype)


_product.defvjp(_product_forward, _product_backward)


def _simulated(op: str, options: FakeOptions, x: Array, grad: Array | None = None) -> Array:
    settings = options.for_core().settings() | {"format": options.format, "role": options.role}
    return call(
        op, x.shape, x.dtype, {"x": floats(x, "fake_quantize: x"), "grad": grad}, **settings
    )


def fake_quantize(x: Array, options: FakeOptions) -> Array:
    return _fake(placed_alike(x)[0], options)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _fake(x: Array, options: FakeOptions) -> Array:
    return _simulated("fake_quantize", options, x)


def _fake_forward(x: Array, options: FakeOptions) -> tuple[Array, Array | None]:
    return _fake(x, options), None if options.passes_gradient() else x


def _fake_backward(options: FakeOptions, x: Array | None, grad: Array) -> tuple[Array]:
    return (grad if x is None else _simulated("fake_quantize_backward", options, x, grad),)


_fake.defvjp(_fake_forward, _fake_backward)
