"""Text to run a model on, as windows of token ids: from a file, or written by the model itself."""

import math
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from packmul._files.folder import has_tokenizer
from packmul._files.progress import progress
from packmul._quality.models import load_tokenizer

_WINDOW = 512
# These differ, so that no model is judged on the text that it was calibrated on.
CALIBRATION_SEED, EVALUATION_SEED = 0, 1
# Sampling waits on the weights until there are about this many rows, and each row needs a cache.
_SAMPLED_TOGETHER = 32


class Windows:
    """Makes windows that fit a model, each starting as its tokenizer would start a text."""

    def __init__(self, folder: Path) -> None:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config = config.get_text_config()
        self._folder = folder
        self._vocabulary: int = config.vocab_size
        self._length = min(_WINDOW, getattr(config, "max_position_embeddings", None) or _WINDOW)
        self._tokenizer = load_tokenizer(folder) if has_tokenizer(folder) else None
        self._start: list[int] = []
        if self._tokenizer is not None:
            first = self._tokenizer("a").input_ids[:1]
            self._start = first if first == [self._tokenizer.bos_token_id] else []

    def consecutive(self, text: str, most: int | None = None) -> list[Tensor]:
        """The first `most` tokens of `text`. The last window may be short."""
        pieces = self._ids(text)[:most].split(self._length - len(self._start))
        return [window for window in map(self._started, pieces) if len(window) > 1]

    def spread(self, text: str, most: int) -> Tensor:
        """About `most` tokens from all over `text`, in windows of one length."""
        ids = self._ids(text)
        count, length = _cut(min(most, len(ids)), self._length - len(self._start))
        starts = [i * len(ids) // count for i in range(count)]
        return torch.stack([self._started(ids[start : start + length]) for start in starts])

    def sampled(self, model: Any, tokens: int, seed: int, passage: int = _WINDOW) -> Tensor:
        """Windows drawn from the model's own distribution, in passages of up to `passage` tokens.

        Each passage starts with a random token, which sets it apart from the others.
        """
        count, length = _cut(tokens, self._length - len(self._start))
        per_window = math.ceil(length / passage)
        new = math.ceil(length / per_window) - 1
        random = torch.Generator().manual_seed(seed)
        known = min(self._vocabulary, len(self._tokenizer or ()) or self._vocabulary)
        firsts = torch.randint(known, (count * per_window, 1), generator=random)
        prompts = torch.stack([self._started(first) for first in firsts])
        with progress(len(prompts) * new, "token", "Sampling") as bar:

            def draw(_: Tensor, logits: Tensor) -> Tensor:
                bar.update(len(logits))
                return _draw(logits, random)

            batches = [
                _continue(model, each, new, draw) for each in prompts.split(_SAMPLED_TOGETHER)
            ]
        joined = torch.cat(batches)[:, len(self._start) :].reshape(count, -1)
        return torch.stack([self._started(ids[:length]) for ids in joined])

    def _ids(self, text: str) -> Tensor:
        if self._tokenizer is None:
            raise FileNotFoundError(f"{self._folder} has no tokenizer files to read a text with")
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        if len(ids) < 2:
            raise ValueError(f"the text must have at least 2 tokens, but has {len(ids)}")
        if max(ids) >= self._vocabulary:
            raise ValueError(
                f"the tokenizer of {self._folder} gives token {max(ids)}, "
                f"but the model has only {self._vocabulary}"
            )
        return torch.tensor(ids)

    def _started(self, ids: Tensor) -> Tensor:
        return torch.cat([ids.new_tensor(self._start), ids])


def _cut(tokens: int, longest: int) -> tuple[int, int]:
    """The count and length of the fewest equal windows that hold nearly all of `tokens`."""
    count = math.ceil(tokens / longest)
    return count, tokens // count


def _draw(logits: Tensor, random: torch.Generator) -> Tensor:
    """Scores that single out a sampled token. `multinomial` would draw a number for each logit."""
    bounds = logits.softmax(-1).cumsum(-1)
    if bounds[:, -1].isnan().any():
        raise ValueError("the model's outputs hold NaN, so it can't sample text")
    points = torch.rand(len(logits), 1, generator=random) * bounds[:, -1:]
    return torch.zeros_like(logits).scatter(1, torch.searchsorted(bounds, points), 1)


def _continue(model: Any, prompts: Tensor, tokens: int, draw: Any) -> Tensor:
    if tokens == 0:
        return prompts
    # The model's own settings would stop at the end of a text, and may penalize repeats.
    settings, model.generation_config = model.generation_config, transformers.GenerationConfig()
    try:
        windows: Tensor = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=tokens,
            logits_processor=transformers.LogitsProcessorList([draw]),
        )
    finally:
        model.generation_config = settings
    return windows
