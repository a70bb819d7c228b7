"""Expert parallelism: each process holds some of the experts, and tokens travel to them."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


class ExpertShare:
    """Which consecutive experts of a layer each process of a group holds."""

    def __init__(self, num_experts: int, group: Any) -> None:
        if not dist.is_initialized():
            raise ValueError("expert_parallel needs torch.distributed.init_process_group() first")
        self.group = None if group is True else group
        self.size, rank = dist.get_world_size(self.group), dist.get_rank(self.group)
        if num_experts < self.size:
            raise ValueError(
                f"expert_parallel: {self.size} processes can't share {num_experts} experts"
            )
        starts = [num_experts * i // self.size for i in range(self.size + 1)]
        self.counts = [end - start for start, end in itertools.pairwise(starts)]
        self.own = slice(starts[rank], starts[rank + 1])

    def visit(self, rows: Tensor, sizes: Tensor, run: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """`run(rows, sizes)`, as if every expert were here. All processes must call it together."""
        held = self.own.stop - self.own.start
        incoming = _exchange(sizes, self.counts, [held] * self.size, self.group).view(
            self.size, held
        )
        sent = [int(part.sum()) for part in sizes.split(self.counts)]
        received = incoming.sum(1).tolist()
        rows = _Exchange.apply(rows, sent, received, self.group)
        # They arrive by process and then by expert.
        experts = torch.arange(held, device=rows.device).repeat(self.size)
        experts = experts.repeat_interleave(incoming.flatten())
        order = experts.argsort(stable=True)
        rows = run(rows.index_select(0, order), incoming.sum(0)).index_select(0, order.argsort())
        returned: Tensor = _Exchange.apply(rows, received, sent, self.group)
        return returned

    @staticmethod
    def check_intact(weights: Iterable[Tensor]) -> None:
        if any(weight._version for weight in weights):
            raise RuntimeError(
                "this process's experts have been overwritten, as DistributedDataParallel does "
                "when it starts; wrap the model with packmul.nn.data_parallel instead"
            )


def _exchange(rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
    out = rows.new_empty((sum(received), *rows.shape[1:]))
    dist.all_to_all_single(out, rows.contiguous(), received, sent, group=group)
    return out


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = (received, sent, group)
        return _exchange(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchange(grad, *ctx.way_back), None, None, None


def data_parallel(model: nn.Module, **options: Any) -> nn.Module:
    """`DistributedDataParallel` for a model whose experts are spread over the same processes.

    What belongs to a process's own experts, adapters included, is neither broadcast nor reduced.
    Its gradient already sums over every process's tokens, and is divided by their number so that
    it is a mean like the others.
    """
    own: dict[str, tuple[nn.Parameter, int]] = {}
    for path, module in model.named_modules():
        layer: Any = module.get_base_layer() if hasattr(module, "base_layer") else module
        if isinstance(share := getattr(layer, "share", None), ExpertShare):
            own |= {name: (p, share.size) for name, p in module.named_parameters(path)}
    for parameter, size in own.values():
        if parameter.requires_grad:
            parameter.register_hook(lambda grad, size=size: grad / size)
    wrapper = nn.parallel.DistributedDataParallel
    wrapper._set_params_and_buffers_to_ignore_for_model(model, list(own))
    return wrapper(model, **options)
