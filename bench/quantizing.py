"""Quantizing a 4096 x 4096 float32 matrix."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import packmul
from harness import THREADS, Step, race
from report import ratio, table, versions

PEERS = {
    "affine4": ("mlx",),
    "affine8": ("mlx",),
    "nf4": ("bitsandbytes",),
    "fp4": ("bitsandbytes",),
    "dynamic8": ("bitsandbytes",),
    "mxfp4": ("mlx", "torchao"),
    "mxfp8_e4m3": ("mlx", "torchao"),
    "nvfp4": ("mlx", "torchao"),
}
SEARCHED = ("affine4", "int4", "nf4", "dynamic8", "mxfp4", "nvfp4", "fp8_e4m3")


def _mlx(format: str, w: Any) -> Callable[[], Any]:
    import mlx.core as mx

    array = mx.array(w)
    options: dict[str, Any] = (
        {"bits": int(format[6:])} if "affine" in format else {"mode": format[:5]}
    )
    return lambda: mx.eval(mx.quantize(array, **options))


def _bitsandbytes(format: str, w: Any) -> Callable[[], Any]:
    import torch
    from bitsandbytes import functional

    if format == "dynamic8":
        return functools.partial(functional.quantize_blockwise, torch.tensor(w))
    return functools.partial(functional.quantize_4bit, torch.tensor(w), quant_type=format)


def _torchao(format: str, w: Any) -> Callable[[], Any]:
    import torch
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

    if format == "nvfp4":
        return functools.partial(nvfp4_tensor.NVFP4Tensor.to_nvfp4, torch.tensor(w))
    element = torch.float4_e2m1fn_x2 if format == "mxfp4" else torch.float8_e4m3fn
    return functools.partial(mx_tensor.to_mx, torch.tensor(w), element, 32)


def _packmul(format: str, w: Any, method: str | None = None) -> Callable[[], Any]:
    packmul.set_num_threads(THREADS)
    return functools.partial(packmul.quantize, w, format, method=method)


_TOOLS = {"packmul": _packmul, "mlx": _mlx, "bitsandbytes": _bitsandbytes, "torchao": _torchao}


def _formats_of(tool: str) -> list[str]:
    return [format for format, peers in PEERS.items() if tool in (*peers, "packmul")]


def _matrix() -> Any:
    return np.random.default_rng(0).standard_normal((4096, 4096), np.float32)


def _contender(tool: str) -> list[Step]:
    w = _matrix()
    return [Step(_TOOLS[tool](format, w), w.size) for format in _formats_of(tool)]


def against_peers() -> str:
    times = race({tool: functools.partial(_contender, tool) for tool in _TOOLS}, rounds=3)
    rates = {
        (tool, format): 1e-6 / timing.seconds
        for tool, each in times.items()
        for format, timing in zip(_formats_of(tool), each, strict=True)
    }
    lines = []
    for format, peers in PEERS.items():
        ours, (theirs, best) = rates["packmul", format], max((rates[p, format], p) for p in peers)
        lines.append(
            [f"`{format}`", f"{ours:.0f}", f"{theirs:.0f} ({best})", ratio(ours / theirs, 3)]
        )
    header = ["Million values a second", "Ours", "The fastest peer", "Speed-up"]
    return f"{table(header, lines)}\n\n{versions('mlx', 'bitsandbytes', 'torchao')}"


def _searcher(name: str) -> list[Step]:
    w = _matrix()
    run = _packmul(name, w, "search") if name in SEARCHED else _bitsandbytes("nf4", w)
    return [Step(run, w.size)]


def searching() -> str:
    """`search`, against bitsandbytes' plain NF4."""
    names = ("bitsandbytes", *SEARCHED)
    times = race({name: functools.partial(_searcher, name) for name in names}, rounds=3)
    theirs, *ours = (1e-6 / times[name][0].seconds for name in names)
    lines = [
        ["Million values a second", f"{theirs:.0f}", *(f"{rate:.0f}" for rate in ours)],
        ["Speed-up", "", *(ratio(rate / theirs, 1) for rate in ours)],
    ]
    header = ["", "bitsandbytes NF4", *(f"`{format}`" for format in SEARCHED)]
    return f"{table(header, lines)}\n\n{versions('bitsandbytes')}"
