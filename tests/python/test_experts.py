"""Mixture-of-experts models: loading, saving and converting them with their experts packed."""

import copy

import pytest
import torch
import transformers

import packmul
from support import CHECKPOINTS, assert_same_tensors
from tiny_models import (
    IDS,
    assert_expected_logits,
    float_matrices,
    load_exact,
    logits,
    save_model,
    tensors_of,
)

QWEN, GPT_OSS = CHECKPOINTS / "qwen3moe-float", CHECKPOINTS / "gptoss-mxfp4"
pytestmark = pytest.mark.filterwarnings("error:packmul")


@pytest.fixture(params=["qwen3", "mixtral", "gpt_oss"])
def source(request, tmp_path, cli):
    if request.param == "mixtral":
        return save_model("mixtral", tmp_path / "float", torch.bfloat16)
    if request.param == "gpt_oss":
        cli("convert", GPT_OSS, tmp_path / "float", "--layout", "float")
        return tmp_path / "float"
    return QWEN


def expert_bytes(tensors):
    return sum(t.nbytes for name, t in tensors if ".experts." in name and "_bias" not in name)


def test_gpt_oss_runs_from_its_mxfp4_checkpoint(tmp_path, cli):
    model = load_exact(GPT_OSS)
    assert model.model.layers[0].mlp.experts.down_proj.quantized().format == "mxfp4"
    assert_expected_logits(model, GPT_OSS)
    model.save_pretrained(tmp_path / "saved")
    cli("convert", GPT_OSS, tmp_path / "converted", "--layout", "packmul")
    for folder in ("saved", "converted"):
        assert_expected_logits(load_exact(tmp_path / folder), GPT_OSS)
    assert_expected_logits(model.dequantize(), GPT_OSS)


def test_experts_are_packed_and_routers_are_not(source):
    model = load_exact(source)
    floats = float_matrices(model)
    assert floats
    assert all(name.endswith(("gate.weight", "router.weight", "_bias")) for name in floats)

    reference = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    for name, weight in reference.named_parameters():
        if weight.ndim > 1 and name not in floats:
            axis = 1 if reference.config.model_type == "gpt_oss" else -1
            weight.data = packmul.fake_quantize(
                weight.data, "affine4" if "layers" in name else "affine8", axis=axis
            )
    torch.testing.assert_close(logits(model), logits(reference), rtol=0, atol=1e-4)


def test_saving_and_the_command_line_agree(source, tmp_path, cli):
    model = packmul.from_pretrained(source, skip=["*.1.*.experts"])
    model.save_pretrained(tmp_path / "saved")
    cli("quantize", source, tmp_path / "written", "--method", "mlx", "--skip", "*.1.*.experts")
    for folder in ("saved", "written"):
        again, info = packmul.from_pretrained(tmp_path / folder, output_loading_info=True)
        assert not any(info.values())
        assert torch.equal(logits(again), logits(model))
    assert torch.equal(logits(copy.deepcopy(model)), logits(model))


def test_four_bit_experts_take_under_a_third_of_bfloat16(tmp_path, cli):
    source = save_model("mixtral", tmp_path / "float", torch.bfloat16)
    before = expert_bytes(tensors_of(source).items())
    cli("quantize", source, tmp_path / "packed")
    assert expert_bytes(tensors_of(tmp_path / "packed").items()) < 0.3 * before
    assert expert_bytes(packmul.from_pretrained(source).named_parameters()) < 0.3 * before


@pytest.mark.parametrize("kind", ["qwen3", "mixtral"])
def test_mlx_s_stacked_experts(kind, tmp_path, cli):
    source = QWEN if kind == "qwen3" else save_model(kind, tmp_path / "float")
    options = ["--embedding-format", "affine4", "--group-size", 32, "--skip", "*.1.*.experts"]
    cli("quantize", source, tmp_path / "ours", "--method", "mlx", *options)
    cli("convert", tmp_path / "ours", tmp_path / "mlx", "--layout", "mlx")
    block = "model.layers.0." + ("mlp" if kind == "qwen3" else "block_sparse_moe")
    up = tensors_of(source)[f"{block}.experts.2.{'up_proj' if kind == 'qwen3' else 'w3'}.weight"]
    stacked = {
        n: tensors_of(tmp_path / "mlx")[f"{block}.switch_mlp.up_proj.{n}"][2]
        for n in ("weight", "scales", "biases")
    }
    assert_same_tensors(stacked, packmul.quantize(up, "affine4", 32).to_tensors("mlx"))
    assert torch.equal(logits(load_exact(tmp_path / "mlx")), logits(load_exact(tmp_path / "ours")))


def test_layouts_that_pack_no_experts_say_so(tmp_path, cli):
    report = cli("quantize", QWEN, tmp_path, "--layout", "bitsandbytes")
    assert "packs only linear layers):\n  model.layers.*.mlp.experts.gate_up_proj" in report
    assert logits(load_exact(tmp_path)).isfinite().all()


def test_experts_compile_whole_and_check_their_indices():
    experts = load_exact(GPT_OSS).model.layers[0].mlp.experts
    arguments = torch.randn(12, 64), IDS.T % 4, torch.rand(12, 2)
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*arguments), experts(*arguments))
    with pytest.raises(RuntimeError, match="index 4 is out of bounds"):
        experts(arguments[0], torch.full((12, 2), 4), arguments[2])


def test_patterns_reach_each_projection_but_no_router(source, tmp_path, cli):
    overrides = {"*.mlp.experts.down_proj": "affine6", "model.layers.*": "nf4"}
    flags = [f"--override={pattern}={format}" for pattern, format in overrides.items()]
    cli("quantize", source, tmp_path / "out", "--method", "mlx", *flags)
    models = (
        packmul.from_pretrained(source, overrides=overrides),
        packmul.from_pretrained(tmp_path / "out"),
    )
    for model in models:
        experts = model.model.layers[1].mlp.experts
        assert [w.quantized().format for w in (experts.gate_up_proj, experts.down_proj)] == [
            "nf4",
            "affine6",
        ]
    assert torch.equal(*map(logits, models))


def test_gpt_oss_in_mlx_s_arrangement(tmp_path, cli):
    cli("convert", GPT_OSS, tmp_path / "mlx", "--layout", "mlx")
    theirs, ours, experts = (
        tensors_of(GPT_OSS),
        tensors_of(tmp_path / "mlx"),
        "model.layers.0.mlp.experts",
    )
    assert (
        ours[f"{experts}.up_proj.scales"] == theirs[f"{experts}.gate_up_proj_scales"][:, 1::2]
    ).all()
    assert (
        ours[f"{experts}.gate_proj.bias"] == theirs[f"{experts}.gate_up_proj_bias"][:, ::2]
    ).all()
    assert_expected_logits(load_exact(tmp_path / "mlx"), GPT_OSS)
