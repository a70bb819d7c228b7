"""The documents in a text file: all of it as one, or one for each JSON record."""

import bisect
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packmul._files.text.decoding import read_text

_BETWEEN = "\n\n"
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# Records are also saved as .txt, and piped.
_RECORDS = re.compile(r'\s*(\[\s*)?\{(?=\s*").*?"(text|messages)"\s*:', re.DOTALL)
# Files that were joined may each have had a byte order mark.
_VALUE = re.compile(r"[^\s\ufeff]")


@dataclass(frozen=True)
class Chat:
    where: str
    messages: list[dict[str, Any]]

    def __str__(self) -> str:
        return "\n".join(each["content"] for each in self.messages if each["content"])


class Corpus:
    """Documents, as one text. Places in it are approximate, since chats are rendered when read."""

    def __init__(self, documents: Sequence[str | Chat], name: object = "the text") -> None:
        self.name, self._documents = name, documents
        lengths = (len(str(each)) + len(_BETWEEN) for each in documents)
        self._starts = [0, *itertools.accumulate(lengths)]

    def __len__(self) -> int:
        return self._starts[-1]

    def texts(self) -> list[str]:
        return [str(each) for each in self._documents]

    def passage(self, start: int, length: int, render: Callable[[Chat], str]) -> str:
        """`length` characters, or fewer at the end."""
        first = bisect.bisect(self._starts, start) - 1
        skip, pieces = start - self._starts[first], []
        for i in range(first, len(self._documents)):
            document = self._documents[i]
            text = document if isinstance(document, str) else render(document)
            pieces.append((_BETWEEN * (i > first) + text[skip : skip + length])[:length])
            skip, length = 0, length - len(pieces[-1])
            if not length:
                break
        return "".join(pieces)


def read_corpus(path: Path, encoding: str | None = None) -> Corpus:
    text = read_text(path, encoding)
    if not (path.suffix.lower() in _JSON_SUFFIXES or _RECORDS.match(text)):
        return Corpus([text], path)
    documents = [_document(record, where) for where, record in _records(text, path)]
    if not any(documents):
        raise ValueError(f"{path} holds no text")
    return Corpus([each for each in documents if each], path)


def _records(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Each with its place. One may take several lines, or be in a list."""
    decoder = json.JSONDecoder(strict=False)
    line, start, end = 1, 0, 0
    while found := _VALUE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        where = f"{path}, line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{where} does not start valid JSON: {error}") from None
        if isinstance(value, list):
            yield from ((f"{where}, record {i}", each) for i, each in enumerate(value, 1))
        else:
            yield where, value


def _document(record: Any, where: str) -> str | Chat:
    if not isinstance(record, dict):
        raise ValueError(f"{where} must be a JSON object, not {record!r:.40}")
    if record.get("text") is not None and (record["text"] or not record.get("messages")):
        return _checked(record["text"], f"{where}: text")
    messages = record.get("messages")
    if messages is None:
        raise ValueError(f"{where} has neither text nor messages; its keys are {list(record)}")
    if not isinstance(messages, list):
        raise ValueError(f"{where}: messages must be a list, not {messages!r:.40}")
    return Chat(where, [_message(each, where) for each in messages]) if messages else ""


def _message(message: Any, where: str) -> dict[str, Any]:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        raise ValueError(f"{where}: a message must be an object with a role, not {message!r:.60}")
    content = message.get("content")
    if content is None and "tool_calls" in message:
        content = ""
    elif isinstance(content, list) and all(isinstance(part, dict) for part in content):
        texts = (part["text"] for part in content if part.get("text") is not None)
        content = "".join(_checked(each, f"{where}: a message's text") for each in texts)
    return message | {"content": _checked(content, f"{where}: a message's content")}


def _checked(text: Any, what: str) -> str:
    if not isinstance(text, str):
        raise ValueError(f"{what} must be a string, not {text!r:.40}")
    try:
        text.encode()
    except UnicodeError:
        raise ValueError(f"{what} has half of a surrogate pair") from None
    return text
