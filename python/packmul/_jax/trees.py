"""A `QuantizedTensor` is a pytree: its spec is static, and its one leaf is its resident bytes.

`vmap`, `scan` and `shard_map` may give that leaf more axes, which makes it a *stack* of tensors.
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from packmul import _rows
from packmul._arrays import as_numpy
from packmul._fronts import front_of
from packmul._options import whole_number
from packmul._shapes import parse_spec
from packmul._tensor import QuantizedTensor, check_quantized, from_tensors

# A saver of raw leaves records this name. It must change whenever the resident order does, so that
# such a file then fails to load, where it would otherwise be misread.
_LEAF = jax.tree_util.GetAttrKey("resident_bytes_1")
_SPEC = "weight.spec"


def _flatten(q: QuantizedTensor) -> tuple[list[tuple[Any, Any]], str]:
    leaf = q._storage
    if type(leaf).__module__.startswith("torch"):
        leaf = as_numpy(leaf.cpu(), "the packed weight")
    return [(_LEAF, leaf)], q._spec


jax.tree_util.register_pytree_with_keys(
    QuantizedTensor, _flatten, lambda spec, leaves: QuantizedTensor(spec, *leaves)
)


def split(q: QuantizedTensor, parts: int) -> QuantizedTensor:
    """Cut `q` evenly along its first axis into a stack of `parts`, with every value unchanged.

    `shard_map`, `scan` and `vmap` take such a stack apart along its first axis.
    """
    check_quantized(q, "split")
    if whole_number(parts, "split: parts") < 1 or not q.shape or q.shape[0] % parts:
        raise ValueError(f"split: a tensor of shape {list(q.shape)} has no {parts} equal parts")
    whole, length = q.to("cpu"), q.shape[0] // parts
    pieces = [_rows.take_rows(whole, range(i * length, (i + 1) * length)) for i in range(parts)]
    return _stacked(pieces, (parts,))


def to_portable(tree: Any) -> Any:
    """`tree` with each packed tensor as a dict of NumPy arrays, which every later release reads."""
    return jax.tree.map(
        lambda each: _portable(each) if isinstance(each, QuantizedTensor) else each,
        tree,
        is_leaf=lambda each: isinstance(each, QuantizedTensor),
    )


def from_portable(tree: Any) -> Any:
    """The reverse of `to_portable`."""
    return jax.tree.map(
        lambda each: _packed(each) if _is_portable(each) else each, tree, is_leaf=_is_portable
    )


def _is_portable(node: object) -> bool:
    return isinstance(node, Mapping) and _SPEC in node


def _portable(q: QuantizedTensor) -> dict[str, Any]:
    storage, size = q.to("cpu")._storage, parse_spec(q._spec).nbytes
    held = front_of(storage).to_numpy(storage, "the packed weight")
    if held.shape == (size,) or held.size % size:  # for which it has the error
        return QuantizedTensor(q._spec, held).to_tensors()
    held = held if held.shape[-1] == size else held.reshape(-1, size)
    pieces = [QuantizedTensor(q._spec, row).to_tensors() for row in held.reshape(-1, size)]
    return {
        name: np.stack([piece[name] for piece in pieces]).reshape(*held.shape[:-1], *first.shape)
        for name, first in pieces[0].items()
    }


def _packed(tensors: Mapping[str, Any]) -> QuantizedTensor:
    arrays = {name: np.asarray(array) for name, array in tensors.items()}
    stack = arrays[_SPEC].shape[:-1]
    pieces = [
        from_tensors("packmul", {name: array[index] for name, array in arrays.items()})
        for index in np.ndindex(stack)
    ]
    return _stacked(pieces, stack)


def _stacked(pieces: list[QuantizedTensor], stack: tuple[int, ...]) -> QuantizedTensor:
    if len({piece._spec for piece in pieces}) != 1:
        raise ValueError("the packed tensors of a stack must all have one shape and format")
    held = np.stack([piece._storage for piece in pieces]).reshape(*stack, -1)
    return QuantizedTensor(pieces[0]._spec, jax.device_put(held))
