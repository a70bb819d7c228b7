"""Each of PEFT's methods does on a packed model what it does on the decoded one, or is refused."""

import dataclasses

import peft
import pytest
import torch
from torch import nn

import packmul
from packmul._torch.module import packed_parameters
from tiny_models import IDS, load_exact, logits, save_model

pytestmark = pytest.mark.filterwarnings("ignore")

SETTINGS = {
    "ADALORA": {"total_step": 10},
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1, "target_modules": None},
    "C3A": {"block_size": 16},
    "FOURIERFT": {"n_frequency": 50},
    "IA3": {"feedforward_modules": ["down_proj"]},
    "MISS": {"r": 8},
    "PSOFT": {"r": 4},
    "PVERA": {"r": 8},
    "P_TUNING": {"encoder_hidden_size": 16},
    "TRAINABLE_TOKENS": {"token_indices": [3, 4], "target_modules": None},
    "VBLORA": {"vector_length": 16, "num_vectors": 8},
    "VERA": {"r": 8},
    "WAVEFT": {"n_frequency": 50},
}
MERGING = [
    *("ADALORA", "BOFT", "C3A", "DELORA", "FOURIERFT", "HRA", "IA3", "LOHA", "LOKR", "MISS", "OFT"),
    *("PACA", "PSOFT", "PVERA", "RANDLORA", "ROAD", "SHIRA", "TRAINABLE_TOKENS", "VBLORA", "VERA"),
    "WAVEFT",
]
PROMPTING = ["ADAPTION_PROMPT", "PREFIX_TUNING", "PROMPT_TUNING", "P_TUNING"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model("tied", tmp_path_factory.mktemp("tied"))


def config_for(method, **settings):
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType[method]]
    usual = {"target_modules": ["q_proj", "down_proj"], "num_virtual_tokens": 4}
    known = {field.name for field in dataclasses.fields(kind)}
    usual = {key: value for key, value in usual.items() if key in known}
    return kind(task_type="CAUSAL_LM", **usual | SETTINGS.get(method, {}) | settings)


def adapted(base, config):
    torch.manual_seed(0)
    model = peft.get_peft_model(base, config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def outputs_and_gradients(model):
    result = model(input_ids=IDS, labels=IDS)
    trained = [p for p in model.parameters() if p.requires_grad]
    gradients = torch.autograd.grad(result.loss, trained, materialize_grads=True)
    assert any(gradient.any() for gradient in gradients)
    return result.logits.detach(), gradients


def assert_close(a, b):
    torch.testing.assert_close(a, b, rtol=1e-3, atol=2e-4)


def check(folder, make_config, merges, saved):
    packed, dense = (
        adapted(load_exact(folder, dequantize=on), make_config()) for on in (False, True)
    )
    held = [id(weight) for weight in packed_parameters(packed)]
    assert len(held) >= len(packed_parameters(load_exact(folder))) - 1
    expected = outputs_and_gradients(dense)
    assert_close(outputs_and_gradients(packed), expected)
    if not merges:
        return
    for model in (packed, dense):
        model.merge_adapter()
    merged = logits(dense)
    assert_close(logits(packed), merged)
    packed.unmerge_adapter()
    assert [id(weight) for weight in packed_parameters(packed)] == held
    assert_close(logits(packed), expected[0])
    packed.merge_and_unload(safe_merge=True).save_pretrained(saved)
    assert_close(logits(load_exact(saved)), merged)


@pytest.mark.parametrize("method", MERGING + PROMPTING)
def test_a_method(method, folder, tmp_path):
    check(folder, lambda: config_for(method), method in MERGING, tmp_path)


@pytest.mark.parametrize("kind", ["tied", "gpt2"])
def test_dora(kind, tmp_path):
    targets = ["c_attn", "c_proj"] if kind == "gpt2" else ["q_proj", "down_proj"]
    folder = save_model(kind, tmp_path / "float")
    settings = {"use_dora": True, "target_modules": targets}
    check(folder, lambda: config_for("LORA", **settings), True, tmp_path / "merged")


def test_adapters_on_gpt_2_survive_dequantizing(tmp_path):
    config = config_for("LORA", use_dora=True, target_modules=["attn.c_proj"])  # which is square
    model = adapted(load_exact(save_model("gpt2", tmp_path)), config)
    expected = logits(model)
    model.dequantize()
    assert_close(logits(model), expected)
    assert_close(logits(model.merge_and_unload()), expected)


def test_lora_on_a_layer_s_parameter(folder, tmp_path):
    settings = {"target_modules": [], "target_parameters": ["down_proj.weight"]}
    check(folder, lambda: config_for("LORA", **settings), True, tmp_path)


def test_lora_on_pytorch_s_attention():
    torch.manual_seed(0)
    x, outputs = torch.randn(5, 2, 64), []
    for dequantize in (False, True):
        torch.manual_seed(0)
        block = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0)
        packmul.quantize_model(block, precision="exact", dequantize=dequantize)
        model = adapted(block, peft.LoraConfig(target_modules=["self_attn", "linear1"]))
        outputs.append(model(x))
        assert len(packed_parameters(model)) == (0 if dequantize else 3)
        outputs.append(model.merge_and_unload()(x))
    assert_close(outputs[:2], outputs[2:])


def test_requantizing_another_method_s_merge(folder):
    model = adapted(load_exact(folder, "affine8"), config_for("IA3"))
    expected = logits(model)
    merged, lost = packmul.merge_and_requantize(model)
    assert len(lost) == 4
    assert len(packed_parameters(merged)) == len(packed_parameters(load_exact(folder)))
    assert (logits(merged) - expected).norm() < 0.2 * (
        logits(load_exact(folder, "affine8")) - expected
    ).norm()


@pytest.mark.parametrize(
    ("kind", "method", "settings", "message"),
    [
        ("tied", "LORA", {"init_lora_weights": "pissa"}, "'pissa' rewrites the base weights"),
        ("tied", "LORA", {"init_lora_weights": "olora"}, "'olora' rewrites the base weights"),
        ("tied", "LN_TUNING", {}, "packed weight gets no gradient"),
        ("gpt2", "LORA", {"target_modules": [], "target_parameters": ["c_fc.weight"]}, "Conv1D"),
    ],
)
def test_what_is_refused_is_refused_when_set_up(kind, method, settings, message, tmp_path):
    base = load_exact(save_model(kind, tmp_path))
    expected = logits(base)
    with pytest.raises(ValueError, match=message):
        peft.get_peft_model(base, config_for(method, **settings))
    assert torch.equal(logits(base), expected)


def test_dora_on_a_packed_embedding(tmp_path):
    source, outputs = save_model("llama", tmp_path), []
    for dequantize in (False, True):
        base = load_exact(source, "affine4", dequantize=dequantize)
        torch.manual_seed(0)
        config = peft.LoraConfig(
            target_modules=["embed_tokens"], use_dora=True, init_lora_weights=False
        )
        outputs.append(logits(peft.get_peft_model(base, config)))
    torch.testing.assert_close(*outputs, rtol=0, atol=1e-4)
