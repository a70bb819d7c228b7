"""Reading the values of a GGUF file's metadata, which may hold anything."""

from collections.abc import Mapping
from typing import Any

import numpy as np


class Metadata:
    """A key that is absent takes the caller's default. Without one it is an error."""

    def __init__(self, values: Mapping[str, Any], prefix: str) -> None:
        self._values, self._prefix = values, prefix

    def get(self, key: str) -> Any:
        return self._values.get(f"{self._prefix}.{key}")

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self._typed(key, default, (int,), "a whole number")
        if not least <= value < 2**31:
            raise ValueError(f"{self._prefix}.{key} must be from {least} to 2^31, not {value}")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        """The shortest decimal that gives the stored float32."""
        value = self._typed(key, default, (int, float), "a number")
        if not 0 <= value < 1e38:
            raise ValueError(f"{self._prefix}.{key} must be from 0 to 1e38, not {value}")
        return float(str(np.float32(value)))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._typed(key, default, (bool, int), "true or false"))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._typed(key, default, (str,), "text"))

    def texts(self, key: str) -> list[str]:
        return list(self._typed(key, None, (list,), "a list of texts"))

    def numbers(self, key: str, length: int, default: float) -> list[Any]:
        values = self._typed(key, np.full(length, default), (np.ndarray,), "a list of numbers")
        if len(values) != length:
            raise ValueError(f"{self._prefix}.{key} has {len(values)} numbers, not {length}")
        return list(values.tolist())

    def _typed(self, key: str, default: Any, types: tuple[type, ...], what: str) -> Any:
        value = default if self.get(key) is None else self.get(key)
        if value is None:
            raise ValueError(f"{self._prefix}.{key} is missing")
        if type(value) not in types:
            raise ValueError(f"{self._prefix}.{key} must be {what}, not {value!r:.100}")
        return value
