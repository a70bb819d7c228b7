"""`packmul quantize` and `packmul convert`."""

import argparse
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packmul import _core
from packmul._cli.text import printable, size
from packmul._files.checkpoint import open_checkpoint
from packmul._files.rewrite import Report, Rewrite
from packmul._files.store import check_destination
from packmul._files.targets import TARGETS, Target
from packmul._recipe import Choice, Recipe


def quantize(arguments: argparse.Namespace) -> None:
    target = TARGETS[arguments.layout]
    linear = _choice(arguments, target)
    embedding = target.embedding_choice(linear)
    if arguments.embedding_format is not None:
        as_float = arguments.embedding_format == "float"
        embedding = None if as_float else _default_choice(arguments.embedding_format, target)
    recipe = Recipe(linear, embedding, arguments.skip, dict(arguments.override))
    _print(_begin(arguments).quantize(Path(arguments.out), recipe), arguments.out)


def convert(arguments: argparse.Namespace) -> None:
    rounding = (arguments.format, arguments.group_size, arguments.method, arguments.double_quant)
    if any(rounding) and not arguments.requantize:
        raise ValueError("--format, --group-size, --method and --double-quant need --requantize")
    to_float = arguments.layout == "float"
    again = arguments.requantize and not to_float
    fallback = _choice(arguments, TARGETS[arguments.layout]) if again else None
    report = _begin(arguments).convert(Path(arguments.out), fallback)
    if to_float:
        report.floats.clear()
    _print(report, arguments.out)


def _default_choice(format: str, target: type[Target], **given: Any) -> Choice:
    name = _core.find_format(format).name
    return Choice(name, **(target.defaults(name) | given))


def _choice(arguments: argparse.Namespace, target: type[Target]) -> Choice:
    options = ("group_size", "method", "double_quant", "scale_rule")
    given = {key: value for key in options if (value := vars(arguments).get(key)) is not None}
    if "scale_rule" in given:
        given.setdefault("method", None)  # a layout's own method may have no such rules
    return _default_choice(arguments.format or target.default_format, target, **given)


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
    _print_by_reason("Left in float", report.floats)
    before, after = report.bytes_before, report.bytes_after
    share = f" ({after / before:.0%})" if before else ""
    print(
        f"Wrote {out}, with {report.packed} packed weights: {size(before)} -> {size(after)}{share}"
    )


def _print_by_reason(title: str, reasons: Mapping[str, str]) -> None:
    names = defaultdict(list)
    for name, reason in reasons.items():
        names[reason].append(name)
    for reason, group in names.items():
        print(f"{title} ({printable(reason)}):")
        print("\n".join(f"  {printable(name)}" for name in group))
