"""The kinds of prompt, checked."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

import numpy as np
from numpy.typing import NDArray

from packmul._arrays import Array, as_integers
from packmul._files.text.tokenizer import TooLongError
from packmul._options import whole_number

# Text, a list of chat messages, or token ids.
Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Sequence[int] | Array


def is_chat(prompt: object) -> TypeGuard[Sequence[Mapping[str, Any]]]:
    if not (isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)):
        return False
    for message in prompt:
        if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
            raise ValueError(f"a chat message must be a dict with a role, not {message!r:.200}")
        if message.get("content") is None and "tool_calls" not in message:
            raise ValueError(f"a chat message must have content, but is {message!r:.200}")
    return True


def checked_ids(prompt: object, vocabulary: int, context: int, spare: int) -> NDArray[np.int32]:
    kinds = "a prompt must be text, a list of chat messages or a list of token ids"
    if isinstance(prompt, list | tuple):
        _check_length(len(prompt), context, spare)
        prompt = [whole_number(each, "a token id") for each in prompt]
    elif not hasattr(prompt, "__dlpack__"):
        raise TypeError(f"{kinds}, not {type(prompt).__name__}")
    ids = as_integers(prompt, "token ids")
    if ids.ndim != 1:
        raise ValueError(f"{kinds}, not an array of shape {ids.shape}")
    _check_length(len(ids), context, spare)
    if (bad := np.flatnonzero((ids < 0) | (ids >= vocabulary))).size:
        raise ValueError(
            f"token ids must be from 0 to {vocabulary - 1}, but index {bad[0]} has {ids[bad[0]]}"
        )
    return ids.astype(np.int32)


def _check_length(length: int, context: int, spare: int) -> None:
    if not 0 < length <= context - spare:
        raise (TooLongError if length else ValueError)(
            f"the prompt has {length} tokens, but must have from 1 to {context - spare}, "
            f"as the context is {context}"
        )
