"""PEFT's LoRA on packed layers and experts, against the same adapters on the dequantized model."""

import peft
import pytest
import torch
import transformers

import packmul
from packmul._torch.parameter import PackedParameter
from support import CHECKPOINTS
from tiny_models import IDS, load_exact, logits, save_model

EXPERTS = {
    "target_modules": ["q_proj"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}
TARGETS = {
    "llama": {"target_modules": ["q_proj", "down_proj", "embed_tokens"]},
    "gpt2": {"target_modules": ["c_attn", "c_proj"]},
    "qwen3moe-float": EXPERTS,
    "gptoss-mxfp4": EXPERTS,
}


@pytest.fixture(params=TARGETS)
def setup(request, tmp_path):
    kind = request.param
    folder = CHECKPOINTS / kind if "-" in kind else save_model(kind, tmp_path / "float")
    return folder, TARGETS[kind]


def adapted(folder, targets, size=0.05):
    torch.manual_seed(0)
    model = peft.get_peft_model(load_exact(folder), peft.LoraConfig(r=4, lora_alpha=8, **targets))
    for parameter in trainable(model).values():
        parameter.data.normal_(std=size)
    return model.eval()


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def packed_weights(model):
    return [p for p in model.parameters() if isinstance(p, PackedParameter)]


def packed_bytes(model):
    return sum(weight.nbytes for weight in packed_weights(model))


def assert_close(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=1e-4)


def test_outputs_and_gradients_are_the_dense_model_s(setup, tmp_path):
    model = adapted(*setup)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    dense, reloaded = (
        peft.PeftModel.from_pretrained(
            load_exact(setup[0], dequantize=on), tmp_path / "adapter", is_trainable=True
        ).eval()
        for on in (True, False)
    )
    assert torch.equal(logits(reloaded), logits(model))
    assert_close(logits(model), logits(dense))
    gradients = []
    for each in (model, dense):
        each(IDS, labels=IDS).loss.backward()
        gradients.append({name: p.grad for name, p in trainable(each).items()})
    assert all(gradient.any() for gradient in gradients[0].values())
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)
    assert packed_bytes(model) == packed_bytes(load_exact(setup[0]))


def test_a_float_merge_keeps_the_outputs_and_can_be_undone(setup, tmp_path):
    model = adapted(*setup)
    expected, held = logits(model), packed_weights(model)
    with model.disable_adapter():
        assert (logits(model) - expected).abs().max() > 0.01
    model.merge_adapter()
    assert_close(logits(model), expected)
    model.unmerge_adapter()
    assert list(map(id, packed_weights(model))) == list(map(id, held))
    assert_close(logits(model), expected)

    merged = model.merge_and_unload()
    assert_close(logits(merged), expected)
    merged.save_pretrained(tmp_path / "merged")
    assert_close(logits(load_exact(tmp_path / "merged")), expected)


@pytest.mark.parametrize(("size", "survives"), [(0.002, False), (0.7, True)])
def test_a_requantizing_merge_reports_what_it_lost(setup, size, survives):
    model = adapted(*setup, size)
    held = packed_bytes(model)
    with pytest.warns(UserWarning, match="requantizing made errors"):
        merged, lost = packmul.merge_and_requantize(model)
    assert packed_bytes(merged) == held
    assert not any("lora" in name for name in merged.state_dict())
    assert set(lost) <= set(dict(merged.named_parameters()))
    assert all(share < 0.2 if survives else share > 0.8 for share in lost.values())


def test_trainer_with_checkpointing_in_bfloat16(tmp_path):
    source = save_model("mixtral", tmp_path / "float", torch.bfloat16)
    base = packmul.from_pretrained(source, "nf4")
    before = packed_bytes(base)
    model = peft.get_peft_model(base, peft.LoraConfig(**EXPERTS, task_type="CAUSAL_LM"))
    settings = transformers.TrainingArguments(
        tmp_path / "run", max_steps=12, learning_rate=0.02, save_steps=12, use_cpu=True,
        bf16=True, gradient_checkpointing=True, disable_tqdm=True,
    )  # fmt: skip
    data = [{"input_ids": ids, "labels": ids} for ids in IDS]
    trainer = transformers.Trainer(model, settings, train_dataset=data, eval_dataset=data)
    first = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < 0.7 * first
    assert packed_bytes(model) == before

    again = peft.PeftModel.from_pretrained(
        packmul.from_pretrained(source, "nf4"), tmp_path / "run/checkpoint-12"
    )
    with torch.no_grad():
        assert again(IDS, labels=IDS).loss < 0.7 * first


@pytest.mark.parametrize(
    "whole",
    [
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["mlp"]},
        {"trainable_token_indices": [3, 4]},
    ],
    ids=str,
)
def test_what_is_trained_whole_is_unpacked(whole):
    base = load_exact(CHECKPOINTS / "llama-mlx-4bit")
    expected = logits(base)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], **whole))
    assert_close(logits(model), expected)
    ids = IDS % 5
    model(ids, labels=ids).loss.backward()
    assert all(p.grad.any() for name, p in trainable(model).items() if "lora_A" not in name)
    assert any("lora" not in name for name in trainable(model))


@pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|tie_word_embeddings|is now float)")
@pytest.mark.parametrize("kind", ["llama", "tied"])
@pytest.mark.parametrize("trained_packed", [False, True])
def test_an_adapter_on_the_head_moves_between_float_and_packed(kind, trained_packed, tmp_path):
    folder = save_model(kind, tmp_path / "float")
    config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(load_exact(folder, dequantize=not trained_packed), config).eval()
    model.save_pretrained(tmp_path / "adapter")
    for dequantize in (False, True):
        bases = [load_exact(folder, dequantize=dequantize) for _ in range(2)]
        again = peft.PeftModel.from_pretrained(bases[0], tmp_path / "adapter")
        assert_close(logits(again), logits(model))
        bases[1].load_adapter(tmp_path / "adapter")
        assert_close(logits(bases[1]), logits(model))


def test_preparing_for_training_does_what_it_does_for_bitsandbytes(tmp_path):
    model = packmul.from_pretrained(save_model("llama", tmp_path, torch.bfloat16), "nf4")
    before = packed_bytes(model)
    model = peft.prepare_model_for_kbit_training(model)
    assert model.is_gradient_checkpointing
    assert {(p.dtype, p.requires_grad) for p in model.parameters()} == {(torch.float32, False)}
    assert packed_bytes(model) == before
    assert not hasattr(model, "is_loaded_in_4bit")


def test_fast_gradients_reach_every_layer_and_are_not_saved(setup, tmp_path):
    folder, targets = setup
    gradients = {}
    for each in ("exact", "fast"):
        base = load_exact(folder, grad_precision=each)
        packed = [p for p in base.parameters() if isinstance(p, PackedParameter)]
        assert {p.grad_precision for p in packed} == {each}
        base.save_pretrained(tmp_path / each)
        assert "grad_precision" not in (tmp_path / each / "config.json").read_text()
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, init_lora_weights=False, **targets)
        model = peft.get_peft_model(base, config).eval()
        model(IDS, labels=IDS).loss.backward()
        gradients[each] = torch.cat([p.grad.flatten() for p in trainable(model).values()])
    assert 1e-4 < (gradients["fast"] - gradients["exact"]).norm() / gradients["exact"].norm() < 0.03


def test_a_config_asks_a_packed_checkpoint_for_fast_gradients(tmp_path):
    load_exact(save_model("llama", tmp_path / "float")).save_pretrained(tmp_path / "packed")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "packed", quantization_config=packmul.PackmulConfig(grad_precision="fast")
    )
    assert model.model.layers[0].mlp.up_proj.grad_precision == "fast"
