"""`packmul quantize` and `packmul convert`."""

import argparse
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from packmul import _core, _extras
from packmul._cli.text import printable, size
from packmul._files.checkpoint import open_checkpoint
from packmul._files.destination import check_destination
from packmul._files.planning import Layer
from packmul._files.prose import read_text
from packmul._files.rewrite import Report, Rewrite, Rounded
from packmul._files.targets import TARGETS, Target
from packmul._recipe import SEARCHED_BY_DEFAULT, Choice, Recipe

CALIBRATION_TOKENS = 16384


def quantize(arguments: argparse.Namespace) -> None:
    target = TARGETS[arguments.layout]
    options = _options(arguments)
    calibrating = arguments.calibrate is not None
    if calibrating:
        if (arguments.method or "search").lower() != "search" or arguments.scale_rule:
            raise ValueError(
                "--calibrate chooses its own scales: leave out --method and --scale-rule"
            )
        options["method"] = "search"
    elif arguments.calibration_tokens:
        raise ValueError("--calibration-tokens needs --calibrate")
    recipe = recipe_for(target, arguments.format, options)
    recipe = replace(recipe, skip=arguments.skip, overrides=dict(arguments.override))
    if arguments.embedding_format is not None:
        as_float = arguments.embedding_format == "float"
        embedding = None if as_float else _choice(target, arguments.embedding_format, {})
        recipe = replace(recipe, embedding=embedding)

    calibrator = _calibrator(arguments) if calibrating else None
    rewrite = _begin(arguments)
    calibrate = functools.partial(calibrator, rewrite.source) if calibrator else None
    _print(rewrite.quantize(Path(arguments.out), recipe, calibrate), arguments.out)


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
    report = _begin(arguments).convert(Path(arguments.out), fallback)
    if to_float:
        report.floats.clear()
    _print(report, arguments.out)


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    keys = ("group_size", "method", "double_quant", "scale_rule")
    return {key: vars(arguments).get(key) for key in keys}


def _choice(target: type[Target], format: str | None, options: Mapping[str, Any]) -> Choice:
    name = _core.find_format(format or target.default_format).name
    given = {key: value for key, value in options.items() if value is not None}
    if "scale_rule" in given:
        given.setdefault("method", None)  # a layout's own method may have no such rules
    return Choice(name, **(target.defaults(name) | given))


def _calibrator(arguments: argparse.Namespace) -> Callable[[Path, Sequence[Layer]], Rounded]:
    """A missing extra or text file is found here, before any download."""
    module = _extras.load("packmul._cli.calibrate", needs="transformers", purpose="--calibrate")
    return functools.partial(
        module.run,
        text=None if arguments.calibrate is True else read_text(arguments.calibrate),
        tokens=arguments.calibration_tokens or CALIBRATION_TOKENS,
        threads=arguments.threads,
    )


def _begin(arguments: argparse.Namespace) -> Rewrite:
    out = Path(arguments.out)
    given = Path(arguments.model)
    check_destination(out, given if given.is_dir() else None, arguments.overwrite)
    source, checkpoint = open_checkpoint(arguments.model)
    check_destination(out, source, arguments.overwrite)
    return Rewrite(source, checkpoint, TARGETS[arguments.layout](checkpoint.architecture))


def _print(report: Report, out: str) -> None:
    _print_by_reason("Left out", report.dropped)
    _print_by_reason("Requantized", report.requantized)
    _print_by_reason("Searched without calibration", report.uncalibrated)
    _print_by_reason("Left in float", report.floats)
    before, after = report.bytes_before, report.bytes_after
    share = f" ({after / before:.0%})" if before else ""
    sizes = f"{size(before)} -> {size(after)}{share}"
    print(f"Wrote {out}, with {len(report.packed)} packed weights: {sizes}")


def _print_by_reason(title: str, reasons: Mapping[str, str]) -> None:
    names = defaultdict(list)
    for name, reason in reasons.items():
        names[reason].append(name)
    for reason, group in names.items():
        print(f"{title} ({printable(reason)}):")
        print("\n".join(f"  {printable(name)}" for name in group))
