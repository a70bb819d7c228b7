"""A model's tokenizer and chat template, from its files."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers

from packmul._blueprints.settings import UnsupportedError
from packmul._files.folder import read_json, template_file
from packmul._files.text.tokenizer_config import configure

if TYPE_CHECKING:
    from packmul._files.text.chat import ChatTemplate

FILE = "tokenizer.json"
# Text with more characters than this for each token of the context is refused without being read.
LONGEST_TOKEN = 256


class Tokenizer:
    def __init__(self, folder: Path, model_type: str) -> None:
        try:
            self.library = tokenizers.Tokenizer.from_file(str(folder / FILE))
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"{folder / FILE} is not a valid tokenizer: {error}") from None
        self._config: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            if (folder / name).is_file():
                self._config |= read_json(folder / name)
        try:
            self.special_tokens = configure(self.library, self._config, model_type)
        except UnsupportedError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{folder}/tokenizer_config.json is not valid: {error!r}") from None
        self.template_source = self._find_template(folder)
        self._template_file = template_file(folder)

    @property
    def has_chat_template(self) -> bool:
        return bool(self.template_source)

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
            (encoding,) = self.library.encode_batch_fast(
                [text], add_special_tokens=isinstance(prompt, str)
            )
        except Exception as error:
            raise ValueError(f"the prompt can't be tokenized: {error}") from None
        return list(encoding.ids)

    def special_ids(self, texts: Sequence[str]) -> set[int]:
        """Of those texts that are special tokens, which `decode` leaves out."""
        ids = (self.library.token_to_id(text) for text in texts if text.isprintable())
        return {id for id in ids if id is not None and not self.decode([id])}

    def decode(self, ids: list[int]) -> str:
        return str(self.library.decode(ids, skip_special_tokens=True))

    @functools.cached_property
    def _template(self) -> "ChatTemplate":
        if not self.template_source:
            raise ValueError("the model has no chat template, so a prompt must be text or ids")
        from packmul._files.text.chat import ChatTemplate

        return ChatTemplate(self.template_source, self.special_tokens, self._template_file)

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
