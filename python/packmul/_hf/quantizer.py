"""The quantizer that Transformers calls while it loads and saves a model.

Modules are packed only after Transformers has finished. Until then the model is its own, which
keeps its casting, initializing and tying of weights away from packed bytes.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer

from packmul._files.tools.own import lowest_version
from packmul._hf.config import PackmulConfig
from packmul._hf.placement import DeviceMap, check_device_map, place, postpone_kernels
from packmul._hf.saving import portable_state_dict
from packmul._hf.slots import reorient_adapters
from packmul._hf.weights import WeightLoader
from packmul._torch.module import unpack
from packmul._torch.parameter import PackedParameter


class PackmulQuantizer(HfQuantizer):
    quantization_config: PackmulConfig

    def __init__(self, quantization_config: PackmulConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._loader: WeightLoader | None = None
        self._device_map: DeviceMap = None
        self._choose_kernels: Callable[[], None] | None = None

    def update_device_map(self, device_map: DeviceMap) -> None:
        """Transformers gets none, and loads on the CPU."""
        check_device_map(device_map)
        self._device_map = device_map

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        files, config = kwargs.get("checkpoint_files"), self.quantization_config
        self._loader = WeightLoader(
            model, config, self.pre_quantized, files, torch.get_default_dtype()
        )
        if self._device_map is not None:
            self._choose_kernels = postpone_kernels(model)
        return model

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        return self._loader.claim(weight_conversions) if self._loader else weight_conversions

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return self._loader is not None and param_name in self._loader.choices

    def get_quantize_ops(self) -> Any:
        return self._loader

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        loader, self._loader = self._loader, None
        assert loader is not None
        loader.finish()
        choose_kernels, self._choose_kernels = self._choose_kernels, None
        if choose_kernels is not None:
            place(model, self._device_map, self.quantization_config._max_memory, choose_kernels)
        self.quantization_config._foreign = None
        if self.quantization_config.dequantize:
            self.remove_quantization_config(model)
            vars(model.config).pop("_is_quantized", None)
        else:
            # Saving would undo the renaming and fusing done on load, and mangle packed tensors.
            model._weight_conversions = []
        return model

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        unpack(model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype))
        reorient_adapters(model)
        vars(model.config).pop("_is_quantized", None)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any], dict[str, str]]:
        packed = (p.quantized() for p in model.parameters() if isinstance(p, PackedParameter))
        self.quantization_config.format_version = lowest_version(packed)
        return portable_state_dict(model), {}

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def adopt(model: Any, recipe: Mapping[str, Any] | None = None) -> None:
    """Let a model whose layers were packed after loading be saved like any other of ours."""
    config = PackmulConfig.from_dict(recipe or {"format": None})
    model.config.quantization_config, model.hf_quantizer = config, PackmulQuantizer(config)
    model._weight_conversions = []
    weights = dict(model.named_parameters(remove_duplicate=False))
    if any(weights.get(a) is not weights.get(b) for a, b in model.all_tied_weights_keys.items()):
        model.config.tie_word_embeddings, model.all_tied_weights_keys = False, {}


# Transformers has no way to register for this.
_auto = vars(sys.modules["transformers.quantizers.auto"])
_auto["LOADING_ATTRIBUTES_CONFIG_TYPES"] = (
    *_auto.get("LOADING_ATTRIBUTES_CONFIG_TYPES", ()),
    PackmulConfig,
)
register_quantization_config("packmul")(PackmulConfig)
register_quantizer("packmul")(PackmulQuantizer)
