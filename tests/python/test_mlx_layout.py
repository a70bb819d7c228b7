"""What mlx-lm does to an architecture's tensors is done and undone. tests/peers runs mlx-lm."""

import numpy as np
import pytest
import torch
import transformers

import packmul
from shrunk_models import save_shrunk
from support import CHECKPOINTS, assert_same_bits, assert_same_tensors
from tiny_models import config_of, edited, load_exact, logits, save_model, tensors_of

OPTIONS = ("--format", "affine8", "--group-size", 32, "--embedding-format", "affine8")
LAYER = "model.layers.0"
# Some tensors as mlx-lm 0.32 stores them.
SHAPES = {
    "lfm2": {f"{LAYER}.conv.conv.weight": (64, 3, 1)},
    "gpt_neox": {"model.h.0.mlp.dense_h_to_4h.scales": (256, 2), "model.embed_out.scales": (96, 1)},
    "granitemoe": {
        f"{LAYER}.block_sparse_moe.switch_mlp.up_proj.scales": (4, 128, 2),
        f"{LAYER}.block_sparse_moe.router.layer.weight": (4, 64),
    },
    "granitemoehybrid:dense": {f"{LAYER}.mlp.gate_proj.scales": (64, 2)},
    "llama4_text": {f"language_model.{LAYER}.feed_forward.experts.up_proj.scales": (4, 128, 2)},
    "qwen3_5_moe": {f"language_model.{LAYER}.linear_attn.conv1d.weight": (256, 4, 1)},
    "gemma3": {f"language_model.{LAYER}.mlp.up_proj.scales": (128, 2)},
}


def assert_near(actual, expected, share):
    """A few tokens may change experts."""
    assert ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(0.75) < share


@pytest.mark.parametrize("name", SHAPES)
def test_there_and_back(name, tmp_path, cli):
    original = save_shrunk(name, tmp_path / "float")
    cli("quantize", tmp_path / "float", tmp_path / "mlx", "--layout", "mlx", *OPTIONS)
    written = tensors_of(tmp_path / "mlx")
    assert {key: written[key].shape for key in SHAPES[name]} == SHAPES[name]
    opened = logits(load_exact(tmp_path / "mlx"))
    assert_near(opened, logits(original), 0.05)

    cli("convert", tmp_path / "mlx", tmp_path / "ours", "--layout", "packmul")
    assert torch.equal(logits(load_exact(tmp_path / "ours")), opened)
    cli("convert", tmp_path / "ours", tmp_path / "again", "--layout", "mlx")
    if name == "gemma3":  # which is now a gemma3_text
        written = {key.removeprefix("language_model."): t for key, t in written.items()}
    assert_same_tensors(tensors_of(tmp_path / "again"), written)


def test_norms_gain_one_where_convolutions_are_turned(tmp_path, cli):
    save_shrunk("qwen3_next", tmp_path / "float")
    cli("quantize", tmp_path / "float", tmp_path / "mlx", "--layout", "mlx", *OPTIONS)
    floats, written = tensors_of(tmp_path / "float"), tensors_of(tmp_path / "mlx")
    vectors = [name for name in floats if name.endswith("norm.weight")]
    for name in vectors:
        assert_same_bits(written[name], floats[name] + (".linear_attn." not in name), name)

    # mlx-lm also reads files in which neither has been done.
    plain = {name: floats[name] for name in (*vectors, f"{LAYER}.linear_attn.conv1d.weight")}
    unturned = edited(tmp_path / "mlx", tmp_path / "unturned", lambda t: t.update(plain))
    assert_near(logits(load_exact(unturned)), logits(load_exact(tmp_path / "mlx")), 1e-5)


def test_latent_attention_that_mlx_lm_has_split_by_head(tmp_path, cli):
    save_shrunk("deepseek_v3", tmp_path / "float")
    cli("quantize", tmp_path / "float", tmp_path / "mlx", "--layout", "mlx", *OPTIONS)

    def split(tensors):
        for name in [name for name in tensors if name.endswith("kv_b_proj.weight")]:
            keys, values = np.split(tensors.pop(name).reshape(4, 64, 32), 2, 1)
            for module, half in (("embed_q", keys.mT.copy()), ("unembed_out", values.copy())):
                for part, array in packmul.quantize(half, "affine8", 32).to_tensors("mlx").items():
                    tensors[name.replace("kv_b_proj.weight", f"{module}.{part}")] = array

    theirs = edited(tmp_path / "mlx", tmp_path / "theirs", split)
    assert_near(logits(load_exact(theirs)), logits(load_exact(tmp_path / "mlx")), 0.02)


def test_the_config_has_the_names_that_mlx_lm_reads(tmp_path, cli):
    original = save_shrunk("qwen3_moe", tmp_path / "float")
    cli("quantize", tmp_path / "float", tmp_path / "mlx", "--layout", "mlx", *OPTIONS)
    config = config_of(tmp_path / "mlx")
    assert config["rope_theta"] == original.config.rope_parameters["rope_theta"]
    assert (config["num_experts"], config["head_dim"]) == (4, 16)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("opt", {}, "can't arrange the weights of opt"),
        ("glm", {}, "compute glm differently"),
        ("phi", {"tie_word_embeddings": True}, "phi if its head is tied"),
        ("gemma", {"tie_word_embeddings": False}, "gemma if its head is not tied"),
        ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention"]}, "repeat evenly"),
    ],
)
def test_what_mlx_lm_would_not_run_is_not_written(name, changes, message, tmp_path, cli):
    save_shrunk(name, tmp_path / "float", **changes)
    cli("quantize", tmp_path / "float", tmp_path / "ours")
    for command, source in (("quantize", "float"), ("convert", "ours")):
        error = cli(command, tmp_path / source, tmp_path / "mlx", "--layout", "mlx", fails=True)
        assert message in error
        assert not (tmp_path / "mlx").exists()


def test_another_head_is_not_written(tmp_path, cli):
    source = save_model("llama", tmp_path / "float")
    transformers.AutoModel.from_pretrained(source).save_pretrained(tmp_path / "base")
    error = cli("quantize", tmp_path / "base", tmp_path / "mlx", "--layout", "mlx", fails=True)
    assert "not as LlamaModel" in error


def test_an_unmapped_architecture_opens_only_where_a_model_can_check_it(tmp_path, cli):
    def named(kind):
        changes = {"model_type": kind, "architectures": None}
        return edited(
            CHECKPOINTS / "llama-mlx-4bit", tmp_path / kind, config=lambda c: c.update(changes)
        )

    unknown, altered = named("ministral"), named("falcon_h1")
    for folder in (unknown, altered):
        error = cli("convert", folder, tmp_path / "out", "--layout", "packmul", fails=True)
        assert f"weights of {folder.name}" in error
    assert logits(load_exact(unknown)).isfinite().all()
    with pytest.raises(ValueError, match="rearranges the weights of falcon_h1"):
        packmul.from_pretrained(altered)
