"""Advancing several generations together, a token at a time."""

import itertools
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from packmul import _core
from packmul._lm.options import Options
from packmul._lm.streaming import TextStream

# Each has a cache, so the others wait for one of these to finish.
MOST_AT_ONCE = 64


@dataclass(frozen=True)
class Token:
    """`text` is what this token makes certain, so it is empty in the middle of a character."""

    id: int
    text: str


@dataclass(frozen=True)
class Completion:
    """The new tokens. `finish_reason` is "stop" (an end token or a stop string) or "length"."""

    ids: list[int]
    text: str
    finish_reason: str


class Generation:
    def __init__(
        self,
        prompt: NDArray[np.int32],
        options: Options,
        context: int,
        end_tokens: Container[int],
        decode: Callable[[list[int]], str],
    ) -> None:
        self.unread = prompt
        self.sampling = options.sampling()
        self._room = min(options.max_new_tokens, context - len(prompt))
        self._end_tokens = end_tokens
        self._text = TextStream(decode, options.stop)
        self._tokens: list[Token] = []
        self.finish_reason = "" if self._room else "length"

    def accept(self, id: int) -> Token:
        if id < 0:
            raise ValueError(
                "the model's logits are not finite: a weight is not, or under precision fast its "
                "keys or values overflow float16"
            )
        text = self._text.push(id)
        ended = id in self._end_tokens
        if ended or self._text.stopped or len(self._tokens) + 1 == self._room:
            text += self._text.finish()
            self.finish_reason = "stop" if ended or self._text.stopped else "length"
        self.unread = np.array([id], np.int32)
        self._tokens.append(Token(id, text))
        return self._tokens[-1]

    def completion(self) -> Completion:
        text = "".join(token.text for token in self._tokens)
        return Completion([token.id for token in self._tokens], text, self.finish_reason)


def advance(decoder: _core.Decoder, generations: Sequence[Generation]) -> Iterator[Token]:
    """Runs them all to their ends, yielding each token as it is made."""
    waiting = (each for each in generations if not each.finish_reason)
    caches: dict[Generation, _core.Cache] = {}
    while True:
        for each in itertools.islice(waiting, MOST_AT_ONCE - len(caches)):
            caches[each] = decoder.make_cache()
        if not caches:
            return
        ids = decoder.next_tokens(
            [(cache, each.unread, 1) for each, cache in caches.items()],
            [each.sampling for each in caches],
        )
        tokens = [each.accept(id) for each, id in zip(caches, ids, strict=True)]
        caches = {each: cache for each, cache in caches.items() if not each.finish_reason}
        yield from tokens
