"""Registering operators with PyTorch, without linking against it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.compiler import is_compiling

_LIBRARY = torch.library.Library("packmul", "DEF")


def define(
    schema: str,
    run: Callable[..., Tensor],
    result: Callable[..., Tensor],
    gradient: tuple[Callable[..., None], Callable[..., Any]] | None = None,
) -> Callable[..., Tensor]:
    """Register an operator.

    Args:
        result: Makes an empty result from the same arguments, for tracing.
        gradient: What to remember from the forward pass, and the backward pass.
    """
    name = schema.partition("(")[0]
    _LIBRARY.define(schema)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"packmul::{name}", result, lib=_LIBRARY)
    if gradient is not None:
        remember, backward = gradient
        torch.library.register_autograd(
            f"packmul::{name}", backward, setup_context=remember, lib=_LIBRARY
        )
    operator: Callable[..., Tensor] = getattr(torch.ops.packmul, name).default
    return operator


def needs_dispatch(x: Tensor, other: Tensor | None) -> bool:
    """Whether anything is watching. If not, skipping the dispatcher saves microseconds."""
    return (
        is_compiling()
        or type(x) is not Tensor
        or x.is_meta
        or (is_grad_enabled() and (x.requires_grad or (other is not None and other.requires_grad)))
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or _is_tracing()
    )


def under_autocast(x: Tensor) -> Tensor:
    """Cast an activation as autocast would for PyTorch's own products."""
    if not _is_any_autocast_enabled() and not x.is_mps:  # which that leaves out
        return x
    kind = "cpu" if x.is_cpu or x.is_meta else x.device.type
    if torch.is_autocast_enabled(kind) and x.is_floating_point():
        return x.to(torch.get_autocast_dtype(kind))
    return x
