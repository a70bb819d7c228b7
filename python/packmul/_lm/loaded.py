"""A model that is ready to run. `LanguageModel`, the commands and the server are fronts to it."""

import os
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from packmul import _core
from packmul._blueprints.blueprint import Blueprint
from packmul._files import folder
from packmul._files.checkpoint import open_checkpoint
from packmul._files.text import tokenizer
from packmul._lm import adapter as adapters
from packmul._lm.generation import Batch, Generation
from packmul._lm.loading import load_decoder
from packmul._lm.options import Options
from packmul._lm.prompts import Prompt, checked_ids, is_chat
from packmul._options import text, whole_number
from packmul._recipe import (
    DEFAULT_EMBEDDING_FORMAT,
    DEFAULT_FORMAT,
    SEARCHED_BY_DEFAULT,
    Choice,
    Recipe,
)

Source: TypeAlias = str | os.PathLike[str]


class Loaded:
    """The arguments are `LanguageModel`'s. A float model's `searched` formats get `search`."""

    def __init__(
        self,
        source: Source,
        format: str | None = None,
        precision: str = "fast",
        context: int | None = None,
        adapter: Source | None = None,
        draft: Source | None = None,
        searched: Collection[str] = SEARCHED_BY_DEFAULT,
    ) -> None:
        if precision not in ("exact", "fast"):
            raise ValueError(f"precision must be 'exact' or 'fast', not {precision!r}")
        for name, value in {"adapter": adapter, "draft": draft}.items():
            if value is not None and not isinstance(value, str | os.PathLike):
                raise TypeError(f"{name} must be a path or a name, not {type(value).__name__}")
            if value == "":
                raise ValueError(f"{name} is empty")
        choice = Choice(DEFAULT_FORMAT if format is None else text(format, "format"))
        self.folder, checkpoint = open_checkpoint(source, raw_if_packed=True)
        blueprint = Blueprint(checkpoint.config)
        context = blueprint.context if context is None else whole_number(context, "context")
        if not 1 <= context <= blueprint.context:
            raise ValueError(
                f"context must be from 1 to the model's {blueprint.context}, not {context}"
            )
        recipe = None
        if not checkpoint.settings:
            recipe = Recipe(choice, Choice(DEFAULT_EMBEDDING_FORMAT), searched=searched)
        elif format is not None and checkpoint.settings.get("format") != choice.format:
            raise ValueError(
                f"{source} is already quantized ({checkpoint.tool}), so it takes no format; "
                "`packmul convert --requantize` changes one"
            )
        checkpoint.refuse_decoding()
        checkpoint.warn_of_activation_scales()
        if adapter is None and (self.folder / adapters.CONFIG).exists():
            warnings.warn(
                f"the adapter in {source} is not applied, unless it is given as the adapter too",
                stacklevel=3,
            )
        self._end_tokens = folder.end_tokens(self.folder, blueprint.config.get("eos_token_id"))
        lora = None if adapter is None else adapters.locate(adapter)
        # One that was saved with an adapter may have new tokens, and another template.
        homes = [each for each in (lora, self.folder) if each and (each / tokenizer.FILE).is_file()]
        self.tokenizer = None
        if homes:
            self.tokenizer = own = tokenizer.Tokenizer(homes[0], checkpoint.architecture.model_type)
            if homes[0] != self.folder:
                self._end_tokens += own.special_ids([own.special_tokens.get("eos_token", "")])
        self.decoder = load_decoder(
            self.folder, checkpoint, blueprint, recipe, precision, context, lora
        )
        self._draft = None if draft is None else self._load_draft(draft, searched)

    def batch(self, **limits: Any) -> Batch:
        return Batch(_core.Scheduler(self.decoder, self._draft, **limits))

    def encode(
        self, prompt: Prompt, context: int, spare: int = 1, variables: Mapping[str, Any] = {}
    ) -> NDArray[np.int32]:
        """It must leave `spare` tokens of `context`. `variables` are for a chat's template."""
        if isinstance(prompt, range):
            prompt = list(prompt[: context + 1])
        if isinstance(prompt, str) or is_chat(prompt):
            prompt = self.need_tokenizer("a prompt of text").encode(prompt, context, variables)
        return checked_ids(prompt, self.decoder.vocabulary, context, spare)

    def begin(
        self,
        prompt: NDArray[np.int32],
        options: Options,
        decode: Callable[[list[int]], str] | None = None,
        alternatives: int | None = None,
    ) -> Generation:
        ends = set() if options.ignore_eos else set(self._end_tokens)
        if options.stop:
            ends |= self.need_tokenizer("stop strings").special_ids(options.stop)
        ends = {id for id in ends if 0 <= id < self.decoder.vocabulary}
        decode = decode or (self.tokenizer.decode if self.tokenizer else lambda _: "")
        return Generation(prompt, options, ends, decode, alternatives)

    def need_tokenizer(self, purpose: str) -> tokenizer.Tokenizer:
        if self.tokenizer is None:
            raise ValueError(f"{self.folder} has no {tokenizer.FILE}, needed for {purpose}")
        return self.tokenizer

    def _load_draft(self, source: Source, searched: Collection[str]) -> _core.Decoder:
        """One with other tokens would change nothing, but would never be right either."""
        draft = Loaded(source, searched=searched)
        sizes = draft.decoder.vocabulary, self.decoder.vocabulary
        if self.tokenizer and draft.tokenizer:
            if difference := self.tokenizer.difference_from(draft.tokenizer):
                raise ValueError(f"the draft {source} has another vocabulary: {difference}")
        elif sizes[0] != sizes[1]:
            raise ValueError(
                f"the draft {source} has a vocabulary of {sizes[0]}, and the model of {sizes[1]}"
            )
        return draft.decoder
