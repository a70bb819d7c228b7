"""Large weights go through in slabs, which must never show in the result."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import packmul
from packmul import _rows
from packmul._files import slabs, stores
from support import CHECKPOINTS, assert_same_tensors
from tiny_models import config_of, edited, load_exact, save_model, tensors_of

FLOAT = CHECKPOINTS / "llama-float"
EXPERTS = CHECKPOINTS / "qwen3moe-float"


@pytest.fixture
def small_slabs(monkeypatch):
    """Calling it makes slabs tiny, and gives a list of the weights that are then cut."""

    def shrink():
        cuts, cut = [], slabs.cut
        monkeypatch.setattr(slabs, "SLAB_ELEMENTS", 3000)
        monkeypatch.setattr(stores, "_LARGEST_COPIED", 1000)
        monkeypatch.setattr(slabs, "cut", lambda shape: cuts.append(cut(shape)) or cuts[-1])
        return cuts

    return shrink


@pytest.mark.parametrize(
    ("source", "arguments"),
    [
        (FLOAT, "quantize --format affine3 --method mlx"),
        (FLOAT, "quantize --format nf4 --layout bitsandbytes --method bitsandbytes"),
        (FLOAT, "quantize --format nf4 --double-quant"),
        (FLOAT, "quantize --layout metal --method metal"),
        (EXPERTS, "quantize --method search"),
        (EXPERTS, "quantize --format nvfp4"),
        (EXPERTS, "quantize --format mxfp4 --layout mlx"),
        (EXPERTS, "quantize --layout bitsandbytes"),
        (CHECKPOINTS / "llama-mlx-4bit", "convert --layout packmul"),
        (CHECKPOINTS / "llama-mlx-4bit", "convert --layout bitsandbytes --requantize"),
        (CHECKPOINTS / "llama-metal-4bit", "convert --layout float"),
        (CHECKPOINTS / "gptoss-mxfp4", "convert --layout float"),
        (CHECKPOINTS / "gptoss-mxfp4", "convert --layout mlx"),
        (CHECKPOINTS.parent / "releases/v1", "convert --layout packmul"),
        (CHECKPOINTS.parent / "releases/v1-experts", "convert --layout float"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_commands_write_the_same_files(source, arguments, small_slabs, cli, tmp_path):
    command, *options = arguments.split()
    report = cli(command, source, tmp_path / "whole", *options)
    listing = cli("inspect", tmp_path / "whole")
    cuts = small_slabs()
    assert cli(command, source, tmp_path / "cut", *options) == report.replace("whole,", "cut,")
    assert max(map(len, cuts)) > 1
    cut, whole = tensors_of(tmp_path / "cut"), tensors_of(tmp_path / "whole")
    for name in [name for name in whole if name.endswith("_proj.tensor_range")]:
        np.testing.assert_array_max_ulp(cut.pop(name), whole.pop(name), 1)
    assert_same_tensors(cut, whole)
    assert config_of(tmp_path / "cut") == config_of(tmp_path / "whole")
    assert cli("inspect", tmp_path / "cut") == listing


@pytest.mark.parametrize(
    "name", ["qwen3moe-float", "llama-mlx-4bit", "gptoss-mxfp4", "../releases/v1"]
)
def test_models_load_the_same(name, small_slabs):
    expected = load_exact(CHECKPOINTS / name)
    cuts = small_slabs()
    torch.testing.assert_close(
        load_exact(CHECKPOINTS / name).state_dict(), expected.state_dict(), rtol=0, atol=0
    )
    assert max(map(len, cuts)) > 1


def test_experts_read_one_by_one_are_those_that_transformers_fuses(tmp_path, small_slabs):
    source = save_model("mixtral", tmp_path)
    fused = transformers.AutoModelForCausalLM.from_pretrained(source).model.layers[1].mlp.experts
    cuts = small_slabs()
    packed = packmul.from_pretrained(source).model.layers[1].mlp.experts
    assert max(map(len, cuts)) == 4
    for name in ("gate_up_proj", "down_proj"):
        expected = packmul.quantize(getattr(fused, name), "affine4")
        assert torch.equal(getattr(packed, name).packed, expected._storage)


def test_damage_is_found_in_any_slab(small_slabs, cli, tmp_path):
    name = "model.layers.1.mlp.down_proj"

    def spoil(tensors):
        tensors[f"{name}.weight"][100, 7] = np.nan

    def lengthen(tensors):
        tensors[f"{name}.scales"] = np.tile(tensors[f"{name}.scales"], (2, 1))

    small_slabs()
    nan = edited(FLOAT, tmp_path / "nan", spoil)
    message = cli("quantize", nan, tmp_path / "out", "--method", "mlx", fails=True)
    assert f"{name}.weight[96:112]: quantize: affine4 can't hold the NaN at index [4, 7]" in message
    long = edited(CHECKPOINTS / "llama-mlx-4bit", tmp_path / "long", lengthen)
    assert name in cli("inspect", long, fails=True)


def test_experts_as_large_as_mixtral_s_are_joined():
    """They were refused, as if an empty stack of them had been read from a file."""
    expert = packmul.quantize(np.ones((1, 8208, 8192), np.float16), "affine1")
    assert _rows.concatenate([expert, expert], 2).shape == (2, 8208, 8192)


PEAK = """
import re, sys
import packmul

def anonymous():
    return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10

def watched(function):
    def call(*arguments):
        result = function(*arguments)
        seen.append(anonymous())  # while a weight's floats and its packed form both exist
        return result
    return call

packmul.from_pretrained(sys.argv[1])  # a tiny one, to import everything
seen = [anonymous()]
for name in ("quantize", "concatenate", "stack"):
    setattr(packmul._core, name, watched(getattr(packmul._core, name)))
model = packmul.from_pretrained(sys.argv[2])
held = sum(getattr(each, "packed", each).nbytes for each in model.parameters())
print(max(seen) - seen[0], held)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_loading_needs_room_for_the_packed_model_and_a_few_floats(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "vocab_size": 96, "head_dim": 16}
    config = transformers.MixtralConfig(**sizes, num_hidden_layers=8, dtype="float32")
    with torch.device("meta"):
        model = transformers.MixtralForCausalLM(config)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.fill_(1)
    model.save_pretrained(tmp_path)
    command = [sys.executable, "-c", PEAK, save_model("mixtral", tmp_path / "tiny"), tmp_path]
    peak, packed = map(int, subprocess.check_output(command).split())
    largest = max(parameter.nbytes for parameter in model.parameters())
    assert packed < peak < packed + 4 * largest < sum(p.nbytes for p in model.parameters()) / 2
