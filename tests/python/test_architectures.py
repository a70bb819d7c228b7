"""The decoder against Transformers, on the decoded weights."""

import json

import numpy as np
import pytest
import torch
import transformers

import packmul
from decoder_models import KINDS, random_ids, save
from packmul._blueprints.architectures import ARCHITECTURES
from packmul._blueprints.blueprint import Blueprint
from support import CHECKPOINTS
from tiny_models import config_of, edited, load_exact, logits


def expected_logits(folder, ids):
    # The default attention leaves out Gemma 2's cap.
    model = load_exact(folder, dequantize=True, attn_implementation="eager").float()
    return logits(model, torch.tensor([ids]))[0].numpy()


def assert_agrees(folder, ids, reference=None):
    actual = packmul.LanguageModel(folder, precision="exact").logits(ids)
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected_logits(reference or folder, ids), rtol=0, atol=2e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_logits_agree_with_transformers(kind, tmp_path, cli):
    packed = tmp_path / "packed"
    cli("quantize", save(kind, tmp_path / "float"), packed)
    for length in (1, 23, 600):
        assert_agrees(packed, random_ids(length))

    ids = random_ids(300)
    fast, expected = packmul.LanguageModel(packed).logits(ids), expected_logits(packed, ids)
    errors = np.linalg.norm(fast - expected, axis=1) / np.linalg.norm(expected, axis=1)
    # The median, since a router that is near a tie can send a token elsewhere.
    assert 1e-4 < np.median(errors) < 0.05
    assert np.array_equal(packmul.LanguageModel(tmp_path / "float").logits(ids), fast)


@pytest.mark.parametrize("kind", ["llama-biases", "llama-ragged", "mixtral", "gpt-oss", "gpt2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_float_layers_among_packed_ones(kind, dtype, tmp_path, cli):
    source = save(kind, tmp_path / "float", dtype)
    options = ("--skip", "*.0.*", "*.2.mlp*", "--embedding-format", "float")
    cli("quantize", source, tmp_path / "packed", *options)
    assert_agrees(tmp_path / "packed", random_ids(40))


def test_every_format_in_one_model(tmp_path, cli):
    source = save("llama", tmp_path / "float", num_hidden_layers=7)
    names = [f"*.{i}.*.{n}_proj" for i in range(7) for n in ("q", "k", "v", "o", "gate", "up")]
    assert len(names) >= len(packmul.formats())
    overrides = [f"--override={n}={f}" for n, f in zip(names, packmul.formats(), strict=False)]
    cli("quantize", source, tmp_path / "packed", "--format", "nf4", "--double-quant", *overrides)
    ids = random_ids(40)
    assert_agrees(tmp_path / "packed", ids)
    fast = packmul.LanguageModel(tmp_path / "packed").logits(ids)
    expected = expected_logits(tmp_path / "packed", ids)
    assert np.linalg.norm(fast - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "folder",
    [f for f in sorted(CHECKPOINTS.iterdir()) if f.is_dir() and "float" not in f.name],
    ids=lambda f: f.name,
)
def test_other_tools_checkpoints(folder):
    assert_agrees(folder, [i % 90 for i in random_ids(20)])


def test_the_text_model_of_gemma_3_with_vision(tmp_path, cli):
    text = save("gemma3", tmp_path / "text")

    def nest_tensors(tensors):
        for name in list(tensors):
            tensors[f"language_model.{name}"] = tensors.pop(name)
        tensors["vision_tower.head.weight"] = np.ones((32, 32), np.float32)

    def nest_config(config):
        config.update(text_config=dict(config), model_type="gemma3", architectures=["Gemma3Other"])

    whole = edited(text, tmp_path / "whole", nest_tensors, nest_config)
    ids = random_ids(30)
    expected = packmul.LanguageModel(text).logits(ids)
    assert np.array_equal(packmul.LanguageModel(whole).logits(ids), expected)


def blueprint_fields(config):
    blueprint = Blueprint(config)
    tied = blueprint.config.flag("tie_word_embeddings")
    return blueprint.model, blueprint.layers, blueprint.context, tied


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_what_a_config_leaves_out_is_as_in_transformers(model_type):
    full = transformers.AutoConfig.for_model(model_type).to_dict()
    assert blueprint_fields({"model_type": model_type}) == blueprint_fields(full)
    assert Blueprint({"model_type": model_type}).config.get("eos_token_id") == full["eos_token_id"]


FACTORS = {"short_factor": [1.0] * 48, "long_factor": [2.0] * 48}


@pytest.mark.parametrize(
    "old",
    [
        {
            "model_type": "llama",
            "rope_theta": 5e5,
            "rope_scaling": {"type": "linear", "factor": 2.0},
        },
        {"model_type": "qwen2", "rope_scaling": {"type": "yarn", "factor": 4.0}},
        {"model_type": "qwen2", "sliding_window": 100, "max_window_layers": 3},
        {"model_type": "gemma3_text", "rope_local_base_freq": 77.0, "sliding_window_pattern": 3},
        {
            "model_type": "phi3",
            "max_position_embeddings": 9000,
            "rope_scaling": {"type": "longrope", **FACTORS},
        },
    ],
    ids=lambda old: old["model_type"],
)
def test_configs_from_before_transformers_5(old):
    new = transformers.AutoConfig.for_model(**json.loads(json.dumps(old))).to_dict()
    assert blueprint_fields(old) == blueprint_fields(new)
    older = json.loads(json.dumps(old).replace("longrope", "su"))
    assert blueprint_fields(older) == blueprint_fields(new)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("llama", {"model_type": "olmo"}, "does not implement model_type = 'olmo'"),
        ("llama", {"architectures": ["LlamaModel"]}, "does not implement architectures"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type = 'dynamic'"),
        ("llama", {"rope_scaling": {"mrope_section": [2, 6]}}, "RoPE's mrope_section"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ("llama", {"hidden_act": "xielu"}, "hidden_act = 'xielu'"),
        ("llama", {"sliding_window": 5}, "sliding_window = 5"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"num_key_value_heads": 4}, "qkv has 128 outputs, but must have 192"),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads must be from 1"),
        ("llama", {"rms_norm_eps": "small"}, "rms_norm_eps must be a number"),
        ("llama", {"rope_scaling": {"rope_theta": 10**400}}, "rope_theta must be from 0"),
        ("llama", {"num_hidden_layers": 4}, r"lacks 9 weights, such as model\.layers\.3\."),
        ("llama", {"num_hidden_layers": 2}, r"has model\.layers\.2\..*no place"),
        ("llama-biases", {"mlp_bias": False}, r"has model\.layers\.0\.mlp\.down_proj\.bias"),
        ("smollm", {"tie_word_embeddings": False}, "lacks 1 weights, such as lm_head.weight"),
        ("qwen2", {"layer_types": ["chunked_attention"] * 3}, "layer_types"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"attn_logit_softcapping": 5.0}, "attn_logit_softcapping"),
        ("mixtral", {"num_experts_per_tok": 6}, "active experts must be from 1 to 5, not 6"),
        ("phi3-longrope", {"partial_rotary_factor": None, "head_dim": 8}, "qkv has"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"n_positions": 2000}, "table of positions"),
    ],
    ids=str,
)
def test_a_setting_is_refused_by_name(kind, change, message, tmp_path):
    folder = save(kind, tmp_path)
    (folder / "config.json").write_text(json.dumps(config_of(folder) | change))
    with pytest.raises(ValueError, match=message):
        packmul.LanguageModel(folder)
