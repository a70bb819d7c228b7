"""`quantize` and `convert` refuse a checkpoint that lacks something, though they have no model."""

import re

import pytest

from popular_models import save
from tiny_models import edited

LACKS = {
    "llama": {
        r"layers\.1\.": "config.json has 2 layers",
        r"layers\.0\.": "model.layers.0.",
        r"layers\.": "all its layers",
        r"1\.mlp\.down_proj": "model.layers.1.mlp.down_proj.weight",
        r"input_layernorm": "model.layers.0.input_layernorm.weight",
        r"model\.norm": "model.norm.weight",
        r"embed_tokens": "model.embed_tokens.weight",
        r"lm_head": "lm_head.weight",
    },
    "gpt2": {r"h\.1\.": "transformer.h.1.", r"0\.attn\.c_proj\.bias": "h.0.attn.c_proj.bias"},
    "mixtral": {
        r"1\.block_sparse_moe\.experts\.3\.": "config.json has 4 experts",
        r"experts\.2\.w3": "experts.2.w3.weight is missing",
        r"0\.block_sparse_moe\.gate": "model.layers.0.block_sparse_moe.gate.weight",
    },
    "lfm2": {r"k_proj": "layers.1.self_attn.k_proj.weight", r"0\.feed_forward\.w2": "w2.weight"},
    "bert": {r"layer\.1\.output\.dense": "bert.encoder.layer.1.output.dense"},
    "t5": {r"decoder\.block\.1\.": "decoder.block.1.", r"encoder\.block\.1\.": "encoder.block.1."},
    "llava": {r"vision.*layers\.1\.": "encoder.layers.1.", r"language.*layers\.1\.": "2 layers"},
}


def without(pattern):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if re.search(pattern, name)]


@pytest.mark.parametrize("model_type", LACKS)
def test_what_is_missing_is_named(model_type, tmp_path, cli):
    save(model_type, tmp_path / "float")
    for i, (pattern, message) in enumerate(LACKS[model_type].items()):
        lacking = edited(tmp_path / "float", tmp_path / str(i), without(pattern))
        assert message in cli("quantize", lacking, tmp_path / "out", fails=True)
        assert not (tmp_path / "out").exists()


def test_a_lost_head_is_not_taken_for_a_tied_one(tmp_path, cli):
    save("llama", tmp_path / "float")
    cli("quantize", tmp_path / "float", tmp_path / "packed")
    lacking = edited(tmp_path / "packed", tmp_path / "lacking", without("lm_head"))
    error = cli("convert", lacking, tmp_path / "out", "--layout", "mlx", fails=True)
    assert "lacks lm_head.weight" in error
