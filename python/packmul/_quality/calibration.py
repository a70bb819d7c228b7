"""Rounding a model's layers to suit the inputs that they really get.

All the text goes through the model in one pass, and each layer is rounded as the text reaches it.
So a layer sees the errors of those before it, and no architecture needs code of its own. The model
stays in its stored type, and only the layer that is running is in float32, with its statistics.
"""

import contextlib
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from packmul._arrays import as_tensor
from packmul._files.planning import Layer
from packmul._files.progress import progress
from packmul._files.quantizing import Rounded
from packmul._functions import dequantize
from packmul._hf.naming import parameter_names
from packmul._hf.slots import Slot, find_slots, owner_of
from packmul._quality.statistics import statistics_of
from packmul._recipe import LayerKind, Statistics

# A head that is also the embedding is looked up as well, and there every input counts alike.
_TIED_DAMPING = 1.0


class _Finished(Exception):
    """Ends the pass before the logits, which would be larger than all else together."""


def calibrate(model: Any, windows: Tensor, layers: Sequence[Layer]) -> Rounded:
    """Round `layers`, which are of the float `model`'s files. The model is spoilt."""
    with progress(len(layers), "layer", "Calibrating") as bar, torch.no_grad():
        run = _Pass(model, layers, bar.update)
        with contextlib.suppress(_Finished):
            model(windows, use_cache=False)
    return run.result


class _Pass:
    """Hooks on a model, which round its layers when it is run."""

    def __init__(self, model: Any, layers: Sequence[Layer], advance: Callable[[], Any]) -> None:
        self.result = Rounded()
        self._advance = advance
        self._last: tuple[Tensor, Statistics | None] | None = None
        self._stored: dict[nn.Parameter, Tensor] = {}

        slots = find_slots(model)
        rename = parameter_names(model, slots)
        found: dict[nn.Module, dict[str, tuple[Layer, Slot]]] = defaultdict(dict)
        for layer in layers:
            own_name = rename(layer.name)
            slot = slots.get(own_name)
            if slot is None or not _holds(model, slot, layer):
                self.result.uncalibrated[layer.name] = "not a layer that the model runs as stored"
                continue
            self.result.uncalibrated[layer.name] = (
                "on this text the model never calls it as a layer"
            )
            for name in slot.names:
                module, attribute = owner_of(model, name)
                if name == own_name or attribute not in found[module]:  # files may hold a tie twice
                    found[module][attribute] = layer, slot
                self._stored[getattr(module, attribute)] = getattr(module, attribute).data

        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.is_floating_point() and tensor not in self._stored:
                tensor.data = tensor.data.float()
        head = model.get_output_embeddings()
        for module, own in found.items():
            module.register_forward_pre_hook(functools.partial(self._enter, own), with_kwargs=True)
            module.register_forward_hook(self._leave)
        if head is not None:
            head.register_forward_pre_hook(_finish)

    def _enter(
        self, own: dict[str, tuple[Layer, Slot]], module: Any, args: Any, kwargs: Any
    ) -> None:
        inputs = inspect.signature(module.forward).bind(*args, **kwargs).args
        for attribute in sorted(own, key=lambda name: name == "down_proj"):  # which comes second
            layer, slot = own[attribute]
            done = layer.name in self.result.weights
            if slot.role is LayerKind.EXPERTS and not done:
                self._round_experts(layer, module, attribute, *inputs[:3])
            elif isinstance(module, nn.Embedding):
                if not done:  # it has no inputs to go by, unless it turns out to be the head too
                    self._round(layer, lambda _: None)
            elif slot.role in (LayerKind.EMBEDDING, LayerKind.HEAD) and len(slot.names) > 1:
                self._round_linear(layer, inputs[0], _TIED_DAMPING)
            elif not done:
                self._round_linear(layer, inputs[0])
            values = as_tensor(dequantize(self.result.weights[layer.name], "float32"))
            getattr(module, attribute).data = values.mT if slot.transposed else values

    def _leave(self, module: nn.Module, *_: Any) -> None:
        for parameter in module.parameters(recurse=False):
            parameter.data = self._stored.get(parameter, parameter.data)

    def _round_linear(self, layer: Layer, inputs: Tensor, damping: float = 0) -> None:
        # Queries, keys and values share their inputs, as do gate and up.
        if self._last is None or self._last[0] is not inputs:
            self._last = inputs, statistics_of(inputs, layer.name, damping)
        statistics = self._last[1]
        self._round(layer, lambda _: statistics)
        if statistics is None:
            self.result.uncalibrated[layer.name] = "its inputs are all zero"

    def _round_experts(
        self,
        layer: Layer,
        module: Any,
        attribute: str,
        rows: Tensor,
        chosen: Tensor,
        shares: Tensor,
    ) -> None:
        unseen = []

        def statistics(expert: int) -> Statistics | None:
            token, place = torch.where(chosen == expert)
            inputs = rows[token]
            if attribute == "down_proj":
                inputs = _first_half(module, expert, inputs)
            # An expert's errors reach the output in proportion to its share.
            found = statistics_of(inputs * shares[token, place, None], layer.name)
            if found is None:
                unseen.append(expert)
            return found

        self._round(layer, statistics)
        if unseen:
            name = f"{layer.name}[{', '.join(map(str, unseen))}]"
            self.result.uncalibrated[name] = "experts that saw no tokens"

    def _round(self, layer: Layer, statistics: Callable[[int], Statistics | None]) -> None:
        if layer.name not in self.result.weights:
            self._advance()
        self.result.weights[layer.name] = layer.choice.apply(layer.name, layer.load(), statistics)
        self.result.uncalibrated.pop(layer.name, None)


def _holds(model: Any, slot: Slot, layer: Layer) -> bool:
    """Whether the slot has the layer's values. Transformers rearranges some as it loads them."""
    if slot.role is None:
        return False
    held = model.get_parameter(slot.names[0])
    held, stored = held.mT if slot.transposed else held, as_tensor(layer.load()).to(held.dtype)
    return held.shape == stored.shape and bool((held.eq(stored) | stored.isnan()).all())


def _first_half(experts: Any, expert: int, rows: Tensor) -> Tensor:
    """What an expert's down projection is given."""
    name = "gate_up_proj" if experts.has_gate else "up_proj"
    weight = getattr(experts, name)[expert]
    rows = rows @ (weight if experts.is_transposed else weight.mT)
    if experts.has_bias:
        rows += getattr(experts, f"{name}_bias")[expert]
    hidden: Tensor = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    return hidden


def _finish(*_: Any) -> None:
    raise _Finished
