"""LoRA on packed layers, through PEFT's ordinary calls. This is imported when PEFT is.

PEFT's own layers train well enough on a packed base, but merging, DoRA and some initializations
read the weight as floats. So packed modules get subclasses that decode first, or refuse.
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners.lora import layer as lora
from peft.tuners.lora.model import LoraModel
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from packmul._functions import dequantize, quantize
from packmul._grouped import gmm
from packmul._tensor import QuantizedTensor
from packmul._torch.experts import Experts
from packmul._torch.layers import Embedding, Linear
from packmul._torch.parameter import PackedModule, PackedParameter, is_transposed


class _OnPacked:
    """Merging replaces the packed weight by floats, and unmerging puts it back unchanged."""

    _packed: tuple[Any, ...] = ()  # while merged; in a tuple, it is not registered

    def update_layer(self: Any, *args: Any, config: Any, **kwargs: Any) -> None:
        start = config.init_lora_weights
        if config.use_dora or self.resolve_lora_variant(config=config) is not None:
            name = "DoRA" if config.use_dora else "this variant of LoRA"
            raise ValueError(f"packmul does not support {name} on packed weights; use plain LoRA")
        if start not in (True, False, "gaussian"):
            raise ValueError(
                f"init_lora_weights={start!r} needs float weights, but these are packed"
            )
        super().update_layer(*args, config=config, **kwargs)  # type: ignore[misc]

    def merge(self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        wanted = self.active_adapters if adapter_names is None else adapter_names
        if not self._packed and any(name in self.r for name in wanted):
            self._packed = (self._unpack(),)
        super().merge(safe_merge, adapter_names)  # type: ignore[misc]

    def unmerge(self: Any) -> None:
        super().unmerge()  # type: ignore[misc]
        if self._packed:
            self._repack(*self._packed)
            self._packed = ()

    def _unpack(self: Any) -> Any:
        packed = self.base_layer
        self.base_layer = packed.to_float()
        self.fan_in_fan_out = is_transposed(self.base_layer) or isinstance(packed, Embedding)
        return packed

    def _repack(self: Any, packed: Any) -> None:
        self.base_layer = packed

    def _original(self: Any) -> PackedParameter:
        weight: PackedParameter = self._packed[0].weight
        return weight

    def _merged(self: Any) -> Tensor:
        weight: Tensor = self.base_layer.weight
        return weight.T if is_transposed(self.base_layer) else weight

    def _keep(self: Any, weight: PackedParameter) -> None:
        (self.base_layer,) = self._packed
        self.base_layer.weight = weight


class LinearLora(_OnPacked, lora.Linear):
    pass


class EmbeddingLora(_OnPacked, lora.Embedding):
    pass


class ParamWrapper(_OnPacked, lora.ParamWrapper):
    """For `target_parameters` on experts. PEFT knows this kind of layer by its class's name.

    Adapters have PEFT's shapes, so they also load on the float model. Instead of being added to
    the weight at each step, they run beside it as two thin grouped products.
    """

    def _get_in_out_features(self, module: nn.Module) -> Any:
        weight = self.get_param()
        if not isinstance(weight, PackedParameter):
            return super()._get_in_out_features(module)
        self.num_experts, outputs, inputs = weight.quantized().shape
        self._param_ndim = 3
        return (inputs, outputs) if self.get_base_layer().is_transposed else (outputs, inputs)

    @contextlib.contextmanager
    def _activate_lora(self, active_adapters: list[str]) -> Iterator[None]:
        adapters = self.get_base_layer().adapters
        adapters[self.parameter_name] = [
            functools.partial(self._low_rank, name)
            for name in active_adapters
            if name in self.lora_A
        ]
        try:
            yield
        finally:
            del adapters[self.parameter_name]

    def _low_rank(self, adapter: str, rows: Tensor, sizes: Tensor) -> Tensor:
        down = self.lora_A[adapter].weight.unflatten(0, (self.num_experts, -1))
        up = self.lora_B[adapter].weight.unflatten(1, (-1, self.num_experts)).permute(2, 1, 0)
        thin = gmm(rows, down, sizes, transpose_rhs=True, out_dtype=down.dtype)
        change: Tensor = gmm(thin * self.scaling[adapter], up, sizes)
        return change

    def _unpack(self) -> Any:
        experts, weight = self.get_base_layer(), self.get_param()
        if isinstance(weight, PackedParameter):
            self._keep(weight.to_float(experts.float_dtype, experts.is_transposed))
            self.get_param().requires_grad_(False)
        return weight

    def _repack(self, packed: Any) -> None:
        self._keep(packed)

    def _original(self) -> Any:
        return self._packed[0]

    def _merged(self) -> Tensor:
        weight: Tensor = self.get_param()
        return weight.mT if self.get_base_layer().is_transposed else weight

    def _keep(self, weight: nn.Parameter) -> None:
        self.get_base_layer().register_parameter(self.parameter_name, weight)


def merge_and_requantize(model: Any) -> tuple[Any, dict[str, float]]:
    """Merge a PEFT model's active adapters, and round the results back into their formats.

    Rounding erases changes smaller than half a step, and LoRA's usually are. So this also returns,
    for each weight, the size of the rounding error relative to that of the adapter's change: near 0
    if the change survived, and 1 or more if it is lost. PEFT's `merge_and_unload` loses nothing,
    but leaves the merged weights in float.
    """
    lost = {}
    layers = [
        (path, m) for path, m in model.get_base_model().named_modules() if isinstance(m, _OnPacked)
    ]
    for path, layer in layers:
        any_layer: Any = layer
        if not any_layer.merged:
            any_layer.merge(safe_merge=True)
        if not (layer._packed and isinstance(layer._original(), PackedParameter)):
            continue
        before, merged = layer._original().quantized(), layer._merged().detach()
        after = _like(before, merged)
        error = (dequantize(after, torch.float32) - merged).norm()
        change = (merged.float() - dequantize(before, merged.dtype)).norm()
        name = f"{path.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}"
        lost[name] = float(error / change) if change else 0.0
        layer._keep(PackedParameter(after) if change else layer._original())
    if not lost:
        raise ValueError("merge_and_requantize: the model has no active adapter on a packed weight")
    typical = sorted(lost.values())[len(lost) // 2]
    warnings.warn(
        f"requantizing made errors typically {typical:.2f} times the size of the adapters' changes",
        stacklevel=2,
    )
    with warnings.catch_warnings():  # the adapters on float layers are still to be merged
        warnings.filterwarnings("ignore", ".*(already merged|Already following)")
        return model.merge_and_unload(), lost


def _like(q: QuantizedTensor, values: Tensor) -> QuantizedTensor:
    return quantize(values.to(q.dtype), q.format, q.group_size, q.axis, double_quant=q.double_quant)


def _choose_our_layers() -> None:
    """PEFT takes custom layers from a config, but a saved adapter's config does not keep them."""
    create = LoraModel._create_and_replace
    ours = {Linear: LinearLora, Embedding: EmbeddingLora, Experts: ParamWrapper}

    @functools.wraps(create)
    def create_for_packed(
        self: Any, config: Any, name: str, target: Any, *args: Any, **kwargs: Any
    ) -> Any:
        base = target.get_base_layer() if hasattr(target, "base_layer") else target
        if not isinstance(base, PackedModule):
            return create(self, config, name, target, *args, **kwargs)
        if isinstance(base, Experts) != bool(kwargs.get("parameter_name")):
            raise ValueError(
                "name packed experts in target_parameters, and other layers in target_modules"
            )
        # Preparing a model for training casts its parameters without telling its modules.
        base.float_dtype = getattr(self.model, "dtype", base.float_dtype)
        theirs = config._custom_modules
        config._custom_modules = ours | (theirs or {})
        try:
            return create(self, config, name, target, *args, **kwargs)
        finally:
            config._custom_modules = theirs

    LoraModel._create_and_replace = create_for_packed


def _unpack_what_is_trained_whole() -> None:
    """`modules_to_save` and `trainable_token_indices` need floats."""
    wrap = AuxiliaryTrainingWrapper.__init__

    @functools.wraps(wrap)
    def wrap_floats(self: Any, module_to_save: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(module_to_save, PackedModule):
            module_to_save = module_to_save.to_float().requires_grad_(False)
        wrap(self, module_to_save, *args, **kwargs)

    AuxiliaryTrainingWrapper.__init__ = wrap_floats


_choose_our_layers()
_unpack_what_is_trained_whole()
