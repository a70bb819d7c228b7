"""Which of each layer's experts this process loads, under `expert_parallel`."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Any

from packmul._hf.slots import Slot, owner_of
from packmul._recipe import LayerKind
from packmul._torch.distributed import ExpertShare
from packmul._torch.experts import follows_experts_interface

# A process group can't travel in a config, which Transformers copies.
_expert_group: contextvars.ContextVar[Any] = contextvars.ContextVar("expert_group", default=False)


@contextlib.contextmanager
def spread_experts(group: Any) -> Iterator[None]:
    token = _expert_group.set(group or False)
    try:
        yield
    finally:
        _expert_group.reset(token)


def is_spreading() -> bool:
    return _expert_group.get() is not False


def expert_shares(
    model: Any, slots: Mapping[str, Slot], dequantize: bool
) -> dict[str, ExpertShare]:
    if (group := _expert_group.get()) is False:
        return {}
    stacks = {
        name: slot
        for name, slot in slots.items()
        if slot.role is LayerKind.EXPERTS and follows_experts_interface(owner_of(model, name)[0])
    }
    if not stacks or dequantize:
        raise ValueError("expert_parallel needs a model with experts, and not dequantize=True")
    return {name: ExpertShare(slot.shape[0], group) for name, slot in stacks.items()}
