"""What `search` gains over each format's default method."""

import functools
import json
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from numpy.typing import NDArray

import packmul
from calibration import command
from models import REAL_MODELS
from packmul import _core
from packmul._files.sources import resolve
from packmul._recipe import SEARCHED_BY_DEFAULT
from report import share, table, versions

TEXT = " ".join(" ".join(topics[key] for key in ("objects", "types")).split())
SHORT_NAMES = ("SmolLM2", "GPT-2")

ERROR_TARGETS = {"affine2": 0.75, "affine3": 0.87, "affine4": 0.92, "nf4": 0.94, "mxfp4": 0.98}
SEARCH_TARGETS = {"affine3": None, "affine4": 0.9, "nf4": 0.9, "affine5": None}


def _least_with_any_levels(groups: NDArray[Any], levels: int) -> float:
    """The squared error of exact k-means in each group, by dynamic programming over its order."""
    ordered = np.pad(np.sort(groups.astype(np.float64)), ((0, 0), (1, 0)))
    sums, squares = (each.cumsum(1) for each in (ordered, ordered**2))
    ends = np.arange(ordered.shape[1])
    counts = ends - ends[:, None]
    spread = squares[:, None] - squares[..., None]
    spread -= (sums[:, None] - sums[..., None]) ** 2 / np.maximum(counts, 1)
    spread[:, counts < 0] = np.inf
    best = spread[:, 0]
    for _ in range(levels - 1):
        best = (best[..., None] + spread).min(1)
    return float(best[:, -1].sum())


def _least_with_any_exponent(groups: NDArray[Any]) -> float:
    entries = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    magnitudes = np.abs(groups)[..., None]
    errors = [((magnitudes - entries * 2.0**e) ** 2).min(2).sum(1) for e in range(-8, 8)]
    return float(np.min(errors, 0).sum())


def weight_errors() -> str:
    w = np.random.default_rng(0).standard_normal((256, 1024), np.float32)
    groups = w.reshape(-1, 64)
    bounds = {
        "affine2": _least_with_any_levels(groups, 4),
        "mxfp4": _least_with_any_exponent(groups),
    }

    def line(format: str, group_size: int, method: str | None, target: float | None) -> list[str]:
        usual, searched = (
            np.square(packmul.fake_quantize(w, format, group_size, method=m) - w, dtype="d").sum()
            for m in (method, "search")
        )
        bound = bounds.get(format) if group_size == 64 else None
        return [
            f"`{format}`",
            str(group_size),
            f"`{method or _core.find_format(format).methods[0]}`",
            share((searched / usual) ** 0.5, target),
            share((bound / usual) ** 0.5) if bound else "",
        ]

    lines = [line(format, 64, None, target) for format, target in ERROR_TARGETS.items()]
    lines += [line("affine2", 64, "metal", None), line("mxfp4", 32, None, None)]
    return table(["Format", "Group", "Against", "RMS error", "Lower bound"], lines)


def _measure(model: str) -> dict[tuple[str, str], Any]:
    """What `packmul eval` says, by format and method."""
    specs = [
        f"{format}:{method}"
        for format in SEARCH_TARGETS
        for method in (_core.find_format(format).methods[0], "search")
    ]
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch, "text.txt")
        text.write_text(TEXT, "utf-8")
        judged = ("--text", text, "--max-tokens", 2048, "--json")
        output = command("eval", model, "--format", *specs, *judged)
    return {
        (each["format"], "search" if each["method"] == "search" else "default"): each
        for each in json.loads(output)["models"]
    }


def _cells(format: str, results: dict[tuple[str, str], Any]) -> list[str]:
    found = [results[format, method] for method in ("default", "search")]
    usual, searched = (each["kl_divergence"] for each in found)
    return [
        f"`{format}`",
        f"{usual:.3f}",
        share(searched / usual, SEARCH_TARGETS[format]),
        " / ".join(f"{each['perplexity']:.1f}" for each in found),
    ]


def real_models() -> str:
    lines = []
    for name, model in zip(SHORT_NAMES, REAL_MODELS, strict=True):
        results = _measure(model)
        lines += [[name, *_cells(format, results)] for format in SEARCH_TARGETS]
    header = ["Model", "Format", "KL, default", "`search`", "Perplexity of each"]
    return f"{table(header, lines)}\n\n{versions('transformers', 'torch')}"


def _divergences(model: str) -> dict[tuple[str, str | None], float]:
    import torch
    import transformers

    from packmul._quality.metrics import compare
    from packmul._quality.models import load_model
    from packmul._quality.text import Windows

    transformers.logging.disable_progress_bar()
    folder = resolve(model)
    reference, windows = load_model(folder, "float32"), Windows(folder).consecutive(TEXT, 512)

    def load(format: str, method: str | None) -> Any:
        # Scales take the stored type, as in files. Transformers' `float` refuses packed models.
        packed = packmul.from_pretrained(
            folder, format, method=method, embedding_format=None, precision="exact"
        )
        return torch.nn.Module.float(packed)

    entries = [(format, method) for format in packmul.formats() for method in (None, "search")]
    models = {str(entry): functools.partial(load, *entry) for entry in entries}
    qualities = compare(lambda: reference, models, windows, reference.config.vocab_size)[1]
    found = [each.kl_divergence for each in qualities.values()]
    return dict(zip(entries, found, strict=True))


def every_format() -> str:
    results = [_divergences(model) for model in REAL_MODELS]
    lines = []
    for format in packmul.formats():
        shares = [each[format, "search"] / each[format, None] for each in results]
        chosen = format in SEARCHED_BY_DEFAULT
        default = "`search`" if chosen else f"`{_core.find_format(format).methods[0]}`"
        cells = (
            cell
            for each, value in zip(results, shares, strict=True)
            for cell in (f"{each[format, None]:.3g}", share(value))
        )
        stale = " **(not the winner)**" * (chosen != (max(shares) < 1))
        lines.append([f"`{format}`", *cells, default + stale])
    columns = (title for name in SHORT_NAMES for title in (f"{name}: KL, default", "`search`"))
    return table(["Format", *columns, "`packmul quantize` uses"], lines)
