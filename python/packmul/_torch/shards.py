"""Packed weights under FSDP2, which is given each as a row of bytes to cut and to gather.

No format minds where such a row is cut, and what arrives is ready for the kernels.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from packmul._shapes import parse_spec
from packmul._tensor import QuantizedTensor, from_tensors, portable_tensors
from packmul._torch.parameter import PackedParameter


class Sharded:
    """What a module keeps of a packed weight while FSDP has its bytes."""

    def __init__(self, weight: PackedParameter, dtype: torch.dtype | None) -> None:
        self._size = parse_spec(weight.spec).nbytes
        self._like = weight._over(weight.packed.new_empty(0, device="meta"), dtype)

    def as_bytes(self, weight: PackedParameter) -> nn.Parameter:
        held = weight.packed.new_empty(self._size) if weight.is_meta else weight.packed
        return nn.Parameter(held, requires_grad=False)

    def gathered(self, held: Tensor) -> PackedParameter:
        """FSDP frees and refills that memory, between the forward and the backward pass too."""
        return PackedParameter(self._like._over(held.data))

    def convert(self, function: Callable[[Tensor], Tensor]) -> None:
        dtype = function(torch.empty(0, dtype=self._like.dtype)).dtype
        self._like = self._like._over(self._like.packed, dtype)

    def portable(self, key: str, share: Any) -> dict[str, Tensor]:
        """Its entries in a state dict, cut as FSDP would cut floats. All processes take part."""
        if share.is_meta:
            raise ValueError(f"{key} is on the meta device; call the model's to_empty() first")
        whole = QuantizedTensor(self._like.spec, _whole(share)).to_tensors()
        return portable_tensors(key, {name: _cut(each, share) for name, each in whole.items()})

    def whole_bytes(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """From whole entries or, with all processes taking part, from cut ones."""
        q = from_tensors("packmul", {name: _whole(tensors[name]) for name in sorted(tensors)})
        if q._spec != self._like.spec:
            own = QuantizedTensor(self._like.spec, self._like.packed)
            raise ValueError(f"a sharded {own!r} can't take a {q!r}, which is packed differently")
        held: Tensor = q._storage
        return held

    def load(self, tensors: Mapping[str, Tensor], share: Any) -> None:
        given = tensors["weight"]
        if len(tensors) > 1 or getattr(given, "placements", None) != share.placements:
            given = _distributed(self.whole_bytes(tensors), share)
        elif (given.dtype, given.shape) != (share.dtype, share.shape):
            raise ValueError("it has codes but no scales, or is in float")
        with torch.no_grad():
            share.copy_(given)


def _whole(tensor: Any) -> Tensor:
    if hasattr(tensor, "full_tensor"):  # whose share may have been offloaded
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()
    whole: Tensor = tensor.detach().cpu()
    return whole


def _cut(whole: Tensor, share: Any) -> Tensor:
    small = whole.ndim == 0 or len(whole) < share.device_mesh.size() or whole.nbytes < 1024
    return whole if small else _distributed(whole, share)


def _distributed(whole: Tensor, share: Any) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    cut = distribute_tensor(whole, share.device_mesh, share.placements, src_data_rank=None)
    return cut.to(share.device)
