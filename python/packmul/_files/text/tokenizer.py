"""A model's tokenizer and chat template, from its files."""

import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers

from packmul._blueprints.settings import UnsupportedError
from packmul._files.folder import TEMPLATES, read_json, template_file
from packmul._files.text.tokenizer_config import configure

if TYPE_CHECKING:
    from packmul._files.text.chat import ChatTemplate

FILE = "tokenizer.json"
# Text with more characters than this for each token of the context is refused without being read.
LONGEST_TOKEN = 256

# A byte-level vocabulary writes the visible bytes as Latin-1, and the others from U+0100 on.
_VISIBLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
_BYTES = {chr(byte): byte for byte in _VISIBLE}
_BYTES |= {chr(256 + i): byte for i, byte in enumerate(sorted(set(range(256)) - _VISIBLE))}


class TooLongError(ValueError):
    """A prompt that the context can't hold."""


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
        self._folder = folder
        self.template_source = self._find_template("default", folder / "chat_template.jinja")
        self._template_file = template_file(folder)

    @property
    def has_chat_template(self) -> bool:
        return bool(self.template_source)

    @functools.cached_property
    def tool_template_source(self) -> str:
        """Some models have a second template for a chat with tools."""
        file = self._folder / TEMPLATES / "tool_use.jinja"
        is_listed = isinstance(self._config.get("chat_template"), list)
        own = self._find_template("tool_use", file) if is_listed or file.is_file() else ""
        return own or self.template_source

    def encode(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        context: int,
        variables: Mapping[str, Any] = {},
    ) -> list[int]:
        """A chat's template, which is given `variables`, supplies its own special tokens."""
        most = context * LONGEST_TOKEN
        if isinstance(prompt, str):
            text = prompt
        else:
            template = self._tool_template if variables.get("tools") else self._template
            text = template.render(prompt, most, variables)
        if len(text) > most:
            raise TooLongError(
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

    def decode_after_text(self, ids: list[int]) -> str:
        """With the first word's space, which SentencePiece's decoders take off a whole text."""
        first = [id for id in ids if id not in self._special][:1]
        lost = any(self.bytes_of(id) == f" {self.decode([id])}".encode() for id in first)
        return " " * lost + self.decode(ids)

    def decoder_that_shows(self, texts: Collection[str]) -> Callable[[list[int]], str]:
        """Like `decode`, but if any of these is a special token, it is not left out."""
        hidden = {id for id in self._special if self._added[id].content not in texts}
        return lambda ids: str(
            self.library.decode([id for id in ids if id not in hidden], skip_special_tokens=False)
        )

    def bytes_of(self, id: int) -> bytes:
        """One token's, which may be part of a character."""
        piece = str(self.library.id_to_token(id) or "")
        if id in self._added:
            return piece.encode()
        if self._is_byte_level and set(piece) <= _BYTES.keys():
            return bytes(_BYTES[character] for character in piece)
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    def difference_from(self, other: "Tokenizer") -> str:
        """Empty if they have the same ordinary tokens. Models of a family differ in added ones."""
        sizes = (each.library.get_vocab_size() for each in (self, other))
        for id in range(max(sizes)):
            ours, theirs = self.library.id_to_token(id), other.library.id_to_token(id)
            if ours != theirs and id not in self._added and id not in other._added:
                return f"token {id} is {theirs!r}, and not {ours!r}"
        return ""

    @functools.cached_property
    def _added(self) -> dict[int, tokenizers.AddedToken]:
        return dict(self.library.get_added_tokens_decoder())

    @functools.cached_property
    def _special(self) -> set[int]:
        return {id for id, token in self._added.items() if token.special}

    @functools.cached_property
    def _is_byte_level(self) -> bool:
        return "ByteLevel" in repr(self.library.decoder)

    @functools.cached_property
    def _template(self) -> "ChatTemplate":
        return self._compile(self.template_source)

    @functools.cached_property
    def _tool_template(self) -> "ChatTemplate":
        return self._compile(self.tool_template_source)

    def _compile(self, source: str) -> "ChatTemplate":
        if not source:
            raise ValueError("the model has no chat template, so a prompt must be text or ids")
        from packmul._files.text.chat import ChatTemplate

        return ChatTemplate(source, self.special_tokens, self._template_file)

    def _find_template(self, name: str, file: Path) -> str:
        folder = self._folder
        if file.is_file():
            try:
                return file.read_text(encoding="utf-8-sig")
            except UnicodeError as error:
                raise ValueError(f"{file} must be UTF-8: {error}") from None
        if (file := folder / "chat_template.json").is_file():
            self._config.setdefault("chat_template", read_json(file).get("chat_template"))
        given = self._config.get("chat_template")
        if isinstance(given, list):
            named = (each for each in given if type(each) is dict and each.get("name") == name)
            given = next(named, {}).get("template")
        if not isinstance(given, str | None):
            raise ValueError(f"{folder}: chat_template must be text, not {given!r}")
        return given or ""
