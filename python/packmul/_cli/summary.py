"""What `quantize` and `convert` say that they did."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from packmul._cli.text import note, printable, size, table
from packmul._files.destination import Destination
from packmul._files.rewrite import Report

_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")  # of a layer or an expert
_KINDS_SHOWN = 4  # for each reason, besides the large ones
_LARGE = 0.01  # as a share of the output


def print_summary(report: Report, out: Destination, verbose: bool) -> None:
    for each in (*report.notes, *out.notes):
        note(each)
    before, after = report.bytes_before, report.bytes_after
    for title, reasons, sizes in (
        ("Left in float", report.floats, report.float_bytes),
        ("Left out", report.dropped, {}),
        ("Requantized", report.requantized, {}),
        ("Searched without calibration", report.uncalibrated, {}),
    ):
        for reason, names in _grouped(reasons, sizes):
            print(f"{title} ({printable(reason)}):")
            if verbose:
                print(table([_row(name, [name], sizes) for name in names]))
            else:
                print(table(_by_kind(names, sizes, after * _LARGE)))
    if report.chosen:
        print(f"Chose these formats, which come to {report.bits:.3f} bits a weight:")
        print(table(_choices(report.chosen, verbose)))
    share = f" ({after / before:.0%})" if before else ""
    change = f"{size(before)} -> {size(after)}{share}"
    print(f"Wrote {out.path}, with {len(report.packed)} packed weights: {change}")


def _choices(formats: Mapping[str, str], verbose: bool) -> list[list[str]]:
    """A row for each kind of layer and format, with the layers' numbers."""
    kinds: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for name, format in formats.items():
        number = None if verbose else _NUMBER.search(name)
        kind = _NUMBER.sub("*", name, 1) if number else name
        kinds[kind][format] += [int(number[0])] if number else []
    return [
        ["", kind, format, _ranges(numbers)]
        for kind, own in kinds.items()
        for format, numbers in sorted(own.items())
    ]


def _ranges(numbers: Iterable[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    ends = ([number for _, number in run] for _, run in runs)
    return " ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in ends)


def _by_kind(names: list[str], sizes: Mapping[str, int], large: float) -> list[list[str]]:
    kinds = _grouped({name: _NUMBER.sub("*", name) for name in names}, sizes)
    shown = max(_KINDS_SHOWN, sum(_total(group, sizes) > large for _, group in kinds))
    if len(rest := kinds[shown:]) > 1:
        kinds[shown:] = [(f"{len(rest)} more kinds", [name for _, each in rest for name in each])]
    return [_row(kind, group, sizes) for kind, group in kinds]


def _row(kind: str, names: list[str], sizes: Mapping[str, int]) -> list[str]:
    several = len(names) > 1
    label, count = (kind, f"{len(names)} tensors") if several else (names[0], "")
    return ["", label, size(_total(names, sizes)) if sizes else "", count]


def _grouped(keys: Mapping[str, str], sizes: Mapping[str, int]) -> list[tuple[str, list[str]]]:
    """The names that have each key, with the largest group first."""
    groups = defaultdict(list)
    for name, key in keys.items():
        groups[key].append(name)
    return sorted(groups.items(), key=lambda group: -_total(group[1], sizes))


def _total(names: Iterable[str], sizes: Mapping[str, int]) -> int:
    return sum(sizes.get(name, 0) for name in names)
