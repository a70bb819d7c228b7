"""Taking every batch through a model together, one layer at a time.

Each call of the model runs in a greenlet, which waits at each layer until all have come. So a
weight is read once, and no architecture needs code of its own.
"""

import contextlib
import inspect
from collections.abc import Collection, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from packmul._calibration.batches import Batch
from packmul._calibration.streaming import Weights


@dataclass(frozen=True)
class Call:
    """A batch's arrival at a layer."""

    layer: nn.Module
    batch: Batch
    inputs: tuple[Any, ...]
    residual: Tensor | None  # what the output will be added to


# In the model as it is rounded so far, and in the float model if that came to the same layer.
Arrival = tuple[Call, Call | None]


class _Runner(greenlet):
    def __init__(self, batch: Batch, weights: Weights) -> None:
        super().__init__(lambda: batch.run(weights.subject))
        self.batch = batch
        self.call: Call | None = None
        self.seen: dict[nn.Module, Tensor] = {}  # first inputs that will be residuals

    def advance(self) -> None:
        self.call = None
        self.call = self.switch()

    def waits_at(self, layer: nn.Module) -> bool:
        return self.call is not None and self.call.layer is layer


def in_lockstep(
    weights: Weights,
    batches: Sequence[Batch],
    layers: Collection[nn.Module],
    residuals: Mapping[nn.Module, nn.Module],
    with_floats: bool,
) -> Generator[tuple[nn.Module, list[Arrival]], None, None]:
    """Each layer, just before it runs, with the batches that have come to it."""
    places = {module: i for i, module in enumerate(weights.subject.model.modules())}
    runners = [_Runner(batch, weights) for batch in batches]
    twins = [_Runner(batch, weights) for batch in batches] if with_floats else []

    def note(module: nn.Module, args: tuple[Any, ...]) -> None:
        if isinstance(runner := getcurrent(), _Runner) and args:
            runner.seen[module] = args[0]

    def wait(layer: nn.Module, args: Any, kwargs: Any) -> None:
        if isinstance(runner := getcurrent(), _Runner):
            inputs = inspect.signature(layer.forward).bind(*args, **kwargs).args if kwargs else args
            residual = runner.seen.pop(residuals[layer], None) if layer in residuals else None
            runner.parent.switch(Call(layer, runner.batch, inputs, residual))

    with contextlib.ExitStack() as stack:
        for module in set(residuals.values()):
            stack.enter_context(module.register_forward_pre_hook(note))
        for module in layers:
            stack.enter_context(module.register_forward_pre_hook(wait, with_kwargs=True))
        for runner in (*runners, *twins):
            stack.callback(runner.throw)

        going = twins, runners
        while True:
            for rounded, own in enumerate(going):
                weights.show(rounded=bool(rounded))
                for runner in own:
                    runner.advance()
            if not any(runner.call for runner in runners):
                return
            # Batches part only where the data chooses, as among experts that are modules.
            waiting = (runner.call.layer for runner in (*runners, *twins) if runner.call)
            layer = min(waiting, key=places.__getitem__)
            going = (
                [twin for twin in twins if twin.waits_at(layer)],
                [runner for runner in runners if runner.waits_at(layer)],
            )
            weights.show(rounded=False)
            arrivals = [
                (runner.call, twins[i].call if twins and twins[i].waits_at(layer) else None)
                for i, runner in enumerate(runners)
                if runner.call and runner.waits_at(layer)
            ]
            if arrivals:
                yield layer, arrivals
            arrivals.clear()
