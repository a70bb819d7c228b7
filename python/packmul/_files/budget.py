"""Choosing each layer's format so that a whole file has a given size and loses least."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packmul._files.journal import Journal
from packmul._files.planning import Layer
from packmul._files.rewrite import Rewrite
from packmul._recipe import Choice, Recipe

Options = Mapping[str, Sequence[Layer]]  # one weight in each of the formats that it may have
Costs = Mapping[str, NDArray[Any]]  # what each of those would add to the loss

_TOLERANCE = 0.01
_STATES = 1 << 15  # the sizes that the search tells apart
_REHEARSALS = 6
_ROWS = 32  # which every layout can hold


@dataclass(frozen=True)
class Budget:
    bits: float  # for each weight of the model, over the whole of the files that hold them
    measure: Callable[[Options, Journal], Costs]


class Allocation:
    """Making one refuses what no measurement could help."""

    def __init__(
        self, rewrite: Rewrite, recipe: Recipe, layers: Sequence[Layer], bits: float
    ) -> None:
        self._rewrite, self._bits = rewrite, bits
        self._target = target = rewrite.target
        self._ladder = [
            replace(replace(choice, **target.defaults(choice.format)), method="search")
            for choice in target.ladder()
        ]
        if not self._ladder:
            raise ValueError(f"--bits mixes formats, which the {target.layout} layout can't do")
        self._line_of = functools.cache(self._measured_line)
        weights = {weight.name: weight for weight in rewrite.weights}
        self._dtypes = {layer.name: weights[layer.name].dtype for layer in layers}
        self._count = sum(math.prod(weight.logical_shape()) for weight in rewrite.weights)

        groups: dict[str, list[Layer]] = defaultdict(list)
        # What the files hold besides the layers that are to be chosen for.
        self._fixed = sum(map(rewrite.checkpoint.stored_bytes, rewrite.weights))
        for layer in layers:
            weight, planner = weights[layer.name], rewrite.planner
            named = recipe.is_named(planner.names(weight), planner.role_by_name(weight))
            stored = rewrite.checkpoint.stored_bytes(weight)
            if not named and any(self._on_ladder(layer)):
                groups[target.alike_name(layer.name)].append(layer)
                self._fixed -= stored
            else:
                self._fixed += (self._bytes(layer) or stored) - stored

        self.options: dict[str, list[Layer]] = {}
        self._groups = [[layer.name for layer in group] for group in groups.values()]
        for group in groups.values():
            rungs = zip(*map(self._on_ladder, group), strict=True)
            distinct = {tuple(e.choice for e in r if e): r for r in rungs if all(r)}
            for i, layer in enumerate(group):
                self.options[layer.name] = [own for r in distinct.values() if (own := r[i])]
        if not (self.options and all(self.options.values())):
            raise ValueError(f"--bits: no layer is left whose format {target.layout} can vary")
        self._sizes = self._by_group(
            {n: list(map(self._bytes, o)) for n, o in self.options.items()}
        )
        self._check_fits(self._fixed)

    def choose(self, costs: Costs, weigh: Callable[[Mapping[str, Layer]], int]) -> dict[str, Layer]:
        """`weigh` gives the true size of the files with some choices."""
        most = math.floor(self._bits * self._count / 8)
        least = math.ceil(most * (1 - _TOLERANCE))
        summed, fixed, margin = self._by_group(costs), self._fixed, 0
        fitting: list[tuple[int, dict[str, Layer]]] = []
        for _ in range(_REHEARSALS):
            picks = _cheapest(self._sizes, summed, least - fixed + margin, most - fixed - margin)
            trial = {
                name: self.options[name][pick]
                for names, pick in zip(self._groups, picks, strict=True)
                for name in names
            }
            size = weigh(trial)
            known = sum(int(sizes[pick]) for sizes, pick in zip(self._sizes, picks, strict=True))
            if size <= most:
                fitting.append((size, trial))
                if size >= least or size - known == fixed:
                    break
            # Headers change a little with the choices.
            margin = max(2 * margin, (most - least) // 20)
            fixed = size - known
            self._check_fits(fixed)
        if not fitting:
            raise ValueError(f"--bits {self._bits:g} is too near the least that the layout allows")
        size, chosen = max(fitting, key=lambda found: found[0])
        report = self._rewrite.report
        report.chosen = {name: _label(layer.choice) for name, layer in chosen.items()}
        report.bits = 8 * size / self._count
        if size < least:
            report.notes.append(
                f"no mix of the layout's formats comes within {_TOLERANCE:.0%} below "
                f"{self._bits:g} bits a weight"
            )
        return chosen

    def _check_fits(self, fixed: int) -> None:
        needed = 8 * (fixed + sum(int(sizes.min()) for sizes in self._sizes)) / self._count
        if needed > self._bits:
            raise ValueError(
                f"--bits {self._bits:g} is too few: in the {self._target.layout} layout, with what "
                f"stays in float, this model needs at least {math.ceil(needed * 100) / 100:.2f}"
            )

    def _by_group(self, values: Mapping[str, Any]) -> list[NDArray[Any]]:
        return [np.sum([values[name] for name in names], 0) for names in self._groups]

    def _on_ladder(self, layer: Layer) -> list[Layer | None]:
        """The layer at each rung that the layout can hold it in."""
        adjusted = (self._target.adjusted(layer.name, layer.shape, c, True) for c in self._ladder)
        rungs = (None if isinstance(c, str) else replace(layer, choice=c) for c in adjusted)
        return [rung if rung and self._bytes(rung) else None for rung in rungs]

    def _bytes(self, layer: Layer) -> int:
        """0 if the layout can't hold it."""
        line = self._line_of(layer.choice, layer.shape[-1], self._dtypes[layer.name])
        return round(line[0] + line[1] * math.prod(layer.shape[:-1]))

    def _measured_line(self, choice: Choice, width: int, dtype: Any) -> tuple[float, float]:
        """A tensor's own bytes, and each row's."""
        try:
            few, more = (
                sum(t.nbytes for t in self._target.export(choice.apply("", zeros)).values())
                for zeros in (np.zeros((rows, width), dtype) for rows in (_ROWS, 2 * _ROWS))
            )
        except ValueError:
            return 0, 0
        return 2 * few - more, (more - few) / _ROWS


def _label(choice: Choice) -> str:
    return f"{choice.format}/{choice.group_size}" if choice.group_size else choice.format


def _cheapest(
    sizes: Sequence[NDArray[Any]], costs: Sequence[NDArray[Any]], least: int, most: int
) -> list[int]:
    """One option from each group, at the least cost whose size is in range, or else is below it.

    This is the multiple-choice knapsack, by dynamic programming over rounded sizes.
    """
    smallest = sum(int(each.min()) for each in sizes)
    if most <= smallest:
        return [int(each.argmin()) for each in sizes]
    room = min(most, sum(int(each.max()) for each in sizes)) - smallest
    steps = [np.rint((s - s.min()) / max(room / _STATES, 1)).astype(int) for s in sizes]
    states = _STATES + len(sizes) + 1
    cost, size = np.full(states, np.inf), np.zeros(states, np.int64)
    cost[0] = 0
    picks = np.zeros((len(sizes), states), np.uint8)
    for group, pick in enumerate(picks):
        next_cost, next_size = np.full(states, np.inf), np.zeros(states, np.int64)
        for option in np.argsort(-sizes[group], kind="stable"):  # so that a tie takes the smaller
            step = min(steps[group][option], states)
            offered = cost[: states - step] + costs[group][option]
            better = offered <= next_cost[step:]
            np.copyto(next_cost[step:], offered, where=better)
            np.copyto(next_size[step:], size[: states - step] + sizes[group][option], where=better)
            pick[step:][better] = option
        cost, size = next_cost, next_size
    allowed = np.isfinite(cost) & (size <= most)
    if not allowed.any():
        return [int(each.argmin()) for each in sizes]
    within = allowed & (size >= least)
    state = int(np.where(within if within.any() else allowed, cost, np.inf).argmin())
    chosen = []
    for pick, own in zip(picks[::-1], steps[::-1], strict=True):
        chosen.append(int(pick[state]))
        state -= own[chosen[-1]]
    return chosen[::-1]
