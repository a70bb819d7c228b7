"""`packmul inspect`."""

import argparse
import json
import math
from collections import Counter
from typing import Any

from packmul._cli.failures import about
from packmul._cli.text import printable, size, table
from packmul._files import slabs
from packmul._files.checkpoint import Checkpoint, open_checkpoint
from packmul._files.sources import resolve
from packmul._files.weight import Weight


def run(arguments: argparse.Namespace) -> None:
    folder = resolve(arguments.model, arguments.revision)
    with about(folder):
        _, checkpoint = open_checkpoint(folder)
        tensors = [_describe(checkpoint, weight) for weight in checkpoint.weights]
    parameters = sum(math.prod(tensor["shape"]) for tensor in tensors)
    summary = {
        "model_type": checkpoint.architecture.model_type,
        "layout": checkpoint.tool,
        "format_version": (checkpoint.settings or {}).get("format_version"),
        "parameters": parameters,
        "bytes": checkpoint.nbytes,
        "bits_per_weight": 8 * checkpoint.nbytes / max(parameters, 1),
        "formats": dict(Counter(tensor["format"] for tensor in tensors)),
        "tensors": tensors,
    }
    print(json.dumps(summary, indent=2) if arguments.json else _as_text(summary))


def _describe(checkpoint: Checkpoint, weight: Weight) -> dict[str, Any]:
    # Loading a packed weight is also what checks it.
    q, sliced = None, weight.sliced_shape()
    for slab in slabs.cut(sliced) if weight.packed else ():
        q = weight.load(slab)
    return {
        "name": weight.name,
        "shape": list(sliced or q.shape if q else weight.shape),
        "format": q.format if q else (weight.decoded_from or str(weight.dtype)).lower(),
        "group_size": q.group_size if q else None,
        "double_quant": q.double_quant if q else False,
        "bytes": checkpoint.stored_bytes(weight),
    }


def _as_text(summary: dict[str, Any]) -> str:
    rows = [["tensor", "shape", "format", "group", "size", "bits"]]
    rows += [
        [
            tensor["name"],
            " x ".join(map(str, tensor["shape"])),
            tensor["format"] + " (double_quant)" * tensor["double_quant"],
            str(tensor["group_size"] or ""),
            size(tensor["bytes"]),
            f"{8 * tensor['bytes'] / max(math.prod(tensor['shape']), 1):.2f}",
        ]
        for tensor in summary["tensors"]
    ]
    version = f" version {summary['format_version']}" if summary["format_version"] else ""
    formats = ", ".join(f"{count} {name}" for name, count in summary["formats"].items())
    return (
        f"{table(rows)}\n\n"
        f"{printable(summary['model_type'])}, {summary['layout']} layout{version}: {formats}\n"
        f"{summary['parameters']:,} parameters in {size(summary['bytes'])}, "
        f"{summary['bits_per_weight']:.2f} bits each"
    )
