"""The quantizer that Transformers calls while it loads and saves a model.

Modules are swapped only after Transformers has finished. Until then the model is its own, which
keeps its casting, initializing and tying of weights away from packed bytes.
"""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer

from packmul._files.checkpoint import Checkpoint
from packmul._files.weight import Weight
from packmul._hf.config import PackmulConfig
from packmul._hf.naming import parameter_names
from packmul._hf.saving import portable_state_dict
from packmul._hf.slots import (
    Slot,
    decoded,
    find_slots,
    install,
    install_floats,
    owner_of,
    restore_floats,
)
from packmul._recipe import Choice, is_router
from packmul._tensor import QuantizedTensor
from packmul._torch.ops import as_tensor


class PackmulQuantizer(HfQuantizer):
    quantization_config: PackmulConfig

    def __init__(self, quantization_config: PackmulConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._loading: _Loading | None = None

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        places = device_map.values() if isinstance(device_map, dict) else [device_map or "cpu"]
        for place in places:
            if str(place) not in ("cpu", "auto"):
                raise ValueError(f"packmul has no back end for the device '{place}'; use 'cpu'")

    def update_device_map(self, device_map: Any) -> None:
        return None  # everything is on the CPU

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if self.pre_quantized:
            self._loading = _FromPacked(model, self.quantization_config, kwargs.get("checkpoint_files"))
        else:
            self._loading = _FromFloats(model, self.quantization_config)
        return model

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return isinstance(self._loading, _FromFloats) and param_name in self._loading.choices

    def get_quantize_ops(self) -> Any:
        return self._loading

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        loading, self._loading = self._loading, None
        assert loading is not None
        loading.finish()
        self.quantization_config._foreign = None
        if self.quantization_config.dequantize:
            self.remove_quantization_config(model)
            vars(model.config).pop("_is_quantized", None)
        else:
            # Saving would undo the renaming and fusing done on load, and mangle packed tensors.
            model._weight_conversions = []
        return model

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        restore_floats(model, getattr(torch, dtype) if isinstance(dtype, str) else dtype)
        vars(model.config).pop("_is_quantized", None)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any], dict[str, str]]:
        return portable_state_dict(model), {}

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


class _Loading:
    """What one call of `from_pretrained` has to remember."""

    def __init__(self, model: Any, config: PackmulConfig) -> None:
        self.model, self.config = model, config
        self.slots = find_slots(model)
        self.unpackable: dict[str, str] = {}

    def finish(self) -> None:
        if self.unpackable and not self.config.dequantize:
            listed = "; ".join(f"{name} ({why})" for name, why in self.unpackable.items())
            warnings.warn(f"packmul keeps these weights in float: {listed}", stacklevel=2)

    def place(self, slot: Slot, q: QuantizedTensor) -> None:
        if q.shape != slot.shape:
            raise ValueError(f"{slot.names[0]} has shape {q.shape}, but the config makes it {slot.shape}")
        q = QuantizedTensor(q._spec, as_tensor(q._storage))
        # A router comes packed only from another tool, and runs on the values that tool would see.
        if slot.role is None or self.config.dequantize:
            if slot.role is None and not is_router(slot.modules):
                self.unpackable[slot.names[0]] = slot.obstacle
            install_floats(self.model, slot, decoded(q, self.dtype_of(slot), slot.transposed))
        else:
            install(self.model, slot, q, self.config.precision)

    def dtype_of(self, slot: Slot) -> torch.dtype:
        dtype: torch.dtype = getattr(*owner_of(self.model, slot.names[0])).dtype
        return dtype

    def untie_differing(self, found: dict[str, Any]) -> list[tuple[Slot, Any]]:
        """Pair slots with weights. As in Transformers, a tie holds unless the files contradict it."""
        pairs = []
        for slot in dict.fromkeys(self.slots[name] for name in found):
            own = {name: found[name] for name in slot.names if name in found}
            first = next(iter(own.values()))
            apart = [name for name, weight in own.items() if not _same(weight, first)]
            for name in apart:
                self.model.all_tied_weights_keys.pop(name, None)
                pairs.append((slot.only([name]), own[name]))
            pairs.append((slot.only([name for name in slot.names if name not in apart]), first))
        return pairs


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, QuantizedTensor) and isinstance(b, QuantizedTensor):
        return a._spec == b._spec and torch.equal(as_tensor(a._storage), as_tensor(b._storage))
    return False


class _FromFloats(_Loading):
    """Quantizes each weight as Transformers reads it, so that only one is ever held in float."""

    def __init__(self, model: Any, config: PackmulConfig) -> None:
        super().__init__(model, config)
        recipe = config._recipe()
        recipe.check_patterns([module for slot in self.slots.values() for module in slot.modules])
        self.choices: dict[str, Choice] = {}
        self._packed: dict[str, QuantizedTensor] = {}
        self._error: Exception | None = None
        for name, slot in self.slots.items():
            if slot.role is not None:
                choice = recipe.choose(slot.modules, slot.role, slot.shape[-1])
                if isinstance(choice, Choice):
                    self.choices[name] = choice
            elif len(slot.shape) > 1 and not (recipe.skips(slot.modules) or is_router(slot.modules)):
                if name.endswith(("weight", "proj")):
                    self.unpackable[slot.names[0]] = slot.obstacle

    def convert(self, tensors: dict[str, Any], **_: Any) -> dict[str, Any]:
        """Transformers' hook on loaded tensors. It gets back stand-ins that take no memory."""
        for name in [name for name in tensors if name in self.choices]:
            tensor = tensors[name][0] if isinstance(tensors[name], list) else tensors[name]
            tensors[name] = tensor.new_zeros(()).expand(tensor.shape)
            if self._error is None:
                try:
                    matrix = tensor.mT if self.slots[name].transposed else tensor
                    self._packed[name] = self.choices[name].apply(name, matrix)
                except (ValueError, TypeError) as error:
                    self._error = error  # Transformers would bury it in a report
        return tensors

    def finish(self) -> None:
        if self._error is not None:
            raise self._error
        for slot, q in self.untie_differing(self._packed):
            self.place(slot, q)
        super().finish()


class _FromPacked(_Loading):
    """Hides the packed weights from Transformers, and reads them through our own checks."""

    def __init__(self, model: Any, config: PackmulConfig, files: Sequence[str] | None) -> None:
        super().__init__(model, config)
        if not files or not all(str(file).endswith(".safetensors") for file in files):
            raise ValueError("a quantized checkpoint must be loaded from safetensors files")
        settings = config._foreign or {"quant_method": "packmul"}
        checkpoint = Checkpoint(model.config.to_dict(), map(Path, files), settings)
        self._weights = self._claim(checkpoint)
        hidden = {name for found in self._weights for name in self.slots[found].names}
        for name in hidden:
            module, attribute = owner_of(model, name)
            if attribute in module._parameters:  # it stays, empty, for code that initializes it
                module.__dict__[attribute] = module._parameters[attribute].detach()  # type: ignore[union-attr]
                module._parameters[attribute] = None

        self._ties = dict(model.all_tied_weights_keys)
        model.all_tied_weights_keys = {k: v for k, v in self._ties.items() if k not in hidden}
        self._ignored = model._keys_to_ignore_on_load_unexpected
        model._keys_to_ignore_on_load_unexpected = {*(self._ignored or ()), *self._patterns}

    def _claim(self, checkpoint: Checkpoint) -> dict[str, Weight]:
        """The weights that Transformers can't load by itself, by parameter name."""
        rename = parameter_names(self.model, self.slots)
        claimed = {}
        self._patterns: list[str] = []
        for weight in checkpoint.weights:
            if (weight.packed or weight.rearranged) and (name := rename(weight.name)) in self.slots:
                claimed[name] = weight
                keys = {spelling for key in weight.keys for spelling in (key, rename(key))}
                self._patterns += [f"{re.escape(key)}$" for key in keys]
                self._patterns.append(rf"{re.escape(name)}(\.|$)")
        return claimed

    def finish(self) -> None:
        self.model.all_tied_weights_keys = self._ties
        self.model._keys_to_ignore_on_load_unexpected = self._ignored
        for slot in dict.fromkeys(self.slots[name] for name in self._weights):
            found = {name: self._weights[name].load() for name in slot.names if name in self._weights}
            for part, weight in self.untie_differing(found):
                if isinstance(weight, QuantizedTensor):
                    self.place(part, weight)
                else:
                    self._place_floats(part, as_tensor(weight))
        super().finish()

    def _place_floats(self, slot: Slot, values: torch.Tensor) -> None:
        expected = getattr(*owner_of(self.model, slot.names[0])).shape
        if values.shape != expected:
            shapes = f"{tuple(values.shape)}, but the config makes it {tuple(expected)}"
            raise ValueError(f"{slot.names[0]} has shape {shapes}")
        install_floats(self.model, slot, values.to(self.dtype_of(slot)))


register_quantization_config("packmul")(PackmulConfig)
register_quantizer("packmul")(PackmulQuantizer)
