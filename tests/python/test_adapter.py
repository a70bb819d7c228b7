"""`LanguageModel(adapter=...)` has the logits of PEFT on the same packed weights."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers

import packmul
from decoder_models import add_byte_tokenizer, random_ids, save

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
CASES = {
    "all-linear": ("llama-ragged", {"target_modules": "all-linear", "r": 5}),
    "patterns": (
        "qwen3",
        {"target_modules": ["q_proj", "v_proj", "up_proj"], "use_rslora": True}
        | {"rank_pattern": {"v_proj": 20}, "alpha_pattern": {r"1\.mlp\.up_proj": 3}},
    ),
    "some-layers": ("phi3", {"target_modules": ["qkv_proj"], "layers_to_transform": [1]}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True}),
    "biases": ("llama-biases", {"target_modules": ["k_proj"], "bias": "all"}),
    "ends": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "scaled-embedding": ("gemma3", {"target_modules": ["embed_tokens", "o_proj"]}),
    "saved": ("smollm", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "norm"]}),
    "experts": ("mixtral", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
    "one-stack": ("qwen3-moe", {"target_modules": [], "target_parameters": EXPERTS[1:], "r": 3}),
    "router": (
        "qwen3-moe",
        {"target_modules": [], "target_parameters": ["mlp.gate.weight"]}
        | {"alpha_pattern": {"gate": 1, "gate.weight": 32}},
    ),
    "transposed": ("gpt-oss", {"target_modules": [], "target_parameters": EXPERTS}),
}


def train(base, folder, **settings):
    model = peft.get_peft_model(base, peft.LoraConfig(**{"lora_alpha": 12} | settings)).eval()
    torch.manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def packed(kind, tmp_path, cli):
    add_byte_tokenizer(save(kind, tmp_path / "float"))
    cli("quantize", tmp_path / "float", tmp_path / "packed")
    return tmp_path / "packed"


def load(folder):
    return packmul.from_pretrained(folder, dtype=torch.float32, precision="exact")


def check_logits(model, adapter):
    ids = random_ids(40)
    with torch.no_grad():
        expected = peft.PeftModel.from_pretrained(load(model), adapter)(torch.tensor([ids])).logits
    lm = packmul.LanguageModel(model, precision="exact", adapter=adapter)
    np.testing.assert_allclose(lm.logits(ids), expected[0], atol=2e-4)
    np.testing.assert_array_equal(lm.logits(ids[:3]), lm.logits(ids)[:3])
    without = packmul.LanguageModel(model, precision="exact").logits(ids)
    assert np.abs(without - lm.logits(ids)).max() > 0.02


@pytest.mark.parametrize("case", CASES)
def test_logits_are_pefts(case, tmp_path, cli):
    model = packed(CASES[case][0], tmp_path, cli)
    check_logits(model, train(load(model), tmp_path / "adapter", **CASES[case][1]))


@pytest.mark.parametrize("case", ["scaled-embedding", "experts", "transposed"])
def test_an_adapter_from_the_float_model_in_bfloat16(case, tmp_path, cli):
    model = packed(CASES[case][0], tmp_path, cli)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "float")
    adapter = train(base, tmp_path / "adapter", **CASES[case][1])
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "float")
    peft.PeftModel.from_pretrained(base, adapter).bfloat16().save_pretrained(adapter)
    check_logits(model, adapter)


def test_new_tokens_come_with_the_adapter(tmp_path, cli):
    model, adapter = packed("llama", tmp_path, cli), tmp_path / "adapter"
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "float")
    base.resize_token_embeddings(304)
    train(base, adapter, target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
    tokenizer = add_byte_tokenizer(adapter, "<|user|>{{ messages[0].content }}")
    tokenizer.add_tokens(["<|user|>"])
    tokenizer.save_pretrained(adapter)
    lm = packmul.LanguageModel(model, adapter=adapter)
    logits = lm.logits([{"role": "user", "content": "a"}])
    assert logits.shape == (2, 304)
    np.testing.assert_array_equal(
        logits, lm.logits(tokenizer.convert_tokens_to_ids(["<|user|>", "a"]))
    )


def test_the_command_applies_it(tmp_path, cli):
    model = packed("llama", tmp_path, cli)
    adapter = train(load(model), tmp_path / "adapter", target_modules="all-linear")
    texts = [packmul.LanguageModel(model, adapter=a).generate("Hi").text for a in (adapter, None)]
    assert texts[0] != texts[1]
    command = ("generate", model, "--prompt", "Hi", "--quiet", "--adapter", adapter)
    assert cli(*command, "--draft", model) == texts[0] + "\n"
    assert "--adapter needs the CPU's decoder" in cli(*command, "--device", "cuda", fails=True)


def test_what_is_not_applied_is_refused(tmp_path, cli):
    model = packed("llama", tmp_path, cli)
    adapter = train(load(model), tmp_path / "adapter", target_modules=["up_proj"])
    file = adapter / "adapter_config.json"
    config = json.loads(file.read_text())
    for change, message in [
        ({"use_dora": True}, "use_dora = True is not implemented"),
        ({"a_later_variant": {"on": 1}}, "a_later_variant"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"),
        ({"peft_type": "IA3"}, "only LORA is applied, not peft_type 'IA3'"),
        ({"lora_alpha": "8"}, "alpha must be a number"),
        ({"alpha_pattern": {"(": 1}}, "adapter_config.json: in alpha_pattern"),
    ]:
        file.write_text(json.dumps(config | change))
        with pytest.raises(ValueError, match=message):
            packmul.LanguageModel(model, adapter=adapter)
    file.write_text(json.dumps(config))
    for changes in ({"num_hidden_layers": 2}, {"intermediate_size": 64}):
        with pytest.raises(ValueError, match=r"up_proj.lora_A.weight, of shape .* has no place"):
            packmul.LanguageModel(save("llama", tmp_path / "other", **changes), adapter=adapter)
    with pytest.raises(FileNotFoundError, match=r"has no adapter_config\.json"):
        packmul.LanguageModel(model, adapter=model)
