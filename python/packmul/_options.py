"""Plain arguments, checked and in the forms that the C++ library takes."""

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
        None if group_size is None else whole_number(group_size, "quantize: group_size"),
        None if axis is None else whole_number(axis, "quantize: axis", bits=31),
        text(method or "", "quantize: method"),
        bool(double_quant),
        text(scale_rule or "", "quantize: scale_rule"),
        text(rounding or "", "quantize: rounding"),
        None if tensor_scale is None else float(tensor_scale),
    )


def text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {value!r}")
    return value


def whole_number(value: Any, what: str, bits: int = 63) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {value!r}")
    if abs(operator.index(value)) >> bits:
        raise ValueError(f"{what} {value} is out of range")
    return operator.index(value)
