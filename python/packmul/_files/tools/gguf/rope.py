"""RoPE's settings, which a GGUF file has partly as metadata and partly as tensors."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packmul._files.stores import Tensors
from packmul._files.tools.gguf.metadata import Metadata

TENSORS = FREQUENCIES, SHORT, LONG = tuple(
    f"rope_{name}.weight" for name in ("freqs", "factors_short", "factors_long")
)
_ORIGINAL = "original_max_position_embeddings"
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def for_config(own: Metadata, tensors: Tensors, dimensions: int) -> dict[str, Any]:
    """Transformers' `rope_parameters`. `tensors` are those of the three that the file has."""
    theta, context = own.number("rope.freq_base", 10_000), own.count("context_length")
    original = own.count("rope.scaling.original_context_length", context)
    kind = own.text("rope.scaling.type", "linear")
    factor = own.number("rope.scaling.factor", own.number("rope.scale_linear", 0)) or 1
    for name, values in tensors.items():
        if values.shape != (dimensions // 2,) or not (np.isfinite(values) & (values > 0)).all():
            raise ValueError(f"{name} must be {dimensions // 2} positive numbers")
    if tensors and factor != 1 and kind != "longrope":
        raise ValueError(f"RoPE that is scaled both by {kind} and by {min(tensors)} is not read")

    rope: dict[str, Any] = {"rope_type": "default"}
    if FREQUENCIES in tensors:
        rope = _of_divisors(tensors[FREQUENCIES], theta, context)
    elif tensors:
        if len(tensors) != 2:
            raise ValueError(f"{SHORT} and {LONG} must come together")
        rope = _longrope(tensors[SHORT], tensors[LONG], original, context)
        rope["attention_factor"] = own.number("rope.scaling.attn_factor", 1)
    elif kind == "yarn":
        rope = {"rope_type": kind, "factor": factor, _ORIGINAL: original}
        rope["beta_fast"] = own.number("rope.scaling.yarn_beta_fast", 32)
        rope["beta_slow"] = own.number("rope.scaling.yarn_beta_slow", 1)
        rope["truncate"] = own.flag("rope.scaling.yarn_truncate", True)
    elif kind not in ("linear", "none"):
        raise ValueError(f"RoPE that is scaled by {kind} is not read")
    elif kind == "linear" and factor != 1:
        rope = {"rope_type": kind, "factor": factor}
    unread = ["yarn_log_multiplier", "yarn_attn_factor", "yarn_ext_factor", "alpha"]
    for key in unread + ["attn_factor"] * (SHORT not in tensors):
        if own.get(f"rope.scaling.{key}") not in (None, 0, 1):
            raise ValueError(f"rope.scaling.{key} is not read")
    return rope | {"rope_theta": theta}


def for_file(rope: Mapping[str, Any], architecture: str) -> tuple[dict[str, Any], Tensors]:
    """The reverse, from a blueprint's description of RoPE."""
    kind = rope["scaling"]
    keys = {"rope.freq_base": rope["theta"], "rope.dimension_count": rope["dimensions"]}
    scaled = {"rope.scaling.type": kind, "rope.scaling.factor": rope.get("factor")}
    original = {"rope.scaling.original_context_length": rope["original_context"]}
    gain = rope.get("attention_factor")
    if kind in ("default", "linear"):
        return keys | (scaled if kind == "linear" else {}), {}
    if kind == "yarn" and gain is None and "mscale" not in rope:
        # llama.cpp reads none of these three. It runs gpt-oss truncated, as its users expect.
        usual = (rope["beta_fast"], rope["beta_slow"]) == (32, 1)
        if usual and (rope["truncate"] or architecture == "gpt-oss"):
            return keys | scaled | original | {"rope.scaling.yarn_truncate": rope["truncate"]}, {}
    if kind == "llama3" and architecture == "llama":
        return keys, {FREQUENCIES: _llama3_divisors(rope, rope["dimensions"] // 2)}
    if kind == "longrope" and architecture in ("llama", "phi3"):
        short, long = (np.array(rope[f"{n}_factor"], np.float32) for n in ("short", "long"))
        if gain == 1 and architecture == "llama" and np.array_equal(short, long):
            return keys, {FREQUENCIES: short}
        if architecture == "phi3":
            stretch = math.log(max(rope["factor"], 1)) / math.log(max(rope["original_context"], 2))
            gain = math.sqrt(1 + stretch) if gain is None else gain
            return keys | original | {"rope.scaling.attn_factor": gain}, {SHORT: short, LONG: long}
    raise ValueError(f"llama.cpp's {architecture} has no place for these settings of {kind} RoPE")


def _llama3_divisors(rope: Mapping[str, Any], pairs: int) -> NDArray[np.float32]:
    """What each frequency is divided by: 1 for those that turn often, and `factor` for the slow."""
    turns = rope["original_context"] / (2 * np.pi * rope["theta"] ** (np.arange(pairs) / pairs))
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return np.asarray(1 / ((1 - kept) / rope["factor"] + kept), np.float32)


def _of_divisors(divisors: NDArray[Any], theta: float, context: int) -> dict[str, Any]:
    """Llama 3's own rule, if that gives these very numbers. LongRoPE can hold any."""
    usual = _LLAMA3 | {"factor": float(divisors.max())}
    guess = _llama3_divisors(usual | {"original_context": 8192, "theta": theta or 1}, len(divisors))
    if np.array_equal(guess, divisors) and context > 8192:
        return usual | {"rope_type": "llama3", _ORIGINAL: 8192}
    return _longrope(divisors, divisors, context, context) | {"attention_factor": 1.0}


def _longrope(
    short: NDArray[Any], long: NDArray[Any], original: int, context: int
) -> dict[str, Any]:
    lists = {"short_factor": short.tolist(), "long_factor": long.tolist()}
    return lists | {"rope_type": "longrope", "factor": context / original, _ORIGINAL: original}
