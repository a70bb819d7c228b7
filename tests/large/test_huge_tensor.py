"""A tensor of over 2^31 elements. It takes 10 GB of memory and a few minutes."""

import numpy as np
import pytest

import packmul

COLUMNS = 8192
ROWS = 2**31 // COLUMNS + 21
# The first rows, those on either side of element 2^31, and the narrow last panel.
SAMPLES = np.r_[0:3, ROWS - 23 : ROWS]


@pytest.fixture(scope="module")
def weight():
    random = np.random.default_rng(0)
    w = np.resize(random.standard_normal((1009, COLUMNS), np.float32).astype("f2"), (ROWS, COLUMNS))
    w[SAMPLES] = random.standard_normal((len(SAMPLES), COLUMNS))
    return w


@pytest.mark.parametrize(("format", "axis"), [("affine8", -1), ("nf4", None)])
def test_it_quantizes_decodes_and_multiplies(weight, format, axis):
    q, alone = (packmul.quantize(w, format, axis=axis) for w in (weight, weight[SAMPLES]))
    q = packmul.from_tensors("packmul", q.to_tensors())
    np.testing.assert_array_equal(packmul.dequantize(q)[SAMPLES], packmul.dequantize(alone))
    np.testing.assert_array_equal(packmul.embedding(SAMPLES, q), packmul.dequantize(alone))

    x = np.random.default_rng(1).standard_normal((2, COLUMNS), np.float32)
    for precision in ("exact", "fast"):
        whole, part = (packmul.linear(x, each, precision=precision) for each in (q, alone))
        np.testing.assert_array_equal(whole[:, SAMPLES], part)

    y = np.zeros((1, ROWS), np.float32)
    y[:, SAMPLES] = x[:1, : len(SAMPLES)]
    np.testing.assert_array_equal(packmul.matmul(y, q), packmul.matmul(y[:, SAMPLES], alone))
