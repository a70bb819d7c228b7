"""NF4, FP4 and dynamic 8-bit, against bytes from bitsandbytes."""

import numpy as np

import packmul
from support import assert_same_bits, assert_same_tensors, cases


def quantize(case, t, rounding):
    return packmul.quantize(
        t["input"],
        case["quant_type"],
        case["blocksize"],
        axis=None,
        double_quant=case["nested"],
        rounding=rounding,
    )


@cases("bnb", lambda case: case["quant_type"] != "dynamic8")
def test_four_bits(case, t):
    theirs = {name: tensor for name, tensor in t.items() if name.startswith("weight")}
    as_bytes = theirs | {"weight": t["weight"].view(np.uint8).reshape(-1, 1)}
    assert_same_tensors(quantize(case, t, "grid").to_tensors("bitsandbytes"), as_bytes)
    if case["nested"]:
        nearest = quantize(case, t, None).to_tensors("bitsandbytes")
        assert_same_bits(nearest["weight.absmax"], t["absmax_nearest"])

    q = packmul.from_tensors("bitsandbytes", theirs)
    decoded = packmul.dequantize(q)
    if q.format == "fp4":  # the sign of its second zero varies among bitsandbytes' decoders
        assert_same_bits(decoded + 0, t["dequantized"] + 0)
    else:
        assert_same_bits(decoded, t["dequantized"])
    if "x" in t:
        bound = 2e-6 * np.abs(t["x"]) @ np.abs(packmul.dequantize(q, np.float32)).T
        assert np.all(np.abs(packmul.linear(t["x"], q) - t["y"]) <= 2 * bound)


@cases("bnb", lambda case: case["quant_type"] == "dynamic8")
def test_eight_bits(case, t):
    theirs = {n: t[n] for n in t if n not in ("input", "dequantized", "codes_nearest")}
    assert_same_tensors(quantize(case, t, "grid").to_tensors("bitsandbytes"), theirs)
    assert_same_bits(quantize(case, t, None).codes(), t["codes_nearest"])
    q = packmul.from_tensors("bitsandbytes", theirs, "dynamic8", case["blocksize"])
    assert_same_bits(packmul.dequantize(q, t["input"].dtype), t["dequantized"])
