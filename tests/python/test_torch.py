"""The registered operators and the modules."""

import copy
import io
import pickle

import pytest
import torch

import packmul


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def layer(format="affine4", **options):
    return packmul.nn.Linear(
        packmul.quantize(torch.randn(24, 100), format), torch.randn(24), **options
    )


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_gradients_are_exact_and_save_no_floats(precision):
    packed = layer(precision=precision)
    w = packmul.dequantize(packed.quantized)
    x, grad = torch.randn(2, 3, 100, requires_grad=True), torch.randn(2, 3, 24)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = packed(x)
    assert [tensor.data_ptr() for tensor in saved] == [packed.weight.packed.data_ptr()]
    y.backward(grad)
    torch.testing.assert_close(x.grad, grad @ w)
    torch.testing.assert_close(packed.bias.grad, grad.sum((0, 1)))

    z = grad.clone().requires_grad_()
    packmul.matmul(z, packed.quantized, precision).backward(x.detach())
    torch.testing.assert_close(z.grad, x.detach() @ w.T)


def test_operators_pass_opcheck():
    weight = layer().weight
    packed = (weight.packed, weight.spec)
    x, y, bias = (torch.randn(shape, requires_grad=True) for shape in ((3, 100), (3, 24), (24,)))
    torch.library.opcheck(torch.ops.packmul.linear, (x, *packed, bias, "fast"))
    torch.library.opcheck(torch.ops.packmul.linear, (x, *packed, None, "exact"))
    torch.library.opcheck(torch.ops.packmul.matmul, (y, *packed, "exact"))
    torch.library.opcheck(torch.ops.packmul.embedding, (torch.tensor([[1, 2]]), *packed, None))
    packmul.fake_quantize(x, "mxfp4")  # which registers its operator
    for method in (None, "brevitas"):
        settings = ("mxfp4", None, -1, method, None, None, "weight")
        torch.library.opcheck(torch.ops.packmul.fake_quantize, (x, *settings))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiles_whole_before_ever_running(backend):
    first = layer("nf4")
    table = packmul.nn.Embedding(first.weight)
    q = packmul.quantize(torch.randn(24, 24), "mxfp4")

    def forward(x, ids):
        hidden = first(packmul.fake_quantize(x, "int8") + table(ids))
        return packmul.matmul(packmul.linear(hidden, q), q) + packmul.embedding(ids, q)

    x, ids = torch.randn(3, 100, requires_grad=True), torch.tensor([5, 0, 23])
    compiled = torch.compile(forward, fullgraph=True, backend=backend)(x, ids)
    eager = forward(x, ids)
    assert torch.equal(compiled, eager)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (compiled, eager)))


def test_autocast_and_checkpointing():
    packed, x = layer(), torch.randn(3, 100, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        y = torch.utils.checkpoint.checkpoint(packed, x, use_reentrant=False)
    assert y.dtype == torch.bfloat16
    assert torch.equal(y, packed(x.bfloat16()))
    y.sum().backward()
    expected = packmul.dequantize(packed.quantized).sum(0).expand(3, -1)
    torch.testing.assert_close(x.grad, expected, rtol=2**-7, atol=1e-5)


def test_copies_are_portable_and_independent():
    packed, x = layer("nvfp4"), torch.randn(3, 100)
    expected = packed(x)
    resident = packed.weight.packed.numpy().tobytes()[-256:]
    assert resident not in pickle.dumps(packed)

    file = io.BytesIO()
    torch.save(packed.state_dict(), file)
    file.seek(0)
    fresh = layer()
    fresh.load_state_dict(torch.load(file, weights_only=True))
    copies = [fresh, copy.deepcopy(packed), pickle.loads(pickle.dumps(packed))]
    packed.load_state_dict(layer().state_dict())
    for each in copies:
        assert torch.equal(each.half().float().quantized.codes(), copies[1].quantized.codes())
        torch.testing.assert_close(each(x), expected, rtol=0, atol=2e-3)  # the bias was halved


def test_a_state_dict_that_does_not_fit_is_refused():
    packed = layer()
    narrow = packmul.nn.Linear(packmul.quantize(torch.randn(24, 64), "nf4"), torch.randn(24))
    for other in (narrow, torch.nn.Linear(100, 24)):
        with pytest.raises(RuntimeError, match="weight must be a packed weight that fits"):
            packed.load_state_dict(other.state_dict())
    assert packed.load_state_dict({"bias": torch.ones(24)}, strict=False).missing_keys == ["weight"]
    assert list(dict(packed.named_parameters())) == ["weight", "bias"]


def test_bad_tensors():
    packed = layer()
    with pytest.raises(TypeError, match=r"not torch\.float64"):
        packed(torch.zeros(100, dtype=torch.float64))
    with pytest.raises(ValueError, match="but its storage has 10"):
        torch.ops.packmul.linear(
            torch.zeros(100), packed.weight.packed[:10], packed.weight.spec, None, "fast"
        )
    with pytest.raises(ValueError, match="no back end for the device 'meta'"):
        packmul.quantize(torch.zeros(4, 64, device="meta"), "nf4")


def test_forward_mode_is_refused_rather_than_zero():
    x = torch.randn(2, 100)
    with pytest.raises(NotImplementedError, match="no forward-mode"):
        torch.func.jvp(layer(), (x,), (x,))


def fast_and_exact_gradients(forward, x):
    grad = torch.randn_like(forward("exact"))
    return [torch.autograd.grad(forward(each), x, grad)[0] for each in ("fast", "exact")]


def assert_rounded(fast, exact):
    assert 1e-3 < (fast - exact).norm() / exact.norm() < 0.012


@pytest.mark.parametrize("format", ["affine4", "nf4", "fp8_e4m3", "dynamic8"])
def test_fast_gradients_are_asked_for_and_within_the_bound(format):
    q = packmul.quantize(torch.randn(200, 96), format)
    x = torch.randn(20, 96, requires_grad=True)
    experts = packmul.quantize(torch.randn(3, 200, 96), format)
    ways = [
        lambda each: packmul.linear(x, q, grad_precision=each),
        lambda each: packmul.nn.Linear(q, grad_precision=each)(x),
        lambda each: x @ packmul.nn.Linear(q, grad_precision=each).weight.T,
        lambda each: packmul.gmm(x, experts, [7, 0, 13], True, grad_precision=each),
    ]
    for forward in ways:
        assert torch.equal(forward("fast"), forward("exact"))
        assert_rounded(*fast_and_exact_gradients(forward, x))


def test_fast_gradients_survive_compiling_and_pickling():
    x = torch.randn(20, 100, requires_grad=True)
    layers = {"exact": layer()}
    layers["fast"] = copy.deepcopy(layers["exact"])
    layers["fast"].grad_precision = "fast"
    layers["fast"] = torch.compile(
        pickle.loads(pickle.dumps(layers["fast"])), fullgraph=True, backend="aot_eager"
    )
    assert_rounded(*fast_and_exact_gradients(lambda each: layers[each](x), x))


def test_a_wrong_grad_precision_is_refused_before_the_backward_pass():
    packed, x = layer(), torch.randn(1, 100)
    for call in (
        lambda: packmul.linear(x, packed.quantized, grad_precision="quick"),
        lambda: packmul.gmm(x, torch.randn(1, 100, 4), [1], grad_precision="quick"),
        lambda: setattr(packed, "grad_precision", "quick"),
        lambda: packmul.quantize_model(torch.nn.Linear(64, 64), grad_precision="quick"),
    ):
        with pytest.raises(ValueError, match=r"grad_precision must be .* not 'quick'"):
            call()


def test_views_give_what_their_copies_give():
    q = packmul.quantize(torch.randn(24, 100), "affine4")
    wide, bias = torch.randn(2, 6, 200), torch.randn(48)
    negated = torch._neg_view(wide[0, :1, :100])
    for x in (wide[..., ::2], wide[1, 2:3, 100:], wide[1, 1, :100].expand(3, 100), negated):
        for added in (bias[::2], bias[24:], torch._neg_view(bias[:24]), bias[:1].expand(24)):
            expected = packmul.linear(x.numpy(force=True), q, added.numpy(force=True))
            assert torch.equal(packmul.linear(x, q, added), torch.from_numpy(expected))
    with pytest.raises(TypeError, match="x must be float32"):
        packmul.linear(torch.zeros(1, 100, dtype=torch.uint16), q)
