"""The usual call of `linear` on the CPU, by addresses.

Wrapping each tensor for C++ takes longer than a small layer's product. Anything unusual, and so
every mistake, is left to the general way.
"""

import functools
import math

import torch
from torch import Tensor
from torch.autograd import forward_ad

from packmul import _core
from packmul._shapes import parse_spec

_NAMES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}


@functools.lru_cache(maxsize=1024)
def _weight(spec: str) -> tuple[_core.Spec, tuple[int, ...]]:
    parsed = parse_spec(spec)
    return parsed, tuple(parsed.shape)


def linear(
    x: Tensor, storage: Tensor, spec: str, bias: Tensor | None, precision: str
) -> Tensor | None:
    weight, sides = _weight(spec)
    shape, dtype = [*x.shape], _NAMES.get(x.dtype)
    if not (
        dtype
        and shape
        and len(sides) == 2
        and shape.pop() == sides[1]
        and x.is_contiguous()
        and not x.is_neg()
        and storage.is_cpu
        and storage.is_contiguous()
        and forward_ad._current_level < 0
    ):
        return None
    added = None
    if bias is not None:
        kind = _NAMES.get(bias.dtype)
        plain = bias.is_cpu and bias.is_contiguous() and not bias.is_neg()
        if not (kind and plain and bias.shape == sides[:1]):
            return None
        added = bias.data_ptr(), kind
    out = x.new_empty(*shape, sides[0])
    _core.linear_at(
        x.data_ptr(),
        dtype,
        math.prod(shape),
        weight,
        storage.data_ptr(),
        storage.nbytes,
        added,
        precision,
        out.data_ptr(),
    )
    return out
