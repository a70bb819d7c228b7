"""The places in a model that can hold a packed weight, and moving weights in and out of them."""

import contextlib
import functools
import inspect
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from packmul._recipe import Role
from packmul._torch.distributed import ExpertShare
from packmul._torch.experts import PROJECTIONS, Experts, follows_experts_interface
from packmul._torch.layers import Embedding, Linear
from packmul._torch.parameter import PackedModule, PackedParameter, is_conv1d, is_transposed


@dataclass(frozen=True)
class Slot:
    """One parameter, under each of the names that are tied to it."""

    names: tuple[str, ...]
    shape: tuple[int, ...]  # as it would be packed: [..., out, in]
    role: Role | None  # None if some module could not use it packed
    obstacle: str
    transposed: bool
    dtype: torch.dtype

    @property
    def modules(self) -> list[str]:
        return [name.rpartition(".")[0] for name in self.names]

    @property
    def labels(self) -> list[str]:
        """What patterns know it by. One module holds all the projections of its experts."""
        return [*self.modules, *self.names] if self.role is Role.EXPERTS else self.modules

    def only(self, names: list[str]) -> "Slot":
        return replace(self, names=tuple(names))


class ScaledEmbedding(Embedding):
    """For the embeddings of Gemma, BART and others, which multiply their rows by a constant."""

    embed_scale: float | torch.Tensor

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = super().forward(input)
        scale = self.embed_scale
        return rows * (scale.to(rows.dtype) if isinstance(scale, torch.Tensor) else scale)


def find_slots(model: nn.Module) -> dict[str, Slot]:
    """A slot for every parameter name. Ties count even if the model has not yet made them."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    tied: Mapping[str, str] = getattr(model, "all_tied_weights_keys", None) or {}
    groups = defaultdict(list)
    for name in parameters:
        groups[id(parameters.get(tied.get(name, name), parameters[name]))].append(name)
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]

    slots: dict[str, Slot] = {}
    for names in groups.values():
        owners = [owner_of(model, name) for name in names]
        roles = [_role(module, attribute, head) for module, attribute in owners]
        obstacles = [_obstacle(model, name, role) for name, role in zip(names, roles, strict=True)]
        obstacle = next(filter(None, obstacles), "")
        transposed = is_transposed(owners[0][0]) and roles[0] is not None
        shape = tuple(parameters[names[0]].shape)
        slot = Slot(
            names=tuple(names),
            shape=(*shape[:-2], shape[-1], shape[-2]) if transposed else shape,
            role=None if obstacle else roles[0],
            obstacle=obstacle,
            transposed=transposed,
            dtype=parameters[names[0]].dtype,
        )
        slots |= dict.fromkeys(names, slot)
    return slots


def owner_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def _obstacle(model: nn.Module, name: str, role: Role | None) -> str:
    path = name.rpartition(".")[0]
    if role is None:
        return f"{type(model.get_submodule(path)).__name__} is not a layer that packmul can run"
    parent, child = owner_of(model, path)
    kind: type = type(parent)
    if child in _children_read_directly(kind):
        return f"{type(parent).__name__} reads the weight itself"
    return ""


@functools.cache
def _children_read_directly(kind: type) -> frozenset[str]:
    """The layers whose `weight` a module uses when it runs, as Mamba and DeBERTa do.

    Packed bytes would break it, and nothing but its code can tell.
    """
    found = set()
    for base in kind.__mro__:
        if base is nn.Module or base.__name__ == "PreTrainedModel":
            break
        for name, method in vars(base).items():
            if inspect.isfunction(method) and not re.search("init|tie|resize|prune", name):
                with contextlib.suppress(OSError):
                    source = inspect.getsource(method)
                    harmless = "device|dtype" if "torch.int8" in source else "device"
                    found |= set(
                        re.findall(
                            rf"self\.(\w+)\.weight\b(?!\.(?:{harmless})|,\s*torch\.Tensor)", source
                        )
                    )
    return frozenset(found)


def _is_scaled_embedding(module: nn.Module) -> bool:
    return type(module).__name__.endswith("ScaledWordEmbedding") and hasattr(module, "embed_scale")


def _role(module: nn.Module, attribute: str, head: nn.Module | None) -> Role | None:
    """Subclasses are left alone: they may read their weight in ways of their own."""
    if attribute in PROJECTIONS and follows_experts_interface(module):
        return Role.EXPERTS
    if attribute != "weight":
        return None
    if type(module) is nn.Linear or is_conv1d(module):
        return Role.HEAD if module is head else Role.LINEAR
    if type(module) is nn.Embedding or _is_scaled_embedding(module):
        return Role.EMBEDDING if module.max_norm is None else None
    return None


def install(
    model: nn.Module,
    slot: Slot,
    weight: nn.Parameter,
    precision: str | None = None,
    share: ExpertShare | None = None,
) -> None:
    """Put `weight` in a slot. If it is packed or shared out, packed modules replace the model's."""
    for name, path in zip(slot.names, slot.modules, strict=True):
        module, attribute = owner_of(model, name)
        vars(module).pop(attribute, None)
        if (isinstance(weight, PackedParameter) or share) and not isinstance(module, PackedModule):
            original, module = module, _stand_in(module, weight, precision, share)
            original._parameters = dict.fromkeys(original._parameters)
            for hidden in original._parameters:
                vars(original).pop(hidden, None)
            module._replaced, module.float_dtype = (original,), slot.dtype
            model.set_submodule(path, module.train(original.training))
        module.register_parameter(attribute, weight)


def _stand_in(
    module: Any, weight: Any, precision: str | None, share: ExpertShare | None
) -> PackedModule:
    if follows_experts_interface(module):
        return Experts(module, precision, share)
    if not isinstance(module, nn.Embedding):
        return Linear(weight, module.bias, precision)
    if not _is_scaled_embedding(module):
        return Embedding(weight, module.padding_idx)
    scaled = ScaledEmbedding(weight, module.padding_idx)
    scaled.embed_scale = module.embed_scale  # type: ignore[assignment]
    return scaled


def restore_floats(model: nn.Module) -> None:
    """Put back the model's own modules, holding the decoded weights."""
    decoded: dict[int, nn.Parameter] = {}
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if isinstance(module, PackedModule):
            model.set_submodule(path, module.to_float(decoded))
