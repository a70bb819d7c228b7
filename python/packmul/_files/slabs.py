"""Working through a large weight in slabs along its first axis, so that memory stays bounded.

A slab is a slice, and None stands for the whole weight. The result is the same either way, but
for the last bit of the `tensor_range` that a stack of nvfp4 experts records.
"""

import contextlib
import json
import math
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from packmul import _core
from packmul._arrays import Array, as_numpy
from packmul._files.dialects import Entry
from packmul._files.store import Store
from packmul._functions import quantize
from packmul._recipe import Choice
from packmul._tensor import QuantizedTensor

Slab: TypeAlias = slice | None
Tensors: TypeAlias = dict[str, NDArray[Any]]

SLAB_ELEMENTS = 1 << 25
_PANEL = 16  # rows that are packed together

# The endings of the names of tensors that describe a whole weight, in any layout.
_RECORDS = (".spec", "bitsandbytes__nf4", "bitsandbytes__fp4")
_CONSTANTS = (".tensor_scale", ".tensor_range", ".table", ".quant_map")


def cut(shape: Sequence[int]) -> list[Slab]:
    if len(shape) not in (2, 3) or math.prod(shape) <= SLAB_ELEMENTS:
        return [None]
    unit = _PANEL if len(shape) == 2 else 1
    if unit * math.prod(shape[1:]) % 8:  # slabs would share bytes
        return [None]
    step = unit * max(1, SLAB_ELEMENTS // (unit * math.prod(shape[1:])))
    return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]


def label(name: str, slab: Slab) -> str:
    """For messages, whose indices count from the slab's start."""
    return name if slab is None else f"{name}[{slab.start}:{slab.stop}]"


def can_quantize(choice: Choice, shape: Sequence[int]) -> bool:
    """Whether slabs would get the codes that they get as part of the whole."""
    group_size = choice.group_size or _core.find_format(choice.format).default_group_size
    return not (
        choice.double_quant
        or (choice.format == "nvfp4" and choice.tensor_scale is None)
        or (choice.axis is None and (group_size < 0 or shape[-1] % group_size))
        or (len(shape) == 2 and (choice.method or "").lower() == "search")
    )


def prepared(
    choice: Choice, shape: Sequence[int], load: Callable[[Slab], Array]
) -> tuple[Choice, list[Slab]]:
    """How to quantize a float weight. A stack's tensor scale is found in a pass of its own."""
    slabs = cut(shape)
    if len(slabs) > 1 and len(shape) == 3 and choice.format == "nvfp4" and not choice.tensor_scale:
        peaks = np.array([np.abs(as_numpy(load(slab), "")).max() for slab in slabs], np.float32)
        scale = quantize(peaks, "nvfp4").to_tensors()["weight.tensor_scale"]
        choice = replace(choice, tensor_scale=float(scale[0]))
    return choice, slabs if can_quantize(choice, shape) else [None]


def concatenate(pieces: Iterable[QuantizedTensor], slabs: Sequence[Slab]) -> QuantizedTensor:
    last = slabs[-1]
    if last is None:
        return next(iter(pieces))
    return QuantizedTensor(*_core.concatenate((q._handle() for q in pieces), last.stop))


def spool(pieces: Iterable[Tensors], slabs: Sequence[Slab], folder: Path) -> Tensors:
    """Joins the exported tensors of slabs, in files of `folder` that vanish with the result."""
    last = slabs[-1]
    if last is None:
        return next(iter(pieces))
    joined: Tensors = {}
    files: dict[str, tuple[IO[bytes], np.dtype[Any], tuple[int, ...]]] = {}
    with contextlib.ExitStack() as stack:
        for piece in pieces:
            for name, tensor in piece.items():
                if name.endswith(_RECORDS):
                    joined[name] = _with_length(tensor, last.stop)
                elif name.endswith(_CONSTANTS):
                    joined[name] = tensor
                else:
                    if name not in files:
                        file = stack.enter_context(tempfile.TemporaryFile(dir=folder))
                        files[name] = file, tensor.dtype, tensor.shape[1:]
                    files[name][0].write(np.ascontiguousarray(tensor).view(np.uint8).data)
        for name, (filled, dtype, shape) in files.items():
            filled.flush()
            joined[name] = np.asarray(np.memmap(filled, dtype, "r")).reshape(-1, *shape)
    return joined


def _with_length(record: NDArray[Any], length: int) -> NDArray[Any]:
    fields = json.loads(record.tobytes())
    fields["shape"][0] = length
    return np.frombuffer(json.dumps(fields).encode(), np.uint8)


class StoredSlabs:
    """Reads some rows, or some experts, of a packed weight and none of the others.

    `shape` is the weight's if that can be done, and otherwise empty, as it is for a damaged weight.
    """

    def __init__(self, store: Store, entry: Entry) -> None:
        self._store, self._entry = store, entry
        self.shape: tuple[int, ...] = ()
        self._lengths: Mapping[str, float] = {}  # of each tensor's first axis, for each index
        self.independent = True  # slabs share no second-level scales, and start on groups
        with contextlib.suppress(KeyError, IndexError, TypeError, ValueError):
            shape = self._ours() if entry.layout == "packmul" else self._theirs()
            if len(shape) > 1 and all(
                length % 1 == 0 and self._stored(name)[0] == length * shape[0]
                for name, length in self._lengths.items()
            ):
                self.shape = shape

    def read(self, slab: slice) -> Tensors:
        if not self.shape:
            raise ValueError("its rows or experts share bytes or scales, so it can't be split")
        tensors = {}
        for name, key in self._entry.keys.items():
            length = int(self._lengths.get(name, 0))
            part = slice(slab.start * length, slab.stop * length) if length else None
            tensors[name] = self._store.read(key, part)
        if "weight.spec" in tensors:
            tensors["weight.spec"] = _with_length(tensors["weight.spec"], slab.stop - slab.start)
        return tensors

    def _stored(self, name: str) -> tuple[int, ...]:
        return self._store.tensors[self._entry.keys[name]].shape

    def _ours(self) -> tuple[int, ...]:
        text = self._store.read(self._entry.keys["weight.spec"]).tobytes().decode()
        spec = _core.Spec(text)
        elements = math.prod(spec.shape[1:])
        flat = spec.axis is None
        groups = (
            elements / spec.group_size if flat else math.prod(self._stored("weight.scales")[1:])
        )
        lengths = {
            "weight": elements * _core.find_format(spec.format).bits / 8,
            "weight.scales": groups if flat else 1,
            "weight.offsets": groups if flat else 1,
            "weight.nested_scales": groups / json.loads(text).get("nested_group_size", 1),
        }
        self._lengths = {name: n for name, n in lengths.items() if name in self._entry.keys}
        self.independent = not (spec.double_quant or (flat and spec.shape[-1] % spec.group_size))
        return () if spec.axis == 0 else tuple(spec.shape)

    def _theirs(self) -> tuple[int, ...]:
        """The others keep the first axis as every tensor's, but bitsandbytes flattens."""
        if self._entry.layout == "bitsandbytes":
            return ()
        self._lengths = {name: 1 for name in self._entry.keys if name != "global_scale"}
        *leading, groups = self._stored("scales")
        return *leading, groups * int(self._entry.options.get("group_size", 32))
