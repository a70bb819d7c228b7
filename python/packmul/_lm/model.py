"""`packmul.LanguageModel`."""

import collections
import functools
import os
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from packmul._arrays import Array, as_integers
from packmul._blueprints.blueprint import Blueprint
from packmul._files import folder
from packmul._files.checkpoint import open_checkpoint
from packmul._files.text import tokenizer
from packmul._lm.generation import Completion, Generation, Token, advance
from packmul._lm.loading import load_decoder
from packmul._lm.options import Options
from packmul._options import text, whole_number
from packmul._recipe import (
    DEFAULT_EMBEDDING_FORMAT,
    DEFAULT_FORMAT,
    SEARCHED_BY_DEFAULT,
    Choice,
    Recipe,
)

# Text, a list of chat messages, or token ids.
Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Sequence[int] | Array


class LanguageModel:
    """A language model that runs wholly in C++, on the CPU. Threads may share one.

    Args:
        source: A folder, a GGUF file, or a name on the Hugging Face Hub, such as `repo:Q4_K_M`.
        format: For a float model, which is quantized as `packmul quantize` would. Default: affine4.
        precision: "fast", or "exact" to keep activations and the cache in float32.
        context: The most tokens in a prompt and its completion. Default: the model's own limit.
    """

    _searched: Collection[str] = SEARCHED_BY_DEFAULT

    def __init__(
        self,
        source: str | os.PathLike[str],
        format: str | None = None,
        precision: str = "fast",
        context: int | None = None,
    ) -> None:
        if precision not in ("exact", "fast"):
            raise ValueError(f"precision must be 'exact' or 'fast', not {precision!r}")
        choice = Choice(DEFAULT_FORMAT if format is None else text(format, "format"))
        self._folder, checkpoint = open_checkpoint(source, raw_if_packed=True)
        blueprint = Blueprint(checkpoint.config)
        context = blueprint.context if context is None else whole_number(context, "context")
        if not 1 <= context <= blueprint.context:
            raise ValueError(
                f"context must be from 1 to the model's {blueprint.context}, not {context}"
            )
        recipe = None
        if not checkpoint.settings:
            recipe = Recipe(choice, Choice(DEFAULT_EMBEDDING_FORMAT), searched=self._searched)
        elif format is not None and checkpoint.settings.get("format") != choice.format:
            raise ValueError(
                f"{source} is already quantized ({checkpoint.tool}), so it takes no format; "
                "`packmul convert --requantize` changes one"
            )
        checkpoint.refuse_decoding()
        checkpoint.warn_of_activation_scales()
        if (self._folder / "adapter_config.json").exists():
            warnings.warn(f"the adapter in {source} is not applied", stacklevel=2)
        ends = folder.end_tokens(self._folder, blueprint.config.get("eos_token_id"))
        self._end_tokens = frozenset(ends)
        self._tokenizer = None
        if (self._folder / tokenizer.FILE).is_file():
            self._tokenizer = tokenizer.Tokenizer(self._folder, checkpoint.architecture.model_type)
        self._decoder = load_decoder(
            self._folder, checkpoint, blueprint, recipe, precision, context
        )

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its completion."""
        return self._decoder.context

    def logits(self, ids: Prompt) -> NDArray[np.float32]:
        """Float32 `[len(ids), vocabulary]`. Row i scores the token that follows `ids[i]`."""
        tokens = self._encode(ids, self.context)
        logits = np.empty((len(tokens), self._decoder.vocabulary), np.float32)
        self._decoder.forward([(self._decoder.make_cache(), tokens, len(tokens))], logits)
        return logits

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[Token]:
        """Each new token, as it is made. The options are those of `generate`."""
        return advance(self._decoder, [self._begin(prompt, Options.given(options))])

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        """Continue text or token ids, or answer a list of chat messages.

        Options:
            max_new_tokens: 128. It also ends when the context is full.
            temperature: 0, which takes the likeliest token.
            top_k, top_p, min_p, repetition_penalty: As in Transformers, and off by default.
            seed: With one, the tokens are the same every time.
            stop: Strings that end the completion, and are left out of its text.
            ignore_eos: Go on past the model's end token.
            speculate: Accepted, and changes nothing.
        """
        return self.generate_batch([prompt], **options)[0]

    def generate_batch(self, prompts: Iterable[Prompt], **options: Any) -> list[Completion]:
        """What `generate` would give for each prompt, in less time."""
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise TypeError(f"prompts must be a list of prompts, not {type(prompts).__name__}")
        checked = Options.given(options)
        generations = list(map(functools.partial(self._begin, options=checked), prompts))
        collections.deque(advance(self._decoder, generations), maxlen=0)
        return [each.completion() for each in generations]

    def _begin(self, prompt: Prompt, options: Options) -> Generation:
        ends = frozenset() if options.ignore_eos else self._end_tokens
        if options.stop:
            ends |= self._need_tokenizer("stop strings").special_ids(options.stop)
        decode = self._tokenizer.decode if self._tokenizer else lambda _: ""
        tokens = self._encode(prompt, self.context - 1)
        return Generation(tokens, options, self.context, ends, decode)

    def _encode(self, prompt: Prompt, most: int) -> NDArray[np.int32]:
        if isinstance(prompt, range):
            prompt = list(prompt[: most + 1])
        if isinstance(prompt, str) or _is_chat(prompt):
            prompt = self._need_tokenizer("a prompt of text").encode(prompt, self.context)  # type: ignore[arg-type]
        ids = _as_ids(prompt)
        if not 0 < len(ids) <= most:
            raise ValueError(
                f"the prompt has {len(ids)} tokens, but must have from 1 to {most}, "
                f"as the context is {self.context}"
            )
        if (bad := np.flatnonzero((ids < 0) | (ids >= self._decoder.vocabulary))).size:
            raise ValueError(
                f"token ids must be from 0 to {self._decoder.vocabulary - 1}, "
                f"but index {bad[0]} has {ids[bad[0]]}"
            )
        return ids.astype(np.int32)

    def _need_tokenizer(self, purpose: str) -> tokenizer.Tokenizer:
        if self._tokenizer is None:
            raise ValueError(f"{self._folder} has no {tokenizer.FILE}, needed for {purpose}")
        return self._tokenizer


def _is_chat(prompt: object) -> bool:
    if not (isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)):
        return False
    for message in prompt:
        if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
            raise ValueError(f"a chat message must be a dict with a role, not {message!r:.200}")
        if message.get("content") is None and "tool_calls" not in message:
            raise ValueError(f"a chat message must have content, but is {message!r:.200}")
    return True


def _as_ids(prompt: object) -> NDArray[np.int64]:
    kinds = "a prompt must be text, a list of chat messages or a list of token ids"
    if not isinstance(prompt, list | tuple) and not hasattr(prompt, "__dlpack__"):
        raise TypeError(f"{kinds}, not {type(prompt).__name__}")
    if isinstance(prompt, list | tuple):
        prompt = [whole_number(each, "a token id") for each in prompt]
    ids = as_integers(prompt, "token ids")
    if ids.ndim != 1:
        raise ValueError(f"{kinds}, not an array of shape {ids.shape}")
    return ids
