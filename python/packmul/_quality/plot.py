"""Quality against size."""

import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib import rc_context, ticker
from matplotlib.figure import Figure
from matplotlib.patches import Patch


@dataclass(frozen=True)
class Point:
    label: str
    series: str
    nbytes: int
    kl_divergence: float


def check_path(path: Path) -> None:
    if path.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise ValueError(f"the plot must be an .svg, .png or .pdf file, not {path}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path.parent}, the folder for the plot, does not exist")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise PermissionError(f"can't write the plot to {path}")


def save(panels: dict[str, list[Point]], path: Path) -> None:
    """One panel for each reference model, by its name."""
    # Text stays text, names are never formulas, and the same figures give the same file.
    with rc_context({"svg.fonttype": "none", "text.parse_math": False, "svg.hashsalt": "packmul"}):
        figure = Figure(figsize=(1 + 5 * len(panels), 4.5), layout="constrained")
        row = figure.subplots(1, len(panels), squeeze=False)[0]
        for axes, (title, points) in zip(row, panels.items(), strict=True):
            _draw(axes, title, points)
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _draw(axes: Any, title: str, points: list[Point]) -> None:
    # A method has a colour and a format a shape, since two formats can be of one size.
    colours = {name: f"C{i}" for i, name in enumerate(_distinct(p.series for p in points))}
    shapes = dict(zip(_distinct(p.label for p in points), itertools.cycle("o^sDvP*X<>ph")))
    for p in points:
        axes.scatter(p.nbytes / 1e6, p.kl_divergence, c=colours[p.series], marker=shapes[p.label])
    # A format has one size, so its name is written once, by its best result.
    for label, nbytes in dict.fromkeys((point.label, point.nbytes) for point in points):
        least = min(p.kl_divergence for p in points if (p.label, p.nbytes) == (label, nbytes))
        axes.annotate(
            label, (nbytes / 1e6, least), (6, -3), textcoords="offset points", fontsize="small"
        )
    if all(point.kl_divergence > 0 for point in points):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    axes.set(title=title, xlabel="Size, MB", ylabel="KL divergence from the float model")
    axes.margins(x=0.16)
    axes.grid(alpha=0.3)
    axes.legend(handles=[Patch(color=colour, label=name) for name, colour in colours.items()])


def _distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))
