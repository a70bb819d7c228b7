"""Checking a config.json, which is not trusted, before anything is built from it."""

import re
from collections.abc import Mapping
from typing import Any

# Transformers makes an object for each, before it has looked at a single weight.
MOST_LAYERS = 4096
MOST_EXPERTS = 65536
_COUNTS = {
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers"), MOST_LAYERS),
    **dict.fromkeys(
        ("encoder_layers", "decoder_layers", "num_decoder_layers", "depth"), MOST_LAYERS
    ),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), MOST_EXPERTS),
    "num_labels": 1 << 20,
}

# For the commonest architectures, the axes of float weights that the config gives outright.
_LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "olmo", "olmo2")
_AXES = {
    "embed_tokens": ("vocab_size", "hidden_size"),
    **{f"self_attn.{name}_proj": (None, "hidden_size") for name in "qkv"},
    "self_attn.o_proj": ("hidden_size", None),
    "mlp.gate_proj": ("intermediate_size", "hidden_size"),
    "mlp.up_proj": ("intermediate_size", "hidden_size"),
    "mlp.down_proj": ("hidden_size", "intermediate_size"),
}
_WEIGHT = re.compile(r"model\.(?:layers\.\d+\.)?(.*)\.weight")


def check_config(config: Mapping[str, Any], where: object) -> None:
    for key, value in config.items():
        if key in _COUNTS and isinstance(value, (int, float)) and value > _COUNTS[key]:
            raise ValueError(f"{where}: {key} is {value}, but the limit is {_COUNTS[key]}")
        if key == "text_config" and value is not None and not isinstance(value, dict):
            raise ValueError(f"{where}: {key} must be an object, not {value!r}")
        if key.endswith("_config") and isinstance(value, dict):
            check_config(value, where)


def refuse_code(config: Mapping[str, Any], where: object) -> None:
    """A config can have Transformers fetch kernels from the Hub, or read any file for weights."""
    for key, value in config.items():
        if "_implementation" in key and "/" in str(value):
            raise ValueError(
                f"{where}: {key} names remote code, {value!r}; that needs trust_remote_code=True"
            )
        if key == "transformers_weights" and not re.fullmatch(r"[^/]*\.safetensors", str(value)):
            raise ValueError(
                f"{where}: {key} must be a safetensors file in the folder, not {value!r}"
            )
        if key.endswith("_config") and isinstance(value, dict):
            refuse_code(value, where)


def check_shape(
    config: Mapping[str, Any], where: object, name: str, shape: tuple[int, ...]
) -> None:
    found = _WEIGHT.fullmatch(name)
    if not found or config.get("model_type") not in _LLAMA_LIKE:
        return
    axes = _AXES.get(found[1], ())
    for length, setting in zip(shape, axes, strict=False):
        if setting is not None and config.get(setting, length) != length:
            raise ValueError(
                f"{where}: {name} has shape {shape}, but config.json has "
                f"{setting} {config[setting]!r}"
            )
