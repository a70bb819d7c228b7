"""The operator behind `fake_quantize`, with its gradient."""

from typing import Any

import torch
from torch import Tensor

from packmul import _core
from packmul._options import make_options
from packmul._torch.devices import place_of
from packmul._torch.library import define

_SETTINGS = (
    "str format, int? group_size, int? axis, str? method, str? scale_rule, float? tensor_scale, "
    "str role"
)


def _options(settings: tuple[Any, ...]) -> _core.Options:
    _, group_size, axis, method, scale_rule, tensor_scale, _ = settings
    return make_options(group_size, axis, method, scale_rule=scale_rule, tensor_scale=tensor_scale)


def _result(x: Tensor, *_: object) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _forward(x: Tensor, *settings: Any) -> Tensor:
    out = _result(x)
    on = place_of(x, "fake_quantize")
    on.core.fake_quantize(
        on.floats(x, "fake_quantize: x"), settings[0], _options(settings), on.output(out)
    )
    return out


def _own_gradient(x: Tensor, grad: Tensor, *settings: Any) -> Tensor:
    out = _result(x)
    on = place_of(x, "fake_quantize")
    on.core.fake_quantize_backward(
        on.floats(x, "fake_quantize: x"),
        on.floats(grad, "fake_quantize: the gradient"),
        settings[0],
        _options(settings),
        settings[-1],
        on.output(out),
    )
    return out


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, *ctx.settings = inputs
    method = ctx.settings[3]
    ctx.straight_through = method is None or method.lower() != "brevitas"
    if not ctx.straight_through:
        ctx.save_for_backward(x)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if not ctx.straight_through:
        grad = _own_gradient_op(*ctx.saved_tensors, grad, *ctx.settings)
    return grad, *(None for _ in ctx.settings)


fake_quantize = define(
    f"fake_quantize(Tensor x, {_SETTINGS}) -> Tensor", _forward, _result, (_remember, _backward)
)
_own_gradient_op = define(
    f"fake_quantize_backward(Tensor x, Tensor grad, {_SETTINGS}) -> Tensor", _own_gradient, _result
)
