"""Calls of `linear` on CUDA that differ from an earlier one only in their addresses.

The first is checked, planned and recorded. The rest go straight to the driver, since a small
layer's kernel takes less time than all that.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from packmul import _core

_MOST_KNOWN = 4096


class Recorded:
    __slots__ = ("_device", "_repeat", "_scratch_bytes", "shape")

    def __init__(self, recording: _core.Recording, out: Tensor) -> None:
        self._repeat, self._scratch_bytes = recording.repeat, recording.scratch_bytes
        self.shape, self._device = tuple(out.shape), out.get_device()

    def run(self, x: Tensor, storage: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
        scratch = storage.new_empty(self._scratch_bytes) if self._scratch_bytes else None
        self._repeat(
            torch._C._cuda_getCurrentRawStream(self._device),
            x.data_ptr(),
            storage.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            out.data_ptr(),
            0 if scratch is None else scratch.data_ptr(),
        )
        return out


known: dict[Hashable, Recorded] = {}


def _kind(tensor: Tensor) -> Hashable:
    if tensor.data_ptr() % 16 or not tensor.is_contiguous() or tensor.is_neg():
        return None
    return tensor.shape, tensor.dtype, tensor.get_device()


def key_of(x: Tensor, storage: Tensor, spec: str, bias: Tensor | None, precision: str) -> Hashable:
    """All that a call's checks and plan depend on, or None if it is too unusual to record."""
    kinds = _kind(x), _kind(storage), () if bias is None else _kind(bias)
    return None if None in kinds or forward_ad._current_level >= 0 else (spec, precision, kinds)


def keep(key: Hashable, recording: _core.Recording, out: Tensor) -> Recorded:
    if len(known) >= _MOST_KNOWN:
        known.clear()
    known[key] = recorded = Recorded(recording, out)
    return recorded


def force_kernel(name: str, **wishes: Any) -> None:
    """For tests and benchmarks."""
    _core.force_gpu_kernel(name, **wishes)
    known.clear()
