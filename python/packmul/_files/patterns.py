"""Regular expressions from a config.json."""

import functools
from typing import Any


def matches_start(pattern: str, name: str) -> bool:
    try:
        return _compiled(pattern).match(name, timeout=1) is not None
    except TimeoutError:
        raise ValueError(f"config.json: the pattern {pattern!r} takes too long") from None


@functools.lru_cache(maxsize=4096)
def _compiled(pattern: str) -> Any:
    import regex  # unlike `re`, it can give up on one that would run for years

    try:
        return regex.compile(pattern)
    except (regex.error, RecursionError) as error:
        raise ValueError(f"config.json: {pattern!r} is not a regular expression: {error}") from None
