"""GPTQ, AWQ, compressed-tensors, FP8 and LLM.int8 checkpoints open packed, with their logits."""

import json
import re
import zlib

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from safetensors.numpy import load_file

import hub_writers
import packmul
from packmul._cli.main import main
from packmul._files import slabs
from packmul._files.checkpoint import open_checkpoint
from support import CHECKPOINTS, gaussian
from tiny_models import (
    IDS,
    assert_expected_logits,
    config_of,
    edited,
    float_matrices,
    load_exact,
    logits,
    save_model,
    tensors_of,
)

pytestmark = pytest.mark.filterwarnings("ignore:left out .* scales for rounding activations")

KINDS = ("gptq", "awq", "ct", "fp8", "bnb-int8")
SAMPLES = sorted(folder for kind in KINDS for folder in CHECKPOINTS.glob(f"llama-{kind}*"))
ACT_ORDER = CHECKPOINTS / "llama-gptq-4bit-actorder"
samples = pytest.mark.parametrize("folder", SAMPLES, ids=lambda folder: folder.name)


def assert_runs_as(folder, expected, decoder=True):
    model = load_exact(folder)
    assert all("embed" in n or "lm_head" in n or ".gate." in n for n in float_matrices(model))
    torch.testing.assert_close(logits(model), expected, rtol=0, atol=1e-4)
    if decoder:
        own = packmul.LanguageModel(folder, precision="exact").logits(IDS[0])
        np.testing.assert_allclose(own, expected[0], rtol=0, atol=1e-4)
    return model


@samples
def test_the_tools_own_files(folder, tmp_path, cli):
    assert_expected_logits(load_exact(folder), folder)
    expected = load_file(folder / "expected.safetensors")
    own = packmul.LanguageModel(folder, precision="exact").logits(expected["input_ids"][0])
    np.testing.assert_allclose(own, expected["logits"][0], rtol=0, atol=1e-4)
    for layout in ("packmul", "compressed-tensors"):
        cli("convert", folder, tmp_path / layout, "--layout", layout)
        assert_expected_logits(load_exact(tmp_path / layout), folder)
    assert not (tmp_path / "packmul" / "quantize_config.json").exists()
    load_exact(folder).save_pretrained(tmp_path / "saved")
    assert_expected_logits(load_exact(tmp_path / "saved"), folder)


@samples
def test_they_are_held_at_their_size(folder):
    _, checkpoint = open_checkpoint(folder)
    packed = [weight for weight in checkpoint.weights if weight.packed]
    assert len(packed) == 14
    held = sum(weight.load().nbytes for weight in packed)
    assert held <= 1.05 * sum(map(checkpoint.stored_bytes, packed))


@pytest.mark.parametrize("name", ["llama-gptq-4bit-actorder", "llama-gptq-v2-3bit"])
def test_gptq_is_written_back_byte_for_byte(name, tmp_path, cli):
    cli("convert", CHECKPOINTS / name, tmp_path / "ours", "--layout", "packmul")
    cli("convert", tmp_path / "ours", tmp_path / "back", "--layout", "gptq")
    before, after = (
        load_file(each / "model.safetensors") for each in (CHECKPOINTS / name, tmp_path / "back")
    )
    assert after.keys() == {key for key in before if not key.endswith("proj.bias")}
    assert all(after[key].tobytes() == before[key].tobytes() for key in after)


def shuffled(module, width):
    """Gate and up differ too, and one expert's order is the plain one."""
    if ".experts.2." in module:
        return np.arange(width)
    return np.random.default_rng(zlib.crc32(module.encode())).permutation(width)


def scheme(format, targets=("Linear",), **weights):
    return {"format": format, "targets": list(targets), "weights": weights}


def compressed(*groups):
    named = {f"group_{i}": group for i, group in enumerate(groups)}
    return {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision",
        "config_groups": named,
    }


def gptq_case(bits, version, group_size=32, sym=False, desc_act=False):
    options = {"bits": bits, "group_size": group_size, "sym": sym}
    settings = options | {"quant_method": "gptq", "desc_act": desc_act}
    settings["checkpoint_format"] = "gptq_v2" if version == 2 else "gptq"

    def rounding(module, w):
        order = shuffled(module, w.shape[1]) if desc_act else None
        tensors, values = hub_writers.gptq(w, **options, order=order, version=version)
        return tensors | {"bias": np.zeros(len(w), np.float16)}, values

    return settings, rounding


def mixed(module, w):
    if module == "model.layers.0.self_attn.q_proj":
        return hub_writers.fp8(w, (24, 48), "weight_scale")
    if module.endswith("q_proj"):
        return hub_writers.fp8(w, scale_name="weight_scale")
    if module.endswith(("k_proj", "v_proj")):
        return hub_writers.byte_integers(w, 4, 32)
    return hub_writers.packed_integers(w, 5, symmetric=False, straddle=False)


CASES = {
    **{f"gptq-v{v}-{bits}": gptq_case(bits, v) for v in (1, 2) for bits in (2, 3, 4, 8)},
    "gptq-short-groups": gptq_case(4, 1, 48, desc_act=True),
    "gptq-whole-rows": gptq_case(8, 1, -1, sym=True),
    "gptq-act-order": gptq_case(4, 2, sym=True, desc_act=True),
    "gptq-dynamic": (
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
        | {
            "dynamic": {
                r"+:.*\.1\..*[qk]_proj": {"bits": 8, "group_size": 16},
                r".*q_proj": {"bits": 2},
            }
        },
        lambda module, w: hub_writers.gptq(
            w,
            *(
                (8, 16)
                if module.endswith(("1.self_attn.q_proj", "1.self_attn.k_proj"))
                else (2 if "q_proj" in module else 4, 32)
            ),
        ),
    ),
    "awq": (
        {"quant_method": "awq", "group_size": 32, "version": "GEMM"},
        lambda _, w: hub_writers.awq(w),
    ),
    "fp8-short-blocks": (
        {"quant_method": "fp8", "weight_block_size": [48, 48]},
        lambda _, w: hub_writers.fp8(w, (48, 48)),
    ),
    "fp8-one-scale": ({"quant_method": "fp8"}, lambda _, w: hub_writers.fp8(w)),
    "fp8-e8m0": (
        {"quant_method": "fp8", "weight_block_size": [32, 32], "scale_fmt": "ue8m0"},
        lambda _, w: hub_writers.fp8(w, (32, 32), powers=True),
    ),
    "ct-act-order": (
        compressed(scheme("pack-quantized", num_bits=3, group_size=32, symmetric=False)),
        lambda module, w: hub_writers.packed_integers(
            w, 3, 32, False, shuffled(module, w.shape[1])
        ),
    ),
    "ct-nvfp4": (
        compressed(scheme("nvfp4-pack-quantized", num_bits=4, type="float", group_size=16)),
        lambda _, w: hub_writers.four_bit_floats(w, nvidia=True),
    ),
    "ct-mxfp4": (
        compressed(scheme("mxfp4-pack-quantized", num_bits=4, type="float", group_size=32)),
        lambda _, w: hub_writers.four_bit_floats(w, nvidia=False),
    ),
    "ct-mixed": (
        compressed(
            scheme("pack-quantized", num_bits=5, group_size=32, symmetric=False),
            scheme(
                "int-quantized", ["re:.*[qkv]_proj"], num_bits=4, group_size=32, symmetric=False
            ),
            scheme("float-quantized", ["re:.*(q_proj)"], type="float", strategy="tensor"),
            scheme(
                "float-quantized",
                ["model.layers.0.self_attn.q_proj"],
                type="float",
                strategy="block",
                block_structure=[24, 48],
            ),
        ),
        mixed,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_every_variant_with_experts_stored_one_by_one(case, tmp_path, cli, monkeypatch):
    source = save_model("mixtral", tmp_path / "float")
    expected = logits(hub_writers.write(source, tmp_path / "theirs", *CASES[case]))
    assert_runs_as(tmp_path / "theirs", expected)
    monkeypatch.setattr(slabs, "SLAB_ELEMENTS", 20_000)
    cli("convert", tmp_path / "theirs", tmp_path / "ours", "--layout", "packmul")
    assert_runs_as(tmp_path / "ours", expected)
    if case.startswith("gptq") or case in ("awq", "ct-act-order", "ct-nvfp4"):
        layout = "compressed-tensors" if case == "ct-nvfp4" else "gptq"
        cli("convert", tmp_path / "ours", tmp_path / "back", "--layout", layout)
        assert_runs_as(tmp_path / "back", expected, decoder=False)


@pytest.mark.parametrize("turned", [False, True])
def test_fp8_stacks(turned, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(save_model("mixtral", tmp_path / "a"))
    tensors = {name: value.numpy().copy() for name, value in model.state_dict().items()}
    for name, stack in model.named_parameters():
        if stack.ndim == 3:
            own, values = hub_writers.fp8(tensors[name].mT if turned else tensors[name], (48, 32))
            tensors |= {
                name: own["weight"].copy(),
                f"{name}_scale_inv": own["weight_scale_inv"].copy(),
            }
            stack.data = torch.tensor(values.mT if turned else values)
    settings = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [48, 32]}}
    folder = edited(
        tmp_path / "a",
        tmp_path / "b",
        lambda t: (t.clear(), t.update(tensors)),
        lambda c: c.update(settings),
    )
    torch.testing.assert_close(logits(load_exact(folder)), logits(model), rtol=0, atol=1e-4)


def test_awq_divides_an_activation_by_its_scales(tmp_path, cli):
    source = save_model("neox", tmp_path / "float")
    divisors = np.random.default_rng(0).uniform(0.5, 2, 128).astype(np.float32)
    extra = {f"gpt_neox.layers.{i}.mlp.act.scales": divisors for i in range(2)}
    floats = hub_writers.write(source, tmp_path / "awq", *CASES["awq"], extra)
    for layer in floats.gpt_neox.layers:
        layer.mlp.dense_4h_to_h.weight.data /= torch.tensor(divisors)
    assert_runs_as(tmp_path / "awq", logits(floats), decoder=False).save_pretrained(
        tmp_path / "saved"
    )
    assert_runs_as(tmp_path / "saved", logits(floats), decoder=False)
    assert "act.divisors" in cli(
        "convert", tmp_path / "awq", tmp_path / "x", "--layout", "gptq", fails=True
    )


def test_gptq_on_conv1d_layers_with_biases_of_their_own(tmp_path):
    source = save_model("gpt2", tmp_path / "float")

    def rounding(_, w):
        tensors, values = hub_writers.gptq(w.T)
        return tensors, values.T

    floats = hub_writers.write(source, tmp_path / "gptq", CASES["gptq-v1-4"][0], rounding)
    torch.testing.assert_close(
        logits(load_exact(tmp_path / "gptq")), logits(floats), rtol=0, atol=1e-4
    )


def test_autogptq_s_own_names_for_its_files(tmp_path, cli):
    folder = edited(ACT_ORDER, tmp_path / "old", config=lambda c: c.pop("quantization_config"))
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    settings = {"bits": 4, "group_size": 32, "desc_act": True}
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    assert_expected_logits(load_exact(folder), ACT_ORDER)
    assert "14 int4" in cli("inspect", folder)


def test_dropped_activation_scales_are_told_once(tmp_path, cli):
    for load in (load_exact, packmul.LanguageModel):
        with pytest.warns(UserWarning, match="left out 14 scales") as caught:
            load(CHECKPOINTS / "llama-ct-nvfp4")
        assert sum("scales" in str(each.message) for each in caught) == 1
    assert "activations" in cli(
        "convert", CHECKPOINTS / "llama-ct-nvfp4", tmp_path, "--layout", "packmul"
    )


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("gptq-v2-3bit", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq-v2-3bit", {"is_marlin_format": True}, "marlin"),
        ("gptq-v2-3bit", {"pack_dtype": "int16"}, "int16"),
        ("gptq-v2-3bit", {"bits": 5}, "not 5"),
        ("gptq-v2-3bit", {"bits": 4}, "qweight"),
        ("gptq-v2-3bit", {"group_size": 32}, "groups of 32"),
        ("gptq-v2-3bit", {"dynamic": {"(": {}}}, "not a regular expression"),
        ("awq-4bit", {"version": "gemv"}, "gemv"),
        ("awq-4bit", {"zero_point": False}, "zero_point"),
        ("ct-w4a16", {"transform_config": {"config_groups": {"u": {}}}}, "rotations"),
        ("ct-w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse"),
        ("ct-w4a16", compressed(scheme("marlin-24", num_bits=4)), "marlin-24"),
        ("ct-w4a16", {"config_groups": {"group_0": 3}}, "config_groups"),
        ("fp8-block", {"expert_dtype": "fp4"}, "fp4"),
        ("fp8-block", {"weight_block_size": [64, 128]}, "blocks of 64 by 128"),
        ("fp8-block", {"quant_method": "hqq"}, "hqq"),
    ],
)
def test_what_is_not_read_is_refused_by_name(name, change, words, tmp_path, cli):
    source = CHECKPOINTS / f"llama-{name}"
    folder = edited(
        source, tmp_path / "m", config=lambda c: c["quantization_config"].update(change)
    )
    assert words in cli("inspect", folder, fails=True)
    with pytest.raises(ValueError, match=words):
        load_exact(folder)


@pytest.mark.parametrize(
    ("part", "change", "words"),
    [
        ("g_idx", np.zeros_like, "must put 32 columns in each"),
        ("g_idx", lambda t: t - 1, "stray -1"),
        ("bias", np.ones_like, "no place"),
        ("qzeros", lambda t: t[:1], "qzeros"),
    ],
)
def test_damage_is_named(part, change, words, tmp_path):
    key = f"model.layers.1.mlp.up_proj.{part}"
    folder = edited(ACT_ORDER, tmp_path / "m", lambda t: t.update({key: change(t[key])}))
    for load in (load_exact, packmul.LanguageModel):
        with pytest.raises(ValueError, match=words):
            load(folder)


@pytest.mark.parametrize("layout", ["gptq", "compressed-tensors"])
@pytest.mark.parametrize(
    "options",
    [(), ("--format", "affine4"), ("--override", "*.v_proj=int8", "--skip", "*.0.*.o_proj")],
    ids=["default", "asymmetric", "mixed"],
)
def test_quantize_writes_them(layout, options, tmp_path, cli):
    source = save_model("mixtral", tmp_path / "float", torch.bfloat16)
    cli("quantize", source, tmp_path / "out", "--layout", layout, *options)
    model = load_exact(tmp_path / "out")
    stack = model.model.layers[0].mlp.experts.down_proj.quantized()
    assert (stack.format, stack.group_size) == ("affine4" if "affine4" in options else "int4", 64)
    assert stack.scales().dtype == (torch.float16 if layout == "gptq" else torch.bfloat16)
    floats = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    for name, weight in model.named_parameters():
        values, wanted = weight.dequantize(), floats.get_parameter(name)
        assert (values - wanted).norm() <= 0.12 * wanted.norm(), name
    if layout == "gptq":
        version = config_of(tmp_path / "out")["quantization_config"]["checkpoint_format"]
        assert version == ("gptq_v2" if "affine4" in options else "gptq")


def test_lora_gets_the_float_model_s_gradients_through_act_order(tmp_path):
    source = save_model("mixtral", tmp_path / "float")
    floats = hub_writers.write(source, tmp_path / "gptq", *CASES["gptq-act-order"])
    gradients = []
    for model in (floats, load_exact(tmp_path / "gptq")):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False)
        adapted = peft.get_peft_model(model, config)
        adapted(IDS, labels=IDS).loss.backward()
        gradients.append([p.grad for p in adapted.parameters() if p.requires_grad])
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "misread"),
    [("--format int4", False), ("--format affine4", True), ("--override *.down_proj=int8", True)],
)
def test_experts_that_transformers_would_misread_are_mentioned(options, misread, tmp_path, capsys):
    source, out = save_model("mixtral", tmp_path / "float"), tmp_path / "out"
    arguments = ["quantize", str(source), str(out), "--layout", "compressed-tensors"]
    assert main([*arguments, *options.split()]) == 0
    assert ("misreads experts" in "".join(capsys.readouterr())) == misread


def test_projections_that_readers_fuse_share_a_global_scale(tmp_path, cli):
    source = save_model("llama", tmp_path / "float")
    cli("quantize", source, tmp_path / "out", "--layout", "compressed-tensors", "--format", "nvfp4")
    floats = tensors_of(source)
    written = safetensors.torch.load_file(tmp_path / "out" / "model.safetensors")
    for parts in ([f"self_attn.{n}" for n in "qkv"], ["mlp.gate", "mlp.up"], ["mlp.down"]):
        names = [f"model.layers.1.{part}_proj.weight" for part in parts]
        (scale,) = {written[f"{name}_global_scale"].item() for name in names}
        assert scale == pytest.approx(2688 / max(np.abs(floats[name]).max() for name in names))


@pytest.mark.parametrize("rows", [48, 64, 80])
@pytest.mark.parametrize("straddle", [False, True])
def test_zero_points_are_packed_as_the_codes_are(rows, straddle):
    tensors, values = hub_writers.packed_integers(
        gaussian(rows, 128), 3, symmetric=False, straddle=straddle
    )
    q = packmul.from_tensors("compressed-tensors", tensors, "affine3", 32)
    assert np.array_equal(packmul.dequantize(q, np.float32), values)


@pytest.mark.parametrize(
    ("layout", "format", "types"),
    [
        ("gguf", "q4_0", {"weight": np.uint8}),
        ("mlx", "mxfp4", {"weight": np.uint32, "scales": np.uint8}),
        ("compressed-tensors", "int4", {"weight_packed": np.int32, "weight_scale": np.float16}),
    ],
)
def test_an_empty_tensor_of_absurd_length_is_refused(layout, format, types):
    tensors = {name: np.empty((2**40, 0), dtype) for name, dtype in types.items()}
    with pytest.raises(ValueError, match="an empty tensor"):
        packmul.from_tensors(layout, tensors, format, 32)


def test_a_pattern_that_would_fill_memory_is_refused(tmp_path, cli):
    dynamic = {"((a{1000}){1000}){1000}": {}}
    folder = edited(
        ACT_ORDER, tmp_path / "m", config=lambda c: c["quantization_config"].update(dynamic=dynamic)
    )
    assert "is too large" in cli("inspect", folder, fails=True)


@pytest.mark.parametrize(
    ("pattern", "bits"), [(r".*experts\.1\.", 8), (".*w1", 8), (r"-:.*experts\.1\.", None)]
)
def test_experts_that_differ_are_refused_or_decoded(pattern, bits, tmp_path, cli):
    def rounding(module, w):
        own = bits if re.match(pattern.removeprefix("-:"), module) else 4
        return own and hub_writers.gptq(w, own)

    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
    settings["dynamic"] = {pattern: {"bits": bits} if bits else {}}
    folder = tmp_path / "mixed"
    decoded = hub_writers.write(save_model("mixtral", tmp_path / "f"), folder, settings, rounding)
    with pytest.raises(ValueError, match="experts of several formats"):
        packmul.from_pretrained(folder)
    expected = logits(decoded)
    actual = logits(load_exact(folder, dequantize=True))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
    cli(
        "convert",
        folder,
        tmp_path / "again",
        "--layout",
        "packmul",
        "--requantize",
        "--format",
        "affine8",
    )
    assert (logits(load_exact(tmp_path / "again")) - expected).norm() < 0.1 * expected.norm()


def test_gptq_with_zero_points_in_only_some_layers(tmp_path, cli):
    source, out = save_model("llama", tmp_path / "float"), tmp_path / "out"
    cli("quantize", source, out, "--layout", "gptq", "--override", "*q_proj=affine4")
    attention = load_exact(out).model.layers[1].self_attn
    assert (attention.q_proj.quantized.format, attention.k_proj.quantized.format) == (
        "affine4",
        "int4",
    )
