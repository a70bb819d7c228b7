"""Finding calls in an answer as it streams, in the style of Hermes and Qwen:

<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>
"""

import json
import uuid
from typing import Any

OPEN, CLOSE = "<tool_call>", "</tool_call>"
# Other styles have the same tags, with these inside in place of JSON.
_OTHER_STYLES = ("<function=", "<arg_key>", "<invoke")


def is_understood(template: str) -> bool:
    return OPEN in template and not any(mark in template for mark in _OTHER_STYLES)


class CallFinder:
    """What is no valid call stays in the text, as does one that the model only thinks about.

    Space next to a call is dropped. `before` is the end of the prompt, which may open a thought.
    """

    def __init__(self, before: str = "") -> None:
        self._said = before
        self._held = ""
        self._after_call = False

    def push(self, text: str, last: bool) -> tuple[str, list[dict[str, Any]]]:
        """The text and the calls that are now certain."""
        self._held += text
        content, calls = "", list[dict[str, Any]]()
        while (start := self._held.find(OPEN)) >= 0:
            content += self._release(len(self._held[:start].rstrip()))
            if self._said.rfind("<think>") > self._said.rfind("</think>"):
                content += self._release(self._held.index(OPEN) + len(OPEN))
                continue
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
        self._said += text
        return text

    def _read_call(self, last: bool) -> tuple[dict[str, Any] | None, int]:
        """The first call, and where it ends, which is 0 if it has yet to."""
        held = self._held
        start = end = held.index(OPEN) + len(OPEN)
        while (close := held.find(CLOSE, end)) >= 0 or last:
            close, end = (close, close + len(CLOSE)) if close >= 0 else (len(held), len(held))
            try:
                return _call(_parse(held[start:close])), end
            except (ValueError, RecursionError) as error:
                in_string = str(error).startswith("Unterminated string")
                if not in_string or close == len(held):
                    return None, end
        return None, 0


def _parse(text: str) -> Any:
    return json.loads(text, parse_constant=int)  # which refuses NaN, as JSON does


def _call(said: Any) -> dict[str, Any] | None:
    if not (isinstance(said, dict) and isinstance(said.get("name"), str)):
        return None
    if (arguments := said.get("arguments")) is None and said.keys() - {"name", "arguments"}:
        return None  # they may be under another key
    if isinstance(arguments, str):
        arguments = _parse(arguments)
    if not isinstance(arguments, dict | None):
        return None
    function = {"name": said["name"], "arguments": json.dumps(arguments or {}, ensure_ascii=False)}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
