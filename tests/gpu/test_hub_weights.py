"""What only other tools' checkpoints bring: zero points, act-order, and a tensor scale by row."""

import pytest
import torch

import packmul
from comparing import BF16, F16, F32, assert_decoded, assert_product, uneven
from packmul import _rows


def zero_points():
    return packmul.quantize(uneven(48, 192, dtype=F16), "affine4", 32, zero_point=True)


def act_order():
    tensors = {name: torch.as_tensor(t) for name, t in zero_points().to_tensors("gptq_v2").items()}
    tensors["g_idx"] = tensors["g_idx"][torch.randperm(192)]
    return packmul.from_tensors("gptq_v2", tensors, "affine4", 32)


def joined(make):
    return lambda: _rows.concatenate([_rows.as_piece(make(), False) for _ in range(2)], 96)


KINDS = {
    "zero points": zero_points,
    "act-order": act_order,
    "two orders": joined(act_order),
    "two tensor scales": joined(lambda: packmul.quantize(uneven(48, 192), "nvfp4")),
}


@pytest.mark.parametrize("kind", KINDS)
def test_they_decode_and_multiply(device, kind):
    q = KINDS[kind]()
    there, weights = q.to(device), torch.as_tensor(packmul.dequantize(q, "float32"))
    assert_decoded(packmul.dequantize(there, F32), weights)
    assert_decoded(packmul.embedding([39, 1], there, F32), weights[[39, 1]])

    weights = weights.double()
    sizes = 3 * weights.abs().amax(1, keepdim=True).expand_as(weights)  # a step's and an offset's
    for rows, dtype in ((3, BF16), (70, F32)):
        x = torch.randn(rows, 192).to(dtype)
        actual = packmul.linear(x.to(device), there)
        assert_product(actual, x, weights.T, sizes.T, weights_rounded_to=dtype)
    x = torch.randn(5, len(weights))
    assert_product(packmul.matmul(x.to(device), there), x, weights, sizes)
