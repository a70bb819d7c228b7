"""NumPy's types by name. Importing `ml_dtypes` can take a second, so it waits until needed."""

import functools
from typing import Any

import numpy as np

# The bits of a bfloat16, for arrays that are only handed on to C++.
RAW_BFLOAT16 = np.dtype([("bfloat16", np.uint16)])


@functools.cache
def named(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # noqa: F401
    return np.dtype(name)
