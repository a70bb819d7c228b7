"""The shapes of packed weights and of results, which every front needs before it calls C++."""

import functools
from typing import Any

from packmul import _core

parse_spec = functools.lru_cache(maxsize=1024)(_core.Spec)


def gmm_shape(lhs: Any, rhs: Any, transpose_rhs: bool) -> tuple[int, int]:
    if len(lhs) != 2 or len(rhs) != 3:
        raise ValueError(
            f"gmm: lhs must have 2 axes and rhs 3, not shapes {list(lhs)} and {list(rhs)}"
        )
    return lhs[0], rhs[1 if transpose_rhs else 2]


def tgmm_shape(lhs: Any, rhs: Any, groups: int, wanted: int | None) -> tuple[int, int, int]:
    if len(lhs) != 2 or len(rhs) != 2:
        raise ValueError(
            f"tgmm: lhs and rhs must have 2 axes, not shapes {list(lhs)} and {list(rhs)}"
        )
    if wanted is not None and not 0 <= wanted <= groups:
        raise ValueError(f"tgmm: num_actual_groups must be from 0 to {groups}, not {wanted}")
    return groups if wanted is None else wanted, lhs[0], rhs[1]
