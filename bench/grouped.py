"""Experts and training, with weights of 768 x 2048."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

import packmul
from harness import THREADS, Step, bfloat16_is_quick, race
from report import milliseconds, ratio, table, versions

OUTPUTS, INPUTS = 768, 2048
SERVING_ROWS: dict[int, float] = {8: 3, 512: 4, 4096: 2}  # with the speed-up wanted
NF4_ROWS = {16: 5, 512: 1.1}


def _uneven(rows: int, experts: int, seed: int = 0) -> Any:
    import torch

    random = np.random.default_rng(seed)
    return torch.tensor(random.multinomial(rows, random.dirichlet(np.full(experts, 2.0))))


def _with_gradients(forward: Callable[[], Any], *inputs: Any) -> Step:
    import torch

    grad = torch.randn_like(forward())
    return Step(lambda: torch.autograd.grad(forward(), inputs, grad))


def _grouped(tool: str) -> list[Step]:
    """Serving at each of SERVING_ROWS, and then training."""
    import torch

    torch.set_num_threads(THREADS)
    dtype = torch.bfloat16 if tool == "bfloat16" else torch.float32
    w = torch.randn(64, OUTPUTS, INPUTS, dtype=dtype)
    q = packmul.quantize(w.half(), "affine4") if tool == "packmul" else None

    def product(x: Any, weights: Any, sizes: Any, **options: Any) -> Any:
        if tool == "packmul":
            return packmul.gmm(x, weights, sizes, transpose_rhs=True, **options)
        return torch._grouped_mm(x, weights.mT, sizes.cumsum(0, dtype=torch.int32))

    def serving(rows: int) -> Step:
        # The routing changes from call to call, so that a few rows find their experts in memory.
        routings = itertools.cycle([_uneven(rows, 64, seed) for seed in range(32)])
        x, calls = torch.randn(rows, INPUTS, dtype=dtype), 32 if rows < 64 else 1
        return Step(
            lambda: [product(x, q or w, next(routings), precision="fast") for _ in range(calls)],
            calls,
        )

    x, few = (
        torch.randn(4096, INPUTS, dtype=dtype, requires_grad=True),
        w[:8].clone().requires_grad_(),
    )
    forward = functools.partial(
        product, x, few, _uneven(4096, 8), lhs_format="int8", rhs_format="int8"
    )
    steps = [serving(rows) for rows in SERVING_ROWS]
    if tool == "bfloat16" and not bfloat16_is_quick():
        return steps[:2]
    steps.append(_with_gradients(forward, x, few))
    if tool == "packmul":
        one = packmul.quantize(w[0].half(), "affine4")
        steps.append(Step(functools.partial(packmul.linear, x.detach(), one, precision="fast")))
    return steps


def _nf4(tool: str) -> list[Step]:
    import torch

    torch.set_num_threads(THREADS)
    w = torch.randn(4096, 4096)
    layer: Any
    if tool == "packmul":
        layer = packmul.nn.Linear(packmul.quantize(w, "nf4"))
    else:
        from bitsandbytes import nn

        layer = nn.Linear4bit(4096, 4096, bias=False, quant_type="nf4")
        layer.weight = nn.Params4bit(
            w, requires_grad=False, quant_type="nf4", compress_statistics=False
        )
        layer.to("cpu")
    inputs = [torch.randn(rows, 4096, requires_grad=True) for rows in NF4_ROWS]
    return [_with_gradients(functools.partial(layer, x), x) for x in inputs]


def against_torch() -> str:
    times = race(
        {tool: functools.partial(_grouped, tool) for tool in ("packmul", "float32", "bfloat16")}, 5
    )
    times |= race(
        {f"nf4 {tool}": functools.partial(_nf4, tool) for tool in ("packmul", "bitsandbytes")}, 5
    )

    def line(work: str, ours: float, peer: str, theirs: float, target: float) -> list[str]:
        return [
            work,
            milliseconds(ours),
            f"{milliseconds(theirs)} ({peer})",
            ratio(theirs / ours, target),
        ]

    works = [
        (f"64 experts, `affine4`, `fast`, {rows} rows", goal) for rows, goal in SERVING_ROWS.items()
    ]
    works.append(("8 experts, 4096 rows, int8 forward and backward, quantizing included", 1.5))
    lines = []
    for i, (work, target) in enumerate(works):
        theirs, peer = min(
            (times[t][i].seconds, t) for t in ("float32", "bfloat16") if i < len(times[t])
        )
        lines.append(
            line(work, times["packmul"][i].seconds, f"`torch._grouped_mm`, {peer}", theirs, target)
        )
    lines.append(
        line(
            works[2][0],
            times["packmul"][2].seconds,
            "our `linear`",
            times["packmul"][4].seconds,
            0.8,
        )
    )
    for i, (rows, target) in enumerate(NF4_ROWS.items()):
        ours, theirs = (times[f"nf4 {tool}"][i].seconds for tool in ("packmul", "bitsandbytes"))
        lines.append(
            line(
                f"A 4096 x 4096 NF4 layer, forward and backward, {rows} rows",
                ours,
                "bitsandbytes",
                theirs,
                target,
            )
        )
    header = ["Work", "Ours, ms", "Peer, ms", "Speed-up"]
    return f"{table(header, lines)}\n\n{versions('torch', 'bitsandbytes')}"
