"""`gmm` and `tgmm`, with their gradients."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from packmul._dtypes import float_name, named
from packmul._fronts.jax.calls import call, floats, integers, packed_shape, placed_alike
from packmul._options import GmmOptions, TgmmOptions, precision_named


def gmm(lhs: Array, rhs: Array, sizes: Array, existing: Array | None, options: GmmOptions) -> Array:
    return _gmm(*_arguments("gmm", options, lhs, rhs, sizes, existing))


def tgmm(
    lhs: Array, rhs: Array, sizes: Array, existing: Array | None, options: TgmmOptions
) -> Array:
    return _tgmm(*_arguments("tgmm", options, lhs, rhs, sizes, existing))


def _arguments(
    op: str, options: Any, lhs: Array, rhs: Array, sizes: Array, existing: Array | None
) -> tuple[Any, ...]:
    """A traced offset leaves the options, to be the last operand."""
    offset = None
    if isinstance(options.group_offset, Array):
        offset = integers(options.group_offset, f"{op}: group_offset")
        if offset.ndim:
            raise TypeError(f"{op}: group_offset must be one integer, not {list(offset.shape)}")
        options = options._replace(group_offset=0)
    if existing is not None:
        floats(existing, f"{op}: existing_out")
    lhs, sizes = floats(lhs, f"{op}: lhs"), integers(sizes, f"{op}: group_sizes")
    return options, *placed_alike(lhs, rhs, sizes, existing, offset)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _gmm(
    options: GmmOptions,
    lhs: Array,
    rhs: Array,
    sizes: Array,
    existing: Array | None,
    offset: Array | None,
) -> Array:
    if options.spec:
        matrices, shape = {"storage": rhs}, packed_shape(rhs, options.spec, "gmm")
    else:
        matrices, shape = {"rhs": floats(rhs, "gmm: rhs")}, rhs.shape
    result = options.result_shape(lhs.shape, rhs.shape)
    if lhs.shape[1] != shape[2 if options.transpose_rhs else 1]:
        order = "n, k" if options.transpose_rhs else "k, n"
        raise ValueError(
            f"gmm: lhs must be [m, k] and rhs [matrices, {order}], but they are {list(lhs.shape)} "
            f"and {list(shape)}"
        )
    others = {"group_sizes": sizes, "existing_out": existing, "group_offset": offset}
    return call(
        "gmm",
        result,
        named(options.out_dtype) if options.out_dtype else lhs.dtype,
        {"lhs": lhs} | matrices | others,
        spec=options.spec,
        transpose_rhs=options.transpose_rhs,
        group_offset=options.group_offset,
        lhs_format=options.lhs_format,
        rhs_format=options.rhs_format,
        precision=precision_named(options.precision, "gmm: precision"),
    )


def _gmm_forward(options: GmmOptions, lhs: Array, *others: Any) -> tuple[Array, Any]:
    rhs, sizes, existing, offset = others
    # Where only a type is needed later, no rows are kept.
    kept = lhs[:0] if options.spec else lhs, rhs, sizes, _without_rows(existing), offset
    return _gmm(options, lhs, *others), kept


def _gmm_backward(options: GmmOptions, kept: Any, grad: Array) -> tuple[Array | None, ...]:
    lhs, rhs, sizes, existing, offset = kept
    count = options.rhs_shape(rhs.shape)[0]
    by_lhs = _gmm(
        options.for_gradient(float_name(lhs.dtype, "lhs")), grad, rhs, sizes, None, offset
    )
    by_rhs = by_existing = None
    if not options.spec:
        left, right = (grad, lhs) if options.transpose_rhs else (lhs, grad)
        same_groups = TgmmOptions(options.group_offset, count, float_name(rhs.dtype, "rhs"))
        by_rhs = _tgmm(same_groups, left.T, right, sizes, None, offset)
    if existing is not None:
        first = options.group_offset if offset is None else offset
        groups, rows = jnp.arange(sizes.size), jnp.arange(len(grad))[:, None]
        begin, end = (sizes.sum(where=groups < group) for group in (first, first + count))
        by_existing = jnp.where((rows >= begin) & (rows < end), 0, grad)
    return by_lhs, by_rhs, None, by_existing, None


_gmm.defvjp(_gmm_forward, _gmm_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tgmm(
    options: TgmmOptions,
    lhs: Array,
    rhs: Array,
    sizes: Array,
    existing: Array | None,
    offset: Array | None,
) -> Array:
    result = options.result_shape(lhs.shape, floats(rhs, "tgmm: rhs").shape, sizes.size)
    others = {"group_sizes": sizes, "existing_out": existing, "group_offset": offset}
    return call(
        "tgmm",
        result,
        named(options.out_dtype) if options.out_dtype else lhs.dtype,
        # It is nearly always a transpose itself, and XLA cancels the two.
        {"lhs": lhs.T, "rhs": rhs} | others,
        group_offset=options.group_offset,
    )


def _tgmm_forward(options: TgmmOptions, *operands: Any) -> tuple[Array, Any]:
    lhs, rhs, sizes, existing, offset = operands
    return _tgmm(options, *operands), (lhs, rhs, sizes, _without_rows(existing), offset)


def _tgmm_backward(options: TgmmOptions, kept: Any, grad: Array) -> tuple[Array | None, ...]:
    lhs, rhs, sizes, existing, offset = kept

    def through(x: Array, like: Array, transpose: bool) -> Array:
        dtype = float_name(like.dtype, "tgmm")
        same_groups = GmmOptions(None, transpose, options.group_offset, out_dtype=dtype)
        return _gmm(same_groups, x, grad, sizes, None, offset)

    by_existing = None if existing is None else grad
    return through(rhs, lhs, True).T, through(lhs.T, rhs, False), None, by_existing, None


_tgmm.defvjp(_tgmm_forward, _tgmm_backward)


def _without_rows(array: Array | None) -> Array | None:
    return None if array is None else array[:0]
