"""Calibration and budgets against llama.cpp's own tools, which must be on the PATH."""

import contextlib
import functools
import io
import json
import shutil
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

import corpora
from harness import THREADS
from models import REAL_MODELS
from packmul._cli.main import main
from report import share, table, versions

WORK = Path(__file__).parents[1] / "build" / "bench" / "calibration"
NAMES = dict(zip(REAL_MODELS, ("SmolLM2", "GPT-2"), strict=True))
# SmolLM2's rows are not whole blocks of 256.
FORMATS = dict(zip(REAL_MODELS, (("q4_0", "iq4_nl"), ("q4_k", "q3_k", "q2_k")), strict=True))
MIXES = dict(zip(REAL_MODELS, (("q4_k_m",), ("q2_k", "q4_k_m")), strict=True))
LAYERS = "*.[0-9]*"
JUDGED_TOKENS = 1536
TARGET, BUDGET_TARGET = 0.55, 0.75


def command(*arguments: object) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if main([str(argument) for argument in arguments]) != 0:
            raise SystemExit(1)
    return output.getvalue()


def _llama(tool: str, *arguments: object) -> None:
    if not shutil.which(f"llama-{tool}"):
        raise SystemExit(f"this suite needs llama-{tool}, which conda-forge's llama.cpp has")
    subprocess.run([f"llama-{tool}", *map(str, arguments)], check=True, capture_output=True)


class Contest:
    """One model's files. Both sides calibrate on the same 8,192 tokens."""

    def __init__(self, model: str) -> None:
        from packmul._files.sources import resolve
        from packmul._quality.models import load_tokenizer

        self.model, self.folder = model, WORK / NAMES[model]
        self.seconds: dict[str, float] = {}
        self.folder.mkdir(parents=True, exist_ok=True)
        tokenizer = load_tokenizer(resolve(model))
        ids = tokenizer(corpora.manual(40_000), verbose=False).input_ids[:8192]
        self.texts = {"manual": tokenizer.decode(ids), **corpora.unlike()}
        for name, text in self.texts.items():
            (self.folder / name).write_text(text, "utf-8")

    def ours(self, name: str, *options: object, calibrated: bool = True) -> Path:
        out, start = self.folder / f"{name}.gguf", time.perf_counter()
        text = ("--calibrate", self.folder / "manual") if calibrated else ()
        command("quantize", self.model, out, "--layout", "gguf", "--overwrite", *options, *text)
        self.seconds[name] = time.perf_counter() - start
        return out

    def ours_in(self, format: str, effort: str = "normal") -> Path:
        options = ("--override", f"{LAYERS}={format}", "--embedding-format", "q8_0")
        return self.ours(f"{format}-{effort}", *options, "--effort", effort)

    def ours_as_large_as(self, file: Path, **options: Any) -> Path:
        bits = 8 * file.stat().st_size / self._parameters
        return self.ours(f"bits-{file.stem}", "--bits", bits, **options)

    def theirs(self, name: str, *, pure: bool) -> Path:
        out = self.folder / f"llama-{name}{'-pure' * pure}.gguf"
        source, matrix = self._for_llama
        alike = ("--pure", "--token-embedding-type", "q8_0", "--output-tensor-type", "q8_0") * pure
        _llama("quantize", "--allow-requantize", "--imatrix", matrix, *alike, source, out, name)
        return out

    @functools.cached_property
    def _for_llama(self) -> tuple[Path, Path]:
        """The layers in float, and their importance matrix."""
        source = self.ours("float", "--format", "q8_0", "--skip", LAYERS, calibrated=False)
        matrix, text = self.folder / "importance.gguf", self.folder / "manual"
        _llama("imatrix", "-m", source, "-f", text, "-o", matrix, "--no-ppl", "-t", THREADS)
        return source, matrix

    @functools.cached_property
    def _parameters(self) -> int:
        from packmul._files.sources import resolve
        from packmul._quality.models import load_model

        return int(load_model(resolve(self.model), "auto").num_parameters())

    def divergences(self, *files: Path) -> dict[Path, list[float]]:
        """On each of the unlike texts."""
        found: dict[Path, list[float]] = {file: [] for file in files}
        for name in list(self.texts)[1:]:
            text = ("--text", self.folder / name, "--max-tokens", JUDGED_TOKENS)
            output = command("eval", *files, "--reference", self.model, *text, "--json")
            for each in json.loads(output)["models"]:
                found[Path(each["name"])].append(each["kl_divergence"])
        return found


def _cells(ours: list[float], theirs: list[float], target: float | None) -> list[str]:
    shares = (share(a / b, target) for a, b in zip(ours, theirs, strict=True))
    return [" / ".join(f"{each:.3g}" for each in theirs), *shares]


def _one_model(model: str) -> tuple[list[list[str]], list[Any], float]:
    from packmul._quality.plot import Point

    contest, formats = Contest(model), FORMATS[model]
    pure = {format: contest.theirs(format, pure=True) for format in formats}
    ours = {format: contest.ours_in(format) for format in formats}
    high = contest.ours_in(formats[0], "high")
    budget = contest.ours_as_large_as(ours[formats[0]])
    mixes = {name: contest.theirs(name, pure=False) for name in MIXES[model]}
    budgets = {name: contest.ours_as_large_as(file) for name, file in mixes.items()}
    series = {
        "llama.cpp, one format": pure,
        "llama.cpp's mixes": mixes,
        "packmul, one format": ours,
        "packmul --bits": {
            f"as {name}": file for name, file in (budgets | {formats[0]: budget}).items()
        },
    }
    kl = contest.divergences(high, *(f for own in series.values() for f in own.values()))

    races = [(f"`{f}`", f"ggml's `{f}`", ours[f], pure[f], TARGET) for f in formats]
    first = formats[0]
    races += [
        (f"`{first}`, `--effort high`", f"ggml's `{first}`", high, pure[first], TARGET),
        ("`--bits`", f"our `{first}`", budget, ours[first], BUDGET_TARGET),
        *(("`--bits`", f"llama.cpp's `{n}`", budgets[n], mixes[n], TARGET) for n in mixes),
    ]
    lines = [[NAMES[model], a, b, *_cells(kl[x], kl[y], most)] for a, b, x, y, most in races]
    points = [
        Point(label, title, file.stat().st_size, statistics.mean(kl[file]))
        for title, own in series.items()
        for label, file in own.items()
    ]
    return lines, points, contest.seconds[f"{first}-normal"]


def against_llama_cpp(picture: Path) -> str:
    from packmul._quality import plot

    results = {model: _one_model(model) for model in REAL_MODELS}
    plot.save({model: points for model, (_, points, _) in results.items()}, picture)
    header = ["Model", "Ours", "Against", "Its KL divergence", "Prose", "Code", "Legal"]
    lines = [line for own, _, _ in results.values() for line in own]
    minutes = results[REAL_MODELS[0]][2] / 60
    return (
        f"{table(header, lines)}\n\nCalibrating SmolLM2 took {minutes:.1f} minutes (5). "
        f"{versions('transformers', 'torch')}"
    )
