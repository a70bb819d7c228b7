"""The arguments of `quantize` and `fake_quantize`, as the C++ library takes them."""

import operator
from typing import Any

from packmul import _core


def make_options(
    group_size: int | None = None,
    axis: int | None = -1,
    method: str | None = None,
    double_quant: bool = False,
    scale_rule: str | None = None,
    rounding: str | None = None,
    tensor_scale: Any = None,
) -> _core.Options:
    return _core.Options(
        _whole_number(group_size, "group_size", bits=63),
        _whole_number(axis, "axis", bits=31),
        method or "",
        bool(double_quant),
        scale_rule or "",
        rounding or "",
        None if tensor_scale is None else float(tensor_scale),
    )


def _whole_number(value: Any, name: str, bits: int) -> int | None:
    if value is None:
        return None
    if not hasattr(value, "__index__"):
        raise TypeError(f"quantize: {name} must be an integer or None, not {value!r}")
    if abs(value) >> bits:
        raise ValueError(f"quantize: {name} {value} is out of range")
    return operator.index(value)
