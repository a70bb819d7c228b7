"""Every architecture that is mapped to MLX's layout, through mlx-lm itself, in both directions."""

import json

import mlx.core as mx
import mlx_lm.utils
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from packmul._cli.main import main
from packmul._files.tools.mlx.config import for_mlx, type_in_mlx
from packmul._files.tools.mlx.models import ALWAYS_TIED, MODELS, NEVER_TIED, WRAPPERS
from shrunk_models import config_for, save_shrunk
from support import CHECKPOINTS
from tiny_models import IDS, config_of, edited, load_exact, logits

BUILT_IN = [kind for kind in (*MODELS, *WRAPPERS) if kind in transformers.CONFIG_MAPPING]
NAMES = [*BUILT_IN, "llama:scaled", "granitemoehybrid:dense"]
DISAGREEING = [kind for kind, model in MODELS.items() if not model.agrees]
OPTIONS = ["--layout", "mlx", "--format", "affine8", "--group-size", 32]


def run(*arguments):
    return main([str(argument) for argument in arguments])


def by_mlx_lm(folder):
    model, _ = mlx_lm.utils.load_model(folder)
    return torch.tensor(np.array(model(mx.array(IDS.numpy())).astype(mx.float32)))


def error(actual, expected):
    """A few tokens may change experts. Eight bits give about 0.01, and a misplaced weight 1."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(0.75)


def write_by_mlx_lm(source, out, tied):
    """What `mlx_lm.convert` does, but for the tokenizer, given the names that it knows."""
    config = config_of(source)
    (source / "config.json").write_text(json.dumps(config | for_mlx(config, tied)))
    model, config = mlx_lm.utils.load_model(source)
    model, config = mlx_lm.utils.quantize_model(model, config, 32, 8)
    mlx_lm.utils.save_model(out, model)
    mlx_lm.utils.save_config(config, out / "config.json")


def save_as_published(name, model, folder):
    """mlx-lm reads some models only as their makers stored them."""
    if name.startswith("qwen3_5_moe"):
        model.save_pretrained(folder, save_original_format=False)
    elif name == "gpt2":
        model.transformer.save_pretrained(folder)
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder)
    elif name == "llama4_text":
        tensors = {f"language_model.{key}": t for key, t in model.state_dict().items()}
        save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("name", NAMES)
def test_mlx_lm_runs_ours(name, tied, tmp_path):
    tie = {"tie_word_embeddings": tied}
    changes = tie | ({"text_config": tie} if name in WRAPPERS else {})
    original = save_shrunk(name, tmp_path / "float", **changes)
    kind = type_in_mlx(config_for(name).to_dict())
    refused = kind in (*DISAGREEING, *(NEVER_TIED if tied else ALWAYS_TIED))
    assert run("quantize", tmp_path / "float", tmp_path / "mlx", *OPTIONS) == refused
    if not refused:
        theirs = by_mlx_lm(tmp_path / "mlx")
        assert error(theirs, logits(original)) < 0.05
        assert error(theirs, logits(load_exact(tmp_path / "mlx"))) < 1e-3


@pytest.mark.parametrize("name", [name for name in NAMES if name != "gpt_oss"])
def test_we_run_mlx_lm_s(name, tmp_path):
    original = save_shrunk(name, tmp_path / "float")
    save_as_published(name, original, tmp_path / "float")
    tied = original.get_output_embeddings().weight is original.get_input_embeddings().weight
    write_by_mlx_lm(tmp_path / "float", tmp_path / "mlx", tied)
    ours = logits(load_exact(tmp_path / "mlx"))
    assert error(ours, logits(original)) < 0.05
    assert (error(ours, by_mlx_lm(tmp_path / "mlx")) < 1e-3) == (name not in DISAGREEING)
    assert run("convert", tmp_path / "mlx", tmp_path / "ours", "--layout", "packmul") == 0
    assert error(logits(load_exact(tmp_path / "ours")), ours) < 1e-5


def test_we_run_mlx_lm_s_gpt_oss(tmp_path):
    source = edited(CHECKPOINTS / "gptoss-mxfp4", tmp_path / "source")
    write_by_mlx_lm(source, tmp_path / "mlx", tied=False)
    expected = logits(load_exact(CHECKPOINTS / "gptoss-mxfp4"))
    assert error(logits(load_exact(tmp_path / "mlx")), expected) < 0.05


@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5"])
def test_norms_that_gain_one_in_bfloat16(name, tmp_path):
    original = save_shrunk(name, tmp_path / "float")
    expected = logits(original)
    original.bfloat16().save_pretrained(tmp_path / "float")
    assert run("quantize", tmp_path / "float", tmp_path / "mlx", *OPTIONS) == 0
    assert error(by_mlx_lm(tmp_path / "mlx"), expected) < 0.1
    assert error(logits(load_exact(tmp_path / "mlx")), expected) < 0.1
