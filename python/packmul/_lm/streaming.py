"""Turning tokens into text as they come, without splitting a character or a stop string."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    def __init__(self, decode: Callable[[list[int]], str], stop: Sequence[str]) -> None:
        self._decode, self._stop = decode, stop
        # A token's text depends on the one before, so those last given out are decoded again.
        self._ids: list[int] = []
        self._before = 0  # how many of the ids those are
        self._taken = 0  # the characters of their text that have been taken
        self._held = ""  # which may be the start of a stop string
        self.stopped = False

    def push(self, token: int) -> str:
        """The text that is now certain."""
        self._ids.append(token)
        text = self._decode(self._ids)
        whole = text.rstrip(_INCOMPLETE)
        new = whole[self._taken :]
        self._taken += len(new)
        if new and whole == text:
            self._ids = self._ids[self._before :]
            self._before, self._taken = len(self._ids), len(self._decode(self._ids))
        return self._release(new)

    def finish(self) -> str:
        """What was held back for tokens that will not come."""
        if self.stopped:
            return ""
        text = self._release(self._decode(self._ids)[self._taken :])
        return text if self.stopped else text + self._held

    def _release(self, new: str) -> str:
        text = self._held + new
        if found := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        starts = (
            at for at in range(len(text)) for stop in self._stop if stop.startswith(text[at:])
        )
        certain = next(starts, len(text))
        self._held = text[certain:]
        return text[:certain]
