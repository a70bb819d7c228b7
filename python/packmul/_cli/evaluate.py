"""`packmul eval`."""

import argparse
import json
import math
import statistics
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from packmul import _core, _extras
from packmul._cli.failures import about
from packmul._cli.rewrite import recipe_for
from packmul._cli.running import prepare
from packmul._cli.text import printable, size, table
from packmul._files.checkpoint import Checkpoint, open_checkpoint
from packmul._files.destination import Destination
from packmul._files.folder import has_tokenizer
from packmul._files.quantizing import quantize
from packmul._files.rewrite import Rewrite
from packmul._files.sources import resolve
from packmul._files.text.corpus import read_corpus
from packmul._files.tools.own import OwnTarget
from packmul._quality.metrics import Quality, compare
from packmul._quality.models import building, load_config, load_model, load_tokenizer
from packmul._quality.text import EVALUATION_SEED, Windows
from packmul._recipe import Recipe
from packmul._torch.parameter import PackedParameter

_SAMPLED_TOKENS = 4096


class _Entrant:
    def __init__(
        self, name: str, folder: Path, checkpoint: Checkpoint, arguments: argparse.Namespace
    ) -> None:
        settings = checkpoint.settings or {}
        masks = [w for w in checkpoint.weights if checkpoint.architecture.is_stale_mask(w.name)]
        self.name, self._folder, self._arguments = name, folder, arguments
        self.method = "calibrated" if settings.get("calibrated") else settings.get("method")
        self.nbytes = checkpoint.nbytes - sum(map(checkpoint.stored_bytes, masks))
        # Opening the model tells these.
        self.format = statistics.mode(str(weight.dtype) for weight in checkpoint.weights)
        self.parameters = 0

    def open(self) -> Any:
        model = load_model(self._folder, self._arguments.dtype, self._arguments.precision)
        weights: Counter[str] = Counter()
        for parameter in model.parameters():
            if isinstance(parameter, PackedParameter):
                weights[parameter.quantized().format] += parameter.numel()
        self.format = max(weights, key=weights.__getitem__, default=self.format)
        self.parameters = sum(math.prod(p.shape) for p in model.parameters())
        return model


def run(arguments: argparse.Namespace) -> None:
    names = list(dict.fromkeys(arguments.models))
    if arguments.reference is None and not (arguments.format and len(names) == 1):
        raise ValueError("eval needs --reference FLOAT_MODEL, or one float MODEL and --format")
    if arguments.group_size is not None and not arguments.format:
        raise ValueError("--group-size needs --format")
    if arguments.encoding and arguments.text is None:
        raise ValueError("--encoding needs --text")
    reference_name = arguments.reference or names[0]
    if arguments.format and reference_name in names:
        names.remove(reference_name)
    specs = [spec for given in arguments.format for spec in given.split(",")]
    recipes = {spec: _recipe(spec, arguments.group_size) for spec in specs}
    names = [f"./{name}" if name in recipes else name for name in names]  # folders, then
    text = None if arguments.text is None else read_corpus(arguments.text, arguments.encoding)
    if arguments.plot:
        plot = _extras.load("packmul._quality.plot", needs="plot", purpose="--plot")
        plot.check_path(arguments.plot)
    prepare(arguments.threads)

    folders = _folders([reference_name, *names], arguments.revision)
    with about(folders[reference_name]):
        source, checkpoint = open_checkpoint(folders[reference_name])
    if checkpoint.settings:
        raise ValueError(f"the reference must be a float model, but {reference_name} is quantized")
    maker = Windows(source)
    windows = [] if text is None else maker.consecutive(text, arguments.max_tokens)
    entrants = [_open(name, folders[name], source, arguments) for name in names]
    reference = _Entrant(reference_name, source, checkpoint, arguments)
    if recipes:
        reference.open()  # so that a fault is found in its own files, and not in a copy's
    with tempfile.TemporaryDirectory() as scratch:
        entrants += _quantized(recipes, source, checkpoint, arguments, Path(scratch))
        if text is None:
            tokens = arguments.max_tokens or _SAMPLED_TOKENS
            windows = list(maker.sampled(reference.open(), tokens, EVALUATION_SEED))
        openers = {each.name: each.open for each in entrants}
        own, qualities = compare(reference.open, openers, windows, _vocabulary_size(source))

    parameters = reference.parameters
    summary = {
        "text": arguments.text and str(arguments.text),
        "tokens": sum(len(window) - 1 for window in windows),
        "reference": _describe(reference, own, parameters),
        "models": [_describe(each, qualities[each.name], parameters) for each in entrants],
    }
    print(json.dumps(summary, indent=2) if arguments.json else _as_text(summary))
    if arguments.plot:
        points = [
            plot.Point(e.format, e.method or "as stored", e.nbytes, qualities[e.name].kl_divergence)
            for e in entrants
        ]
        try:
            plot.save({reference_name: points}, arguments.plot)
        except OSError as error:
            raise OSError(f"can't write {arguments.plot}: {error.strerror or error}") from None


def _recipe(spec: str, group_size: int | None) -> Recipe:
    format, _, method = spec.partition(":")
    return recipe_for(
        OwnTarget,
        _core.find_format(format).name,
        {"method": method or None, "group_size": group_size},
    )


def _folders(names: list[str], revision: str | None) -> dict[str, Path]:
    """The revision is for the names on the Hub. With none of those, `resolve` refuses it."""
    takers = [name for name in names if not Path(name).expanduser().exists()] or names
    return {name: resolve(name, revision if name in takers else None) for name in names}


def _open(name: str, folder: Path, reference: Path, arguments: argparse.Namespace) -> _Entrant:
    with about(folder):
        _, checkpoint = open_checkpoint(folder)
    both = (folder, reference)
    if all(map(has_tokenizer, both)) and _vocabulary(folder) != _vocabulary(reference):
        raise ValueError(f"{name} has another tokenizer than the reference")
    own, wanted = map(_vocabulary_size, both)
    if own != wanted:
        raise ValueError(f"{name} has a vocabulary of {own}, but the reference one of {wanted}")
    return _Entrant(name, folder, checkpoint, arguments)


def _vocabulary_size(folder: Path) -> Any:
    with building(folder) as plain:
        return getattr(load_config(plain).get_text_config(), "vocab_size", None)


def _vocabulary(folder: Path) -> dict[str, int]:
    """Without the fillers that make a GGUF file's as long as its embedding."""
    ids = load_tokenizer(folder).get_vocab()
    return {token: id for token, id in ids.items() if token != f"[PAD{id}]"}


def _quantized(
    recipes: dict[str, Recipe],
    source: Path,
    checkpoint: Checkpoint,
    arguments: argparse.Namespace,
    scratch: Path,
) -> Iterator[_Entrant]:
    """Each goes through files, so that what is measured is what `packmul quantize` writes."""
    for i, (name, recipe) in enumerate(recipes.items()):
        out = Destination(scratch / str(i), overwrite=False)
        with about(source):
            quantize(Rewrite(source, checkpoint, OwnTarget(checkpoint.architecture)), out, recipe)
        yield _Entrant(name, *open_checkpoint(out.path), arguments)


def _describe(entrant: _Entrant, quality: Quality, parameters: int) -> dict[str, Any]:
    return {
        "name": entrant.name,
        "format": entrant.format,
        "method": entrant.method,
        **asdict(quality),
        "bits_per_weight": 8 * entrant.nbytes / parameters,
        "bytes": entrant.nbytes,
    }


def _as_text(summary: dict[str, Any]) -> str:
    rows = [["model", "format", "method", "perplexity", "KL divergence", "top-1", "bits", "size"]]
    rows += [
        [
            each["name"],
            each["format"],
            str(each["method"] or ""),
            f"{each['perplexity']:.3f}",
            f"{each['kl_divergence']:.4g}",
            f"{each['top1_agreement']:.1%}",
            f"{each['bits_per_weight']:.2f}",
            size(each["bytes"]),
        ]
        for each in (summary["reference"], *summary["models"])
    ]
    origin = printable(summary["text"] or "text sampled from the reference")
    return f"{table(rows)}\n\nOn {summary['tokens']:,} tokens of {origin}"
