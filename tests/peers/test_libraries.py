"""Other libraries, on their defaults, with packed models."""

import copy

import datasets
import diffusers
import peft
import pytest
import safetensors.torch
import torch
import transformers
import trl
from sentence_transformers import SentenceTransformer

import packmul
from packmul._cli.main import main
from tiny_models import add_tokenizer, float_matrices, save_model

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["The ferry leaves at dawn.", "She tuned the old piano.", "Interest rates rose."]


def words(start, count):
    return " ".join(f"w{i}" for i in range(start, start + count))


@pytest.mark.filterwarnings("ignore:packmul decodes")
@pytest.mark.parametrize("vocabulary", [96, 10000], ids=["whole head", "head in chunks"])
@pytest.mark.parametrize("trainer", ["SFT", "DPO"])
def test_trl_trains_as_on_the_decoded_model(trainer, vocabulary, tmp_path):
    source = transformers.AutoModelForCausalLM.from_pretrained(save_model("tied", tmp_path))
    source.resize_token_embeddings(vocabulary, mean_resizing=False)
    source.save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(add_tokenizer(tmp_path))
    tokenizer.pad_token, tokenizer.eos_token = "w0", "w2"
    rows = [{"text": words(i + 3, 12)} for i in range(8)]
    if trainer == "DPO":
        answers = {"chosen": " " + words(20, 4), "rejected": " " + words(40, 4)}
        rows = [{"prompt": words(i + 3, 4), **answers} for i in range(8)]

    losses = []
    for dequantize in (False, True):
        torch.manual_seed(0)
        settings = getattr(trl, f"{trainer}Config")(
            tmp_path / "run", max_steps=16, learning_rate=0.003, logging_steps=1, use_cpu=True
        )
        run = getattr(trl, f"{trainer}Trainer")(
            packmul.from_pretrained(tmp_path, "nf4", dequantize=dequantize),
            args=settings,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
        )
        run.train()
        losses.append([entry["loss"] for entry in run.state.log_history if "loss" in entry])
        assert dequantize or all("lora_" in name for name in float_matrices(run.model))
    assert losses[0][-1] < 0.9 * losses[0][0]
    assert losses[0] == pytest.approx(losses[1], abs=0.03)  # TRL's default type is bfloat16


def test_sentence_transformers(tmp_path):
    expected = SentenceTransformer(ENCODER, device="cpu").encode(SENTENCES)
    options = {"quantization_config": packmul.PackmulConfig("affine8")}
    loaded = SentenceTransformer(ENCODER, device="cpu", model_kwargs=options)
    loaded.save(str(tmp_path / "saved"))
    assert main(["quantize", ENCODER, str(tmp_path / "written"), "--format", "affine8"]) == 0
    for model in (
        loaded,
        packmul.quantize_model(SentenceTransformer(ENCODER, device="cpu"), "affine8"),
        *(SentenceTransformer(str(tmp_path / name), device="cpu") for name in ("saved", "written")),
    ):
        assert not float_matrices(model)
        assert (model.encode(SENTENCES) * expected).sum(axis=1).min() > 0.995


@pytest.mark.filterwarnings("error:packmul")
@torch.no_grad()
def test_a_diffusers_transformer(tmp_path):
    torch.manual_seed(0)
    kind = diffusers.FluxTransformer2DModel
    dense = kind(
        in_channels=16, num_layers=1, num_single_layers=1, attention_head_dim=16,
        num_attention_heads=4, joint_attention_dim=32, pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    ).eval()  # fmt: skip
    inputs = {
        "hidden_states": torch.randn(2, 16, 16),
        "encoder_hidden_states": torch.randn(2, 6, 32),
        "pooled_projections": torch.randn(2, 32),
        "timestep": torch.tensor([0.2, 0.9]),
        "img_ids": torch.rand(16, 3),
        "txt_ids": torch.rand(6, 3),
    }
    packed = packmul.quantize_model(copy.deepcopy(dense), "affine8")
    actual, expected = packed(**inputs).sample, dense(**inputs).sample
    assert not float_matrices(packed)
    assert 0 < (actual - expected).norm() < 0.03 * expected.norm()

    packed.save_pretrained(tmp_path)
    with torch.device("meta"):
        again = packmul.quantize_model(kind.from_config(kind.load_config(tmp_path))).eval()
    state = safetensors.torch.load_file(tmp_path / "diffusion_pytorch_model.safetensors")
    again.load_state_dict(state, assign=True)
    assert torch.equal(again(**inputs).sample, actual)
    with pytest.raises((ValueError, RuntimeError), match="shape"):
        kind.from_pretrained(tmp_path)
