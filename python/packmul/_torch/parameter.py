"""How modules hold packed weights, and show them to `state_dict`, `pickle` and `deepcopy`."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import torch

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

    def assign(self, q: QuantizedTensor) -> None:
        """Take new content in place, so that ties hold."""
        self.data, self.spec = as_tensor(q._storage), q._spec

    def __deepcopy__(self, memo: dict[int, Any]) -> PackedParameter:
        return PackedParameter(QuantizedTensor(self.spec, self.data.clone()))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return PackedParameter, (self.quantized(),)

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"Packed parameter: {self.quantized()!r}"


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

    precision: str | None = None
    # The float module that this one stands in for, without its weight.
    _replaced: tuple[torch.nn.Module, ...] = ()

    def _precision(self) -> str:
        return self.precision or ("exact" if self.training else "fast")

    def _packed_parameters(self) -> dict[str, PackedParameter]:
        return {n: p for n, p in self._parameters.items() if isinstance(p, PackedParameter)}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, parameter in self._packed_parameters().items():
            del destination[prefix + name]
            if not _leaving_out.get():
                destination |= portable_tensors(prefix + name, parameter.quantized().to_tensors())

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
        self._parameters = {n: p for n, p in everything.items() if n not in packed}
        try:
            super()._load_from_state_dict(
                rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
            )
        finally:
            everything.update(self._parameters)
            self._parameters = everything
