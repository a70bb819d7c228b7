"""Reading the values of a config.json, which may hold anything."""

from collections.abc import Mapping
from typing import Any


class UnsupportedError(ValueError):
    """Something that may be valid, but that the decoder does not implement."""


def unsupported(name: str, value: object) -> UnsupportedError:
    return UnsupportedError(f"the decoder does not implement {name} = {value!r}")


class Settings:
    """A key that is absent or null takes the caller's default. Without one it is an error."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self._typed(key, default, (int,), "a whole number")
        if not least <= value < 2**31:
            raise ValueError(f"config.json: {key} must be from {least} to 2^31, not {value}")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self._typed(key, default, (int, float), "a number")
        if not 0 <= value < 1e38:
            raise ValueError(f"config.json: {key} must be from 0 to 1e38, not {value}")
        return float(value)

    def flag(self, key: str) -> bool:
        return bool(self._typed(key, False, (bool, int), "true or false"))

    def items(self, key: str) -> list[Any]:
        return list(self._typed(key, (), (list, tuple), "a list"))

    def table(self, key: str) -> dict[str, Any]:
        return dict(self._typed(key, {}, (dict,), "an object"))

    def _typed(self, key: str, default: Any, types: tuple[type, ...], what: str) -> Any:
        value = default if self.get(key) is None else self.get(key)
        if type(value) not in types:
            raise ValueError(f"config.json: {key} must be {what}, not {value!r}")
        return value
