"""Experts as files hold them, one by one or by projection, and as models do: fused and 3-D."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packmul import _rows
from packmul._files.architecture import Architecture, module_of
from packmul._files.weight import MIXED, Weight, naming
from packmul._tensor import QuantizedTensor

_SINGLE = re.compile(r"(.*)\.experts\.(\d+)\.(gate_proj|up_proj|down_proj|w1|w2|w3)\.(weight)")
_STACK = re.compile(r"(.*)\.(?:switch_mlp|experts)\.()(gate_proj|up_proj|down_proj)\.(weight|bias)")
_MIXTRAL = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_NAMED_AS_MIXTRAL = {"mixtral", "minimax", "minimax_m2", "phimoe"}
_GRANITE = {
    ".block_sparse_moe.input_linear.weight": ".block_sparse_moe.experts.gate_up_proj",
    ".block_sparse_moe.output_linear.weight": ".block_sparse_moe.experts.down_proj",
}
_ARIA = {
    ".experts.fc1.weight": ".experts.gate_up_proj",
    ".experts.fc2.weight": ".experts.down_proj",
}
# Stacks that have other names in files than in models.
_STORED_NAMES = {
    **dict.fromkeys(("granitemoe", "granitemoeshared", "granitemoehybrid"), _GRANITE),
    **dict.fromkeys(("aria", "aria_text"), _ARIA),
}


def as_in_models(weights: Sequence[Weight], architecture: Architecture) -> list[Weight]:
    """The same weights, with each block's experts as `gate_up_proj` and `down_proj`."""
    for kind in architecture.model_types & _STORED_NAMES.keys():
        for stored, own in _STORED_NAMES[kind].items():
            weights = [replace(w, name=w.name.replace(stored, own)) for w in weights]
    if architecture.model_types & {"qwen3_vl_moe", "qwen3_vl_moe_text"}:
        # Its files come either way round.
        turned = {module_of(up.name) for up, down in _pairs(weights) if _is_turned(up, down)}
        weights = [w.transposed() if module_of(w.name) in turned else w for w in weights]
    return list(_fuse(weights, architecture))


def misfits(weights: Sequence[Weight], architecture: Architecture) -> set[str]:
    """The float stacks whose inputs are not known to lie where the model is taken to have them.

    A square stack can't tell by its own shape, but a block's two are never both square.
    """

    def shape_of(stack: Weight) -> tuple[int, ...]:
        shape = stack.logical_shape()[1:]
        return shape[::-1] if architecture.transposes_experts and not stack.packed else shape

    stacks = {w.name for w in weights if not w.packed and architecture.is_experts(w.name)}
    widths = [architecture.text_config.get(key) for key in ("hidden_size", "moe_latent_size")]
    for up, down in _pairs(weights):
        if up.name in stacks or down.name in stacks:
            first, second = shape_of(up), shape_of(down)
            gated = up.name.endswith(".gate_up_proj")
            fits = len(second) == 2 and first == (second[1] * (1 + gated), second[0])
            if fits and (gated or second[0] in widths):
                stacks -= {up.name, down.name}
    return stacks


def _pairs(weights: Sequence[Weight]) -> Iterator[tuple[Weight, Weight]]:
    named = {weight.name: weight for weight in weights}
    for name, up in named.items():
        down = named.get(f"{module_of(name)}.down_proj")
        if down and name.endswith((".experts.gate_up_proj", ".experts.up_proj")):
            yield up, down


def _is_turned(up: Weight, down: Weight) -> bool:
    return len(down.shape) == 3 and up.shape[1:] == (down.shape[2], 2 * down.shape[1])


def _fuse(weights: Sequence[Weight], architecture: Architecture) -> Iterator[Weight]:
    blocks: dict[tuple[str, str], dict[str, dict[str, Weight]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    for weight in weights:
        found = _SINGLE.fullmatch(weight.name) or _STACK.fullmatch(weight.name)
        if found and not architecture.is_rearranged(weight.name):
            block, index, projection, kind = found.groups()
            blocks[block, "_bias" * (kind == "bias")][_MIXTRAL.get(projection, projection)][
                index
            ] = weight
        else:
            yield weight
    for (block, suffix), projections in blocks.items():
        gated = "gate_proj" in projections
        first = ("gate_up_proj", ["gate_proj", "up_proj"]) if gated else ("up_proj", ["up_proj"])
        count = max(map(len, projections.values()))
        some = next(piece for pieces in projections.values() for piece in pieces.values())
        for name, sources in (first, ("down_proj", ["down_proj"])):
            indices = map(str, range(count)) if _SINGLE.fullmatch(some.name) else [""]
            wanted = [(index, source) for index in indices for source in sources]
            for index, source in wanted:
                if index not in projections[source]:
                    raise ValueError(f"{_name_like(some.name, index, source)} is missing")
            pieces = [projections[source][index] for index, source in wanted]
            yield _fused(f"{block}.experts.{name}{suffix}", pieces, len(sources), architecture)


def _name_like(name: str, index: str, projection: str) -> str:
    """What the files that have the piece `name` would call another."""
    *path, own, kind = name.split(".")
    if own in _MIXTRAL:
        projection = next(key for key in _MIXTRAL if _MIXTRAL[key] == projection)
    return ".".join([*path[:-1], index or path[-1], projection, kind])


def _fused(
    name: str, pieces: Sequence[Weight], per_expert: int, architecture: Architecture
) -> Weight:
    """`pieces` go expert by expert, gate before up, unless each is already a stack."""
    if len({piece.scheme for piece in pieces}) > 1:
        pieces = [piece.in_float32(MIXED) for piece in pieces]
    first = pieces[0]
    if any((piece.shape, piece.dtype) != (first.shape, first.dtype) for piece in pieces):
        raise ValueError(f"{name}: the experts' tensors differ in shape or type")
    stacked = not _SINGLE.fullmatch(first.name)
    if first.packed and stacked and per_expert == 1:
        return replace(first, name=name)
    fusion = _Fusion(name, pieces, per_expert, stacked, architecture)
    keys = tuple(key for piece in pieces for key in piece.keys)
    if first.packed:
        return Weight(name, keys, fusion.load_packed, sliced_shape=fusion.sliced_shape)
    decoded_from = next((piece.decoded_from for piece in pieces if piece.decoded_from), None)
    if len(first.shape) != 2 + stacked - name.endswith("_bias"):
        raise ValueError(f"{first.name} has shape {first.shape}, which is not an expert's")
    outputs, *inputs = first.shape[stacked:]
    shape = (per_expert * outputs, *inputs)[:: -1 if architecture.transposes_experts else 1]
    shape = (fusion.count, *shape)
    return Weight(
        name, keys, fusion.load_floats, shape, first.dtype, True, decoded_from=decoded_from
    )


@dataclass(frozen=True)
class _Fusion:
    """Reads an expert at a time, so that only the result is ever held whole.

    gpt-oss interleaves the outputs of gate and up, and has biases.
    """

    name: str
    pieces: Sequence[Weight]
    per_expert: int
    stacked: bool
    architecture: Architecture

    @functools.cached_property
    def count(self) -> int:
        if not self.stacked:
            return len(self.pieces) // self.per_expert
        first, *others = (piece.logical_shape() for piece in self.pieces)
        if any(shape != first for shape in others):
            raise ValueError(f"{self.name}: the experts' tensors differ in shape")
        return first[0]

    def sliced_shape(self) -> tuple[int, ...]:
        first = self.pieces[0]
        shape = first.sliced_shape() if self.stacked else first.logical_shape()
        if len(shape) != 2 + self.stacked:
            return ()
        return self.count, self.per_expert * shape[-2], shape[-1]

    def load_packed(self, part: slice | None = None) -> QuantizedTensor:
        chosen = range(self.count)[part or slice(None)]
        with naming(self.name):
            return _rows.stack(map(self._packed, chosen), len(chosen))

    def load_floats(self, part: slice | None = None) -> NDArray[Any]:
        chosen, first = range(self.count)[part or slice(None)], self.pieces[0]
        outputs, *inputs = first.shape[self.stacked :]
        axis = 1 if self.architecture.is_gpt_oss else 0
        joined = np.empty((len(chosen), self.per_expert * outputs, *inputs), first.dtype)
        for matrix, expert in zip(joined, chosen, strict=True):
            halves = [half[0] if self.stacked else half for half in self._halves(expert)]
            matrix[...] = np.stack(halves, axis).reshape(matrix.shape)
        return joined.mT if inputs and self.architecture.transposes_experts else joined

    def _halves(self, expert: int) -> list[Any]:
        if self.stacked:
            return [piece.load(slice(expert, expert + 1)) for piece in self.pieces]
        start = expert * self.per_expert
        return [piece.load() for piece in self.pieces[start : start + self.per_expert]]

    def _packed(self, expert: int) -> QuantizedTensor:
        ordered = self.pieces[0].ordered
        halves = [
            _rows.only_matrix(q) if self.stacked else _rows.as_piece(q, ordered)
            for q in self._halves(expert)
        ]
        shapes = {q.shape for q in halves}
        if len(shapes) != 1 or len(halves[0].shape) != 2:
            raise ValueError(f"expert {expert} has the shapes {sorted(shapes)}")
        if len(halves) == 1:
            return halves[0]
        outputs = halves[0].shape[0]
        matrix = _rows.concatenate(halves, self.per_expert * outputs)
        if not self.architecture.is_gpt_oss:
            return matrix
        order = np.arange(matrix.shape[0]).reshape(self.per_expert, outputs).T
        return _rows.take_rows(matrix, order.ravel().tolist())


def one_by_one(
    name: str, q: QuantizedTensor, first: int, architecture: Architecture
) -> Iterator[tuple[str, QuantizedTensor]]:
    """The reverse: the linear layers in a stack, or in a slab of it from expert `first`."""
    block, _, projection = name.rpartition(".experts.")
    parts = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
    if architecture.model_types & _NAMED_AS_MIXTRAL:
        block = re.sub(r"\.mlp$", ".block_sparse_moe", block)
        parts = [key for part in parts for key in _MIXTRAL if _MIXTRAL[key] == part]
    rows = q.shape[1] // len(parts)
    for expert in range(q.shape[0]):
        matrix = _rows.only_matrix(_rows.take_rows(q, [expert]))
        for i, part in enumerate(parts):
            share = _rows.take_rows(matrix, range(i * rows, (i + 1) * rows))
            yield f"{block}.experts.{first + expert}.{part}", share


def are_stored_one_by_one(architecture: Architecture) -> bool:
    return not (architecture.transposes_experts or architecture.model_types & _STORED_NAMES.keys())


def stored_name(name: str, architecture: Architecture) -> str:
    """Of a tensor beside experts that are stored one by one."""
    renames = architecture.model_types & _NAMED_AS_MIXTRAL
    return name.replace(".mlp.", ".block_sparse_moe.") if renames else name
