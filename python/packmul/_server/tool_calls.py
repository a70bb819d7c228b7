"""Finding calls in an answer as it streams, in the style of Hermes and Qwen:

<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>
"""

import json
import uuid
from typing import Any

OPEN, CLOSE = "<tool_call>", "</tool_call>"
# Other styles have the same tags, with these inside in place of JSON.
_OTHER_STYLES = ("<function=", "<arg_key>")


def is_understood(template: str) -> bool:
    return OPEN in template and not any(mark in template for mark in _OTHER_STYLES)


class CallFinder:
    """What is no valid call stays in the text. Space next to a call is dropped."""

    def __init__(self) -> None:
        self._held = ""
        self._after_call = False

    def push(self, text: str, last: bool) -> tuple[str, list[dict[str, Any]]]:
        """The text and the calls that are now certain."""
        self._held += text
        content, calls = "", []
        while (start := self._held.find(OPEN)) >= 0:
            content += self._release(len(self._held[:start].rstrip()))
            call, end = self._read_call(last)
            if end == 0:
                return content, calls
            if call is None:
                content += self._release(end)
            else:
                calls.append(call)
                self._held, self._after_call = self._held[end:], True
        tail = max(n for n in range(len(OPEN)) if self._held.endswith(OPEN[:n]))
        certain = self._held if last else self._held[: len(self._held) - tail].rstrip()
        return content + self._release(len(certain)), calls

    def _release(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        text = text.lstrip() if self._after_call else text
        self._after_call &= not text
        return text

    def _read_call(self, last: bool) -> tuple[dict[str, Any] | None, int]:
        """The first call, and where it ends, which is 0 if it has yet to."""
        held = self._held
        start = end = held.index(OPEN) + len(OPEN)
        while (close := held.find(CLOSE, end)) >= 0 or last:
            close, end = (close, close + len(CLOSE)) if close >= 0 else (len(held), len(held))
            try:
                return _call(json.loads(held[start:close], parse_constant=int)), end
            except (ValueError, RecursionError) as error:
                in_string = str(error).startswith("Unterminated string")
                if not in_string or close == len(held):
                    return None, end
        return None, 0


def _call(said: Any) -> dict[str, Any] | None:
    if not (isinstance(said, dict) and isinstance(said.get("name"), str)):
        return None
    if (arguments := said.get("arguments")) is None and said.keys() - {"name", "arguments"}:
        return None  # they may be under another key
    if not isinstance(arguments, str):
        arguments = json.dumps({} if arguments is None else arguments, ensure_ascii=False)
    function = {"name": said["name"], "arguments": arguments}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
