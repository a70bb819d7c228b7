"""The argument `calibrate` of `from_pretrained` and `quantize_model`."""

import functools
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from packmul import _extras
from packmul._arrays import as_tensor
from packmul._calibration.answers import answered
from packmul._calibration.batches import Batch
from packmul._files.text.corpus import Corpus, read_corpus

# Each is in the model at once, twice over, on a thread.
_MOST_BATCHES = 128


def is_asked(calibrate: object) -> bool:
    return calibrate is not None and calibrate is not False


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
        rest = iter([given] if alone else given)
        items = list(itertools.islice(rest, _MOST_BATCHES + 1))
        if items and not all(isinstance(item, str) for item in items):
            if items[_MOST_BATCHES:]:
                warnings.warn(
                    f"calibrate uses only the first {_MOST_BATCHES} batches", stacklevel=3
                )
            self._batches = [_batch(item, i) for i, item in enumerate(items[:_MOST_BATCHES])]
            return
        items += rest
        if odd := [i for i, item in enumerate(items) if not isinstance(item, str)]:
            raise TypeError(f"calibrate: item {odd[0]} is not a text, as those before it are")
        if not (documents := [item for item in items if item.strip()]):
            raise ValueError("calibrate is empty")
        self._corpus = Corpus(documents, "calibrate")

    def batches(
        self, model: Any, writer: Callable[[], Any], name: str, finding: dict[str, Any]
    ) -> list[Batch]:
        """`writer` gives a model that can run now, and `name` is where its tokenizer is."""
        writer = functools.cache(writer)
        if self._batches:
            return [answered(batch.named_for(model), model, writer) for batch in self._batches]
        kind = type(model).__name__
        if not hasattr(model, "can_generate") or (self._corpus and not name):
            raise ValueError(f"calibrate: this {kind} has no tokenizer; give batches of its inputs")
        if model.main_input_name != "input_ids":
            raise ValueError(f"calibrate: a {kind} takes {model.main_input_name}; give batches")
        texts = _extras.load(
            "packmul._calibration.texts", needs="transformers", purpose="calibrate"
        )
        # Samples need it too, to start as every text does.
        tokenizer = texts.tokenizer_of(name, finding, needed=bool(self._corpus)) if name else None
        if model.can_generate() and not model.config.is_encoder_decoder:
            maker = texts.Windows(Path(name), model.config, tokenizer)
            count = texts.usual_tokens(self._corpus)
            text = self._corpus and maker.spread(self._corpus, count)
            made = texts.mixed(text, texts.sampled(maker, writer(), count))
        elif self._corpus:
            made = texts.one_by_one(self._corpus.texts(), tokenizer, model.config)
        else:
            raise ValueError(f"calibrate: a {kind} can't write its own inputs; give it some")
        return list(made)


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
