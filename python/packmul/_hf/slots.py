"""The places in a model that can hold a packed weight, and putting weights there."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from packmul._recipe import Choice, LayerKind, Recipe, is_router
from packmul._tensor import QuantizedTensor
from packmul._torch.distributed import ExpertShare
from packmul._torch.experts import PROJECTIONS, Experts, follows_experts_interface
from packmul._torch.layers import Embedding, Linear
from packmul._torch.module import PackedModule, is_conv1d, mixed
from packmul._torch.parameter import PackedParameter


def __getattr__(name: str) -> Any:
    if name == "ScaledEmbedding":  # which the first release's pickles name
        return Embedding
    raise AttributeError(name)


@dataclass(frozen=True)
class Slot:
    """One parameter, under each of the names that are tied to it."""

    names: tuple[str, ...]
    shape: tuple[int, ...]  # as it would be packed: [..., out, in]
    role: LayerKind | None  # None if some module could not use it packed
    obstacle: str
    transposed: bool
    dtype: torch.dtype

    @property
    def modules(self) -> list[str]:
        return [name.rpartition(".")[0] for name in self.names]

    @property
    def labels(self) -> list[str]:
        """What patterns know it by. One module holds all the projections of its experts."""
        return [*self.modules, *self.names] if self.role is LayerKind.EXPERTS else self.modules

    @property
    def float_shape(self) -> tuple[int, ...]:
        return _turned(self.shape) if self.transposed else self.shape

    def only(self, names: list[str]) -> "Slot":
        return replace(self, names=tuple(names))


def find_slots(model: nn.Module, ties: Mapping[str, str] | None = None) -> dict[str, Slot]:
    """A slot for every parameter name. `ties` are those that the model has yet to make."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    groups = defaultdict(list)
    for name, parameter in parameters.items():
        groups[id(parameters.get((ties or {}).get(name, name), parameter))].append(name)
    heads = [m.get_output_embeddings() for m in model.modules() if _has_head(m)]  # type: ignore[operator]

    slots: dict[str, Slot] = {}
    for names in groups.values():
        parameter = parameters[names[0]]
        owners = [owner_of(model, name) for name in names]
        roles = [_role(module, attribute, heads) for module, attribute in owners]
        obstacle = next((role for role in roles if isinstance(role, str)), "")
        turns = {_is_transposed(module) for module, _ in owners}
        if not obstacle and len(turns) > 1:
            obstacle = "it is tied between layers that store it in different orders"
        transposed = not obstacle and turns == {True}
        usable = [role for role in roles if isinstance(role, LayerKind) and not obstacle]
        slot = Slot(
            names=tuple(names),
            shape=_turned(parameter.shape) if transposed else tuple(parameter.shape),
            role=LayerKind.EMBEDDING if LayerKind.EMBEDDING in usable else next(iter(usable), None),
            obstacle=obstacle,
            transposed=transposed,
            dtype=parameter.dtype,
        )
        slots |= dict.fromkeys(names, slot)
    return slots


def owner_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def _turned(shape: tuple[int, ...]) -> tuple[int, ...]:
    return *shape[:-2], shape[-1], shape[-2]


def _has_head(module: nn.Module) -> bool:
    return hasattr(type(module), "get_output_embeddings")


def _is_llama4_experts(module: nn.Module) -> bool:
    """They are outside Transformers' interface, and their own `bmm` runs packed."""
    return type(module).__name__ == "Llama4TextExperts"


def _is_transposed(module: nn.Module) -> bool:
    """Whether its float weights are [..., in, out]."""
    says_so = getattr(module, "is_transposed", False) is True
    return says_so or is_conv1d(module) or _is_llama4_experts(module)


def _role(module: nn.Module, attribute: str, heads: list[nn.Module]) -> LayerKind | str:
    """Or the reason that it has none."""
    parameter: Any = module._parameters[attribute]
    if type(parameter) not in (nn.Parameter, PackedParameter) or not parameter.is_floating_point():
        return f"it is a {type(parameter).__name__} of {parameter.dtype}"
    if attribute in PROJECTIONS and parameter.ndim == 3:
        if hasattr(module, "is_transposed") or _is_llama4_experts(module):
            return LayerKind.EXPERTS
    elif attribute == "weight" and parameter.ndim == 2:
        if is_conv1d(module) and "forward" in vars(module):
            return "the Conv1D has a forward of its own"
        if isinstance(module, nn.Linear) or is_conv1d(module):
            return LayerKind.HEAD if any(module is head for head in heads) else LayerKind.LINEAR
        if isinstance(module, nn.Embedding):
            return LayerKind.EMBEDDING if module.max_norm is None else "max_norm rewrites its rows"
    return f"{type(module).__name__} is not a layer that packmul can run"


def choose(slots: Mapping[str, Slot], recipe: Recipe) -> tuple[dict[str, Choice], dict[str, str]]:
    """How to pack each slot that is to be, and the obstacles of the matrices that can't be."""
    recipe.check_patterns([label for slot in slots.values() for label in slot.labels])
    choices, obstacles = {}, {}
    for name, slot in slots.items():
        is_matrix = name.endswith("proj") or (name.endswith("weight") and len(slot.shape) == 2)
        if slot.role is not None:
            choice = recipe.choose(slot.labels, slot.role, slot.shape[-1])
            if isinstance(choice, Choice):
                choices[name] = choice
        elif is_matrix and not (recipe.skips(slot.modules) or is_router(slot.modules)):
            obstacles[slot.names[0]] = slot.obstacle
    return choices, obstacles


def describe_obstacles(obstacles: Mapping[str, str]) -> str:
    names: dict[str, list[str]] = defaultdict(list)
    for name, obstacle in obstacles.items():
        names[obstacle].append(name)
    kinds = (
        f"{group[0]}{f' and {len(group) - 1} more' if group[1:] else ''} ({obstacle})"
        for obstacle, group in names.items()
    )
    return f"packmul keeps these weights in float: {'; '.join(kinds)}"


def install(
    model: nn.Module,
    slot: Slot,
    weight: QuantizedTensor | torch.Tensor,
    precision: str | None = None,
    grad_precision: str = "exact",
    share: ExpertShare | None = None,
) -> None:
    """Put `weight` in a slot: packed as `[..., out, in]`, or in float as the module has it."""
    owners = [owner_of(model, name) for name in slot.names]
    packed = isinstance(weight, QuantizedTensor)
    parameter: Any
    if isinstance(weight, QuantizedTensor):
        transposed = slot.transposed and not is_conv1d(owners[0][0])  # which becomes a Linear
        parameter = PackedParameter(weight, dtype=slot.dtype, transposed=transposed)
    else:
        parameter = nn.Parameter(weight.contiguous())
    for module, attribute in owners:
        vars(module).pop(attribute, None)
        if (packed or share) and not isinstance(module, PackedModule):
            _adapt(module, slot, share)
        module._parameters[attribute] = parameter
        if isinstance(module, PackedModule):
            module.precision, module.grad_precision = precision, grad_precision


def reorient_adapters(model: nn.Module) -> None:
    """A Conv1D is a Linear while it is packed, and PEFT notes which when it adds an adapter."""
    for layer in model.modules():
        base: Any = getattr(layer, "base_layer", None)
        if base is not None and (is_conv1d(base) or isinstance(base, Linear)):
            for part in layer.modules():
                if "fan_in_fan_out" in vars(part):
                    vars(part)["fan_in_fan_out"] = is_conv1d(base)


def _adapt(module: Any, slot: Slot, share: ExpertShare | None) -> None:
    theirs: Any = type(module)
    module._float_class = theirs
    if is_conv1d(module):
        module.__class__ = Linear
        module.out_features, module.in_features = slot.shape
    elif isinstance(module, nn.Linear | nn.Embedding):
        module.__class__ = mixed(Linear if isinstance(module, nn.Linear) else Embedding, theirs)
    else:
        module.__class__ = mixed(
            Experts if follows_experts_interface(module) else PackedModule, theirs
        )
    if share is not None:
        module.keep_only(share)


def with_planned_types(slots: dict[str, Slot], plan: dict[str, torch.dtype]) -> dict[str, Slot]:
    """A model may keep some modules in float32, as T5 does those whose outputs overflow float16."""

    def planned(slot: Slot) -> Slot:
        found = (
            plan[key]
            for key in plan
            for name in slot.names
            if re.search(key.replace("*", ".*"), name)
        )
        return replace(slot, dtype=next(found, slot.dtype))

    return {name: planned(slot) for name, slot in slots.items()}
