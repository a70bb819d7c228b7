"""Text to run a model on, as windows of token ids: from a file, or written by the model itself."""

import itertools
import math
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from packmul._files.folder import has_tokenizer, template_file
from packmul._files.progress import progress
from packmul._files.text.corpus import Chat, Corpus
from packmul._quality.models import blaming, load_config, load_tokenizer

_WINDOW = 512
# These differ, so that no model is judged on the text that it was calibrated on.
CALIBRATION_SEED, EVALUATION_SEED = 0, 1
# Sampling waits on the weights until there are about this many rows, and each row needs a cache.
_SAMPLED_TOGETHER = 32
# Tokenizing takes hundreds of bytes a token. Tokens are about 4 characters, and rarely 16.
_USUAL_TOKEN, _LONG_TOKEN = 4, 16
_SHORTEST_PASSAGE = 1024
_FREE = -1  # in the place of a token that the model chooses
_PART_OF_A_WORD = re.compile(r"\A\S{1,40}(?=\s)")


class Windows:
    """Makes windows that fit a model, each starting as its tokenizer would start a text."""

    def __init__(self, folder: Path, config: Any = None, tokenizer: Any = None) -> None:
        """Without a `config`, that and the tokenizer are read from `folder`."""
        if config is None:
            config = load_config(folder)
            tokenizer = load_tokenizer(folder) if has_tokenizer(folder) else None
        config = config.get_text_config()
        if not hasattr(config, "vocab_size"):
            raise ValueError(f"{folder}/config.json has no vocab_size, as a language model's does")
        self._folder, self._tokenizer = folder, tokenizer
        self._vocabulary: int = config.vocab_size
        self._length = min(_WINDOW, getattr(config, "max_position_embeddings", None) or _WINDOW)
        self._start: list[int] = []
        if self._tokenizer is not None:
            with blaming(f"the tokenizer of {folder} can't read a text"):
                first = self._tokenizer("a").input_ids[:1]
            self._start = first if first == [self._tokenizer.bos_token_id] else []

    def consecutive(self, text: str | Corpus, most: int | None = None) -> list[Tensor]:
        """The first `most` tokens of `text`. The last window may be short."""
        corpus = Corpus([text]) if isinstance(text, str) else text
        pieces = self._first(corpus, most).split(self._length - len(self._start))
        return [window for window in map(self._started, pieces) if len(window) > 1]

    def spread(self, text: str | Corpus, most: int) -> Tensor:
        """About `most` tokens from all over `text`, in windows of one length."""
        corpus = Corpus([text]) if isinstance(text, str) else text
        longest = self._length - len(self._start)
        if len(corpus) > most * _LONG_TOKEN:
            count, length = _cut(most, longest)
            pieces = [self._around(corpus, i * len(corpus) // count, length) for i in range(count)]
            if all(len(piece) == length for piece in pieces):
                return torch.stack([self._started(piece) for piece in pieces])
        ids = self._first(corpus, None)
        count, length = _cut(min(most, len(ids)), longest)
        starts = [i * len(ids) // count for i in range(count)]
        return torch.stack([self._started(ids[start : start + length]) for start in starts])

    def sampled(
        self,
        model: Any,
        tokens: int,
        seed: int,
        passage: int = _WINDOW,
        openings: Sequence[str] = (),
    ) -> Tensor:
        """Windows drawn from the model's own distribution, in passages of up to `passage` tokens.

        Passages start with the `openings` in turn. Every fourth starts with a random token, as do
        all if the tokenizer can't spell any.
        """
        count, length = _cut(tokens, self._length - len(self._start))
        per_window = math.ceil(length / passage)
        new = math.ceil(length / per_window) - 1
        random = torch.Generator().manual_seed(seed)
        known = min(self._vocabulary, len(self._tokenizer or ()) or self._vocabulary)
        plans = torch.full((count * per_window, 1 + new), _FREE)
        plans[:, 0] = torch.randint(known, (len(plans),), generator=random)
        spelled = [ids[: 1 + new // 2] for text in openings if (ids := self._spelled(text))]
        opened = (plan for i, plan in enumerate(plans) if i % 4 != 3)
        for plan, ids in zip(opened, itertools.cycle(spelled), strict=False):
            plan[: len(ids)] = torch.tensor(ids)
        with progress(len(plans) * new, "token", "Sampling") as bar:

            def write(own: Tensor) -> Tensor:
                def single_out(written: Tensor, logits: Tensor) -> Tensor:
                    bar.update(len(logits))
                    given = own[:, written.shape[1] - len(self._start), None].to(logits.device)
                    chosen = given.where(given != _FREE, _draw(logits.softmax(-1), random))
                    return torch.zeros_like(logits).scatter(1, chosen, 1)

                prompts = torch.stack([self._started(plan[:1]) for plan in own])
                return _continue(model, prompts, new, single_out)

            batches = [write(each) for each in plans.split(_SAMPLED_TOGETHER)]
        joined = torch.cat(batches)[:, len(self._start) :].reshape(count, -1)
        return torch.stack([self._started(ids[:length]) for ids in joined])

    def _spelled(self, text: str) -> list[int]:
        """No tokens, unless they are the model's and read back as `text`."""
        try:
            ids = self._ids(text)
        except (FileNotFoundError, ValueError):
            return []
        reads_back = "".join(self._tokenizer.decode(ids).split()) == "".join(text.split())
        return ids if reads_back and max(ids) < self._vocabulary else []

    def _first(self, corpus: Corpus, most: int | None) -> Tensor:
        ids = self._tokens(corpus, 0, most or sys.maxsize)
        if len(ids) < 2:
            raise ValueError(f"{corpus.name} must have at least 2 tokens, but has {len(ids)}")
        return ids

    def _around(self, corpus: Corpus, start: int, count: int) -> Tensor:
        """`count` tokens from `start`, or from before it if the text ends too soon."""
        while len(ids := self._tokens(corpus, start, count)) < count and start:
            start = max(2 * start - len(corpus), 0)
        return ids

    def _tokens(self, corpus: Corpus, start: int, most: int) -> Tensor:
        """Cutting a text changes the tokens near the cut, so it grows until they stop changing."""
        length, earlier = max(most * _USUAL_TOKEN, _SHORTEST_PASSAGE), None
        while True:
            text = corpus.passage(start, length, self._rendered)
            ids = self._ids(_PART_OF_A_WORD.sub("", text) if start else text)[:most]
            if len(text) < length or (len(ids) == most and ids == earlier):
                break
            length, earlier = length * 3 // 2 if len(ids) == most else length * 2, ids
        if max(ids, default=0) >= self._vocabulary:
            raise ValueError(
                f"the tokenizer of {self._folder} gives token {max(ids)}, "
                f"but the model has only {self._vocabulary}"
            )
        return torch.tensor(ids, dtype=torch.int64)

    def _ids(self, text: str) -> list[int]:
        if self._tokenizer is None:
            raise FileNotFoundError(f"{self._folder} has no tokenizer files to read a text with")
        with blaming(f"the tokenizer of {self._folder} can't read the text"):
            return list(self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def _rendered(self, chat: Chat) -> str:
        if self._tokenizer is None or not self._tokenizer.chat_template:
            return str(chat)
        with blaming(f"{chat.where}: the chat template in {template_file(self._folder)} failed"):
            text = str(self._tokenizer.apply_chat_template(chat.messages, tokenize=False))
        # Each window gets this token anyway.
        return text.removeprefix(self._tokenizer.bos_token) if self._start else text

    def _started(self, ids: Tensor) -> Tensor:
        return torch.cat([ids.new_tensor(self._start), ids])


def _cut(tokens: int, longest: int) -> tuple[int, int]:
    """The count and length of the fewest equal windows that hold nearly all of `tokens`."""
    count = math.ceil(tokens / longest)
    return count, tokens // count


def _draw(probabilities: Tensor, random: torch.Generator) -> Tensor:
    """A token for each row, as [rows, 1]. `multinomial` would draw a number for each token."""
    bounds = probabilities.cumsum(-1)
    if bounds[:, -1].isnan().any():
        raise ValueError("the model's outputs hold NaN, so it can't sample text")
    points = torch.rand(len(bounds), 1, generator=random).to(bounds) * bounds[:, -1:]
    return torch.searchsorted(bounds, points)


def _continue(model: Any, prompts: Tensor, tokens: int, choose: Any) -> Tensor:
    if tokens == 0:
        return prompts
    # The model's own settings would stop at the end of a text, and may penalize repeats.
    settings, model.generation_config = model.generation_config, transformers.GenerationConfig()
    try:
        windows: Tensor = model.generate(
            prompts.to(model.device),
            attention_mask=torch.ones_like(prompts, device=model.device),
            max_new_tokens=tokens,
            logits_processor=transformers.LogitsProcessorList([choose]),
        )
    finally:
        model.generation_config = settings
    return windows.cpu()
