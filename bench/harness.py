"""Timing contenders in turns, so that a noisy machine slows them all alike.

Each lives in a process of its own, where no other's threads can spin against it.
"""

import multiprocessing
import os
import platform
import statistics
import time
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


def race(builders: Mapping[str, Callable[[], Step]], rounds: int = 9) -> dict[str, Timing]:
    """Time every contender that can be built here. The others are named and left out."""
    context = multiprocessing.get_context("spawn")
    entrants = {}
    for name, build in builders.items():
        pipe, their_end = context.Pipe()
        process = context.Process(target=_compete, args=(build, their_end), daemon=True)
        process.start()
        their_end.close()
        facts = pipe.recv()
        if isinstance(facts, ImportError):
            print(f"{name} is left out: {facts}")
        else:
            entrants[name] = (process, pipe, facts)

    times: dict[str, list[float]] = {name: [] for name in entrants}
    for _ in range(rounds):
        for name, (_, pipe, _) in entrants.items():
            time.sleep(0.08)  # for the last one's threads to fall asleep
            pipe.send("go")
            times[name].append(pipe.recv())
    for process, pipe, _ in entrants.values():
        pipe.send("stop")
        process.join()
    return {name: Timing(statistics.median(times[name]), entrants[name][2]) for name in entrants}


def _compete(build: Callable[[], Step], pipe: Connection) -> None:
    try:
        step = build()
    except ImportError as missing:
        pipe.send(missing)
        return
    pipe.send(step.facts)
    while pipe.recv() == "go":
        marks = [time.perf_counter()]
        while marks[-1] - marks[0] < 0.15:
            step.run()
            marks.append(time.perf_counter())
        pipe.send(min(map(float.__sub__, marks[1:], marks)) / step.units)
