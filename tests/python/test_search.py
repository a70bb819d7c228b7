"""Method `search`, against each format's default method and against brute force."""

import numpy as np
import pytest

import packmul
from support import FLOATS, assert_same_bits, assert_same_tensors, each_format_and_axis, gaussian

each_format = pytest.mark.parametrize("format", packmul.formats())


def group_errors(w, format, method=None, dtype=np.float32, group_size=32, **options):
    q = packmul.quantize(w, format, group_size, method=method, **options)
    error = packmul.dequantize(q, dtype).astype(np.float64) - w.astype(np.float64)
    return np.add.reduceat(error**2, np.arange(0, w.shape[-1], q.group_size), -1)


def awkward(dtype, largest):
    """Heavy tails, a quiet column, a short last group, and rows that leave nothing to search."""
    w = np.random.default_rng(0).standard_t(3, (72, 110)).astype(np.float32)
    w[:, 5] /= 100
    w[0], w[1], w[2], w[3, 1:] = 0, -3, np.abs(w[2]) + 100, 0
    w[4] *= 1e-6
    if dtype != np.float16:
        w[5:8] *= np.float32([[1e-40], [1e-20], [largest]])
    return w.astype(dtype)


@each_format
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_no_group_is_worse_than_by_default(format, dtype):
    w = awkward(dtype, 1e3 if format.startswith(("q", "iq")) else 1e30)  # ggml's scales are float16
    options = {"tensor_scale": 0.25} if format == "nvfp4" else {}
    for decoded in (np.float32, dtype):
        usual, searched = (group_errors(w, format, m, decoded, **options) for m in (None, "search"))
        assert np.all(searched <= usual * (1 + 1e-12))  # these sums run in another order
        assert np.any(searched < usual) or format == "iq4_nl"  # whose default is the same sweep


@pytest.mark.parametrize("format", ["nf4", "fp4", "dynamic8"])
def test_nested_scales_are_judged_as_stored(format):
    w = gaussian(96, 128) * np.linspace(0.5, 2, 96, dtype=np.float32)[:, None]
    usual, searched = (group_errors(w, format, m, double_quant=True) for m in (None, "search"))
    assert np.all(searched <= usual)
    assert np.mean(searched < usual) > 0.5


@pytest.mark.parametrize("format", ["affine2", "affine4", "int3", "nf4", "fp4", "mxfp4", "nvfp4"])
def test_it_comes_within_a_fiftieth_of_brute_force(format):
    w = np.random.default_rng(0).uniform(-1, 1, (24, 32)).astype(np.float32)  # with no outliers
    options = {"tensor_scale": 1} if format == "nvfp4" else {}
    scales, offsets = np.linspace(-1.5, 1.5, 1500), np.zeros(1)
    if format.startswith("affine"):
        table = np.arange(2.0 ** int(format[-1]))
        scales, offsets = np.linspace(1, 2.2, 60) / table[-1], np.linspace(-1.1, -0.4, 60)
    elif format == "int3":
        table = np.arange(-4.0, 4)
    else:
        ramp = np.linspace(-6, 6, 999, dtype=np.float32)
        table = np.unique(packmul.fake_quantize(ramp, format, -1, **options))
        if format == "mxfp4":
            scales = 2.0 ** np.arange(-6, 2)
        elif format == "nvfp4":
            scales = np.outer(2.0 ** np.arange(-8, -2), np.arange(8, 16)).ravel()
        else:
            table /= 6
    grids = (scales[:, None, None] * table + offsets[:, None]).reshape(-1, 1, len(table))
    least = sum(((grids - row[:, None]) ** 2).min(2).sum(1).min() for row in w)
    assert group_errors(w, format, "search", **options).sum() <= 1.02 * least


@each_format_and_axis(-1, 1, None)
def test_neither_threads_nor_the_route_shows(format, axis):
    w = gaussian(2, 70, 250)
    w[..., 7] /= 50
    results = []
    for threads in (1, 3):
        packmul.set_num_threads(threads)
        results.append(packmul.quantize(w, format, 48, axis, "search"))
    assert_same_tensors(*(q.to_tensors() for q in results))
    simulated = packmul.fake_quantize(w, format, 48, axis, "search")
    assert_same_bits(simulated, packmul.dequantize(results[0]))


@each_format
@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_kernels_take_the_negative_scales_and_lowest_codes_that_it_uses(format, precision):
    q, x = packmul.quantize(gaussian(32, 256), format, method="search"), gaussian(3, 256, seed=1)
    expected = x @ packmul.dequantize(q).T
    error = np.linalg.norm(packmul.linear(x, q, precision=precision) - expected)
    assert error <= (1e-5 if precision == "exact" else 0.012) * np.linalg.norm(expected)


def test_a_quiet_column_is_rounded_with_more_care_in_its_own_matrix_only():
    w = gaussian(2, 256, 64)
    w[0, :, 9] /= 30
    errors = ((packmul.fake_quantize(w, "affine4", method="search") - w) ** 2).mean(1)
    assert errors[0, 9] < errors.mean() / 4
    assert errors[1, 9] > errors.mean() / 2


def test_other_methods_options_and_bad_values_are_refused():
    w = gaussian(2, 64)
    with pytest.raises(ValueError, match=r"'search' .* no scale_rule"):
        packmul.quantize(w, "mxfp4", method="search", scale_rule="ceil")
    with pytest.raises(ValueError, match="'search' takes no rounding"):
        packmul.quantize(w, "dynamic8", method="search", rounding="grid")
    w[1, 3] = np.inf
    with pytest.raises(ValueError, match=r"Inf at index \[1, 3\]"):
        packmul.quantize(w, "nf4", method="search", double_quant=True)
