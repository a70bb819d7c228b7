"""One generation as an entry of a reply's `choices`, whole or in the pieces of a stream."""

import codecs
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from packmul._lm.generation import Progress
from packmul._server.tool_calls import CallFinder

Json = dict[str, Any]
_LEAST = -9999.0  # OpenAI's figure for a token that can't be, as JSON has no infinity


class Choice(Protocol):
    def opening(self) -> list[Json]:
        """What a stream begins with."""

    def render(self, steps: Sequence[Progress], streaming: bool) -> Json:
        """The next steps, which are all of them unless `streaming`."""


def _scored(bytes_of: Callable[[int], bytes], id: int, score: float) -> Json:
    raw = bytes_of(id)
    score = score if math.isfinite(score) else _LEAST
    return {"token": raw.decode(errors="backslashreplace"), "logprob": score, "bytes": list(raw)}


class TextChoice:
    def __init__(self, index: int, bytes_of: Callable[[int], bytes], offset: int) -> None:
        self._index, self._bytes_of, self._offset = index, bytes_of, offset
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def opening(self) -> list[Json]:
        return []

    def render(self, steps: Sequence[Progress], streaming: bool) -> Json:
        return {
            "index": self._index,
            "text": "".join(step.token.text for step in steps),
            "logprobs": self._logprobs(steps) if steps[0].scores else None,
            "finish_reason": steps[-1].finish_reason or None,
        }

    def _logprobs(self, steps: Sequence[Progress]) -> Json:
        lists: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for step in steps:
            own, *others = (_scored(self._bytes_of, *each) for each in step.scores)
            lists["tokens"].append(own["token"])
            lists["token_logprobs"].append(own["logprob"])
            lists["top_logprobs"].append(top := Json())
            for each in (*others, own):  # of tokens with the same text, the likeliest
                top.setdefault(each["token"], each["logprob"])
            lists["text_offset"].append(self._offset)
            self._offset += len(self._characters.decode(bytes(own["bytes"])))
        return lists


class ChatChoice:
    def __init__(
        self, index: int, bytes_of: Callable[[int], bytes], finder: CallFinder | None, several: bool
    ) -> None:
        self._index, self._bytes_of, self._finder, self._several = index, bytes_of, finder, several
        self._calls = 0

    def opening(self) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        return [{"index": self._index, "delta": delta, "logprobs": None, "finish_reason": None}]

    def render(self, steps: Sequence[Progress], streaming: bool) -> Json:
        reason = steps[-1].finish_reason
        text, calls = "".join(step.token.text for step in steps), []
        if self._finder:
            text, found = self._finder.push(text, last=bool(reason))
            for call in found:
                if self._several or not self._calls:
                    calls.append(call | {"index": self._calls} if streaming else call)
                    self._calls += 1
        message: Json = {} if streaming else {"role": "assistant"}
        message |= {"content": text or None, "tool_calls": calls} if calls else {"content": text}
        return {
            "index": self._index,
            "delta" if streaming else "message": message,
            "logprobs": {"content": list(map(self._entry, steps))} if steps[0].scores else None,
            "finish_reason": "tool_calls" if self._calls and reason == "stop" else reason or None,
        }

    def _entry(self, step: Progress) -> Json:
        own, *others = (_scored(self._bytes_of, *each) for each in step.scores)
        return own | {"top_logprobs": others}
