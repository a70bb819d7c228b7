"""Quantizing Transformers models as they load, and saving them."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import packmul
from support import DATA, assert_same_tensors
from tiny_models import (
    IDS,
    assert_expected_logits,
    config_of,
    edited,
    float_matrices,
    formats_of,
    load_exact,
    logits,
    save_model,
    tensors_of,
)

KINDS = ["llama", "tied", "ragged", "gemma", "olmo", "gpt2"]
pytestmark = pytest.mark.filterwarnings("error:packmul")


def simulated(folder, format):
    """The float model with the values that `format` should give it, made without the loader."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    head = model.get_output_embeddings()
    for name, weight in model.named_parameters():
        module = model.get_submodule(name.rpartition(".")[0])
        if weight.ndim == 2:
            wide = module is head or isinstance(module, torch.nn.Embedding)
            axis = 0 if type(module).__name__ == "Conv1D" else 1
            weight.data = packmul.fake_quantize(
                weight.data, "affine8" if wide else format, axis=axis
            )
    return model


@pytest.mark.parametrize("format", ["affine4", "nf4"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_matrix_is_packed_and_means_the_same(kind, format, tmp_path):
    folder = save_model(kind, tmp_path)
    model = load_exact(folder, format)
    assert not float_matrices(model)
    torch.testing.assert_close(logits(model), logits(simulated(folder, format)), rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_all_ways_of_quantizing_agree_and_reload(kind, tmp_path, cli):
    source = save_model(kind, tmp_path / "float", torch.bfloat16, max_shard_size="40KB")
    model = packmul.from_pretrained(source, "nf4", double_quant=True)
    expected = logits(model)
    assert expected.dtype == torch.bfloat16
    config = packmul.PackmulConfig("nf4", double_quant=True)
    auto = transformers.AutoModelForCausalLM.from_pretrained
    assert torch.equal(logits(auto(source, quantization_config=config)), expected)

    model.save_pretrained(tmp_path / "saved", max_shard_size="20KB")
    options = ("--format", "nf4", "--method", "bitsandbytes", "--double-quant")
    cli("quantize", source, tmp_path / "written", *options)
    assert_same_tensors(tensors_of(tmp_path / "saved"), tensors_of(tmp_path / "written"))
    for folder in ("saved", "written"):
        assert config_of(tmp_path / folder)["quantization_config"]["format_version"] == 1
        assert torch.equal(logits(packmul.from_pretrained(tmp_path / folder)), expected)
        reloaded, info = auto(tmp_path / folder, output_loading_info=True)
        assert not any(info.values())
        assert torch.equal(logits(reloaded), expected)


def test_codes_beyond_a_shard_wait_in_a_file_while_saving(tmp_path, monkeypatch):
    model = packmul.from_pretrained(save_model("tied", tmp_path / "float"))
    mapped, memmap = [], np.memmap
    monkeypatch.setattr(np, "memmap", lambda *a, **k: mapped.append(memmap(*a, **k)) or mapped[-1])
    model.save_pretrained(tmp_path / "whole")
    assert not mapped
    monkeypatch.setattr("packmul._hf.saving.SHARD_BYTES", 10_000)
    model.save_pretrained(tmp_path / "spilled")
    stored = tensors_of(tmp_path / "whole")
    codes = sum(tensor.nbytes for name, tensor in stored.items() if f"{name}.spec" in stored)
    assert 0 <= codes - mapped[0].nbytes <= 10_000 < codes
    assert_same_tensors(tensors_of(tmp_path / "spilled"), tensors_of(tmp_path / "whole"))


@pytest.mark.parametrize("kind", ["tied", "gpt2"])
def test_tied_weights_share_one_copy(kind, tmp_path):
    model = packmul.from_pretrained(save_model(kind, tmp_path / "float"), skip=["*.0.mlp.*"])
    model.save_pretrained(tmp_path / "saved")
    assert not [name for name in tensors_of(tmp_path / "saved") if "lm_head" in name]
    copies = (copy.deepcopy(model), pickle.loads(pickle.dumps(model)))
    for each in (model, packmul.from_pretrained(tmp_path / "saved"), *copies):
        each.tie_weights()
        assert each.get_input_embeddings().weight is each.lm_head.weight
        assert each.lm_head.quantized.format == "affine8"
        assert torch.equal(logits(each), logits(model))


def test_a_tie_that_the_files_contradict_is_not_made(tmp_path):
    source = save_model("llama", tmp_path / "untied")
    folder = edited(source, tmp_path / "tied", config=lambda c: c.update(tie_word_embeddings=True))
    assert torch.equal(logits(load_exact(folder)), logits(load_exact(source)))


def test_patterns(tmp_path):
    folder = save_model("tied", tmp_path)
    overrides = {"*.down_proj": "affine6", "*.up_proj": {"format": "mxfp4", "group_size": 16}}
    model = packmul.from_pretrained(folder, skip=["*.1.self_attn.q_proj"], overrides=overrides)
    formats = formats_of(model)
    assert "model.layers.1.self_attn.q_proj" not in formats
    assert formats["model.layers.0.self_attn.q_proj"] == "affine4"
    assert formats["model.layers.1.mlp.down_proj"] == "affine6"
    assert model.model.layers[0].mlp.up_proj.quantized.group_size == 16
    assert formats["lm_head"] == formats["model.embed_tokens"] == "affine8"

    for options in ({"skip": "lm_head"}, {"embedding_format": None}):
        model = packmul.from_pretrained(folder, **options)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert model.lm_head.weight.dtype == torch.float32

    with pytest.raises(ValueError, match=r"'\*.dwon_proj' matches no module.*'\*.down_proj'"):
        packmul.from_pretrained(folder, skip=["*.dwon_proj"])
    with pytest.raises(ValueError, match=r"'model.layers.1' matches no.*'model.layers.1.\*'"):
        packmul.from_pretrained(folder, overrides={"model.layers.1": "nf4"})


def test_precision_follows_the_mode_unless_it_is_given(tmp_path):
    folder = save_model("llama", tmp_path)
    exact, fast = (logits(packmul.from_pretrained(folder, precision=p)) for p in ("exact", "fast"))
    assert 0 < (exact - fast).norm() < 0.05 * exact.norm()
    model = packmul.from_pretrained(folder)
    assert torch.equal(logits(model), fast)
    assert torch.equal(logits(model.train()), exact)
    assert torch.equal(logits(packmul.from_pretrained(folder, precision="fast").train()), fast)


def test_state_dict_and_casts_keep_codes_and_scales(tmp_path):
    model = packmul.from_pretrained(save_model("tied", tmp_path / "a", torch.bfloat16))
    other = packmul.from_pretrained(save_model("tied", tmp_path / "b", torch.bfloat16, 1), "nf4")
    expected = logits(model)
    assert not torch.equal(logits(other), expected)
    other.load_state_dict(model.state_dict())
    assert other.lm_head.weight is other.model.embed_tokens.weight
    assert torch.equal(logits(other), expected)

    before = model.lm_head.quantized.scales()
    assert logits(model.to(torch.float16)).dtype == torch.float16
    assert torch.equal(model.lm_head.quantized.scales(), before)


@pytest.mark.parametrize("kind", ["tied", "gemma", "gpt2"])
def test_dequantizing_gives_an_ordinary_model(kind, tmp_path):
    source = save_model(kind, tmp_path / "float", torch.bfloat16)
    packmul.from_pretrained(source).save_pretrained(tmp_path / "packed")
    expected = simulated(source, "affine4")
    for i, model in enumerate((
        packmul.from_pretrained(source, dequantize=True),
        packmul.from_pretrained(tmp_path / "packed", dequantize=True),
        packmul.from_pretrained(tmp_path / "packed").dequantize(),
    )):  # fmt: skip
        assert [type(m) for m in model.modules()] == [type(m) for m in expected.modules()]
        assert model.lm_head.weight is model.get_input_embeddings().weight
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
        model.float().save_pretrained(tmp_path / str(i))
        assert "quantization_config" not in config_of(tmp_path / str(i))
        reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / str(i))
        torch.testing.assert_close(reloaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_generate_with_a_cache_matches_whole_passes(tmp_path):
    model = load_exact(save_model("gpt2", tmp_path))
    tokens = model.generate(IDS[:1, :4], max_new_tokens=8, min_new_tokens=8, do_sample=False)
    scores = logits(model, tokens)[0, 3:-1].index_fill(1, torch.tensor([2]), -torch.inf)
    assert torch.equal(scores.argmax(-1), tokens[0, 4:])


@pytest.mark.parametrize("format", ["affine4", "mxfp4"])
def test_a_nan_weight_is_named(format, tmp_path):
    def spoil(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = np.nan

    folder = edited(save_model("llama", tmp_path / "good"), tmp_path / "bad", spoil)
    with pytest.raises(ValueError, match=r"layers.1.mlp.up_proj.weight: .*NaN.* \[3, 5\]"):
        packmul.from_pretrained(folder, format)


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_options_given_to_transformers_apply_to_a_packed_checkpoint():
    def load(**options):
        config = packmul.PackmulConfig(**options)
        return transformers.AutoModelForCausalLM.from_pretrained(
            DATA / "releases/v1", quantization_config=config
        )

    assert load(precision="exact").lm_head.precision == "exact"
    assert not formats_of(load(dequantize=True))


def test_a_model_packed_after_training_saves_and_reloads(tmp_path):
    def trained(*formats):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            save_model("tied", tmp_path / "float")
        )
        return packmul.nn.pack_fake_quantized(packmul.nn.add_fake_quantization(model, *formats))

    model = trained("int4")
    model.save_pretrained(tmp_path / "packed")
    assert torch.equal(logits(load_exact(tmp_path / "packed")), logits(model))
    with pytest.raises(ValueError, match="can't record fake quantization"):
        trained("int4", "int8").save_pretrained(tmp_path / "inputs")


def test_a_quantized_checkpoint_takes_no_other_format():
    with pytest.raises(ValueError, match="already quantized"):
        packmul.from_pretrained(DATA / "checkpoints/llama-mlx-4bit", "nf4")


@pytest.mark.parametrize(
    "folder", sorted((DATA / "releases").glob("*")), ids=lambda path: path.name
)
def test_checkpoints_of_every_release_open(folder):
    assert_expected_logits(load_exact(folder), folder)


def test_transformers_needs_only_import_packmul_and_fails_without_it():
    script = f"""
import sys
if sys.argv[1] == "with":
    import packmul
    assert "torch" not in sys.modules
from transformers import AutoModelForCausalLM
print(type(AutoModelForCausalLM.from_pretrained({str(DATA / "releases/v1")!r}).lm_head))
"""
    runs = [
        subprocess.run([sys.executable, "-c", script, how], capture_output=True, text=True)
        for how in ("with", "without")
    ]
    assert "packmul" in runs[0].stdout, runs[0].stderr
    assert runs[1].returncode != 0
    assert "mismatch" in runs[1].stderr.lower()
