"""Train, merge, quantize, ship: `quantize` packs what is in float and leaves the rest alone."""

import peft
import pytest
import torch

import packmul
from support import CHECKPOINTS, assert_same_bits
from tiny_models import add_tokenizer, formats_of, load_exact, logits, save_model, tensors_of

QUERY, KEY = (f"model.layers.0.self_attn.{name}_proj" for name in "qk")


def save_merged(kind, folder, targets):
    base = packmul.from_pretrained(save_model(kind, folder.with_name("float")), "nf4")
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    peft.get_peft_model(base, config).merge_and_unload().save_pretrained(folder)
    return folder


@pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|tie)")
@pytest.mark.parametrize(
    ("kind", "targets"),
    [("llama", ["q_proj"]), ("tied", ["q_proj", "lm_head"]), ("gpt2", ["c_attn"])],
)
def test_merged_layers_are_packed_and_the_others_keep_their_codes(kind, targets, tmp_path, cli):
    merged = save_merged(kind, tmp_path / "merged", targets)
    cli("quantize", merged, tmp_path / "shipped", "--format", "affine8")
    written = tensors_of(tmp_path / "shipped")
    for name, tensor in tensors_of(merged).items():
        if not name.endswith(tuple(f"{target}.weight" for target in targets)):
            assert_same_bits(written[name], tensor, name)
    before, after = load_exact(merged), load_exact(tmp_path / "shipped")
    new = {name: f for name, f in formats_of(after).items() if name not in formats_of(before)}
    assert {(name.rpartition(".")[2], f) for name, f in new.items()} == {
        (target, "affine8") for target in targets
    }
    torch.testing.assert_close(logits(after), logits(before), rtol=0, atol=0.1)
    assert "already quantized" in cli("quantize", tmp_path / "shipped", tmp_path / "x", fails=True)


def test_merged_layers_are_calibrated(tmp_path, cli):
    merged = add_tokenizer(save_merged("llama", tmp_path / "merged", ["q_proj"]))
    (tmp_path / "text.txt").write_text(" ".join(f"w{i * 7 % 96}" for i in range(300)))
    report = cli("quantize", merged, tmp_path / "out", "--calibrate", tmp_path / "text.txt")
    assert "without calibration" not in report
    formats = formats_of(load_exact(tmp_path / "out"))
    assert (formats[QUERY], formats[KEY]) == ("affine4", "nf4")


def test_a_layout_that_cannot_hold_the_packed_layers_refuses(tmp_path, cli):
    merged = save_merged("llama", tmp_path / "merged", ["q_proj"])
    assert "not nf4" in cli("quantize", merged, tmp_path / "out", "--layout", "mlx", fails=True)


def test_what_another_tool_left_in_float_is_packed(tmp_path, cli):
    cli("quantize", CHECKPOINTS / "gptoss-mxfp4", tmp_path)
    model = load_exact(tmp_path)
    assert formats_of(model)[QUERY] == "affine4"
    assert model.model.layers[0].mlp.experts.down_proj.quantized().format == "mxfp4"


def test_a_merged_model_samples_its_own_text_for_calibration(tmp_path, cli):
    merged = add_tokenizer(save_merged("llama", tmp_path / "merged", ["q_proj"]))
    said = cli("quantize", merged, tmp_path / "out", "--calibrate", "--calibration-tokens", 128)
    assert "sampled text" in said
    assert formats_of(load_exact(tmp_path / "out"))[QUERY] == "affine4"
