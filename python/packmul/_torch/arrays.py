"""Torch tensors as NumPy arrays and DLPack capsules, without copies."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.autograd import forward_ad

from packmul._arrays import BFLOAT16

to_dlpack: Callable[[torch.Tensor], object] = torch.to_dlpack  # type: ignore[attr-defined, unused-ignore]

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def check_cpu(tensor: torch.Tensor, what: str) -> None:
    if not tensor.is_cpu:
        raise ValueError(f"{what} is on {tensor.device}, but there is only a back end for the CPU")


def to_numpy(tensor: Any, what: str) -> NDArray[Any]:
    check_cpu(tensor, what)
    plain: torch.Tensor = tensor.detach().resolve_neg()
    name = str(plain.dtype).removeprefix("torch.")
    if plain.dtype == torch.bfloat16:
        return np.asarray(plain.view(torch.int16).numpy().view(BFLOAT16))
    if name.startswith(("float8", "float4")):
        codes = plain.view(torch.uint8).numpy()
        return codes.view(name) if name.startswith("float8") else codes
    return plain.numpy()


def from_numpy(array: NDArray[Any]) -> torch.Tensor:
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def floats(tensor: torch.Tensor, what: str) -> object:
    """A capsule of activations. It is several times quicker to pass than the tensor itself."""
    if forward_ad._current_level >= 0:  # PyTorch would take the derivative for zero
        raise NotImplementedError(f"{what}: packmul has no forward-mode derivatives")
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{what} must be float32, float16 or bfloat16, not {tensor.dtype}")
    return capsule(tensor, what)


def integers(tensor: torch.Tensor, what: str) -> object:
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise TypeError(f"{what} must be integers, not {tensor.dtype}")
    return capsule(tensor.long(), what)


def capsule(tensor: torch.Tensor, what: str) -> object:
    check_cpu(tensor, what)
    return to_dlpack(tensor.resolve_neg().contiguous())
