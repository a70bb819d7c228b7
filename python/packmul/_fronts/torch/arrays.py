"""Torch tensors as NumPy arrays and back. Only what PyTorch can't share is copied."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from packmul._dtypes import named
from packmul._fronts.torch.devices import check_present


def owns(array: object) -> bool:
    return isinstance(array, torch.Tensor)


def is_on_host(array: torch.Tensor) -> bool:
    return array.is_cpu


def dtype_named(name: str) -> Any:
    return getattr(torch, name)


def from_integers(numbers: Any) -> torch.Tensor:
    made = torch.tensor(numbers, device="cpu")
    return made if made.numel() else made.long()


def moved(array: torch.Tensor, device: object) -> torch.Tensor:
    return array.to(check_present(device, "to"))


def to_numpy(array: Any, what: str) -> NDArray[Any]:
    if not array.is_cpu:
        raise ValueError(f"{what} is on {array.device}, but here it must be on the CPU")
    plain: torch.Tensor = array.detach().resolve_neg()
    name = str(plain.dtype).removeprefix("torch.")
    if plain.dtype == torch.bfloat16:
        return np.asarray(plain.view(torch.int16).numpy().view(named(name)))
    if name.startswith(("float8", "float4")):
        codes = plain.view(torch.uint8).numpy()
        return codes.view(named(name)) if name.startswith("float8") else codes
    return plain.numpy()


def from_numpy(array: NDArray[Any]) -> torch.Tensor:
    array = np.require(array, requirements=["C", "W"])
    if array.dtype.type.__name__ == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
