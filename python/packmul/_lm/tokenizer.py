"""A model's tokenizer and chat template, from its files."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers

from packmul._files.folder import read_json

if TYPE_CHECKING:
    from packmul._lm.chat import ChatTemplate

FILE = "tokenizer.json"
# Text with more characters than this for each token of the context is refused without being read.
LONGEST_TOKEN = 256


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / FILE))
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"{folder / FILE} is not a valid tokenizer: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._config: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            if (folder / name).is_file():
                self._config |= {k: v for k, v in read_json(folder / name).items() if v is not None}
        self._special_tokens = {
            key: text
            for key, value in self._config.items()
            if key.endswith("_token")
            and isinstance(text := value.get("content") if type(value) is dict else value, str)
        }
        added = {token.content for token in self._tokenizer.get_added_tokens_decoder().values()}
        self._tokenizer.add_special_tokens(
            [
                text
                for text in self._special_tokens.values()
                if text not in added and self._tokenizer.token_to_id(text) is not None
            ]
        )
        self._template_source = self._find_template(folder)

    @property
    def has_chat_template(self) -> bool:
        return bool(self._template_source)

    def encode(self, prompt: str | Sequence[Mapping[str, Any]], context: int) -> list[int]:
        """A chat's template supplies its own special tokens."""
        most = context * LONGEST_TOKEN
        text = prompt if isinstance(prompt, str) else self._template.render(prompt, most)
        if len(text) > most:
            raise ValueError(
                f"the prompt has over {most} characters, too many for the context of {context}"
            )
        try:
            text.encode()
            # Unlike `encode`, this lets other threads run.
            (encoding,) = self._tokenizer.encode_batch_fast(
                [text], add_special_tokens=isinstance(prompt, str)
            )
        except Exception as error:
            raise ValueError(f"the prompt can't be tokenized: {error}") from None
        return list(encoding.ids)

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    @functools.cached_property
    def _template(self) -> "ChatTemplate":
        if not self._template_source:
            raise ValueError("the model has no chat template, so a prompt must be text or ids")
        from packmul._lm.chat import ChatTemplate

        return ChatTemplate(self._template_source, self._special_tokens)

    def _find_template(self, folder: Path) -> str:
        if (file := folder / "chat_template.jinja").is_file():
            try:
                return file.read_text(encoding="utf-8-sig")
            except UnicodeError as error:
                raise ValueError(f"{file} must be UTF-8: {error}") from None
        if (file := folder / "chat_template.json").is_file():
            self._config.setdefault("chat_template", read_json(file).get("chat_template"))
        given = self._config.get("chat_template")
        if isinstance(given, list):
            named = (each for each in given if type(each) is dict and each.get("name") == "default")
            given = next(named, {}).get("template")
        if not isinstance(given, str | None):
            raise ValueError(f"{folder}: chat_template must be text, not {given!r}")
        return given or ""
