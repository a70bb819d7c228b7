"""The argument `calibrate` of `from_pretrained` and `quantize_model`."""

import functools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packmul import _core, _extras
from packmul._arrays import as_tensor
from packmul._calibration.batches import Batch
from packmul._calibration.rounding import round_layers
from packmul._calibration.streaming import Subject
from packmul._files.planning import Layer
from packmul._files.text.corpus import Corpus, read_corpus
from packmul._hf.slots import Slot
from packmul._recipe import CALIBRATION_TOKENS, Choice, Recipe
from packmul._tensor import QuantizedTensor

_ANSWER_TOKENS = 128


def is_asked(calibrate: object) -> bool:
    return calibrate is not None and calibrate is not False


def searching(recipe: Recipe) -> Recipe:
    if (recipe.linear.method or "search").lower() != "search":
        raise ValueError("calibrate chooses its own scales: leave out method")
    return replace(recipe, searched=[each.name for each in _core.formats()])


class Inputs:
    """Making one checks what it can without the model."""

    def __init__(self, given: Any) -> None:
        self._corpus: Corpus | None = None
        self._batches: list[Batch] = []
        if given is True:
            return
        if isinstance(given, os.PathLike):
            self._corpus = read_corpus(Path(given))
            return
        if isinstance(given, str) and (len(given.split()) == 1 or os.path.isfile(given)):  # noqa: PTH113
            raise ValueError(f"calibrate takes texts, and a file as a Path, but is {given!r}")
        alone = isinstance(given, str | Mapping | Tensor | np.ndarray)
        if isinstance(given, bytes) or not (
            alone or isinstance(given, Iterable) or _has_items(given)
        ):
            raise TypeError(f"calibrate takes texts or batches, not {type(given).__name__}")
        items = [given] if alone else list(given)
        if not any(item.strip() if isinstance(item, str) else True for item in items):
            raise ValueError("calibrate is empty")
        if all(isinstance(item, str) for item in items):
            self._corpus = Corpus([item for item in items if item.strip()], "calibrate")
        else:
            self._batches = [_batch(item, i) for i, item in enumerate(items)]

    def batches(
        self, model: Any, writer: Callable[[], Any], name: str, finding: dict[str, Any]
    ) -> list[Batch]:
        """`writer` gives a model that can run now, and `name` is where its tokenizer is."""
        writer = functools.cache(writer)
        if self._batches:
            return [_answered(batch, model, writer) for batch in self._batches]
        kind = type(model).__name__
        if not hasattr(model, "can_generate") or (self._corpus and not name):
            raise ValueError(f"calibrate: this {kind} has no tokenizer; give batches of its inputs")
        if model.main_input_name != "input_ids":
            raise ValueError(f"calibrate: a {kind} takes {model.main_input_name}; give batches")
        texts = _extras.load(
            "packmul._calibration.texts", needs="transformers", purpose="calibrate"
        )
        tokenizer = texts.tokenizer_of(name, finding) if self._corpus else None
        made: list[Batch]
        if model.can_generate() and not model.config.is_encoder_decoder:
            maker = texts.Windows(Path(name), model.config, tokenizer)
            text = self._corpus and maker.spread(self._corpus, CALIBRATION_TOKENS)
            count = CALIBRATION_TOKENS * (1 if self._corpus else 2)
            made = texts.mixed(text, texts.sampled(maker, writer(), count))
        elif self._corpus:
            documents = self._corpus.texts()
            made = texts.one_by_one(documents, tokenizer, model.config, 2 * CALIBRATION_TOKENS)
        else:
            raise ValueError(f"calibrate: a {kind} can't write its own inputs; give it some")
        return made


def _has_items(given: object) -> bool:
    """As a data set has."""
    return hasattr(given, "__getitem__") and hasattr(given, "__len__")


def _batch(item: Any, index: int) -> Batch:
    def own(value: Any) -> Any:
        return as_tensor(value) if isinstance(value, np.ndarray) else value

    if isinstance(item, Mapping):
        return Batch(kwargs={key: own(value) for key, value in item.items()})
    args = tuple(map(own, item if isinstance(item, tuple | list) else [item]))
    if not any(isinstance(each, Tensor) for each in args):
        raise TypeError(
            f"calibrate: item {index} is a {type(item).__name__} without tensors; give only texts, "
            "or only batches, each a tensor, a tuple of arguments or a dict of keywords"
        )
    return Batch(args)


def _answered(batch: Batch, model: Any, writer: Callable[[], Any]) -> Batch:
    """An encoder and decoder that is given no targets writes its own."""
    targets = {"labels", "decoder_input_ids", "decoder_inputs_embeds"}
    has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if not (has_decoder and model.can_generate()) or targets & set(batch.kwargs) or batch.args[1:]:
        return batch
    writing = writer()

    def placed(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to(writing.device, writing.dtype if value.is_floating_point() else None)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about settings that are not the caller's
        ids = writing.generate(
            *map(placed, batch.args),
            **{key: placed(value) for key, value in batch.kwargs.items()},
            max_new_tokens=min(_ANSWER_TOKENS, _decoder_room(writing.config)),
            do_sample=False,
            num_beams=1,
            return_dict_in_generate=True,
        )["sequences"].cpu()
    mask = torch.ones_like(ids)
    if (pad := writing.generation_config.pad_token_id) is not None:
        mask[:, 1:] = ids[:, 1:] != pad
    return replace(
        batch, kwargs={**batch.kwargs, "decoder_input_ids": ids, "decoder_attention_mask": mask}
    )


def _decoder_room(config: Any) -> int:
    keys = ("max_target_positions", "max_position_embeddings")
    limit = next((getattr(config, key) for key in keys if getattr(config, key, None)), 1 << 30)
    return max(limit // 2, 1)


def calibrated(
    subject: Subject, batches: list[Batch], choices: Mapping[Slot, Choice]
) -> dict[Slot, QuantizedTensor]:
    """It warns of those that had no inputs to go by."""

    def layer(slot: Slot, choice: Choice) -> Layer:
        load = functools.partial(_stored, subject, slot)
        return Layer(slot.names[0], choice, slot.shape, load, sliceable=False)

    result = round_layers(subject, batches, {s: layer(s, choice) for s, choice in choices.items()})
    for reason in dict.fromkeys(result.uncalibrated.values()):
        first, *more = (name for name, why in result.uncalibrated.items() if why == reason)
        names = f"{first} and {len(more)} more" if more else first
        warnings.warn(f"packmul searched {names} without calibration ({reason})", stacklevel=3)
    return {
        slot: result.weights.get(slot.names[0])
        or choice.apply(slot.names[0], _stored(subject, slot))
        for slot, choice in choices.items()
    }


def _stored(subject: Subject, slot: Slot) -> Any:
    values = subject.stored(slot).cpu()
    return values.float() if values.dtype == torch.float64 else values
