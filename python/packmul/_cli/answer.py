"""What `packmul generate` asks, and what it and `chat` print, whichever engine runs the model."""

import argparse
import time
from typing import Any, TextIO

from packmul._cli.text import note


def prompt_for(arguments: argparse.Namespace, has_chat_template: bool) -> Any:
    if arguments.system is not None and not has_chat_template:
        raise ValueError(f"--system needs a chat template, and {arguments.model} has none")
    if arguments.raw or not has_chat_template:
        return arguments.prompt
    turns = {"system": arguments.system, "user": arguments.prompt}
    return [{"role": role, "content": text} for role, text in turns.items() if text is not None]


class Printer:
    """Writes the text as it comes, and then how long it took."""

    def __init__(self, quiet: bool, times_to: TextIO | None = None) -> None:
        self._quiet, self._times_to = quiet, times_to
        self._prompt_tokens = self._count = 0
        self._start = self._first = self._last = 0.0

    def begin(self, prompt_tokens: int, remark: str = "") -> None:
        if remark and not self._quiet:
            note(remark)
        self._prompt_tokens, self._start = prompt_tokens, time.perf_counter()

    def token(self, text: str) -> None:
        self._last = time.perf_counter()
        self._first, self._count = self._first or self._last, self._count + 1
        print(text, end="", flush=True)

    def end(self, text: str = "", reused: int = 0) -> None:
        print(text, flush=True)
        if not self._quiet:
            reading, later = self._first - self._start, self._count - 1
            rate = later / (self._last - self._first) if later else 1 / reading
            print(
                f"[{self._prompt_tokens - reused} prompt tokens in {reading:.2f} s; "
                f"{self._count} new tokens at {rate:.1f} tokens/s]",
                file=self._times_to,
            )
