"""What calibration and the loading of a model pass to each other."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from packmul._tensor import QuantizedTensor


@dataclass(frozen=True)
class Handover:
    # If given, float layers stay in their files, and this gets what reads each of them.
    absent: dict[str, Callable[[], Any]] | None = None
    # Weights that are packed already, by the name of their parameter.
    rounded: Mapping[str, QuantizedTensor] = field(default_factory=dict)


# It can't travel in a config, which Transformers copies.
_current: contextvars.ContextVar[Handover | None] = contextvars.ContextVar("handover", default=None)


def handover() -> Handover:
    return _current.get() or Handover()


@contextlib.contextmanager
def handing_over(what: Handover) -> Iterator[None]:
    token = _current.set(what)
    try:
        yield
    finally:
        _current.reset(token)
