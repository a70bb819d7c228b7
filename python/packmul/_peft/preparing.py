"""Setting a packed model up for training."""

import functools
import sys
from typing import Any

from peft.tuners.tuners_utils import BaseTuner
from peft.utils import other
from torch import nn

from packmul._torch.module import packed_parameters, unpacked_copy
from packmul._torch.parameter import staying_packed

_inject = BaseTuner.inject_adapter
_wrap = other.AuxiliaryTrainingWrapper.__init__
_prepare = other.prepare_model_for_kbit_training


@functools.wraps(_inject)
def _inject_without_rewriting(self: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    """PiSSA and its like would leave every layer in float."""
    config = self.peft_config[adapter_name]
    start = getattr(config, "init_lora_weights", None)
    who = f"init_lora_weights={start!r}" if isinstance(start, str) else type(config).__name__
    with staying_packed(who):
        return _inject(self, model, adapter_name, *args, **kwargs)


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


BaseTuner.inject_adapter = _inject_without_rewriting
other.AuxiliaryTrainingWrapper.__init__ = _wrap_floats
# A program may have imported it by name before it imported packmul.
for _module in list(sys.modules.values()):
    _names = getattr(_module, "__dict__", {})
    if _names.get(_prepare.__name__) is _prepare:
        _names[_prepare.__name__] = _prepare_as_for_bitsandbytes
