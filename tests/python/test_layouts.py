"""What layouts refuse, infer and check. The vector tests cover their bytes."""

import json

import numpy as np
import pytest
import torch

import packmul
from support import assert_same_bits, assert_same_tensors, gaussian


@pytest.mark.parametrize(
    ("layout", "shape", "arguments", "message"),
    [
        ("mlx", (4, 576), ("affine4", 128), "short last group.*576.*128"),
        ("mlx", (4, 256), ("affine4", 256), r"group size in \[32, 64, 128\], not 256"),
        ("mlx", (64, 64), ("affine4", 64, 0), "groups along the last axis, not axis 0"),
        ("mlx", (64,), ("affine4",), "2 or more axes"),
        ("mlx", (4, 64), ("affine7",), "not affine7"),
        ("metal", (4, 20), ("affine4", 4), "codes in a word"),
        ("torchao", (4, 36), ("affine3", 32), r"multiple of .* \(8\)"),
        ("torchao", (4, 48), ("mxfp4",), "short last group"),
        ("bitsandbytes", (4, 100), ("nf4",), "short last group"),
        ("bitsandbytes", (4, 96), ("nf4", 48), "not 48"),
        ("gpt_oss", (4, 64), ("mxfp4", 16), "not 16"),
        ("aqt", (4, 128), ("int8",), "one group for a whole axis"),
        ("gguf", (4, 64), ("int8",), "holds q4_0, .* not int8"),
        ("exl2", (4, 64), ("int8",), "unknown layout 'exl2'"),
    ],
)
def test_export_names_the_rule_that_is_broken(layout, shape, arguments, message):
    with pytest.raises(ValueError, match=message):
        packmul.quantize(gaussian(*shape), *arguments).to_tensors(layout)


def test_a_short_last_group_needs_a_shape_or_a_group_size():
    q = packmul.quantize(gaussian(4, 96), "affine4", 64)
    tensors = q.to_tensors("torchao")
    assert_same_bits(packmul.from_tensors("torchao", tensors, "affine4", 64).scales(), q.scales())
    with pytest.raises(ValueError, match="give group_size="):  # and not: two groups of 48
        packmul.from_tensors("torchao", tensors, "affine4")

    words = tensors["packed_weights"].view(np.uint32)
    renamed = {"weight": words, "scales": q.scales(), "biases": q.offsets()}
    with pytest.raises(ValueError, match="give shape="):
        packmul.from_tensors("mlx", renamed, "affine4", 64)
    short = packmul.from_tensors("mlx", renamed, "affine4", 64, shape=(4, 93))
    assert_same_bits(packmul.dequantize(short), packmul.dequantize(q)[:, :93])


def test_scales_may_be_wider_than_the_model():
    q = packmul.quantize(gaussian(4, 64), "affine4")
    half = packmul.from_tensors("metal", q.to_tensors("metal"), "affine4", dtype=np.float16)
    half = packmul.from_tensors("packmul", half.to_tensors())
    assert_same_bits(half.scales(), q.scales())
    assert_same_bits(packmul.dequantize(half), packmul.dequantize(q, np.float16))


def test_torch_float8_tensors_are_read_as_codes():
    q = packmul.quantize(torch.randn(4, 64), "mxfp8_e4m3")
    plain = q.to_tensors("torchao")
    typed = {
        "qdata": plain["qdata"].view(torch.float8_e4m3fn),
        "scale": plain["scale"].view(torch.float8_e8m0fnu),
    }
    back = packmul.from_tensors("torchao", typed, "mxfp8_e4m3")
    expected = typed["qdata"].float() * typed["scale"].float().repeat_interleave(32, 1)
    assert torch.equal(packmul.dequantize(back), expected)


def test_gpt_oss_takes_a_checkpoint_s_own_names():
    q = packmul.quantize(gaussian(3, 4, 64), "mxfp4")
    tensors = {f"down_proj_{name}": tensor for name, tensor in q.to_tensors("gpt_oss").items()}
    assert tensors["down_proj_blocks"].shape == (3, 4, 2, 16)
    assert_same_bits(
        tensors["down_proj_blocks"].reshape(3, 4, 32), q.to_tensors("torchao")["qdata"]
    )
    assert_same_bits(
        packmul.dequantize(packmul.from_tensors("gpt_oss", tensors)), packmul.dequantize(q)
    )


def test_stored_tables_of_256_entries_are_used_and_kept():
    q = packmul.quantize(gaussian(8, 256), "dynamic8", 64, None, double_quant=True)
    tensors = q.to_tensors("bitsandbytes")
    tensors["quant_map"] *= 2
    tensors["nested_quant_map"][:] = 0
    other = packmul.from_tensors("bitsandbytes", tensors, group_size=64)
    other = packmul.from_tensors("packmul", other.to_tensors())
    expected = tensors["quant_map"][q.codes()] * tensors["nested_offset"]
    assert_same_bits(packmul.dequantize(other), expected)
    assert_same_bits(packmul.linear(np.eye(256, dtype=np.float32), other) + 0, expected.T + 0)
    assert_same_tensors(other.to_tensors("bitsandbytes"), tensors)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": [2**40, 2**10]}, "'weight' has 128 bytes"),
        ({"shape": [2**40, 2**40]}, r"over 2\^56"),
        ({"shape": [-4, -64]}, "negative"),
        ({"blocksize": 0}, "must be positive"),
        ({"blocksize": 32}, r"'weight.absmax' must have shape \[8\]"),
        ({"dtype": "int8"}, "unknown dtype"),
        ({"quant_type": "fp4"}, "records the quant_type fp4"),
        ({"nested_blocksize": 256}, "nested_offset"),
    ],
)
def test_bitsandbytes_json_is_not_trusted(change, message):
    tensors = packmul.quantize(gaussian(4, 64), "nf4").to_tensors("bitsandbytes")
    key = "weight.quant_state.bitsandbytes__nf4"
    text = json.dumps(json.loads(tensors[key].tobytes()) | change)
    with pytest.raises(ValueError, match=message):
        packmul.from_tensors(
            "bitsandbytes", tensors | {key: np.frombuffer(text.encode(), np.uint8)}
        )


def test_codes_outside_their_format_are_refused():
    fp6 = {"qdata": np.full((1, 32), 64, np.uint8), "scale": np.zeros((1, 1), np.uint8)}
    with pytest.raises(ValueError, match="no 6-bit code"):
        packmul.from_tensors("torchao", fp6, "mxfp6_e2m3")
    with pytest.raises(ValueError, match=r"8 at index \[0, 1\], which is outside int4"):
        packmul.from_tensors(
            "aqt", {"qvalue": np.int8([[7, 8]]), "scale": np.ones((1, 1), "f")}, "int4"
        )


def test_arguments_must_agree_with_what_is_recorded():
    tensors = packmul.quantize(gaussian(4, 64), "nf4").to_tensors("bitsandbytes")
    for wrong in ({"format": "fp4"}, {"group_size": 32}, {"shape": (64, 4)}):
        with pytest.raises(ValueError, match="but the tensors record"):
            packmul.from_tensors("bitsandbytes", tensors, **wrong)


def test_mlx_at_one_bit_has_the_minimum_as_0_and_the_first_code_lowest():
    w = np.full((1, 128), -0.25, np.float16)
    w[0, [0, 3, 33, 127]] = 0.25
    tensors = {
        "weight": np.uint32([[0b1001, 0b10, 0, 1 << 31]]),
        "scales": np.float16([[0.5]]),
        "biases": np.float16([[-0.25]]),
    }
    assert_same_tensors(packmul.quantize(w, "affine1", 128).to_tensors("mlx"), tensors)
    assert_same_bits(packmul.dequantize(packmul.from_tensors("mlx", tensors, "affine1", 128)), w)
