"""`packmul generate` through Transformers, for what the decoder does not run."""

import argparse
import functools
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from packmul._cli.answer import Printer, prompt_for
from packmul._cli.running import prepare
from packmul._files.folder import template_file
from packmul._files.sources import resolve
from packmul._fronts.torch.devices import check_present
from packmul._hf.loading import from_pretrained
from packmul._lm.streaming import TextStream
from packmul._quality.models import blaming, building, load_tokenizer


class _Streamer(transformers.StoppingCriteria):
    """Prints each token, and ends the generation at a stop string."""

    def __init__(self, text: TextStream, printer: Printer) -> None:
        self._text, self._printer = text, printer
        self._past_prompt = False

    def put(self, ids: torch.Tensor) -> None:
        if self._past_prompt and not self._text.stopped:
            self._printer.token(self._text.push(int(ids)))
        self._past_prompt = True

    def end(self) -> None:
        self._printer.end(self._text.finish())

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        return torch.full((len(input_ids),), self._text.stopped, device=input_ids.device)


def run(
    arguments: argparse.Namespace, folder: Path | None, options: Mapping[str, Any], reason: str
) -> None:
    """`reason` is why the decoder does not run it, unless that is the device."""
    prepare(arguments.threads)
    if arguments.seed is not None:
        torch.manual_seed(arguments.seed)
    device = check_present(arguments.device, "--device")
    folder = folder or resolve(arguments.model, arguments.revision)
    model = _load(folder, arguments, device, reason)
    tokenizer = load_tokenizer(folder)
    prompt = prompt_for(arguments, bool(tokenizer.chat_template))
    inputs = _encode(tokenizer, prompt, folder).to(device)
    length = inputs["input_ids"].shape[1]
    context = (
        getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
    )
    if not 0 < length < context:
        raise ValueError(
            f"the prompt has {length} tokens, but must have from 1 to {context - 1}, "
            f"by the tokenizer and config.json of {folder}"
        )

    names = ("temperature", "top_k", "top_p") if arguments.temperature else ()
    decode = functools.partial(tokenizer.decode, skip_special_tokens=True)
    printer = Printer(arguments.quiet)
    streamer = _Streamer(TextStream(decode, arguments.stop or ()), printer)
    printer.begin(length, reason and f"running through Transformers: {reason}")
    failure = f"Transformers can't run {folder} with its config.json and generation_config.json"
    with torch.inference_mode(), blaming(failure):
        model.generate(
            **inputs,
            **{name: options[name] for name in names if name in options},
            do_sample=bool(names),
            max_new_tokens=min(arguments.max_new_tokens, context - length),
            streamer=streamer,
            stopping_criteria=transformers.StoppingCriteriaList([streamer]),
        )


def _load(folder: Path, arguments: argparse.Namespace, device: Any, reason: str) -> Any:
    try:
        with building(folder) as plain:
            model, info = from_pretrained(
                plain,
                arguments.format,
                precision=arguments.precision,
                device_map={"": device},
                output_loading_info=True,
            )
    except ValueError as error:
        if reason and error.__cause__:  # Transformers failed, perhaps at the same thing
            raise ValueError(f"{error} (it ran through Transformers since {reason})") from None
        raise
    if not model.can_generate():
        raise ValueError(f"{arguments.model} is a {type(model).__name__}, which writes no text")
    if missing := sorted(info["missing_keys"]):
        raise ValueError(f"{arguments.model} lacks {len(missing)} weights, such as {missing[0]}")
    return model


def _encode(tokenizer: Any, prompt: Any, folder: Path) -> Any:
    if isinstance(prompt, str):
        with blaming(f"the tokenizer of {folder} can't read the prompt"):
            return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    with blaming(f"{template_file(folder)}: the model's chat template failed"):
        return tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
