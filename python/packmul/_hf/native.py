"""A decoder over the bytes that a Transformers model holds, if it would compute the same thing."""

import copy
import functools
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from packmul import _core
from packmul._blueprints.blueprint import Blueprint
from packmul._blueprints.settings import UnsupportedError
from packmul._torch.layers import Embedding, Linear
from packmul._torch.module import PackedModule, is_sharded
from packmul._torch.parameter import PackedParameter

# Where a stock model's code comes from, with the decorators that Transformers puts on it.
_TRUSTED = ("torch.", "transformers.", "packmul.", "kernels.", "contextlib", "typing_extensions")
_MODULE_FUNCTIONS = ("rotary_pos_emb", "rotate_half", "attention_forward", "causal_mask")
# Attributes that may differ from a new model's without changing what it computes in eval mode.
_HARMLESS = ("training", "gradient_checkpointing", "p", "attention_dropout", "padding_idx")
# Transformers lets rotary positions run past the config's limit.
_NO_LIMIT = 2**31 - 1


@dataclass(frozen=True)
class Borrowed:
    decoder: _core.Decoder
    blueprint: Blueprint


def borrow(model: Any) -> Borrowed:
    """This is done for each call, as anything about a model can change between two."""
    modules = dict(model.named_modules(remove_duplicate=False))
    packed = [m for m in modules.values() if isinstance(m, PackedModule) and m._packed_parameters()]
    if is_sharded(model):
        raise UnsupportedError("FSDP has sharded the model")
    if not packed:
        raise UnsupportedError("the model has no packed weights")
    if any(type(module).__module__.startswith("peft.") for module in modules.values()):
        raise UnsupportedError("the model has adapters")
    if not hasattr(model, "config") or not hasattr(model, "generate"):
        raise UnsupportedError(f"{type(model).__name__} has no generate of Transformers'")
    try:
        blueprint = Blueprint(model.config.to_dict() | {"architectures": None})
        kind = type(model)
        if kind.__name__ != blueprint.architecture.class_name:
            raise UnsupportedError(f"the decoder does not implement {kind.__name__}")
        _check_modules(modules, _pristine(_Kind(kind, model.config)))
        _check_constants(modules, blueprint)
        _check_functions(model)
        return Borrowed(_decoder(modules, blueprint, _precision(packed)), blueprint)
    except (ValueError, TypeError) as error:
        raise UnsupportedError(str(error)) from None


def _decoder(modules: Mapping[str, Any], blueprint: Blueprint, precision: str) -> _core.Decoder:
    unused = {
        f"{path}.{name}": parameter
        for path, module in modules.items()
        for name, parameter in module._parameters.items()
        if parameter is not None
    }

    def fetch(name: str) -> Any:
        if name not in unused:
            raise UnsupportedError(f"the model has no {name}")
        parameter = unused.pop(name)
        if not parameter.is_cpu:
            raise UnsupportedError(f"{name} is on {parameter.device}, not the CPU")
        if isinstance(parameter, PackedParameter):
            return parameter.quantized()
        if type(parameter) is not torch.nn.Parameter:
            raise UnsupportedError(f"{name} is a {type(parameter).__name__}")
        return parameter

    context = blueprint.context if blueprint.architecture.rope == "none" else _NO_LIMIT
    description = blueprint.describe(fetch, precision, context)
    if unused:
        raise UnsupportedError(f"the decoder has no place for {min(unused)}")
    return _core.Decoder(description)


def _precision(packed: list[PackedModule]) -> str:
    found = {module._precision() for module in packed if not isinstance(module, Embedding)}
    if len(found) > 1:
        raise UnsupportedError("the model's layers differ in precision")
    return found.pop() if found else "exact"


class _Kind:
    """A class and a config, as the key of a cache."""

    def __init__(self, kind: type, config: Any) -> None:
        self.kind, self.config = kind, config
        self._key = kind, repr(config.to_dict())

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Kind) and self._key == other._key


@functools.lru_cache(maxsize=8)
def _pristine(kind: _Kind) -> dict[str, tuple[type, dict[str, Any]]]:
    """The type and the numbers of each module of a model that has just been made."""
    with torch.device("meta"):
        model = kind.kind(copy.deepcopy(kind.config))
    return {
        path: (
            type(module),
            {
                name: value
                for name, value in vars(module).items()
                if isinstance(value, int | float) and name[0] != "_" and name not in _HARMLESS
            },
        )
        for path, module in model.named_modules(remove_duplicate=False)
    }


def _check_modules(
    modules: Mapping[str, Any], pristine: Mapping[str, tuple[type, dict[str, Any]]]
) -> None:
    hooks = torch.nn.modules.module
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        raise UnsupportedError("there are global forward hooks")
    for path, module in modules.items():
        name = path or "the model"
        if module.training:
            raise UnsupportedError(f"{name} is in training mode; call model.eval()")
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
            # Transformers leaves its own in place after `output_hidden_states`, where they idle.
            if getattr(hook, "__module__", "") != "transformers.utils.output_capturing":
                raise UnsupportedError(f"{name} has a forward hook")
        own = vars(module)
        if (
            own.keys() & {"forward", "prepare_inputs_for_generation"}
            or own.get("_compiled_call_impl")
            or not _is_stock(type(module))
            or not _is_stock(type(module).forward)
        ):
            raise UnsupportedError(f"{name} has a forward of its own")
        if getattr(own.get("share"), "own", None):
            raise UnsupportedError("the experts are spread over processes")
        if path not in pristine:
            raise UnsupportedError(f"the decoder has no place for {name}")
        kind, numbers = pristine[path]
        own_kind = module._float_class if isinstance(module, PackedModule) else type(module)
        if type(module) is Linear and kind.__name__ == "Conv1D":
            own_kind = kind if isinstance(module.weight, PackedParameter) else torch.nn.Linear
        if own_kind is not kind:
            raise UnsupportedError(f"{name} is a {type(module).__name__}, not a {kind.__name__}")
        for attribute, value in numbers.items():
            if own.get(attribute, value) != value:
                raise UnsupportedError(f"{name}.{attribute} is not what the config gives")
    if missing := pristine.keys() - modules.keys():
        raise UnsupportedError(f"the model has no {min(missing)}")


def _check_functions(model: Any) -> None:
    """Those that the modules look up as they run, which a user can register or patch."""
    names = vars(sys.modules[type(model).__module__])
    name = model.config._attn_implementation
    if name not in ("eager", "sdpa"):
        raise UnsupportedError(f"the model has attn_implementation={name!r}")
    functions = {key: value for key, value in names.items() if key.endswith(_MODULE_FUNCTIONS)}
    functions["the attention function"] = names["ALL_ATTENTION_FUNCTIONS"].get("sdpa")
    for key, function in functions.items():
        if not _is_stock(function):
            raise UnsupportedError(f"{key} has been replaced")
    experts = getattr(model.config, "_experts_implementation", None)
    if experts not in (None, "auto", "eager", "grouped_mm", "batched_mm"):
        raise UnsupportedError(f"the model has experts_implementation={experts!r}")


def _is_stock(code: object) -> bool:
    """`functools.wraps` can lend a function another's `__module__`, but not its globals."""
    home = getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", "")
    return str(home).startswith(_TRUSTED)


def _check_constants(modules: Mapping[str, Any], blueprint: Blueprint) -> None:
    """Buffers follow `.to(dtype)`, so they are compared only as closely as 16 bits hold them."""
    scale = getattr(modules[blueprint.architecture.model["embedding"]], "embed_scale", 1)
    if abs(float(scale) / blueprint.model["embedding_scale"] - 1) > 2**-7:
        raise UnsupportedError("embed_scale is not what the config gives")
    if "gate_limit" in blueprint.model:  # older versions of Transformers ignore the config's
        experts = modules["model.layers.0.mlp.experts"]
        given = blueprint.model["silu_sharpness"], blueprint.model["gate_limit"]
        if (experts.alpha, experts.limit) != given:
            raise UnsupportedError("the experts' alpha or limit is not what the config gives")
    rotary = modules.get("model.rotary_emb")
    if rotary is None:
        return
    # LongRoPE swaps its frequencies as it runs.
    ending = "original_inv_freq" if rotary.rope_type == "longrope" else "inv_freq"
    for name, expected in type(rotary)(modules[""].config)._buffers.items():
        actual = getattr(rotary, name).to(expected)
        if name.endswith(ending) and not (
            actual.shape == expected.shape and torch.allclose(actual, expected, 2**-7, 2**-24)
        ):
            raise UnsupportedError(f"model.rotary_emb.{name} is not what the config gives")
