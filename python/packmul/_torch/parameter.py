"""How modules hold packed weights, and show them to `state_dict`, `pickle` and `deepcopy`."""

from __future__ import annotations

import contextlib
import contextvars
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.utils import parametrize

from packmul._functions import dequantize
from packmul._recipe import check_precision
from packmul._tensor import QuantizedTensor, check_quantized, from_tensors, portable_tensors
from packmul._torch.ops import as_tensor


class PackedParameter(torch.nn.Parameter):
    """The resident bytes of a quantized tensor. Tied modules share one.

    As integers they are safe from `.to(dtype)` and from optimizers, and as a parameter rather than
    a buffer they are not broadcast at each step of distributed training. Transformers' models know
    not to cast activations to a weight's type when that is int8.
    """

    spec: str

    def __new__(cls, q: QuantizedTensor) -> PackedParameter:
        check_quantized(q, "a packed module")
        self: PackedParameter = torch.Tensor._make_subclass(cls, as_tensor(q._storage), False)
        self.spec = q._spec
        # Tells Transformers never to fill it with random numbers.
        self._is_hf_initialized = True  # type: ignore[attr-defined]
        return self

    def quantized(self) -> QuantizedTensor:
        return QuantizedTensor(self.spec, self.data)

    def portable(self, key: str) -> dict[str, torch.Tensor]:
        """Its entries in a state dict. They are copies, so they are kept off the GPU."""
        return portable_tensors(key, self.quantized().to("cpu").to_tensors())

    def to_float(self, dtype: torch.dtype, transposed: bool) -> torch.nn.Parameter:
        values = dequantize(self.quantized(), torch.float32 if dtype == torch.float64 else dtype)
        return torch.nn.Parameter((values.mT.contiguous() if transposed else values).to(dtype))

    def assign(self, q: QuantizedTensor) -> None:
        """Take new content in place, so that ties hold."""
        self.data, self.spec = as_tensor(q._storage).to(self.device), q._spec

    def __deepcopy__(self, memo: dict[int, Any]) -> PackedParameter:
        return PackedParameter(QuantizedTensor(self.spec, self.data.clone()))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return PackedParameter, (self.quantized(),)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override, unused-ignore]
        return f"Packed parameter: {self.quantized()!r}"


def is_conv1d(module: torch.nn.Module) -> bool:
    """Whether it is Transformers' linear layer that stores [in, out]."""
    return parametrize.type_before_parametrizations(module).__name__ == "Conv1D"


def is_transposed(module: torch.nn.Module) -> bool:
    """Whether a float module's weights are [..., in, out]."""
    return is_conv1d(module) or getattr(module, "is_transposed", False) is True


_leaving_out = contextvars.ContextVar("leaving_out", default=False)


@contextlib.contextmanager
def without_packed() -> Iterator[None]:
    """Within this, state dicts leave packed parameters out instead of copying them."""
    token = _leaving_out.set(True)
    try:
        yield
    finally:
        _leaving_out.reset(token)


class PackedModule(torch.nn.Module):
    """A module whose state dict holds its packed parameters in the portable layout."""

    # The float module that this one stands in for, without its parameters.
    # In a tuple, it is not a submodule.
    _replaced: tuple[torch.nn.Module, ...] = ()
    _float_like: torch.Tensor

    def __init__(self, precision: str | None = None) -> None:
        torch.nn.Module.__init__(self)
        self.precision = check_precision(precision)
        self.register_buffer("_float_like", torch.empty(0), persistent=False)

    @property
    def float_dtype(self) -> torch.dtype:
        """The type that its weights would have in float. It follows `.to(dtype)`."""
        return self._float_like.dtype

    @float_dtype.setter
    def float_dtype(self, dtype: torch.dtype) -> None:
        self._float_like.data = self._float_like.data.to(dtype)

    def show_float_dtype(self) -> None:
        """Transformers takes a model's type from a float parameter, and OLMo would have none."""
        self._float_like = torch.nn.Parameter(self._float_like, requires_grad=False)

    def to_float(self, decoded: dict[int, Any] | None = None) -> torch.nn.Module:
        """The ordinary module with the same values. Those that share `decoded` stay tied."""
        decoded = {} if decoded is None else decoded
        module = self._float_module()
        for name, parameter in self._parameters.items():
            if isinstance(parameter, PackedParameter):
                if id(parameter) not in decoded:
                    decoded[id(parameter)] = parameter.to_float(
                        self.float_dtype, is_transposed(module)
                    )
                parameter = decoded[id(parameter)]
            if name != "_float_like":
                module._parameters[name] = parameter
        return module.train(self.training)

    def _float_module(self) -> torch.nn.Module:
        module = copy.copy(self._replaced[0])
        module._parameters = dict(module._parameters)
        return module

    def _precision(self) -> str:
        return self.precision or ("exact" if self.training else "fast")

    def _packed_parameters(self) -> dict[str, PackedParameter]:
        return {n: p for n, p in self._parameters.items() if isinstance(p, PackedParameter)}

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(prefix + "_float_like", None)
        for name, parameter in self._packed_parameters().items():
            del destination[prefix + name]
            if not _leaving_out.get():
                destination |= parameter.portable(prefix + name)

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
        everything = self._parameters
        packed = self._packed_parameters()
        for name, parameter in packed.items():
            key = prefix + name
            own = [entry for entry in rest if entry == key or entry.startswith(key + ".")]
            tensors = {"weight" + entry.removeprefix(key): rest.pop(entry) for entry in own}
            if not tensors:
                missing_keys.append(key)
                continue
            try:
                shape = parameter.quantized().shape
                parameter.assign(from_tensors("packmul", tensors, shape=shape))
            except (ValueError, TypeError) as error:
                error_msgs.append(f"{key} must be a packed weight that fits the module: {error}")
        # PyTorch loads the other parameters, and must not see these.
        self._parameters = {
            n: p for n, p in everything.items() if n not in (*packed, "_float_like")
        }
        try:
            super()._load_from_state_dict(
                rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
            )
        finally:
            everything.update(self._parameters)
            self._parameters = everything
