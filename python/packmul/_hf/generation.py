"""Running Transformers' `generate` on the decoder.

Its loop stays as it is, with every processor, criterion and streamer. It is given a shallow copy
of the model whose `forward` is the decoder's, so the model itself is never changed.
"""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from packmul import _core
from packmul._hf.native import Borrowed, borrow
from packmul._lm.settings import UnsupportedError

_transformers = sys.modules["transformers.generation.utils"]
_their_generate: Callable[..., Any] = _transformers.GenerationMixin.generate

_SERVED_ARGUMENTS = (
    *("self", "inputs", "input_ids", "attention_mask", "generation_config", "logits_processor"),
    *("stopping_criteria", "prefix_allowed_tokens_fn", "streamer", "tokenizer"),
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
        _prepare(getattr(model, "_orig_mod", model), args, kwargs)
    except UnsupportedError as error:
        return Explanation(False, str(error))
    return Explanation(True, "")


@functools.wraps(_their_generate)
def _generate(self: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        borrowed = _prepare(self, args, kwargs)
    except UnsupportedError:
        borrowed = None
    if borrowed is None:
        return _their_generate(self, *args, **kwargs)
    batch = _Batch(borrowed)
    stand_in = copy.copy(self)
    vars(stand_in).update(forward=batch.forward, prepare_inputs_for_generation=_whole_sequences)
    result = _their_generate(stand_in, *args, **kwargs)
    if isinstance(result, Mapping):
        for cache in (each for each in result.values() if isinstance(each, _transformers.Cache)):
            batch.export(cache, self.dtype)
    return result


def _prepare(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Borrowed:
    borrowed = borrow(model)
    if torch.is_autocast_enabled("cpu"):
        raise UnsupportedError("autocast is on")
    names = inspect.signature(_their_generate).parameters
    given = dict(zip(names, (model, *args), strict=False)) | kwargs
    given = {name: value for name, value in given.items() if value is not None}
    configs = (given.get("generation_config"), model.generation_config)

    def setting(name: str) -> Any:
        values = (given.get(name), *(getattr(config, name, None) for config in configs))
        return next((value for value in values if value is not None), None)

    for name, value in given.items():
        known = name in _SERVED_ARGUMENTS or name in vars(model.generation_config)
        if not known and value is not False:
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
    if mask is None and pad is not None and not np.isin(pad, ends):
        mask = ids != pad  # as Transformers will
    if mask is None:
        return
    fits = torch.is_tensor(mask) and mask.shape == ids.shape and ids.numel()
    if not fits or not mask[:, -1].all() or (mask[:, 1:].bool() < mask[:, :-1].bool()).any():
        raise UnsupportedError("there is padding other than on the left")


def _whole_sequences(input_ids: Any, attention_mask: Any = None, **kwargs: Any) -> dict[str, Any]:
    return {"input_ids": input_ids, "attention_mask": attention_mask}


class _Batch:
    """Each step is given whole sequences, and finds the cache that has read most of each. So beams
    may be reordered and copied without its being told."""

    def __init__(self, borrowed: Borrowed) -> None:
        self._decoder, self._blueprint = borrowed.decoder, borrowed.blueprint
        self._caches: list[_core.Cache] = []  # for each row
        self._length = 0

    def forward(self, input_ids: Any, attention_mask: Any = None, **kwargs: Any) -> Any:
        from transformers.modeling_outputs import CausalLMOutput

        # Clipped, an id that is out of range stays so.
        rows = list(input_ids.numpy().clip(-1, 2**31 - 1).astype(np.int32))
        self._length = input_ids.shape[1]
        if attention_mask is not None:
            rows = [row[seen != 0] for row, seen in zip(rows, attention_mask.numpy(), strict=True)]
        keys = [row.tobytes() for row in rows]
        distinct = {key: index for index, key in enumerate(keys)}
        feeds = [self._feed(index, rows[index]) for index in distinct.values()]
        place = dict(zip(distinct, range(len(feeds)), strict=True))
        order = [place[key] for key in keys]
        self._caches = [feeds[i][0] for i in order]
        logits = np.empty((len(feeds), self._decoder.vocabulary), np.float32)
        try:
            self._decoder.forward(feeds, logits)
        except ValueError as error:  # as PyTorch's embeddings raise for a bad id or position
            raise _BadIndexError(str(error)) from None
        logits = logits if len(feeds) == len(rows) else logits[order]
        return CausalLMOutput(logits=torch.from_numpy(logits[:, None]))

    def _feed(self, index: int, row: NDArray[np.int32]) -> tuple[_core.Cache, Any, int]:
        best, shared = self._decoder.make_cache(), 0
        for cache in self._caches[index:] + self._caches[:index]:
            if (common := cache.common_prefix(row[:-1])) > shared:
                best, shared = cache, common
            if shared == len(row) - 1:
                break
        own = best.copy()
        own.truncate(shared)
        return own, row[shared:], 1

    def export(self, into: Any, dtype: torch.dtype) -> None:
        """Fills the cache that Transformers returns, so that a later call can go on from it."""
        heads, size = self._blueprint.model["kv_heads"], self._blueprint.model["head_size"]
        for layer in range(len(self._blueprint.layers)):
            both = torch.zeros(2, len(self._caches), heads, self._length, size, dtype=dtype)
            for row, cache in enumerate(self._caches):
                own = np.empty((2, heads, cache.length, size), np.float32)
                cache.read(layer, *own)
                both[:, row, :, -cache.length :] = torch.from_numpy(own)
            into.update(*both, layer)


class _BadIndexError(ValueError, IndexError):
    pass


_transformers.GenerationMixin.generate = _generate
