"""`packmul quantize` and `packmul convert`."""

import argparse
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from packmul import _core, _extras
from packmul._cli.failures import about
from packmul._cli.summary import print_summary
from packmul._files import converting, quantizing
from packmul._files.budget import Budget
from packmul._files.checkpoint import open_checkpoint
from packmul._files.destination import Destination
from packmul._files.rewrite import Rewrite
from packmul._files.sources import resolve
from packmul._files.target import Target
from packmul._files.text.corpus import read_corpus
from packmul._files.tools import TARGETS
from packmul._recipe import SEARCHED_BY_DEFAULT, Choice, Recipe


def quantize(arguments: argparse.Namespace) -> None:
    target = TARGETS[arguments.layout]
    options = _options(arguments)
    calibrating, budgeting = arguments.calibrate is not None, arguments.bits is not None
    _check_measuring(arguments)
    if calibrating or budgeting:
        options["method"] = "search"
    recipe = recipe_for(target, arguments.format, options)
    recipe = replace(recipe, skip=arguments.skip, overrides=dict(arguments.override))
    if arguments.embedding_format is not None:
        as_float = arguments.embedding_format == "float"
        embedding = None if as_float else _choice(target, arguments.embedding_format, {})
        recipe = replace(recipe, embedding=embedding, embedding_is_named=True)

    measuring = _measuring(arguments) if calibrating or budgeting else None
    rewrite, out = _begin(arguments, [Path(file) for file in (arguments.calibrate or [])[-1:]])
    measurer = measuring and measuring(rewrite.source)
    with about(rewrite.source):
        report = quantizing.quantize(
            rewrite,
            out,
            recipe,
            measurer.round if measurer and calibrating else None,
            Budget(arguments.bits, measurer.costs) if measurer and budgeting else None,
        )
    print_summary(report, out, arguments.verbose)


def _check_measuring(arguments: argparse.Namespace) -> None:
    calibrating, budgeting = arguments.calibrate is not None, arguments.bits is not None
    if calibrating or budgeting:
        if (arguments.method or "search").lower() != "search" or arguments.scale_rule:
            flag = "--calibrate" if calibrating else "--bits"
            raise ValueError(f"{flag} chooses its own scales: leave out --method and --scale-rule")
    elif arguments.calibration_tokens or arguments.device:
        flag = "--device" if arguments.device else "--calibration-tokens"
        raise ValueError(f"{flag} needs --calibrate or --bits")
    if budgeting and (arguments.format or arguments.group_size or arguments.double_quant):
        raise ValueError(
            "--bits chooses the formats: leave out --format, --group-size and --double-quant, "
            "or fix some layers' with --override"
        )
    if arguments.effort and not calibrating:
        raise ValueError("--effort needs --calibrate")
    if arguments.encoding and not arguments.calibrate:
        raise ValueError("--encoding needs --calibrate TEXT_FILE")


def recipe_for(target: type[Target], format: str | None, options: Mapping[str, Any]) -> Recipe:
    """`search` goes for embeddings and overrides too. Another rule that is named turns it off."""
    linear = _choice(target, format, options)
    searched: Collection[str] = ()
    if (options.get("method") or "").lower() == "search":
        searched = [each.name for each in _core.formats()]
    elif not (options.get("method") or options.get("scale_rule")):
        searched = SEARCHED_BY_DEFAULT
    return Recipe(linear, target.embedding_choice(linear), searched=searched)


def convert(arguments: argparse.Namespace) -> None:
    rounding = (arguments.format, arguments.group_size, arguments.method, arguments.double_quant)
    if any(rounding) and not arguments.requantize:
        raise ValueError("--format, --group-size, --method and --double-quant need --requantize")
    to_float = arguments.layout == "float"
    again = arguments.requantize and not to_float
    target = TARGETS[arguments.layout]
    fallback = _choice(target, arguments.format, _options(arguments)) if again else None
    rewrite, out = _begin(arguments)
    with about(rewrite.source):
        report = converting.convert(rewrite, out, fallback)
    if to_float:
        report.floats.clear()
    print_summary(report, out, arguments.verbose)


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    keys = ("group_size", "method", "double_quant", "scale_rule")
    return {key: vars(arguments).get(key) for key in keys}


def _choice(target: type[Target], format: str | None, options: Mapping[str, Any]) -> Choice:
    name = target.format_named(format or target.default_format)
    given = {key: value for key, value in options.items() if value is not None}
    if "scale_rule" in given:
        given.setdefault("method", None)  # a layout's own method may have no such rules
    return Choice(name, **(target.defaults(name) | given))


def _measuring(arguments: argparse.Namespace) -> Callable[[Path], Any]:
    """A missing extra, device or text file is found here, before any download."""
    calibrating = arguments.calibrate is not None
    purpose = "--calibrate" if calibrating else "--bits"
    module = _extras.load("packmul._cli.calibrate", needs="transformers", purpose=purpose)
    file = arguments.calibrate[-1] if arguments.calibrate else None
    settings = module.Settings(
        text=read_corpus(Path(file), arguments.encoding) if file is not None else None,
        tokens=arguments.calibration_tokens,
        calibrating=calibrating,
        effort=arguments.effort or "normal",
        device=arguments.device or "cpu",
        threads=arguments.threads,
    )
    return functools.partial(module.Measurer, settings=settings)


def _begin(
    arguments: argparse.Namespace, other_inputs: Sequence[Path] = ()
) -> tuple[Rewrite, Destination]:
    kind = TARGETS[arguments.layout]
    out = kind.destination(Path(arguments.out).expanduser(), arguments.overwrite, other_inputs)
    if not Path(arguments.model).expanduser().exists():
        out.check(None)  # before the download
    source = resolve(arguments.model, arguments.revision, with_modules=True)
    out.check(source)
    if (source / "adapter_config.json").exists():
        out.notes.append(f"left out the adapter in {arguments.model}; merge it first to keep it")
    with about(source):
        source, checkpoint = open_checkpoint(source, always_fuses=kind.needs_stacks)
        target = kind(checkpoint.architecture)
        if vars(arguments).get("requantize", True) and not vars(arguments).get("bits"):
            target.mix = (arguments.format or kind.default_format).lower()
        return Rewrite(source, checkpoint, target), out
