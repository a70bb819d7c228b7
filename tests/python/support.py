"""Test data and comparisons that several test files share."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import packmul

DATA = Path(__file__).parents[1] / "data"
CHECKPOINTS = DATA / "checkpoints"
BF16 = np.dtype(ml_dtypes.bfloat16)
# The scales of 256 elements share a float16, so their groups run along an axis, and are not alone.
SUPER_GROUPED = ("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs")
FLOATS = [np.dtype(np.float32), np.dtype(np.float16), BF16]


def cases(file, keep=lambda parameters: True):
    """Parametrize a test over `case` (the parameters) and `t` (the tensors) of a vector file."""
    path = DATA / "vectors" / f"{file}.safetensors"
    with safe_open(path, "np") as opened:
        table = json.loads(opened.metadata()["cases"])
    fields = {name: {} for name in table}
    for key, tensor in load_file(path).items():
        name, _, field = key.partition("/")
        fields[name][field] = tensor
    chosen = [pytest.param(p, fields[name], id=name) for name, p in table.items() if keep(p)]
    assert chosen
    return pytest.mark.parametrize(("case", "t"), chosen)


def axes_for(format, *axes):
    return [axis for axis in axes if axis is not None or format not in SUPER_GROUPED]


def each_format_and_axis(*axes):
    pairs = [(format, axis) for format in packmul.formats() for axis in axes_for(format, *axes)]
    return pytest.mark.parametrize(("format", "axis"), pairs)


def gaussian(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def assert_same_bits(actual, expected, name=""):
    """Equal in type, shape and every bit, except that any NaN equals any NaN."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
    bits = f"u{actual.dtype.itemsize}"
    both_nan = (actual != actual) & (expected != expected)
    np.testing.assert_array_equal(
        np.where(both_nan, 0, actual.view(bits)), np.where(both_nan, 0, expected.view(bits)), name
    )


def assert_same_tensors(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, tensor in actual.items():
        assert_same_bits(tensor, expected[name], name)


def assert_near_largest(actual, expected, share=1e-5):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=share * np.abs(expected).max())


def weight_sizes(q):
    """|scale * entry| + |offset| of each weight, which the error of `exact` is proportional to."""
    weights = packmul.dequantize(q, np.float32).astype(np.float64)
    if q.offsets() is None:
        return np.abs(weights)
    offsets = np.repeat(q.offsets().astype(np.float64), q.group_size, q.axis or 0)
    offsets = offsets[: weights.size].reshape(q.shape) if q.axis is None else offsets
    offsets = offsets[tuple(slice(length) for length in q.shape)]
    return np.abs(weights - offsets) + np.abs(offsets)


def assert_exact_product(actual, x, weights, sizes, epsilon=1e-5):
    """`actual` is `x @ weights` within the promise of `exact`."""
    x = x.astype(np.float64)
    error = np.abs(actual.astype(np.float64) - x @ weights.astype(np.float64))
    assert np.all(error <= epsilon * (np.abs(x) @ sizes))


def relative_error(actual, expected):
    actual, expected = (np.asarray(a, np.float64) for a in (actual, expected))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
