"""Timing contenders in turns, so that a noisy machine slows them all alike.

Each lives in a process of its own, where no other's threads can spin against it.
"""

import itertools
import multiprocessing
import os
import platform
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass
class Step:
    run: Callable[[], Any]
    units: int = 1  # how many layers or tokens one run is
    facts: dict[str, float] = field(default_factory=dict)
    times_itself: bool = False  # if so it runs once in a round, and returns its seconds


@dataclass(frozen=True)
class Timing:
    seconds: float  # for one unit: the median over rounds of each round's best
    facts: dict[str, float]


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    if "model name" not in facts:
        return platform.processor() or platform.machine()
    return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"


def bfloat16_is_quick() -> bool:
    """AVX2 has no bfloat16 instructions, so there large products are timed in float32 only."""
    import torch

    return torch.backends.cpu.get_cpu_capability() != "AVX2"


def race(
    builders: Mapping[str, Callable[[], list[Step]]], rounds: int = 9
) -> dict[str, list[Timing]]:
    """Time each step of each contender. Those that are not installed are named and left out."""
    context = multiprocessing.get_context("spawn")
    processes, pipes, facts = {}, {}, {}
    for name, build in builders.items():
        pipe, their_end = context.Pipe()
        processes[name] = context.Process(target=_compete, args=(build, their_end), daemon=True)
        processes[name].start()
        their_end.close()
        reply = pipe.recv()
        if isinstance(reply, ImportError):
            print(f"{name} is left out: {reply}")
        else:
            pipes[name], facts[name] = pipe, reply

    times: dict[tuple[str, int], list[float]] = defaultdict(list)
    for _, step in itertools.product(range(rounds), range(max(map(len, facts.values())))):
        for name in [name for name in pipes if step < len(facts[name])]:
            time.sleep(0.03)  # for the last one's threads to fall asleep
            pipes[name].send(step)
            times[name, step].append(pipes[name].recv())
    for name, pipe in pipes.items():
        pipe.send(None)
        processes[name].join()
    return {
        name: [Timing(statistics.median(times[name, i]), known) for i, known in enumerate(each)]
        for name, each in facts.items()
    }


def _compete(build: Callable[[], list[Step]], pipe: Connection) -> None:
    try:
        steps = build()
    except ImportError as missing:
        pipe.send(missing)
        return
    pipe.send([step.facts for step in steps])
    while (index := pipe.recv()) is not None:
        if steps[index].times_itself:
            pipe.send(steps[index].run() / steps[index].units)
            continue
        marks = [time.perf_counter()]
        while marks[-1] - marks[0] < 0.1:
            steps[index].run()
            marks.append(time.perf_counter())
        pipe.send(min(end - start for start, end in itertools.pairwise(marks)) / steps[index].units)
