"""From the flags of `generate`, `chat` and `serve` to a model on the decoder, and its options."""

import argparse
from pathlib import Path
from typing import Any

from packmul._blueprints.settings import UnsupportedError
from packmul._cli.failures import about
from packmul._cli.text import note
from packmul._files import folder
from packmul._files.config import check_config
from packmul._files.sources import resolve
from packmul._files.text import tokenizer
from packmul._files.tools import quantization_of
from packmul._lm import defaults
from packmul._lm.loaded import Loaded
from packmul._lm.options import Options
from packmul._recipe import SEARCHED_BY_DEFAULT, Choice

TRANSFORMERS_TOP_K = 50


def checked_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those that were given. A typo should not wait for a download."""
    if arguments.format is not None:
        Choice(arguments.format)
    names = ("max_new_tokens", "temperature", "top_k", "top_p", "seed", "stop")
    options = {name: value for name in names if (value := vars(arguments).get(name)) is not None}
    Options.given(options)
    return options


def load(path: Path, arguments: argparse.Namespace, search: bool) -> Loaded:
    config = folder.read_json(path / "config.json")
    check_config(config, path / "config.json")
    if not folder.has_tokenizer(path):
        raise FileNotFoundError(f"{path} has no tokenizer files")
    if not (path / tokenizer.FILE).is_file():
        raise UnsupportedError(f"the decoder needs a {tokenizer.FILE}")
    saved = (quantization_of(config) or {}).get("precision")
    return Loaded(
        path,
        arguments.format,
        arguments.precision or saved or "fast",
        vars(arguments).get("context"),
        arguments.adapter,
        arguments.draft,
        SEARCHED_BY_DEFAULT if search else (),
    )


def open_model(arguments: argparse.Namespace) -> tuple[Loaded, dict[str, Any]]:
    """For a command that has only the decoder. The options are the flags', over the model's own."""
    given = checked_options(arguments)
    path = resolve(arguments.model, arguments.revision)
    with about(path):
        options = defaults.options_of(path, given)
        for name, value in defaults.unimplemented_in(path).items():
            note(f"{name} = {value!r} in generation_config.json is not applied")
        return load(path, arguments, search=True), options
