"""`packmul chat`."""

import argparse
import contextlib
import io
import re
import signal
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packmul._cli.answer import Printer
from packmul._cli.opening import TRANSFORMERS_TOP_K, open_model
from packmul._cli.text import note
from packmul._files.text.tokenizer import TooLongError
from packmul._lm.loaded import Loaded
from packmul._lm.options import Options


class Conversation:
    def __init__(self, model: Loaded, system: str | None, options: Options, quiet: bool) -> None:
        self._model, self._options, self._quiet = model, options, quiet
        self._batch = model.batch(kept=1)
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self.turns: list[tuple[str, str]] = []

    def answer(self, message: str) -> None:
        """What was said before Ctrl-C stays in the conversation."""
        generation = self._model.begin(self._make_room(message), self._options)
        printer, shown = Printer(self._quiet, sys.stderr), []
        printer.begin(len(generation.prompt))
        try:
            with contextlib.closing(self._batch.run([generation])) as tokens:
                for token in tokens:
                    shown.append(token.text)
                    printer.token(token.text)
        except KeyboardInterrupt:
            print(flush=True)
            note("the answer was stopped")
        else:
            printer.end(reused=generation.reused)
            if generation.finish_reason == "length":
                full = len(generation.prompt) + len(shown) == self._batch.context
                limit = "the end of the context" if full else "--max-new-tokens"
                note(f"the answer was cut at {limit}")
        if shown:
            self.turns.append((message, "".join(shown)))

    def _make_room(self, message: str) -> NDArray[np.int32]:
        context = self._batch.context
        with contextlib.suppress(TooLongError):
            room = max(min(self._options.max_new_tokens, context // 4), 1)
            return self._encode(self.turns, message, room)
        prompt, kept = self._encode([], message, 1), 0
        # What is kept must be read again. Leaving half free, that does not happen at every turn.
        with contextlib.suppress(TooLongError):
            while kept < len(self.turns):
                prompt = self._encode(self.turns[-kept - 1 :], message, context // 2)
                kept += 1
        if dropped := len(self.turns) - kept:
            turns = "turn" if dropped == 1 else f"{dropped} turns"
            note(f"the context of {context} tokens is full; dropped the oldest {turns}")
            del self.turns[:dropped]
        return prompt

    def _encode(self, turns: list[tuple[str, str]], message: str, room: int) -> NDArray[np.int32]:
        texts = [*(text for turn in turns for text in turn), message]
        messages = [
            {"role": "assistant" if i % 2 else "user", "content": text}
            for i, text in enumerate(texts)
        ]
        return self._model.encode(self._system + messages, self._batch.context, room)


def run(arguments: argparse.Namespace) -> None:
    if sys.stdin is None:
        raise ValueError("chat reads stdin, which is closed")
    model, given = open_model(arguments)
    if not model.need_tokenizer("a chat").has_chat_template:
        raise ValueError(
            f"{arguments.model} has no chat template; `packmul generate` continues text"
        )
    usual: dict[str, Any] = {"top_k": TRANSFORMERS_TOP_K, "max_new_tokens": model.decoder.context}
    conversation = Conversation(model, arguments.system, Options(**usual | given), arguments.quiet)

    # Only Ctrl-C is for stopping an answer.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    at_terminal = sys.stdin.isatty()
    if at_terminal:
        with contextlib.suppress(ImportError):  # some builds of Python lack it
            import readline  # noqa: F401
        note("Ctrl-C stops an answer, /clear starts again, and /exit or Ctrl-D leaves")
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)

    while (message := _read(at_terminal)) is not None and message.strip() != "/exit":
        if message.strip() == "/clear":
            conversation.turns.clear()
        elif message.strip():
            try:
                if re.search("[\udc80-\udcff]", message):
                    raise ValueError(f"{message!r:.60} is not valid {sys.stdin.encoding}")
                conversation.answer(message)
            except ValueError as error:
                if not at_terminal:  # the lines that follow would be answered as if it were not
                    raise
                note(str(error))
            except KeyboardInterrupt:
                print(file=sys.stderr)


def _read(at_terminal: bool) -> str | None:
    """A line that ends with a backslash goes on in the next. `None` is the end of the input."""
    lines: list[str] = []
    while True:
        try:
            mark = ("... " if lines else "> ") * at_terminal
            if not sys.stdout.isatty():
                print(mark, end="", file=sys.stderr, flush=True)
            line = input(mark * sys.stdout.isatty())
        except EOFError:
            print(end="\n" * at_terminal, file=sys.stderr)
            return "\n".join(lines) or None
        except KeyboardInterrupt:
            if not at_terminal:
                raise
            print(file=sys.stderr)
            return ""
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            return "\n".join(lines)
