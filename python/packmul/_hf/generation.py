"""Running Transformers' `generate` on the decoder.

Its loop stays as it is, with every processor, criterion and streamer. It is given a shallow copy
of the model whose `forward` is the decoder's, so the model itself is never changed.
"""

import copy
import functools
import inspect
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from packmul._blueprints.settings import UnsupportedError
from packmul._hf.batch import Batch
from packmul._hf.native import Borrowed, borrow

_transformers = sys.modules["transformers.generation.utils"]
_their_generate: Callable[..., Any] = _transformers.GenerationMixin.generate

_PARAMETERS = inspect.signature(_their_generate).parameters
_CALLBACKS = {"logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"}
_SERVED_ARGUMENTS = (
    *("self", "inputs", "input_ids", "attention_mask", "generation_config", "streamer"),
    *("tokenizer", *_CALLBACKS),
)
# These need more of the model than logits, or drive its cache themselves.
_UNSERVED_SETTINGS = (
    *("output_attentions", "output_hidden_states", "prompt_lookup_num_tokens", "penalty_alpha"),
    *("assistant_early_exit", "dola_layers", "prefill_chunk_size", "token_healing", "use_mtp"),
    *("constraints", "force_words_ids", "is_assistant", "low_memory"),
)


@dataclass(frozen=True)
class Explanation:
    """Whether `model.generate` runs the C++ decoder, and if not, why."""

    native: bool
    reason: str


def explain(model: Any, *args: Any, **kwargs: Any) -> Explanation:
    """What `model.generate(*args, **kwargs)` would run."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"explain takes a Transformers model, not {type(model).__name__}")
    try:
        _prepare(getattr(model, "_orig_mod", model), _by_name(model, args, kwargs))
    except UnsupportedError as error:
        return Explanation(False, str(error))
    return Explanation(True, "")


@functools.wraps(_their_generate)
def _generate(self: Any, *args: Any, **kwargs: Any) -> Any:
    given = _by_name(self, args, kwargs)
    try:
        borrowed = _prepare(self, given)
    except UnsupportedError:
        borrowed = None
    if borrowed is None:
        return _their_generate(self, *args, **kwargs)
    batch = Batch(borrowed, runs_callbacks=bool(given.keys() & _CALLBACKS))
    stand_in = copy.copy(self)
    vars(stand_in).update(
        forward=batch.forward,
        prepare_inputs_for_generation=_whole_sequences,
        _get_logits_processor=functools.partial(_processors, self),
    )
    try:
        result = _their_generate(stand_in, *args, **kwargs)
    finally:
        batch.interludes.end()
    if isinstance(result, Mapping):
        for cache in (each for each in result.values() if isinstance(each, _transformers.Cache)):
            batch.export(cache, self.dtype)
    return result


def _by_name(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    given = dict(zip(_PARAMETERS, (model, *args), strict=False)) | kwargs
    # For a setting, None overrides the model's own value. For an argument it is as if left out.
    arguments = (*_PARAMETERS, *_SERVED_ARGUMENTS)
    return {k: v for k, v in given.items() if v is not None or k not in arguments}


def _prepare(model: Any, given: Mapping[str, Any]) -> Borrowed:
    borrowed = borrow(model)
    if torch.is_autocast_enabled("cpu"):
        raise UnsupportedError("autocast is on")
    configs = (given.get("generation_config"), model.generation_config)

    def setting(name: str) -> Any:
        values = (getattr(config, name, None) for config in configs)
        return given.get(name, next((value for value in values if value is not None), None))

    for name, value in given.items():
        known = name in _SERVED_ARGUMENTS or name in vars(model.generation_config)
        if not known and value is not False and value is not None:
            raise UnsupportedError(f"the call has {name}")
    for name in _UNSERVED_SETTINGS:
        if setting(name) or getattr(model.config, name, None):
            raise UnsupportedError(f"the call has {name}")
    for name, served in {
        "cache_implementation": ("dynamic", "hybrid"),
        "guidance_scale": (1,),
        "num_beam_groups": (1,),
    }.items():
        if setting(name) not in (None, *served):
            raise UnsupportedError(f"the call has {name}={setting(name)!r}")
    if (setting("num_beams") or 1) > 1 and setting("return_dict_in_generate"):
        raise UnsupportedError("the call returns the cache of a beam search")
    _check_padding(given, setting)
    return borrowed


def _check_padding(given: Mapping[str, Any], setting: Callable[[str], Any]) -> None:
    ids, mask = given.get("inputs", given.get("input_ids")), given.get("attention_mask")
    if ids is None:
        return
    if not torch.is_tensor(ids) or ids.ndim != 2 or ids.dtype not in (torch.int32, torch.int64):
        raise UnsupportedError("the inputs are not a matrix of token ids")
    pad, ends = setting("pad_token_id"), setting("eos_token_id")
    if mask is None and pad is not None and (ends is None or not np.isin(pad, ends)):
        mask = ids != pad  # as Transformers will
    if mask is None:
        return
    fits = torch.is_tensor(mask) and mask.shape == ids.shape and ids.numel()
    if not fits or not mask[:, -1].all() or (mask[:, 1:].bool() < mask[:, :-1].bool()).any():
        raise UnsupportedError("there is padding other than on the left")


def _whole_sequences(input_ids: Any, attention_mask: Any = None, **kwargs: Any) -> dict[str, Any]:
    return {"input_ids": input_ids, "attention_mask": attention_mask}


def _processors(model: Any, *args: Any, **kwargs: Any) -> Any:
    """For a least length, Transformers searches the vocabulary for the end tokens twice at each
    step, which takes half as long as a small model does. These give the same scores."""
    processors = model._get_logits_processor(*args, **kwargs)
    for i, each in enumerate(processors):
        if type(each) is _transformers.MinLengthLogitsProcessor:
            processors[i] = _NoEndBefore(each.min_length, each.eos_token_id)
        elif type(each) is _transformers.MinNewTokensLengthLogitsProcessor:
            length = each.prompt_length_to_skip + each.min_new_tokens
            processors[i] = _NoEndBefore(length, each.eos_token_id)
    return processors


class _NoEndBefore:
    def __init__(self, length: int, ends: torch.Tensor) -> None:
        self._length, self._ends = length, ends.flatten().tolist()

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores = scores.clone()
        if input_ids.shape[-1] < self._length:
            for end in self._ends:
                if 0 <= end < scores.shape[-1]:
                    scores[:, end] = -math.inf
        return scores


_transformers.GenerationMixin.generate = _generate
