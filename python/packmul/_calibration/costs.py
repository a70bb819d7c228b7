"""What each format would cost each layer: a sample of its rows is rounded, and the errors are
weighed by the layer's inputs and by how much the model's predictions depend on those rows."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from packmul._arrays import as_tensor
from packmul._calibration.batches import Batch
from packmul._calibration.rounding import group_size_of
from packmul._calibration.statistics import Moments
from packmul._calibration.streaming import Subject, Weights
from packmul._calibration.walk import Turn, walk
from packmul._files.budget import Options
from packmul._files.planning import Layer
from packmul._files.progress import progress
from packmul._files.weight import naming
from packmul._functions import dequantize
from packmul._hf.slots import Slot

_SAMPLED_ROWS = 64


def measure_costs(
    subject: Subject,
    batches: Sequence[Batch],
    options: Options,
    names: Mapping[Slot, str],
    sensitivities: tuple[Mapping[str, Tensor], Mapping[str, Tensor]],
    calibrated: bool,
) -> dict[str, NDArray[Any]]:
    """`names` are those in `options` of the weights that the model runs."""
    costs: dict[str, NDArray[Any]] = {}
    rates = []  # of cost to relative error, for each weight
    sizes = {name: math.prod(own[0].shape) for name, own in options.items()}
    turns = walk(Weights(subject), batches, names, correcting=False)
    with (
        progress(sum(sizes.values()), "weight", "Trying formats") as bar,
        contextlib.closing(turns),
    ):
        for turn in turns:
            name = names[turn.slot]
            multiplied, looked_up = (
                each.get(turn.slot.names[0], torch.zeros(turn.slot.shape[:-1])).cpu()
                for each in sensitivities
            )
            if 0 < float(multiplied.sum() + looked_up.sum()) < math.inf:
                costs[name], errors = _costs(turn, options[name], multiplied, looked_up, calibrated)
                rates += list(costs[name][errors > 0] / errors[errors > 0] / sizes[name])
                bar.update(sizes[name])
        # What could not be measured is taken to matter as much as the usual layer.
        rate = np.median(rates or [1])
        for name in [name for name in options if name not in costs]:
            layer = options[name][0]
            sample = _sample(layer, 0, torch.ones(layer.shape[-2]))
            errors = np.array([_relative(_errors(each, sample), sample) for each in options[name]])
            costs[name] = rate * sizes[name] * errors
            bar.update(sizes[name])
    return costs


def _costs(
    turn: Turn, layers: Sequence[Layer], multiplied: Tensor, looked_up: Tensor, calibrated: bool
) -> tuple[NDArray[Any], NDArray[Any]]:
    """And the plain relative errors. The expert that matters most stands for its stack."""
    rows = (multiplied + looked_up).reshape(-1, multiplied.shape[-1])
    index = int(rows.sum(1).argmax())
    sample = _sample(layers[0], index, rows[index] + rows[index].mean() / 4)
    with naming(layers[0].name):
        moments = turn.moments(index) if turn.moments else None
    if moments is not None and moments.are_zero:
        moments = None
    width = sample.shape[1]
    metric = torch.eye(width)
    if moments:
        metric.copy_(moments.second).diagonal().copy_(moments.energies())
    metric *= multiplied.sum() / metric.trace()
    metric.diagonal().add_(looked_up.sum() / width)

    costs, plain = [], []
    for layer in layers:
        errors = _errors(layer, sample, moments if calibrated else None, turn.damping)
        costs.append(float((errors @ metric).mul_(errors).sum()) / len(errors))
        plain.append(_relative(errors, sample))
    return np.array(costs), np.array(plain)


def _sample(layer: Layer, index: int, weights: Tensor) -> NDArray[Any]:
    """Rows of one matrix, each as often as its weight says."""
    bounds = weights.double().cumsum(0)
    points = (torch.arange(_SAMPLED_ROWS) + 0.5) / _SAMPLED_ROWS * bounds[-1]
    matrix = layer.load(slice(index, index + 1))[0] if len(layer.shape) == 3 else layer.load()
    rows: NDArray[Any] = matrix[torch.searchsorted(bounds, points).numpy()]
    if not np.isfinite(rows).all():
        layer.quantized()  # which says where in the whole weight
    return rows


def _errors(
    layer: Layer, sample: NDArray[Any], moments: Moments | None = None, damping: float = 0
) -> Tensor:
    if moments is None:
        q = layer.choice.apply(layer.name, sample)
    else:
        found = moments.statistics(group_size_of(layer.choice, sample.shape[1]), damping=damping)
        q = layer.choice.apply(layer.name, sample, lambda _: found)
    errors: Tensor = as_tensor(dequantize(q, "float32") - sample.astype(np.float32))
    return errors


def _relative(errors: Tensor, sample: NDArray[Any]) -> float:
    return float(errors.square().sum()) / (float(np.square(sample, dtype=float).sum()) or 1)
