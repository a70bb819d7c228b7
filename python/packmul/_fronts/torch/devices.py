"""Handing tensors to the C++ library, wherever they are.

An operator gets the `runner_for` its first argument, and passes every tensor through it to the
runner's `core`, whose functions are the same on every device.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from packmul import _core
from packmul._fronts.torch import cuda, metal

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in (*_FLOATS, torch.int8, torch.uint8, torch.int32, torch.int64)
}
_to_dlpack: Callable[[Tensor], object] = torch.to_dlpack  # type: ignore[attr-defined, unused-ignore]


class Runner:
    """The CPU. A capsule is several times quicker to pass than the tensor itself."""

    core: Any = _core
    device = torch.device("cpu")

    def floats(self, tensor: Tensor, what: str) -> object:
        if forward_ad._current_level >= 0:  # PyTorch would take the derivative for zero
            raise NotImplementedError(f"{what}: packmul has no forward-mode derivatives")
        if tensor.dtype not in _FLOATS:
            raise TypeError(f"{what} must be float32, float16 or bfloat16, not {tensor.dtype}")
        return self.input(tensor.resolve_neg(), what)

    def integers(self, tensor: Tensor, what: str) -> object:
        if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
            raise TypeError(f"{what} must be integers, not {tensor.dtype}")
        return self.input(tensor if tensor.dtype == torch.int32 else tensor.long(), what)

    def input(self, tensor: Tensor, what: str) -> object:
        if not tensor.is_cpu:
            self._refuse(tensor, what)
        return _to_dlpack(tensor.contiguous())

    def output(self, tensor: Tensor) -> object:
        return _to_dlpack(tensor)

    def _refuse(self, tensor: Tensor, what: str) -> None:
        raise ValueError(
            f"{what} is on {tensor.device}, but the operation runs on {self.device}; "
            "move one with .to()"
        )


class _Gpu(Runner):
    """For one operation. It keeps copies and scratch memory until all its work has been queued."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        buffers = cuda.Buffers(device) if device.type == "cuda" else metal.Buffers(device)
        self._address = buffers.address
        self.core = buffers.core()

    def input(self, tensor: Tensor, what: str) -> object:
        if tensor.device != self.device:
            self._refuse(tensor, what)
        return self.output(tensor.contiguous())

    def output(self, tensor: Tensor) -> object:
        return self._address(tensor), _NAMES[tensor.dtype], tensor.shape


_CPU = Runner()


def runner_for(tensor: Tensor, op: str) -> Runner:
    return _CPU if tensor.is_cpu else _Gpu(check_device(tensor.device, op))


def check_device(device: Any, op: str) -> torch.device:
    try:
        found = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError:
        found = None
    # PyTorch's builds for AMD call their GPUs "cuda" too.
    if found is None or found.type not in ("cpu", "mps", *(() if torch.version.hip else ("cuda",))):
        raise ValueError(
            f"{op}: there is no back end for the device '{device}'; use 'cpu', 'cuda' (NVIDIA's) "
            "or 'mps'"
        )
    return found


def check_present(device: Any, op: str) -> torch.device:
    found = check_device(device, op)
    if not getattr(torch, found.type).is_available():
        raise ValueError(f"{op}: PyTorch finds no '{found.type}' device here; use 'cpu'")
    return found
