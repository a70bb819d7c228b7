"""`packmul generate`."""

import argparse
import sys
from pathlib import Path
from typing import Any

from packmul import _extras
from packmul._blueprints.settings import UnsupportedError, unsupported
from packmul._cli.answer import Printer, prompt_for
from packmul._cli.failures import about
from packmul._files import folder
from packmul._files.config import check_config
from packmul._files.sources import resolve
from packmul._files.stand_ins import with_real_names
from packmul._files.text import tokenizer
from packmul._files.text.decoding import decode_text
from packmul._files.tools import quantization_of
from packmul._lm.model import LanguageModel
from packmul._lm.options import Options
from packmul._recipe import Choice

# What a generation_config.json may set: defaults for the decoder, and settings that it lacks,
# each with the value that changes nothing.
_SAMPLING = ("top_k", "top_p", "min_p", "repetition_penalty")
_ONLY_TRANSFORMERS: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"), []),  # noqa: RUF024
    **dict.fromkeys(("sequence_bias", "forced_bos_token_id", "forced_eos_token_id", "top_h")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "max_time")),
}


class _Model(LanguageModel):
    _searched = ()  # a float model gets the same weights as through Transformers, and sooner


def run(arguments: argparse.Namespace) -> None:
    # A typo should not wait for a download.
    if arguments.format is not None:
        Choice(arguments.format)
    names = ("max_new_tokens", "temperature", "top_k", "top_p", "seed", "stop")
    options = {name: vars(arguments)[name] for name in names if vars(arguments)[name] is not None}
    Options.given(options)
    if arguments.system is not None and arguments.raw:
        raise ValueError("--system needs the chat template, which --raw turns off")
    if arguments.encoding and arguments.prompt != "-":
        raise ValueError("--encoding is for stdin, so it needs --prompt -")
    if arguments.prompt == "-":
        if sys.stdin is None:
            raise ValueError("--prompt - reads stdin, which is closed")
        text = decode_text(sys.stdin.buffer.read(), "stdin", arguments.encoding)
        arguments.prompt = text.removesuffix("\n")

    path, reason = None, ""
    if arguments.device == "cpu":
        path = resolve(arguments.model, arguments.revision)
        with about(path):
            try:
                defaults = _sampling_defaults(path)
                model, options = _load(path, arguments), defaults | options
            except UnsupportedError as error:
                reason = with_real_names(str(error))
        if not reason:
            _generate(model, arguments, options)
            return
    purpose = f"{reason}; without it, generate" if reason else f"--device {arguments.device}"
    fallback = _extras.load("packmul._cli.generate_torch", needs="transformers", purpose=purpose)
    fallback.run(arguments, path, options, reason)


def _sampling_defaults(path: Path) -> dict[str, Any]:
    config = folder.generation_config(path)
    for name, value in config.items():
        if name in _ONLY_TRANSFORMERS and value not in (None, _ONLY_TRANSFORMERS[name]):
            raise unsupported(name, value)
    given = {name: config.get(name) for name in _SAMPLING} | {"stop": config.get("stop_strings")}
    defaults = {"top_k": 50}  # as in Transformers
    defaults |= {name: value for name, value in given.items() if value is not None}
    try:
        Options.given(defaults)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}/generation_config.json: {error}") from None
    return defaults


def _load(path: Path, arguments: argparse.Namespace) -> LanguageModel:
    config = folder.read_json(path / "config.json")
    check_config(config, path / "config.json")
    if not folder.has_tokenizer(path):
        raise FileNotFoundError(f"{path} has no tokenizer files")
    if not (path / tokenizer.FILE).is_file():
        raise UnsupportedError(f"the decoder needs a {tokenizer.FILE}")
    saved = (quantization_of(config) or {}).get("precision")
    return _Model(path, arguments.format, arguments.precision or saved or "fast")


def _generate(model: LanguageModel, arguments: argparse.Namespace, options: dict[str, Any]) -> None:
    has_template = model._need_tokenizer("text").has_chat_template
    ids = model._encode(prompt_for(arguments, has_template), model.context - 1)
    printer = Printer(arguments.quiet)
    printer.begin(len(ids))
    for token in model.stream(ids, **options):
        printer.token(token.text)
    printer.end()
