"""The text of completions, as the scheduler makes their tokens."""

from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from packmul import _core
from packmul._lm.options import Options
from packmul._lm.streaming import TextStream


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


@dataclass(frozen=True)
class Progress:
    """One more token of a generation, unless it has an `error`, which ends it."""

    generation: "Generation"
    token: Token
    finish_reason: str
    scores: list[tuple[int, float]]  # if asked for: this token's, and then the likeliest ones'
    error: Exception | None = None


class Generation:
    def __init__(
        self,
        prompt: NDArray[np.int32],
        options: Options,
        end_tokens: Collection[int],
        decode: Callable[[list[int]], str],
        alternatives: int | None = None,
    ) -> None:
        self.prompt, self.options, self.end_tokens = prompt, options, end_tokens
        self.alternatives = alternatives
        self.reused = 0  # how much of the prompt was found in a cache
        self.tokens: list[Token] = []
        self.finish_reason = "" if options.max_new_tokens else "length"
        self._text = TextStream(decode, options.stop)

    def accept(self, made: _core.NewToken) -> Progress:
        self.reused, self.finish_reason = made.reused, made.finish
        if self.finish_reason == "failed":
            raise ValueError(
                "the model's logits are not finite: a weight is not, or under precision fast its "
                "keys or values overflow float16"
            )
        text = self._text.push(made.token)
        if self.finish_reason:
            text += self._text.finish()
        if self._text.stopped:
            self.finish_reason = "stop"
        self.tokens.append(Token(made.token, text))
        return Progress(self, self.tokens[-1], self.finish_reason, made.scores)

    def completion(self) -> Completion:
        text = "".join(token.text for token in self.tokens)
        return Completion([token.id for token in self.tokens], text, self.finish_reason)


class Batch:
    """Generations that advance together. It is for one thread at a time."""

    def __init__(self, scheduler: _core.Scheduler) -> None:
        self.context = scheduler.context
        self._scheduler = scheduler
        self._jobs: dict[Generation, int] = {}
        self._generations: dict[int, Generation] = {}

    @property
    def unfinished(self) -> Collection[Generation]:
        return self._jobs.keys()

    def add(self, generation: Generation) -> None:
        if generation.finish_reason:
            return
        options, prompt = generation.options, generation.prompt
        job = self._scheduler.add(
            prompt,
            options.sampling(),
            min(options.max_new_tokens, self.context - len(prompt)),
            list(generation.end_tokens),
            bool(options.speculate),
            generation.alternatives,
        )
        self._jobs[generation], self._generations[job] = job, generation

    def cancel(self, generation: Generation) -> None:
        """Does nothing if it is over."""
        if (job := self._jobs.pop(generation, None)) is not None:
            self._scheduler.cancel(job)
            del self._generations[job]

    def step(self) -> list[Progress]:
        progress = []
        for made in self._scheduler.step():
            # A step may have made more tokens after one that completed a stop string.
            if generation := self._generations.get(made.job):
                try:
                    progress.append(generation.accept(made))
                except Exception as error:  # which is no harm to the others
                    progress.append(
                        Progress(generation, Token(made.token, ""), "failed", [], error)
                    )
                if made.finish:
                    del self._jobs[generation], self._generations[made.job]
                elif progress[-1].finish_reason:
                    self.cancel(generation)
        return progress

    def run(self, generations: Sequence[Generation]) -> Generator[Token, None, None]:
        """Runs them to their ends, yielding each token as it is made."""
        try:
            for generation in generations:
                self.add(generation)
            while self._jobs:
                for each in self.step():
                    if each.error:
                        raise each.error
                    yield each.token
        finally:
            for generation in generations:
                self.cancel(generation)
