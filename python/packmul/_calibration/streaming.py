"""Running a model in float32 with only the weights that it is using in memory."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from packmul._arrays import as_tensor
from packmul._functions import dequantize
from packmul._hf.slots import Slot, find_slots, owner_of
from packmul._tensor import QuantizedTensor
from packmul._torch.parameter import PackedParameter

_HELD = 3  # a down projection is rounded from itself, and from both forms of the one before it


@dataclass
class Subject:
    """A model to be measured, which is left as it was."""

    model: Any
    # What reads each weight that is not in the model, as its module would have it.
    absent: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    device: torch.device | None = None  # or wherever each weight is

    def __post_init__(self) -> None:
        self.slots = find_slots(self.model)
        self.held: dict[Slot, Tensor] = {
            slot: self.model.get_parameter(slot.names[0])
            for slot in self.slots.values()
            if slot.role is not None
        }

    def stored(self, slot: Slot) -> Tensor:
        """As [..., out, in], in the type that the model has or would have it in."""
        reads = [self.absent[name] for name in slot.names if name in self.absent]
        values: Tensor = as_tensor(reads[0]()).to(slot.dtype) if reads else self.held[slot].detach()
        return values.mT if slot.transposed else values

    def device_of(self, tensor: Tensor) -> torch.device:
        return self.device or (torch.device("cpu") if tensor.is_meta else tensor.device)

    def placed(self, tensor: Tensor) -> Tensor:
        dtype = torch.float32 if tensor.is_floating_point() else None
        return tensor.detach().to(self.device_of(tensor), dtype)


class Weights:
    """Gives a model's layers their weights as they ask: as they were, or as they are rounded."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.rounded: dict[Slot, QuantizedTensor] = {}
        self._held: dict[tuple[Slot, bool], Tensor] = {}
        self._as_rounded = False
        # The float weights of each module that has any, by attribute.
        self.layers: dict[nn.Module, dict[str, Slot]] = {}
        for slot, held in subject.held.items():
            if not isinstance(held, PackedParameter):
                for name in slot.names:
                    module, attribute = owner_of(subject.model, name)
                    self.layers.setdefault(module, {})[attribute] = slot

    def show(self, *, rounded: bool) -> None:
        self._as_rounded = rounded
        self._held.clear()

    def matrix(self, slot: Slot, *, rounded: bool = False) -> Tensor:
        """As [..., out, in]."""
        key = slot, rounded and slot in self.rounded
        if key not in self._held:
            if len(self._held) == _HELD:
                del self._held[next(iter(self._held))]
            if key[1]:
                values = as_tensor(dequantize(self.rounded[slot], "float32"))
            else:
                values = self.subject.stored(slot)
            device = self.subject.device_of(self.subject.held[slot])
            self._held[key] = values.to(device, torch.float32)
        return self._held[key]

    def one_of(self, slot: Slot, index: int, *, rounded: bool = False) -> Tensor:
        """A matrix of a stack, or the only one."""
        values = self.matrix(slot, rounded=rounded)
        return values[index] if values.ndim == 3 else values

    def _as_held(self, slot: Slot) -> Tensor:
        values = self.matrix(slot, rounded=self._as_rounded)
        return values.mT if slot.transposed else values

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        subject = self.subject
        before = [(m, m._parameters, m._buffers, m.training) for m in subject.model.modules()]
        had_fast_path = torch.backends.mha.get_fastpath_enabled()
        try:
            for module, parameters, buffers, _ in before:
                own = _Parameters(parameters, self.layers.get(module, {}), self)
                placed = {k: v if v is None else subject.placed(v) for k, v in buffers.items()}
                vars(module).update(_parameters=own, _buffers=placed, training=False)
            torch.backends.mha.set_fastpath_enabled(False)  # which calls no layer
            devices = {subject.device_of(each).type for each in subject.held.values()}
            with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as stack:
                for device in devices:
                    stack.enter_context(torch.autocast(device, enabled=False))
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(had_fast_path)
            self._held.clear()
            for module, parameters, buffers, training in before:
                vars(module).update(_parameters=parameters, _buffers=buffers, training=training)


class _Parameters(dict[str, Any]):
    """Asked by name, it reads a weight. A listing, as for `model.dtype`, has stand-ins."""

    def __init__(self, own: Mapping[str, Any], slots: Mapping[str, Slot], weights: Weights) -> None:
        self._slots, self._weights = slots, weights
        self._large: dict[str, Tensor] = {}  # which stay in their own type until they are used
        for name, parameter in own.items():
            if parameter is None:
                self[name] = None
            elif name in slots or (type(parameter) is nn.Parameter and _is_large(parameter)):
                self._large[name] = parameter
                device = weights.subject.device_of(parameter)
                self[name] = torch.zeros((), device=device).float().expand(parameter.shape)
            else:
                self[name] = weights.subject.placed(parameter)

    def __getitem__(self, name: str) -> Any:
        if name in self._slots:
            return self._weights._as_held(self._slots[name])
        if name in self._large:
            return self._weights.subject.placed(self._large[name])
        return super().__getitem__(name)


def _is_large(parameter: Tensor) -> bool:
    return parameter.is_floating_point() and parameter.numel() > 1 << 16
