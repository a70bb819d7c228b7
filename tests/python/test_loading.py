"""What Transformers' users expect of a model, and of `from_pretrained`'s keywords."""

import pickle
import sys

import pytest
import torch
import transformers

import packmul
from support import CHECKPOINTS
from tiny_models import IDS, edited, float_matrices, load_exact, logits, save_model

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 4}


def error(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm())


@torch.no_grad()
def test_what_a_model_keeps_in_float32_computes_in_it(tmp_path, cli):
    torch.manual_seed(0)
    sizes = {"d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(vocab_size=96, feed_forward_proj="gated-gelu", **sizes)
    model = transformers.T5ForConditionalGeneration(config).eval()
    for name, parameter in model.named_parameters():  # so that these products overflow float16
        parameter *= 2000 if ".wo." in name else 10 if ".wi_" in name else 1
    model.save_pretrained(tmp_path / "float")
    cli("quantize", tmp_path / "float", tmp_path / "packed", "--format", "affine8")
    for folder, dequantize in (("float", False), ("packed", False), ("packed", True)):
        options = {"dtype": torch.float16, "precision": "exact", "dequantize": dequantize}
        packed = packmul.from_pretrained(tmp_path / folder, "affine8", **options)
        block = packed.encoder.block[0].layer[1].DenseReluDense
        assert (block.wi_0.weight.dtype, block.wo.weight.dtype) == (torch.float16, torch.float32)
        outputs = (each(IDS, decoder_input_ids=IDS).logits for each in (packed, model))
        assert error(*outputs) < 0.1


def test_parameters_are_counted_as_in_float_and_memory_as_it_is(tmp_path):
    folder = save_model("mixtral", tmp_path)
    model, dense = load_exact(folder), load_exact(folder, dequantize=True)
    assert model.num_parameters() == dense.num_parameters()
    held = sum(parameter.nbytes for parameter in model.parameters())
    assert model.get_memory_footprint(False) == held < dense.get_memory_footprint() / 4


@pytest.mark.filterwarnings("ignore:.*packed weight")
@pytest.mark.parametrize("kind", ["llama", "tied", "gemma"])
@pytest.mark.parametrize("size", [90, 100])
def test_resizing_keeps_the_old_tokens(kind, size, tmp_path):
    model = load_exact(save_model(kind, tmp_path / "float"))
    ids = IDS % 90
    expected = logits(model, ids)[..., :size]
    model.resize_token_embeddings(size)
    assert logits(model, ids).shape[-1] == size
    torch.testing.assert_close(logits(model, ids)[..., :96], expected, rtol=0, atol=1e-4)
    model.save_pretrained(tmp_path / "resized")
    again = load_exact(tmp_path / "resized")
    torch.testing.assert_close(logits(again, ids), logits(model, ids), rtol=0, atol=1e-4)
    assert not float_matrices(packmul.quantize_model(model))
    assert error(logits(model, ids)[..., :96], expected) < 0.03


@pytest.mark.parametrize("name", ["llama-mlx-4bit", "llama-bnb-nf4-nested", "llama-metal-4bit"])
def test_any_packed_checkpoint_takes_a_new_head(name, tmp_path):
    folder, auto = CHECKPOINTS / name, transformers.AutoModelForSequenceClassification
    options = {"num_labels": 3, "pad_token_id": 0}
    model = load_exact(folder, model_class=auto, **options)
    named = load_exact(folder, architectures=["LlamaForSequenceClassification"], **options)
    expected = load_exact(folder).model(IDS).last_hidden_state
    for each in (model, named):
        assert torch.equal(each.model(IDS).last_hidden_state, expected)
        each(IDS, labels=torch.tensor([0, 2])).loss.backward()
        assert each.score.weight.grad.shape == (3, 128)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load_exact(tmp_path)), logits(model))


def test_a_new_head_excuses_no_other_weight(tmp_path):
    source = CHECKPOINTS / "llama-mlx-4bit"
    folder = edited(source, tmp_path / "bad", lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(ValueError, match=r"lacks 1 weights, such as model\.norm\.weight"):
        load_exact(folder, model_class=transformers.AutoModelForSequenceClassification)


def test_a_packed_head_of_another_size_is_made_anew_when_asked(tmp_path):
    config = transformers.BertConfig(**SIZES, **HEADS, vocab_size=96, num_labels=20)
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path / "float")
    packed = load_exact(tmp_path / "float", overrides={"classifier": "int8"})
    packed.save_pretrained(tmp_path / "packed")
    with pytest.raises(ValueError, match=r"classifier\.\w+ has shape"):
        load_exact(tmp_path / "packed", num_labels=3)
    model = load_exact(tmp_path / "packed", num_labels=3, ignore_mismatched_sizes=True)
    assert float_matrices(model) == ["classifier.weight"]
    assert logits(model).shape == (2, 3)
    assert torch.equal(model.bert(IDS).pooler_output, packed.bert(IDS).pooler_output)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_key_mapping(kind, tmp_path):
    def rename(tensors):
        for name in list(tensors):
            tensors[name.replace("model.layers", "body.blocks")] = tensors.pop(name)

    source = save_model(kind, tmp_path / "float")
    model = packmul.from_pretrained(source)
    model.save_pretrained(tmp_path / "packed")
    mapping = {r"^body\.blocks": "model.layers"}
    for name in ("float", "packed"):
        folder = edited(tmp_path / name, tmp_path / f"renamed-{name}", rename)
        again, info = packmul.from_pretrained(folder, key_mapping=mapping, output_loading_info=True)
        assert not any(info.values())
        assert torch.equal(logits(again), logits(model))
    again = transformers.AutoModelForCausalLM.from_pretrained(folder, key_mapping=mapping)
    assert torch.equal(logits(again), logits(model))


def test_a_keyword_for_a_nested_config(tmp_path):
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**SIZES, **HEADS, vocab_size=96),
        vision_config=transformers.CLIPVisionConfig(**SIZES, **HEADS, image_size=28, patch_size=14),
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path)
    text = packmul.from_pretrained(tmp_path, text_config={"rms_norm_eps": 0.5}).config.text_config
    assert (text.rms_norm_eps, text.hidden_size) == (0.5, 64)


def test_the_float_half_of_a_tie_is_not_lost(tmp_path):
    model = load_exact(save_model("tied", tmp_path / "float"))
    model.lm_head = model.lm_head.to_float()
    model.lm_head.weight.data *= 2
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(load_exact(tmp_path / "saved")), logits(model))


@pytest.mark.filterwarnings("ignore:.*is now float")
def test_rwkv_rescales_its_own_weights(tmp_path):
    torch.manual_seed(0)
    config = transformers.RwkvConfig(**SIZES | {"num_hidden_layers": 3}, vocab_size=96)
    config.rescale_every = 2
    transformers.RwkvForCausalLM(config).save_pretrained(tmp_path)
    model = load_exact(tmp_path)
    expected = logits(load_exact(tmp_path, dequantize=True))
    torch.testing.assert_close(logits(model), expected, rtol=0, atol=1e-4)
    assert len(float_matrices(model)) - len(float_matrices(load_exact(tmp_path))) == 2


def test_a_model_with_layers_of_its_own_pickles(tmp_path):
    for kind in ("gemma", "gptoss"):
        model = load_exact(save_model(kind, tmp_path / kind))
        assert torch.equal(logits(pickle.loads(pickle.dumps(model))), logits(model))


def test_the_work_of_loading_grows_as_the_layers_do(tmp_path):
    """It is counted in calls, since a clock would be at the mercy of the machine."""
    calls = {}
    for layers in (1, 4, 32):
        config = transformers.LlamaConfig(**SIZES | {"num_hidden_layers": layers}, vocab_size=96)
        model = packmul.quantize_model(transformers.LlamaForCausalLM(config))
        model.save_pretrained(tmp_path / str(layers))
        events = []
        sys.setprofile(lambda *_, events=events: events.append(None))
        try:
            loaded = packmul.from_pretrained(tmp_path / str(layers))
        finally:
            sys.setprofile(None)
        calls[layers] = len(events)
        # A pattern for each weight, tried on each key, is quadratic without making any call.
        assert len(loaded._keys_to_ignore_on_load_unexpected or ()) < 5
    assert calls[32] < 8 * calls[4]
