"""What this process can run, and how it will."""

from dataclasses import dataclass

from packmul import _core
from packmul._dtypes import float_name
from packmul._fronts import front_of
from packmul._options import text, whole_number
from packmul._tensor import QuantizedTensor, check_quantized


@dataclass(frozen=True)
class Plan:
    """What a product will run."""

    isa: str  # or "cuda" or "metal"
    kernel: str
    precision: str  # what it really computes in
    note: str  # why, where that is slower than asked for


def plan(
    q: QuantizedTensor,
    rows: int = 1,
    precision: str = "exact",
    op: str = "linear",
    *,
    dtype: object = None,
) -> Plan:
    """The kernel that `op`, "linear" or "matmul", will use for this many rows of activations.

    On a GPU that depends on their `dtype` too, which by default is that of `q`.
    """
    check_quantized(q, "plan")
    name = float_name(q.dtype if dtype is None else dtype, "plan: dtype")
    rows = whole_number(rows, "plan: rows")
    precision, op = text(precision, "plan: precision"), text(op, "plan: op")
    return Plan(*front_of(q._storage).plan(q._storage, q._spec, rows, name, precision, op))


def formats() -> list[str]:
    """The name of every format."""
    return [format.name for format in _core.formats()]


def set_num_threads(n: int) -> None:
    """Use `n` threads. 0 restores the default: PyTorch's count if it is in use, or every core."""
    _core.set_num_threads(whole_number(n, "set_num_threads: the count", bits=31))


def get_num_threads() -> int:
    return _core.get_num_threads()


def available_isas() -> list[str]:
    """The instruction sets that this CPU can run, best first."""
    return _core.available_isas()


def set_isa(name: str | None) -> None:
    """Force one of `available_isas()` for the whole process. None restores the best."""
    _core.set_isa(text(name or "", "set_isa: the name"))
