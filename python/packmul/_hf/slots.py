"""The places in a model that can hold a packed weight, and moving weights in and out of them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import nn

from packmul._functions import dequantize
from packmul._recipe import Role
from packmul._tensor import QuantizedTensor
from packmul._torch.layers import Embedding, Linear
from packmul._torch.parameter import PackedModule, PackedParameter


@dataclass(frozen=True)
class Slot:
    """One parameter, under each of the names that are tied to it."""

    names: tuple[str, ...]
    shape: tuple[int, ...]  # as it would be packed: [..., out, in]
    role: Role | None  # None if some module could not use it packed
    obstacle: str
    transposed: bool

    @property
    def modules(self) -> list[str]:
        return [name.rpartition(".")[0] for name in self.names]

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

    slots = {}
    for names in groups.values():
        owners = [owner_of(model, name) for name in names]
        roles = [_role(module, attribute, head) for module, attribute in owners]
        unable = [type(o[0]).__name__ for o, role in zip(owners, roles, strict=True) if not role]
        transposed = _is_transposed(owners[0][0]) and not unable
        shape = tuple(parameters[names[0]].shape)
        slot = Slot(
            names=tuple(names),
            shape=(*shape[:-2], shape[-1], shape[-2]) if transposed else shape,
            role=None if unable else roles[0],
            obstacle=f"{unable[0]} is not a layer that packmul can run" if unable else "",
            transposed=transposed,
        )
        slots |= dict.fromkeys(names, slot)
    return slots


def owner_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def _is_conv1d(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D"


def _is_transposed(module: nn.Module) -> bool:
    return _is_conv1d(module) or getattr(module, "is_transposed", False) is True


def _is_scaled_embedding(module: nn.Module) -> bool:
    return type(module).__name__.endswith("ScaledWordEmbedding") and hasattr(module, "embed_scale")


def _role(module: nn.Module, attribute: str, head: nn.Module | None) -> Role | None:
    """Subclasses are left alone: they may read their weight in ways of their own."""
    if attribute != "weight":
        return None
    if type(module) is nn.Linear or _is_conv1d(module):
        return Role.HEAD if module is head else Role.LINEAR
    if type(module) is nn.Embedding or _is_scaled_embedding(module):
        return Role.EMBEDDING if module.max_norm is None else None
    return None


def install(model: nn.Module, slot: Slot, q: QuantizedTensor, precision: str | None) -> None:
    """Replace each of a slot's modules by a packed one."""
    weight = PackedParameter(q)
    for name, path in zip(slot.names, slot.modules, strict=True):
        module, _ = owner_of(model, name)
        if isinstance(module, PackedModule):  # one module under two names
            continue
        packed: PackedModule
        if isinstance(module, nn.Embedding):
            kind = ScaledEmbedding if _is_scaled_embedding(module) else Embedding
            packed = kind(weight, module.padding_idx, module.weight.dtype)
            if isinstance(packed, ScaledEmbedding):
                packed.embed_scale = module.embed_scale  # type: ignore[assignment]
        else:
            packed = Linear(weight, module.bias, precision)  # type: ignore[arg-type]
        packed._replaced = _emptied(module)
        model.set_submodule(path, packed.train(module.training))


def _emptied(module: nn.Module) -> tuple[nn.Module]:
    """The float module without its weight, to go back to. In a tuple, it is not a submodule."""
    module.__dict__.pop("weight", None)
    module._parameters["weight"] = None
    return (module,)


def install_floats(model: nn.Module, slot: Slot, values: torch.Tensor) -> None:
    """`values` are arranged as the float module has them."""
    parameter = nn.Parameter(values.contiguous(), requires_grad=values.is_floating_point())
    for name in slot.names:
        module, attribute = owner_of(model, name)
        module.__dict__.pop(attribute, None)
        module.register_parameter(attribute, parameter)


def decoded(q: QuantizedTensor, dtype: torch.dtype, transposed: bool) -> torch.Tensor:
    values: torch.Tensor = dequantize(q, torch.float32 if dtype == torch.float64 else dtype).to(dtype)
    return values.mT.contiguous() if transposed else values


def restore_floats(model: nn.Module, dtype: torch.dtype) -> None:
    """Put back the model's own modules, holding the decoded weights."""
    floats: dict[int, nn.Parameter] = {}
    for path, packed in list(model.named_modules(remove_duplicate=False)):
        if not isinstance(packed, PackedModule) or not packed._replaced:
            continue
        (module,) = packed._replaced
        for name, parameter in packed._parameters.items():
            if isinstance(parameter, PackedParameter):
                if id(parameter) not in floats:
                    values = decoded(parameter.quantized(), dtype, _is_transposed(module))
                    floats[id(parameter)] = nn.Parameter(values)
                parameter = floats[id(parameter)]
            module._parameters[name] = parameter
        model.set_submodule(path, module.train(packed.training))
