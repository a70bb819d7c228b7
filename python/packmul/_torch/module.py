"""How a module comes to hold packed weights, and shows them to `state_dict` and `pickle`.

A module is packed in place, by giving it a class that also derives from one of ours. So it keeps
its own `forward`, its other parameters and its hooks, and whatever refers to it still does.
"""

import contextlib
import contextvars
import functools
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, ClassVar

from torch import nn
from torch.nn.utils import parametrize

from packmul._options import precision_named
from packmul._recipe import check_precision
from packmul._tensor import from_tensors
from packmul._torch import broadcasts as _installed  # noqa: F401
from packmul._torch.parameter import PackedParameter
from packmul._torch.shards import Sharded


def is_conv1d(module: nn.Module) -> bool:
    """Whether it is Transformers' linear layer that stores [in, out]."""
    return parametrize.type_before_parametrizations(module).__name__ == "Conv1D"


_uncopied = contextvars.ContextVar("uncopied", default=False)


@contextlib.contextmanager
def uncopied() -> Iterator[None]:
    """Within this, state dicts hold packed parameters themselves, not their portable layout."""
    token = _uncopied.set(True)
    try:
        yield
    finally:
        _uncopied.reset(token)


def entries_of(key: str, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Takes out those of the packed parameter `key`, under our layout's names."""
    own = [entry for entry in state_dict if entry == key or entry.startswith(key + ".")]
    return {"weight" + entry.removeprefix(key): state_dict.pop(entry) for entry in own}


class _AnyEntry:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self


class PackedModule(nn.Module):
    """A module whose state dict holds its packed parameters in the portable layout."""

    # The class that it has in float, and for a class made by `mixed`, its arguments.
    _float_class: Any
    _recipe: ClassVar[tuple[type, ...]]

    _parameters: dict[str, Any]
    _load_state_dict_pre_hooks: dict[int, Any]

    precision: str | None = None
    grad_precision: str = "exact"
    # The packed weights that FSDP has. Between its gathers, such a parameter is a share of bytes.
    _sharded: Mapping[str, Sharded] = MappingProxyType({})
    _entries = _AnyEntry()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._sharded and type(value) is nn.Parameter:
            value = self._sharded[name].gathered(value)
        elif name == "precision":
            check_precision(value)
        elif name == "grad_precision":
            precision_named(value, name)
        super().__setattr__(name, value)
        if name in ("precision", "grad_precision", "training") or isinstance(
            value, PackedParameter
        ):
            self._share_precision()

    def _precision(self) -> str:
        return self.precision or ("exact" if self.training else "fast")

    def _share_precision(self) -> None:
        for parameter in self._packed_parameters().values():
            parameter.precision, parameter.grad_precision = self._precision(), self.grad_precision

    def _packed_parameters(self) -> dict[str, PackedParameter]:
        return {n: p for n, p in self._parameters.items() if isinstance(p, PackedParameter)}

    def _packed_names(self) -> list[str]:
        packed = self._packed_parameters()
        return [name for name in self._parameters if name in packed or name in self._sharded]

    def _fqn_modifiers(self) -> dict[str, str]:
        """`torch.distributed.checkpoint` reads a key like `weight.scales` as attributes."""
        return dict.fromkeys(self._packed_names(), "_entries")

    def _weight(self, name: str) -> Any:
        """As an attribute a parameter takes microseconds to find, but a replica has only that."""
        return self._parameters[name] if name in self._parameters else getattr(self, name)

    def to_float(self) -> nn.Module:
        """The ordinary module with the same values."""
        return unpacked_copy(self)

    def _unpack(self, decoded: dict[Any, nn.Parameter]) -> None:
        """Those that share `decoded` stay tied."""
        if self._sharded:
            raise ValueError("a module that FSDP has sharded can't become a float module")
        for name, parameter in self._packed_parameters().items():
            if parameter not in decoded:
                decoded[parameter] = parameter.to_float()
            self._parameters[name] = decoded[parameter]
        self.__class__ = self._float_class
        for name in ("_float_class", "precision", "grad_precision"):
            vars(self).pop(name, None)

    @contextlib.contextmanager
    def _hiding(self, names: Iterable[str]) -> Iterator[dict[str, Any]]:
        """For PyTorch's methods, which then see only the other parameters."""
        everything = self._parameters
        packed = {name: everything[name] for name in names}
        self._parameters = {n: p for n, p in everything.items() if n not in packed}
        try:
            yield packed
        finally:
            everything.update(self._parameters)
            self._parameters = everything

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        with self._hiding(self._packed_parameters()) as packed:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for parameter in (*packed.values(), *self._sharded.values()):
            parameter.convert(fn)
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        with self._hiding(self._packed_names()) as packed:
            super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, parameter in packed.items():
            key = prefix + name
            if _uncopied.get() or (parameter.is_meta and name not in self._sharded):
                destination[key] = parameter
            elif isinstance(parameter, PackedParameter):
                destination |= parameter.portable(key)
            else:
                destination |= self._sharded[name].portable(key, parameter)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        rest = dict(state_dict)
        report = prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        # These come first, since FSDP's changes the parameters.
        hooks = self._load_state_dict_pre_hooks
        for hook in hooks.values():
            hook(rest, *report)
        with self._hiding(self._packed_names()) as packed:
            for name, parameter in packed.items():
                key = prefix + name
                tensors = entries_of(key, rest)
                try:
                    if "weight" not in tensors:
                        missing_keys.append(key)
                    elif name in self._sharded:
                        self._sharded[name].load(tensors, parameter)
                    elif tensors["weight"] is not parameter:  # as `set_model_state_dict` fills gaps
                        q = from_tensors("packmul", tensors, shape=parameter.quantized().shape)
                        assigns = local_metadata.get("assign_to_params_buffers")
                        parameter.assign(q, q.dtype if assigns and parameter.is_meta else None)
                except (ValueError, TypeError) as error:
                    error_msgs.append(
                        f"{key} must be a packed weight that fits the module: {error}"
                    )
            self._load_state_dict_pre_hooks = {}
            try:
                super()._load_from_state_dict(rest, *report)
            finally:
                self._load_state_dict_pre_hooks = hooks

    def __reduce_ex__(self, protocol: Any) -> Any:
        recipe = vars(type(self)).get("_recipe")
        if recipe is None:
            return super().__reduce_ex__(protocol)
        return _blank, recipe, self.__getstate__()  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "_replaced" in state:
            self._upgrade()
        self._share_precision()

    def _upgrade(self) -> None:
        """In the first release's pickles this stood in for the float module, which it held."""
        (original,) = vars(self).pop("_replaced")
        like = self._buffers.pop("_float_like", self._parameters.pop("_float_like", None))
        assert like is not None
        state = vars(original) | vars(self)
        state["_modules"] = original._modules | self._modules
        state["_non_persistent_buffers_set"] = original._non_persistent_buffers_set
        state["_buffers"] = {name: state.pop(name, b) for name, b in original._buffers.items()}
        self.__dict__, self._float_class = state, type(original)
        if not is_conv1d(original):
            self.__class__ = type(_blank(type(self), type(original)))
        turned = getattr(original, "is_transposed", False)
        for weight in self._packed_parameters().values():
            weight._take(PackedParameter(weight.quantized(), dtype=like.dtype, transposed=turned))


@functools.cache
def mixed(ours: type[PackedModule], theirs: type[nn.Module]) -> type[Any]:
    """The class for a packed module of the class `theirs`.

    A subclass of a layer that `ours` extends comes first, and finds our `forward` through `super`.
    """
    if issubclass(ours, theirs):
        return ours
    extended = any(issubclass(theirs, base) for base in ours.__bases__ if base is not nn.Module)
    members = {"_recipe": (ours, theirs), "__module__": __name__}
    return type(theirs.__name__, (theirs, ours) if extended else (ours, theirs), members)


def _blank(ours: Any, theirs: Any) -> Any:
    return object.__new__(mixed(ours, theirs))


def unpack(model: nn.Module) -> nn.Module:
    """Give all of its modules their own classes back, and decoded weights, in place."""
    decoded: dict[Any, nn.Parameter] = {}
    for module in model.modules():
        if isinstance(module, PackedModule):
            module._unpack(decoded)
    return model


def unpacked_copy(model: nn.Module) -> nn.Module:
    """New modules, which share every float tensor with the old."""
    return unpack(_shallow_copy(model))


def _shallow_copy(module: nn.Module) -> nn.Module:
    copy = object.__new__(type(module))
    vars(copy).update(
        {k: v.copy() if isinstance(v, dict | set) else v for k, v in module.__getstate__().items()}
    )
    for name, child in module._modules.items():
        copy._modules[name] = None if child is None else _shallow_copy(child)
    return copy


def packed_parameters(model: nn.Module) -> list[PackedParameter]:
    return [each for each in model.parameters() if isinstance(each, PackedParameter)]


def holds_packed(model: nn.Module) -> bool:
    return bool(packed_parameters(model)) or is_sharded(model)


def is_sharded(model: nn.Module) -> bool:
    return any(isinstance(each, PackedModule) and each._sharded for each in model.modules())


@contextlib.contextmanager
def showing_bytes(model: nn.Module) -> Iterator[None]:
    """Within this each packed weight is its bytes, for code that works out sizes from shapes."""
    raw: dict[Any, Any] = {
        each: nn.Parameter(each.packed, False) for each in packed_parameters(model)
    }
    held = [(m._parameters, dict(m._parameters)) for m in model.modules()]
    try:
        for parameters, before in held:
            parameters.update({name: raw.get(each, each) for name, each in before.items()})
        yield
    finally:
        for parameters, before in held:
            parameters.update(before)
