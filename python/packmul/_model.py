"""Packing the layers of a model that is already in memory."""

import json
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn

from packmul._calibration.given import Inputs, is_asked
from packmul._calibration.parameters import calibrated, searching
from packmul._calibration.streaming import Subject
from packmul._hf.slots import (
    Slot,
    choose,
    describe_obstacles,
    find_slots,
    install,
    owner_of,
    reorient_adapters,
)
from packmul._options import precision_named
from packmul._recipe import (
    DEFAULT_EMBEDDING_FORMAT,
    DEFAULT_FORMAT,
    Choice,
    Recipe,
    as_patterns,
    check_precision,
)
from packmul._tensor import QuantizedTensor
from packmul._torch.module import packed_parameters
from packmul._torch.parameter import PackedParameter

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    module: Model,
    format: str = DEFAULT_FORMAT,
    group_size: int | None = None,
    method: str | None = None,
    double_quant: bool = False,
    *,
    calibrate: Any = None,
    embedding_format: str | None = DEFAULT_EMBEDDING_FORMAT,
    skip: Iterable[str] | None = None,
    overrides: Mapping[str, str | Mapping[str, Any]] | None = None,
    precision: str | None = None,
    grad_precision: str = "exact",
    dequantize: bool = False,
) -> Model:
    """Pack the linear layers, embeddings and experts of any torch module, in place.

    The arguments are `PackmulConfig`'s, and `calibrate` is `from_pretrained`'s. What is already
    packed stays as it is, and so do PEFT's adapters. After an error the module is unchanged. One on
    the meta device is made ready for `load_state_dict`.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"quantize_model takes a torch.nn.Module, not {type(module).__name__}")
    check_precision(precision)
    precision_named(grad_precision, "grad_precision")
    linear = Choice(format, group_size, method, double_quant)
    embedding = Choice(embedding_format) if embedding_format else None
    recipe = Recipe(linear, embedding, as_patterns(skip), dict(overrides or {}))
    inputs = Inputs(calibrate) if is_asked(calibrate) else None
    recipe = searching(recipe) if inputs else recipe

    slots = find_slots(module)
    choices, obstacles = choose(slots, recipe)
    trained = set(_adapter_parameters(module))
    wanted = {}
    for name, choice in choices.items():
        slot, weight = slots[name], module.get_parameter(name)
        if name == slot.names[0] and type(weight) is nn.Parameter and weight not in trained:
            wanted[slot] = choice
    if inputs:
        if not wanted:
            raise ValueError(f"calibrate: {type(module).__name__} has no float weight to pack")
        results = _calibrated(module, wanted, inputs)
    else:
        results = {
            slot: _quantized(module.get_parameter(slot.names[0]).detach(), slot, choice)
            for slot, choice in wanted.items()
        }
    if not results and not packed_parameters(module):
        raise ValueError(f"quantize_model: {type(module).__name__} has no weight to pack")

    for slot, q in results.items():
        if dequantize:
            values = PackedParameter(q, dtype=slot.dtype, transposed=slot.transposed).dequantize()
            module.get_parameter(slot.names[0]).data = values.contiguous()
        else:
            own = getattr(owner_of(module, slot.names[0])[0], "precision", None)
            forward = precision or (own if own in ("exact", "fast") else None)
            install(module, slot, q, forward, grad_precision)
    if not dequantize:
        reorient_adapters(module)
        for model in _transformers_models(module):
            from packmul._hf.quantizer import adopt

            before = getattr(model.config, "quantization_config", None)
            recorded = recipe.to_config() | ({"calibrated": True} if inputs else {})
            if getattr(before, "format", recorded["format"]) != recorded["format"]:
                recorded = {"format": None}  # it is no one recipe's work
            adopt(model, recorded | {"precision": precision or getattr(before, "precision", None)})
        if obstacles:
            warnings.warn(describe_obstacles(obstacles), stacklevel=2)
    return module


def _calibrated(
    module: nn.Module, choices: Mapping[Slot, Choice], inputs: Inputs
) -> dict[Slot, QuantizedTensor]:
    if any(parameter.is_meta for parameter in module.parameters()):
        raise ValueError("calibrate needs the model's weights, but some are on the meta device")
    subject = Subject(module)
    modes = {each: each.training for each in module.modules()}
    try:
        name = str(getattr(module, "name_or_path", ""))
        batches = inputs.batches(module, module.eval, name, {})
    finally:
        for each, training in modes.items():
            each.training = training
    done = calibrated(subject, batches, choices)
    return {slot: q.to(subject.held[slot].device) for slot, q in done.items()}


def _quantized(weight: torch.Tensor, slot: Slot, choice: Choice) -> QuantizedTensor:
    values = weight.float() if weight.dtype == torch.float64 else weight
    if values.is_meta:
        return _placeholder(values.dtype, slot.shape, choice)
    values = (values.mT if slot.transposed else values).cpu()
    return choice.apply(slot.names[0], values).to(weight.device)


def _placeholder(dtype: torch.dtype, shape: tuple[int, ...], choice: Choice) -> QuantizedTensor:
    """It has no bytes, and loading replaces its spec."""
    row = replace(choice, axis=-1).apply("", torch.zeros(1, shape[-1], dtype=dtype, device="cpu"))
    spec = json.loads(row._spec) | {"shape": shape, "axis": len(shape) - 1}
    return QuantizedTensor(json.dumps(spec), torch.empty(0, dtype=torch.int8, device="meta"))


def _adapter_parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    for module in model.modules():
        for name in getattr(type(module), "adapter_layer_names", ()):
            if isinstance(adapters := getattr(module, name, None), nn.Module):
                yield from adapters.parameters()


def _transformers_models(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost ones that hold packed weights, since those are what gets saved."""
    if "all_tied_weights_keys" not in vars(module):
        for child in module.children():
            yield from _transformers_models(child)
    elif packed_parameters(module):
        yield module
