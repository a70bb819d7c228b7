"""Memory and time on large synthetic checkpoints. This needs Linux, and 40 GB of disk."""

import json
import math
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import ml_dtypes
import numpy as np
import tokenizers
import transformers
from safetensors.numpy import save_file

from report import table

# Mixtral-8x7B's layers, whose experts are many times its largest tensor once they are fused.
HIDDEN, INNER, EXPERTS, VOCABULARY = 4096, 14336, 8, 32000
LARGEST = 2 * VOCABULARY * HIDDEN
ALLOWANCE = 1e9 + 2 * LARGEST
# With methods that are quick, since a search needs no more memory.
OTHER_LAYOUTS = {
    "gguf": ("q4_0", "ggml"),
    "gptq": ("int4", "absmax"),
    "compressed-tensors": ("int4", "absmax"),
}


def _layer(index: int) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {
        **{f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qo"},
        **{f"self_attn.{name}_proj": (HIDDEN // 4, HIDDEN) for name in "kv"},
        **{f"{name}_layernorm": (HIDDEN,) for name in ("input", "post_attention")},
        "block_sparse_moe.gate": (EXPERTS, HIDDEN),
    }
    for expert in range(EXPERTS):
        for name, shape in (
            ("w1", (INNER, HIDDEN)),
            ("w2", (HIDDEN, INNER)),
            ("w3", (INNER, HIDDEN)),
        ):
            shapes[f"block_sparse_moe.experts.{expert}.{name}"] = shape
    return {f"model.layers.{index}.{name}": shape for name, shape in shapes.items()}


def _write_tokenizer(folder: Path) -> None:
    """A GGUF file must have one."""
    tokens = [*tokenizers.pre_tokenizers.ByteLevel.alphabet(), "at"]
    model = tokenizers.models.BPE({token: i for i, token in enumerate(tokens)}, [("a", "t")])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(folder / "tokenizer.json"))


def _write(folder: Path, layers: int) -> None:
    folder.mkdir()
    noise = np.random.default_rng(0).standard_normal(1_000_003, np.float32) * 0.02
    values = np.resize(noise.astype(ml_dtypes.bfloat16), LARGEST // 2)
    ends: dict[str, tuple[int, ...]] = {"model.norm": (HIDDEN,)}
    ends |= dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCABULARY, HIDDEN))
    index: dict[str, str] = {}
    for i, shapes in enumerate([ends, *map(_layer, range(layers))]):
        tensors = {
            f"{name}.weight": values[: math.prod(s)].reshape(s) for name, s in shapes.items()
        }
        file = f"model-{i + 1:05}-of-{layers + 1:05}.safetensors"
        save_file(tensors, folder / file, {"format": "pt"})
        index |= dict.fromkeys(tensors, file)
    config = transformers.MixtralConfig(num_hidden_layers=layers, dtype="bfloat16")
    config.save_pretrained(folder)
    _write_tokenizer(folder)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": index})
    )


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))


def _watch(arguments: Sequence[object]) -> tuple[float, int]:
    """Seconds, and the peak of anonymous memory, which is sampled every 10 ms."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL
    ) as child:
        while child.poll() is None:
            found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text())
            peak = max(peak, int(found[1]) << 10 if found else 0)
            time.sleep(0.01)
    if child.returncode:
        raise RuntimeError(f"{arguments} failed")
    return time.perf_counter() - start, peak


def _measure(folder: Path, layers: int) -> tuple[int, dict[str, tuple[float, int, float]]]:
    """The size, and for each job its seconds, its peak and its limit."""
    source, ours = folder / "float", folder / "packmul"
    _write(source, layers)
    results = {}

    def command(name: str, *arguments: object) -> None:
        results[name] = *_watch(["-m", "packmul", *arguments]), ALLOWANCE

    def load(name: str, model: Path, packed: Path) -> None:
        program = "import packmul, sys; packmul.from_pretrained(sys.argv[1])"
        results[name] = *_watch(["-c", program, model]), ALLOWANCE + _size(packed)

    command("`quantize --method mlx`", "quantize", source, ours, "--method", "mlx")
    command("`inspect`", "inspect", ours)
    load("`from_pretrained`, float", source, ours)
    load("`from_pretrained`, packed", ours, ours)
    with tempfile.TemporaryDirectory(dir=folder) as made:
        command("`convert --layout mlx`", "convert", ours, f"{made}/mlx", "--layout", "mlx")
    for layout, (format, method) in OTHER_LAYOUTS.items():
        with tempfile.TemporaryDirectory(dir=folder) as made:
            theirs, back = Path(made, f"model.{layout}"), Path(made, "back")
            options = "--layout", layout, "--format", format, "--method", method
            command(f"`quantize`, {layout}", "quantize", source, theirs, *options)
            command(f"`inspect`, {layout}", "inspect", theirs)
            command(f"`convert` from {layout}", "convert", theirs, back, "--layout", "packmul")
            load(f"`from_pretrained`, {layout}", theirs, back)
    size = _size(source)
    shutil.rmtree(source)
    shutil.rmtree(ours)
    return size, results


def large_checkpoints() -> str:
    with tempfile.TemporaryDirectory() as folder:
        (small, few), (large, many) = (_measure(Path(folder), layers) for layers in (2, 6))
    lines = []
    for name, (seconds, peak, limit) in many.items():
        memory = f"{peak / 1e9:.2f} ({limit / 1e9:.2f})"
        rates = (f"{s / size * 1e9:.1f}" for s, size in ((few[name][0], small), (seconds, large)))
        lines.append([name, memory if peak < limit else f"**{memory}**", *rates])
    rate = "Seconds for each GB of {:.1f}"
    return table(
        [
            "",
            f"Peak GB at {large / 1e9:.1f} GB (limit)",
            *(rate.format(s / 1e9) for s in (small, large)),
        ],
        lines,
    )
