"""The CPU's benchmarks. With no arguments it runs them all. Each prints a table, and keeps it and
any plot in build/bench/.

Targets live here, in brackets beside what is measured. A missed one is marked, and is not a
failure: times on a shared machine move too much for that.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import calibration
import decoding
import grouped
import harness
import in_jax
import matches
import models
import other_models
import packmul
import quality
import quantizing
import serving
import size
import training

RESULTS = Path(__file__).parents[1] / "build" / "bench"

SUITES: dict[str, Callable[[], str]] = {
    "layers": matches.against_peers,
    "shapes": lambda: matches.other_shapes((14336, 4096), (4096, 14336)),
    "small": lambda: matches.other_shapes((576, 1536)),
    "formats": matches.every_format,
    "slower-formats": matches.against_affine4,
    "nested": matches.double_quantization,
    "gguf": matches.gguf_types,
    "act-order": matches.act_order,
    "gguf-model": decoding.same_gguf_file,
    "isas": matches.instruction_sets,
    "rows": lambda: matches.by_rows(RESULTS / "speed.svg"),
    "overheads": matches.overheads,
    "decoding": decoding.against_llama_cpp,
    "starting": decoding.starting_and_sharing,
    "speculation": serving.speculation,
    "draft": serving.with_a_draft,
    "serving": serving.against_llama_server,
    "serving-memory": serving.memory,
    "generate": models.generate,
    "perplexity": models.perplexity,
    "quantize": quantizing.against_peers,
    "grouped": grouped.against_torch,
    "jax": in_jax.against_ragged_dot,
    "lora": training.lora,
    "size": size.large_checkpoints,
    "search-errors": quality.weight_errors,
    "search-speed": quantizing.searching,
    "search-formats": quality.every_format,
    "quality": quality.real_models,
    "calibration": lambda: calibration.against_llama_cpp(RESULTS / "quality.svg"),
    "other-models": other_models.calibrated,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}")
    names = parser.parse_args().suites or list(SUITES)
    if unknown := set(names) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()}")
    machine = f"{harness.cpu_name()}, {harness.THREADS} threads, {packmul.available_isas()[0]}"
    RESULTS.mkdir(parents=True, exist_ok=True)
    for name in names:
        text = f"{SUITES[name]()}\n\n<sub>{machine}</sub>"
        print(f"\n{text}\n", flush=True)
        (RESULTS / f"{name}.md").write_text(f"{text}\n")


if __name__ == "__main__":
    main()
