"""What calibrated rounding needs to know of a layer. See `Statistics` in the C++ library."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from packmul import _core
from packmul._arrays import Array
from packmul._recipe import Statistics

# Correlations shrink by this much, and by more where there are few rows to show them.
_SHRINKAGE = 0.03
_OUTPUT_SHRINKAGE = 0.3
# This share of the median energy is added to each, for inputs that other text would make louder.
_FLOOR = 0.1
# How much of the drift from the float model a layer makes up for. All of it would fit chance too.
_CORRECTION = 0.7
# An attention sink's inputs can outweigh all other tokens' together. None counts as longer than
# this many times the median.
_LONGEST_ROW = 4
_STRIP = 256


@dataclass(frozen=True)
class Rows:
    """One batch of a matrix's inputs, in the model as it is rounded so far."""

    inputs: Tensor  # [rows, in]
    weights: Tensor  # [rows]
    originals: Tensor | None = None  # the float model's inputs
    # What the output is about to be added to: in this model, and in the float one.
    residuals: tuple[Tensor, Tensor] | None = None


class Moments:
    """Sums over a matrix's inputs. Only residuals need the float `weight`, [out, in]."""

    def __init__(self, batches: Sequence[Rows], weight: Tensor | None = None) -> None:
        weights = torch.cat([rows.weights for rows in batches])
        norms = torch.cat([rows.inputs.norm(dim=1) for rows in batches])
        live = norms[(weights > 0) & (norms != 0)]
        if not live.isfinite().all():
            raise ValueError("its inputs hold NaN or Inf, so it can't be calibrated")
        self.are_zero = not len(live)
        if self.are_zero:
            return
        self._count = float(weights.sum() ** 2 / weights.square().sum())
        typical = live.median()
        gains = (weights / weights.sum()).sqrt() / torch.maximum(norms / _LONGEST_ROW, typical)

        width = batches[0].inputs.shape[1]
        self._in_outputs = any(rows.residuals for rows in batches)
        self._drift: Tensor | None = None
        self._factors: dict[tuple[int, float], _Factor] = {}
        self.second = norms.new_zeros(width, width)
        for rows, gain in zip(batches, gains.split([len(b.inputs) for b in batches]), strict=True):
            scaled = _scaled(rows.inputs, gain)
            add_lower_moments(self.second, scaled)
            if rows.originals is not None:
                self._add_drift(scaled, _scaled(self._gap(rows, weight), gain))
        _mirror(self.second)

    def _gap(self, rows: Rows, weight: Tensor | None) -> Tensor:
        assert rows.originals is not None
        gap = rows.originals - rows.inputs
        if not self._in_outputs:
            return gap
        assert weight is not None
        gap = gap @ weight.mT
        return gap.add_(rows.residuals[1]).sub_(rows.residuals[0]) if rows.residuals else gap

    def _add_drift(self, inputs: Tensor, gap: Tensor) -> None:
        if self._drift is None:
            self._drift = inputs.new_zeros(inputs.shape[1], gap.shape[1])
        self._drift.addmm_(inputs.mT, gap)

    def energies(self, damping: float = 0) -> Tensor:
        """The diagonal, made safe for other inputs. `damping` adds a share of its mean."""
        # The fewer rows there are for each input, the more of what they show is chance.
        doubt = len(self.second) / self._count
        return _damped(self.second, _SHRINKAGE + doubt / 2, _FLOOR + doubt / 10, damping)

    def statistics(
        self, group_size: int, weight: Tensor | None = None, damping: float = 0
    ) -> Statistics:
        """Given the float `weight`, they aim at the float model's outputs."""
        if group_size > _core.LONGEST_COUPLED_GROUP:
            group_size = 1
        if (group_size, damping) not in self._factors:
            self._factors[group_size, damping] = _Factor(
                self.second, self.energies(damping), group_size
            )
        factor = self._factors[group_size, damping]
        if weight is None or self._drift is None or not self._drift.isfinite().all():
            return Statistics(factor.arrays)
        change = factor.solve(self._drift).mT.mul_(_CORRECTION)
        target = weight + change if self._in_outputs else torch.addmm(weight, weight, change)
        return Statistics(factor.arrays, target=_array(target))


class _Factor:
    """With `energies` on their diagonal, `moments[order][:, order] = F' D F`, where F is lower
    triangular and D is diagonal."""

    def __init__(self, moments: Tensor, energies: Tensor, group_size: int = 1) -> None:
        # The loudest go first, while there are most left to make up for their errors. A group
        # goes with its loudest.
        groups = torch.arange(len(energies), device=energies.device) // group_size
        loudest = torch.zeros_like(energies).scatter_reduce(0, groups, energies, "amax")
        ranks = loudest.argsort(stable=True).argsort()[groups]
        backward = energies.argsort(stable=True)
        backward = backward[ranks[backward].argsort(stable=True)]
        # It is symmetric, and in this order of strides it is factored in place.
        lower = moments[backward[:, None], backward].mT
        lower.diagonal().copy_(energies[backward])
        torch.linalg.cholesky(lower, out=lower)

        pivots = lower.diagonal().clone()
        self.order, self._diagonal = backward.flip(0), pivots.square().flip(0)
        self.feedback = lower.div_(pivots).mT.flip(0, 1)
        importance = self._diagonal[self.order.argsort()]
        self.arrays = _array(self.order), _array(self.feedback), _array(importance)

    def solve(self, right: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(self.feedback.mT, right[self.order], upper=True)
        half /= self._diagonal[:, None]
        solved: Tensor = torch.linalg.solve_triangular(self.feedback, half, upper=False)
        return solved[self.order.argsort()]


def output_statistics(blocks: Sequence[Tensor]) -> tuple[Array, Array] | None:
    """From the lower triangles of the diagonal blocks of the second moments of the gradients."""
    if not all(block.isfinite().all() and block.any() for block in blocks):
        return None
    size, stage = len(blocks[0]), _core.STAGE_ROWS
    orders, shares = [], blocks[0].new_zeros(sum(map(len, blocks)), size)
    for i, block in enumerate(blocks):
        _mirror(moments := block / block.max())
        factor = _Factor(moments, _damped(moments, _OUTPUT_SHRINKAGE, _FLOOR))
        orders.append(factor.order + i * size)
        own = shares[i * size : i * size + len(block)]
        for start in range(stage, len(block), stage):
            rows = factor.feedback[start : start + stage]
            own[start : start + stage, :start] = torch.linalg.solve_triangular(
                rows[:, start : start + stage], rows[:, :start], upper=False
            )
    return _array(torch.cat(orders)), _array(shares)


def add_lower_moments(sums: Tensor, rows: Tensor) -> None:
    """Adds at least the lower triangle of `rows.T @ rows`, in about half the time of the whole."""
    for start in range(0, len(sums), _STRIP):
        end = start + _STRIP
        sums[start:end, :end].addmm_(rows[:, start:end].mT, rows[:, :end])


def _mirror(sums: Tensor) -> None:
    """Fills in what `add_lower_moments` leaves out."""
    for start in range(_STRIP, len(sums), _STRIP):
        sums[:start, start : start + _STRIP] = sums[start : start + _STRIP, :start].mT


def _scaled(rows: Tensor, gains: Tensor) -> Tensor:
    """Padding may hold anything."""
    scaled = rows * gains[:, None]
    return scaled if (kept := gains > 0).all() else scaled[kept]


def _damped(moments: Tensor, shrinkage: float, floor: float, damping: float = 0) -> Tensor:
    energies = moments.diagonal()
    typical = torch.maximum(energies.median(), energies.mean() / 100)
    return energies * (1 + shrinkage) + floor * typical + damping * energies.mean()


def _array(tensor: Tensor) -> Array:
    return tensor.contiguous().cpu().numpy()
