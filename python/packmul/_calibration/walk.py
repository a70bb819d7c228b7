"""Meeting each of a model's weights in turn, with the moments of its inputs at hand."""

import contextlib
import functools
from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from packmul._calibration.batches import Batch
from packmul._calibration.lockstep import Arrival, in_lockstep
from packmul._calibration.residuals import find_residuals
from packmul._calibration.statistics import Moments, Rows
from packmul._calibration.streaming import Weights
from packmul._hf.slots import Slot
from packmul._recipe import LayerKind

# A head that is also the embedding is looked up as well, and there every input counts alike.
TIED_DAMPING = 1.0


@dataclass(frozen=True)
class Turn:
    slot: Slot
    # Of one of its matrices, by index. A table that is only looked up has none.
    moments: Callable[[int], Moments] | None

    @property
    def damping(self) -> float:
        return TIED_DAMPING if self.slot.role is LayerKind.EMBEDDING else 0


def walk(
    weights: Weights, batches: Sequence[Batch], wanted: Collection[Slot], *, correcting: bool
) -> Generator[Turn, None, None]:
    """Those of `wanted` that the model calls, each once. What is rounded meanwhile takes effect.

    With `correcting`, the float model runs alongside, so that the moments know the drift from it.
    """
    model, layers = weights.subject.model, weights.layers
    multiplied = {s for m, own in layers.items() if not _looks_up(m) for s in own.values()}
    pending, shared = set(wanted), _SharedMoments()

    with weights.installed():
        residuals = {}
        if correcting:
            run = functools.partial(min(batches, key=lambda b: b.size).run, weights.subject)
            linear = [m for m, own in layers.items() if "weight" in own and not _looks_up(m)]
            residuals = find_residuals(model, linear, run)
        steps = in_lockstep(weights, batches, layers, residuals, correcting)
        with contextlib.closing(steps):
            for module, arrivals in steps:
                shared.forget_unless(arrivals)
                own = layers[module]
                for attribute in sorted(own, key=lambda name: name == "down_proj"):  # goes second
                    slot = own[attribute]
                    if slot not in pending or (_looks_up(module) and slot in multiplied):
                        continue
                    pending.remove(slot)
                    if _looks_up(module):
                        yield Turn(slot, None)
                    elif slot.role is LayerKind.EXPERTS:
                        experts = _Experts(weights, module, own, arrivals)
                        yield Turn(slot, functools.partial(experts.moments, attribute))
                    else:
                        yield Turn(slot, functools.partial(shared.of, weights, slot, arrivals))
                if not pending:
                    return  # often before the logits, which are larger than all else


def _looks_up(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding)


def _flat(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1]).float()


class _SharedMoments:
    """Queries, keys and values have the same inputs, as do gate and up."""

    def __init__(self) -> None:
        self._inputs: list[tuple[Tensor, int]] = []
        self._moments: Moments | None = None

    def forget_unless(self, arrivals: Sequence[Arrival]) -> None:
        same = len(arrivals) == len(self._inputs) and all(
            call.inputs[0] is tensor and tensor._version == version and call.residual is None
            for (call, _), (tensor, version) in zip(arrivals, self._inputs, strict=True)
        )
        if not same:
            self._inputs, self._moments = [], None

    def of(self, weights: Weights, slot: Slot, arrivals: Sequence[Arrival], _: int) -> Moments:
        if self._moments is not None:
            return self._moments
        if wrong := {call.inputs[0].shape[-1] for call, _ in arrivals} - {slot.shape[-1]}:
            raise ValueError(f"it takes {slot.shape[-1]} inputs, but a batch gives it {min(wrong)}")
        rows = [_rows_of(arrival, slot.names[0]) for arrival in arrivals]
        if any(each.residuals for each in rows):
            return Moments(rows, weights.matrix(slot))
        if any(call.batch.emphasis for call, _ in arrivals):
            return Moments(rows)
        self._inputs = [(call.inputs[0], call.inputs[0]._version) for call, _ in arrivals]
        self._moments = Moments(rows)
        return self._moments


def _rows_of(arrival: Arrival, name: str) -> Rows:
    call, twin = arrival
    inputs = call.inputs[0]
    weights = call.batch.weights_of(inputs)
    if (emphasis := call.batch.emphasis.get(name)) is not None and len(emphasis) == len(weights):
        weights *= emphasis.to(weights)
    # An expert that is a module of its own gets other tokens in the float model.
    if ".experts." in name or twin is None or twin.inputs[0].shape != inputs.shape:
        return Rows(_flat(inputs), weights)
    added = [each.residual for each in (call, twin) if each.residual is not None]
    fit = [each.shape[:-1] for each in added] == [inputs.shape[:-1]] * 2
    residuals = (_flat(added[0]), _flat(added[1])) if fit else None
    return Rows(_flat(inputs), weights, _flat(twin.inputs[0]), residuals)


class _Experts:
    """Each has the tokens that the rounded model sends to it."""

    def __init__(
        self, weights: Weights, module: Any, slots: dict[str, Slot], arrivals: Sequence[Arrival]
    ) -> None:
        self._weights, self._module, self._arrivals = weights, module, arrivals
        self._first = next(name for name in slots if name != "down_proj")
        self._slot = slots[self._first]

    def moments(self, attribute: str, expert: int) -> Moments:
        routed = [self._routed(arrival, expert) for arrival in self._arrivals]
        inputs = torch.cat([own for own, _, _ in routed])
        shares = torch.cat([own for _, own, _ in routed])
        twins = [twin for *_, twin in routed if twin is not None]
        originals = torch.cat(twins) if len(twins) == len(routed) else None
        if attribute == "down_proj":
            inputs = self._first_half(expert, inputs, rounded=True)
            if originals is not None:
                originals = self._first_half(expert, originals, rounded=False)
        return Moments([Rows(inputs, shares, originals)])

    def _routed(self, arrival: Arrival, expert: int) -> tuple[Tensor, Tensor, Tensor | None]:
        call, twin = arrival
        rows = _flat(call.inputs[0])
        if len(call.inputs) == 1:  # Llama 4 gives each expert every token, as zeros if not its own
            rows = rows.chunk(self._slot.shape[0])[expert]
            rows = rows[rows.any(1)]
            return rows, rows.new_full((len(rows),), call.batch.weight), None
        _, chosen, shares = call.inputs[:3]
        token, place = torch.where(chosen == expert)
        # An expert's errors reach the output in proportion to its share.
        weights = shares[token, place].float().square() * call.batch.weights_of(rows)[token]
        paired = twin is not None and twin.inputs[0].shape == call.inputs[0].shape
        return rows[token], weights, _flat(twin.inputs[0])[token] if twin and paired else None

    def _first_half(self, expert: int, rows: Tensor, rounded: bool) -> Tensor:
        """What an expert's down projection is given."""
        module = self._module
        rows = rows @ self._weights.one_of(self._slot, expert, rounded=rounded).mT
        if (bias := getattr(module, f"{self._first}_bias", None)) is not None:
            rows += bias[expert]
        if hasattr(module, "has_gate"):
            return cast(Tensor, (module._apply_gate if module.has_gate else module.act_fn)(rows))
        gate, up = rows.chunk(2, -1)
        return cast(Tensor, up * module.act_fn(gate))
