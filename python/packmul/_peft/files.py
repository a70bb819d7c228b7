"""The base weights, when PEFT saves an adapter and when it loads one."""

import functools
from typing import Any

import torch
from peft.utils import save_and_load

from packmul._extras import replace_everywhere
from packmul._torch.module import holds_packed, uncopied
from packmul._torch.parameter import PackedParameter

_adapter_state = save_and_load.get_peft_model_state_dict
_name_to_save = save_and_load.get_embedding_layer_name
_check_keys = save_and_load._find_mismatched_keys


@functools.wraps(_adapter_state)
def _adapter_state_alone(*args: Any, **kwargs: Any) -> Any:
    """It starts from the whole state dict, for which each weight would be copied or gathered."""
    with uncopied():
        return _adapter_state(*args, **kwargs)


@functools.wraps(_name_to_save)
def _name_unless_packed(model: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    """A packed weight can't have been trained, and would keep the adapter off the float model."""
    if layer is not None and holds_packed(getattr(layer, "base_layer", layer)):
        return None
    return _name_to_save(model, layer, *args, **kwargs)


@functools.wraps(_check_keys)
def _make_room_for_floats(model: Any, tensors: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    """Those from a float model may hold new tokens, so they replace the packed ones."""
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        given: Any = tensors.get(name)
        fits = torch.is_tensor(given) and given.is_floating_point() and given.shape == weight.shape
        if fits and isinstance(weight, PackedParameter):
            weight.data = given.to(weight.device, weight.dtype, copy=True)
    return _check_keys(model, tensors, *args, **kwargs)


replace_everywhere(_adapter_state, _adapter_state_alone)
save_and_load.get_embedding_layer_name = _name_unless_packed
save_and_load._find_mismatched_keys = _make_room_for_floats
