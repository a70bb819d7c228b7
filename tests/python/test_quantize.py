"""Shapes and values that go wrong in other tools, for every format and method."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import packmul
from packmul import _core
from support import (
    BF16,
    FLOATS,
    SUPER_GROUPED,
    assert_same_bits,
    assert_same_tensors,
    axes_for,
    gaussian,
)

FORMATS = packmul.formats()
each_method = pytest.mark.parametrize(
    ("format", "method"), [(f.name, method) for f in _core.formats() for method in f.methods]
)


def has_nan_scale(format):
    return format.startswith(("mx", "nv"))


@settings(max_examples=300)
@given(st.data())
def test_any_shape_axis_and_group_size(data):
    format = data.draw(st.sampled_from([f for f in FORMATS if f != "nvfp4"]))
    shape = data.draw(st.lists(st.integers(0, 40), min_size=1, max_size=3))
    axis = data.draw(st.sampled_from(axes_for(format, None, *range(-len(shape), len(shape)))))
    group_size = data.draw(st.sampled_from([None, -1, 1, 7, 16, 32, 48]))
    w = gaussian(*shape, dtype=data.draw(st.sampled_from(FLOATS)))

    q = packmul.quantize(w, format, group_size, axis)
    decoded = packmul.dequantize(q)
    assert (q.shape, q.dtype, q.codes().shape) == (w.shape, w.dtype, w.shape)
    assert_same_bits(decoded, packmul.fake_quantize(w, format, group_size, axis))
    assert_same_bits(packmul.dequantize(pickle.loads(pickle.dumps(q))), decoded)
    if w.size and format not in SUPER_GROUPED:  # the last group is quantized as it would be alone
        line, decoded_line = (
            a.ravel() if axis is None else np.moveaxis(a, axis, -1).reshape(-1, a.shape[axis])[-1]
            for a in (w, decoded)
        )
        start = (len(line) - 1) // q.group_size * q.group_size
        alone = packmul.fake_quantize(line[start:], format, q.group_size)
        assert_same_bits(decoded_line[start:], alone)


@given(st.data())
def test_any_strides(data):
    format = data.draw(st.sampled_from(FORMATS))
    steps = st.sampled_from([1, 2, 3, -1, -2])
    whole = gaussian(20, 20, 3, dtype=data.draw(st.sampled_from(FLOATS)))
    view = whole.transpose(data.draw(st.permutations(range(3))))
    view = view[tuple(slice(data.draw(st.integers(0, 2)), None, data.draw(steps)) for _ in "abc")]
    q, expected = packmul.quantize(view, format), packmul.quantize(view.copy(), format)
    assert_same_bits(q._storage, expected._storage)
    matrix = packmul.quantize(view[0], format)
    assert_same_bits(packmul.linear(view, matrix), packmul.linear(view.copy(), matrix))


@settings(max_examples=300)
@given(st.data())
def test_a_layout_gives_back_the_same_tensor_or_refuses_it(data):
    format = data.draw(st.sampled_from(FORMATS))
    layout = data.draw(st.sampled_from(_core.layouts()))
    shape = [
        *data.draw(st.lists(st.sampled_from([1, 3, 8]), max_size=2)),
        data.draw(st.sampled_from([7, 96, 128])),
    ]
    group_size = data.draw(st.sampled_from([None, -1, 32]))
    q = packmul.quantize(
        gaussian(*shape, dtype=data.draw(st.sampled_from(FLOATS))), format, group_size
    )
    try:
        tensors = q.to_tensors(layout)
    except ValueError:
        assert layout != "packmul"
        return
    back = packmul.from_tensors(layout, tensors, format, q.group_size, shape, q.dtype)
    assert_same_bits(packmul.dequantize(back), packmul.dequantize(q))


def test_absmax_puts_the_peak_on_the_largest_code():
    w = np.float32([[-14, 7, 1, 3, 5], [0, 0, 0, 0, 0]])
    q = packmul.quantize(w, "int4", -1)
    assert_same_bits(q.codes(), np.int8([[-7, 4, 0, 2, 2], [0] * 5]))
    assert_same_bits(q.scales(), np.float32([[2], [0]]))
    assert q.offsets() is None
    assert_same_bits(packmul.quantize(w * 32, "fp8_e4m3").scales(), np.float32([[1], [0]]))


def test_ocp_integers_have_the_step_of_the_standard():
    w = np.float32([[3.99, -3.99, 1, 0.03]])
    assert_same_bits(packmul.quantize(w, "mxint8").codes(), np.int8([[127, -127, 32, 1]]))
    assert_same_bits(packmul.fake_quantize(w, "mxint4"), np.float32([[3.5, -3.5, 1, 0]]))


def test_views_give_the_bytes_of_a_contiguous_copy():
    w = gaussian(66, 130)
    misaligned = np.frombuffer(b"\0" + w.tobytes(), np.float32, offset=1).reshape(w.shape)
    views = [
        w[::2],
        w.T,
        w[::-1, ::-1],
        np.broadcast_to(w[0], w.shape),
        misaligned,
        w.astype(">f4"),
    ]
    for view in views:
        plain = np.array(view, np.float32, order="C")
        q = packmul.quantize(plain, "affine4")
        assert_same_tensors(packmul.quantize(view, "affine4").to_tensors(), q.to_tensors())
        assert_same_bits(packmul.linear(view, q), packmul.linear(plain, q))


@each_method
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_degenerate_groups_stay_finite(format, method, dtype):
    tiny = 1e-7 if dtype == np.float16 else 1e-39
    noise = gaussian(64)
    w = np.stack([0 * noise, 0 * noise + 0.75, 0 * noise - 3, noise * 1e-6, noise * tiny]).astype(
        dtype
    )
    decoded = packmul.dequantize(packmul.quantize(w, format, 64, method=method), np.float32)
    assert np.all(decoded[0] == 0)
    if format.startswith("affine") and method == "brevitas":
        # Its statistic, max - min, is zero for a negative constant, and it clips the other.
        assert np.all(np.abs(decoded[1:3]) <= 0.5)
    else:
        assert np.all(np.abs(decoded[1:3] / w[1:3] - 1) <= 0.75)
    assert np.all(np.abs(decoded[3:]) < 1e-4)


@each_method
def test_the_largest_float16_weights(format, method):
    w = np.float16([[60000, -60000, 65504, 0] * 16])
    if format == "affine1" and method in ("metal", "torchao", "minmax"):  # one step spans it all
        with pytest.raises(ValueError, match=r"group at index \[0, 0\].*overflows float16"):
            packmul.quantize(w, format, method=method)
    else:
        assert np.isfinite(packmul.dequantize(packmul.quantize(w, format, method=method))).all()


def test_a_range_beyond_float32_is_an_error():
    w = np.zeros((2, 128), np.float32)
    w[1, 64:66] = 3e38, -3e38
    with pytest.raises(ValueError, match=r"group at index \[1, 64\].*overflows float32"):
        packmul.quantize(w, "affine8")


@pytest.mark.parametrize("format", [name for name in FORMATS if name.startswith(("q", "iq"))])
@pytest.mark.parametrize("method", [None, "search"])
@pytest.mark.parametrize("size", [1e10, 1e20, 1e30, 5e37])
def test_weights_beyond_float16_scales_are_refused(format, method, size):
    with pytest.raises(ValueError, match="overflows float"):
        packmul.quantize(gaussian(2, 256) * np.float32(size), format, method=method)


@pytest.mark.parametrize("format", SUPER_GROUPED)
def test_super_groups_need_an_axis(format):
    with pytest.raises(ValueError, match="needs groups along an axis"):
        packmul.quantize(gaussian(2, 256), format, axis=None)


@each_method
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_nan_and_inf(format, method, bad):
    w = gaussian(3, 96)
    spoilt = w.copy()
    spoilt[1, 40] = bad
    if format in SUPER_GROUPED:
        w[1, 32:64] = 0  # a bad group has no say in its neighbours' scales
    expected = packmul.fake_quantize(w, format, 32, method=method)
    expected[1, 32:64] = np.nan
    assert_same_bits(packmul.fake_quantize(spoilt, format, 32, method=method), expected)
    if has_nan_scale(format):
        assert_same_bits(
            packmul.dequantize(packmul.quantize(spoilt, format, 32, method=method)), expected
        )
    else:
        with pytest.raises(ValueError, match=r"(NaN|Inf) at index \[1, 40\]"):
            packmul.quantize(
                spoilt, format, 32, method=method, double_quant=method == "bitsandbytes"
            )


def test_brevitas_scales_with_no_code_are_rounded_up():
    q = packmul.quantize(np.full((1, 32), 1e-12, np.float32), "mxfp8_e4m3", method="brevitas")
    assert q.scales().item() == 2.0 ** np.ceil(np.log2(1e-10 / 256))


def test_double_quantization_saves_memory():
    w = gaussian(256, 1024)
    plain, nested = (packmul.quantize(w, "nf4", double_quant=on) for on in (False, True))
    assert nested.nbytes * 8 / w.size < 4.14 < 4.5 <= plain.nbytes * 8 / w.size
    assert_same_bits(nested.codes(), plain.codes())


def test_results_are_of_the_kind_that_went_in():
    class OnlyDLPack:
        def __init__(self, tensor):
            self.tensor = tensor

        def __dlpack__(self, **options):
            return self.tensor.__dlpack__(**options)

    w = gaussian(8, 64, dtype=BF16)
    tensor = torch.tensor(w.astype(np.float32)).bfloat16()
    expected = packmul.dequantize(packmul.quantize(w.T, "affine4"))
    assert_same_bits(
        packmul.dequantize(packmul.quantize(OnlyDLPack(tensor.T), "affine4")), expected
    )
    q = copy.deepcopy(packmul.quantize(tensor.T.requires_grad_(), "affine4")).to("cpu")
    assert q.dtype == q.scales().dtype == packmul.dequantize(q).dtype == torch.bfloat16
    assert q.to_tensors()["weight"].dtype == q.codes().dtype == torch.uint8
    assert_same_bits(packmul.dequantize(q).float().numpy(), expected.astype(np.float32))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"format": "nf5"}, "unknown format 'nf5' .did you mean 'nf4'"),
        ({"method": "ocp"}, "unknown affine4 method 'ocp'.*choose from mlx, metal"),
        ({"group_size": 0}, "group_size must be positive.*not 0"),
        ({"group_size": 2**70}, "out of range"),
        ({"axis": 2}, r"axis 2 is out of range for shape \[4, 64\]"),
        ({"double_quant": True}, "double_quant is for nf4.*not affine4"),
        ({"scale_rule": "ceil"}, "takes no scale_rule"),
        ({"format": "mxfp4", "scale_rule": "round"}, "unknown ocp scale_rule 'round'"),
        ({"tensor_scale": 2}, "tensor_scale is for nvfp4"),
        ({"format": "nvfp4", "tensor_scale": 0}, "tensor_scale must be from"),
        ({"w": np.float32(1), "axis": None}, "must have 1 to 32 axes"),
    ],
)
def test_bad_values(arguments, message):
    with pytest.raises(ValueError, match=message):
        packmul.quantize(**({"w": gaussian(4, 64), "format": "AFFINE4"} | arguments))


@pytest.mark.parametrize("dtype", ["float64", "int8", "uint16", "complex64", "object"])
def test_bad_types(dtype):
    with pytest.raises(TypeError, match=dtype):
        packmul.quantize(np.zeros((4, 64), dtype), "nf4")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("method", [None, "search"])
def test_one_bit_holds_any_two_values(method, dtype):
    pairs = np.float32([[-0.5, 0.5], [-3, 1], [1, 1.5], [-2, -1], [0, 4]])
    w = np.where(gaussian(5, 128) > 0, pairs[:, :1], pairs[:, 1:]).astype(dtype)
    assert_same_bits(packmul.dequantize(packmul.quantize(w, "affine1", method=method)), w)
    assert_same_bits(packmul.fake_quantize(w, "affine1", method=method), w)
