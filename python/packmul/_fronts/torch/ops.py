"""The operators `torch.ops.packmul.*` on packed weights, with their gradients.

A weight is two arguments: its storage, and the text of its spec.
"""

from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.autograd import forward_ad

from packmul import _core
from packmul._dtypes import to_core
from packmul._fronts.torch import recordings
from packmul._fronts.torch.arrays import from_numpy, to_numpy
from packmul._fronts.torch.devices import runner_for
from packmul._fronts.torch.library import define, needs_dispatch, under_autocast
from packmul._shapes import parse_spec

_linear_directly = _core.Exchange(getattr(Tensor, "__dlpack_c_exchange_api__", None)).linear


def linear(
    x: Tensor, storage: Tensor, spec: str, bias: Tensor | None, precision: str, grad_precision: str
) -> Tensor:
    if needs_dispatch(x, bias):
        return _linear_op(under_autocast(x), storage, spec, bias, precision, grad_precision)
    # DLPack does not show that a tensor is lazily negated.
    if x.is_cpu and not (
        _is_any_autocast_enabled()
        or x.is_neg()
        or (bias is not None and bias.is_neg())
        or forward_ad._current_level >= 0
    ):
        out: Tensor | None = _linear_directly(x, parse_spec(spec), storage, bias, precision)
        if out is not None:
            return out
    return _linear(under_autocast(x), storage, spec, bias, precision)


def matmul(x: Tensor, storage: Tensor, spec: str, precision: str) -> Tensor:
    return _matmul_op(under_autocast(x), storage, spec, precision)


def embedding(ids: Tensor, storage: Tensor, spec: str, dtype: str | None) -> Tensor:
    return _embedding_op(ids, storage, spec, dtype)


def quantize(w: Tensor, format: str, options: _core.Options) -> tuple[str, Tensor]:
    if w.is_cpu:
        spec, made = _core.quantize(to_core(to_numpy(w, "w"), "quantize: w"), format, options)
        return spec, from_numpy(made)
    on = runner_for(w, "quantize")
    values = on.floats(w.detach(), "quantize: w")
    spec, size = on.core.describe_quantized(values, format, options)
    storage = w.new_empty(size, dtype=torch.int8)
    on.core.quantize(values, format, options, on.output(storage))
    return spec, storage


def plan(storage: Tensor, spec: str, rows: int, dtype: str, precision: str, op: str) -> Any:
    if storage.is_cpu:
        return _core.plan(parse_spec(spec), to_numpy(storage, "plan: q"), rows, precision, op)
    return runner_for(storage, "plan").core.plan(parse_spec(spec), rows, dtype, precision, op)


def dequantize(storage: Tensor, spec: str, dtype: str | None) -> Tensor:
    return _dequantize_op(storage, spec, dtype)


def _dequantize_result(storage: Tensor, spec: str, dtype: str | None) -> Tensor:
    tensor = parse_spec(spec)
    return storage.new_empty(tensor.shape, dtype=getattr(torch, dtype or tensor.dtype))


def _dequantize(storage: Tensor, spec: str, dtype: str | None) -> Tensor:
    out = _dequantize_result(storage, spec, dtype)
    on = runner_for(storage, "dequantize")
    on.core.dequantize(parse_spec(spec), on.input(storage, "dequantize: q"), on.output(out))
    return out


def _linear_result(x: Tensor, storage: Tensor, spec: str, *_: object) -> Tensor:
    # Slicing a torch.Size, or passing a tuple, would each take a microsecond more.
    return x.new_empty(*tuple(x.shape)[:-1], parse_spec(spec).shape[0])


def _linear(
    x: Tensor, storage: Tensor, spec: str, bias: Tensor | None, precision: str, *_: object
) -> Tensor:
    key = recordings.key_of(x, storage, spec, bias, precision) if x.is_cuda else None
    if key is not None and (recorded := recordings.known.get(key)) is not None:
        return recorded.run(x, storage, bias, x.new_empty(*recorded.shape))
    out = _linear_result(x, storage, spec)
    on = runner_for(x, "linear")
    arguments = (
        on.floats(x, "linear: x"),
        parse_spec(spec),
        on.input(storage, "linear: the weight"),
        None if bias is None else on.floats(bias, "linear: bias"),
        precision,
        on.output(out),
    )
    if key is not None:
        recorded = recordings.keep(key, on.core.record_linear(*arguments), out)
        return recorded.run(x, storage, bias, out)
    on.core.linear(*arguments)
    return out


def _matmul_result(x: Tensor, storage: Tensor, spec: str, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], parse_spec(spec).shape[-1]))


def _matmul(x: Tensor, storage: Tensor, spec: str, precision: str) -> Tensor:
    out = _matmul_result(x, storage, spec)
    on = runner_for(x, "matmul")
    weight = on.input(storage, "matmul: the weight")
    on.core.matmul(on.floats(x, "matmul: x"), parse_spec(spec), weight, precision, on.output(out))
    return out


def _embedding_result(ids: Tensor, storage: Tensor, spec: str, dtype: str | None) -> Tensor:
    table = parse_spec(spec)
    return ids.new_empty((*ids.shape, table.shape[-1]), dtype=getattr(torch, dtype or table.dtype))


def _embedding(ids: Tensor, storage: Tensor, spec: str, dtype: str | None) -> Tensor:
    out = _embedding_result(ids, storage, spec, dtype)
    on = runner_for(ids, "embedding")
    table = on.input(storage, "embedding: the table")
    on.core.embedding(on.integers(ids, "embedding: ids"), parse_spec(spec), table, on.output(out))
    return out


def _remember_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.spec = inputs[2]


def _remember_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _remember_weight(ctx, inputs, output)
    ctx.precision = inputs[5]


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (storage,) = ctx.saved_tensors
    by_x = _matmul_op(grad, storage, ctx.spec, ctx.precision) if ctx.needs_input_grad[0] else None
    by_bias = None
    if ctx.needs_input_grad[3]:
        by_bias = grad.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32)
    return by_x, None, None, by_bias, None, None


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (storage,) = ctx.saved_tensors
    return _linear_op(grad, storage, ctx.spec, None, "exact"), None, None, None


_linear_op = define(
    "linear(Tensor x, Tensor storage, str spec, Tensor? bias, str precision, "
    "str grad_precision='exact') -> Tensor",
    _linear,
    _linear_result,
    (_remember_linear, _linear_backward),
)
_matmul_op = define(
    "matmul(Tensor x, Tensor storage, str spec, str precision) -> Tensor",
    _matmul,
    _matmul_result,
    (_remember_weight, _matmul_backward),
)
_embedding_op = define(
    "embedding(Tensor ids, Tensor storage, str spec, str? dtype) -> Tensor",
    _embedding,
    _embedding_result,
)
_dequantize_op = define(
    "dequantize(Tensor storage, str spec, str? dtype) -> Tensor", _dequantize, _dequantize_result
)
