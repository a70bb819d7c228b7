"""A GPU rounds to the very bytes that the CPU does. On Metal, that is by asking the CPU."""

import pytest
import torch

import packmul
from comparing import BF16, F16, F32, FLOATS, assert_same, misaligned, uneven
from packmul import _core


def check(device, w, *arguments, moved=lambda w: w, **options):
    expected = packmul.quantize(w, *arguments, **options)
    actual = packmul.quantize(moved(w.to(device)), *arguments, **options)
    assert (actual.device, actual._spec) == (device, expected._spec)
    assert_same(actual._storage, expected._storage)


def degenerate(dtype):
    """Rows that are zero, zeros of both signs, constant, tiny, subnormal, large and one-sided."""
    w = torch.randn(10, 64)
    w[0], w[1], w[1, 5], w[2], w[3] = 0, 0, -0.0, 0.37, -0.0
    w[4] *= 1e-30
    w[5] *= torch.finfo(dtype).smallest_normal / 16
    w[6] = w[6].clamp(-1, 1) * 3e4
    w[7], w[8] = w[7].abs(), -w[8].abs()
    return w.to(dtype)


def test_every_method(device, format):
    for method in _core.find_format(format).methods:
        for dtype in FLOATS:
            w = torch.cat([uneven(27, 64, dtype=dtype), degenerate(dtype)])
            if format.startswith("affine") and dtype == F16:
                w[33] /= 4  # or a float16 scale overflows
            check(device, w, format, 32, method=method)
            expected = packmul.fake_quantize(w, format, 48, method=method)
            assert_same(packmul.fake_quantize(w.to(device), format, 48, method=method), expected)


@pytest.mark.cuda
def test_every_group_size(device, format):
    w = uneven(3, 4200, dtype=BF16)
    for group_size in (1, 7, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, -1):
        check(device, w[:, :200] if 0 < group_size < 32 else w, format, group_size)


@pytest.mark.parametrize("name", ["affine4", "nf4"])
def test_any_shape_axis_and_arrangement(device, name):
    cases = [((7,), -1), ((32, 64), None), ((2, 3, 10, 4), None), ((0, 64), -1)]
    cases += [((33, 50), 0), ((33, 50), None), *(((3, 18, 40), axis) for axis in range(3))]
    for shape, axis in cases:
        check(device, uneven(*shape), name, 16, axis)
    for moved in (misaligned, lambda w: w.T.contiguous().T):
        check(device, uneven(20, 96, dtype=F16), name, moved=moved)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("nf4", {"double_quant": True, "axis": None, "group_size": 32}),
        ("dynamic8", {"double_quant": True, "group_size": 64, "rounding": "grid"}),
        ("nvfp4", {"tensor_scale": 0.01}),
        *(("mxfp4", {"scale_rule": rule}) for rule in ("ceil", "even", "rceil")),
        ("mxfp4", {"method": "brevitas", "scale_rule": "round"}),
    ],
    ids=str,
)
def test_options(device, name, options):
    check(device, uneven(70, 330), name, **options)


def test_bad_values_get_the_cpu_s_errors(device):
    w = uneven(20, 128)
    w[3, 70], w[9, 2] = torch.nan, -torch.inf
    for name in ("mxfp4", "nvfp4"):
        check(device, w, name)
    assert_same(packmul.fake_quantize(w.to(device), "nf4"), packmul.fake_quantize(w, "nf4"))
    for options in ({}, {"double_quant": True}):
        with pytest.raises(ValueError, match=r"nf4 can't hold the NaN at index \[3, 70\]"):
            packmul.quantize(w.to(device), "nf4", **options)
    wide = torch.tensor([[60000, -60000]], dtype=F16).to(device)
    with pytest.raises(ValueError, match="overflows float16"):
        packmul.quantize(wide, "affine1")
    with pytest.raises(ValueError, match="double_quant is for nf4"):
        packmul.quantize(wide, "affine1", double_quant=True)


@pytest.mark.parametrize(("name", "role"), [("mxfp4", "weight"), ("affine4", "activation")])
def test_gradients_of_fake_quantization(device, name, role):
    x, grad = uneven(9, 70, dtype=F32), torch.randn(9, 70)
    for method, axis in (("brevitas", 1), ("brevitas", 0), (None, 1)):
        found = []
        for place in (device, "cpu"):
            leaf = x.to(place).detach().requires_grad_()
            packmul.fake_quantize(leaf, name, 32, axis, method, role=role).backward(grad.to(place))
            found.append(leaf.grad)
        assert_same(*found)
