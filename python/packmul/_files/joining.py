"""Making one packed weight of several, with every value unchanged."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packmul._tensor import QuantizedTensor, from_tensors

# Puts together one array of each piece, whose last two axes are its rows and what a row has.
Join = Callable[[Iterable[NDArray[Any]]], NDArray[Any]]


def packed(name: str, pieces: Sequence[QuantizedTensor], join: Join) -> QuantizedTensor:
    first = pieces[0]
    kind = (first.format, first.group_size)
    for q in pieces:
        if (q.format, q.group_size, q.axis, q.shape) != (*kind, first.axis, first.shape):
            raise ValueError(f"{name}: its parts are packed differently, as {first!r} and {q!r}")
    if first.format in ("nf4", "fp4") and first.axis in (None, 1) and first.shape[-1] % 2 == 0:
        return _codebook(pieces, join)
    try:
        tensors = [q.to_tensors("mlx") for q in pieces]
    except ValueError:
        tensors = []
    if not tensors or any("global_scale" in each for each in tensors):
        raise ValueError(
            f"{name}: separately packed parts can be joined only in nf4, fp4 or one of MLX's "
            f"formats, with no tensor scale; the first is {first!r}"
        )
    joined = {key: join(each[key] for each in tensors) for key in tensors[0]}
    return from_tensors("mlx", joined, *kind, dtype=first.dtype)


def _codebook(pieces: Sequence[QuantizedTensor], join: Join) -> QuantizedTensor:
    """A tensor has one offset for its nested scales, and each piece has its own. So the scales
    are held as the float32 numbers that they stand for."""
    first = pieces[0]
    *_, length, width = first.shape
    size, by_row = first.group_size, first.axis is not None or width % first.group_size == 0
    # A piece's short last group must not run into the next piece.
    size = size if by_row else math.gcd(size, length * width)

    def scales_of(q: QuantizedTensor) -> NDArray[Any]:
        if by_row:
            return np.reshape(q.scales(), (length, -1))
        return np.repeat(q.scales(), q.group_size // size)[None, : length * width // size]

    codes = join(q.to_tensors()["weight"].reshape(length, -1) for q in pieces)
    scales = join(map(scales_of, pieces))
    spec = json.loads(first.to_tensors()["weight.spec"].tobytes())
    spec = {key: value for key, value in spec.items() if not key.startswith("nested_")}
    spec |= {"shape": [*codes.shape[:-1], width], "group_size": size}
    spec["axis"] = codes.ndim - 1 if by_row else None
    tensors = {
        "weight": codes.ravel(),
        "weight.scales": scales if by_row else scales.ravel(),
        "weight.spec": np.frombuffer(json.dumps(spec).encode(), np.uint8),
    }
    return from_tensors("packmul", tensors)
