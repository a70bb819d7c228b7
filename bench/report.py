"""Results as Markdown."""

import importlib.metadata
from collections.abc import Iterable, Sequence


def table_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(map(table_row, [header, ["---"] * len(header), *rows]))


def ratio(value: float, target: float | None = None) -> str:
    if target is None:
        return f"{value:.2f}x"
    return (
        f"{value:.2f}x ({target:g}x)"
        if value >= target
        else f"**{value:.2f}x ({target:g}x, missed)**"
    )


def share(value: float, target: float | None = None) -> str:
    """Like `ratio`, where lower is better."""
    if target is None:
        return f"{value:.3f}"
    text = f"{value:.3f} ({target:.2f}"
    return f"{text})" if value <= target else f"**{text}, missed)**"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 1 else f"{seconds * 1e3:.0f}"


def versions(*packages: str) -> str:
    return (
        "With " + ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages) + "."
    )
