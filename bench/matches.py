"""One linear layer against its peers."""

import functools
import math
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

import layers
import packmul
from harness import THREADS, Step, Timing, race
from packmul import _core
from report import milliseconds, ratio, share, table, versions

ROWS = (1, 8, 512)
_FLOAT_PEERS = ("ort:float32", "torch:float32")
# Ours, its peers, and the speed-up wanted at each of ROWS.
MATCHES = (
    ("affine4/fast", ("ggml:q4_0", "ggml:q4_k", "ort:int8"), (1.3, 1.8, 2.0)),
    ("nf4/fast", ("ggml:iq4_nl",), (1.3, 1.8, 2.0)),
    ("mxfp4/fast", ("ggml:mxfp4",), (1.3, 1.8, 2.0)),
    ("affine2/fast", ("ggml:q2_k",), (1.1, 1.2, 1.2)),
    ("affine3/fast", ("ggml:q3_k",), (1.1, 1.2, 1.2)),
    ("affine5/fast", ("ggml:q5_1",), (1.1, 1.2, 1.2)),
    ("affine6/fast", ("ggml:q6_k",), (1.1, 1.2, 1.2)),
    ("affine8/fast", ("ggml:q8_0",), (1.1, 1.2, 1.2)),
    ("affine4/exact", _FLOAT_PEERS, (1.5, 1.1, 1.0)),
    ("nf4/exact", _FLOAT_PEERS, (1.5, 1.1, 1.0)),
    ("mxfp4/exact", _FLOAT_PEERS, (1.5, 1.1, 1.0)),
)
_CONTENDERS = tuple(
    dict.fromkeys(n for ours, peers, _ in MATCHES for n in (f"packmul:{ours}", *peers))
)


def _race(
    names: Iterable[str], shape: tuple[int, int], rows: Iterable[int], rounds: int = 5
) -> dict[tuple[str, int], Timing]:
    """By contender and number of rows."""
    wanted = tuple(rows)
    problem = layers.Problem(*shape, THREADS)
    timings = race(
        {name: functools.partial(layers.build, name, problem, wanted) for name in names}, rounds
    )
    return {
        (name, count): t
        for name, each in timings.items()
        for count, t in zip(wanted, each, strict=True)
    }


def _speed_up(
    times: dict[tuple[str, int], Timing], ours: str, peers: Iterable[str], rows: int
) -> float | None:
    theirs = [times[peer, rows].seconds for peer in peers if (peer, rows) in times]
    return min(theirs) / times[f"packmul:{ours}", rows].seconds if theirs else None


def against_peers() -> str:
    times = _race(_CONTENDERS, (4096, 4096), ROWS)
    lines = []
    for ours, peers, targets in MATCHES:
        cells = [f"`{ours}`", ", ".join(f"`{peer}`" for peer in peers)]
        for rows, target in zip(ROWS, targets, strict=True):
            gain = _speed_up(times, ours, peers, rows)
            own = milliseconds(times[f"packmul:{ours}", rows].seconds)
            cells.append(f"{own} ms, {ratio(gain, target) if gain else 'no peer'}")
        lines.append(cells)
    header = ["Ours", "Against the best of", "1 row", "8 rows", "512 rows"]
    return f"{table(header, lines)}\n\n{versions('llama-cpp-python', 'onnxruntime', 'torch')}"


def other_shapes(*shapes: tuple[int, int]) -> str:
    races = [_race(_CONTENDERS, shape, ROWS, rounds=3) for shape in shapes]
    lines = []
    for ours, peers, _ in MATCHES:
        gains = [
            [_speed_up(times, ours, peers, rows) or math.nan for rows in ROWS] for times in races
        ]
        cells = [
            " / ".join(f"{g:.2f}" if g >= 1 else f"**{g:.2f}**" for g in each) for each in gains
        ]
        lines.append([f"`{ours}`", *cells])
    return table(["Speed-up at 1 / 8 / 512 rows", *(f"{n} x {k}" for n, k in shapes)], lines)


def every_format() -> str:
    names = [f"packmul:{format}/fast" for format in packmul.formats()]
    times = _race([*names, "torch:bfloat16", "read:bytes"], (4096, 4096), (1, 8), rounds=3)

    def rate(name: str) -> float:
        return times[name, 1].facts["bytes"] / times[name, 1].seconds

    lines = [
        [
            f"`{format}`",
            *(milliseconds(times[name, rows].seconds) for rows in (1, 8)),
            f"{rate(name) / rate('read:bytes'):.0%}",
            ratio(times["torch:bfloat16", 1].seconds / times[name, 1].seconds),
        ]
        for format, name in zip(packmul.formats(), names, strict=True)
    ]
    header = [
        "`fast`",
        "1 row, ms",
        "8 rows, ms",
        "1 row, share of a plain read",
        "1 row, against bf16",
    ]
    return f"{table(header, lines)}\n\nThe plain read ran at {rate('read:bytes') / 1e9:.1f} GB/s."


def against_affine4() -> str:
    """The formats whose entries are not small integers."""
    tables = ("nf4", "fp4", "iq4_nl", "iq4_xs")
    floats = [format for format in packmul.formats() if "fp6" in format or "fp8" in format]
    formats = (*tables, "nvfp4", *floats, "dynamic8")
    names = [f"packmul:{format}/fast" for format in ("affine4", *formats)]
    times = _race([*names, "torch:float32"], (4096, 4096), ROWS)
    halves = _race(["packmul:dynamic8/fast", "torch:bfloat16"], (4096, 4096), (1,))

    def rate(name: str) -> float:
        return times[name, 1].facts["bytes"] / times[name, 1].seconds

    lines = []
    for format, name in zip(formats, names[1:], strict=True):
        read = ratio(rate(name) / rate(names[0]), None if format == "dynamic8" else 0.7)
        slower = [times[name, rows].seconds / times[names[0], rows].seconds for rows in ROWS[1:]]
        dense = _speed_up(times, f"{format}/fast", ["torch:float32"], ROWS[-1]) or math.nan
        lines.append(
            [
                f"`{format}`",
                read,
                *(share(each, 1.3 if format in tables else None) for each in slower),
                ratio(dense, 1.5 if "fp" in format else None),
            ]
        )
    header = ["Against `affine4`", "Bytes a second, 1 row", "Time, 8 rows", "Time, 512 rows"]
    dynamic = ratio(_speed_up(halves, "dynamic8/fast", ["torch:bfloat16"], 1) or math.nan, 1)
    return (
        f"{table([*header, 'Against float32, 512 rows'], lines)}\n\n"
        f"`dynamic8` against dense bfloat16 at one row: {dynamic}."
    )


def double_quantization() -> str:
    precisions = ("fast", "exact")
    names = [f"packmul:nf4/{each}{ending}" for each in precisions for ending in ("", "/nested")]
    times = _race(names, (4096, 4096), ROWS)
    lines = []
    for each in precisions:
        gains = [_speed_up(times, f"nf4/{each}/nested", [f"packmul:nf4/{each}"], n) for n in ROWS]
        lines.append([f"`{each}`", *(ratio(gain or math.nan, 0.91) for gain in gains)])
    return table(["Double-quantized `nf4` against plain", "1 row", "8 rows", "512 rows"], lines)


def gguf_types() -> str:
    """At one row, 85% of a plain read will do instead."""
    types = [format for format in packmul.formats() if format.startswith(("q", "iq"))]
    names = [name for each in types for name in (f"packmul:{each}/fast", f"ggml:{each}")]
    times = _race([*names, "read:bytes"], (4096, 4096), ROWS, rounds=3)

    def rate(name: str) -> float:
        return times[name, 1].facts["bytes"] / times[name, 1].seconds

    lines = []
    for each in types:
        cells = [f"`{each}`", f"{rate(f'packmul:{each}/fast') / rate('read:bytes'):.0%}"]
        for rows, target in zip(ROWS, (1.1, 1.5, 1.8), strict=True):
            gain = _speed_up(times, f"{each}/fast", [f"ggml:{each}"], rows) or math.nan
            own = milliseconds(times[f"packmul:{each}/fast", rows].seconds)
            cells.append(f"{own} ms, {ratio(gain, target)}")
        lines.append(cells)
    header = ["Against ggml", "Share of a read", "1 row", "8 rows", "512 rows"]
    return f"{table(header, lines)}\n\n{versions('llama-cpp-python')}"


def act_order() -> str:
    times = _race(["packmul:int4/fast/gptq", "packmul:int4/fast/ordered"], (4096, 4096), ROWS)
    gains = [_speed_up(times, "int4/fast/ordered", ["packmul:int4/fast/gptq"], n) for n in ROWS]
    line = ["`int4`", *(ratio(gain or math.nan, 0.91) for gain in gains)]
    return table(["Act-order against plain GPTQ", "1 row", "8 rows", "512 rows"], [line])


def instruction_sets() -> str:
    isas = [isa for isa in packmul.available_isas() if isa != "portable"]
    kinds = ("affine4/fast", "nf4/fast", "affine8/fast", "affine4/exact")
    names = [f"packmul:{kind}/{isa}" for kind in kinds for isa in isas]
    times = _race(names, (4096, 4096), ROWS, rounds=3)

    def cell(kind: str, isa: str) -> str:
        return " / ".join(milliseconds(times[f"packmul:{kind}/{isa}", n].seconds) for n in ROWS)

    lines = [[f"`{kind}`", *(cell(kind, isa) for isa in isas)] for kind in kinds]
    return table(["Milliseconds at 1 / 8 / 512 rows", *isas], lines)


def by_rows(picture: Path) -> str:
    import matplotlib.pyplot as plt

    counts = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 28, 29, 64, 128, 512)
    ours = [f"packmul:{name}" for name in ("affine4/fast", "nf4/fast", "affine4/exact")]
    names = [*ours, "ggml:q4_0", "ggml:iq4_nl", "ort:int8", "torch:float32"]
    times = _race(names, (4096, 4096), counts, rounds=3)

    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for name in [name for name in names if (name, 1) in times]:
        rates = [2 * rows * 4096**2 / times[name, rows].seconds / 1e9 for rows in counts]
        axes.plot(
            counts,
            rates,
            "o-" if name in ours else "--",
            markersize=3,
            label=name.replace(":", " "),
        )
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks := [2**i for i in range(10)], map(str, ticks))
    axes.set(xlabel="rows of activations", ylabel="GFLOP/s", title="A 4096 x 4096 layer", ylim=0)
    axes.grid(alpha=0.3)
    axes.legend(frameon=False, fontsize=8)
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "packmul"}):
        figure.savefig(picture, metadata={"Date": None})

    lines = []
    for name in ours:
        each = np.array([times[name, rows].seconds / rows for rows in counts if rows <= 64])
        rises = each[1:] / each[:-1] - 1
        lines.append([f"`{name}`", f"{rises.max():+.0%}, at {counts[rises.argmax() + 1]} rows"])
    return f"![Speed against rows]({picture.name})\n\n" + table(
        ["", "Worst rise in time per row, 1 to 64 rows (+10%)"], lines
    )


def _tiny_call(through: str) -> list[Step]:
    import torch

    q, x = packmul.quantize(torch.randn(16, 64), "affine4"), torch.randn(1, 64)
    layer = packmul.nn.Linear(q).eval()
    spec, storage = q._handle()
    arrays = (x.numpy(), spec, storage, None, "fast", np.empty((1, 16), np.float32))
    calls: dict[str, Callable[[], object]] = {
        "function": lambda: packmul.linear(x, q, precision="fast"),
        "module": lambda: layer(x),
        "kernel": lambda: _core.linear(*arrays),
    }
    call = calls[through]
    torch.set_grad_enabled(False)
    return [Step(lambda: [call() for _ in range(100)], 100)]


def overheads() -> str:
    ways = ("function", "module", "kernel")
    calls = race({way: functools.partial(_tiny_call, way) for way in ways})
    beyond = {way: (calls[way][0].seconds - calls["kernel"][0].seconds) * 1e6 for way in ways}
    builders = {
        str(threads): functools.partial(
            layers.build, "packmul:affine4/fast", layers.Problem(4096, 4096, threads), [512]
        )
        for threads in (1, 2)
    }
    scaling = race(builders)
    return table(
        ["", "Measured", "Target"],
        [
            [
                "`packmul.linear` from torch, beyond a bare call of C++ on a 16 x 64 weight",
                f"{beyond['function']:.1f} µs",
                "10 µs",
            ],
            [
                "The same through `packmul.nn.Linear`",
                f"{beyond['module']:.1f} µs",
                "8 µs",
            ],
            [
                "Two threads against one, `affine4`, 512 rows",
                ratio(scaling["1"][0].seconds / scaling["2"][0].seconds),
                "1.8x",
            ],
        ],
    )
