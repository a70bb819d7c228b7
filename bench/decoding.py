"""Tokens a second from whole models, against llama.cpp."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

import packmul
import shapes
from harness import THREADS, Step, race
from report import ratio, table, versions

NEW_TOKENS = 32
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Takes a prompt for each stream. Gives the times at which it started, and made each token.
Engine = Callable[[list[list[int]]], list[float]]

COLUMNS = ("Decode", "8 streams", "Prompt of 512", "Prompt of 2,048", "Decode after it")
TARGETS = (1.2, 2, 2, 2, 1.2)
GENERATE_TARGETS = (0.9, 1.1, 1.1)  # for decoding, by shape


def _language_model(folder: Path) -> Engine:
    from packmul._lm.options import Options

    model = packmul.LanguageModel(folder)
    options = Options(max_new_tokens=NEW_TOKENS + 1, ignore_eos=True, speculate=False)

    def run(prompts: list[list[int]]) -> list[float]:
        """This is `generate_batch`, with a clock."""
        start = time.perf_counter()
        tokens = model._model.batch().run([model._begin(prompt, options) for prompt in prompts])
        return [start, *[time.perf_counter() for _ in tokens][:: len(prompts)]]

    return run


def _transformers(folder: Path) -> Engine:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(THREADS)
    model = packmul.from_pretrained(folder)

    def run(prompts: list[list[int]]) -> list[float]:
        times: list[float] = []
        clock = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
        lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), NEW_TOKENS + 1)
        start = time.perf_counter()
        model.generate(torch.tensor(prompts), streamer=clock, **lengths)
        return [start, *times[1:]]

    return run


def _llama_cpp(folder: Path) -> Engine:
    """Only `llama_decode` is timed: it is spared choosing tokens."""
    import llama_cpp

    api: Any = llama_cpp
    api._logger.set_verbose(False)
    api.llama_backend_init()
    file = bytes(folder / "model.gguf")
    model = api.llama_model_load_from_file(file, api.llama_model_default_params())
    batch = api.llama_batch_init(shapes.CONTEXT, 0, 1)

    @functools.cache
    def context_for(streams: int) -> Any:
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = shapes.CONTEXT, streams
        settings.n_threads = settings.n_threads_batch = THREADS
        return api.llama_init_from_model(model, settings)

    def run(prompts: list[list[int]]) -> list[float]:
        context, times, read = context_for(len(prompts)), [0.0], 0
        api.llama_memory_clear(api.llama_get_memory(context), True)
        for step in range(NEW_TOKENS + 1):
            feeds = [[prompt[0] + step] if step else prompt for prompt in prompts]
            batch.n_tokens = len(feeds) * len(feeds[0])
            for i, (stream, at) in enumerate(np.ndindex(len(feeds), len(feeds[0]))):
                batch.token[i], batch.pos[i] = feeds[stream][at], read + at
                batch.n_seq_id[i], batch.seq_id[i][0] = 1, stream
                batch.logits[i] = at + 1 == len(feeds[0])
            read += len(feeds[0])
            start = time.perf_counter()
            if api.llama_decode(context, batch) != 0:
                raise RuntimeError("llama_decode failed")
            api.llama_synchronize(context)
            times.append(times[-1] + time.perf_counter() - start)
        return times

    return run


ENGINES = {
    "`LanguageModel`": _language_model,
    "`model.generate`": _transformers,
    "llama.cpp": _llama_cpp,
}


def _steps(engine: str, folder: Path) -> list[Step]:
    """One for each of `COLUMNS`. The last reports on the run of the one before."""
    run, random = ENGINES[engine](folder), np.random.default_rng(0)
    times: list[float] = []

    def reading(streams: int, length: int) -> float:
        times[:] = run(random.integers(10, 30000, (streams, length)).tolist())
        return times[1] - times[0]

    def decoding(streams: int = 0) -> float:
        if streams:
            reading(streams, 8)
        return times[-1] - times[1]

    reading(1, 8)
    own = functools.partial(Step, times_itself=True)
    return [
        own(functools.partial(decoding, 1), NEW_TOKENS),
        own(functools.partial(decoding, 8), 8 * NEW_TOKENS),
        own(functools.partial(reading, 1, 512), 512),
        own(functools.partial(reading, 1, 2048), 2048),
        own(decoding, NEW_TOKENS),
    ]


def against_llama_cpp() -> str:
    lines = []
    for (name, shape), for_generate in zip(shapes.SHAPES.items(), GENERATE_TARGETS, strict=True):
        with tempfile.TemporaryDirectory() as folder:
            shapes.write(shape, Path(folder))
            builders = {each: functools.partial(_steps, each, Path(folder)) for each in ENGINES}
            times = race(builders, rounds=3)
        peer = [timing.seconds for timing in times.pop("llama.cpp")]
        lines.append([name, "llama.cpp", *(f"{1 / seconds:.3g}" for seconds in peer)])
        for (engine, own), targets in zip(times.items(), (TARGETS, [for_generate]), strict=True):
            gains = [theirs / ours.seconds for ours, theirs in zip(own, peer, strict=True)]
            for column, gain, target in zip(COLUMNS, gains, targets, strict=False):
                print(f"{name}, {engine}, {column}: {ratio(gain, target)}")
            cells = (f"{1 / t.seconds:.4g} ({ratio(g)})" for t, g in zip(own, gains, strict=True))
            lines.append(["", engine, *cells])
    used = versions("llama-cpp-python", "transformers")
    return f"{table(['Shape', 'Tokens a second', *COLUMNS], lines)}\n\n{used}"


def same_gguf_file() -> str:
    """Both engines read one Q4_K_M file, at Llama-3.2-1B's shape."""
    with tempfile.TemporaryDirectory() as scratch:
        floats, folder = Path(scratch, "float"), Path(scratch, "packed")
        shapes.write_floats(shapes.SHAPES["Llama-3.2-1B"], floats)
        arguments = [str(floats), str(folder / "model.gguf"), "--layout", "gguf", "--method", "fit"]
        subprocess.run([sys.executable, "-m", "packmul", "quantize", *arguments], check=True)
        engines = ("`LanguageModel`", "llama.cpp")
        times = race({each: functools.partial(_steps, each, folder) for each in engines}, rounds=3)
    ours, theirs = ([timing.seconds for timing in times[each]] for each in engines)
    gains = (ratio(b / a, 1) for a, b in zip(ours, theirs, strict=True))
    lines = [
        ["llama.cpp", *(f"{1 / seconds:.3g}" for seconds in theirs)],
        [engines[0], *(f"{1 / each:.3g}, {gain}" for each, gain in zip(ours, gains, strict=True))],
    ]
    return f"{table(['Tokens a second', *COLUMNS], lines)}\n\n{versions('llama-cpp-python')}"


_PEER_SCRIPT = """import sys, llama_cpp
model = llama_cpp.Llama(sys.argv[1], n_ctx=512, n_threads=int(sys.argv[2]), verbose=False)
print(next(model.generate(list(range(100, 136)), temp=0)), flush=True)"""


def _launch(command: list[Any]) -> tuple[float, int]:
    """The seconds until its first output, and its peak of resident bytes."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as process:
        assert process.stdout is not None
        process.stdout.read(1)
        seconds, peak = time.perf_counter() - start, 0
        # `getrusage` would count what this process held when it forked.
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2]
            peak = int(status.split()[0]) << 10 if status else peak
            time.sleep(0.01)
    if process.returncode != 0:
        raise RuntimeError(f"{command} failed")
    return seconds, peak


def _rate(model: packmul.LanguageModel, threads: int) -> float:
    packmul.set_num_threads(threads)
    times = [time.perf_counter() for _ in model.stream([100], ignore_eos=True)]
    packmul.set_num_threads(0)
    return (len(times) - 1) / (times[-1] - times[0])


def starting_and_sharing() -> str:
    program = [sys.executable, "-m", "packmul"]
    with tempfile.TemporaryDirectory() as work:
        packed = Path(work, "packed")
        subprocess.run([*program, "quantize", SMOLLM, packed], check=True, capture_output=True)
        shapes.write(shapes.SHAPES["SmolLM2-135M"], Path(work))
        commands: list[list[Any]] = [
            [*program, "generate", packed, "--prompt", "Why is the sky blue?"],
            [sys.executable, "-c", _PEER_SCRIPT, f"{work}/model.gguf", str(THREADS)],
        ]
        ours, peer = zip(*([_launch(each) for each in commands] for _ in range(7)), strict=True)
        weights = (packed / "model.safetensors").stat().st_size
        model = packmul.LanguageModel(packed)

    shares = []
    for _ in range(5):
        alone = _rate(model, 1)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
            os.sched_setaffinity(other.pid, [min(os.sched_getaffinity(0))])
            shares.append(_rate(model, THREADS) / alone)
            other.kill()
    first, theirs = (statistics.median(seconds for seconds, _ in runs) for runs in (ours, peer))
    peak, share = max(peak for _, peak in ours), statistics.median(shares)
    print(f"First token: {ratio(theirs / first, 0.5)}; a busy core: {ratio(share, 0.7)}")
    print(f"Beyond the weights: {(peak - weights) / 1e6:.0f} MB (150 and the cache)")
    lines = [
        ["From starting `packmul generate` to its first token", f"{first:.2f} s"],
        ["The same for a llama-cpp-python script, with no tokenizer to load", f"{theirs:.2f} s"],
        [f"Peak memory, for {weights / 1e6:.0f} MB of weights", f"{peak / 1e6:.0f} MB"],
        ["Decoding with another program on one core, against one thread alone", ratio(share)],
    ]
    return table(["", "Measured"], lines)
