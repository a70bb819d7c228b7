"""Folders that are not quite what `save_pretrained` writes: each works, or is named."""

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import save_file

import packmul
from packmul._cli.main import main
from tiny_models import IDS, config_of, edited, load_exact, logits, save_model, tensors_of

UP = "model.layers.0.mlp.up_proj"


def renamed(source, folder, rename):
    def change(tensors):
        tensors.update({rename(name): tensors.pop(name) for name in list(tensors)})

    return edited(source, folder, change)


def with_adapter(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(save_model("llama", folder))
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(folder)
    return folder


def test_an_adapter_beside_either_model_is_mentioned(tmp_path, capsys):
    source, out = with_adapter(tmp_path / "source"), with_adapter(tmp_path / "out")
    assert main(["quantize", str(source), str(out), "--overwrite"]) == 0
    said = capsys.readouterr().err
    assert f"left out the adapter in {source}" in said
    assert f"kept the adapter in {out}" in said


def test_files_that_only_look_like_a_model_s_are_kept(tmp_path, cli):
    out = save_model("llama", tmp_path / "out")
    mine = [out / "model-2024-best-of-3.safetensors", out / "mine.tiktoken"]
    for path in mine:
        path.write_text("mine")
    cli("quantize", save_model("llama", tmp_path / "source"), out, "--overwrite")
    assert [path.read_text() for path in mine] == ["mine", "mine"]


def test_the_config_may_name_the_file_of_weights(tmp_path, cli):
    other = save_model("llama", tmp_path / "other", seed=1)
    source = edited(
        save_model("llama", tmp_path / "first"),
        tmp_path / "source",
        config=lambda config: config.update(transformers_weights="tuned.safetensors"),
    )
    save_file(tensors_of(other), source / "tuned.safetensors", {"format": "pt"})
    for folder in (source, other):
        cli("quantize", folder, folder / "packed")
    assert torch.equal(*(logits(load_exact(each / "packed")) for each in (source, other)))


def test_names_from_torch_compile_are_refused(tmp_path, cli):
    source = renamed(save_model("llama", tmp_path / "a"), tmp_path / "b", "_orig_mod.{}".format)
    assert "_orig_mod" in cli("quantize", source, tmp_path / "out", fails=True)


def test_mlx_needs_a_tied_embedding_under_its_own_name(tmp_path, cli):
    source = renamed(
        save_model("tied", tmp_path / "a"),
        tmp_path / "b",
        lambda name: name.replace("model.embed_tokens", "lm_head"),
    )
    assert "tied" in cli("quantize", source, tmp_path / "out", "--layout", "mlx", fails=True)


@pytest.mark.parametrize("extra", [f"{UP}.weight.order", f"{UP}.weight.a.b", f"{UP}.g_idx"])
def test_an_unknown_tensor_beside_a_packed_weight_is_refused(extra, tmp_path, cli):
    cli("quantize", save_model("llama", tmp_path / "float"), tmp_path / "packed")
    folder = edited(
        tmp_path / "packed", tmp_path / "more", lambda t: t.update({extra: np.zeros(3, np.int32)})
    )
    for load in (packmul.from_pretrained, packmul.LanguageModel):
        with pytest.raises(ValueError, match=extra.removeprefix(f"{UP}.")):
            load(folder)


def test_naming_the_same_class_does_not_excuse_a_missing_head(tmp_path, cli):
    cli("quantize", save_model("llama", tmp_path / "float"), tmp_path / "packed")
    folder = edited(
        tmp_path / "packed",
        tmp_path / "headless",
        lambda tensors: [tensors.pop(name) for name in list(tensors) if "lm_head" in name],
    )
    with pytest.raises(ValueError, match=r"lacks .* lm_head"):
        packmul.from_pretrained(folder, model_class=transformers.AutoModelForCausalLM)


def test_experts_of_a_model_with_its_own_code_stay_one_by_one(tmp_path, cli):
    own = {
        "model_type": "my_moe",
        "auto_map": {"AutoModelForCausalLM": "m.My", "AutoConfig": "m.C"},
    }
    source = save_model("mixtral", tmp_path / "float")
    cli(
        "quantize", edited(source, tmp_path / "own", config=lambda c: c.update(own)), tmp_path / "q"
    )
    assert set(tensors_of(source)) <= set(tensors_of(tmp_path / "q"))


def test_bitsandbytes_is_told_of_the_layers_that_t5_keeps_in_float32(tmp_path, cli):
    config = transformers.T5Config(
        vocab_size=96, d_model=64, d_kv=16, d_ff=128, num_layers=1, num_heads=4
    )
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "float")
    cli("quantize", tmp_path / "float", tmp_path / "out", "--layout", "bitsandbytes")
    skipped = config_of(tmp_path / "out")["quantization_config"]["llm_int8_skip_modules"]
    assert "encoder.block.0.layer.1.DenseReluDense.wo" in skipped


def test_a_packed_table_that_the_model_would_not_save_is_saved(tmp_path):
    sides = {"layers": 1, "attention_heads": 4, "ffn_dim": 64}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sides.items()}
    config = transformers.MarianConfig(
        vocab_size=96, d_model=64, pad_token_id=0, decoder_start_token_id=1, **sizes
    )
    model = packmul.quantize_model(transformers.MarianMTModel(config), precision="exact").eval()
    model.save_pretrained(tmp_path)
    outputs = (each(IDS, decoder_input_ids=IDS).logits for each in (model, load_exact(tmp_path)))
    assert torch.equal(*outputs)
