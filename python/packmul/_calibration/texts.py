"""Batches of tokens, from texts and from a language model's own samples."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from packmul._calibration.batches import Batch
from packmul._calibration.openings import OPENINGS
from packmul._files import sources
from packmul._files.folder import has_tokenizer
from packmul._files.text.corpus import Corpus
from packmul._files.tidying import for_transformers
from packmul._quality.models import blaming, load_tokenizer
from packmul._quality.text import CALIBRATION_SEED, Windows
from packmul._recipe import CALIBRATION_TOKENS

# Sampling slows down as its cache grows, so the text is written in short passages.
_PASSAGE = 128
# Few enough for a layer's activations to stay in the CPU's cache.
_BATCH_TOKENS = 1024
# A short text counts for as much as the samples, but its tokens no more than so many times each.
_HEAVIEST = 8
_LONGEST_TEXT = 512
_MOST_TEXTS = 4096


def usual_tokens(text: Corpus | None) -> int:
    """Of the text and of samples, each. Without a text, samples take its share."""
    return CALIBRATION_TOKENS * (1 if text else 2)


def sampled(maker: Windows, writer: Any, tokens: int) -> Tensor:
    return maker.sampled(writer, tokens, CALIBRATION_SEED, _PASSAGE, OPENINGS)


def mixed(text: Tensor | None, samples: Tensor) -> list[Batch]:
    """Windows of both kinds, which take turns."""
    if text is None:
        return _batches(samples, 1)
    weight = min(max(samples.numel() / text.numel(), 1), _HEAVIEST)
    pairs = itertools.zip_longest(_batches(text, weight), _batches(samples, 1))
    return [batch for pair in pairs for batch in pair if batch is not None]


def _batches(windows: Tensor, weight: float) -> list[Batch]:
    rows = max(_BATCH_TOKENS // windows.shape[1], 1)
    return [Batch((each,), weight=weight) for each in windows.split(rows)]


def one_by_one(texts: Sequence[str], tokenizer: Any, config: Any) -> list[Batch]:
    """For a model that reads each text by itself: the usual tokens, from all over `texts`.

    Those of one length share a batch, so that none needs padding.
    """
    tokens = 2 * CALIBRATION_TOKENS
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    longest = min(_LONGEST_TEXT, tokenizer.model_max_length, positions or _LONGEST_TEXT)
    chosen = [text[: tokens * 16] for text in texts[:: math.ceil(len(texts) / _MOST_TEXTS)]]
    with blaming("calibrate: the tokenizer can't read the texts"):
        found = tokenizer(
            chosen, truncation=True, max_length=longest, return_overflowing_tokens=True
        )
    pieces = [ids for ids in found.input_ids if ids]
    pieces = sorted(pieces[:: math.ceil(sum(map(len, pieces)) / tokens) or 1], key=len)
    batches = []
    for _, alike in itertools.groupby(pieces, len):
        for batch in _batches(torch.tensor(list(alike)), 1):
            ids = batch.args[0]
            targets = {"labels": ids} if config.is_encoder_decoder else {}
            batches.append(Batch(kwargs={"input_ids": ids, **targets}))
    return batches


def tokenizer_of(name: str, finding: dict[str, Any], *, needed: bool) -> Any:
    """`finding` has the keywords that told Transformers where the model is."""
    path = Path(name, finding.get("subfolder") or "")
    if found := sources.gguf_file(name, finding.get("revision")):
        path = sources.resolve(found)
    if path.is_dir():
        return load_tokenizer(for_transformers(path)) if needed or has_tokenizer(path) else None
    with blaming(f"calibrate: can't load the tokenizer of {name}"):
        return transformers.AutoTokenizer.from_pretrained(name, **finding)
