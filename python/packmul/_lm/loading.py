"""Reading a checkpoint into a decoder, quantizing it on the way if it is in float."""

import functools
import re
from pathlib import Path
from typing import Any

import numpy as np

from packmul import _core
from packmul._blueprints.blueprint import HEAD, Blueprint
from packmul._blueprints.settings import UnsupportedError
from packmul._files import slabs
from packmul._files.checkpoint import Checkpoint
from packmul._files.planning import Planner
from packmul._files.progress import progress
from packmul._files.weight import Weight
from packmul._recipe import Recipe

# From the names in files to those in Transformers' models, in order.
_RENAMINGS = (
    (r"^(model\.language_model|language_model\.model)\.", "model."),
    (r"^language_model\.", ""),
    (r"\.block_sparse_moe\.", ".mlp."),
)


def load_decoder(
    path: Path,
    checkpoint: Checkpoint,
    blueprint: Blueprint,
    recipe: Recipe | None,
    precision: str,
    context: int,
) -> _core.Decoder:
    """`recipe` is for a float checkpoint."""
    planner = Planner(checkpoint)
    weights = _by_model_name(planner.weights, blueprint)
    if blueprint.config.flag("tie_word_embeddings"):
        for name, other in ((HEAD, blueprint.embedding), (blueprint.embedding, HEAD)):
            if other in weights:
                weights.setdefault(name, weights[other])
    _check_names(path, weights, blueprint)

    @functools.cache  # so that a tied weight is held once
    def load(weight: Weight) -> Any:
        if weight.packed:
            # Finding whether it can be cut takes as long as reading a small one.
            large = checkpoint.stored_bytes(weight) > slabs.SLAB_ELEMENTS // 8
            pieces = slabs.cut(weight.sliced_shape() if large else ())
            return slabs.concatenate(map(weight.load, pieces), pieces)
        layer = planner.plan(weight, recipe) if recipe else "not asked to"
        # A copy, since a view of the file would change or vanish with it.
        return np.array(weight.load(), order="C") if isinstance(layer, str) else layer.quantized()

    if recipe:
        with progress(checkpoint.nbytes, "B", "Quantizing") as bar:
            for name in _needed(blueprint):
                load(weights[name])
                bar.update(checkpoint.stored_bytes(weights[name]))
    description = blueprint.describe(lambda name: load(weights[name]), precision, context)
    try:
        return _core.Decoder(description)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None


def _by_model_name(weights: list[Weight], blueprint: Blueprint) -> dict[str, Weight]:
    base = blueprint.embedding.partition(".")[0] + "."
    named = {}
    for weight in weights:
        name = weight.name
        for pattern, replacement in _RENAMINGS:
            name = re.sub(pattern, replacement, name)
        named[name if name.startswith((base, "lm_head.")) else base + name] = weight
    return named


def _needed(blueprint: Blueprint) -> list[str]:
    names: list[str] = []

    def note(name: str) -> Any:
        names.append(name)
        return np.empty(0, np.float32)

    blueprint.describe(note, "fast", 1)
    return names


def _check_names(path: Path, weights: dict[str, Weight], blueprint: Blueprint) -> None:
    needed = _needed(blueprint)
    if missing := [name for name in needed if name not in weights]:
        raise ValueError(f"{path} lacks {len(missing)} weights, such as {missing[0]}")
    # Other towers and heads are no part of the language model, but its own layers are.
    inside = (blueprint.architecture.model["layers"] + ".", "lm_head.")
    for name in sorted(weights.keys() - set(needed)):
        if name.startswith(inside) and not name.endswith(".inv_freq"):
            raise UnsupportedError(f"{path} has {name}, for which its config.json has no place")
