"""Grouped matrix products, for mixture-of-experts layers."""

import operator

from packmul._arrays import Array, as_own, as_own_indices
from packmul._dtypes import float_name
from packmul._fronts import front_of
from packmul._options import GmmOptions, TgmmOptions, precision_named, text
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
    grad_precision: str = "exact",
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
        grad_precision: As `precision`, for the product that gives the gradient of `lhs`.
    """
    text(precision, "gmm: precision")
    precision_named(grad_precision, "gmm: grad_precision")
    for option, given in (("lhs", lhs_format), ("rhs", rhs_format), ("grad", grad_format)):
        text(given or "", f"gmm: {option}_format")
    if grad_format is not None and grad_format.lower() not in _GRADIENT_FORMATS:
        raise ValueError(
            f"gmm: grad_format must be one of {_GRADIENT_FORMATS}, not {grad_format!r}"
        )
    spec, values = _stored(rhs)
    dtype = None if out_dtype is None else float_name(out_dtype, "gmm: out_dtype")
    gradient = (grad_format or lhs_format or "float").lower()
    formats = (lhs_format, rhs_format, None if gradient == "float" else gradient)
    offset = front_of(lhs).index(group_offset)
    options = GmmOptions(
        spec, bool(transpose_rhs), offset, *formats, precision, dtype, grad_precision=grad_precision
    )
    return front_of(lhs).gmm(*_operands("gmm", lhs, values, group_sizes, existing_out), options)


def counted_gmm(
    lhs: Array,
    rhs: Array | QuantizedTensor,
    group_sizes: Array,
    transpose_rhs: bool = False,
    precision: str = "exact",
    out_dtype: object = None,
    grad_precision: str = "exact",
) -> Array:
    """`gmm` for sizes that packmul has counted from the rows, and that no GPU need stop to check.

    Wrong ones would still touch no memory that they should not, but Metal would only give NaN.
    """
    spec, values = _stored(rhs)
    dtype = None if out_dtype is None else float_name(out_dtype, "gmm: out_dtype")
    options = GmmOptions(
        spec,
        transpose_rhs,
        0,
        precision=precision,
        out_dtype=dtype,
        counted=True,
        grad_precision=grad_precision,
    )
    return front_of(lhs).gmm(*_operands("gmm", lhs, values, group_sizes, None), options)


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
    count = None if num_actual_groups is None else operator.index(num_actual_groups)
    options = TgmmOptions(front_of(lhs).index(group_offset), count, dtype)
    return front_of(lhs).tgmm(*_operands("tgmm", lhs, rhs, group_sizes, existing_out), options)


def _stored(rhs: Array | QuantizedTensor) -> tuple[str | None, Array]:
    return (rhs._spec, rhs._storage) if isinstance(rhs, QuantizedTensor) else (None, rhs)


def _operands(
    op: str, lhs: Array, rhs: Array, sizes: Array, existing: Array | None
) -> tuple[Array, Array, Array, Array | None]:
    front = front_of(lhs)
    return (
        as_own(front, lhs, f"{op}: lhs"),
        as_own(front, rhs, f"{op}: rhs"),
        as_own_indices(front, sizes, f"{op}: group_sizes"),
        None if existing is None else as_own(front, existing, f"{op}: existing_out"),
    )
