"""The front for NumPy, and for any other array on the CPU that has DLPack."""

import operator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from packmul import _core
from packmul._dtypes import from_core, integers, named, to_core
from packmul._options import FakeOptions, GmmOptions, TgmmOptions
from packmul._shapes import parse_spec

_Array: TypeAlias = NDArray[Any]

dtype_named = named
index = operator.index


def owns(array: object) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.isnative


def is_on_host(array: object) -> bool:
    return True


def to_numpy(array: object, what: str) -> _Array:
    if isinstance(array, np.ndarray):
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
    if isinstance(array, np.generic):
        return np.asarray(array)
    if hasattr(array, "__dlpack__"):
        return from_core(_core.view_as_numpy(array))
    raise TypeError(f"{what} must be a NumPy, PyTorch or DLPack array, not {type(array).__name__}")


def from_numpy(array: _Array) -> _Array:
    return array


def from_integers(numbers: Any) -> _Array:
    return np.asarray(numbers, dtype=None if np.size(numbers) else np.int64)


def moved(array: _Array, device: object) -> _Array:
    if str(device).partition(":")[0] != "cpu":
        raise ValueError(f"a NumPy array can't be on {device}")
    return array


def quantize(w: _Array, format: str, options: _core.Options) -> tuple[str, _Array]:
    return _core.quantize(to_core(w, "quantize: w"), format, options)


def fake_quantize(x: _Array, options: FakeOptions) -> _Array:
    out = np.empty(x.shape, x.dtype)
    values = to_core(x, "fake_quantize: x")
    _core.fake_quantize(values, options.format, options.for_core(), to_core(out, "out"))
    return out


def dequantize(storage: _Array, spec: str, dtype: str | None) -> _Array:
    tensor = parse_spec(spec)
    out = np.empty(tensor.shape, named(dtype or tensor.dtype))
    _core.dequantize(tensor, storage, to_core(out, "out"))
    return out


def embedding(ids: _Array, storage: _Array, spec: str, dtype: str | None) -> _Array:
    table, rows = parse_spec(spec), integers(ids, "embedding: ids")
    out = np.empty((*rows.shape, table.shape[-1]), named(dtype or table.dtype))
    _core.embedding(to_core(rows, "embedding: ids"), table, storage, to_core(out, "out"))
    return out


def matmul(x: _Array, storage: _Array, spec: str, precision: str) -> _Array:
    weight = parse_spec(spec)
    out = np.empty((*x.shape[:-1], weight.shape[-1]), x.dtype)
    _core.matmul(to_core(x, "matmul: x"), weight, storage, precision, to_core(out, "out"))
    return out


def linear(
    x: _Array, storage: _Array, spec: str, bias: _Array | None, precision: str, grad_precision: str
) -> _Array:
    weight, values = parse_spec(spec), to_core(x, "linear: x")
    out = np.empty((*x.shape[:-1], weight.shape[0]), values.dtype)
    bias = None if bias is None else to_core(bias, "linear: bias")
    _core.linear(values, weight, storage, bias, precision, out)
    return out if values is x else out.view(x.dtype)


def gmm(
    lhs: _Array, rhs: _Array, sizes: _Array, existing: _Array | None, options: GmmOptions
) -> _Array:
    dtype = named(options.out_dtype) if options.out_dtype else lhs.dtype
    out = np.empty(options.result_shape(lhs.shape, rhs.shape), dtype)
    _core.gmm(
        to_core(lhs, "gmm: lhs"),
        parse_spec(options.spec) if options.spec else None,
        to_core(rhs, "gmm: rhs"),
        to_core(integers(sizes, "gmm: group_sizes"), "gmm: group_sizes"),
        options.transpose_rhs,
        options.group_offset,
        None if existing is None else to_core(existing, "gmm: existing_out"),
        options.lhs_format or "",
        options.rhs_format or "",
        options.precision,
        to_core(out, "out"),
    )
    return out


def tgmm(
    lhs: _Array, rhs: _Array, sizes: _Array, existing: _Array | None, options: TgmmOptions
) -> _Array:
    sizes = integers(sizes, "tgmm: group_sizes")
    dtype = named(options.out_dtype) if options.out_dtype else lhs.dtype
    out = np.empty(options.result_shape(lhs.shape, rhs.shape, sizes.size), dtype)
    turned = not lhs.flags.c_contiguous
    _core.tgmm(
        to_core(lhs.T if turned else lhs, "tgmm: lhs"),
        to_core(rhs, "tgmm: rhs"),
        to_core(sizes, "tgmm: group_sizes"),
        turned,
        options.group_offset,
        None if existing is None else to_core(existing, "tgmm: existing_out"),
        to_core(out, "out"),
    )
    return out


def plan(
    storage: _Array, spec: str, rows: int, dtype: str, precision: str, op: str
) -> tuple[str, str, str, str]:
    return _core.plan(parse_spec(spec), storage, rows, precision, op)
