"""The architectures that GGUF is read and written for, and llama.cpp's names for their parts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

_OUTSIDE = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_ATTENTION = {
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
}
_QKV = {f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"}
_HEAD_NORMS = {f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"}
_MLP = {f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
_STACKS = {f"ffn_{name}_exps": f"mlp.experts.{name}_proj" for name in ("gate", "up", "down")}
_DENSE = _ATTENTION | _QKV | _MLP
_ROUTED = _ATTENTION | _QKV | _STACKS | {"ffn_gate_inp": "mlp.gate"}
_GEMMA = _DENSE | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


@dataclass(frozen=True)
class GgufModel:
    architecture: str
    in_layers: Mapping[str, str]
    outside: Mapping[str, str] = field(default_factory=lambda: _OUTSIDE)
    layers: str = "model.layers"
    biased: str = ""  # a pattern for the parts that may have a bias
    # The rows of q and k are in RoPE's pairs, where Transformers has each head in two halves.
    pairs_rows: bool = False
    adds_one: bool = False  # to its norms

    def own_name(self, stored: str) -> str | None:
        """Transformers' name for a tensor. Each projection's experts are a stack."""
        found = re.fullmatch(r"(?:blk\.(\d{1,5})\.)?(\w+)\.(weight|bias)", stored)
        if not found or (found[3] == "bias" and not re.fullmatch(self.biased, found[2])):
            return None
        layer, part, kind = found.groups()
        if module := (self.in_layers if layer else self.outside).get(part):
            name = f"{self.layers}.{int(layer)}.{module}" if layer else module
            return name if part == "attn_sinks" else f"{name}.{kind}"
        return None

    def stored_name(self, own: str) -> str | None:
        """The reverse."""
        module, _, kind = (f"{own}.weight" if own.endswith(".sinks") else own).rpartition(".")
        found = re.fullmatch(rf"{re.escape(self.layers)}\.(\d+)\.(.*)", module)
        parts, module = (self.in_layers, found[2]) if found else (self.outside, module)
        part = next((part for part in parts if parts[part] == module), "")
        stored = f"blk.{found[1]}.{part}.{kind}" if found else f"{part}.{kind}"
        return stored if self.own_name(stored) == own else None


_LLAMA = GgufModel(
    "llama", _DENSE, biased=r"attn_(q|k|v|output)|ffn_(gate|up|down)", pairs_rows=True
)
_PHI3 = {
    "attn_qkv": "self_attn.qkv_proj",
    "ffn_up": "mlp.gate_up_proj",
    "ffn_down": "mlp.down_proj",
}
_GPT_OSS = {part: module for part, module in _ROUTED.items() if part != "ffn_norm"} | {
    "post_attention_norm": "post_attention_layernorm",
    "attn_sinks": "self_attn.sinks",
    "ffn_gate_inp": "mlp.router",
}

# By Transformers' model type. The first of an architecture's is its usual one.
MODELS = {
    "llama": _LLAMA,
    "mistral": GgufModel("llama", _DENSE, pairs_rows=True),
    "mixtral": GgufModel("llama", _ROUTED, pairs_rows=True),
    "qwen2": GgufModel("qwen2", _DENSE, biased="attn_[qkv]"),
    "qwen3": GgufModel("qwen3", _DENSE | _HEAD_NORMS),
    "qwen3_moe": GgufModel("qwen3moe", _ROUTED | _HEAD_NORMS),
    "gemma2": GgufModel("gemma2", _GEMMA, adds_one=True),
    "gemma3_text": GgufModel("gemma3", _GEMMA | _HEAD_NORMS, adds_one=True),
    "phi3": GgufModel("phi3", _ATTENTION | _PHI3),
    "gpt_oss": GgufModel("gpt-oss", _GPT_OSS, biased=r"attn_(q|k|v|output)|ffn_\w+"),
    "gpt2": GgufModel(
        "gpt2",
        {"attn_norm": "ln_1", "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj"}
        | {"ffn_norm": "ln_2", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"},
        {"token_embd": "transformer.wte", "position_embd": "transformer.wpe"}
        | {"output_norm": "transformer.ln_f", "output": "lm_head"},
        layers="transformer.h",
        biased=r"(attn|ffn)_\w+|output_norm",
    ),
}


def rows_in_pairs(stored: str, rows: int, head_size: int) -> NDArray[np.intp] | None:
    """For a tensor of q or k, which of Transformers' rows each of the file's is."""
    if not re.fullmatch(r"blk\.\d+\.attn_[qk]\.\w+", stored):
        return None
    if head_size % 2 or rows % head_size:
        raise ValueError(f"{stored} has {rows} rows, which are not whole heads of {head_size}")
    return np.arange(rows).reshape(-1, 2, head_size // 2).swapaxes(1, 2).ravel()
