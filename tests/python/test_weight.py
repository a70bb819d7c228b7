"""A packed layer's `weight`, as other people's code uses it."""

import copy
import io
import pickle

import accelerate
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import comm
from torch.utils._python_dispatch import TorchDispatchMode

import packmul
from packmul._torch.parameter import PackedParameter
from support import DATA
from tiny_models import load_exact, logits, save_model

pytestmark = pytest.mark.filterwarnings("error:.*pack")
N, K = 24, 100
IDS = torch.tensor([[3, 0], [23, 3]])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def layer(format="affine4", **options):
    return packmul.nn.Linear(packmul.quantize(torch.randn(N, K), format), torch.randn(N), **options)


def both(format="affine4"):
    packed = layer(format)
    return packed.weight, packmul.dequantize(packed.quantized)


def test_it_has_the_float_weight_s_shape_and_type():
    packed = layer()
    weight, held = packed.weight, packed.quantized.nbytes
    assert isinstance(weight, nn.Parameter)
    assert (weight.shape, weight.dtype, weight.requires_grad) == ((N, K), torch.float32, False)
    assert weight.nbytes == held < N * K
    assert packed.bfloat16().weight is weight
    assert (weight.dtype, weight.nbytes) == (torch.bfloat16, held)
    assert weight.T.half().quantized().nbytes == held
    assert torch.zeros_like(weight).shape == (N, K)
    assert "affine4" in repr(weight)


PRODUCTS = {
    "linear": lambda x, w: F.linear(x, w, x[0, 0, :N]),
    "linear of a vector": lambda x, w: F.linear(x[0, 0], w),
    "linear of strided rows": lambda x, w: F.linear(x.transpose(0, 1), w, x[0, 0, :N]),
    "transpose": lambda x, w: x @ w.T,
    "data": lambda x, w: x[0].mm(w.data.float().t()),
    "plain": lambda x, w: x[..., :N] @ w,
    "from the left": lambda x, w: w @ x.mT,
    "transposed from the left": lambda x, w: w.mT @ x[0, :, :N].T,
    "vector": lambda x, w: w @ x[0, 0],
    "einsum": lambda x, w: torch.einsum("bsk,nk->bsn", x, w),
    "addmm": lambda x, w: torch.addmm(x[1, :, :N], x[0], w.T, beta=0.5, alpha=2),
    "addmm_": lambda x, w: x[1].clone().addmm_(x[0, :, :N], w[:]),
    "bmm": lambda x, w: x.bmm(w.T.expand(2, K, N)),
    "embedding": lambda x, w: F.embedding(IDS, w) * x[0, 0],
    "index": lambda x, w: w[IDS - 4] * x[0, 0] + w.index_select(0, IDS[0]),
}


@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_products_and_their_gradients_decode_nothing(product, monkeypatch):
    weight, values = both()
    monkeypatch.delattr("packmul._fronts.torch.ops.dequantize")
    x = torch.randn(2, 3, K, requires_grad=True)
    actual, expected = product(x, weight), product(x, values)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4)
    gradients = [torch.autograd.grad(y.square().mean(), x) for y in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    with torch.inference_mode():
        torch.testing.assert_close(product(x, weight), actual, rtol=1e-5, atol=1e-4)


def test_products_take_an_output_and_autocast():
    (weight, values), x, out = both(), torch.randn(3, K), torch.empty(3, 2 * N)
    torch.mm(x, weight.T, out=out[:, N:])
    torch.testing.assert_close(out[:, N:], x @ values.T, rtol=1e-5, atol=1e-4)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(F.linear(x, weight), packmul.linear(x, weight.quantized()))


@pytest.mark.parametrize("transposed", [False, True])
def test_products_with_a_stack_of_experts(transposed):
    q = packmul.quantize(torch.randn(4, 32, 64), "nf4")
    weight, values = PackedParameter(q, transposed=transposed), packmul.dequantize(q)
    weight = weight if transposed else weight.mT
    x, ends = torch.randn(4, 3, 64), torch.tensor([1, 1, 8, 12], dtype=torch.int32)
    for product in (
        lambda w: x.bmm(w),
        lambda w: x[0] @ w[2],
        lambda w: x[:2, :, :32] @ w[1:3].mT,
        lambda w: torch._grouped_mm(x.flatten(0, 1), w, ends),
    ):
        torch.testing.assert_close(product(weight), product(values.mT), rtol=1e-5, atol=1e-4)


def test_direct_products_follow_the_layer_s_precision_but_not_in_gradients():
    packed, x = layer(), torch.randn(3, K, requires_grad=True)
    for precision, mode in (("exact", True), ("fast", False)):
        expected = packmul.linear(x, packed.quantized, precision=precision)
        assert torch.equal(x @ packed.train(mode).weight.T, expected)
    y = torch.randn(3, N, requires_grad=True)
    (y @ packed.weight).backward(x.detach())
    assert torch.equal(y.grad, packmul.linear(x.detach(), packed.quantized))


READS = {
    "sum": lambda w: w.sum(0),
    "arithmetic": lambda w: 2 * w + w.T.T,
    "row": lambda w: w[5] + 0,
    "block": lambda w: w[3:9, 7:50:3].T.contiguous(),
    "pieces": lambda w: torch.cat(w.chunk(3)[::-1]),
    "reshaped": lambda w: w.view(2, -1, 50)[1, 3:].clone(),
    "flattened transpose": lambda w: w.T.reshape(-1),
    "columns": lambda w: torch.ones(2, 10) @ w[:, :10].T,
    "mask": lambda w: w[torch.arange(N) % 2 == 0],
    "by itself": lambda w: w @ w.T,
    "double": lambda w: torch.ones(2, K, dtype=torch.float64) @ w.double().T,
    "list": lambda w: torch.tensor(w.tolist()),
    "NumPy": lambda w: torch.tensor(np.asarray(w.detach())),
    "quantize": lambda w: packmul.dequantize(packmul.quantize(w, "int8")),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_any_other_read_decodes_with_one_warning(read):
    weight, values = both("nf4")
    with pytest.warns(UserWarning, match="decodes a packed weight") as caught:
        results = read(weight), read(weight.data)
    assert len(caught) == 1
    for result in results:
        assert type(result) is torch.Tensor
        torch.testing.assert_close(result, read(values), rtol=1e-5, atol=1e-4)


def test_a_slice_decodes_only_its_rows():
    sizes = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            sizes.extend([result.numel()] if func.namespace == "packmul" else [])
            return result

    part = layer().weight[4:6, 10:]
    with Watching():
        part.dequantize()
    assert sizes == [2 * K]


WRITES = {
    "add_": lambda w: w.add_(1),
    "mul_": lambda w: w.data.mul_(2),
    "zero_": lambda w: w[3].zero_(),
    "fill_": lambda w: w.detach().T.view(K, 2, -1)[0].fill_(1),
    "copy_": lambda w: w.data.__setitem__(slice(2), torch.ones(2, K)),
    "index_put_": lambda w: w.__setitem__(IDS[0], torch.ones(K)),
    "normal_": nn.init.normal_,
    "add": lambda w: torch.add(torch.ones(N, K), 1, out=w),
    "_foreach_mul_": lambda w: torch._foreach_mul_([torch.ones(1), w], 2),
    "embedding_renorm_": lambda w: F.embedding(IDS, w, max_norm=1),
    "`data`": lambda w: setattr(w.T, "data", torch.ones(K, N)),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_refused_by_name(name):
    weight, values = both()
    with torch.no_grad(), pytest.raises(ValueError, match=f"packed weight.*{name}"):
        WRITES[name](weight)
    assert torch.equal(weight.dequantize(), values)


def test_unfreezing_warns_and_changes_nothing():
    weight = layer().weight
    with pytest.warns(UserWarning, match="stays frozen"):
        weight.requires_grad = True
    assert not weight.requires_grad


def test_a_copy_into_one_layer_leaves_others_over_the_same_tensor():
    q = layer().quantized
    before, first, second = packmul.dequantize(q), packmul.nn.Linear(q), packmul.nn.Linear(q)
    first.weight.copy_(layer().weight)
    assert not torch.equal(first.weight.dequantize(), before)
    assert torch.equal(second.weight.dequantize(), before)
    assert torch.equal(packmul.dequantize(q), before)


def test_its_missing_floats_are_never_read():
    floats = nn.Parameter(torch.zeros(N, K), requires_grad=False)
    floats.data = layer().weight.data
    with pytest.raises(RuntimeError, match="no floats in memory"):
        floats.sum()
    with pytest.raises(TypeError, match="no floats to view"):
        layer().weight.view(torch.int32)


@pytest.mark.parametrize("view", [lambda w: w[:16], lambda w: w.T, lambda w: w[:, 4:]])
def test_a_view_as_its_data_makes_it_float(view):
    weight, values = both()
    with pytest.warns(UserWarning, match="is now float"):
        weight.data = view(layer().weight.data.copy_(weight))
    assert type(weight) is nn.Parameter
    assert torch.equal(weight, view(values))


def test_the_writes_that_work():
    packed, other, x = layer(), layer(), torch.randn(3, K)
    tied = packmul.nn.Embedding(packed.weight)
    packed.weight.data.copy_(other.weight)
    assert torch.equal(packed.quantized.codes(), other.quantized.codes())
    packed.weight.data = layer("nf4").weight.half()
    assert (tied.quantized.format, tied(IDS).dtype) == ("nf4", torch.float16)
    assert packed.float().weight.div_(1).quantized().format == "nf4"

    values = packed.weight.dequantize()
    with pytest.warns(UserWarning, match="is now float"):
        packed.weight.div_(4)
    assert torch.equal(tied(IDS), values[IDS] / 4)
    with pytest.warns(UserWarning, match="is now float"):
        other.weight.data = values
    assert torch.equal(other(x), F.linear(x, values, other.bias))
    assert torch.equal(other.state_dict()["weight"], values)


def test_a_former_conv1d_saves_floats_in_its_own_order(tmp_path):
    model = load_exact(save_model("gpt2", tmp_path / "float"))
    square = model.transformer.h[0].attn.c_proj
    square.weight = nn.Parameter(square.weight.dequantize())
    model.load_state_dict(model.state_dict())
    model.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(logits(load_exact(tmp_path / "saved")), logits(model))
    assert "c_proj" in packmul.explain(model).reason


def test_an_embedding_may_have_another_type_than_the_layer_that_it_is_tied_to():
    head = layer()
    table = packmul.nn.Embedding(head.weight, dtype=torch.float16)
    assert (table(IDS).dtype, head.weight.dtype) == (torch.float16, torch.float32)
    assert table.bfloat16()(IDS).dtype == torch.bfloat16


def test_copies_and_moves():
    packed, x = layer().bfloat16(), torch.randn(3, K).bfloat16()
    view = packed.weight.T
    for again in (copy.deepcopy(view), pickle.loads(pickle.dumps(view))):
        assert not isinstance(again, nn.Parameter)
        assert again.data_ptr() != view.data_ptr()
        assert torch.equal(x @ again, x @ view)
    expected, state = packed(x), packed.state_dict()
    assert packed.share_memory().weight.is_shared()
    del view
    assert packed.to("meta")(x.to("meta")).shape == expected.shape
    packed.to_empty(device="cpu").load_state_dict(state)
    assert torch.equal(packed(x), expected)


def test_layers_pickled_by_the_first_release():
    net, ids, expected = pickle.loads((DATA / "pickles/layers-v1.pickle").read_bytes())
    assert net[0].weight is net[1].weight
    assert (net[0].weight.dtype, net[1].precision) == (torch.bfloat16, "exact")
    torch.testing.assert_close(net(ids), expected, rtol=2**-7, atol=0)
    assert type(net[1].to_float()) is nn.Linear


class Direct(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = layer(), layer("nf4")

    def forward(self, x):
        return self.first(x) @ self.second.weight + F.embedding(IDS[0], self.first.weight)


@pytest.mark.parametrize(
    "strict",  # which clones every weight while it traces
    [False, pytest.param(True, marks=pytest.mark.filterwarnings("ignore:.*`clone`"))],
)
def test_export(strict):
    net, x = Direct().eval(), torch.randn(2, K)
    program = torch.export.export(net, (x,), strict=strict)
    assert torch.equal(program.module()(x), net(x))
    program = program.run_decompositions()
    assert torch.equal(program.module()(x), net(x))
    assert "packmul.dequantize" not in str(program.graph)
    file = io.BytesIO()
    torch.export.save(program, file)
    assert torch.equal(torch.export.load(io.BytesIO(file.getvalue())).module()(x), net(x))


def test_direct_reads_compile_and_the_model_can_still_be_cast():
    net, x = Direct(), torch.randn(2, K, requires_grad=True)
    outputs = torch.compile(net, fullgraph=True, backend="aot_eager")(x), net(x)
    assert torch.equal(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in outputs))
    assert net.half()(x.half()).dtype == torch.float16


def test_pytorch_s_encoder():
    block = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
    encoder, x = nn.TransformerEncoder(block, 2).eval(), torch.randn(2, 8, 64)
    padding = torch.arange(8) >= torch.tensor([[8], [5]])
    with pytest.warns(UserWarning, match="in_proj_weight and 1 more"):
        packed = packmul.quantize_model(copy.deepcopy(encoder), "affine8")
    with torch.no_grad():
        actual = packed(x, src_key_padding_mask=padding)[~padding]
    expected = encoder(x, src_key_padding_mask=padding)[~padding]
    assert 0 < (actual - expected).norm() < 0.02 * expected.norm()


def test_replicas_are_sent_as_bytes(monkeypatch, tmp_path):
    def broadcast(tensors, devices, size):
        assert not any(isinstance(each, PackedParameter) for each in tensors)
        return [[each.detach().clone() for each in tensors] for _ in devices]

    monkeypatch.setattr(torch._C, "_broadcast_coalesced", broadcast, raising=False)
    monkeypatch.setattr(comm, "_handle_complex", lambda tensor: tensor)
    model = load_exact(save_model("gptoss", tmp_path))
    _, replica = nn.parallel.replicate(model, [0, 1], detach=True)
    assert replica.lm_head.weight.data_ptr() != model.lm_head.weight.data_ptr()
    ids = torch.arange(6)[None]
    inputs = model.model.embed_tokens(ids)
    layers = [each.model.layers[0].mlp for each in (model, replica)]
    assert torch.equal(replica.model.embed_tokens(ids), inputs)
    assert torch.equal(layers[0](inputs)[0], layers[1](inputs)[0])
    assert torch.equal(replica.lm_head(inputs), model.lm_head(inputs))


@pytest.mark.parametrize("kind", ["tied", "gptoss"])
@pytest.mark.parametrize("to_disk", [False, True])
def test_offloading(kind, to_disk, tmp_path):
    model = load_exact(save_model(kind, tmp_path / "float"))
    expected = logits(model)
    if to_disk:
        accelerate.disk_offload(model, tmp_path / "offloaded", "cpu")
    else:
        accelerate.cpu_offload(model, "cpu")
    assert torch.equal(logits(model), expected)
    assert all(weight.is_meta for weight in model.parameters())
    accelerate.hooks.remove_hook_from_submodules(model)
    assert torch.equal(logits(model), expected)
