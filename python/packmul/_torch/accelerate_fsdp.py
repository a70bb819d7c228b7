"""Accelerate's way into FSDP2, for packed models. This is imported when Accelerate is."""

import functools
from typing import Any

from accelerate import accelerator

from packmul._torch.module import holds_packed, uncopied

_prepare = accelerator.fsdp2_prepare_model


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


accelerator.fsdp2_prepare_model = _prepare_without_copies
