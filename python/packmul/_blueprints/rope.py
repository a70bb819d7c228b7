"""From the several ways in which a config.json gives RoPE, to the decoder's `Rope`."""

from typing import Any

from packmul._blueprints.architectures import Architecture
from packmul._blueprints.settings import Settings, unsupported

_BETAS = {"beta_fast": 32, "beta_slow": 1}
_YARN = (*_BETAS, "mscale", "mscale_all_dim", "truncate", "finetuned")
_OWN_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "attention_factor", *_YARN),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
}
_ORIGINAL = "original_max_position_embeddings"
_COMMON_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor", _ORIGINAL)


def read_rope(
    architecture: Architecture, config: Settings, head_size: int, sliding: bool
) -> dict[str, Any] | None:
    if architecture.rope == "none":
        return None
    given = _parameters(architecture, config, sliding)
    rope = Settings(given)
    kind = str(rope.get("rope_type") or rope.get("type") or "default")
    if architecture.rope == "partial" and kind in ("su", "yarn"):  # Phi-3's old names
        kind = "longrope"
    if kind not in _OWN_KEYS:
        raise unsupported("rope_type", kind)
    for key, value in given.items():
        if value is not None and key not in (*_COMMON_KEYS, *_OWN_KEYS[kind]):
            raise unsupported(f"{kind} RoPE's {key}", value)
    share = rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1))
    if share != 1 and architecture.rope != "partial":
        raise unsupported("partial_rotary_factor", share)

    context = config.count("max_position_embeddings")
    original = config.count(_ORIGINAL, rope.count(_ORIGINAL, context))
    described: dict[str, Any] = {
        "dimensions": int(head_size * min(share, 2)),
        "theta": rope.number("rope_theta"),
        "scaling": kind,
        "original_context": original,
    }
    if kind != "default":
        implied = context / original if kind in ("yarn", "longrope") else None
        described["factor"] = rope.number("factor", implied)
    if rope.get("attention_factor") is not None:
        described["attention_factor"] = rope.number("attention_factor")
    if kind == "llama3":
        described |= {key: rope.number(key) for key in ("low_freq_factor", "high_freq_factor")}
    elif kind == "longrope":
        described |= {key: rope.items(key) for key in ("short_factor", "long_factor")}
    elif kind == "yarn":
        described |= {key: rope.number(key, 0) or usual for key, usual in _BETAS.items()}
        described["truncate"] = "truncate" not in given or rope.flag("truncate")
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            described |= {key: rope.number(key) for key in ("mscale", "mscale_all_dim")}
    return described


def _parameters(architecture: Architecture, config: Settings, sliding: bool) -> dict[str, Any]:
    """Transformers 5 writes `rope_parameters`. Before, there were `rope_scaling` and loose keys."""
    old, new = config.table("rope_scaling"), config.table("rope_parameters")
    theta = {"rope_theta": config.get("rope_theta")}
    if architecture.rope != "by_layer_type":
        return theta | (old or new or config.table("default_rope"))
    if unknown := new.keys() - {"sliding_attention", "full_attention"}:
        raise unsupported("rope_parameters", {key: new[key] for key in sorted(unknown)})
    by_type = Settings(new)
    if sliding:
        local = {"rope_theta": config.get("rope_local_base_freq")}
        return local | by_type.table("sliding_attention")
    return theta | by_type.table("full_attention") | old
