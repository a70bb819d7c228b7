"""The array interface. Torch tensors go through registered operators, and come back as such."""

from typing import Any

import numpy as np

from packmul import _core
from packmul._arrays import (
    Array,
    as_integers,
    as_numpy,
    float_name,
    from_core,
    is_on_gpu,
    is_torch,
    to_core,
)
from packmul._options import make_options, text
from packmul._tensor import QuantizedTensor, check_quantized


def quantize(
    w: Array,
    format: str,
    group_size: int | None = None,
    axis: int | None = -1,
    method: str | None = None,
    double_quant: bool = False,
    *,
    scale_rule: str | None = None,
    rounding: str | None = None,
    tensor_scale: float | None = None,
) -> QuantizedTensor:
    """Round a float32, float16 or bfloat16 array into `format`.

    Args:
        group_size: Elements that share a scale: None for the format's default, -1 for a whole row.
        axis: The axis that groups run along, or None for the flattened array.
        method: Whose rounding rule to follow; None for the format's default.
        double_quant: Store the scales of nf4, fp4 or dynamic8 in 8 bits.
        scale_rule: How a power-of-two scale is rounded: "floor", "ceil", "even" or "rceil",
            or under method "brevitas" "floor", "ceil" or "round".
        rounding: How method "bitsandbytes" picks 8-bit codes: "nearest" or "grid".
        tensor_scale: nvfp4's scale for the whole array; 1 for none. By default it is computed.
    """
    text(format, "quantize: format")
    options = make_options(
        group_size, axis, method, double_quant, scale_rule, rounding, tensor_scale
    )
    if is_on_gpu(w):
        from packmul._torch import ops

        return QuantizedTensor(*ops.quantize_on_gpu(w, format, options))
    spec, storage = _core.quantize(to_core(w, "quantize: w"), format, options)
    return QuantizedTensor(spec, from_core(storage, as_torch=is_torch(w)))


def dequantize(q: QuantizedTensor, dtype: object = None) -> Array:
    """Decode all of `q`, by default to the type that it came from."""
    check_quantized(q, "dequantize")
    name = None if dtype is None else float_name(dtype, "dequantize: dtype")
    if is_torch(q._storage):
        from packmul._torch import ops

        return ops.dequantize(q._storage, q._spec, name)
    out = np.empty(q.shape, name or q.dtype)
    _core.dequantize(*q._handle(), to_core(out, "out"))
    return out


def linear(
    x: Array, q: QuantizedTensor, bias: Array | None = None, precision: str = "exact"
) -> Array:
    """`x @ W.T + bias`, in the type of `x`.

    `precision="fast"` may round the activations to 8 bits; "exact" keeps them in float.
    """
    check_quantized(q, "linear")
    text(precision, "linear: precision")
    if is_torch(x):
        import packmul._torch.ops as ops  # several times quicker than the form with `from`

        return ops.linear(x, ops.as_tensor(q._storage), q._spec, ops.as_tensor(bias), precision)
    x = as_numpy(x, "linear: x")
    spec, storage = q._handle()
    values = to_core(x, "linear: x")
    out = np.empty((*x.shape[:-1], spec.shape[0]), values.dtype)
    bias = None if bias is None else to_core(bias, "linear: bias")
    _core.linear(values, spec, storage, bias, precision, out)
    return out if values is x else out.view(x.dtype)


def matmul(x: Array, q: QuantizedTensor, precision: str = "exact") -> Array:
    """`x @ W`, in the type of `x`. This is also the gradient of `linear`."""
    check_quantized(q, "matmul")
    text(precision, "matmul: precision")
    if is_torch(x):
        from packmul._torch import ops

        return ops.matmul(x, ops.as_tensor(q._storage), q._spec, precision)
    x = as_numpy(x, "matmul: x")
    out = np.empty(x.shape[:-1] + q.shape[-1:], x.dtype)
    _core.matmul(to_core(x, "matmul: x"), *q._handle(), precision, to_core(out, "out"))
    return out


def embedding(ids: Array, q: QuantizedTensor, dtype: object = None) -> Array:
    """`W[ids]`, decoding only those rows, by default to the type that `q` came from."""
    check_quantized(q, "embedding")
    name = None if dtype is None else float_name(dtype, "embedding: dtype")
    if isinstance(ids, (list, tuple, int)) and is_torch(q._storage):
        ids = q._result(as_integers(ids, "embedding: ids"))
    if is_torch(ids):
        from packmul._torch import ops

        return ops.embedding(ids, ops.as_tensor(q._storage), q._spec, name)
    spec, storage = q._handle()
    rows = as_integers(ids, "embedding: ids")
    out = np.empty(rows.shape + q.shape[-1:], name or spec.dtype)
    _core.embedding(to_core(rows, "embedding: ids"), spec, storage, to_core(out, "out"))
    return out


def fake_quantize(
    x: Array,
    format: str,
    group_size: int | None = None,
    axis: int | None = -1,
    method: str | None = None,
    *,
    scale_rule: str | None = None,
    tensor_scale: float | None = None,
    role: str = "weight",
) -> Array:
    """Round `x` to the values that `format` can hold, keeping its type. See `quantize`.

    Under PyTorch the gradient passes straight through, except that method "brevitas" has that
    tool's own. There a clipped integer gets none if `role` is "activation" instead of "weight".
    """
    if role not in ("weight", "activation"):
        raise ValueError(f"fake_quantize: role must be 'weight' or 'activation', not {role!r}")
    text(format, "fake_quantize: format")
    settings: tuple[Any, ...] = (format, group_size, axis, method, scale_rule, tensor_scale)
    if is_torch(x):
        from packmul._torch import simulation

        return simulation.fake_quantize(x, *settings, role)
    x = as_numpy(x, "fake_quantize: x")
    out = np.empty(x.shape, x.dtype)
    options = make_options(
        group_size, axis, method, scale_rule=scale_rule, tensor_scale=tensor_scale
    )
    _core.fake_quantize(to_core(x, "fake_quantize: x"), format, options, to_core(out, "out"))
    return out
