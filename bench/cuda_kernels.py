"""The CUDA kernels against PyTorch's, with bfloat16 activations.

A pass multiplies by enough copies of the weight to overflow the second-level cache several times.
It is captured in a CUDA graph, so the times leave out Python.
"""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import packmul
from packmul import _core
from report import ratio, table, versions

ROTATED_BYTES = 400e6
Product = Callable[[Tensor, Any], Tensor]


def _microseconds(product: Product, x: Tensor, weights: Sequence[Any]) -> float:
    product(x, weights[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for weight in weights:
            product(x, weight)
    times = []
    for _ in range(20):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return float(statistics.median(times)) * 1e3 / len(weights)


def _copies(make: Callable[[], Any], nbytes: int) -> list[Any]:
    return [make() for _ in range(max(2, round(ROTATED_BYTES / nbytes)))]


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def _packed(w: Tensor, format: str) -> list[packmul.QuantizedTensor]:
    make = functools.partial(packmul.quantize, w, format)
    return _copies(make, make().nbytes)


def _dense(x: Tensor, w: Tensor) -> float:
    return _microseconds(torch.nn.functional.linear, x, _copies(w.clone, w.nbytes))


def _torch_int4(x: Tensor, w: Tensor) -> float:
    outputs, inputs = w.shape
    codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device="cuda")

    def make() -> tuple[Tensor, Tensor]:
        return torch._convert_weight_to_int4pack(codes, 8), _random(inputs // 64, outputs, 2)

    def product(x: Tensor, weight: tuple[Tensor, Tensor]) -> Tensor:
        return torch._weight_int4pack_mm(x, weight[0], 64, weight[1])

    return _microseconds(product, x, _copies(make, codes.nbytes))


def _layers() -> list[list[str]]:
    lines = []
    w, one = _random(8192, 8192), _random(1, 8192)
    theirs = _torch_int4(one, w)
    for format in ("affine4", "nf4", "mxfp4"):
        ours = _microseconds(packmul.linear, one, _packed(w, format))
        against = f"{ratio(24 / ours, 1)} 24 µs; {ratio(theirs / ours, 1)} PyTorch's int4"
        lines.append([f"8192 x 8192 `{format}`, 1 row", f"{ours:.1f}", against])

    wide = _packed(_random(28672, 8192), "affine4")
    ours = _microseconds(packmul.linear, one, wide)
    source = _random(1 << 29)
    copy = _microseconds(lambda x, to: to.copy_(x), source, [torch.empty_like(source)])
    share = ratio((wide[0].nbytes / ours) / (2 * source.nbytes / copy), 0.75)
    lines.append(["28672 x 8192 `affine4`, 1 row", f"{ours:.1f}", f"{share} a copy's bandwidth"])

    weights = _packed(w, "affine4")
    for rows, target in ((16, 2), (4096, 0.85)):
        x = _random(rows, 8192)
        ours = _microseconds(packmul.linear, x, weights)
        against = f"{ratio(_dense(x, w) / ours, target)} dense"
        lines.append([f"8192 x 8192 `affine4`, {rows} rows", f"{ours:.1f}", against])
    return lines


def _experts() -> list[str]:
    w, x = _random(64, 768, 2048), _random(64, 2048)
    sizes = torch.bincount(torch.randint(64, (64,), device="cuda"), minlength=64).int()
    ends = sizes.cumsum(0, dtype=torch.int32)
    ours = _microseconds(lambda x, q: packmul.gmm(x, q, sizes, True), x, _packed(w, "affine4"))
    theirs = _microseconds(
        lambda x, w: torch._grouped_mm(x, w.mT, ends), x, _copies(w.clone, w.nbytes)
    )
    against = f"{ratio(theirs / ours, 2)} `torch._grouped_mm`"
    return ["64 experts of 768 x 2048 `affine4`, 64 rows", f"{ours:.1f}", against]


def _routes() -> str:
    """Where one kernel overtakes another, for the thresholds in src/gpu/route.cpp."""
    weights, counts = _packed(_random(8192, 8192), "affine4"), (1, 8, 32, 64, 128, 192, 256, 512)
    lines = []
    for route in ("", "rows", "fragments", "tiles", "dense"):
        _core.force_gpu_kernel(route)
        times = [_microseconds(packmul.linear, _random(rows, 8192), weights) for rows in counts]
        lines.append([f"`{route}`" if route else "As chosen", *(f"{time:.0f}" for time in times)])
    _core.force_gpu_kernel("")
    return table(["µs by rows", *map(str, counts)], lines)


def against_torch() -> str:
    targets = table(["Work", "µs", "Speed against"], [*_layers(), _experts()])
    return f"{targets}\n\n{_routes()}\n\n{versions('torch')} On {torch.cuda.get_device_name()}."
