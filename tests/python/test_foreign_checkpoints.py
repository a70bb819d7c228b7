"""Opening, writing and converting other tools' checkpoints."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import save_file

import packmul
from support import CHECKPOINTS, assert_same_bits, assert_same_tensors
from tiny_models import (
    assert_expected_logits,
    config_of,
    edited,
    formats_of,
    load_exact,
    logits,
    save_model,
    tensors_of,
)

FLOAT, MLX, METAL, FP4, NESTED = (
    CHECKPOINTS / f"llama-{name}"
    for name in ("float", "mlx-4bit", "metal-4bit", "bnb-fp4", "bnb-nf4-nested")
)
QUANTIZED = pytest.mark.parametrize("folder", [MLX, METAL, FP4, NESTED], ids=lambda p: p.name)
DOWN = "model.layers.0.mlp.down_proj"
pytestmark = pytest.mark.filterwarnings("error:packmul")


def projections(folder):
    return {name: tensor for name, tensor in tensors_of(folder).items() if "_proj." in name}


@QUANTIZED
def test_opens_packed_and_saves_as_ours(folder, tmp_path):
    model = load_exact(folder)
    assert len(formats_of(model)) == (16 if folder == MLX else 14)
    assert_expected_logits(model, folder)
    model.save_pretrained(tmp_path)
    assert "quantization" not in config_of(tmp_path)
    assert_expected_logits(load_exact(tmp_path), folder)


@QUANTIZED
def test_opens_with_a_weight_split_over_shards(folder, tmp_path):
    tensors = tensors_of(folder)
    weight_map = {
        name: f"model-0000{i % 3 + 1}-of-00003.safetensors" for i, name in enumerate(tensors)
    }
    for file in set(weight_map.values()):
        own = {name: tensors[name] for name in tensors if weight_map[name] == file}
        save_file(own, tmp_path / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": weight_map}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "config.json").write_text(json.dumps(config_of(folder)))
    assert_expected_logits(load_exact(tmp_path), folder)


@QUANTIZED
def test_dequantizes(folder, tmp_path, cli):
    assert_expected_logits(load_exact(folder, dequantize=True), folder)
    model = packmul.from_pretrained(folder, dequantize=True)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    cli("convert", folder, tmp_path, "--layout", "float")
    written = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(written.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("theirs", "options"),
    [(MLX, ["mlx"]), (METAL, ["metal"]), (FP4, ["bitsandbytes", "--format", "fp4"])],
    ids=["mlx", "metal", "bitsandbytes"],
)
def test_quantize_writes_what_the_tool_writes(theirs, options, tmp_path, cli):
    cli("quantize", FLOAT, tmp_path, "--method", options[0], "--layout", *options)
    assert_same_tensors(tensors_of(tmp_path), tensors_of(theirs))
    ours, expected = config_of(tmp_path), config_of(theirs)
    for config in (ours, expected):
        config["quantization_config"].pop("bnb_4bit_compute_dtype", None)
    assert ours == expected


def test_projections_survive_a_tour_of_layouts(tmp_path, cli):
    report = cli("convert", MLX, tmp_path / "metal", "--layout", "metal")
    assert "packs only linear layers):\n  model.embed_tokens.weight" in report
    cli("convert", tmp_path / "metal", tmp_path / "ours", "--layout", "packmul")
    cli("convert", tmp_path / "ours", tmp_path / "mlx", "--layout", "mlx")
    assert_same_tensors(projections(tmp_path / "mlx"), projections(MLX))
    assert torch.equal(*(logits(load_exact(tmp_path / name)) for name in ("metal", "mlx")))

    cli("convert", NESTED, tmp_path / "nested", "--layout", "packmul")
    cli("convert", tmp_path / "nested", tmp_path / "bnb", "--layout", "bitsandbytes")
    assert_same_tensors(tensors_of(tmp_path / "bnb"), tensors_of(NESTED))


def test_mlx_overrides_and_modes(tmp_path, cli):
    overrides = {"*.0.mlp.down_proj": "affine6", "*.q_proj": "mxfp4", "*.k_proj": "mxfp8_e4m3"}
    flags = [part for item in overrides.items() for part in ("--override", "=".join(item))]
    cli("quantize", FLOAT, tmp_path / "ours", "--group-size", 32, "--skip", "lm_head", *flags)
    cli("convert", tmp_path / "ours", tmp_path / "mlx", "--layout", "mlx")
    settings = config_of(tmp_path / "mlx")["quantization"]
    assert settings[DOWN] == {"group_size": 32, "bits": 6, "mode": "affine"}
    assert settings["model.layers.1.self_attn.k_proj"]["mode"] == "mxfp8"

    def abbreviate(config):  # a key left out means MLX's default, not the top-level value
        config["quantization"] |= {"model.embed_tokens": {"bits": 8}, "lm_head": False}
        config["quantization"]["model.layers.1.mlp.down_proj"] = True

    terse = edited(tmp_path / "mlx", tmp_path / "terse", config=abbreviate)
    assert torch.equal(logits(load_exact(terse)), logits(load_exact(tmp_path / "ours")))


@pytest.mark.parametrize("layout", ["mlx", "bitsandbytes"])
def test_gpt2_in_other_layouts(layout, tmp_path, cli):
    source = save_model("gpt2", tmp_path / "float")
    format = "nf4" if layout == "bitsandbytes" else "affine4"
    options = ["--format", format, "--embedding-format", "float", "--skip", "*.0.attn.c_proj"]
    cli("quantize", source, tmp_path / "ours", *options)
    cli("convert", tmp_path / "ours", tmp_path / "theirs", "--layout", layout)
    assert torch.equal(
        logits(load_exact(tmp_path / "theirs")), logits(load_exact(tmp_path / "ours"))
    )
    cli("convert", tmp_path / "theirs", tmp_path / "back", "--layout", "float")
    square = "transformer.h.0.attn.c_proj.weight"
    assert_same_bits(tensors_of(tmp_path / "back")[square], tensors_of(source)[square])
    back = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "back")
    torch.testing.assert_close(
        logits(back), logits(load_exact(tmp_path / "ours")), rtol=0, atol=1e-4
    )


def test_an_impossible_conversion_is_explained_and_requantized_only_when_asked(tmp_path, cli):
    error = cli("convert", NESTED, tmp_path / "out", "--layout", "mlx", fails=True)
    assert f"{DOWN}.weight" in error
    assert "not nf4; --requantize" in error
    assert not list(tmp_path.iterdir())
    report = cli(
        "convert", NESTED, tmp_path / "out", "--layout", "mlx", "--requantize", "--verbose"
    )
    assert report.count("_proj.weight") == 14
    assert set(formats_of(load_exact(tmp_path / "out")).values()) == {"affine4"}

    cli("quantize", FLOAT, tmp_path / "short", "--group-size", 128)
    error = cli("convert", tmp_path / "short", tmp_path / "x", "--layout", "mlx", fails=True)
    assert f"{DOWN}.weight: to_tensors('mlx'): the layout can't hold a short last group" in error

    cli("quantize", FLOAT, tmp_path / "mixed", "--override", "*.v_proj=affine8")
    error = cli("convert", tmp_path / "mixed", tmp_path / "x", "--layout", "metal", fails=True)
    assert "v_proj.weight: the metal layout has one setting" in error


def test_quantize_leaves_in_float_what_the_layout_cannot_shape(tmp_path, cli):
    report = cli("quantize", FLOAT, tmp_path, "--layout", "metal", "--group-size", 128)
    assert "128):\n  model.layers.*.mlp.down_proj.weight" in report
    skipped = config_of(tmp_path)["quantization_config"]["modules_to_not_convert"]
    assert skipped == [DOWN, DOWN.replace("0", "1"), "lm_head"]
    assert "not nf4" in cli(
        "quantize", FLOAT, tmp_path / "x", "--layout", "mlx", "--format", "nf4", fails=True
    )


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "aqlm"}, "aqlm"),
        ({"quant_method": "hqq"}, "hqq"),
        ({"quant_method": "packmul", "format_version": 3}, "format_version 3"),
    ],
)
def test_other_methods_are_refused_by_name(settings, name, tmp_path, cli):
    folder = edited(FLOAT, tmp_path / "m", config=lambda c: c.update(quantization_config=settings))
    with pytest.raises(ValueError, match=name):
        packmul.from_pretrained(folder)
    assert name in cli("inspect", folder, fails=True)


@pytest.mark.parametrize(
    ("folder", "damage", "message"),
    [
        (MLX, lambda t: t.pop(f"{DOWN}.scales"), "'scales' is missing"),
        (MLX, lambda t: t.pop(f"{DOWN}.weight"), "'weight' is missing"),
        (
            METAL,
            lambda t: [t.pop(f"{DOWN}.{n}") for n in ("scales", "qbiases")],
            "scales are missing",
        ),
        (
            METAL,
            lambda t: t.update({f"{DOWN}.qbiases": t[f"{DOWN}.qbiases"][1:]}),
            "must have shape",
        ),
        (FP4, lambda t: t.pop(f"{DOWN}.weight.quant_state.bitsandbytes__fp4"), "is missing"),
        (FP4, lambda t: t.update({f"{DOWN}.weight": np.zeros((5, 1), np.uint8)}), "has 5 bytes"),
        (
            MLX,
            lambda t: t.update({k: v[:64] for k, v in t.items() if DOWN in k}),
            "config makes it",
        ),
        (FP4, lambda t: [t.pop(name) for name in list(t) if DOWN in name], "lacks"),
    ],
)
def test_damage_is_an_error_that_names_the_tensor(folder, damage, message, tmp_path):
    with pytest.raises(ValueError, match=message) as caught:
        packmul.from_pretrained(edited(folder, tmp_path / "damaged", damage))
    assert DOWN in str(caught.value)


def test_a_float_head_is_listed_under_the_name_that_the_model_gives_it(tmp_path, cli):
    cli(
        "quantize",
        save_model("neox", tmp_path / "float"),
        tmp_path / "out",
        "--layout",
        "bitsandbytes",
    )
    assert (
        "lm_head" in (config_of(tmp_path / "out")["quantization_config"]["llm_int8_skip_modules"])
    )
