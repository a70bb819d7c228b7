"""A mixture-of-experts layer over packed weights."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, cast

import torch
from torch import Tensor, nn

from packmul._grouped import counted_gmm
from packmul._tensor import QuantizedTensor
from packmul._torch.distributed import ExpertShare
from packmul._torch.module import PackedModule
from packmul._torch.parameter import PackedParameter

PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")

# Takes rows sorted by expert and the size of each group, and gives what to add to a projection.
Adapter = Callable[[Tensor, Tensor], Tensor]


def follows_experts_interface(module: nn.Module) -> bool:
    """Whether it is one of Transformers' fused expert layers, with nothing more to it."""
    own = {name.removesuffix("_bias") for name in module._parameters}
    home = getattr(module.forward, "__globals__", {}).get("__name__")
    return isinstance(module, Experts) or (
        home == "transformers.integrations.moe"
        and own <= set(PROJECTIONS)
        and not getattr(module, "has_post_expert_norm", False)
        and not any(True for child in module.children() for _ in child.parameters())
    )


class Experts(PackedModule):
    """The `forward` for one of Transformers' fused expert layers, which keeps its own gating."""

    num_experts: int
    is_transposed: bool
    has_gate: bool
    _apply_gate: Callable[[Tensor], Tensor]
    act_fn: Callable[[Tensor], Tensor]

    share: ExpertShare | None = None
    adapters: Mapping[str, list[Adapter]] = MappingProxyType({})

    def keep_only(self, share: ExpertShare) -> None:
        """The projections come already cut."""
        self.share = share
        for name, parameter in self._parameters.items():
            if name.endswith("_bias") and parameter is not None:
                self._parameters[name] = nn.Parameter(parameter.detach()[share.own].clone())

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        tokens, per_token = top_k_index.shape
        experts, order = top_k_index.flatten().sort(stable=True)
        sizes = experts.new_zeros(self.num_experts).scatter_add(
            0, experts, torch.ones_like(experts)
        )
        rows = hidden_states.index_select(0, order // per_token)
        if self.share is None:
            rows = self._run(rows, sizes)
        else:
            self.share.check_intact(each.packed for each in self._packed_parameters().values())
            rows = self.share.visit(rows, sizes, self._run)
        rows = rows.index_select(0, order.argsort()).view(
            tokens, per_token, hidden_states.shape[-1]
        )
        return (rows * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)

    def _run(self, rows: Tensor, sizes: Tensor) -> Tensor:
        if self.has_gate:
            rows = self._apply_gate(self._project("gate_up_proj", rows, sizes))
        else:
            rows = self.act_fn(self._project("up_proj", rows, sizes))
        return self._project("down_proj", rows, sizes)

    def _project(self, name: str, rows: Tensor, sizes: Tensor) -> Tensor:
        weight = self._weight(name)
        out: Any
        if isinstance(weight, PackedParameter):
            packed = QuantizedTensor(weight.spec, weight.packed)  # as torch.compile can follow
            out = counted_gmm(
                rows,
                packed,
                sizes,
                transpose_rhs=True,
                precision=self._precision(),
                grad_precision=self.grad_precision,
            )
        else:
            out = counted_gmm(rows, weight, sizes, transpose_rhs=not self.is_transposed)
        for adapter in self.adapters.get(name, ()):
            out = (out + adapter(rows, sizes)).to(out.dtype)
        bias = getattr(self, f"{name}_bias", None)
        if bias is not None:
            out = out + bias.repeat_interleave(sizes, 0, output_size=rows.shape[0]).to(out.dtype)
        return cast(Tensor, out)

    def _unpack(self, decoded: dict[Any, nn.Parameter]) -> None:
        if self.share is not None:
            raise ValueError("experts that are spread over processes can't become a float module")
        super()._unpack(decoded)

    def extra_repr(self) -> str:
        packed = self._packed_parameters().items()
        return ", ".join(
            f"{name}={p.quantized().format}{list(p.quantized().shape)}" for name, p in packed
        )
