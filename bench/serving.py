"""Speculation on real text, and the server against llama-server."""

import concurrent.futures
import contextlib
import http.client
import itertools
import json
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import packmul
from decoding import SMOLLM
from harness import THREADS
from report import ratio, table

LARGER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

_STORY = (
    "The lighthouse at Karsund was built in 1874, after a winter in which three ships were lost on "
    "the reef. Its first keeper, a retired pilot, lived there for thirty years with his wife and "
    "their five children. Supplies came by boat once a month, when the weather allowed. The lamp "
    "burned whale oil until 1902, and paraffin until the island was given electricity. Today the "
    "light is automatic, and the keeper's house is rented to walkers in the summer."
)
_CODE = """def summarize(orders):
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        customer = order.customer.name.strip().lower()
        totals[customer] = totals.get(customer, 0) + order.price * order.quantity
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    return [{"customer": name, "total": round(total, 2)} for name, total in ranked]
"""
# Each with its target.
_TASKS = {
    "Quoting a paragraph": (f"Repeat this text exactly:\n\n{_STORY}", 1.8),
    "Mending its spelling": (f"Correct the spelling:\n\n{_STORY.replace('ee', 'e')}", 1.8),
    "Editing code": (f"Rename `totals` to `sums` in this code:\n\n```python\n{_CODE}```", 1.8),
    "Explaining": ("Why is the sky blue?", 0.97),
    "A story": ("Write a short story about a fox who learns to sail.", 0.97),
    "Advice": ("How should I prepare for a job interview?", 0.97),
}


def _in_turns(runs: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    results = defaultdict(list)
    for _ in range(rounds):
        for name, run in runs.items():
            results[name].append(run())
    return results


def _gain(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def _side_by_side(streams: list[Iterator[packmul.Token]]) -> list[float]:
    """Each one's rate after its first token. They take turns, so that noise slows both alike."""
    seconds, tokens = [0.0] * len(streams), [[next(stream)] for stream in streams]
    for turn in itertools.count(1):
        for i, stream in enumerate(streams):
            start = time.perf_counter()
            tokens[i] += itertools.islice(stream, 16)
            seconds[i] += time.perf_counter() - start
        if tokens[0] != tokens[1]:
            raise RuntimeError("speculation changed a token")
        if len(tokens[0]) <= 16 * turn:
            break
    return [(len(tokens[0]) - 1) / each for each in seconds]


def _gains(plain: packmul.LanguageModel, guessing: packmul.LanguageModel, rounds: int) -> str:
    lines = []
    for task, (text, target) in _TASKS.items():
        cells, chat = [task], [{"role": "user", "content": text}]
        # Sampled, a small model soon strays from what it was to quote.
        for temperature, wanted in ((0, target), (0.7, 0.97)):
            rates = []
            for seed in range(rounds):
                options = {"temperature": temperature, "seed": seed, "max_new_tokens": 128}
                without = plain.stream(chat, speculate=False, **options)
                rates.append(_side_by_side([without, guessing.stream(chat, **options)]))
            before, after = map(list, zip(*rates, strict=True))
            cells += [f"{statistics.median(after):.0f}", ratio(_gain(after, before), wanted)]
        lines.append(cells)
    return table(["Tokens a second", "Greedy", "Gain", "At temperature 0.7", "Gain"], lines)


def speculation() -> str:
    return _gains(packmul.LanguageModel(SMOLLM), packmul.LanguageModel(SMOLLM), 9)


def with_a_draft() -> str:
    return _gains(packmul.LanguageModel(LARGER), packmul.LanguageModel(LARGER, draft=SMOLLM), 3)


@contextlib.contextmanager
def _server(*command: Any) -> Iterator[tuple[int, int]]:
    """Its port and its process."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [*map(str, command), "--port", str(port), "--threads", str(THREADS)]
    with subprocess.Popen(
        arguments, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
    ) as process:
        try:
            while not _is_ready(port):
                if process.poll() is not None:
                    raise RuntimeError(f"{arguments} failed")
                time.sleep(0.2)
            yield port, process.pid
        finally:
            process.terminate()


def _is_ready(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except ConnectionError:
            return False


def _complete(port: int, prompt: list[int], tokens: int) -> None:
    fields = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True}
    fields |= {"temperature": 1, "top_k": 40, "top_p": 1, "min_p": 0, "seed": 1}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(fields))
        reply = connection.getresponse()
        if b'"length"' not in (events := reply.read()):
            raise RuntimeError(events[-500:])


def _prompt(length: int = 16) -> list[int]:
    return list(map(int, np.random.default_rng().integers(300, 30000, length)))


def _rate(port: int, clients: int, tokens: int) -> float:
    with concurrent.futures.ThreadPoolExecutor(clients) as pool:
        start = time.perf_counter()
        list(pool.map(lambda _: _complete(port, _prompt(), tokens), range(clients)))
        return clients * tokens / (time.perf_counter() - start)


def _race(file: Path, own: Path, tokens: int) -> dict[str, list[float]]:
    model = packmul.LanguageModel(file)

    def alone() -> float:
        start = time.perf_counter()
        options = {"temperature": 1, "top_k": 40, "seed": 1, "ignore_eos": True}
        model.generate(_prompt(), max_new_tokens=tokens, **options)
        return tokens / (time.perf_counter() - start)

    with contextlib.ExitStack() as stack:
        ours, _ = stack.enter_context(_server(sys.executable, "-m", "packmul", "serve", file))
        runs = {"library": alone, "1": lambda: _rate(ours, 1, tokens)}
        runs["8"] = lambda: _rate(ours, 8, tokens)
        usual, _ = stack.enter_context(_server(sys.executable, "-m", "packmul", "serve", own))
        runs["usual 8"] = lambda: _rate(usual, 8, tokens)
        if program := shutil.which("llama-server"):
            theirs, _ = stack.enter_context(_server(program, "-m", file, "-np", 8, "-c", 4096))
            runs["their 1"] = lambda: _rate(theirs, 1, tokens)
            runs["their 8"] = lambda: _rate(theirs, 8, tokens)
        return _in_turns(runs, 7)


def _quantize(source: str, out: Path, *flags: str) -> Path:
    command = [sys.executable, "-m", "packmul", "quantize", source, str(out), *flags]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return out


def against_llama_server() -> str:
    """On one Q4_0 file, and ours in affine4 too. Prompts are random, so guesses gain little."""
    lines = []
    for source, tokens in ((SMOLLM, 128), (LARGER, 64)):
        with tempfile.TemporaryDirectory() as work:
            file = _quantize(source, Path(work, "a.gguf"), "--layout", "gguf", "--format", "q4_0")
            rates = _race(file, _quantize(source, Path(work, "own")), tokens)
        for ours, theirs, target in (
            ("8", "1", 2.5),
            ("1", "library", 0.91),
            ("8", "their 8", 1.5),
            ("usual 8", "their 8", 1.5),
        ):
            if theirs in rates:
                gain = ratio(_gain(rates[ours], rates[theirs]), target)
                print(f"{source}, {ours} against {theirs}: {gain}")
        lines.append([source, *(f"{statistics.median(each):.3g}" for each in rates.values())])
    columns = ["`LanguageModel`", "1 client", "8", "8, `affine4`", "llama-server, 1", "8"]
    return table(["Tokens a second", *columns[: len(lines[0]) - 1]], lines)


def memory() -> str:
    """1,000 requests from 32 clients."""
    with _server(sys.executable, "-m", "packmul", "serve", SMOLLM) as (port, process):
        sizes = []
        with concurrent.futures.ThreadPoolExecutor(32) as pool:
            for _ in range(5):
                list(
                    pool.map(lambda i: _complete(port, _prompt(4 + i % 29), 1 + i % 16), range(200))
                )
                status = Path(f"/proc/{process}/status").read_text()
                sizes.append(f"{int(status.partition('VmRSS:')[2].split()[0]) * 1024 / 1e6:.0f}")
    return table(["After requests", *map(str, range(200, 1001, 200))], [["Resident MB", *sizes]])
