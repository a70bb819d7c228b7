"""Accelerate's way into FSDP2, for packed models. This is imported when Accelerate is."""

import contextlib
import functools
from typing import Any

import torch
from accelerate.utils import fsdp_utils

from packmul._extras import replace_everywhere
from packmul._torch.module import holds_packed, uncopied
from packmul._torch.parameter import PackedParameter

_prepare: Any = getattr(fsdp_utils, "fsdp2_prepare_model", None)  # older releases have no FSDP2
_state_to_save: Any = getattr(fsdp_utils, "_get_model_state_dict", None)


@functools.wraps(_prepare)
def _prepare_without_copies(owner: Any, model: Any) -> Any:
    """Every process has loaded the packed weights, so those need not be sent to it."""
    if not holds_packed(model):
        return _prepare(owner, model)
    plugin = owner.state.fsdp_plugin
    asked, plugin.cpu_ram_efficient_loading = plugin.cpu_ram_efficient_loading, False
    if asked:
        _broadcast_floats(model, owner.device)
    try:
        with uncopied():  # it takes a state dict all the same
            return _prepare(owner, model)
    finally:
        plugin.cpu_ram_efficient_loading = asked


def _broadcast_floats(model: Any, device: torch.device) -> None:
    """Transformers has left a new head uninitialized on the other processes, counting on this."""
    for tensor in (*model.parameters(), *model.buffers()):
        if not isinstance(tensor, PackedParameter):
            sent = tensor.detach().to(device).contiguous()
            torch.distributed.broadcast(sent, 0)
            tensor.detach().copy_(sent)


@functools.wraps(_state_to_save)
def _state_without_scales(model: Any, adapter_only: bool = False, **options: Any) -> Any:
    """For an adapter it drops the frozen parameters by name, which would leave their scales."""
    with (
        uncopied() if adapter_only and fsdp_utils.is_peft_model(model) else contextlib.nullcontext()
    ):
        return _state_to_save(model, adapter_only, **options)


if _prepare is not None and _state_to_save is not None:
    replace_everywhere(_prepare, _prepare_without_copies)
    fsdp_utils._get_model_state_dict = _state_without_scales
