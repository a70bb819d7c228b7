"""Experts as files hold them, one by one or in MLX's stacks, and as models do: fused and 3-D."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from packmul._files import joining
from packmul._files.architecture import Architecture, module_of
from packmul._files.weight import Weight
from packmul._tensor import QuantizedTensor

_SINGLE = re.compile(r"(.*)\.experts\.(\d+)\.(gate_proj|up_proj|down_proj|w1|w2|w3)\.(weight)")
_MLX_STACK = re.compile(
    r"(.*)\.(?:switch_mlp|experts)\.()(gate_proj|up_proj|down_proj)\.(weight|bias)"
)
_MIXTRAL = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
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
        found = _SINGLE.fullmatch(weight.name) or _MLX_STACK.fullmatch(weight.name)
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
    """`pieces` go expert by expert, gate before up, unless each is already a stack.

    gpt-oss interleaves the outputs of gate and up, and has biases.
    """
    turned = architecture.transposes_experts
    keys = tuple(key for piece in pieces for key in piece.keys)
    first = pieces[0]
    if any((piece.shape, piece.dtype) != (first.shape, first.dtype) for piece in pieces):
        raise ValueError(f"{name}: the experts' tensors differ in shape or type")
    stacked = not _SINGLE.fullmatch(first.name)

    def chosen(part: slice | None) -> Iterator[Any]:
        if stacked or part is None:
            return (piece.load(part) for piece in pieces)
        return (piece.load() for piece in pieces[part.start * per_expert : part.stop * per_expert])

    def join(arrays: Iterable[Any], part: slice | None) -> Any:
        """Takes one piece at a time, so that only the result is ever held whole."""
        joined = None
        for i, array in enumerate(arrays):
            if joined is None:
                singles = part.stop - part.start if part else len(pieces) // per_expert
                count = len(array) if stacked else singles
                joined = np.empty((count, per_expert, *array.shape[-2:]), array.dtype)
            if array.shape[-2:] != joined.shape[2:]:
                raise ValueError(f"{name}: the experts' tensors differ in shape")
            joined[slice(None) if stacked else i // per_expert, i % per_expert] = array
        assert joined is not None
        ordered = joined.swapaxes(1, 2) if architecture.is_gpt_oss else joined
        return ordered.reshape(len(joined), -1, joined.shape[-1])

    def load_packed(part: slice | None = None) -> QuantizedTensor:
        parts = list(chosen(part))
        if len(parts) == 1 and stacked:
            return parts[0]  # type: ignore[no-any-return]
        return joining.packed(name, parts, lambda arrays: join(arrays, part))

    def sliced_shape() -> tuple[int, ...]:
        shape = first.sliced_shape()
        if len(shape) != 2 + stacked or any(each.sliced_shape() != shape for each in pieces):
            return ()
        return shape[0] if stacked else len(pieces) // per_expert, per_expert * shape[-2], shape[-1]

    if first.packed:
        return Weight(name, keys, load_packed, sliced_shape=sliced_shape)
    is_bias = name.endswith("_bias")
    if len(first.shape) != 2 + stacked - is_bias:
        raise ValueError(f"{first.name} has shape {first.shape}, which is not an expert's")

    def load_floats(part: slice | None = None) -> Any:
        if is_bias:
            return join((bias[..., None] for bias in chosen(part)), part)[..., 0]
        return join(chosen(part), part).mT if turned else join(chosen(part), part)

    count = first.shape[0] if stacked else len(pieces) // per_expert
    outputs, *inputs = first.shape[stacked:]
    shape = (per_expert * outputs, *inputs)[:: -1 if turned else 1]
    return Weight(name, keys, load_floats, (count, *shape), first.dtype, rearranged=True)


def mlx_stacks(name: str, array: Any, gpt_oss: bool) -> dict[str, Any]:
    """The reverse: an `[experts, out, ...]` array, cut among the modules that MLX has."""
    block, _, projection = name.removesuffix("_bias").rpartition(".experts.")
    parts = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
    step = len(parts)
    halves = [array[:, i::step] for i in range(step)] if gpt_oss else np.split(array, step, 1)
    return {f"{block}.switch_mlp.{part}": half for part, half in zip(parts, halves, strict=True)}
