"""The operators `torch.ops.packmul.gmm` and `tgmm`, with their gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from packmul._dtypes import float_name
from packmul._fronts.torch import metal
from packmul._fronts.torch.devices import runner_for
from packmul._fronts.torch.library import define, under_autocast
from packmul._options import GmmOptions, TgmmOptions
from packmul._shapes import parse_spec


def gmm(
    lhs: Tensor, rhs: Tensor, sizes: Tensor, existing: Tensor | None, options: GmmOptions
) -> Tensor:
    # Autocast leaves `rhs` alone: tiles are float32 whatever it is, so a copy would only cost.
    if existing is not None and options.out_dtype is None:
        existing = under_autocast(existing)
    return _gmm_op(under_autocast(lhs), rhs, _beside(lhs, sizes), existing, *options)


def tgmm(
    lhs: Tensor, rhs: Tensor, sizes: Tensor, existing: Tensor | None, options: TgmmOptions
) -> Tensor:
    return _tgmm_op(lhs, rhs, _beside(lhs, sizes), existing, *options)


def _beside(lhs: Tensor, sizes: Tensor) -> Tensor:
    return sizes.to(lhs.device) if sizes.is_cpu and not lhs.is_cpu else sizes


def _vouched_for(operation: Callable[..., None], counted: bool) -> Callable[..., None]:
    """Only Metal waits to check group sizes. The other devices take no notice of this."""
    return partial(metal.vouching, operation) if counted else operation


def _empty(lhs: Tensor, shape: tuple[int, ...], dtype: str | None) -> Tensor:
    return lhs.new_empty(shape, dtype=getattr(torch, dtype) if dtype else None)


def _gmm_result(lhs: Tensor, rhs: Tensor, sizes: Tensor, existing: Any, *settings: Any) -> Tensor:
    options = GmmOptions(*settings)
    return _empty(lhs, options.result_shape(lhs.shape, rhs.shape), options.out_dtype)


def _gmm(
    lhs: Tensor, rhs: Tensor, sizes: Tensor, existing: Tensor | None, *settings: Any
) -> Tensor:
    out = _gmm_result(lhs, rhs, sizes, existing, *settings)
    options = GmmOptions(*settings)
    turned = options.spec is None and not rhs.is_contiguous() and rhs.mT.is_contiguous()
    on = runner_for(lhs, "gmm")
    _vouched_for(on.core.gmm, options.counted)(
        on.floats(lhs, "gmm: lhs"),
        parse_spec(options.spec) if options.spec else None,
        on.input(rhs, "gmm: rhs")
        if options.spec
        else on.floats(rhs.mT if turned else rhs, "gmm: rhs"),
        on.integers(sizes, "gmm: group_sizes"),
        options.transpose_rhs != turned,
        options.group_offset,
        None if existing is None else on.floats(existing, "gmm: existing_out"),
        options.lhs_format or "",
        options.rhs_format or "",
        options.precision,
        on.output(out),
    )
    return out


def _remember_gmm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    lhs, rhs, sizes, _, *settings = inputs
    ctx.save_for_backward(lhs if rhs.requires_grad else None, rhs, sizes)
    ctx.options, ctx.lhs_dtype = GmmOptions(*settings), float_name(lhs.dtype, "lhs")


def _gmm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    lhs, rhs, sizes = ctx.saved_tensors
    options: GmmOptions = ctx.options
    first, count = options.group_offset, options.rhs_shape(rhs.shape)[0]
    by_lhs = by_rhs = by_existing = None
    if ctx.needs_input_grad[0]:
        by_lhs = _gmm_op(grad, rhs, sizes, None, *options.for_gradient(ctx.lhs_dtype))
    if ctx.needs_input_grad[1]:
        left, right = (grad, lhs) if options.transpose_rhs else (lhs, grad)
        same_groups = TgmmOptions(first, count, float_name(rhs.dtype, "rhs"), options.counted)
        by_rhs = _tgmm_op(left.T, right, sizes, None, *same_groups)
    if ctx.needs_input_grad[3]:
        rows = torch.arange(grad.shape[0], device=grad.device)[:, None]
        overwritten = (rows >= sizes[:first].sum()) & (rows < sizes[: first + count].sum())
        by_existing = grad.masked_fill(overwritten, 0)
    return by_lhs, by_rhs, None, by_existing, *(None for _ in options)


def _tgmm_result(lhs: Tensor, rhs: Tensor, sizes: Tensor, existing: Any, *settings: Any) -> Tensor:
    options = TgmmOptions(*settings)
    return _empty(lhs, options.result_shape(lhs.shape, rhs.shape, sizes.numel()), options.out_dtype)


def _tgmm(
    lhs: Tensor, rhs: Tensor, sizes: Tensor, existing: Tensor | None, *settings: Any
) -> Tensor:
    out = _tgmm_result(lhs, rhs, sizes, existing, *settings)
    options = TgmmOptions(*settings)
    turned = not lhs.is_contiguous()
    on = runner_for(lhs, "tgmm")
    _vouched_for(on.core.tgmm, options.counted)(
        on.floats(lhs.T if turned else lhs, "tgmm: lhs"),
        on.floats(rhs, "tgmm: rhs"),
        on.integers(sizes, "tgmm: group_sizes"),
        turned,
        options.group_offset,
        None if existing is None else on.floats(existing, "tgmm: existing_out"),
        on.output(out),
    )
    return out


def _remember_tgmm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    lhs, rhs, sizes, _, *settings = inputs
    ctx.save_for_backward(lhs, rhs, sizes)
    ctx.options = TgmmOptions(*settings)


def _tgmm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    lhs, rhs, sizes = ctx.saved_tensors
    options: TgmmOptions = ctx.options

    def through(x: Tensor, like: Tensor, transpose: bool) -> Tensor:
        dtype = float_name(like.dtype, "tgmm")
        same_groups = GmmOptions(
            None, transpose, options.group_offset, out_dtype=dtype, counted=options.counted
        )
        return _gmm_op(x, grad, sizes, None, *same_groups)

    by_lhs = through(rhs, lhs, True).T if ctx.needs_input_grad[0] else None
    by_rhs = through(lhs.T, rhs, False) if ctx.needs_input_grad[1] else None
    by_existing = grad if ctx.needs_input_grad[3] else None
    return by_lhs, by_rhs, None, by_existing, *(None for _ in options)


_OPERANDS = "Tensor lhs, Tensor rhs, Tensor group_sizes, Tensor? existing_out"
_gmm_op = define(
    f"gmm({_OPERANDS}, str? spec, bool transpose_rhs, int group_offset, str? lhs_format, "
    "str? rhs_format, str? grad_format, str precision, str? out_dtype, bool counted=False, "
    "str grad_precision='exact') -> Tensor",
    _gmm,
    _gmm_result,
    (_remember_gmm, _gmm_backward),
)
_tgmm_op = define(
    f"tgmm({_OPERANDS}, int group_offset, int? num_actual_groups, str? out_dtype, "
    "bool counted=False) -> Tensor",
    _tgmm,
    _tgmm_result,
    (_remember_tgmm, _tgmm_backward),
)
