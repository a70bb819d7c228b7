"""`packmul generate`."""

import argparse
import sys
from typing import Any

from packmul import _extras
from packmul._blueprints.settings import UnsupportedError, unsupported
from packmul._cli import opening
from packmul._cli.answer import Printer, prompt_for
from packmul._cli.failures import about
from packmul._files.sources import resolve
from packmul._files.stand_ins import with_real_names
from packmul._files.text.decoding import decode_text
from packmul._lm import defaults
from packmul._lm.loaded import Loaded
from packmul._lm.options import Options


def run(arguments: argparse.Namespace) -> None:
    options = opening.checked_options(arguments)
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
                for name, value in defaults.unimplemented_in(path).items():
                    raise unsupported(name, value)
                own = {"top_k": opening.TRANSFORMERS_TOP_K} | defaults.options_of(path, options)
                # A float model gets the same weights as through Transformers, and sooner.
                model, options = opening.load(path, arguments, search=False), own
            except UnsupportedError as error:
                reason = with_real_names(str(error))
        if not reason:
            _generate(model, arguments, options)
            return
    for flag in ("adapter", "draft"):
        if vars(arguments)[flag] is not None:
            raise ValueError(
                f"--{flag} needs the CPU's decoder{f', and {reason}' if reason else ''}"
            )
    purpose = f"{reason}; without it, generate" if reason else f"--device {arguments.device}"
    fallback = _extras.load("packmul._cli.generate_torch", needs="transformers", purpose=purpose)
    fallback.run(arguments, path, options, reason)


def _generate(model: Loaded, arguments: argparse.Namespace, options: dict[str, Any]) -> None:
    has_template = model.need_tokenizer("text").has_chat_template
    ids = model.encode(prompt_for(arguments, has_template), model.decoder.context)
    printer = Printer(arguments.quiet)
    printer.begin(len(ids))
    for token in model.batch().run([model.begin(ids, Options(**options))]):
        printer.token(token.text)
    printer.end()
