"""Quantization-aware training: float layers that compute with fake-quantized weights and inputs."""

from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from packmul._functions import quantize
from packmul._recipe import as_patterns, check_patterns, matches
from packmul._torch.layers import Linear
from packmul._torch.module import is_conv1d
from packmul._torch.qat import FakeQuantize, quantize_input

Model = TypeVar("Model", bound=nn.Module)

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def add_fake_quantization(
    model: Model,
    weights: str | None = None,
    inputs: str | None = None,
    *,
    group_size: int | None = None,
    method: str | None = None,
    scale_rule: str | None = None,
    skip: Iterable[str] | None = None,
) -> Model:
    """Make the linear and convolution layers of `model` see quantized values, in place.

    Groups run along each layer's input features or channels.

    Args:
        weights, inputs: The format for each, or None to leave it in float.
        skip: Globs over whole module names, for layers to leave alone.
    """
    if weights is None and inputs is None:
        raise ValueError("add_fake_quantization: give a format for weights, inputs or both")
    layers = {name: m for name, m in model.named_modules() if _weight_axis(m) is not None}
    skip = as_patterns(skip)
    check_patterns("skip", skip, list(layers))
    options = {"group_size": group_size, "method": method, "scale_rule": scale_rule}

    changes = []
    for name, layer in layers.items():
        if any(matches(pattern, [name]) for pattern in skip):
            continue
        if _weight_quantizer(layer) or hasattr(layer, "input_quantizer"):
            raise ValueError(f"add_fake_quantization: '{name}' already has it")
        if inputs and type(layer) is nn.modules.linear.NonDynamicallyQuantizableLinear:
            raise ValueError(
                f"add_fake_quantization: the input of '{name}' can't be reached; skip it"
            )
        on_weight = weights and FakeQuantize(
            "weight", format=weights, axis=_weight_axis(layer), **options
        )
        on_input = inputs and FakeQuantize(
            "activation", format=inputs, axis=_input_axis(layer), **options
        )
        changes.append((layer, on_weight, on_input))
    for layer, on_weight, on_input in changes:
        if on_weight:
            parametrize.register_parametrization(layer, "weight", on_weight)
        if on_input:
            quantize_input(layer, on_input)
    return model


def pack_fake_quantized(model: nn.Module) -> nn.Module:
    """Replace each linear layer that has fake-quantized weights by a packed one.

    The outputs stay the same: the packed layers are `exact`, and keep quantizing their inputs.
    Convolutions stay as they are. This works in place, unless `model` is itself such a layer.
    """
    packed: dict[nn.Module, nn.Module] = {}
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        quantizer = _weight_quantizer(layer)
        plain = parametrize.type_before_parametrizations(layer) is nn.Linear or is_conv1d(layer)
        if quantizer is None or not plain:
            continue
        if layer not in packed:
            packed[layer] = _packed(layer, quantizer)
        if not name:
            return packed[layer]
        model.set_submodule(name, packed[layer])
    if not packed:
        raise ValueError("pack_fake_quantized: no linear layer has fake-quantized weights")
    if hasattr(model, "all_tied_weights_keys"):  # one of Transformers'
        from packmul._hf.quantizer import adopt

        adopt(model)
    return model


def _packed(layer: Any, quantizer: FakeQuantize) -> Linear:
    weight = layer.parametrizations.weight.original
    options: dict[str, Any] = quantizer.options | {"axis": -1}
    q = quantize(weight.T if is_conv1d(layer) else weight, **options)
    packed = Linear(q, layer.bias, precision="exact").train(layer.training)
    if is_conv1d(layer):
        packed._float_class = parametrize.type_before_parametrizations(layer)
    if hasattr(layer, "input_quantizer"):
        quantize_input(packed, layer.input_quantizer)
    return packed


def _weight_axis(layer: nn.Module) -> int | None:
    if isinstance(layer, _TRANSPOSED_CONVOLUTIONS) or is_conv1d(layer):
        return 0
    return (
        1
        if isinstance(layer, (nn.Linear, *_CONVOLUTIONS)) and not isinstance(layer, Linear)
        else None
    )


def _input_axis(layer: nn.Module) -> int:
    """Counted from the end, since a convolution's input need not have a batch axis."""
    return -1 - len(getattr(layer, "kernel_size", ()))


def _weight_quantizer(layer: Any) -> FakeQuantize | None:
    steps = layer.parametrizations.weight if parametrize.is_parametrized(layer, "weight") else ()
    return next((step for step in steps if isinstance(step, FakeQuantize)), None)
