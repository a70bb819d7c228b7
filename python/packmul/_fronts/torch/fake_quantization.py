"""The operator behind `fake_quantize`, with its gradient."""

from typing import Any

import torch
from torch import Tensor

from packmul._fronts.torch.devices import runner_for
from packmul._fronts.torch.library import define
from packmul._options import FakeOptions

_SETTINGS = (
    "str format, int? group_size, int? axis, str? method, str? scale_rule, float? tensor_scale, "
    "str role"
)


def fake_quantize(x: Tensor, options: FakeOptions) -> Tensor:
    return _forward_op(x, *options)


def _result(x: Tensor, *_: object) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _forward(x: Tensor, *settings: Any) -> Tensor:
    out, options = _result(x), FakeOptions(*settings)
    on = runner_for(x, "fake_quantize")
    on.core.fake_quantize(
        on.floats(x, "fake_quantize: x"), options.format, options.for_core(), on.output(out)
    )
    return out


def _own_gradient(x: Tensor, grad: Tensor, *settings: Any) -> Tensor:
    out, options = _result(x), FakeOptions(*settings)
    on = runner_for(x, "fake_quantize")
    on.core.fake_quantize_backward(
        on.floats(x, "fake_quantize: x"),
        on.floats(grad, "fake_quantize: the gradient"),
        options.format,
        options.for_core(),
        options.role,
        on.output(out),
    )
    return out


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, *ctx.settings = inputs
    ctx.straight_through = FakeOptions(*ctx.settings).passes_gradient()
    if not ctx.straight_through:
        ctx.save_for_backward(x)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if not ctx.straight_through:
        grad = _own_gradient_op(*ctx.saved_tensors, grad, *ctx.settings)
    return grad, *(None for _ in ctx.settings)


_forward_op = define(
    f"fake_quantize(Tensor x, {_SETTINGS}) -> Tensor", _forward, _result, (_remember, _backward)
)
_own_gradient_op = define(
    f"fake_quantize_backward(Tensor x, Tensor grad, {_SETTINGS}) -> Tensor", _own_gradient, _result
)
