"""Expert parallelism: each process holds some of the experts, and tokens travel to them."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from packmul._torch.module import uncopied
from packmul._torch.parameter import PackedParameter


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

    def gather(self, own: Tensor) -> Tensor:
        """Joins what each process has for its experts, along the first axis."""
        copies = torch.cat([own] * self.size)
        return _exchange(copies, [len(own)] * self.size, self.counts, self.group)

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
    own = _own_parameters(model)
    for parameter, share in own.values():
        if parameter.requires_grad:
            parameter.register_hook(lambda grad, size=share.size: grad / size)
    wrapper = nn.parallel.DistributedDataParallel
    wrapper._set_params_and_buffers_to_ignore_for_model(model, list(own))
    return wrapper(model, **options)


def gather_adapters(model: nn.Module) -> dict[str, Tensor]:
    """The state dict for PEFT's `save_pretrained`, with every process's experts in its adapters.

    All the processes of `expert_parallel` must call it together, and each gets the whole of it.
    """
    with uncopied():
        state = {k: v for k, v in model.state_dict().items() if not isinstance(v, PackedParameter)}
    for name, (parameter, share) in _own_parameters(model).items():
        held = share.own.stop - share.own.start
        # PEFT has each expert's rows of A together, and the columns of B rank by rank.
        if ".lora_A." in name:
            state[name] = share.gather(parameter.detach().unflatten(0, (held, -1))).flatten(0, 1)
        elif ".lora_B." in name:
            whole = share.gather(parameter.detach().unflatten(1, (-1, held)).permute(2, 0, 1))
            state[name] = whole.permute(1, 2, 0).flatten(1).contiguous()
        elif parameter.requires_grad:
            raise ValueError(f"gather_adapters takes only LoRA on experts, but {name} is trained")
    return state


def _own_parameters(model: nn.Module) -> dict[str, tuple[nn.Parameter, ExpertShare]]:
    """Those that belong to this process's experts alone, by name."""
    own: dict[str, tuple[nn.Parameter, ExpertShare]] = {}
    for path, module in model.named_modules():
        layer: Any = module.get_base_layer() if hasattr(module, "base_layer") else module
        if isinstance(share := getattr(layer, "share", None), ExpertShare):
            own |= {name: (p, share) for name, p in module.named_parameters(path)}
    return own
