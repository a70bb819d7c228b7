"""The affine methods and layouts, against bytes from MLX, Transformers and torchao."""

import numpy as np

import packmul
from support import assert_same_bits, assert_same_tensors, cases, weight_sizes

TORCHAO_NAMES = ("packed_weights", "weight_scales", "weight_zeros")


def both_ways(case, t, method, layout, names):
    """Check that we write the tool's tensors, and return what we read from them."""
    format, group_size = f"affine{case['bits']}", case["group_size"]
    theirs = {name: t[name] for name in names}
    ours = packmul.quantize(t["input"], format, group_size, method=method)
    assert_same_tensors(ours.to_tensors(layout), theirs)
    return packmul.from_tensors(layout, theirs, format, group_size)


def check_product(q, t):
    x = t["x"]
    bound = 2e-6 * np.abs(x) @ weight_sizes(q).T
    # Theirs and ours are each that far from the true sum.
    assert np.all(np.abs(packmul.linear(x, q) - t["y"]) <= 2 * bound)


def torchao_layout(case):
    return "torchao" if case["layout"] == "current" else "torchao_legacy"


@cases("mlx_affine")
def test_mlx(case, t):
    q = both_ways(case, t, "mlx", "mlx", ("weight", "scales", "biases"))
    ours, theirs = packmul.dequantize(q), t["dequantized"]
    if case["dtype"] == "f32":
        assert_same_bits(ours, theirs)
    else:  # MLX rounds the product too
        product = (q.codes() * np.repeat(q.scales(), q.group_size, -1)).astype(theirs.dtype)
        ulps = [np.spacing(np.abs(a)).astype(np.float64) for a in (product, theirs)]
        assert ours.dtype == theirs.dtype
        assert np.all(np.abs(ours.astype(np.float64) - theirs.astype(np.float64)) <= sum(ulps))
    if len(q.shape) == 2:
        check_product(q, t)
    else:
        for expert, y in enumerate(t["y"]):
            tensors = {name: tensor[expert] for name, tensor in q.to_tensors("mlx").items()}
            check_product(packmul.from_tensors("mlx", tensors, q.format), {"x": t["x"], "y": y})


@cases("hf_metal")
def test_metal(case, t):
    q = both_ways(case, t, "metal", "metal", ("weight", "scales", "qbiases"))
    assert_same_bits(packmul.dequantize(q), t["dequantized"])


@cases("torchao_lowbit", lambda case: not case["degenerate"])
def test_torchao(case, t):
    q = both_ways(case, t, "torchao", torchao_layout(case), TORCHAO_NAMES)
    assert_same_bits(q.codes(), t["codes"])
    assert_same_bits(packmul.dequantize(q, np.float32), t["dequantized"])
    check_product(q, t)


@cases("torchao_lowbit", lambda case: case["degenerate"])
def test_torchao_degenerate_groups_stay_finite(case, t):
    """torchao gives constant groups a NaN offset, and collapses tiny ones in float16."""
    theirs = packmul.from_tensors("torchao", {n: t[n] for n in TORCHAO_NAMES}, "affine4", 32)
    assert_same_bits(packmul.dequantize(theirs, np.float32), t["dequantized"])
    ours = packmul.quantize(t["input"], "affine4", 32, method="torchao")
    constant = slice(3 * 32)
    assert_same_bits(packmul.dequantize(ours).ravel()[constant], t["input"].ravel()[constant])
    assert np.isfinite(packmul.dequantize(ours, np.float32)).all()
    for name, tensor in ours.to_tensors("torchao").items():
        groups = t["weight_scales"].size
        assert_same_bits(tensor.reshape(groups, -1)[4:], t[name].reshape(groups, -1)[4:], name)
