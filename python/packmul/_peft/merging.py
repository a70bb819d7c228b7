"""Merging any method's adapters into packed weights.

A merge first replaces the packed weight by floats, and unmerging puts it back unchanged.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from torch import Tensor, nn

from packmul._functions import dequantize, quantize
from packmul._shapes import parse_spec
from packmul._tensor import QuantizedTensor
from packmul._torch.module import PackedModule
from packmul._torch.parameter import PackedParameter

# On a module: for each weight that has been merged into, the packed one.
_SET_ASIDE = "_before_merging"


def _places(layer: Any) -> Iterator[tuple[PackedModule, str]]:
    """The weights that merging `layer` may write."""
    only = getattr(layer, "parameter_name", None)
    base = layer.get_base_layer()
    for module in [base] if only else base.modules():
        if isinstance(module, PackedModule):
            yield from ((module, name) for name in module._parameters if only in (None, name))


def _unpack(layer: Any) -> None:
    for module, name in _places(layer):
        if isinstance(weight := module._parameters[name], PackedParameter):
            if not layer.merged:  # or else it was packed with the adapter in it
                vars(module).setdefault(_SET_ASIDE, {})[name] = weight
            module._parameters[name] = weight.to_float(requires_grad=False)


def _repack(layer: Any) -> None:
    """Once nothing is merged any more."""
    if layer.merged:
        return
    for module, name in _places(layer):
        if (weight := vars(module).get(_SET_ASIDE, {}).pop(name, None)) is not None:
            like: Any = module._parameters[name]  # the model may have moved meanwhile
            weight.convert(
                lambda t, like=like: t.to(like if t.is_floating_point() else like.device)
            )
            setattr(module, name, weight)


def _on_floats(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(self, "base_layer"):
            return method(self, *args, **kwargs)
        _unpack(self)
        try:
            return method(self, *args, **kwargs)
        finally:
            _repack(self)

    return wrapped


def _then_ordinary(unload: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(unload)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        model = unload(self, *args, **kwargs)
        for module in model.modules():
            all_merged = vars(module).pop(_SET_ASIDE, None) and not module._packed_parameters()
            if all_merged and getattr(module, "share", None) is None:
                module._unpack({})
        return model

    return wrapped


def _wrap_everywhere(root: type, wrappers: dict[str, Callable[..., Any]]) -> None:
    """In every subclass that has its own, those of methods that are yet to be imported too."""

    def wrap(kind: type) -> None:
        for name, wrapper in wrappers.items():
            if name in vars(kind):
                setattr(kind, name, wrapper(vars(kind)[name]))

    def on_subclass(kind: type, /, **options: Any) -> None:
        super(root, kind).__init_subclass__(**options)  # type: ignore[arg-type]
        wrap(kind)

    def family(kind: type) -> set[type]:
        return {kind}.union(*map(family, kind.__subclasses__()))

    for kind in family(root):
        wrap(kind)
    root.__init_subclass__ = classmethod(on_subclass)  # type: ignore[assignment]


_wrap_everywhere(BaseTunerLayer, {"merge": _on_floats, "unmerge": _on_floats})
_wrap_everywhere(BaseTuner, {"_unload_and_optionally_merge": _then_ordinary})


def merge_and_requantize(model: Any) -> tuple[Any, dict[str, float]]:
    """Merge a PEFT model's active adapters, and round the results back into their formats.

    Rounding erases changes smaller than half a step, and LoRA's usually are. So this also returns,
    for each weight, the size of the rounding error relative to that of the adapter's change: near 0
    if the change survived, and 1 or more if it is lost. PEFT's `merge_and_unload` loses nothing,
    but leaves the merged weights in float.
    """
    lost = {}
    base = model.get_base_model()
    paths = {module: path.replace(".base_layer", "") for path, module in base.named_modules()}
    for layer in paths:
        if not isinstance(layer, BaseTunerLayer) or not any(_places(layer)):
            continue
        if not layer.merged:
            layer.merge(safe_merge=True)
        for module, name in _places(layer):
            if (before := vars(module).get(_SET_ASIDE, {}).pop(name, None)) is not None:
                after, lost[f"{paths[module]}.{name}"] = _rounded(getattr(module, name), before)
                setattr(module, name, after)
    if not lost:
        raise ValueError("merge_and_requantize: the model has no active adapter on a packed weight")
    typical = sorted(lost.values())[len(lost) // 2]
    warnings.warn(
        f"requantizing made errors typically {typical:.2f} times the size of the adapters' changes",
        stacklevel=2,
    )
    for layer in paths:  # so that PEFT does not merge them a second time
        if isinstance(layer, BaseTunerLayer) and any(_places(layer)):
            layer.merge = lambda *_, **__: None
    return model.merge_and_unload(), lost


def _rounded(merged: nn.Parameter, before: PackedParameter) -> tuple[PackedParameter, float]:
    turned, old = not before.is_plain, before.quantized()
    values = merged.detach().mT if turned else merged.detach()
    new = _like(old, values)
    error = (dequantize(new, torch.float32) - values).norm()
    change = (values.float() - dequantize(old, values.dtype)).norm()
    if not change:
        return before, 0.0
    return PackedParameter(new, dtype=merged.dtype, transposed=turned), float(error / change)


def _like(q: QuantizedTensor, values: Tensor) -> QuantizedTensor:
    spec = parse_spec(q._spec)
    has_choice = q.format.startswith(("affine", "int", "fp8"))
    return quantize(
        values.to(q.dtype),
        q.format,
        q.group_size,
        q.axis,
        double_quant=q.double_quant,
        scale_dtype=spec.scale_dtype if has_choice else None,
        zero_point=spec.zero_point,
    )
