"""What the CUDA back end takes from PyTorch: its stream, its allocator and its libraries."""

import contextlib
import ctypes
import functools
import importlib.util
from pathlib import Path

import torch

from packmul import _core


@functools.cache
def load_compiler() -> None:
    """Load the NVRTC that came with PyTorch, which is not where the system would look."""
    nvidia = importlib.util.find_spec("nvidia")
    major = (torch.version.cuda or "").partition(".")[0]
    for folder in (nvidia and nvidia.submodule_search_locations) or ():
        for pattern in (f"libnvrtc-builtins.so.{major}.*", f"libnvrtc.so.{major}"):
            for file in Path(folder).glob(f"*/lib/{pattern}"):
                with contextlib.suppress(OSError):  # the C++ library reports what is missing
                    ctypes.CDLL(str(file))


class Buffers:
    """The tensors of one operation. PyTorch reuses their memory only later on the same stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._held: list[torch.Tensor] = []

    def core(self) -> _core.Gpu:
        load_compiler()
        index = self._device.index
        return _core.Gpu(self._allocate, index, torch._C._cuda_getCurrentRawStream(index))

    def address(self, tensor: torch.Tensor) -> int:
        self._held.append(tensor)
        return tensor.data_ptr()

    def _allocate(self, size: int) -> int:
        return self.address(torch.empty(size, dtype=torch.uint8, device=self._device))
