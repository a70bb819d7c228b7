"""Linear and embedding layers over packed weights."""

from typing import Any

import torch
from torch import Tensor, nn

from packmul._arrays import as_tensor
from packmul._dtypes import float_name
from packmul._fronts.torch import ops
from packmul._tensor import QuantizedTensor
from packmul._torch.module import PackedModule
from packmul._torch.parameter import PackedParameter


class _PackedLayer(PackedModule):
    weight: Any  # packed, unless it has since been given floats

    def _begin(self, weight: QuantizedTensor | PackedParameter, dtype: Any = None) -> None:
        nn.Module.__init__(self)
        if not isinstance(weight, PackedParameter) or not isinstance(weight, nn.Parameter):
            weight = PackedParameter(weight, dtype=dtype)
        name, shape = type(self).__name__, tuple(weight.shape)
        if len(shape) != 2:
            raise ValueError(f"{name}: the weight must have 2 axes, not shape {shape}")
        if not weight.is_plain:
            raise ValueError(f"{name}: the weight must be a whole packed one, not a view of it")
        self.weight = weight

    @property
    def quantized(self) -> QuantizedTensor:
        if not isinstance(self.weight, PackedParameter):
            fate = "sharded by FSDP" if self._sharded else "replaced by floats"
            raise AttributeError(f"the layer's weight has been {fate}")
        return self.weight.quantized()

    def reset_parameters(self) -> None:
        raise TypeError("a packed weight can't be initialized; quantize new values instead")

    def extra_repr(self) -> str:
        if not isinstance(self.weight, PackedParameter):
            return super().extra_repr()
        q = self.quantized
        return f"{super().extra_repr()}, format={q.format}, group_size={q.group_size}"


class Linear(_PackedLayer, nn.Linear):
    """`torch.nn.Linear` with a packed `[out, in]` weight, which gets no gradient.

    Args:
        weight: A quantized tensor, or another layer's `weight` to tie the two.
        precision: "exact" or "fast". By default, exact in training mode and fast in eval mode.
        grad_precision: The same, for the gradient of the input.
    """

    _float_class: Any = nn.Linear

    def __init__(
        self,
        weight: QuantizedTensor | PackedParameter,
        bias: Tensor | None = None,
        precision: str | None = None,
        *,
        grad_precision: str = "exact",
    ) -> None:
        self._begin(weight)
        self.precision, self.grad_precision = precision, grad_precision
        self.out_features, self.in_features = self.weight.shape
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(as_tensor(bias))
        self.register_parameter("bias", bias)

    def forward(self, input: Tensor) -> Tensor:
        try:  # since a call for each would show in a small layer's time
            own = self._parameters
            weight, bias = own["weight"], own["bias"]
        except KeyError:
            weight, bias = self._weight("weight"), self._weight("bias")
        if type(weight) is PackedParameter and weight.is_plain:
            return ops.linear(
                input, weight.packed, weight.spec, bias, self._precision(), self.grad_precision
            )
        return nn.functional.linear(input, weight, bias)

    # One that was a Conv1D has the other order in float, and that is what files must hold.

    def _was_conv1d(self) -> bool:
        return not issubclass(self._float_class, nn.Linear)

    def _is_turned(self) -> bool:
        return self._was_conv1d() and not self._packed_names()

    def _unpack(self, decoded: dict[Any, nn.Parameter]) -> None:
        turned = self._was_conv1d()
        super()._unpack(decoded)
        if turned:
            values = self.weight.detach().T.contiguous()
            self.weight = nn.Parameter(values, self.weight.requires_grad)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._is_turned():
            destination[f"{prefix}weight"] = destination[f"{prefix}weight"].T.contiguous()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        key = f"{prefix}weight"
        if self._is_turned() and key in state_dict:
            state_dict = state_dict | {key: state_dict[key].t()}
        super()._load_from_state_dict(state_dict, prefix, *rest)


class Embedding(_PackedLayer, nn.Embedding):
    """`torch.nn.Embedding` with a packed table, which gets no gradient.

    Args:
        weight: A quantized tensor, or another layer's `weight` to tie the two.
        dtype: Of the output; by default the weight's. It follows `.to(dtype)`.
    """

    _float_class = nn.Embedding

    def __init__(
        self,
        weight: QuantizedTensor | PackedParameter,
        padding_idx: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self._begin(weight, dtype)
        self.num_embeddings, self.embedding_dim = self.weight.shape
        self.padding_idx = padding_idx
        self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse = None, 2, False, False
        if dtype not in (None, self.weight.dtype):  # which the layer that it is tied to keeps
            like = self.weight.new_empty(0, dtype=dtype)
            self.register_buffer("_output_like", like, persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        weight = self._weight("weight")
        if type(weight) is not PackedParameter or not weight.is_plain or self.max_norm is not None:
            return super().forward(input)
        like = self._buffers.get("_output_like", weight)
        dtype = float_name(like.dtype, "Embedding: the output")  # type: ignore[union-attr]
        return ops.embedding(input, weight.packed, weight.spec, dtype)
