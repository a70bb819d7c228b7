"""A real model, through bitsandbytes and mlx-lm as installed, in both directions."""

import math
import pydoc_data.topics
from pathlib import Path

import mlx.core as mx
import mlx.nn
import mlx_lm
import numpy as np
import pytest
import torch
import transformers

import packmul
from packmul._cli.main import main
from packmul._files.sources import resolve

CHAT_MODEL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"


@pytest.fixture(scope="module", params=[CHAT_MODEL, GPT2], ids=["smollm2", "gpt2"])
def source(request):
    try:
        return resolve(request.param)
    except FileNotFoundError as error:
        if request.param == GPT2:
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def text(source):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    english = " ".join(pydoc_data.topics.topics["objects"].split())
    return tokenizer(english, return_tensors="pt").input_ids[:, :512]


def ours(folder, ids, **options):
    model = packmul.from_pretrained(
        folder, **{"dtype": torch.float32, "precision": "exact"} | options
    )
    with torch.no_grad():
        return model(ids).logits


class WideEmbedding(mlx.nn.QuantizedEmbedding):
    def __call__(self, ids):
        return super().__call__(ids).astype(mx.float32)


def by_mlx_lm(folder, ids):
    model, _ = mlx_lm.load(str(folder))
    model.set_dtype(mx.float32)
    for _, table in model.named_modules():  # with coded scales, its rows come out in bfloat16
        if isinstance(table, mlx.nn.QuantizedEmbedding):
            table.__class__ = WideEmbedding
    return torch.tensor(np.array(model(mx.array(ids.numpy()))))


def by_bitsandbytes(folder, ids):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.nn.Module.float(model)
    packed = [m for m in model.modules() if type(m).__name__ == "Linear4bit"]
    assert packed
    for layer in packed:  # or it would decode and multiply in bfloat16
        layer.compute_dtype = layer.weight.quant_state.dtype = torch.float32
    with torch.no_grad():
        return model(ids).logits


def assert_agree(a, b):
    """Sums differ in their order, over dozens of layers. One wrong group is far more than this."""
    torch.testing.assert_close(a, b, rtol=0, atol=1e-4 * b.abs().max().item())


def write(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


@pytest.mark.parametrize(
    "options",
    [[], ["--format", "mxfp4"], ["--override", "*.1.mlp.*=affine6", "--skip", "*.2.*"]],
    ids=["affine4", "mxfp4", "mixed"],
)
def test_mlx_lm_loads_ours(source, text, options, tmp_path):
    write("quantize", source, tmp_path, "--layout", "mlx", *options)
    assert_agree(by_mlx_lm(tmp_path, text[:, :16]), ours(tmp_path, text[:, :16]))


@pytest.mark.parametrize("recipe", [{"q_bits": 3}, {"q_mode": "nvfp4"}], ids=str)
def test_we_load_mlx_lm_s(source, text, recipe, tmp_path):
    mlx_lm.convert(str(source), str(tmp_path / "mlx"), quantize=True, **recipe)
    assert_agree(ours(tmp_path / "mlx", text[:, :16]), by_mlx_lm(tmp_path / "mlx", text[:, :16]))


@pytest.mark.parametrize(
    "options",
    [["--double-quant"], ["--format", "fp4", "--group-size", 128, "--skip", "*.2.*"]],
    ids=str,
)
def test_bitsandbytes_loads_ours(source, text, options, tmp_path):
    write("quantize", source, tmp_path, "--layout", "bitsandbytes", *options)
    assert_agree(by_bitsandbytes(tmp_path, text[:, :16]), ours(tmp_path, text[:, :16]))


@pytest.mark.parametrize(
    ("layout", "run"), [("mlx", by_mlx_lm), ("bitsandbytes", by_bitsandbytes)], ids=["mlx", "bnb"]
)
def test_the_tools_get_the_gain(layout, run, source, text, tmp_path):
    """Each tool runs its own method's checkpoint, a searched one and a calibrated one."""
    (tmp_path / "text.txt").write_text(pydoc_data.topics.topics["specialnames"], "utf-8")
    calibrate = ["--calibrate", tmp_path / "text.txt", "--calibration-tokens", 2048]
    ids = text[:, :96]
    original = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        expected = original(ids).logits.log_softmax(-1)
    divergences = []
    for options in (["--method", layout], ["--method", "search"], calibrate):
        write("quantize", source, tmp_path / "out", "--overwrite", "--layout", layout, *options)
        actual = run(tmp_path / "out", ids).log_softmax(-1)
        divergences.append((expected.exp() * (expected - actual)).sum(-1).mean().item())
    print(f"KL divergence in {layout}, by its method, searched and calibrated: {divergences}")
    assert divergences[0] > divergences[1] > divergences[2]


def test_we_load_bitsandbytes_s(source, text, tmp_path):
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(source, quantization_config=config).save_pretrained(tmp_path)
    assert_agree(ours(tmp_path, text[:, :16]), by_bitsandbytes(tmp_path, text[:, :16]))


def test_transformers_loads_our_metal_layout(text, source, tmp_path):
    if "gpt2" in str(source):
        pytest.skip("the layout packs none of GPT-2's layers")
    write("quantize", source, tmp_path / "bf16", "--layout", "metal", "--skip", "*.2.*")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "bf16", device_map="cpu")
    expected = packmul.from_pretrained(tmp_path / "bf16", dequantize=True)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_perplexity(source, text):
    def perplexity(**options):
        logits = ours(source, text, **options)
        return math.exp(torch.nn.functional.cross_entropy(logits[0, :-1], text[0, 1:]))

    exact = perplexity()
    assert exact == pytest.approx(perplexity(dequantize=True), rel=1e-4)
    assert perplexity(precision="fast") == pytest.approx(exact, rel=0.01)


@pytest.mark.parametrize(
    ("command", "name"), [("quantize", "qwen3moe-float"), ("convert", "gptoss-mxfp4")]
)
def test_mlx_lm_loads_our_experts(command, name, tmp_path):
    write(
        command, Path(__file__).parents[1] / "data/checkpoints" / name, tmp_path, "--layout", "mlx"
    )
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    # The two libraries differ on YaRN, and mlx-lm knows these settings by their older names.
    config.rope_parameters = {"rope_type": "default", "rope_theta": 10000.0}
    config.save_pretrained(tmp_path)
    older_names = {"num_experts": config.num_local_experts, "rope_theta": 10000.0}
    model, _ = mlx_lm.utils.load_model(tmp_path, model_config=older_names)
    model.set_dtype(mx.float32)
    ids = torch.arange(12)[None]
    assert_agree(torch.tensor(np.array(model(mx.array(ids.numpy())))), ours(tmp_path, ids))
