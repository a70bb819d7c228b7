"""`packmul selftest`: check and time every back end here, for a bug report."""

import argparse
import importlib.metadata
import importlib.util
import platform
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import packmul

_PACKAGES = ("packmul", "numpy", "torch", "transformers", "peft")
_TIMED_SIDE = 4096


@dataclass(frozen=True)
class Backend:
    title: str
    isa: str | None = None
    device: str = "cpu"
    dtypes: tuple[str, ...] = ("float32",)

    def put(self, array: NDArray[Any], dtype: str | None = None) -> Any:
        if self.device == "cpu":
            return array
        import torch

        tensor = torch.from_numpy(array)
        return tensor.to(self.device, getattr(torch, dtype) if dtype else tensor.dtype)

    def get(self, array: Any) -> NDArray[Any]:
        """This also waits for it."""
        return np.asarray(array if self.device == "cpu" else array.float().cpu().numpy())


def backends() -> Iterator[Backend]:
    for isa in packmul.available_isas():
        yield Backend(f"cpu, {isa}, {packmul.get_num_threads()} threads", isa)
    if importlib.util.find_spec("torch") is None:
        return
    import torch

    halves = ("bfloat16", "float16", "float32")
    if torch.cuda.is_available() and not torch.version.hip:
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            title = (
                f"cuda:{index}, {gpu.name}, sm_{gpu.major}{gpu.minor}, CUDA {torch.version.cuda}"
            )
            yield Backend(title, device=f"cuda:{index}", dtypes=halves)
    if torch.mps.is_available():
        yield Backend("metal", device="mps", dtypes=halves)


def checks(backend: Backend, format: str) -> Iterator[tuple[str, Callable[[], Any], Any, float]]:
    """Each is a name, what to run, what it should give, and by what share of that it may miss."""
    random = np.random.default_rng(0)
    w = random.standard_normal((2, 40, 192), np.float32)
    stack, q = packmul.quantize(w, format), packmul.quantize(w[0], format)
    experts, table = packmul.dequantize(stack), packmul.dequantize(q)
    put, ids = backend.put, np.array([39, 0, 7])

    def there(tensor: packmul.QuantizedTensor) -> packmul.QuantizedTensor:
        return tensor.to(backend.device)

    yield "quantize", lambda: packmul.quantize(put(w), format).codes(), stack.codes(), 0
    yield "dequantize", lambda: packmul.dequantize(there(q)), table, 1e-6
    yield "embedding", lambda: packmul.embedding(put(ids), there(q)), table[ids], 1e-6

    def products(dtype: str, rows: int) -> Iterator[tuple[str, Callable[[], Any], Any, float]]:
        x = backend.get(put(random.standard_normal((rows, 192), np.float32), dtype))
        y, share = x[:, :40].copy(), 1e-5 if dtype == "float32" else 1e-2
        name = f"of {rows} x {dtype}"
        yield f"linear {name}", lambda: packmul.linear(put(x, dtype), there(q)), x @ table.T, share
        yield f"matmul {name}", lambda: packmul.matmul(put(y, dtype), there(q)), y @ table, share
        grouped = np.concatenate([x[:1] @ experts[0].T, x[1:] @ experts[1].T])
        sizes = [1, rows - 1]
        yield (
            f"gmm {name}",
            lambda: packmul.gmm(put(x, dtype), there(stack), sizes, True),
            grouped,
            share,
        )
        if backend.isa:
            yield (
                f"fast linear {name}",
                lambda: packmul.linear(x, q, None, "fast"),
                x @ table.T,
                3e-2,
            )

    for dtype in backend.dtypes:
        for rows in (1, 200):
            yield from products(dtype, rows)


def failures(backend: Backend, format: str) -> Iterator[str]:
    for name, call, expected, share in checks(backend, format):
        try:
            error = np.linalg.norm(backend.get(call()) - expected.astype(np.float64))
        except (RuntimeError, ValueError) as raised:
            yield f"{format}, {name}: {raised}"
            continue
        if not error <= share * np.linalg.norm(expected):
            yield f"{format}, {name}: a relative error of {error / np.linalg.norm(expected):.2g}"


def timings(backend: Backend, format: str) -> Iterator[str]:
    w = np.random.default_rng(0).standard_normal((_TIMED_SIDE, _TIMED_SIDE), np.float32)
    q = packmul.quantize(w.astype(np.float16), format).to(backend.device)
    for rows in (1, 16, 256):
        x = backend.put(w[:rows], backend.dtypes[0])
        backend.get(packmul.linear(x, q, precision="fast"))
        calls, seconds = 1, 0.0
        while seconds < 0.05:
            calls, start = calls * 2, time.perf_counter()
            backend.get([packmul.linear(x, q, precision="fast") for _ in range(calls)][-1][0, :1])
            seconds = time.perf_counter() - start
        kernel = packmul.plan(q, rows, "fast", dtype=backend.dtypes[0]).kernel
        yield f"{rows} x {backend.dtypes[0]}: {seconds / calls * 1e3:.3f} ms ({kernel})"


def _version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {package}"


def run(arguments: argparse.Namespace) -> None:
    formats = arguments.format or ["affine4", "nf4", "mxfp4"]
    formats = packmul.formats() if "all" in formats else formats
    print(", ".join(map(_version, _PACKAGES)))
    print(f"Python {platform.python_version()} on {platform.platform()}")
    failed = []
    try:
        for backend in backends():
            print(f"\n{backend.title}", flush=True)
            packmul.set_isa(backend.isa)
            found = [line for format in formats for line in failures(backend, format)]
            for line in found:
                print(f"  FAILED {line}")
            if found:
                failed.append(backend.title)
                continue
            print(f"  right for {', '.join(formats)}")
            print(f"  a {_TIMED_SIDE} x {_TIMED_SIDE} {formats[0]} layer, from cache, times")
            for line in timings(backend, formats[0]):
                print(f"    {line}", flush=True)
    finally:
        packmul.set_isa(None)
    if failed:
        raise ValueError(f"the self-test failed on {'; '.join(failed)}")
