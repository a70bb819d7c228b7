"""Plain arguments, checked and in the forms that the C++ library takes."""

import operator
from typing import Any, NamedTuple

from packmul import _core
from packmul._dtypes import float_name
from packmul._shapes import gmm_shape, parse_spec, tgmm_shape


class FakeOptions(NamedTuple):
    format: str
    group_size: int | None
    axis: int | None
    method: str | None
    scale_rule: str | None
    tensor_scale: float | None
    role: str

    def passes_gradient(self) -> bool:
        """Whether it goes straight through."""
        return self.method is None or self.method.lower() != "brevitas"

    def for_core(self) -> _core.Options:
        return make_options(
            self.group_size,
            self.axis,
            self.method,
            scale_rule=self.scale_rule,
            tensor_scale=self.tensor_scale,
        )


class GmmOptions(NamedTuple):
    spec: str | None  # if `rhs` is packed
    transpose_rhs: bool
    group_offset: int
    lhs_format: str | None = None
    rhs_format: str | None = None
    grad_format: str | None = None
    precision: str = "exact"
    out_dtype: str | None = None
    counted: bool = False  # packmul counted the group sizes itself, so they need no check
    grad_precision: str = "exact"

    def for_gradient(self, lhs_dtype: str) -> "GmmOptions":
        """Those of the product that gives the gradient of `lhs`."""
        return self._replace(
            transpose_rhs=not self.transpose_rhs,
            lhs_format=self.grad_format,
            precision=self.grad_precision,
            out_dtype=lhs_dtype,
        )

    def rhs_shape(self, stored: Any) -> Any:
        return parse_spec(self.spec).shape if self.spec else stored

    def result_shape(self, lhs: Any, rhs: Any) -> tuple[int, int]:
        return gmm_shape(lhs, self.rhs_shape(rhs), self.transpose_rhs)


class TgmmOptions(NamedTuple):
    group_offset: int
    num_actual_groups: int | None
    out_dtype: str | None
    counted: bool = False

    def result_shape(self, lhs: Any, rhs: Any, groups: int) -> tuple[int, int, int]:
        return tgmm_shape(lhs, rhs, groups, self.num_actual_groups)


def make_options(
    group_size: int | None = None,
    axis: int | None = -1,
    method: str | None = None,
    double_quant: bool = False,
    scale_rule: str | None = None,
    rounding: str | None = None,
    tensor_scale: Any = None,
    scale_dtype: object = None,
    zero_point: bool = False,
) -> _core.Options:
    return _core.Options(
        None if group_size is None else whole_number(group_size, "quantize: group_size"),
        None if axis is None else whole_number(axis, "quantize: axis", bits=31),
        text(method or "", "quantize: method"),
        bool(double_quant),
        text(scale_rule or "", "quantize: scale_rule"),
        text(rounding or "", "quantize: rounding"),
        None if tensor_scale is None else float(tensor_scale),
        None if scale_dtype is None else float_name(scale_dtype, "quantize: scale_dtype"),
        bool(zero_point),
    )


def text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {value!r}")
    return value


def precision_named(value: object, what: str) -> str:
    """For one that C++ would not see until the backward pass."""
    if value not in ("exact", "fast"):
        raise ValueError(f"{what} must be 'exact' or 'fast', not {text(value, what)!r}")
    return str(value)


def whole_number(value: Any, what: str, bits: int = 63) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {value!r}")
    if abs(operator.index(value)) >> bits:
        raise ValueError(f"{what} {value} is out of range")
    return operator.index(value)
