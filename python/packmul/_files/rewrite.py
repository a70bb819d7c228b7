"""Quantizing and converting checkpoints, file to file."""

import shutil
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packmul._arrays import FLOAT_NAMES
from packmul._files import completeness, folder, slabs
from packmul._files.architecture import module_of
from packmul._files.checkpoint import Checkpoint
from packmul._files.destination import Destination, all_or_nothing
from packmul._files.planning import Layer, Planner
from packmul._files.progress import progress
from packmul._files.slabs import Slab, Tensors
from packmul._files.store import ShardWriter
from packmul._files.target import Target
from packmul._files.weight import Weight
from packmul._functions import dequantize
from packmul._recipe import Choice, Recipe, Role
from packmul._tensor import QuantizedTensor

_SMALL_ROLES = (Role.EMBEDDING, Role.HEAD)


@dataclass
class Report:
    bytes_before: int
    bytes_after: int = 0
    packed: set[str] = field(default_factory=set)
    floats: dict[str, str] = field(default_factory=dict)  # the reason for each
    float_bytes: Counter[str] = field(default_factory=Counter)
    requantized: dict[str, str] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)
    uncalibrated: dict[str, str] = field(default_factory=dict)


@dataclass
class Rounded:
    """The layers that calibration has dealt with, and why not the others."""

    weights: dict[str, QuantizedTensor] = field(default_factory=dict)
    uncalibrated: dict[str, str] = field(default_factory=dict)


# A weight's slabs, and what gives the tensors of each.
_Work = tuple[Sequence[Slab], Callable[[Slab], Tensors]]
Calibrator = Callable[[Sequence[Layer]], Rounded]


class Rewrite:
    """One pass over a checkpoint, holding a shard, and a weight or a slab of one, at a time."""

    def __init__(self, source: Path, checkpoint: Checkpoint, target: Target) -> None:
        if checkpoint.obstacle:
            raise ValueError(f"{source}: {checkpoint.obstacle}")
        self.source, self._checkpoint, self._target = source, checkpoint, target
        self._architecture = checkpoint.architecture
        if missing := completeness.missing(checkpoint.weights, self._architecture):
            raise ValueError(f"{source} lacks {missing}")
        self._planner = Planner(checkpoint)
        omitted = {w.name: why for w in self._planner.weights if (why := target.omission(w.name))}
        self._weights = [weight for weight in self._planner.weights if weight.name not in omitted]
        target.begin([weight.name for weight in self._weights])
        self._report = Report(checkpoint.nbytes, dropped=self._planner.dropped | omitted)
        self._float_linears: dict[str, None] = {}
        self._dtype: str | None = None

    def quantize(
        self, out: Destination, recipe: Recipe, calibrate: Calibrator | None = None
    ) -> Report:
        """Packs what is in float. What is packed already keeps its codes and scales."""
        self._check_holds(recipe.linear)
        recipe.check_patterns(
            [name for weight in self._planner.weights for name in self._planner.names(weight)]
        )
        plan = {
            weight.name: self._planned(weight, recipe)
            for weight in self._weights
            if not weight.packed
        }
        layers = [layer for layer in plan.values() if isinstance(layer, Layer)]
        settings = self._checkpoint.settings or {}
        if settings and not any(map(self._fits, layers)):
            raise ValueError(
                f"{self.source} is already quantized ({self._checkpoint.dialect}); "
                "`packmul convert` changes its layout"
            )
        recorded = recipe.to_config() | ({"calibrated": True} if calibrate else {})
        if settings.get("precision"):
            recorded["precision"] = settings["precision"]
        with all_or_nothing(out) as new:  # first, so that a bad place to write costs no work
            rounded = calibrate(layers) if calibrate else Rounded()
            self._report.uncalibrated = rounded.uncalibrated
            return self._write(
                new,
                lambda weight: self._quantized(weight, plan.get(weight.name), rounded),
                recorded,
            )

    def convert(self, out: Destination, fallback: Choice | None) -> Report:
        """`fallback` is for requantizing the weights that the target can't hold as they are."""
        settings = self._checkpoint.settings
        if not settings:
            raise ValueError(f"{self.source} is not quantized; `packmul quantize` does that")
        if fallback:
            self._check_holds(fallback)
        recorded = settings if self._checkpoint.dialect == "packmul" else {"format": None}
        with all_or_nothing(out) as new:
            return self._write(new, lambda weight: self._converted(weight, fallback), recorded)

    def _write(
        self, new: Path, rewritten: Callable[[Weight], _Work], recorded: Mapping[str, Any]
    ) -> Report:
        # Where a layout has one setting for all, the projections must be the ones to set it.
        weights = sorted(
            self._weights, key=lambda weight: self._planner.role_by_name(weight) in _SMALL_ROLES
        )
        sizes = [self._checkpoint.stored_bytes(weight) for weight in weights]
        with progress(sum(sizes), "B") as bar:
            writer = ShardWriter(new, self._target.framework)
            for weight, size in zip(weights, sizes, strict=True):
                pieces, make = rewritten(weight)
                writer.add(slabs.spool(map(make, pieces), pieces, new))
                bar.update(size)
            writer.finish()
            folder.write_json(new / "config.json", self._config(recorded))
            for name in folder.side_files(self.source):
                (new / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.source / name, new / name)
        self._report.bytes_after = writer.nbytes
        return self._report

    def _planned(self, weight: Weight, recipe: Recipe) -> Layer | str:
        """How a weight is to be packed, or the reason that it stays in float."""
        layer = self._planner.plan(weight, recipe, self._target.refusal)
        if isinstance(layer, Layer):
            self._check_holds(layer.choice, weight.name)
        return layer

    def _quantized(self, weight: Weight, layer: Layer | str | None, rounded: Rounded) -> _Work:
        if layer is None:
            return self._converted(weight, None)
        if isinstance(layer, str):
            return self._copied(weight, layer)
        calibrated = rounded.weights.pop(layer.name, None)
        choice = layer.choice
        pieces: list[Slab] = [None]
        if calibrated is None and self._target.takes_slabs(weight.name):
            choice, pieces = layer.prepared()

        def make(slab: Slab) -> Tensors:
            q = calibrated or choice.apply(slabs.label(layer.name, slab), layer.load(slab))
            try:
                return self._as_packed(weight, q)
            except ValueError as error:
                # The layout refuses this shape, and its own tool leaves such weights in float.
                return self._as_float(weight, weight.load(slab), str(error), slab)

        return pieces, make

    def _copied(self, weight: Weight, reason: str | None) -> _Work:
        # A plain tensor is a view of its file, but a stack of experts has to be put together.
        pieces = slabs.cut(weight.shape) if len(weight.shape) == 3 else [None]
        return pieces, lambda slab: self._as_float(weight, weight.load(slab), reason, slab)

    def _converted(self, weight: Weight, fallback: Choice | None) -> _Work:
        if not weight.packed:
            return self._copied(weight, None)
        shape = weight.sliced_shape()
        splits = shape and self._planner.slices_alike(weight, shape)
        splits = splits and self._target.takes_slabs(weight.name)
        splits = splits and (fallback is None or slabs.can_quantize(fallback, shape))
        pieces = slabs.cut(shape) if splits else [None]
        return pieces, lambda slab: self._repacked(weight, slab, fallback)

    def _repacked(self, weight: Weight, slab: Slab, fallback: Choice | None) -> Tensors:
        q = weight.load(slab)
        role = self._architecture.role(weight.name, q.shape)
        reason = self._target.refusal(weight.name, role)
        if reason is None:
            try:
                return self._as_packed(weight, q)
            except ValueError as error:
                reason = str(error)
            if fallback is None and role not in _SMALL_ROLES:
                raise ValueError(
                    f"{weight.name}: {reason}; --requantize rounds it again, in `packmul convert`"
                )
        values = dequantize(q)
        if fallback and role not in _SMALL_ROLES and not self._target.refusal(weight.name, role):
            again = fallback.apply(slabs.label(weight.name, slab), values)
            try:
                tensors = self._as_packed(weight, again)
                self._report.requantized[weight.name] = reason
                return tensors
            except ValueError as error:
                reason = str(error)
        return self._as_float(weight, self._planner.oriented(weight, values), reason, slab)

    def _as_packed(self, weight: Weight, q: QuantizedTensor) -> Tensors:
        tensors = self._target.packed(weight.name, q)
        self._report.packed.add(weight.name)
        self._dtype = self._dtype or str(q.dtype)
        return tensors

    def _as_float(
        self, weight: Weight, array: NDArray[Any], reason: str | None, slab: Slab
    ) -> Tensors:
        if array.dtype.name in FLOAT_NAMES and np.isnan(array).any():
            index = [int(i) for i in np.unravel_index(np.isnan(array).argmax(), array.shape)]
            raise ValueError(f"{slabs.label(weight.name, slab)}: there is a NaN at index {index}")
        if reason is not None:
            self._report.floats[weight.name] = reason
            self._report.float_bytes[weight.name] += array.nbytes
        if self._architecture.role(weight.name, array.shape) in (Role.LINEAR, Role.HEAD):
            self._float_linears[module_of(weight.name)] = None
            if weight.name == "embed_out.weight":  # which Transformers renames
                self._float_linears["lm_head"] = None
        return self._target.floats(weight.name, array)

    def _config(self, recorded: Mapping[str, Any]) -> dict[str, Any]:
        if not self._report.packed and self._target.layout != "float":
            reasons = "; ".join(dict.fromkeys(self._report.floats.values()))
            raise ValueError(f"none of the weights of {self.source} would be packed: {reasons}")
        config = _without_quantization(self._checkpoint.config)
        if self._dtype and not (config.get("dtype") or config.get("torch_dtype")):
            config["dtype"] = self._dtype  # or Transformers would guess it from some scales
        float_linears = list(self._float_linears) + ["lm_head"] * (self._planner.tied is not None)
        return self._target.adapted(config) | self._target.config(recorded, float_linears)

    def _fits(self, layer: Layer) -> bool:
        """Whether the target can hold rows of its length."""
        try:
            self._target.export(layer.choice.apply("", np.ones((2, layer.shape[-1]), np.float32)))
        except ValueError:
            return False
        return True

    def _check_holds(self, choice: Choice, name: str | None = None) -> None:
        """Refuse a format that the target can't hold in any shape."""
        whole_groups = np.ones((1, 32 * min(abs(choice.group_size or 128), 4096)), np.float32)
        try:
            self._target.export(choice.apply("", whole_groups))
        except ValueError as error:
            raise ValueError(f"{name}: {error}" if name else str(error)) from None


def _without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_quantization(value) if key == "text_config" and value else value
        for key, value in config.items()
        if key not in ("quantization", "quantization_config")
    }
