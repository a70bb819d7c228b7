"""`DistributedDataParallel` and `DataParallel` send a packed weight as its bytes.

Both flatten a model's parameters into one buffer, in C++ that a tensor subclass has no hook for.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import comm

from packmul._torch.parameter import PackedParameter


def _bytes(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [each.packed if isinstance(each, PackedParameter) else each for each in tensors]


def _between_processes(broadcast: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(broadcast)
    def in_place(process_group: Any, tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> None:
        broadcast(process_group, _bytes(tensors), *args, **kwargs)

    return in_place


def _between_devices(broadcast: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(broadcast)
    def copies(tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> list[list[Tensor]]:
        return [
            [
                each._over(copy) if isinstance(each, PackedParameter) else copy
                for each, copy in zip(tensors, arrived, strict=True)
            ]
            for arrived in broadcast(_bytes(tensors), *args, **kwargs)
        ]

    return copies


comm.broadcast_coalesced = _between_devices(comm.broadcast_coalesced)
if torch.distributed.is_available():
    _distributed = vars(torch.distributed)
    _distributed["_broadcast_coalesced"] = _between_processes(_distributed["_broadcast_coalesced"])
