"""packmul.jax: against the NumPy front, against Megablox, and under JAX's transformations."""

import functools
import os
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen
from jax import P

import packmul
import packmul.jax as pj
from packmul._fronts.torch.arrays import from_numpy
from support import BF16, assert_same_bits, assert_same_tensors, cases, gaussian, relative_error
from test_grouped import assert_matches

ROOT = Path(__file__).parents[2]
SIZES = np.array([3, 0, 7, 2], np.int32)
close = functools.partial(
    jax.tree.map, functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)
)


def same(actual, expected):
    assert isinstance(actual, jax.Array)
    assert_same_bits(np.asarray(actual), np.asarray(expected))


def mesh():
    return jax.make_mesh((4,), ("experts",), (jax.sharding.AxisType.Auto,))


def by_ragged_dot(lhs, rhs, sizes):
    return jax.lax.ragged_dot(lhs, rhs, jnp.asarray(sizes))


def gradients(function, *arrays):
    return jax.grad(lambda all: jnp.sin(function(*all)).sum())(arrays)


def test_our_declarations_agree_with_xla():
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", "-DPACKMUL_NEEDS_XLA"]
    source = Path(__file__).parents[1] / "cpp" / "xla_abi.cpp"
    subprocess.run([*command, "-isystem", jax.ffi.include_dir(), source], check=True)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("affine4", {}),
        ("affine3", {"group_size": 32, "zero_point": True, "scale_dtype": jnp.float16}),
        ("nf4", {"axis": None, "double_quant": True, "method": "search"}),
        ("dynamic8", {"rounding": "grid"}),
        ("mxfp8_e4m3", {"scale_rule": "ceil", "axis": 0}),
        ("nvfp4", {"tensor_scale": 0.01}),
        ("q4_k", {}),
    ],
    ids=str,
)
def test_every_operation_gives_the_bits_of_numpy_s(format, options):
    w, x, bias = gaussian(40, 256, dtype=BF16), gaussian(2, 3, 256), gaussian(40, seed=1)
    ours, q = pj.quantize(jnp.asarray(w), format, **options), packmul.quantize(w, format, **options)
    assert_same_tensors(ours.to_tensors(), q.to_tensors())
    assert (ours.shape, ours.dtype, ours.nbytes) == (q.shape, q.dtype, q.nbytes)
    same(pj.dequantize(ours), packmul.dequantize(q))
    same(pj.embedding([[39, 0]], ours, jnp.float16), packmul.embedding([[39, 0]], q, "float16"))
    same(pj.linear(x, ours, bias, "fast"), packmul.linear(x, q, bias, "fast"))
    same(pj.matmul(x[..., :40].astype(BF16), ours), packmul.matmul(x[..., :40].astype(BF16), q))
    same(pj.fake_quantize(x, format), packmul.fake_quantize(x, format))


def test_subnormals_are_kept_though_xla_flushes_them():
    x, w = gaussian(4, 64) * np.float32(1e-39), gaussian(2048, 64)
    expected = packmul.linear(x, packmul.quantize(w, "int8"))
    assert expected.all()
    same(pj.linear(x, pj.quantize(w, "int8")), expected)


@cases("megablox", lambda case: case["kind"] in ("gmm", "gmm_aqt"))
def test_gmm_vectors(case, t):
    @jax.jit
    def product(lhs, rhs, sizes, offset):
        formats = case.get("lhs_qtype"), case.get("rhs_qtype")
        others = sizes, case["transpose_rhs"], offset, t.get("existing_out"), *formats
        return pj.gmm(lhs, rhs, *others, out_dtype=case["preferred_element_type"])

    def matches(actual, name):
        assert_matches(from_numpy(np.array(actual)), t[name])

    rhs, rest = t["rhs"], (t["group_sizes"], case["group_offset"])
    if case.get("prequantized_rhs"):
        rhs = packmul.from_tensors("aqt", {"qvalue": t["rhs.qvalue"], "scale": t["rhs.scale"]})
    matches(product(t["lhs"], rhs, *rest), "out")
    if "grad_out" in t:
        _, backward = jax.vjp(lambda *operands: product(*operands, *rest), t["lhs"], rhs)
        by_lhs, by_rhs = backward(jnp.asarray(t["grad_out"]))
        matches(by_lhs, "grad_lhs")
        matches(by_rhs, "grad_rhs")


@cases("megablox", lambda case: case["kind"] == "tgmm")
def test_tgmm_vectors(case, t):
    operands = t["lhs"], t["rhs"], t["group_sizes"], case["group_offset"]
    out = jax.jit(pj.tgmm, static_argnums=4)(
        *operands, case["num_actual_groups"], t.get("existing_out")
    )
    assert_matches(from_numpy(np.array(out)), t["out"])


def test_gradients_are_those_of_the_decoded_weights():
    q, stack = pj.quantize(gaussian(24, 64), "nf4"), pj.quantize(gaussian(4, 24, 64), "int4")
    w, experts = pj.dequantize(q), pj.dequantize(stack).mT
    x, bias, rows = gaussian(2, 6, 64) / 8, gaussian(24), gaussian(12, 64) / 8
    linear = functools.partial(pj.linear, q=q)
    close(
        gradients(lambda x, bias: linear(x, bias=bias), x, bias),
        gradients(lambda x, bias: x @ w.T + bias, x, bias),
    )
    close(gradients(lambda y: pj.matmul(y, q), bias), gradients(lambda y: y @ w, bias))
    close(
        gradients(lambda rows: pj.gmm(rows, stack, SIZES, True), rows),
        gradients(lambda rows: by_ragged_dot(rows, experts, SIZES), rows),
    )
    (fast,), (exact,) = (
        gradients(functools.partial(linear, grad_precision=each), x) for each in ("fast", "exact")
    )
    assert 1e-3 < relative_error(np.asarray(fast), np.asarray(exact)) < 0.012


def test_gradients_of_existing_rows_of_tgmm_and_of_gradients():
    lhs, rhs, old = gaussian(14, 16) / 4, gaussian(4, 16, 8), gaussian(14, 8, seed=1)
    local = ((np.arange(14) >= 3) & (np.arange(14) < 10))[:, None]
    close(
        gradients(lambda a, b, c: pj.gmm(a, b[1:3], SIZES, False, jnp.int32(1), c), lhs, rhs, old),
        gradients(lambda a, b, c: jnp.where(local, by_ragged_dot(a, b, SIZES), c), lhs, rhs, old),
    )
    member = np.repeat(np.eye(5, 4, dtype=np.float32), [*SIZES, 2], 0)
    close(
        gradients(lambda a, b, c: pj.tgmm(a.T, b, SIZES, existing_out=c), lhs, old, rhs),
        gradients(lambda a, b, c: jnp.einsum("mg,mk,mn->gkn", member, a, b) + c, lhs, old, rhs),
    )

    def twice(product):
        return gradients(lambda b: gradients(lambda a: product(a, b, SIZES), lhs)[0], rhs / 4)

    close(twice(pj.gmm), twice(by_ragged_dot))


@pytest.mark.parametrize("method", [None, "brevitas"])
def test_fake_quantization_has_pytorch_s_gradient(method):
    x = gaussian(4, 64)
    leaf = torch.tensor(x, requires_grad=True)
    packmul.fake_quantize(leaf, "mxint4", method=method, role="activation").sin().sum().backward()
    rounded = functools.partial(pj.fake_quantize, format="mxint4", method=method, role="activation")
    close(gradients(rounded, x)[0], leaf.grad.numpy())


def test_vmap_over_any_operands():
    ws, xs, biases = gaussian(3, 24, 64), gaussian(2, 5, 64), gaussian(3, 24, seed=1)
    qs, stack = (
        [packmul.quantize(w, "affine4") for w in ws],
        jax.vmap(functools.partial(pj.quantize, format="affine4"))(ws),
    )
    each = [[packmul.linear(x, q, bias) for q, bias in zip(qs, biases, strict=True)] for x in xs]
    over_weights = jax.vmap(pj.linear, (None, 0, 0))
    same(jax.vmap(over_weights, (0, None, None))(xs, stack, biases), np.array(each))
    same(jax.vmap(pj.linear, (1, None, None), 1)(xs, qs[0], biases[0]), np.array(each)[:, 0])
    same(jax.vmap(pj.embedding, (0, None))(np.arange(3), qs[1]), packmul.dequantize(qs[1])[:3])
    sizes = np.array([[1, 1, 3], [5, 0, 0]])
    grouped = [packmul.gmm(x, ws, own, True) for x, own in zip(xs, sizes, strict=True)]
    same(jax.vmap(lambda x, own: pj.gmm(x, ws, own, True))(xs, sizes), np.array(grouped))
    per_row = jax.vmap(jax.grad(lambda x: pj.linear(x, qs[0]).sum()))(xs[0])
    close(per_row, np.tile(packmul.dequantize(qs[0]).sum(0), (5, 1)))
    assert jax.vmap(pj.linear, (0, None))(xs[:0], qs[0]).shape == (0, 5, 24)


def test_scan_over_checkpointed_layers():
    ws, x = gaussian(3, 64, 64) / 8, gaussian(5, 64)
    qs = [pj.quantize(w, "nf4") for w in ws]

    def through(layer, stack):
        step = jax.checkpoint(lambda x, weight: (jnp.tanh(layer(x, weight)), None))
        return gradients(lambda x: jax.lax.scan(step, x, stack)[0], x)

    close(
        through(pj.linear, jax.tree.map(lambda *all: jnp.stack(all), *qs)),
        through(lambda x, w: x @ w.T, jnp.stack([pj.dequantize(q) for q in qs])),
    )


def over_experts(lhs, rhs, **options):
    @jax.shard_map(mesh=mesh(), in_specs=(P(), P("experts")), out_specs=P())
    def share(lhs, rhs):
        out = pj.gmm(lhs, rhs, SIZES, True, jax.lax.axis_index("experts"), **options)
        return jax.lax.psum(out, "experts")

    return jax.jit(share)(lhs, rhs)


@pytest.mark.parametrize("format", [None, "int8"])
def test_experts_over_devices_give_the_gradients_of_one(format):
    lhs, rhs = gaussian(14, 64) / 8, gaussian(4, 24, 64)
    formats = {"lhs_format": format, "rhs_format": format}
    close(
        gradients(functools.partial(over_experts, **formats), lhs, rhs),
        gradients(lambda a, b: pj.gmm(a, b, SIZES, True, **formats), lhs, rhs),
    )


def test_operands_that_are_sharded_in_their_types():
    x, rhs, q = gaussian(12, 64) / 8, gaussian(4, 64, 8), pj.quantize(gaussian(64, 64) / 8, "nf4")

    def layers(x, rhs):
        return pj.gmm(pj.linear(pj.fake_quantize(x, "int8"), q), rhs, SIZES)

    expected = gradients(layers, x, rhs)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Explicit,))):
        q = jax.device_put(q, P())
        close(gradients(layers, *jax.device_put((x, rhs), P("data"))), expected)


def test_packed_experts_over_devices():
    lhs, q = gaussian(14, 64) / 8, pj.quantize(gaussian(4, 24, 64), "affine4")
    shares = pj.split(q, 4)
    close(
        gradients(lambda lhs: over_experts(lhs, shares), lhs),
        gradients(lambda lhs: pj.gmm(lhs, q, SIZES, True), lhs),
    )
    with pytest.raises(ValueError, match=r"can't be cut; packmul\.jax\.split"):
        over_experts(lhs, q)
    with pytest.raises(ValueError, match="it is a stack"):
        pj.gmm(lhs, shares, SIZES, True)


def test_nothing_calls_python_or_copies_the_weight():
    q, x = pj.quantize(gaussian(512, 1024), "affine4"), gaussian(2, 1, 1024)
    step = jax.vmap(jax.grad(lambda x, q: jnp.sin(pj.linear(x, q)).sum()), (0, None))
    compiled = jax.jit(step).lower(x, q).compile()
    assert "packmul_matmul" in compiled.as_text()
    assert "callback" not in compiled.as_text().partition("ENTRY")[2]
    assert compiled.memory_analysis().temp_size_in_bytes < q.nbytes / 4


def test_it_converts_between_kinds():
    w, x = gaussian(24, 64), gaussian(3, 64)
    kinds = [packmul.quantize(w, "nf4"), packmul.quantize(torch.tensor(w), "nf4")]
    kinds += [pj.quantize(w, "nf4"), jax.device_put(kinds[1], jax.NamedSharding(mesh(), P()))]
    expected = packmul.linear(x, kinds[0])
    for q in kinds:
        same(jax.jit(pj.linear)(x, q), expected)
        assert_same_bits(packmul.linear(x, jax.device_get(q)), expected)
        assert_same_bits(packmul.linear(x, pickle.loads(pickle.dumps(q))), expected)
        with torch.no_grad():
            assert_same_bits(packmul.nn.Linear(q.to("cpu"))(torch.tensor(x)).numpy(), expected)
    assert type(packmul.linear(jnp.asarray(x), kinds[2])) is np.ndarray


def test_saving_writes_the_portable_layout():
    q = pj.quantize(gaussian(4, 24, 64), "affine3")
    tree = {"layer": {"experts": q, "shares": pj.split(q, 2), "bias": jnp.ones(3)}}
    portable = pj.to_portable(tree)
    assert_same_tensors(portable["layer"]["experts"], q.to_tensors())
    written = flax.serialization.to_bytes(tree)
    assert_same_tensors(
        flax.serialization.msgpack_restore(written)["layer"]["experts"], q.to_tensors()
    )
    for restored in (pj.from_portable(portable), flax.serialization.from_bytes(tree, written)):
        jax.tree.map(np.testing.assert_array_equal, restored, tree)


def test_it_sits_in_a_flax_model():
    class Adapted(linen.Module):
        @linen.compact
        def __call__(self, x):
            q = self.param(
                "weight", lambda key: pj.quantize(jax.random.normal(key, (24, 64)), "nf4")
            )
            gain = self.param("gain", linen.initializers.ones, (24,))
            return (pj.linear(x, q) + pj.dequantize(q)[:, 0]) * gain

    model, x = Adapted(), gaussian(3, 64)
    variables = model.init(jax.random.key(0), x)
    found = jax.jit(jax.grad(lambda all: model.apply(all, x).sum(), allow_int=True))(variables)
    q = variables["params"]["weight"]
    close(found["params"]["gain"], (packmul.linear(x, q) + packmul.dequantize(q)[:, 0]).sum(0))


def test_it_sits_in_an_nnx_module():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # which can lag behind JAX
    q, x = pj.quantize(gaussian(24, 64), "nf4"), gaussian(3, 64, seed=1)

    class Adapted(nnx.Module):
        def __init__(self):
            self.weight, self.gain = nnx.Variable(q), nnx.Param(jnp.ones(24))

    def loss(model):
        return (pj.linear(x, model.weight.get_value()) * model.gain.get_value()).sum()

    found = nnx.jit(nnx.grad(loss))(Adapted())
    assert list(found) == ["gain"]
    close(found["gain"].get_value(), packmul.linear(x, jax.device_get(q)).sum(0))


@pytest.mark.parametrize(
    ("sizes", "offset", "cause"),
    [
        ([3, -1, 2, 0], 0, "group 1 has the negative size -1"),
        ([9, 9, 0, 0], 0, "must sum to at most the 12 rows"),
        ([1, 1, 1, 1], 3, "group_offset"),
        ([1, 1, 1, 1], -1, "group_offset"),
    ],
)
def test_bad_traced_sizes_name_their_cause(sizes, offset, cause):
    product = jax.jit(
        lambda *traced: pj.gmm(gaussian(12, 8), gaussian(2, 8, 4), traced[0], False, traced[1])
    )
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=cause):
        product(jnp.array(sizes), offset).block_until_ready()
    assert product(jnp.array([1, 1, 1, 1]), 1)[1:3].all()


def test_under_shard_map_the_cause_is_printed_too(capfd):
    """Since devices that wait for the failed one in a collective never return to Python."""
    mesh = jax.make_mesh((4,), ("e",), (jax.sharding.AxisType.Auto,))

    def product(offset):
        return pj.gmm(gaussian(8, 8), gaussian(1, 8, 4), jnp.full(4, 2), group_offset=offset[0])

    sharded = jax.shard_map(product, mesh=mesh, in_specs=jax.P("e"), out_specs=jax.P("e"))
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="group_offset 9"):
        jax.jit(sharded)(jnp.array([0, 1, 9, 3])).block_until_ready()
    assert re.search("^packmul: .*group_offset 9", capfd.readouterr().err, re.MULTILINE)


def test_other_mistakes_name_their_cause():
    q, x = pj.quantize(gaussian(24, 64), "nf4"), gaussian(3, 64)
    for call, cause in [
        (lambda: pj.linear(x[:, :5], q), "last axis of x must be 64"),
        (lambda: pj.linear(x.astype(np.int32), q), "x must be float32"),
        (lambda: pj.linear(x, x), "must be a QuantizedTensor"),
        (lambda: pj.linear(x, q, precision="quick"), "'quick'"),
        (lambda: pj.linear(x, jax.tree.map(lambda a: a.astype(BF16), q)), "cast to bfloat16"),
        (lambda: pj.quantize(x, "affine9"), "affine9"),
        (lambda: pj.quantize(x, "nf4", 32.0), "group_size must be an integer"),
        (lambda: pj.quantize(x / 0, "nf4").codes(), "Inf at index"),
        (lambda: pj.embedding([24], q), "id 24"),
        (lambda: pj.embedding(np.array([2**32]), q), "4294967296 in ids"),
        (lambda: pj.gmm(x, gaussian(1, 60, 4), [3]), r"\[3, 64\] and \[1, 60, 4\]"),
        (lambda: jax.jit(lambda size: pj.quantize(x, "nf4", size))(32), "make it a static"),
        (lambda: jax.jit(lambda q: q.codes())(q), "being traced"),
    ]:
        errors = ValueError, TypeError, jax.errors.JaxRuntimeError
        with pytest.raises(errors, match=cause), np.errstate(divide="ignore"):
            jax.block_until_ready(call())


def test_calls_from_several_threads():
    q, xs = packmul.quantize(gaussian(512, 512), "affine4"), gaussian(16, 40, 512)

    def run(index):
        x = jax.device_put(xs[index], jax.devices()[index % 4])
        return np.asarray(pj.linear(x, q, precision="fast"))

    with ThreadPoolExecutor(4) as pool:
        assert_same_bits(
            np.array(list(pool.map(run, range(16)))), packmul.linear(xs, q, None, "fast")
        )


def test_the_example():
    example = [sys.executable, ROOT / "examples/jax_experts.py"]
    lines = subprocess.run(example, capture_output=True, text=True, check=True).stdout.splitlines()
    (first, floats), (_, integers) = ([float(n) for n in line.split()[2::2]] for line in lines)
    assert floats < first / 5
    assert integers == pytest.approx(floats, rel=0.05)
