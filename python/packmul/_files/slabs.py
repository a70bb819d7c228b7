"""Working through a large weight in slabs along its first axis, so that memory stays bounded.

A slab is a slice, and None stands for the whole weight. The result is the same either way, but
for the last bit of the `tensor_range` that a stack of nvfp4 experts records.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from packmul import _core, _rows
from packmul._arrays import Array, as_numpy
from packmul._functions import quantize
from packmul._recipe import Choice
from packmul._tensor import QuantizedTensor

Slab: TypeAlias = slice | None

SLAB_ELEMENTS = 1 << 25
_PANEL = 16  # rows that are packed together


def cut(shape: Sequence[int]) -> list[Slab]:
    if len(shape) not in (2, 3) or math.prod(shape) <= SLAB_ELEMENTS:
        return [None]
    unit = _PANEL if len(shape) == 2 else 1
    if unit * math.prod(shape[1:]) % 8:  # slabs would share bytes
        return [None]
    step = unit * max(1, SLAB_ELEMENTS // (unit * math.prod(shape[1:])))
    return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]


def label(name: str, slab: Slab) -> str:
    """For messages, whose indices count from the slab's start."""
    return name if slab is None else f"{name}[{slab.start}:{slab.stop}]"


def can_quantize(choice: Choice, shape: Sequence[int]) -> bool:
    """Whether slabs would get the codes that they get as part of the whole."""
    group_size = choice.group_size or _core.find_format(choice.format).default_group_size
    return not (
        choice.double_quant
        or (choice.format == "nvfp4" and choice.tensor_scale is None)
        or (choice.axis is None and (group_size < 0 or shape[-1] % group_size))
        or (len(shape) == 2 and (choice.method or "").lower() == "search")
    )


def prepared(
    choice: Choice, shape: Sequence[int], load: Callable[[Slab], Array]
) -> tuple[Choice, list[Slab]]:
    """How to quantize a float weight. A stack's tensor scale is found in a pass of its own."""
    slabs = cut(shape)
    if len(slabs) > 1 and len(shape) == 3 and choice.format == "nvfp4" and not choice.tensor_scale:
        choice = replace(choice, tensor_scale=tensor_scale(map(load, slabs)))
    return choice, slabs if can_quantize(choice, shape) else [None]


def tensor_scale(arrays: Iterable[Array]) -> float:
    """The one that nvfp4 would give them if they were one tensor."""
    peaks = np.array([np.abs(as_numpy(array, "")).max() for array in arrays], np.float32)
    return float(quantize(peaks, "nvfp4").to_tensors()["weight.tensor_scale"][0])


def concatenate(pieces: Iterable[QuantizedTensor], slabs: Sequence[Slab]) -> QuantizedTensor:
    last = slabs[-1]
    if last is None:
        return next(iter(pieces))
    return _rows.concatenate(pieces, last.stop)
