"""Writing one checkpoint from another, whatever is done to each weight on the way."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packmul._dtypes import FLOAT_NAMES
from packmul._files import completeness, slabs
from packmul._files.architecture import module_of
from packmul._files.checkpoint import Checkpoint
from packmul._files.planning import Planner
from packmul._files.progress import progress
from packmul._files.slabs import Slab
from packmul._files.spooling import spool
from packmul._files.stores import Tensors
from packmul._files.target import Target
from packmul._files.weight import Weight
from packmul._recipe import Choice, LayerKind
from packmul._tensor import QuantizedTensor

SMALL_KINDS = (LayerKind.EMBEDDING, LayerKind.HEAD)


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
    chosen: dict[str, str] = field(default_factory=dict)  # each format, under a budget
    bits: float = 0  # a weight, that those come to
    notes: list[str] = field(default_factory=list)


# A weight's slabs, and what gives the tensors of each.
Work = tuple[Sequence[Slab], Callable[[Slab], Tensors]]


class Rewrite:
    """One pass over a checkpoint, holding a shard, and a weight or a slab of one, at a time."""

    def __init__(self, source: Path, checkpoint: Checkpoint, target: Target) -> None:
        if checkpoint.obstacle:
            raise ValueError(f"{source}: {checkpoint.obstacle}")
        self.source, self.checkpoint, self.target = source, checkpoint, target
        self.architecture = checkpoint.architecture
        if any(weight.name.startswith("_orig_mod.") for weight in checkpoint.weights):
            raise ValueError(
                f"{source} has torch.compile's names, which start with _orig_mod.; save the "
                "model's `_orig_mod` instead"
            )
        if missing := completeness.missing(checkpoint.weights, self.architecture):
            raise ValueError(f"{source} lacks {missing}")
        self.planner = Planner(checkpoint)
        omitted = {w.name: why for w in self.planner.weights if (why := target.omission(w.name))}
        self.weights = [weight for weight in self.planner.weights if weight.name not in omitted]
        target.begin([weight.name for weight in self.weights], source)
        self.report = Report(checkpoint.nbytes, dropped=self.planner.dropped | omitted)
        self._float_linears: dict[str, None] = {}
        self._dtype: str | None = None
        self._held: set[Choice] = set()

    def write(
        self, new: Path, rewritten: Callable[[Weight], Work], recorded: Mapping[str, Any]
    ) -> Report:
        # Where a layout has one setting for all, the projections must be the ones to set it.
        weights = sorted(
            self.weights, key=lambda weight: self.planner.role_by_name(weight) in SMALL_KINDS
        )
        sizes = [self.checkpoint.stored_bytes(weight) for weight in weights]
        with progress(sum(sizes), "B") as bar:
            writer = self.target.writer(new)
            for weight, size in zip(weights, sizes, strict=True):
                pieces, make = rewritten(weight)
                made = map(make, pieces)
                first = next(made)
                if weight.name in self.report.packed and self.target.stores_apart(weight.name):
                    for tensors in itertools.chain([first], made):
                        writer.add(tensors)
                else:
                    writer.add(spool(itertools.chain([first], made), pieces, self.target, new))
                del first
                bar.update(size)
            writer.finish(self._config(recorded), self.source)
        self.report.notes += self.target.notes
        self.report.bytes_after = writer.nbytes
        return self.report

    def copied(self, weight: Weight, reason: str | None) -> Work:
        # A plain tensor is a view of its file, but a stack of experts has to be put together.
        pieces = slabs.cut(weight.shape) if len(weight.shape) == 3 else [None]
        return pieces, lambda slab: self.as_float(weight, weight.load(slab), reason, slab)

    def as_packed(self, weight: Weight, q: QuantizedTensor, slab: Slab) -> Tensors:
        tensors = self.target.packed(weight.name, q, slab.start if slab else 0)
        self.report.packed.add(weight.name)
        self._dtype = self._dtype or str(q.dtype)
        return tensors

    def as_float(
        self, weight: Weight, array: NDArray[Any], reason: str | None, slab: Slab
    ) -> Tensors:
        if array.dtype.name in FLOAT_NAMES and np.isnan(array).any():
            index = [int(i) for i in np.unravel_index(np.isnan(array).argmax(), array.shape)]
            raise ValueError(f"{slabs.label(weight.name, slab)}: there is a NaN at index {index}")
        if reason is not None:
            self.report.floats[weight.name] = reason
            self.report.float_bytes[weight.name] += array.nbytes
        if self.architecture.role(weight.name, array.shape) in (LayerKind.LINEAR, LayerKind.HEAD):
            self._float_linears[module_of(weight.name)] = None
            if weight.name == "embed_out.weight":  # which Transformers renames
                self._float_linears["lm_head"] = None
        return self.target.floats(weight.name, array)

    def _config(self, recorded: Mapping[str, Any]) -> dict[str, Any]:
        if not self.report.packed and self.target.layout != "float":
            reasons = "; ".join(dict.fromkeys(self.report.floats.values()))
            raise ValueError(f"none of the weights of {self.source} would be packed: {reasons}")
        config = _without_quantization(self.checkpoint.config)
        if self._dtype and not (config.get("dtype") or config.get("torch_dtype")):
            config["dtype"] = self._dtype  # or Transformers would guess it from some scales
        float_linears = list(self._float_linears) + ["lm_head"] * (self.planner.tied is not None)
        return self.target.adapted(config) | self.target.config(recorded, float_linears)

    def check_holds(self, choice: Choice, name: str | None = None) -> None:
        """Refuse a format that the target can't hold in any shape."""
        if choice in self._held:
            return
        whole_groups = np.ones((32, 32 * min(abs(choice.group_size or 128), 512)), np.float32)
        try:
            self.target.export(choice.apply("", whole_groups))
        except ValueError as error:
            raise ValueError(f"{name}: {error}" if name else str(error)) from None
        self._held.add(choice)


def _without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_quantization(value) if key == "text_config" and value else value
        for key, value in config.items()
        if key not in ("quantization", "quantization_config")
    }
