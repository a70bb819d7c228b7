"""Packing a module that is already in memory."""

import copy
import pickle
import subprocess
import sys

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import packmul
from support import assert_same_tensors
from tiny_models import float_matrices, formats_of, load_exact, logits, save_model, tensors_of

pytestmark = pytest.mark.filterwarnings("error:.*pack")
IDS = torch.tensor([[1, 5, 39], [0, 2, 2]])


class Gated(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)
        self.gain = nn.Parameter(torch.randn(width))
        self.register_buffer("shift", torch.randn(width))

    def forward(self, x, scale=1):
        return super().forward(x) * self.gain * scale + self.shift


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(40, 32), nn.Linear(32, 40, bias=False)
        self.head.weight = self.table.weight
        self.gated, self.plain, self.narrow = Gated(32), nn.Linear(32, 8), nn.Linear(8, 32)
        self.again = self.gated

    def forward(self, ids):
        x = self.again(self.gated(self.table(ids), scale=0.5))
        return self.head(self.narrow(self.plain(x)))


def make(seed=0):
    torch.manual_seed(seed)
    return Net()


def test_modules_keep_all_but_their_weight():
    net, calls = make(), []
    net.plain.register_forward_hook(lambda *_: calls.append(1))
    net.plain.forward = lambda x, run=net.plain.forward: run(x).tanh()
    expected = make()
    expected.plain.register_forward_hook(lambda module, inputs, y: y.tanh())
    for name, format in (("table", "affine8"), ("gated", "nf4"), ("plain", "int5")):
        weight = expected.get_submodule(name).weight
        weight.data = packmul.fake_quantize(weight.data, format)

    gated = net.gated
    assert packmul.quantize_model(net, "nf4", overrides={"plain": "int5"}) is net
    assert formats_of(net) == {
        "table": "affine8",
        "head": "affine8",
        "gated": "nf4",
        "plain": "int5",
    }
    assert net.again is net.gated is gated
    assert isinstance(gated, Gated)
    assert net.head.weight is net.table.weight
    torch.testing.assert_close(net(IDS), expected(IDS), rtol=1e-5, atol=1e-4)
    assert calls == [1]
    assert type(gated.to_float()) is Gated
    assert gated.quantized.format == "nf4"
    torch.testing.assert_close(gated.to_float().state_dict(), expected.gated.state_dict())


def test_saving_and_loading(tmp_path):
    net = packmul.quantize_model(make(), "mxfp4")
    state = {name: tensor.clone() for name, tensor in net.state_dict().items()}  # `again` is shared
    safetensors.torch.save_file(state, tmp_path / "net.safetensors")
    with torch.device("meta"):
        skeletons = [packmul.quantize_model(Net()) for _ in range(2)]
    others = [packmul.quantize_model(make(1)), skeletons[0].to_empty(device="cpu"), skeletons[1]]
    for other in others:
        stored = safetensors.torch.load_file(tmp_path / "net.safetensors")
        other.load_state_dict(stored, assign=other is skeletons[1])
    for other in (*others, copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert type(other.gated) is type(net.gated)
        assert other.head.weight is other.table.weight
        assert torch.equal(other(IDS), net(IDS))


def test_a_layer_by_itself():
    layer = packmul.quantize_model(nn.Linear(64, 4, dtype=torch.bfloat16), precision="fast")
    assert type(layer) is packmul.nn.Linear
    assert (layer.weight.dtype, layer.precision) == (torch.bfloat16, "fast")


def test_an_error_changes_nothing():
    net = make()
    net.plain.weight.data[2, 3] = torch.nan
    with pytest.raises(ValueError, match=r"plain\.weight: .*NaN"):
        packmul.quantize_model(net)
    with pytest.raises(ValueError, match="'plane' matches no module"):
        packmul.quantize_model(net, skip=["plane"])
    assert not formats_of(net)
    with pytest.raises(ValueError, match="Conv2d has no weight to pack"):
        packmul.quantize_model(nn.Conv2d(32, 32, 1))
    with pytest.raises(TypeError, match="not str"):
        packmul.quantize_model("gpt2")


@pytest.mark.parametrize("kind", ["tied", "gpt2", "gemma", "mixtral", "gptoss"])
def test_a_transformers_model_comes_out_as_from_pretrained_makes_it(kind, tmp_path):
    source = save_model(kind, tmp_path / "float")
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    packmul.quantize_model(model, "nf4").save_pretrained(tmp_path / "ours")
    expected = packmul.from_pretrained(source, "nf4")
    expected.save_pretrained(tmp_path / "loaded")
    assert_same_tensors(tensors_of(tmp_path / "ours"), tensors_of(tmp_path / "loaded"))
    for each in (model, packmul.from_pretrained(tmp_path / "ours")):
        assert torch.equal(logits(each), logits(expected))
    assert packmul.explain(model).native


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_train_merge_quantize_ship(kind, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(save_model(kind, tmp_path / "float"))
    targets = ["q_proj"] if kind == "llama" else ["c_proj"]
    config = peft.LoraConfig(r=16, target_modules=targets, fan_in_fan_out=kind == "gpt2")
    model = packmul.quantize_model(peft.get_peft_model(base, config), "nf4").eval()
    assert all("lora_" in name for name in float_matrices(model))
    trained = [p for p in model.parameters() if p.requires_grad]
    assert len(trained) == len(float_matrices(model)) > 0
    for parameter in trained:
        parameter.data.normal_(std=0.1)
    expected = logits(model)

    merged = packmul.quantize_model(model.merge_and_unload(), "affine8")
    assert not float_matrices(merged)
    assert {"nf4", "affine8"} == {
        format for n, format in formats_of(merged).items() if "proj" in n or "c_" in n
    }
    merged.save_pretrained(tmp_path / "shipped")
    assert (logits(load_exact(tmp_path / "shipped")) - expected).norm() < 0.05 * expected.norm()


def test_it_needs_only_pytorch():
    script = """
import sys, torch, packmul
packmul.quantize_model(torch.nn.Linear(64, 64))
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("kind", "part"), [("llama", "model.layers"), ("llama", "model"), ("mixtral", "model")]
)
def test_a_model_with_one_part_packed_saves_and_reloads(kind, part, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(save_model(kind, tmp_path / "float"))
    packmul.quantize_model(model.get_submodule(part), precision="exact")
    model.save_pretrained(tmp_path / "packed")
    again = load_exact(tmp_path / "packed")
    assert formats_of(again) == formats_of(model) != {}
    assert torch.equal(logits(again), logits(model))


def test_a_merged_adapter_can_be_unmerged_after_packing(tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(load_exact(save_model("llama", tmp_path)), config).eval()
    expected = logits(model)
    model.merge_adapter()
    packmul.quantize_model(model, "affine8", precision="exact")
    model.unmerge_adapter()
    assert torch.equal(logits(model), expected)


def test_assigning_a_state_dict_brings_its_type():
    def make():
        return nn.Sequential(nn.Embedding(40, 64), nn.Linear(64, 64), nn.LayerNorm(64))

    saved = packmul.quantize_model(make().bfloat16()).eval()
    with torch.device("meta"):
        empty = make()
    packmul.quantize_model(empty).eval().load_state_dict(saved.state_dict(), assign=True)
    assert {parameter.dtype for parameter in empty.parameters()} == {torch.bfloat16}
    assert torch.equal(empty(IDS), saved(IDS))


def test_packing_again_keeps_the_saved_precision(tmp_path):
    model = packmul.from_pretrained(save_model("llama", tmp_path / "float"), precision="exact")
    with pytest.warns(UserWarning, match="is now float"):
        model.model.layers[0].mlp.up_proj.weight.data = torch.randn(128, 64)
    packmul.quantize_model(model).save_pretrained(tmp_path / "packed")
    assert packmul.from_pretrained(tmp_path / "packed").lm_head.precision == "exact"
