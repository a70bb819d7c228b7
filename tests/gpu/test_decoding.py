import pickle

import pytest
import torch

import packmul
from comparing import BF16, F16, F32, FLOATS, assert_decoded, assert_same, uneven
from support import axes_for

ARRANGEMENTS = [
    ((37, 300), {}),
    ((1, 7), {}),
    ((33, 576), {"group_size": 128}),
    ((20, 90), {"group_size": 7}),
    ((20, 90), {"group_size": 24, "axis": None}),
    ((50, 9), {"group_size": 16, "axis": 0}),
    ((3, 18, 40), {"group_size": -1}),
    ((3, 40, 5), {"group_size": 16, "axis": 1}),
    ((2, 3, 10, 4), {"group_size": 8, "axis": 2}),
    ((100,), {}),
    ((2, 32, 2304), {}),
]


def held_by(format, arrangements):
    return [each for each in arrangements if axes_for(format, each[1].get("axis", -1))]


def test_dequantize(device, format):
    for i, (shape, options) in enumerate(held_by(format, ARRANGEMENTS)):
        q = packmul.quantize(uneven(*shape, dtype=F16), format, **options)
        dtype = FLOATS[i % 3]
        assert_decoded(packmul.dequantize(q.to(device), dtype), packmul.dequantize(q, dtype))


def test_embedding(device, format):
    for i, (shape, options) in enumerate(held_by(format, ARRANGEMENTS[:6])):
        q = packmul.quantize(uneven(*shape, dtype=F16), format, **options)
        ids = torch.randint(shape[0], (2, 3), dtype=(torch.int64, torch.int32)[i % 2])
        ids[0, 0] = shape[0] - 1
        actual = packmul.embedding(ids.to(device), q.to(device), FLOATS[i % 3])
        assert_decoded(actual, packmul.embedding(ids, q, FLOATS[i % 3]))


def test_a_table_wider_than_a_block_and_ids_in_a_list(device):
    q = packmul.quantize(uneven(3, 2100, dtype=F16), "affine4")
    assert_decoded(packmul.embedding([2, 0], q.to(device)), packmul.embedding([2, 0], q))


def test_the_last_id_of_a_single_sequence(device):
    q, ids = packmul.quantize(uneven(9, 64, dtype=F16), "affine4"), torch.tensor([[1, 2, 7]])
    actual = packmul.embedding(ids.to(device)[:, -1], q.to(device))
    assert_decoded(actual, packmul.embedding([7], q))


def test_nested_scales_and_tables_that_a_tensor_brings(device):
    made = packmul.quantize(uneven(70, 320), "dynamic8", 64, axis=None, double_quant=True)
    tensors = made.to_tensors("bitsandbytes")
    for name in [name for name in tensors if name.endswith(("code", "quant_map"))]:
        tensors[name] = tensors[name] * 0.75
    q = packmul.from_tensors("bitsandbytes", tensors, "dynamic8", 64)
    assert q._spec.count("stored") == 2
    for each in (made, q):
        assert_decoded(packmul.dequantize(each.to(device)), packmul.dequantize(each))


def test_decoding_saturates_and_keeps_a_nan_scale(device):
    w = torch.zeros(1, 96)
    w[0, :2], w[0, 40] = torch.tensor([1e6, -1e6]), torch.nan
    q = packmul.quantize(w, "mxfp4")
    for dtype in (F16, BF16):
        assert_same(packmul.dequantize(q.to(device), dtype), packmul.dequantize(q, dtype))


def test_nothing_to_decode(device):
    q = packmul.quantize(torch.zeros(0, 64), "nf4").to(device)
    assert packmul.dequantize(q).shape == (0, 64)
    assert packmul.embedding([], packmul.quantize(uneven(4, 64), "nf4").to(device)).shape == (0, 64)


def test_a_tensor_moves_without_changing(device):
    q = packmul.quantize(uneven(20, 90).numpy(), "affine3")
    there = q.to(device)
    assert (there.device, there.nbytes, there.dtype) == (device, q.nbytes, F32)
    assert there.codes().device == there.scales().device == there.offsets().device == device
    assert packmul.from_tensors("packmul", there.to_tensors()).device == device
    for back in (there.to("cpu"), pickle.loads(pickle.dumps(there.to("cpu")))):
        assert_same(packmul.dequantize(back), torch.from_numpy(packmul.dequantize(q)))


@pytest.mark.metal
def test_an_id_past_the_table_is_an_error(device):
    q = packmul.quantize(uneven(4, 64), "nf4").to(device)
    with pytest.raises(ValueError, match=r"id 4 at index \[1\] is outside the table of 4 rows"):
        packmul.embedding([0, 4], q)


@pytest.mark.cuda
@pytest.mark.parametrize("bad", [4, -1, 2**40])
def test_an_id_past_the_table_gives_nan_and_then_an_error(device, bad):
    q = packmul.quantize(uneven(4, 64), "nf4").to(device)
    assert packmul.embedding([0, bad], q).isnan().all(1).tolist() == [False, True]
    with pytest.raises(ValueError, match="an earlier embedding had an id outside the table"):
        packmul.dequantize(q)
    assert packmul.dequantize(q).isfinite().all()
