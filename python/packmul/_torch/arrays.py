"""Torch tensors as NumPy arrays and back, without copies."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from packmul._dtypes import named


def to_numpy(tensor: Any, what: str) -> NDArray[Any]:
    if not tensor.is_cpu:
        raise ValueError(f"{what} is on {tensor.device}, but here it must be on the CPU")
    plain: torch.Tensor = tensor.detach().resolve_neg()
    name = str(plain.dtype).removeprefix("torch.")
    if plain.dtype == torch.bfloat16:
        return np.asarray(plain.view(torch.int16).numpy().view(named(name)))
    if name.startswith(("float8", "float4")):
        codes = plain.view(torch.uint8).numpy()
        return codes.view(named(name)) if name.startswith("float8") else codes
    return plain.numpy()


def from_numpy(array: NDArray[Any]) -> torch.Tensor:
    if array.dtype.type.__name__ == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
