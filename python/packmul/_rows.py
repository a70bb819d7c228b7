"""Choosing and joining packed tensors along their first axis, with every value unchanged.

The pieces are taken one at a time, so a generator need never hold two.
"""

from collections.abc import Iterable, Sequence

from packmul import _core
from packmul._shapes import parse_spec
from packmul._tensor import QuantizedTensor


def concatenate(pieces: Iterable[QuantizedTensor], length: int) -> QuantizedTensor:
    return QuantizedTensor(*_core.concatenate((q._handle() for q in pieces), length))


def stack(pieces: Iterable[QuantizedTensor], length: int) -> QuantizedTensor:
    return QuantizedTensor(*_core.stack((q._handle() for q in pieces), length))


def take_rows(q: QuantizedTensor, rows: Sequence[int]) -> QuantizedTensor:
    return QuantizedTensor(*_core.take_rows(*q._handle(), rows))


def only_matrix(q: QuantizedTensor) -> QuantizedTensor:
    """The matrix in a stack of one."""
    return QuantizedTensor(_core.spec_of_only_matrix(parse_spec(q._spec)), q._storage)


def as_piece(q: QuantizedTensor, ordered: bool) -> QuantizedTensor:
    """The same values, ready to join others that have their own tensor scales or act-orders."""
    if q.format != "nvfp4" and (parse_spec(q._spec).ordered or not ordered):
        return q
    return QuantizedTensor(*_core.as_piece(*q._handle(), ordered))
