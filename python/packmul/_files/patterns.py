"""Regular expressions from a config.json."""

import functools
import math
import re
from typing import Any

_LONGEST = 1_000_000  # characters, with counted repeats written out, as the compiler does
_PLAIN = re.compile(r"(?:\w|\\\.)+\$")


def matches_start(pattern: str, name: str) -> bool:
    if _PLAIN.fullmatch(pattern):  # a model of experts may have thousands
        return pattern[:-1].replace("\\.", ".") == name
    try:
        return _compiled(pattern).match(name, timeout=1) is not None
    except TimeoutError:
        raise ValueError(f"config.json: the pattern {pattern!r} takes too long") from None


@functools.lru_cache(maxsize=4096)
def _compiled(pattern: str) -> Any:
    import regex  # unlike `re`, it can give up on one that would run for years

    counts = (max(int(digits[:9]), 1) for digits in re.findall(r"\{\s*0*(\d+)", pattern))
    if len(pattern) * math.prod(map(float, counts)) > _LONGEST:
        raise ValueError(f"config.json: the pattern {pattern[:100]!r} is too large")
    try:
        return regex.compile(pattern)
    except (regex.error, RecursionError) as error:
        raise ValueError(f"config.json: {pattern!r} is not a regular expression: {error}") from None
