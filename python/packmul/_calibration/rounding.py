"""Rounding a model's layers to suit the inputs that they really get.

Each layer is rounded as the inputs reach it. So it sees the errors of the layers before, and makes
up for what it can of them.
"""

import contextlib
import ctypes
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from torch import Tensor

from packmul._calibration.batches import Batch
from packmul._calibration.statistics import output_statistics
from packmul._calibration.streaming import Subject, Weights
from packmul._calibration.walk import Turn, walk
from packmul._files.journal import Journal
from packmul._files.planning import Layer
from packmul._files.progress import progress
from packmul._files.quantizing import Rounded
from packmul._hf.slots import Slot
from packmul._recipe import Choice, LayerKind, Statistics
from packmul._tensor import QuantizedTensor

# After a layer of so many weights, touching fresh pages costs little beside rounding it.
_LARGE = 1 << 22


def round_layers(
    subject: Subject,
    batches: Sequence[Batch],
    layers: Mapping[Slot, Layer],
    journal: Journal | None = None,
    blocks_of: Callable[[str], Sequence[Tensor]] = lambda _: (),
) -> Rounded:
    """`blocks_of` gives what is known of the curvature of a parameter's outputs."""
    weights, result = Weights(subject), Rounded()
    sizes = {slot: math.prod(layer.shape) for slot, layer in layers.items()}
    turns = walk(weights, batches, layers, correcting=True)
    with progress(sum(sizes.values()), "weight", "Calibrating") as bar, contextlib.closing(turns):
        for turn in turns:
            layer = layers[turn.slot]
            if not (done := journal and journal.layer(layer.name)):
                done = _rounded(turn, layer, weights, blocks_of(turn.slot.names[0]))
                if journal:
                    journal.add_layer(layer.name, *done)
            q, blind = done
            weights.rounded[turn.slot] = result.weights[layer.name] = q
            if blind and turn.slot.role is LayerKind.EXPERTS:
                name = f"{layer.name}[{', '.join(map(str, blind))}]"
                result.uncalibrated[name] = "experts that saw no tokens"
            elif blind:
                result.uncalibrated[layer.name] = "its inputs are all zero"
            if sizes[turn.slot] >= _LARGE:
                _return_freed_memory()
            bar.update(sizes[turn.slot])
    for slot, layer in layers.items():
        if slot not in weights.rounded and slot.role is not LayerKind.EMBEDDING:
            result.uncalibrated[layer.name] = "on these inputs the model never calls it as a layer"
    return result


def _return_freed_memory() -> None:
    """glibc would keep gaps in its heap that grow about twice as fast as the result."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def _rounded(
    turn: Turn, layer: Layer, weights: Weights, blocks: Sequence[Tensor]
) -> tuple[QuantizedTensor, list[int]]:
    """And which of its matrices had no inputs to go by."""
    if turn.moments is None:
        return layer.choice.apply(layer.name, layer.load()), []
    blind, measure = [], turn.moments
    group_size = group_size_of(layer.choice, layer.shape[-1])

    def statistics(index: int) -> Statistics | None:
        moments = measure(index)
        if moments.are_zero:
            blind.append(index)
            return None
        if turn.damping:  # the rows that are looked up must stay what they are
            return moments.statistics(group_size, damping=turn.damping)
        found = moments.statistics(group_size, weights.one_of(turn.slot, index))
        return found._replace(outputs=output_statistics(blocks)) if blocks else found

    return layer.choice.apply(layer.name, layer.load(), statistics), blind


def group_size_of(choice: Choice, width: int) -> int:
    """1 if rows are not all grouped alike."""
    size = choice.apply("", np.zeros((2, width), np.float32)).group_size
    return 1 if choice.axis is None and width % size else size
