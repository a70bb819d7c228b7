"""What `quantize` and `convert` say that they did."""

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
    share = f" ({after / before:.0%})" if before else ""
    change = f"{size(before)} -> {size(after)}{share}"
    print(f"Wrote {out.path}, with {len(report.packed)} packed weights: {change}")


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
