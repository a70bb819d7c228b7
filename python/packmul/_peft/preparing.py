"""Setting a packed model up for training."""

import functools
from typing import Any

from peft.tuners.lora import dora
from peft.tuners.tuners_utils import BaseTuner
from peft.utils import other
from peft.utils.quantization_utils import QuantizationBackend
from torch import Tensor, nn

from packmul._extras import replace_everywhere
from packmul._torch.module import packed_parameters, unpacked_copy
from packmul._torch.parameter import PackedParameter, staying_packed

_inject = BaseTuner.inject_adapter
_wrap = other.AuxiliaryTrainingWrapper.__init__
_prepare = other.prepare_model_for_kbit_training


class _Backend(QuantizationBackend):
    """For the methods that ask one for floats. PaCA writes into those at every step."""

    layer_type, supports_merge, backend_name = "linear", True, "packmul"

    def get_base_weight(self, base_layer: Any) -> Tensor:
        weight: Tensor = base_layer.weight.data
        return weight.dequantize() if isinstance(weight, PackedParameter) else weight

    def set_base_weight(self, peft_layer: Any, weight_data: Tensor) -> None:
        peft_layer.get_base_layer().weight.data = weight_data


@functools.wraps(_inject)
def _inject_without_rewriting(
    self: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any
) -> Any:
    """PiSSA and its like would leave every layer in float."""
    config = self.peft_config[adapter_name]
    start = getattr(config, "init_lora_weights", None)
    who = f"init_lora_weights={start!r}" if isinstance(start, str) else type(config).__name__
    with staying_packed(who):
        result = _inject(self, model, adapter_name, *args, **kwargs)
    for layer in model.modules():
        found_none = vars(layer).get("quantization_backend", "never looked") is None
        if found_none and packed_parameters(layer.get_base_layer()):
            layer.quantization_backend = _Backend()
    return result


@functools.wraps(_wrap)
def _wrap_floats(self: Any, module_to_save: Any, *args: Any, **kwargs: Any) -> None:
    """`modules_to_save` and `trainable_token_indices` train the weights themselves."""
    if isinstance(module_to_save, nn.Module) and packed_parameters(module_to_save):
        module_to_save = unpacked_copy(module_to_save).requires_grad_(False)
    _wrap(self, module_to_save, *args, **kwargs)


@functools.wraps(_prepare)
def _prepare_as_for_bitsandbytes(model: Any, *args: Any, **kwargs: Any) -> Any:
    """The flag can't stay: Transformers and PEFT would import bitsandbytes on seeing it."""
    if not packed_parameters(model) or getattr(model, "is_loaded_in_4bit", False):
        return _prepare(model, *args, **kwargs)
    model.is_loaded_in_4bit = True
    try:
        return _prepare(model, *args, **kwargs)
    finally:
        del model.is_loaded_in_4bit


def _transposed_without_gradient(weight: Tensor, fan_in_fan_out: bool) -> Any:
    """DoRA on an embedding would make the transpose a parameter that wants one."""
    frozen = weight.data if isinstance(weight, PackedParameter) else weight
    return other.transpose(frozen, fan_in_fan_out)


dora.transpose = _transposed_without_gradient
BaseTuner.inject_adapter = _inject_without_rewriting
other.AuxiliaryTrainingWrapper.__init__ = _wrap_floats
replace_everywhere(_prepare, _prepare_as_for_bitsandbytes)
