"""The config.json of an MLX checkpoint, where it differs from Transformers'."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from packmul._files.tools.mlx.models import WRAPPED, WRAPPERS

Config = Mapping[str, Any]

# A wrapper's settings that its language model needs.
_INHERITED = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype"),
    *("quantization", "quantization_config"),
)
_LLAMAS = {"llama", "mistral", "ministral3"}
_GRANITE_LAYERS = {"linear_attention": "mamba", "full_attention": "attention"}


def language_model_of(config: Config) -> dict[str, Any]:
    """The config of a wrapper's language model, as a model of its own."""
    own = dict(config.get("text_config") or config)
    if own.get("model_type") in (None, config["model_type"]):
        own["model_type"] = WRAPPERS[config["model_type"]]
    own.pop("architectures", None)
    if "tie_word_embeddings" in config and not own.get("tie_word_embeddings"):
        own["tie_word_embeddings"] = config["tie_word_embeddings"]
    return own | {key: config[key] for key in _INHERITED if config.get(key) is not None}


def type_in_mlx(config: Config) -> str:
    """What to look up in `MODELS`: for a wrapper, its language model, if mlx-lm runs that there."""
    kind = str(config.get("model_type"))
    if kind not in WRAPPERS:
        return kind
    inner = str(language_model_of(config)["model_type"])
    return (
        inner
        if inner == WRAPPERS[kind] or {inner, WRAPPERS[kind]} <= _LLAMAS
        else f"{kind} with {inner}"
    )


def lost_its_towers(config: Config) -> bool:
    """Whether mlx-lm has made this a language model alone, which it does without saying so."""
    wraps = str(config.get("model_type")) in WRAPPERS
    return wraps and "quantization" in config and not config.get("vision_config")


def for_mlx(config: Config, tied: bool) -> dict[str, Any]:
    """Told of a tie, mlx-lm ignores a head, and it has its own idea of an absent setting."""
    kind, tie = str(config.get("model_type")), {"tie_word_embeddings": tied}
    if kind in WRAPPERS:
        text = _with_older_names(language_model_of(config))
        outer = {key: value for key, value in config.items() if key != "vision_config"}
    elif kind in WRAPPED:
        text = _with_older_names(config)
        outer = {key: config[key] for key in _INHERITED if key in config}
        outer["model_type"] = WRAPPED[kind]
    else:
        return _with_older_names(config) | tie
    sizes = {key: text[key] for key in ("vocab_size",) if key in text}
    return outer | sizes | tie | {"text_config": text | tie}


def _with_older_names(config: Config) -> dict[str, Any]:
    """mlx-lm reads the names of Transformers 4, and takes a default for one that is absent."""
    kind = str(config.get("model_type"))
    older = _rope(config.get("rope_parameters"))
    if kind == "llama" and older == {"rope_theta": 10000}:  # its default
        older = {}
    result = dict(config)
    with contextlib.suppress(LookupError, TypeError):  # an older config, which needs nothing
        older |= _OLDER_NAMES[kind](config)
    with contextlib.suppress(LookupError, TypeError):
        result |= _OLDER_VALUES[kind](config)
    return result | {key: value for key, value in older.items() if result.get(key) is None}


def _rope(rope: object) -> dict[str, Any]:
    if not isinstance(rope, dict):
        return {}
    older = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if rope.get("rope_type", "default") != "default":
        older["rope_scaling"] = rope | {"type": rope["rope_type"]}
    return older


def _period(config: Config) -> int:
    """mlx-lm has every n-th layer attend fully, where Transformers lists the layers."""
    full = [kind == "full_attention" for kind in config["layer_types"]]
    period = [*full, True].index(True) + 1
    if full != [(i + 1) % period == 0 for i in range(len(full))]:
        raise ValueError(
            f"mlx-lm needs the layer_types of {config['model_type']} to repeat evenly, and end "
            "each turn with full_attention; use --layout packmul"
        )
    return period


def _gemma3(config: Config) -> dict[str, Any]:
    older: dict[str, Any] = {}
    if "layer_types" in config:
        older["sliding_window_pattern"] = _period(config)
    if ropes := config.get("rope_parameters"):
        older |= _rope(ropes["full_attention"])
        older["rope_local_base_freq"] = ropes["sliding_attention"]["rope_theta"]
    return older


def _attention(config: Config) -> dict[str, Any]:
    """mlx-lm wants these even where they say nothing."""
    older = {"head_dim": config["hidden_size"] // config["num_attention_heads"]}
    return {"rope_scaling": None} | older | _rope(config.get("rope_parameters"))


def _experts(config: Config) -> dict[str, Any]:
    return {"num_experts": config.get("num_experts") or config["num_local_experts"]}


def _interval(config: Config) -> dict[str, Any]:
    return {"full_attention_interval": _period(config)}


def _rotated(config: Config) -> float:
    return float(config["rope_parameters"].get("partial_rotary_factor", 1))


_Settings = Mapping[str, Callable[[Config], dict[str, Any]]]
# For those that a config lacks.
_OLDER_NAMES: _Settings = {
    "apertus": lambda c: {"mlp_bias": False, "post_norm": False, "qk_norm": True},
    "cohere2": lambda c: {"sliding_window_pattern": _period(c)},
    "exaone": lambda c: {
        "num_layers": c["num_hidden_layers"],
        "layer_norm_epsilon": c["rms_norm_eps"],
    },
    "exaone4": _attention,
    "exaone_moe": lambda c: (
        _attention(c) | {"is_moe_layer": [kind == "sparse" for kind in c["mlp_layer_types"]]}
    ),
    "gemma3_text": _gemma3,
    "glm4_moe": _attention,
    "glm_moe_dsa": lambda c: {
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "moe_layer_freq": 1,
    },
    "gpt2": lambda c: {"n_ctx": c["n_positions"]},
    "gpt_bigcode": lambda c: {"n_inner": 4 * c["n_embd"]},
    "gpt_neox": lambda c: {
        "rotary_emb_base": c["rope_parameters"]["rope_theta"],
        "rotary_pct": _rotated(c),
    },
    "lfm2": lambda c: {"block_dim": c["hidden_size"]},
    "llama4_text": _attention,
    "mamba2": lambda c: {"intermediate_size": c["expand"] * c["hidden_size"]},
    "mellum": _experts,
    "minimax_m2": lambda c: {
        "shared_intermediate_size": 0,
        "rotary_dim": int(c["head_dim"] * _rotated(c)),
    },
    "olmo3": lambda c: _rope(c["rope_parameters"].get("full_attention")),
    "qwen3_5_moe_text": _interval,
    "qwen3_5_text": _interval,
    "qwen3_moe": lambda c: {"head_dim": _attention(c)["head_dim"]} | _experts(c),
    "qwen3_next": _interval,
    "solar_open": lambda c: {
        "intermediate_size": c["moe_intermediate_size"],
        "first_k_dense_replace": 0,
        "partial_rotary_factor": _rotated(c),
    },
}
# For those that it spells otherwise. Transformers reads both spellings.
_OLDER_VALUES: _Settings = {
    "exaone4": lambda c: {
        "sliding_window_pattern": "L" * (_period(c) - 1) + "G" if c["sliding_window"] else None
    },
    "granitemoehybrid": lambda c: {
        "layer_types": [_GRANITE_LAYERS.get(kind, kind) for kind in c["layer_types"]]
    },
}
