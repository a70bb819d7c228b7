"""Models of well-known shapes with random weights, at 4.5 bits for packmul and for llama.cpp."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

import packmul
from packmul._tensor import portable_tensors

CONTEXT = 4096


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    vocabulary: int
    experts: int = 0
    active: int = 0


SHAPES = {
    "SmolLM2-135M": Shape(30, 576, 1536, 9, 3, 49152),
    "Llama-3.2-1B": Shape(16, 2048, 8192, 32, 8, 128256),
    "4 of 32 experts": Shape(8, 2048, 768, 16, 4, 32000, experts=32, active=4),
}


def _weights(shape: Shape) -> Iterator[tuple[str, str, NDArray[Any]]]:
    """Each under Transformers' name and GGUF's. Experts' gate and up are apart, as in GGUF."""
    random = np.random.default_rng(0)

    def noise(*lengths: int) -> NDArray[Any]:
        return random.standard_normal(lengths, np.float32) * 0.02

    hidden, keys = shape.hidden, shape.hidden // shape.heads * shape.kv_heads
    ones = np.ones(hidden, np.float32)
    yield "model.embed_tokens.weight", "token_embd", noise(shape.vocabulary, hidden)
    yield "model.norm.weight", "output_norm", ones
    stack, ending = ((shape.experts,), "_exps") if shape.experts else ((), "")
    mlp = "mlp.experts.{}_proj" if shape.experts else "mlp.{}_proj.weight"
    for i in range(shape.layers):
        layer = [
            ("input_layernorm.weight", "attn_norm", ones),
            ("post_attention_layernorm.weight", "ffn_norm", ones),
            ("self_attn.q_proj.weight", "attn_q", noise(hidden, hidden)),
            ("self_attn.k_proj.weight", "attn_k", noise(keys, hidden)),
            ("self_attn.v_proj.weight", "attn_v", noise(keys, hidden)),
            ("self_attn.o_proj.weight", "attn_output", noise(hidden, hidden)),
            (mlp.format("gate"), f"ffn_gate{ending}", noise(*stack, shape.inner, hidden)),
            (mlp.format("up"), f"ffn_up{ending}", noise(*stack, shape.inner, hidden)),
            (mlp.format("down"), f"ffn_down{ending}", noise(*stack, hidden, shape.inner)),
        ]
        if shape.experts:
            layer.append(("mlp.gate.weight", "ffn_gate_inp", noise(shape.experts, hidden)))
        for ours, theirs, values in layer:
            yield f"model.layers.{i}.{ours}", f"blk.{i}.{theirs}", values


def write_floats(shape: Shape, folder: Path) -> None:
    """A dense model in float16."""
    config = {
        "model_type": "llama",
        "tie_word_embeddings": True,
        "num_hidden_layers": shape.layers,
        "max_position_embeddings": CONTEXT,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.inner,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "vocab_size": shape.vocabulary,
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: values.astype(np.float16) for name, _, values in _weights(shape)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write(shape: Shape, folder: Path) -> None:
    """A checkpoint in `affine4`, and beside it model.gguf in Q4_0, of the same weights."""
    import gguf

    peer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    peer.add_tokenizer_model("no_vocab")
    peer.add_layer_norm_rms_eps(1e-5)
    config: dict[str, Any] = {
        "model_type": "mixtral" if shape.experts else "llama",
        "dtype": "bfloat16",
        "tie_word_embeddings": True,
        "quantization_config": {"quant_method": "packmul", "format_version": 1},
    }
    for key, add, value in (
        ("num_hidden_layers", peer.add_block_count, shape.layers),
        ("max_position_embeddings", peer.add_context_length, CONTEXT),
        ("hidden_size", peer.add_embedding_length, shape.hidden),
        ("intermediate_size", peer.add_feed_forward_length, shape.inner),
        ("num_attention_heads", peer.add_head_count, shape.heads),
        ("num_key_value_heads", peer.add_head_count_kv, shape.kv_heads),
        ("vocab_size", peer.add_vocab_size, shape.vocabulary),
        ("num_local_experts", peer.add_expert_count, shape.experts),
        ("num_experts_per_tok", peer.add_expert_used_count, shape.active),
    ):
        if value:
            config[key] = value
            add(value)

    tensors: dict[str, NDArray[Any]] = {}
    q4_0 = gguf.GGMLQuantizationType.Q4_0
    for ours, theirs, values in _weights(shape):
        if values.ndim == 1 or theirs.endswith("gate_inp"):
            tensors[ours] = values
            peer.add_tensor(f"{theirs}.weight", values)
            continue
        peer.add_tensor(f"{theirs}.weight", gguf.quantize(values, q4_0), raw_dtype=q4_0)
        if ours.endswith("experts.gate_proj"):
            tensors[ours] = values
            continue
        if ours.endswith("experts.up_proj"):
            gate = tensors.pop(ours.replace("up_proj", "gate_proj"))
            ours, values = ours.replace("up_proj", "gate_up_proj"), np.hstack([gate, values])
        q = packmul.quantize(values.astype(np.float16), "affine4")
        tensors |= portable_tensors(ours, q.to_tensors())
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    peer.write_header_to_file()
    peer.write_kv_data_to_file()
    peer.write_tensors_to_file()
    peer.close()
