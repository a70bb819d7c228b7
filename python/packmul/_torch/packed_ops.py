"""PyTorch's own operators, where they can run on a `PackedParameter` without decoding it.

Its `linear`, `matmul` and `einsum` all come down to these few, and so do their gradients.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packmul._fronts.torch import ops
from packmul._grouped import gmm
from packmul._shapes import parse_spec

aten = torch.ops.aten

_FLOATS = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}


class _Matrices(NamedTuple):
    """Which of a weight's matrices a view consists of."""

    transposed: bool
    first: int
    length: int  # 1 also for a batch that repeats one matrix


def run(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    """None if the operator has to be given decoded weights."""
    handler = _HANDLERS.get(func.overloadpacket)
    options = {key: value for key, value in kwargs.items() if key != "out"}
    if handler is None or func._overloadname not in ("default", "out", "Tensor"):
        return None
    result = handler(*args, **options)
    if result is None or "out" not in kwargs:
        return result
    out: Tensor = kwargs["out"]
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def is_whole(weight: Any) -> bool:
    """Whether it has every value once, plain or transposed."""
    shape = parse_spec(weight.spec).shape
    if weight.is_plain:
        return True
    found = _matrices(weight) if weight.ndim == len(shape) else None
    return found is not None and found.length == math.prod(shape[:-2]) == math.prod(
        weight.shape[:-2]
    )


def decode(weight: Any) -> Tensor:
    """A view's values. Of a matrix, only the rows that it reaches into are decoded."""
    shape, dtype = parse_spec(weight.spec).shape, _FLOATS.get(weight.dtype, "float32")
    first = weight.storage_offset()
    last = first + sum(
        (n - 1) * step for n, step in zip(weight.shape, weight.stride(), strict=True)
    )
    if len(shape) == 2 and weight.numel() and last // shape[1] - first // shape[1] < shape[0] - 1:
        rows = torch.arange(first // shape[1], last // shape[1] + 1, device=weight.device)
        values, first = ops.embedding(rows, weight.packed, weight.spec, dtype), first % shape[1]
    else:
        values = ops.dequantize(weight.packed, weight.spec, dtype)
    if not weight.is_plain:
        values = values.as_strided(weight.shape, weight.stride(), first)
    return values.to(weight.dtype)


def _is_packed(tensor: object) -> bool:
    return hasattr(type(tensor), "quantized")


def _matrices(weight: Any) -> _Matrices | None:
    shape = parse_spec(weight.spec).shape
    if len(shape) not in (2, 3) or weight.ndim not in (2, 3) or not weight.numel():
        return None
    rows, columns = shape[-2:]
    first, within = divmod(weight.storage_offset(), rows * columns)
    count = weight.shape[0] if weight.ndim == 3 and weight.stride(0) else 1
    if within or (count > 1 and weight.stride(0) != rows * columns):
        return None

    def axes(lengths: Any, strides: Any) -> list[tuple[int, int]]:
        return [(n, step if n > 1 else 0) for n, step in zip(lengths, strides, strict=True)]

    own, plain = axes(weight.shape[-2:], weight.stride()[-2:]), axes((rows, columns), (columns, 1))
    return _Matrices(own != plain, first, count) if own in (plain, plain[::-1]) else None


def _precision(weight: Any) -> str:
    """A pass that checkpointing repeats for the gradients is not one of them."""
    is_gradient = torch._C._current_graph_task_id() >= 0 and not torch.is_grad_enabled()
    return str(weight.grad_precision if is_gradient else weight.precision)


def _times(x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor | None:
    """`x @ weight + bias`, where both have two axes or both have three."""
    found = _matrices(weight)
    if found is None or _is_packed(x) or x.dtype not in _FLOATS or x.layout != torch.strided:
        return None
    if x.ndim != weight.ndim or x.shape[:-2] != weight.shape[:-2]:
        return None  # PyTorch will say what is wrong
    precision = _precision(weight)
    shape = parse_spec(weight.spec).shape
    out: Tensor
    if len(shape) == 3:
        rows = x.flatten(0, -2)
        before, after = found.first, shape[0] - found.first - found.length
        sizes = [0] * before + [len(rows) // found.length] * found.length + [0] * after
        out = gmm(rows, weight.quantized(), sizes, found.transposed, precision=precision)
        out = out.unflatten(0, x.shape[:-1])
    elif found.transposed:
        return ops.linear(x, weight.packed, weight.spec, bias, precision, weight.grad_precision)
    else:
        out = ops.matmul(x, weight.packed, weight.spec, precision)
    return out if bias is None else out.add_(bias)


def _product(a: Tensor, b: Tensor) -> Tensor | None:
    if _is_packed(b):
        return _times(a, b)
    turned = _times(b.mT, a.mT) if _is_packed(a) and min(a.ndim, b.ndim) > 1 else None
    return None if turned is None else turned.mT.contiguous()


def _sum_with_product(
    added: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor | None:
    if _is_packed(added):
        return None
    is_bias = (beta, alpha) == (1, 1) and added.shape == b.shape[-1:] and added.dtype in _FLOATS
    if is_bias and _is_packed(b):
        return _times(a, b, added)
    product = _product(a, b)
    if product is None:
        return None
    return product.mul_(alpha).add_(added, alpha=beta) if beta else product.mul_(alpha)


def _add_product(total: Tensor, a: Tensor, b: Tensor, **factors: float) -> Tensor | None:
    result = _sum_with_product(total, a, b, **factors)
    return None if result is None else total.copy_(result)


def _by_vector(matrix: Tensor, vector: Tensor) -> Tensor | None:
    product = None if _is_packed(vector) else _product(matrix, vector[:, None])
    return None if product is None else product[:, 0]


def _grouped(
    x: Tensor, weight: Any, ends: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Tensor | None:
    found = _matrices(weight) if _is_packed(weight) and is_whole(weight) else None
    if found is None or ends is None or bias is not None or (x.ndim, weight.ndim) != (2, 3):
        return None
    sizes = ends.diff(prepend=ends.new_zeros(1))
    options = {"precision": _precision(weight), "out_dtype": out_dtype}
    out: Tensor = gmm(x, weight.quantized(), sizes, found.transposed, **options)
    return out


def _rows(table: Any, ids: Tensor, *_: object) -> Tensor | None:
    is_table = _is_packed(table) and table.is_plain and table.ndim == 2 and table.dtype in _FLOATS
    if not is_table or ids.dtype not in (torch.int32, torch.int64):
        return None
    return ops.embedding(ids, table.packed, table.spec, _FLOATS[table.dtype])


def _selected(table: Any, axis: int, ids: Tensor) -> Tensor | None:
    return _rows(table, ids.reshape(-1)) if axis == 0 and ids.ndim < 2 else None


def _indexed(table: Any, indices: list[Tensor | None]) -> Tensor | None:
    ids = indices[0] if len(indices) == 1 else None
    if ids is None or ids.dtype not in (torch.int32, torch.int64):
        return None
    return _rows(table, ids.where(ids >= 0, ids + len(table)).to(table.device))


_HANDLERS: dict[Any, Callable[..., Tensor | None]] = {
    aten.mm: _product,
    aten.bmm: _product,
    aten.mv: _by_vector,
    aten.addmm: _sum_with_product,
    aten.baddbmm: _sum_with_product,
    aten.addmm_: _add_product,
    aten._grouped_mm: _grouped,
    aten.embedding: _rows,
    aten.index_select: _selected,
    aten.index: _indexed,
}
