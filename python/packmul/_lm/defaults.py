"""The options that a model's generation_config.json gives."""

from pathlib import Path
from typing import Any

from packmul._files import folder
from packmul._lm.options import Options

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens")
# Settings that the decoder lacks, each with the value that changes nothing.
_ONLY_TRANSFORMERS: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"), []),  # noqa: RUF024
    **dict.fromkeys(("sequence_bias", "forced_bos_token_id", "forced_eos_token_id", "top_h")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "max_time")),
}


def options_of(model: Path, overrides: dict[str, Any]) -> dict[str, Any]:
    """Only those that it sets. As in Transformers, its temperature needs `do_sample`."""
    config = folder.generation_config(model)
    given = {name: config.get(name) for name in _SAMPLING} | {"stop": config.get("stop_strings")}
    if config.get("do_sample"):
        given["temperature"] = 1 if given["temperature"] is None else given["temperature"]
    elif "do_sample" in config or given["temperature"] is not None:
        given["temperature"] = 0
    options = {k: v for k, v in given.items() if v is not None and k not in overrides}
    try:
        Options.given(options)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{model}/generation_config.json: {error}") from None
    return options | overrides


def unimplemented_in(model: Path) -> dict[str, Any]:
    return {
        name: value
        for name, value in folder.generation_config(model).items()
        if name in _ONLY_TRANSFORMERS and value not in (None, _ONLY_TRANSFORMERS[name])
    }
