"""Taking every batch through a model together, one layer at a time.

Each call of the model has a thread, which waits at each layer until all have come. So a weight is
read once, and no architecture needs code of its own. Only one of the threads runs at a time.
"""

import contextlib
import inspect
import threading
from collections.abc import Collection, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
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


class _Stopped(BaseException):
    pass


class _Runner(threading.Thread):
    def __init__(self, batch: Batch, weights: Weights) -> None:
        super().__init__(daemon=True)
        self.batch, self._subject = batch, weights.subject
        self.call: Call | None = None
        self.seen: dict[nn.Module, Tensor] = {}  # first inputs that will be residuals
        self._may_go, self._has_paused = threading.Semaphore(0), threading.Semaphore(0)
        self._is_unwanted = False
        self._error: BaseException | None = None

    def run(self) -> None:
        try:
            with torch.no_grad():
                self.batch.run(self._subject)
        except BaseException as error:
            self._error = None if self._is_unwanted else error
        finally:
            self._has_paused.release()

    def advance(self) -> None:
        self.call = None
        if self.ident is None:
            self.start()
        else:
            self._may_go.release()
        self._has_paused.acquire()
        if self._error is not None:
            raise self._error

    def pause(self, call: Call, callers: Sequence[nn.Module]) -> None:
        """A module may keep a tensor on itself across a layer, and the other batches replace it."""
        kept = [{k: v for k, v in vars(m).items() if isinstance(v, Tensor)} for m in callers]
        self.call = call
        self._has_paused.release()
        self._may_go.acquire()
        if self._is_unwanted:
            raise _Stopped
        for module, own in zip(callers, kept, strict=True):
            vars(module).update(own)

    def finish(self) -> None:
        self._is_unwanted = True
        self._may_go.release()
        if self.ident is not None:
            self.join()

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
    model = weights.subject.model
    places = {module: i for i, module in enumerate(model.modules())}
    paths = {module: name.split(".") for name, module in model.named_modules()}
    callers = {
        layer: [model.get_submodule(".".join(paths[layer][:i])) for i in range(len(paths[layer]))]
        for layer in layers
    }
    runners = [_Runner(batch, weights) for batch in batches]
    twins = [_Runner(batch, weights) for batch in batches] if with_floats else []

    def note(module: nn.Module, args: tuple[Any, ...]) -> None:
        if isinstance(runner := threading.current_thread(), _Runner) and args:
            runner.seen[module] = args[0]

    def wait(layer: nn.Module, args: Any, kwargs: Any) -> None:
        if isinstance(runner := threading.current_thread(), _Runner):
            inputs = inspect.signature(layer.forward).bind(*args, **kwargs).args if kwargs else args
            residual = runner.seen.pop(residuals[layer], None) if layer in residuals else None
            runner.pause(Call(layer, runner.batch, inputs, residual), callers[layer])

    with contextlib.ExitStack() as stack:
        for module in set(residuals.values()):
            stack.enter_context(module.register_forward_pre_hook(note))
        for module in layers:
            stack.enter_context(module.register_forward_pre_hook(wait, with_kwargs=True))
        for runner in (*runners, *twins):
            stack.callback(runner.finish)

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
