"""`packmul.LanguageModel`."""

import collections
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packmul._lm.generation import Completion, Generation, Token
from packmul._lm.loaded import Loaded
from packmul._lm.options import Options
from packmul._lm.prompts import Prompt


class LanguageModel:
    """A language model that runs wholly in C++, on the CPU. Threads may share one.

    Args:
        source: A folder, a GGUF file, or a name on the Hugging Face Hub, such as `repo:Q4_K_M`.
        format: For a float model, which is quantized as `packmul quantize` would. Default: affine4.
        precision: "fast", or "exact" to keep activations and the cache in float32.
        context: The most tokens in a prompt and its completion. Default: the model's own limit.
        adapter: A PEFT LoRA's folder or name, which is applied beside the packed weights.
        draft: A smaller model with the same tokens, whose guesses make this one quicker.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        format: str | None = None,
        precision: str = "fast",
        context: int | None = None,
        adapter: str | os.PathLike[str] | None = None,
        draft: str | os.PathLike[str] | None = None,
    ) -> None:
        self._model = Loaded(source, format, precision, context, adapter, draft)

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its completion."""
        return self._model.decoder.context

    def logits(self, ids: Prompt) -> NDArray[np.float32]:
        """Float32 `[len(ids), vocabulary]`. Row i scores the token that follows `ids[i]`."""
        decoder, tokens = self._model.decoder, self._model.encode(ids, self.context, spare=0)
        logits = np.empty((len(tokens), decoder.vocabulary), np.float32)
        decoder.forward([(decoder.make_cache(), tokens, len(tokens))], logits)
        return logits

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[Token]:
        """Each new token, as it is made. The options are those of `generate`."""
        return self._model.batch().run([self._begin(prompt, Options.given(options))])

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        """Continue text or token ids, or answer a list of chat messages.

        Options:
            max_new_tokens: 128. It also ends when the context is full.
            temperature: 0, which takes the likeliest token.
            top_k, top_p, min_p, repetition_penalty: As in Transformers, and off by default.
            seed: With one, the tokens are the same every time.
            stop: Strings that end the completion, and are left out of its text.
            ignore_eos: Go on past the model's end token.
            speculate: Check guesses at the next tokens, which changes only the speed.
        """
        return self.generate_batch([prompt], **options)[0]

    def generate_batch(self, prompts: Iterable[Prompt], **options: Any) -> list[Completion]:
        """What `generate` would give for each prompt, in less time."""
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise TypeError(f"prompts must be a list of prompts, not {type(prompts).__name__}")
        checked = Options.given(options)
        generations = [self._begin(prompt, checked) for prompt in prompts]
        # A start that they share must outlast the first of them.
        collections.deque(self._model.batch(kept=1).run(generations), maxlen=0)
        return [each.completion() for each in generations]

    def _begin(self, prompt: Prompt, options: Options) -> Generation:
        return self._model.begin(self._model.encode(prompt, self.context), options)
