"""Calibration for those who hold a model, and not its files."""

import functools
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from packmul import _core
from packmul._calibration.batches import Batch
from packmul._calibration.rounding import round_layers
from packmul._calibration.streaming import Subject
from packmul._files.planning import Layer
from packmul._hf.slots import Slot
from packmul._recipe import Choice, Recipe
from packmul._tensor import QuantizedTensor


def searching(recipe: Recipe) -> Recipe:
    if (recipe.linear.method or "search").lower() != "search":
        raise ValueError("calibrate chooses its own scales: leave out method")
    return replace(recipe, searched=[each.name for each in _core.formats()])


def calibrated(
    subject: Subject, batches: list[Batch], choices: Mapping[Slot, Choice]
) -> dict[Slot, QuantizedTensor]:
    """It warns of those that had no inputs to go by."""

    def layer(slot: Slot, choice: Choice) -> Layer:
        load = functools.partial(_stored, subject, slot)
        return Layer(slot.names[0], choice, slot.shape, load, sliceable=False)

    result = round_layers(subject, batches, {s: layer(s, choice) for s, choice in choices.items()})
    for reason in dict.fromkeys(result.uncalibrated.values()):
        first, *more = (name for name, why in result.uncalibrated.items() if why == reason)
        names = f"{first} and {len(more)} more" if more else first
        warnings.warn(f"packmul searched {names} without calibration ({reason})", stacklevel=3)
    return {
        slot: result.weights.get(slot.names[0])
        or choice.apply(slot.names[0], _stored(subject, slot))
        for slot, choice in choices.items()
    }


def _stored(subject: Subject, slot: Slot) -> Any:
    values = subject.stored(slot).cpu()
    return values.float() if values.dtype == torch.float64 else values
