"""Linear and embedding layers over packed weights."""

from typing import Any

import torch
from torch import Tensor

from packmul._arrays import float_name
from packmul._tensor import QuantizedTensor
from packmul._torch import ops
from packmul._torch.parameter import PackedModule, PackedParameter


def _matrix(weight: QuantizedTensor | PackedParameter, layer: str) -> PackedParameter:
    parameter = weight if isinstance(weight, PackedParameter) else PackedParameter(weight)
    shape = parameter.quantized().shape
    if len(shape) != 2:
        raise ValueError(f"{layer}: the weight must have 2 axes, not shape {shape}")
    return parameter


def _shell(kind: type[torch.nn.Module], *arguments: int | None) -> torch.nn.Module:
    module = kind(*arguments, device="meta")
    module._parameters = dict.fromkeys(module._parameters)
    return module


class _PackedLayer(PackedModule):
    weight: PackedParameter

    @property
    def quantized(self) -> QuantizedTensor:
        """The weight. The attribute `weight` holds only its opaque bytes."""
        return self.weight.quantized()

    def _hold(self, weight: PackedParameter) -> None:
        self.weight = weight
        self._float_like = self._float_like.to(weight.device)

    def reset_parameters(self) -> None:
        raise TypeError("a packed weight can't be initialized; quantize new values instead")

    def _describe(self) -> str:
        return f"format={self.quantized.format}, group_size={self.quantized.group_size}"


class Linear(_PackedLayer, torch.nn.Linear):  # type: ignore[misc]
    """`torch.nn.Linear` with a packed `[out, in]` weight, which gets no gradient.

    Args:
        weight: A quantized tensor, or another layer's `weight` to tie the two.
        precision: "exact" or "fast". By default, exact in training mode and fast in eval mode.
    """

    def __init__(
        self,
        weight: QuantizedTensor | PackedParameter,
        bias: Tensor | None = None,
        precision: str | None = None,
    ) -> None:
        super().__init__(precision)
        self._hold(_matrix(weight, "Linear"))
        self.float_dtype = self.quantized.dtype
        self.out_features, self.in_features = self.quantized.shape
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(ops.as_tensor(bias))
        self.register_parameter("bias", bias)
        self._replaced = (_shell(torch.nn.Linear, self.in_features, self.out_features),)

    def forward(self, input: Tensor) -> Tensor:
        # As attributes, parameters take microseconds to find.
        weight: Any = self._parameters["weight"]
        bias = self._parameters["bias"] if "bias" in self._parameters else self.bias  # noqa: SIM401
        return ops.linear(input, weight, weight.spec, bias, self._precision())

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._describe()}"


class Embedding(_PackedLayer, torch.nn.Embedding):  # type: ignore[misc]
    """`torch.nn.Embedding` with a packed table, which gets no gradient.

    Args:
        weight: A quantized tensor, or another layer's `weight` to tie the two.
        dtype: Of the output; by default the weight's. It follows `.to(dtype)`.
    """

    def __init__(
        self,
        weight: QuantizedTensor | PackedParameter,
        padding_idx: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._hold(_matrix(weight, "Embedding"))
        self.num_embeddings, self.embedding_dim = self.quantized.shape
        self.padding_idx = padding_idx
        self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse = None, 2, False, False
        self.float_dtype = dtype or self.quantized.dtype
        self._replaced = (_shell(torch.nn.Embedding, *self.quantized.shape, padding_idx),)

    def forward(self, input: Tensor) -> Tensor:
        dtype = float_name(self.float_dtype, "Embedding: the output")
        return ops.embedding(input, self.weight, self.weight.spec, dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._describe()}"
