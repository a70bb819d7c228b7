"""The options of a generation, checked."""

import numbers
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from packmul import _core
from packmul._options import whole_number


@dataclass
class Options:
    max_new_tokens: int = 128
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    seed: int | None = None
    stop: Any = ()
    ignore_eos: bool = False
    speculate: bool = True

    @classmethod
    def given(cls, options: Mapping[str, Any]) -> "Options":
        known = [each.name for each in fields(cls)]
        if unknown := [name for name in options if name not in known]:
            raise TypeError(f"there is no option {unknown[0]!r}; choose from {', '.join(known)}")
        return cls(**options)

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "top_k"):
            setattr(self, name, whole_number(getattr(self, name), name))
        if self.max_new_tokens < 0:
            raise ValueError(f"max_new_tokens must be 0 or more, not {self.max_new_tokens}")
        if self.seed is not None:
            self.seed = whole_number(self.seed, "seed", bits=64) % 2**64
        for name in ("temperature", "top_p", "min_p", "repetition_penalty"):
            value = getattr(self, name)
            if not issubclass(type(value), numbers.Real):
                raise TypeError(f"{name} must be a number, not {value!r}")
            if abs(value) > 1e38:
                raise ValueError(f"{name} {value} is out of range")
        for name in ("ignore_eos", "speculate"):
            if getattr(self, name) not in (True, False):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        several = isinstance(self.stop, Iterable) and not isinstance(self.stop, str)
        self.stop = tuple(self.stop) if several else () if self.stop is None else (self.stop,)
        for stop in self.stop:
            if not isinstance(stop, str):
                raise TypeError(f"stop must be strings, not {stop!r}")
            if not stop:
                raise ValueError("a stop string can't be empty")
        self.sampling()

    def sampling(self) -> _core.Sampling:
        """Without a seed, each of these draws differently."""
        return _core.Sampling(
            float(self.repetition_penalty),
            float(self.temperature),
            self.top_k,
            float(self.top_p),
            float(self.min_p),
            int.from_bytes(os.urandom(8), "little") if self.seed is None else self.seed,
        )
