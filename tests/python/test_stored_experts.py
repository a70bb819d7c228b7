"""The ways in which files hold experts: fused, turned, or packed one by one."""

import pytest
import torch
import transformers

import packmul
from popular_models import save
from shrunk_models import save_shrunk
from support import assert_same_tensors
from tiny_models import edited, load_exact, logits, tensors_of

BITSANDBYTES = {"quant_method": "bitsandbytes", "load_in_4bit": True}


def one_by_one(source, folder, choose):
    """Packs each projection as bitsandbytes does. Gives that, and a float copy of its values."""
    packed = {
        name: choose(name, tensor)
        for name, tensor in tensors_of(source).items()
        if name.endswith(("_proj.weight", ".w1.weight", ".w2.weight", ".w3.weight"))
    }
    parts = {
        name.removesuffix("weight") + part: tensor
        for name, q in packed.items()
        for part, tensor in q.to_tensors("bitsandbytes").items()
    }
    values = {name: packmul.dequantize(q) for name, q in packed.items()}
    return (
        edited(
            source,
            folder / "bnb",
            lambda t: t.update(parts),
            lambda c: c.update(quantization_config=BITSANDBYTES),
        ),
        edited(source, folder / "decoded", lambda t: t.update(values)),
    )


@pytest.mark.parametrize(
    ("name", "sizes", "options"),
    [
        ("qwen3_moe", {"moe_intermediate_size": 64}, {"format": "nf4", "double_quant": True}),
        ("mixtral", {}, {"format": "fp4"}),
        # Groups that run over the ends of rows, and a short last one in each expert.
        (
            "mixtral",
            {"intermediate_size": 20},
            {"format": "nf4", "group_size": 512, "double_quant": True},
        ),
    ],
)
def test_bitsandbytes_s_experts_keep_their_values(name, sizes, options, tmp_path, cli):
    save_shrunk(name, tmp_path / "float", **sizes)
    theirs, decoded = one_by_one(
        tmp_path / "float",
        tmp_path,
        lambda _, tensor: packmul.quantize(tensor, axis=None, **options),
    )
    expected = transformers.AutoModelForCausalLM.from_pretrained(decoded)
    cli("convert", theirs, tmp_path / "ours", "--layout", "packmul")
    for folder in (theirs, tmp_path / "ours"):
        model = load_exact(folder)
        assert model.model.layers[1].mlp.experts.down_proj.quantized().format == options["format"]
        torch.testing.assert_close(logits(model), logits(expected), rtol=0, atol=1e-4)
        torch.testing.assert_close(
            model.dequantize().state_dict(), expected.state_dict(), rtol=0, atol=0
        )
    native = packmul.LanguageModel(theirs, precision="exact").logits([3, 4, 5])
    wanted = logits(expected, torch.tensor([[3, 4, 5]]))[0]
    torch.testing.assert_close(torch.tensor(native), wanted, rtol=0, atol=1e-4)


def test_experts_in_different_formats_are_refused(tmp_path):
    def choose(name, tensor):
        return packmul.quantize(tensor, "fp4" if ".experts.2." in name else "nf4", axis=None)

    save_shrunk("mixtral", tmp_path / "float")
    with pytest.raises(ValueError, match=r"experts\.\w+: .* are packed differently"):
        packmul.from_pretrained(one_by_one(tmp_path / "float", tmp_path, choose)[0])


def test_qwen3_vl_s_experts_come_either_way_round(tmp_path, cli):
    """Its gate and up make a square, which does not show which way it lies."""

    def turn(tensors):
        tensors.update({n: t.mT.copy() for n, t in tensors.items() if ".experts." in n})

    save("qwen3_vl_moe", tmp_path / "float")
    cli("quantize", tmp_path / "float", tmp_path / "a")
    cli("quantize", edited(tmp_path / "float", tmp_path / "turned", turn), tmp_path / "b")
    assert any(name.endswith("experts.gate_up_proj.spec") for name in tensors_of(tmp_path / "a"))
    assert_same_tensors(tensors_of(tmp_path / "b"), tensors_of(tmp_path / "a"))


def test_what_transformers_rearranges_as_it_loads_stays_in_float(tmp_path, cli):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 96}
    if "nomic_bert" not in transformers.CONFIG_MAPPING:
        pytest.skip("this Transformers has no Nomic BERT")
    config = transformers.AutoConfig.for_model("nomic_bert", intermediate_size=64, **sizes)
    model = transformers.AutoModelForMaskedLM.from_config(config).eval()
    model.save_pretrained(tmp_path / "float")
    report = cli("quantize", tmp_path / "float", tmp_path / "out", "--format", "affine8")
    assert "Wqkv" in report
    torch.testing.assert_close(
        logits(load_exact(tmp_path / "out")), logits(model), rtol=0, atol=0.02
    )
