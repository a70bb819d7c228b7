"""Timing work on a GPU, without the host's share.

A pass multiplies by enough copies of the weight to overflow the second-level cache several times.
It is captured in a CUDA graph, so the times leave out Python.
"""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import packmul

ROTATED_BYTES = 300e6
MOST_COPIES = 128


@dataclass(frozen=True)
class Contender:
    product: Callable[[Tensor, Any], Tensor]
    weights: Sequence[Any]

    def microseconds(self, x: Tensor) -> float:
        self.product(x, self.weights[0])
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            graph.capture_begin()
            for weight in self.weights:
                self.product(x, weight)
            graph.capture_end()
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(16)]
        for mark in marks:
            graph.replay()
            mark.record()
        torch.cuda.synchronize()
        times = map(torch.cuda.Event.elapsed_time, marks, marks[1:])
        return float(statistics.median(times)) * 1e3 / len(self.weights)


def copies(make: Callable[[], Any], nbytes: int) -> list[Any]:
    return [make() for _ in range(min(max(2, round(ROTATED_BYTES / nbytes)), MOST_COPIES))]


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def packed_copies(q: packmul.QuantizedTensor) -> list[packmul.QuantizedTensor]:
    storage: Any = q.to("cuda")._storage
    return copies(lambda: packmul.QuantizedTensor(q._spec, storage.clone()), q.nbytes)


def packed(w: Tensor, format: str, **options: Any) -> Contender:
    return Contender(packmul.linear, packed_copies(packmul.quantize(w, format, **options)))


def dense(w: Tensor) -> Contender:
    return Contender(torch.nn.functional.linear, copies(w.clone, w.nbytes))
