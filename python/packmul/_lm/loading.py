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
from packmul._lm.adapter import Adapter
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
    adapter_path: Path | None,
) -> _core.Decoder:
    """`recipe` is for a float checkpoint."""
    planner = Planner(checkpoint)
    rename = functools.partial(_model_name, blueprint)
    weights = {rename(weight.name): weight for weight in planner.weights}
    _tie(weights, blueprint)
    _check_names(path, weights, blueprint)
    adapter = None if adapter_path is None else Adapter(adapter_path, rename)
    replaced = _replaced_by(adapter, blueprint) if adapter else {}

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

    def fetch(name: str) -> Any:
        return replaced[name] if name in replaced else load(weights[name])

    if recipe:
        with progress(checkpoint.nbytes, "B", "Quantizing") as bar:
            for name in _needed(blueprint):
                fetch(name)
                bar.update(checkpoint.stored_bytes(weights[name]))
    adapt = adapter.low_rank if adapter else None
    description = blueprint.describe(fetch, precision, context, adapt)
    if adapter:
        adapter.check_all_taken()
    try:
        return _core.Decoder(description)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}{f' with {adapter.path}' if adapter else ''}: {error}") from None


def _model_name(blueprint: Blueprint, name: str) -> str:
    base = blueprint.embedding.partition(".")[0] + "."
    for pattern, replacement in _RENAMINGS:
        name = re.sub(pattern, replacement, name)
    return name if name.startswith((base, "lm_head.")) else base + name


def _tie(weights: dict[str, Any], blueprint: Blueprint) -> None:
    if blueprint.config.flag("tie_word_embeddings"):
        for name, other in ((HEAD, blueprint.embedding), (blueprint.embedding, HEAD)):
            if other in weights:
                weights.setdefault(name, weights[other])


def _replaced_by(adapter: Adapter, blueprint: Blueprint) -> dict[str, Any]:
    """PEFT writes a base layer's weight in place, so one that is tied to it changes too."""
    names = _needed(blueprint)
    replaced = {name: w for name in names if (w := adapter.base_copy(name)) is not None}
    _tie(replaced, blueprint)
    return replaced | {name: w for name in names if (w := adapter.replacement(name)) is not None}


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
