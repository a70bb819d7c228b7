"""Packing a checkpoint's float weights, file to file."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from packmul._files import slabs
from packmul._files.budget import Allocation, Budget
from packmul._files.converting import converted
from packmul._files.destination import Destination
from packmul._files.journal import Journal, discard, journaling
from packmul._files.planning import Layer
from packmul._files.rewrite import Report, Rewrite, Work
from packmul._files.slabs import Slab
from packmul._files.stores import Tensors
from packmul._files.weight import Weight
from packmul._recipe import Recipe
from packmul._tensor import QuantizedTensor


@dataclass
class Rounded:
    """The layers that calibration has dealt with, and why not the others."""

    weights: dict[str, QuantizedTensor] = field(default_factory=dict)
    uncalibrated: dict[str, str] = field(default_factory=dict)


Plan = Mapping[str, Layer | str]
Calibrator = Callable[[Sequence[Layer], Journal], Rounded]


def quantize(
    rewrite: Rewrite,
    out: Destination,
    recipe: Recipe,
    calibrate: Calibrator | None = None,
    budget: Budget | None = None,
) -> Report:
    """Packs what is in float. What is packed already keeps its codes and scales."""
    rewrite.checkpoint.refuse_decoding()
    rewrite.check_holds(recipe.linear)
    recipe.check_patterns(
        [name for weight in rewrite.planner.weights for name in rewrite.planner.names(weight)]
    )
    plan = {
        weight.name: _planned(rewrite, weight, recipe)
        for weight in rewrite.weights
        if not weight.packed
    }
    plan |= _sharing_tensor_scales(rewrite, plan.values())
    layers = [layer for layer in plan.values() if isinstance(layer, Layer)]
    settings = rewrite.checkpoint.settings or {}
    if settings and not any(_fits(rewrite, layer) for layer in layers):
        raise ValueError(
            f"{rewrite.source} is already quantized ({rewrite.checkpoint.tool}); "
            "`packmul convert` changes its layout"
        )
    recorded = {"format": None, "method": "search"} if budget else recipe.to_config()
    recorded |= {"calibrated": True} if calibrate else {}
    if settings and settings.get("format") != recorded["format"]:
        recorded = {"format": None}  # it is no one recipe's work
    if settings.get("precision"):
        recorded["precision"] = settings["precision"]
    allocation = budget and Allocation(rewrite, recipe, layers, budget.bits)
    # First, so that a bad place to write costs no work.
    with out.filling() as new, journaling(out.journal) as journal:
        if budget and allocation:

            def weigh(trial: Mapping[str, Layer]) -> int:
                return _rehearsed(rewrite, {**plan, **trial}, recorded, new)

            costs = budget.measure(allocation.options, journal)
            plan |= allocation.choose(costs, weigh)
            layers = [layer for layer in plan.values() if isinstance(layer, Layer)]
        rounded = calibrate(layers, journal) if calibrate else Rounded()
        rewrite.report.uncalibrated = rounded.uncalibrated
        report = _written(rewrite, plan, rounded, recorded, new)
    discard(out.journal)
    return report


def _written(
    rewrite: Rewrite, plan: Plan, rounded: Rounded, recorded: Mapping[str, Any], folder: Path
) -> Report:
    return rewrite.write(
        folder, lambda weight: _quantized(rewrite, weight, plan.get(weight.name), rounded), recorded
    )


def _rehearsed(rewrite: Rewrite, plan: Plan, recorded: Mapping[str, Any], folder: Path) -> int:
    """The bytes of the weights' files, headers and all, found by writing them with zeros."""
    target = type(rewrite.target)(rewrite.architecture)
    again = Rewrite(rewrite.source, rewrite.checkpoint, target)
    blank = dict(plan)
    for weight in again.weights:
        if isinstance(layer := plan.get(weight.name), Layer):
            target.adjusted(weight.name, layer.shape, layer.choice, True)  # which it takes note of
            zeros = np.broadcast_to(np.zeros((), weight.dtype), layer.shape)
            blank[weight.name] = replace(layer, load=lambda slab=None, z=zeros: z[slab or ...])
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        _written(again, blank, Rounded(), recorded, Path(scratch))
        files = [*Path(scratch).glob("model*.safetensors"), *Path(scratch).glob("*.gguf")]
        return sum(file.stat().st_size for file in files)


def _planned(rewrite: Rewrite, weight: Weight, recipe: Recipe) -> Layer | str:
    """How a weight is to be packed, or the reason that it stays in float."""
    layer = rewrite.planner.plan(weight, recipe, rewrite.target.refusal)
    if isinstance(layer, str):
        return layer
    overridden = recipe.is_named(
        rewrite.planner.names(weight), rewrite.planner.role_by_name(weight)
    )
    choice = rewrite.target.adjusted(weight.name, layer.shape, layer.choice, overridden)
    if isinstance(choice, str):
        return choice
    rewrite.check_holds(choice, weight.name)
    return replace(layer, choice=choice)


def _sharing_tensor_scales(rewrite: Rewrite, plan: Iterable[Layer | str]) -> dict[str, Layer]:
    fused = defaultdict(list)
    for layer in plan:
        if isinstance(layer, Layer) and layer.choice.format == "nvfp4":
            fused[rewrite.target.fused_name(layer.name)].append(layer)
    changed = {}
    for layers in (each for each in fused.values() if len(each) > 1):
        scale = slabs.tensor_scale(layer.load() for layer in layers)
        for layer in layers:
            changed[layer.name] = replace(layer, choice=replace(layer.choice, tensor_scale=scale))
    return changed


def _quantized(
    rewrite: Rewrite, weight: Weight, layer: Layer | str | None, rounded: Rounded
) -> Work:
    if layer is None:
        return converted(rewrite, weight, None)
    if isinstance(layer, str):
        return rewrite.copied(weight, layer)
    calibrated = rounded.weights.pop(layer.name, None)
    choice = layer.choice
    pieces: list[Slab] = [None]
    if calibrated is None and rewrite.target.takes_slabs(weight.name):
        choice, pieces = layer.prepared()

    def make(slab: Slab) -> Tensors:
        q = calibrated or choice.apply(slabs.label(layer.name, slab), layer.load(slab))
        try:
            return rewrite.as_packed(weight, q, slab)
        except ValueError as error:
            # The layout refuses this shape, and its own tool leaves such weights in float.
            return rewrite.as_float(weight, weight.load(slab), str(error), slab)

    return pieces, make


def _fits(rewrite: Rewrite, layer: Layer) -> bool:
    """Whether the target can hold rows of its length."""
    try:
        rewrite.target.export(layer.choice.apply("", np.ones((32, layer.shape[-1]), np.float32)))
    except ValueError:
        return False
    return True
