"""gmm and tgmm: against Megablox, MaxText and MLX, and against a loop over the groups."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import packmul
from packmul._fronts.torch.arrays import from_numpy, to_numpy
from support import (
    BF16,
    FLOATS,
    assert_exact_product,
    assert_near_largest,
    assert_same_bits,
    axes_for,
    cases,
    gaussian,
    relative_error,
    weight_sizes,
)
from test_vectors_microscaling import MLX_MODES


def assert_matches(actual, expected):
    """Megablox leaves NaN in the rows past the sum, which must be zero here."""
    actual = to_numpy(actual, "result")
    assert actual.dtype == expected.dtype
    share = 2**-7 if expected.dtype == BF16 else 0
    actual, expected = actual.astype(np.float32), np.nan_to_num(expected.astype(np.float32))
    np.testing.assert_allclose(actual, expected, rtol=share, atol=1e-5 * np.abs(expected).max())


def by_loop(lhs, rhs, sizes):
    out, ends = np.zeros((len(lhs), rhs.shape[2])), np.cumsum(sizes)
    for matrix, end, size in zip(rhs.astype(np.float64), ends, sizes, strict=True):
        out[end - size : end] = lhs[end - size : end].astype(np.float64) @ matrix
    return out


# Qwix shares its scales between experts, so that a result depends on how they are sharded.
@cases("megablox", lambda case: case["kind"] in ("gmm", "gmm_aqt"))
def test_gmm_vectors(case, t):
    lhs, rhs = (from_numpy(t[name].copy()).requires_grad_() for name in ("lhs", "rhs"))
    summed = 2 if case["transpose_rhs"] else 1
    for name, axis in (("lhs", 1), ("rhs", summed)):
        if format := case.get(f"{name}_qtype"):
            ours = packmul.quantize(t[name], format, -1, axis, "aqt").to_tensors("aqt")
            assert_same_bits(ours["qvalue"], t[f"{name}.qvalue"])
            assert_same_bits(ours["scale"], t[f"{name}.scale"])
    if case.get("prequantized_rhs"):
        rhs = packmul.from_tensors("aqt", {"qvalue": t["rhs.qvalue"], "scale": t["rhs.scale"]})
    out = packmul.gmm(
        lhs,
        rhs,
        t["group_sizes"],
        case["transpose_rhs"],
        case["group_offset"],
        t.get("existing_out"),
        case.get("lhs_qtype"),
        case.get("rhs_qtype"),
        out_dtype=case["preferred_element_type"],
    )
    assert_matches(out, t["out"])
    if "grad_out" in t:
        out.backward(from_numpy(t["grad_out"].copy()))
        assert_matches(lhs.grad, t["grad_lhs"])
        assert_matches(rhs.grad, t["grad_rhs"])


@cases("megablox", lambda case: case["kind"] == "tgmm")
def test_tgmm_vectors(case, t):
    rest = (
        t["group_sizes"],
        case["group_offset"],
        case["num_actual_groups"],
        t.get("existing_out"),
    )
    out = packmul.tgmm(t["lhs"], t["rhs"], *rest)
    assert_matches(from_numpy(out), t["out"])
    assert_same_bits(packmul.tgmm(np.asfortranarray(t["lhs"]), t["rhs"], *rest), out)


@cases("mlx_mx", lambda case: case["kind"] == "gather_qmm")
def test_gather_qmm_vectors(case, t):
    q = packmul.from_tensors(
        "mlx", {n: t[n] for n in ("weight", "scales")}, MLX_MODES[case["mode"]]
    )
    order = np.argsort(t["rhs_indices"], kind="stable")
    sizes = np.bincount(t["rhs_indices"], minlength=q.shape[0])
    assert_near_largest(
        packmul.gmm(t["x"][order, 0], q, sizes, case["transpose"]), t["out"][order, 0]
    )


@settings(max_examples=200)
@given(st.data())
def test_any_sizes_format_and_axis(data):
    sizes = data.draw(st.lists(st.sampled_from([0, 1, 3, 14, 200]), min_size=1, max_size=4))
    k, n = (data.draw(st.sampled_from([1, 32, 96, 160, 200, 300])) for _ in "kn")
    transpose, dtype = data.draw(st.booleans()), data.draw(st.sampled_from(FLOATS))
    lhs = gaussian(sum(sizes) + data.draw(st.integers(0, 2)), k, dtype=dtype)
    rhs = values = gaussian(len(sizes), *((n, k) if transpose else (k, n)), dtype=dtype, seed=1)
    if format := data.draw(st.none() | st.sampled_from(packmul.formats())):
        axis = data.draw(st.sampled_from(axes_for(format, 0, 1, 2, None)))
        rhs = packmul.quantize(values, format, axis=axis)
        values = packmul.dequantize(rhs, np.float32)
    expected = by_loop(lhs, values.mT if transpose else values, sizes)
    out = packmul.gmm(lhs, rhs, sizes, transpose, out_dtype=np.float32)
    np.testing.assert_allclose(out, expected, rtol=0, atol=1e-5 * k)
    assert not out[sum(sizes) :].any()

    grad = gaussian(len(lhs), n, seed=2)
    matrices, ends = packmul.tgmm(lhs.T, grad, sizes, out_dtype=np.float32), np.cumsum(sizes)
    for matrix, end, size in zip(matrices, ends, sizes, strict=True):
        rows = slice(end - size, end)
        assert_exact_product(matrix, lhs[rows].T, grad[rows], np.abs(grad[rows]))


def test_fast_gives_each_row_the_bits_of_linear():
    w, x, sizes = gaussian(3, 200, 192), gaussian(65_537, 192), [1, 0, 65_536]
    out = packmul.gmm(x, packmul.quantize(w, "affine4"), sizes, True, precision="fast")
    for expert, rows in ((0, slice(1)), (2, slice(-3, None))):
        alone = packmul.linear(x[rows], packmul.quantize(w[expert], "affine4"), precision="fast")
        assert_same_bits(out[rows], alone)


@pytest.mark.parametrize("sizes", [[0, 3, 0, 5, 0], [0] * 5])
def test_rows_without_a_group_do_not_leak(sizes):
    lhs, grad = torch.randn(10, 32), torch.randn(10, 7)
    lhs[sum(sizes) :] = grad[sum(sizes) :] = torch.nan
    lhs, rhs = lhs.requires_grad_(), torch.randn(5, 32, 7, requires_grad=True)
    out = packmul.gmm(lhs, rhs, sizes, lhs_format="int8")
    out.backward(grad)
    assert not out[sum(sizes) :].any()
    assert not lhs.grad[sum(sizes) :].any()
    assert [bool(matrix.any()) for matrix in rhs.grad] == [size > 0 for size in sizes]
    assert rhs.grad.isfinite().all()


@pytest.mark.parametrize("formats", [("int8", "int8"), ("int4", "fp8_e4m3"), ("fp8_e5m2", None)])
def test_operands_are_rounded_as_quantize_would(formats):
    def rounded(x, format, axis):
        method = "aqt" if format and format.startswith("int") else None
        return packmul.fake_quantize(x, format, -1, axis, method) if format else x

    lhs, rhs, sizes = gaussian(30, 100), gaussian(2, 100, 20), [9, 21]
    lhs[4, 50] = np.inf
    out = packmul.gmm(lhs, rhs, sizes, lhs_format=formats[0], rhs_format=formats[1])
    expected = by_loop(rounded(lhs, formats[0], 1), rounded(rhs, formats[1], 1), sizes)
    assert np.isnan(out[4]).all()
    np.testing.assert_allclose(out, expected, rtol=0, atol=1e-4)


def test_grad_format_affects_only_the_gradient_of_lhs():
    lhs, rhs = (torch.randn(shape, requires_grad=True) for shape in ((8, 64), (1, 64, 48)))
    grad = torch.randn(8, 48)
    by_format = {
        format: torch.autograd.grad(
            packmul.gmm(lhs, rhs, [8], lhs_format="int4", grad_format=format), (lhs, rhs), grad
        )
        for format in (None, "int4", "int8", "float")
    }
    errors = {key: relative_error(by[0], grad @ rhs[0].detach().T) for key, by in by_format.items()}
    assert errors[None] == errors["int4"] > 5 * errors["int8"] > 1e-3 > errors["float"]
    assert all(torch.equal(by[1], by_format["float"][1]) for by in by_format.values())


def test_gradients_of_existing_out_and_of_tgmm():
    lhs, rhs, existing = (torch.randn(s, requires_grad=True) for s in ((9, 5), (1, 5, 4), (9, 4)))
    kept = existing.detach().clone()
    packmul.gmm(lhs, rhs, [2, 4, 1], group_offset=1, existing_out=existing).sum().backward()
    assert torch.equal(existing, kept)
    assert existing.grad[:, 0].tolist() == [1, 1, 0, 0, 0, 0, 1, 1, 1]

    ours = packmul.tgmm(lhs.T, existing, [2, 4, 1], 1, 1, existing_out=rhs)
    expected = lhs[2:6].T @ existing[2:6] + rhs
    gradients = (
        torch.autograd.grad(y.square().sum(), (lhs, rhs, existing)) for y in (ours, expected)
    )
    torch.testing.assert_close(*gradients)


def test_opcheck_compile_autocast_and_checkpointing():
    lhs, rhs, old = (torch.randn(s, requires_grad=True) for s in ((9, 64), (2, 24, 64), (9, 24)))
    sizes, q = torch.tensor([2, 6]), packmul.quantize(torch.randn(2, 24, 64), "mxfp4")
    for operand, spec, format in (
        (rhs, None, None),
        (rhs, None, "int8"),
        (q._storage, q._spec, None),
    ):
        options = (spec, True, 0, format, format, format, "exact", None)
        torch.library.opcheck(torch.ops.packmul.gmm, (lhs, operand, sizes, old, *options))
    torch.library.opcheck(torch.ops.packmul.tgmm, (lhs.T, old, sizes, None, 0, None, None))

    def forward(x):
        return packmul.gmm(packmul.gmm(x, q, sizes, True), rhs, sizes, lhs_format="int8")

    def checkpointed(x):
        return torch.utils.checkpoint.checkpoint(forward, x, use_reentrant=False)

    results = []
    for function in (
        forward,
        checkpointed,
        torch.compile(forward, fullgraph=True, backend="aot_eager"),
    ):
        with torch.autocast("cpu", torch.bfloat16):
            out = function(lhs)
        assert out.dtype == torch.bfloat16
        results.append((out, *torch.autograd.grad(out.sum(), (lhs, rhs))))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"group_sizes": [3, -1, 2, 0]}, "group 1 has the negative size -1"),
        ({"group_sizes": [3, 3, 3, 0]}, "at most the 8 rows"),
        ({"group_sizes": [1, 2**63 - 1, 2**63 - 1, 3]}, "at most the 8 rows"),
        ({"group_sizes": [3, 3]}, "don't fit in the 2"),
        ({"rhs": gaussian(1, 32, 5), "group_offset": 4}, "group_offset 4 don't fit in the 4"),
        ({"group_offset": -1}, "group_offset -1"),
        ({"transpose_rhs": True}, "axis 2 of rhs must be 32"),
        ({"rhs": gaussian(32, 5)}, "and rhs 3"),
        ({"existing_out": gaussian(8, 4)}, r"existing_out must have shape \[8, 5\]"),
        ({"lhs_format": "nf4"}, "lhs_format must be int2"),
        ({"grad_format": "nf4"}, "grad_format must be"),
        (
            {"rhs": packmul.quantize(gaussian(4, 32, 5), "int4"), "rhs_format": "int8"},
            "already int4",
        ),
    ],
)
def test_bad_input(arguments, message):
    usual = {"lhs": gaussian(8, 32), "rhs": gaussian(4, 32, 5), "group_sizes": [2, 2, 2, 2]}
    with pytest.raises(ValueError, match=message):
        packmul.gmm(**(usual | arguments))


def test_a_small_model_trains_in_int8_on_nearly_its_float_gradients():
    torch.manual_seed(0)
    experts, width, hidden = 4, 32, 64
    teacher = torch.randn(experts, width, width) / width**0.5
    shapes = ((experts, width, hidden), (experts, hidden, width))
    up, down = (torch.randn(shape).div(shape[1] ** 0.5).requires_grad_() for shape in shapes)
    optimizer = torch.optim.Adam([up, down], 3e-3)

    def step(x, sizes, target, format):
        formats = {"lhs_format": format, "rhs_format": format}
        inner = torch.nn.functional.gelu(packmul.gmm(x, up, sizes, **formats))
        loss = torch.nn.functional.mse_loss(packmul.gmm(inner, down, sizes, **formats), target)
        optimizer.zero_grad()
        loss.backward()
        return loss.item(), torch.cat([up.grad.flatten(), down.grad.flatten()])

    losses = []
    for _ in range(200):
        routes, x = torch.randint(experts, (256,)).sort().values, torch.randn(256, width)
        sizes = routes.bincount(minlength=experts)
        target = packmul.gmm(x, teacher, sizes).tanh() + 0.1 * torch.randn(256, width)
        (wanted, exact), (loss, rounded) = (step(x, sizes, target, f) for f in (None, "int8"))
        assert loss == pytest.approx(wanted, rel=0.02)
        assert torch.cosine_similarity(rounded, exact, 0) > 0.99
        optimizer.step()
        losses.append(loss)
    assert np.mean(losses[-20:]) < losses[0] / 10


@pytest.mark.parametrize("isa", packmul.available_isas())
@pytest.mark.parametrize(
    ("format", "group_size"),
    [("int2", -1), ("int4", -1), ("int7", -1), ("int8", -1), ("int4", 64), ("affine8", 64)],
)
def test_integer_operands_keep_the_bound_of_exact(format, group_size, isa):
    """Zero weights add nothing, however large the inputs that they meet."""
    packmul.set_isa(isa)
    lhs, w, sizes = gaussian(41, 328), gaussian(2, 21, 328, seed=1), [40, 1]
    w[:, ::3], w[:, 1::3, 64:], lhs[::2, :64] = 0, 0, 0
    q = packmul.quantize(w, format, group_size)
    rounded = packmul.dequantize(packmul.quantize(lhs, "int8", -1, method="aqt"))
    out = packmul.gmm(lhs, q, sizes, True, lhs_format="int8")
    for rows, matrix, size in zip(
        (slice(40), slice(40, 41)), packmul.dequantize(q), weight_sizes(q), strict=True
    ):
        assert_exact_product(out[rows], rounded[rows], matrix.T, size.T)
    if group_size == -1:
        out = packmul.gmm(lhs, w.mT, sizes, lhs_format="int8", rhs_format=format)
        assert not out[:, ::3].any()
        assert not out[::2, 1::3].any()


@pytest.mark.parametrize("isa", packmul.available_isas())
@pytest.mark.parametrize("transposed", [False, True])
def test_rounding_rhs_in_the_call_gives_the_bits_of_rounding_it_first(isa, transposed):
    packmul.set_isa(isa)
    for (outputs, inputs), dtype in zip([(1, 1), (83, 300), (64, 530)], FLOATS, strict=True):
        lhs, w = gaussian(9, inputs), gaussian(4, outputs, inputs, dtype=dtype)
        w[0, 0], w[2, -1, ::2] = 0, w[2, -1].max()  # no scale; and many at the end of the range
        packed = packmul.quantize(w, "int8", -1, method="aqt")
        expected = packmul.gmm(lhs, packed, [4, 0, 3, 2], True, lhs_format="int8")
        w[3, -1, -1], expected[7:, -1] = np.inf, np.nan
        rhs = w if transposed else np.ascontiguousarray(w.mT)
        actual = packmul.gmm(lhs, rhs, [4, 0, 3, 2], transposed, 0, None, "int8", "int8")
        np.testing.assert_array_equal(actual, expected)
