"""Experts as files hold them, one by one or in MLX's stacks, and as models do: fused and 3-D."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from packmul._files.weight import Weight
from packmul._tensor import QuantizedTensor, from_tensors

_SINGLE = re.compile(r"(.*)\.experts\.(\d+)\.(gate_proj|up_proj|down_proj|w1|w2|w3)\.(weight)")
_MLX_STACK = re.compile(
    r"(.*)\.(?:switch_mlp|experts)\.()(gate_proj|up_proj|down_proj)\.(weight|bias)"
)
_MIXTRAL = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def fuse(weights: Sequence[Weight], gpt_oss: bool) -> Iterator[Weight]:
    """The same weights, with each block's experts as `gate_up_proj` and `down_proj`.

    gpt-oss interleaves the outputs of gate and up, has biases, and transposes its floats.
    """
    blocks: dict[tuple[str, str], dict[str, dict[str, Weight]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    for weight in weights:
        if found := _SINGLE.fullmatch(weight.name) or _MLX_STACK.fullmatch(weight.name):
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
        for name, sources in (first, ("down_proj", ["down_proj"])):
            indices = [""] if "" in projections[sources[0]] else map(str, range(count))
            try:
                pieces = [projections[source][index] for index in indices for source in sources]
            except KeyError:
                raise ValueError(f"{block}: some experts' part of {name} is missing") from None
            yield _fused(f"{block}.experts.{name}{suffix}", pieces, len(sources), gpt_oss)


def _fused(name: str, pieces: Sequence[Weight], per_expert: int, gpt_oss: bool) -> Weight:
    """`pieces` go expert by expert, gate before up, unless each is already a stack."""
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
        ordered = joined.swapaxes(1, 2) if gpt_oss else joined
        return ordered.reshape(len(joined), -1, joined.shape[-1])

    def load_packed(part: slice | None = None) -> QuantizedTensor:
        parts = list(chosen(part))
        if len(parts) == 1 and stacked:
            return parts[0]  # type: ignore[no-any-return]
        kind = (parts[0].format, parts[0].group_size)
        try:
            tensors = [q.to_tensors("mlx") for q in parts]
        except ValueError:
            tensors = []
        alike = all((q.format, q.group_size) == kind for q in parts)
        if not (tensors and alike) or any("global_scale" in each for each in tensors):
            raise ValueError(
                f"{name}: separately packed experts can be fused only if they share one of MLX's "
                f"formats and have no tensor scale; the first is {parts[0]!r}"
            )
        fused = {key: join((each[key] for each in tensors), part) for key in tensors[0]}
        return from_tensors("mlx", fused, *kind, dtype=parts[0].dtype)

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
        return join(chosen(part), part).mT if gpt_oss else join(chosen(part), part)

    count = first.shape[0] if stacked else len(pieces) // per_expert
    outputs, *inputs = first.shape[stacked:]
    shape = (per_expert * outputs, *inputs)[:: -1 if gpt_oss else 1]
    return Weight(name, keys, load_floats, (count, *shape), first.dtype, rearranged=True)


def mlx_stacks(name: str, array: Any, gpt_oss: bool) -> dict[str, Any]:
    """The reverse: an `[experts, out, ...]` array, cut among the modules that MLX has."""
    block, _, projection = name.removesuffix("_bias").rpartition(".experts.")
    parts = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
    if gpt_oss:
        return {
            f"{block}.experts.{part}": array[:, i :: len(parts)] for i, part in enumerate(parts)
        }
    halves = np.split(array, len(parts), 1)
    return {f"{block}.switch_mlp.{part}": half for part, half in zip(parts, halves, strict=True)}
