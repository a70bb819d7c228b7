"""Accelerate's way into FSDP2, for packed models. This is imported when Accelerate is."""

import contextlib
import functools
from typing import Any

from accelerate.utils import fsdp_utils, is_peft_model

from packmul._extras import replace_everywhere
from packmul._torch.module import holds_packed, uncopied

_prepare = fsdp_utils.fsdp2_prepare_model
_state_to_save = fsdp_utils._get_model_state_dict


@functools.wraps(_prepare)
def _prepare_without_copies(owner: Any, model: Any) -> Any:
    """As with bitsandbytes, every process has loaded the weights, so none need be sent to it."""
    if not holds_packed(model):
        return _prepare(owner, model)
    plugin = owner.state.fsdp_plugin
    asked, plugin.cpu_ram_efficient_loading = plugin.cpu_ram_efficient_loading, False
    try:
        with uncopied():  # it takes a state dict all the same
            return _prepare(owner, model)
    finally:
        plugin.cpu_ram_efficient_loading = asked


@functools.wraps(_state_to_save)
def _state_without_scales(model: Any, adapter_only: bool = False, **options: Any) -> Any:
    """For an adapter it drops the frozen parameters by name, which would leave their scales."""
    with uncopied() if adapter_only and is_peft_model(model) else contextlib.nullcontext():
        return _state_to_save(model, adapter_only, **options)


replace_everywhere(_prepare, _prepare_without_copies)
fsdp_utils._get_model_state_dict = _state_without_scales
