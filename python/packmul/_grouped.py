"""Grouped matrix products, for mixture-of-experts layers."""

import operator
from typing import Any

import numpy as np

from packmul import _core
from packmul._arrays import Array, as_integers, as_numpy, float_name, is_torch, to_core
from packmul._options import text
from packmul._tensor import QuantizedTensor

_GRADIENT_FORMATS = ("float", "fp8_e4m3", "fp8_e5m2", *(f"int{bits}" for bits in range(2, 9)))


def gmm(
    lhs: Array,
    rhs: Array | QuantizedTensor,
    group_sizes: Array,
    transpose_rhs: bool = False,
    group_offset: int = 0,
    existing_out: Array | None = None,
    lhs_format: str | None = None,
    rhs_format: str | None = None,
    grad_format: str | None = None,
    precision: str = "exact",
    *,
    out_dtype: object = None,
) -> Array:
    """Multiply each group of consecutive rows of `lhs` `[m, k]` by its own matrix of `rhs`.

    Args:
        rhs: `[matrices, k, n]`, or `[matrices, n, k]` with `transpose_rhs`. Packed experts are
            fastest in the second form.
        group_sizes: Rows in each group. They may be zero, and may sum to less than `m`.
        group_offset: The group of `rhs[0]`, if it holds only some of the matrices.
        existing_out: Where the rows with no matrix come from. Without it they are zero.
        lhs_format, rhs_format: An integer or FP8 format to round an operand to first, with a scale
            for each row of `lhs`, and for each output of each matrix.
        grad_format: The same for the incoming gradient, on its way to `lhs` only. By default it is
            `lhs_format`; "float" leaves it unrounded.
        precision: For a quantized `rhs`, as in `linear`.
        out_dtype: By default that of `lhs`.
    """
    text(precision, "gmm: precision")
    for option, given in (("lhs", lhs_format), ("rhs", rhs_format), ("grad", grad_format)):
        text(given or "", f"gmm: {option}_format")
    if grad_format is not None and grad_format.lower() not in _GRADIENT_FORMATS:
        raise ValueError(
            f"gmm: grad_format must be one of {_GRADIENT_FORMATS}, not {grad_format!r}"
        )
    spec, values = (rhs._spec, rhs._storage) if isinstance(rhs, QuantizedTensor) else (None, rhs)
    dtype = None if out_dtype is None else float_name(out_dtype, "gmm: out_dtype")
    offset = operator.index(group_offset)
    if is_torch(lhs):
        from packmul._torch import grouped

        gradient = (grad_format or lhs_format or "float").lower()
        formats = (lhs_format, rhs_format, None if gradient == "float" else gradient)
        options = (bool(transpose_rhs), offset, *formats, precision, dtype)
        return grouped.gmm(lhs, values, group_sizes, existing_out, spec, *options)

    lhs, values = as_numpy(lhs, "gmm: lhs"), as_numpy(values, "gmm: rhs")
    packed = rhs._handle()[0] if isinstance(rhs, QuantizedTensor) else None
    shape = gmm_shape(lhs.shape, packed.shape if packed else values.shape, transpose_rhs)
    out = np.empty(shape, dtype or lhs.dtype)
    _core.gmm(
        to_core(lhs, "gmm: lhs"),
        packed,
        to_core(values, "gmm: rhs"),
        to_core(as_integers(group_sizes, "gmm: group_sizes"), "gmm: group_sizes"),
        bool(transpose_rhs),
        offset,
        None if existing_out is None else to_core(existing_out, "gmm: existing_out"),
        lhs_format or "",
        rhs_format or "",
        precision,
        to_core(out, "out"),
    )
    return out


def tgmm(
    lhs: Array,
    rhs: Array,
    group_sizes: Array,
    group_offset: int = 0,
    num_actual_groups: int | None = None,
    existing_out: Array | None = None,
    *,
    out_dtype: object = None,
) -> Array:
    """`lhs[:, rows] @ rhs[rows]` for the rows of each group: the gradient of `gmm`'s matrices.

    `lhs` is `[k, m]`, `rhs` is `[m, n]`, and the result `[num_actual_groups, k, n]`.

    Args:
        group_offset, num_actual_groups: Which groups to compute; by default all.
        existing_out: Added to the result.
        out_dtype: By default that of `lhs`.
    """
    dtype = None if out_dtype is None else float_name(out_dtype, "tgmm: out_dtype")
    offset = operator.index(group_offset)
    count = None if num_actual_groups is None else operator.index(num_actual_groups)
    if is_torch(lhs):
        from packmul._torch import grouped

        return grouped.tgmm(lhs, rhs, group_sizes, existing_out, offset, count, dtype)

    lhs, rhs = as_numpy(lhs, "tgmm: lhs"), as_numpy(rhs, "tgmm: rhs")
    sizes = as_integers(group_sizes, "tgmm: group_sizes")
    out = np.empty(tgmm_shape(lhs.shape, rhs.shape, sizes.size, count), dtype or lhs.dtype)
    turned = not lhs.flags.c_contiguous
    _core.tgmm(
        to_core(lhs.T if turned else lhs, "tgmm: lhs"),
        to_core(rhs, "tgmm: rhs"),
        to_core(sizes, "tgmm: group_sizes"),
        turned,
        offset,
        None if existing_out is None else to_core(existing_out, "tgmm: existing_out"),
        to_core(out, "out"),
    )
    return out


def gmm_shape(lhs: Any, rhs: Any, transpose_rhs: bool) -> tuple[int, int]:
    if len(lhs) != 2 or len(rhs) != 3:
        raise ValueError(
            f"gmm: lhs must have 2 axes and rhs 3, not shapes {list(lhs)} and {list(rhs)}"
        )
    return lhs[0], rhs[1 if transpose_rhs else 2]


def tgmm_shape(lhs: Any, rhs: Any, groups: int, wanted: int | None) -> tuple[int, int, int]:
    if len(lhs) != 2 or len(rhs) != 2:
        raise ValueError(
            f"tgmm: lhs and rhs must have 2 axes, not shapes {list(lhs)} and {list(rhs)}"
        )
    if wanted is not None and not 0 <= wanted <= groups:
        raise ValueError(f"tgmm: num_actual_groups must be from 0 to {groups}, not {wanted}")
    return groups if wanted is None else wanted, lhs[0], rhs[1]
