"""The MX formats and NVFP4, against bytes from torchao and MLX and values from Brevitas."""

import numpy as np
import torch

import packmul
from support import assert_near_largest, assert_same_bits, assert_same_tensors, cases

ELEMENTS = {
    "e2m1": "mxfp4",
    "e2m3": "mxfp6_e2m3",
    "e3m2": "mxfp6_e3m2",
    "e4m3": "mxfp8_e4m3",
    "e5m2": "mxfp8_e5m2",
    "int4": "mxint4",
    "int8": "mxint8",
}
MLX_MODES = {"mxfp4": "mxfp4", "mxfp8": "mxfp8_e4m3", "nvfp4": "nvfp4"}


@cases("torchao_mx")
def test_torchao(case, t):
    if case["kind"] == "nvfp4":
        format, options = "nvfp4", {"tensor_scale": t.get("per_tensor_scale", 1)}
    else:
        format, options = ELEMENTS[case["element"]], {"scale_rule": case["scaling_mode"]}
    swizzle = {"swizzled_scales": case["is_swizzled_scales"]}
    theirs = {name: t[name] for name in ("qdata", "scale", "per_tensor_scale") if name in t}
    q = packmul.from_tensors("torchao", theirs, format, case["block_size"], **swizzle)
    assert_same_bits(packmul.dequantize(q, t["input"].dtype), t["dequantized"])
    assert_same_tensors(q.to_tensors("torchao", **swizzle), theirs)

    for method in (None, "torchao"):
        ours = packmul.quantize(t["input"], format, case["block_size"], method=method, **options)
        assert_same_bits(ours.scales(), q.scales())
        meaningful = ~np.repeat(np.isnan(q.scales()), q.group_size, -1)
        assert_same_bits(ours.codes()[meaningful], q.codes()[meaningful])
    simulated = packmul.fake_quantize(t["input"], format, case["block_size"], **options)
    assert_same_bits(simulated, t["dequantized"])


@cases("mlx_mx")
def test_mlx(case, t):
    format = MLX_MODES[case["mode"]]
    options = {"tensor_scale": 1} if format == "nvfp4" and "global_scale" not in t else {}
    theirs = {name: t[name] for name in ("weight", "scales", "global_scale") if name in t}
    ours = packmul.quantize(t["input"], format, method="mlx", **options)
    expected = theirs
    if format == "nvfp4" and (huge := np.abs(t["input"].astype(np.float32)) > 1e20).any():
        # MLX turns these into zeros. They must saturate.
        assert np.all(packmul.dequantize(ours)[huge] == np.sign(t["input"][huge]) * 6 * 448)
        mended = np.where(
            huge.any(-1, keepdims=True), ours.to_tensors("mlx")["weight"], t["weight"]
        )
        expected = theirs | {"weight": mended}
    assert_same_tensors(ours.to_tensors("mlx"), expected)
    q = packmul.from_tensors("mlx", theirs, format, dtype=t["input"].dtype)
    assert_same_bits(packmul.dequantize(q), t["dequantized"])


@cases("brevitas_mx", lambda case: case["kind"] != "layer")
def test_brevitas(case, t):
    element = case["element"]
    format = {"mx": ELEMENTS[element], "shifted": f"affine{element[3:]}", "float_scale": element}
    arguments = (format[case["scheme"]], case["group_size"], case["group_dim"], "brevitas")
    rule = {} if case["scheme"] == "float_scale" else {"scale_rule": case["scale_rounding"]}
    role = "weight" if case["kind"] == "weight" else "activation"
    unsigned_zero = np.float32(0.0 if element.startswith("int") else -0.0)

    x = torch.tensor(t["input"], requires_grad=True)
    y = packmul.fake_quantize(x, *arguments, **rule, role=role)
    assert_same_bits(y.detach().numpy() + unsigned_zero, t["dequantized"] + unsigned_zero)
    if "grad_out" in t:
        y.backward(torch.tensor(t["grad_out"]))
        assert_near_largest(x.grad.numpy(), t["grad_input"])

    if "int" in t or "minifloat" in t:
        # Packing keeps the values wherever the scale has a code, and for zero groups.
        q = packmul.quantize(t["input"], *arguments, **rule)
        kept = np.abs(t["dequantized"]) > 1e-9
        assert_same_bits(packmul.dequantize(q)[kept], t["dequantized"][kept])
        assert np.all(np.abs(packmul.dequantize(q)[~kept]) <= 1e-9)
        if "int" in t:
            assert_same_bits(q.codes()[kept], t["int"][kept])
