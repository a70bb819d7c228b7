"""From a GGUF file's metadata to a config.json, and back."""

import math
from collections.abc import Mapping
from typing import Any

from packmul._blueprints.architectures import ARCHITECTURES
from packmul._blueprints.blueprint import Blueprint
from packmul._files.config import MOST_LAYERS
from packmul._files.stores import Tensors
from packmul._files.tools.gguf import rope
from packmul._files.tools.gguf.metadata import Metadata
from packmul._files.tools.gguf.models import MODELS

Shapes = Mapping[str, tuple[int, ...]]

# llama.cpp knows Gemma's largest models by their layers, and scales their queries otherwise.
_LARGEST_GEMMAS = {"gemma2": 46, "gemma3_text": 62}
_WINDOW_PERIODS = {"gemma2": 2, "gemma3_text": 6, "gpt_oss": 2}
_CAPS = {"attn_logit_softcapping": "attention_cap", "final_logit_softcapping": "logit_cap"}


def config_of(metadata: Mapping[str, Any], shapes: Shapes, ropes: Tensors) -> dict[str, Any]:
    """`shapes` are of all the tensors, by their names in the file, and `ropes` are RoPE's."""
    architecture = Metadata(metadata, "general").text("architecture")
    own = Metadata(metadata, architecture)
    kind = _model_type(architecture, own)
    if "token_embd.weight" not in shapes:
        raise ValueError("it has no token_embd.weight, so it is not a whole model")
    if not own.flag("attention.causal", True):
        raise ValueError("its attention is not causal, which is not read")
    layers, hidden = own.count("block_count"), own.count("embedding_length")
    if layers > MOST_LAYERS:
        raise ValueError(f"block_count is {layers}, but the limit is {MOST_LAYERS}")
    heads, context = own.count("attention.head_count"), own.count("context_length")
    config = {
        "model_type": kind,
        "architectures": [ARCHITECTURES[kind].class_name],
        "dtype": "float32",
        "vocab_size": shapes["token_embd.weight"][0],
        "tie_word_embeddings": "output.weight" not in shapes,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    if kind == "gpt2":
        return config | {
            "n_layer": layers,
            "n_embd": hidden,
            "n_head": heads,
            "n_positions": context,
            "n_inner": own.count("feed_forward_length"),
            "layer_norm_epsilon": own.number("attention.layer_norm_epsilon"),
        }
    head_size = own.count("attention.key_length", hidden // heads)
    if own.count("attention.value_length", head_size) != head_size:
        raise ValueError("its keys and values differ in length, which is not read")
    config |= {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": own.count("feed_forward_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": own.count("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": context,
        "rms_norm_eps": own.number("attention.layer_norm_rms_epsilon"),
    }
    config |= _rope_settings(kind, own, ropes, head_size) | _windows(kind, own, layers)
    return config | _peculiar(kind, own, shapes, config)


def _model_type(architecture: str, own: Metadata) -> str:
    if architecture == "llama" and own.count("expert_count", 0, least=0):
        return "mixtral"
    if architecture == "llama" and own.count("attention.sliding_window", 0, least=0):
        return "mistral"
    for kind, model in MODELS.items():
        if model.architecture == architecture:
            return kind
    known = ", ".join(dict.fromkeys(model.architecture for model in MODELS.values()))
    raise ValueError(f"its architecture is {architecture}, but those that are read are {known}")


def _rope_settings(kind: str, own: Metadata, ropes: Tensors, head_size: int) -> dict[str, Any]:
    dimensions = own.count("rope.dimension_count", head_size)
    parameters = rope.for_config(own, ropes, dimensions)
    if kind == "gpt_oss" and "truncate" in parameters:  # which older files don't record
        parameters["truncate"] = own.flag("rope.scaling.yarn_truncate", False)
    if dimensions != head_size:
        if kind != "phi3" or dimensions > head_size:
            raise ValueError(
                f"RoPE over {dimensions} of a head's {head_size} is not read for {kind}"
            )
        parameters["partial_rotary_factor"] = dimensions / head_size
    if kind == "gemma3_text":
        local = {"rope_type": "default", "rope_theta": own.number("rope.freq_base_swa", 10_000)}
        return {"rope_parameters": {"full_attention": parameters, "sliding_attention": local}}
    if own.number("rope.freq_base_swa", parameters["rope_theta"]) != parameters["rope_theta"]:
        raise ValueError(f"another RoPE for the sliding layers is not read for {kind}")
    if kind == "phi3":
        original = own.count("rope.scaling.original_context_length", own.count("context_length"))
        return {"rope_parameters": parameters, "original_max_position_embeddings": original}
    return {"rope_parameters": parameters}


def _windows(kind: str, own: Metadata, layers: int) -> dict[str, Any]:
    window = own.count("attention.sliding_window", 4096 if kind == "gemma2" else 0, least=0)
    if kind not in _WINDOW_PERIODS:
        return {"sliding_window": window or None} if kind in ("mistral", "mixtral", "phi3") else {}
    key = "attention.sliding_window_pattern"
    if isinstance(own.get(key), int | None):
        period = own.count(key, _WINDOW_PERIODS[kind], least=0)
        sliding = [not period or (index + 1) % period != 0 for index in range(layers)]
    else:
        sliding = own.numbers(key, layers, 0)
    return {
        "sliding_window": window or own.count("context_length"),
        "layer_types": [
            f"{'sliding' if each and window else 'full'}_attention" for each in sliding
        ],
    }


def _peculiar(
    kind: str, own: Metadata, shapes: Shapes, config: Mapping[str, Any]
) -> dict[str, Any]:
    if kind == "llama":
        parts = {"attention_bias": "attn_q", "mlp_bias": "ffn_up"}
        return {key: f"blk.0.{part}.bias" in shapes for key, part in parts.items()}
    if kind in _LARGEST_GEMMAS:
        is_largest = config["num_hidden_layers"] == _LARGEST_GEMMAS[kind]
        share = config["hidden_size"] // config["num_attention_heads"]
        usual = zip(_CAPS, (50, 30) if kind == "gemma2" else (0, 0), strict=True)
        caps = {key: own.number(key, cap) or None for key, cap in usual}
        return caps | {"query_pre_attn_scalar": share if is_largest else config["head_dim"]}
    if not ARCHITECTURES[kind].experts:
        return {}
    count = own.count("expert_count")
    width = own.count("expert_feed_forward_length", config["intermediate_size"])
    active = {"num_experts_per_tok": own.count("expert_used_count")}
    if kind == "qwen3_moe":
        return active | {
            "num_experts": count,
            "moe_intermediate_size": width,
            "norm_topk_prob": True,
        }
    return active | {"num_local_experts": count, "intermediate_size": width}


def metadata_of(kind: str, blueprint: Blueprint, shapes: Shapes) -> tuple[dict[str, Any], Tensors]:
    """With RoPE's tensors. It raises ValueError unless they say all that the config does."""
    architecture, model, config = MODELS[kind].architecture, blueprint.model, blueprint.config
    norm = "layer_norm_epsilon" if kind == "gpt2" else "layer_norm_rms_epsilon"
    hidden, windows = config.count("hidden_size"), [layer["window"] for layer in blueprint.layers]
    inner = (
        config.count("n_inner", 4 * hidden) if kind == "gpt2" else config.count("intermediate_size")
    )
    own = {
        "vocab_size": shapes["token_embd.weight"][0],
        "block_count": len(windows),
        "context_length": blueprint.context,
        "embedding_length": hidden,
        "feed_forward_length": inner,
        "attention.head_count": model["heads"],
        "attention.head_count_kv": model["kv_heads"],
        "attention.key_length": model["head_size"],
        "attention.value_length": model["head_size"],
        f"attention.{norm}": model["norm_epsilon"],
    }
    if "active_experts" in model:
        own["expert_count"] = config.count("num_experts", config.get("num_local_experts"))
        own["expert_used_count"] = model["active_experts"]
        own["expert_feed_forward_length"] = config.count("moe_intermediate_size", inner)
    own |= {key: model[name] for key, name in _CAPS.items() if name in model}
    if any(windows):
        own["attention.sliding_window"] = max(windows)
    if kind in _WINDOW_PERIODS and any(windows):
        usual = [(index + 1) % _WINDOW_PERIODS[kind] != 0 for index in range(len(windows))]
        if (sliding := list(map(bool, windows))) != usual:
            own["attention.sliding_window_pattern"] = sliding
    ropes: Tensors = {}
    if kind != "gpt2":
        keys, ropes = rope.for_file(min(blueprint.layers, key=_window)["rope"], architecture)
        own |= keys
    if kind == "gemma3_text" and any(windows):
        own["rope.freq_base_swa"] = max(blueprint.layers, key=_window)["rope"]["theta"]
    metadata = {"general.architecture": architecture}
    return metadata | {f"{architecture}.{key}": value for key, value in own.items()}, ropes


def _window(layer: Mapping[str, Any]) -> int:
    return int(layer["window"])


def first_difference(wanted: Blueprint, read: Blueprint) -> str | None:
    """A setting that a file, as it is read back, would get wrong."""

    def settings(blueprint: Blueprint) -> dict[str, Any]:
        found = dict(blueprint.model)
        for index, layer in enumerate(blueprint.layers):
            own = layer["rope"] or {}
            # Divisors of RoPE's frequencies have several names.
            scaling = {"llama3": "longrope"}.get(own.get("scaling", ""), own.get("scaling"))
            shown = {**layer, "rope": scaling, "RoPE's theta": own.get("theta")}
            found |= {f"{key} in layer {index}": value for key, value in shown.items()}
        return found

    ours, theirs = settings(wanted), settings(read)
    for key in {**ours, **theirs}:
        a, b = ours.get(key), theirs.get(key)
        if a != b and not (
            isinstance(a, float) and isinstance(b, float) and math.isclose(a, b, rel_tol=1e-6)
        ):
            return f"{key} would be {b}, not {a}"
    return None
