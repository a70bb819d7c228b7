"""Undoing what mlx-lm did to a checkpoint's weights.

Some files in the mlx layout still have Transformers' convolutions, norms and towers.
So, as in mlx-lm itself, the tensors say what has been done.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packmul import _rows
from packmul._files.architecture import Architecture
from packmul._files.tools.mlx.config import type_in_mlx
from packmul._files.tools.mlx.models import (
    ALTERED,
    MODELS,
    UNWRAPPING,
    WRAPPERS,
    Renamings,
    renamed,
)
from packmul._files.weight import Weight, naming
from packmul._functions import dequantize

_LANGUAGE_MODEL = re.compile(r"(model\.)?language_model\.|lm_head\.|model\.(layers|embed|norm)")


def in_language_model(name: str) -> bool:
    return bool(_LANGUAGE_MODEL.match(name))


def is_convolution(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and bool(re.search(r"conv(_?1d)?\.weight$", name))


def has_only_language_model(model_type: str, weights: Sequence[Weight]) -> bool:
    """Whether a wrapper's vision tower is gone, or is mlx-vlm's, which has the colours last."""
    if model_type not in WRAPPERS:
        return False
    towers = [weight for weight in weights if not in_language_model(weight.name)]
    patches = [w.shape for w in towers if len(w.shape) > 3 and "patch" in w.name]
    return not towers or any(shape[-1] == 3 != shape[1] for shape in patches)


def obstacle(model_type: str, weights: Sequence[Weight], has_model: bool) -> str | None:
    """Why the weights can't be taken for Transformers', if they can't."""
    if model_type in MODELS:
        return None
    if model_type in ALTERED and not (has_model and _has_torch_convolutions(weights)):
        return (
            f"mlx-lm rearranges the weights of {model_type}, and packmul does not undo that; "
            "quantize the original model instead"
        )
    if has_model:  # which checks every name and shape
        return None
    return (
        f"packmul does not know how mlx-lm arranges the weights of {model_type}; quantize the "
        "original model instead, or use packmul.from_pretrained, which checks them, and save that"
    )


def renamings(model_type: str) -> Renamings:
    """From MLX's names. A wrapper that is still whole has Transformers' already."""
    return (*UNWRAPPING, *model.from_mlx) if (model := MODELS.get(model_type)) else ()


def restored(weights: Sequence[Weight], architecture: Architecture) -> list[Weight]:
    model = MODELS.get(type_in_mlx(architecture.config))
    if model is None:
        # A loader compares the shapes of those that it reads itself.
        return [replace(w, rearranged=True) if len(w.shape) > 2 else w for w in weights]
    rules = renamings(architecture.model_type)
    weights = [replace(weight, name=renamed(weight.name, rules)) for weight in weights]
    if model.adds_one and not _has_torch_convolutions(weights):
        weights = [w.less_one() if w.name.endswith(model.adds_one) else w for w in weights]
    named = {weight.name: _turned(weight, architecture) for weight in weights}
    if model.splits_latent:
        return list(_with_latent_joined(named, architecture.dtype or np.dtype(np.float32)))
    return list(_with_dense_joined(named) if model.splits_dense else named.values())


def _has_torch_convolutions(weights: Sequence[Weight]) -> bool:
    return any(
        w.shape[-1] != 1
        if is_convolution(w.name, w.shape)
        else len(w.shape) > 3 and w.shape[1] == 3
        for w in weights
    )


def _turned(weight: Weight, architecture: Architecture) -> Weight:
    if is_convolution(weight.name, weight.shape):
        return weight.transposed() if weight.shape[-1] == 1 else weight
    if weight.name.endswith((".alpha_p", ".alpha_n")) and not weight.packed:  # made scalars
        return replace(
            weight, load=lambda part=None: weight.load().reshape(1), shape=(1,), rearranged=True
        )
    is_conv1d = len(weight.shape) == 2 and architecture.is_transposed(weight.name)
    return weight.transposed() if is_conv1d else weight


def _pairs(
    named: Mapping[str, Weight], first: str, second: str
) -> Iterator[tuple[str, Weight, Weight]]:
    """The stem and the two weights, wherever a name ends with either."""
    stems = (
        name.removesuffix(end) for name in named for end in (first, second) if name.endswith(end)
    )
    for stem in dict.fromkeys(stems):
        for end in (first, second):
            if stem + end not in named:
                raise ValueError(f"{stem}{end} is missing")
        yield stem, named[stem + first], named[stem + second]


def _with_latent_joined(named: Mapping[str, Weight], dtype: np.dtype[Any]) -> Iterator[Weight]:
    ends = (".embed_q.weight", ".unembed_out.weight")
    yield from (weight for name, weight in named.items() if not name.endswith(ends))
    for stem, keys, values in _pairs(named, *ends):
        yield _latent(f"{stem}.kv_b_proj.weight", keys, values, dtype)


def _latent(name: str, keys: Weight, values: Weight, dtype: np.dtype[Any]) -> Weight:
    """The keys' half is packed along its outputs, so the whole can only be held in float."""
    a, b = keys.logical_shape(), values.logical_shape()
    if (len(a), len(b)) != (3, 3) or a[:2] != b[::2]:
        raise ValueError(f"{keys.name} has shape {a}, which does not go with {values.name}, {b}")

    def floats(half: Weight) -> NDArray[Any]:
        array: NDArray[Any] = dequantize(half.load(), dtype) if half.packed else half.load()
        return array.astype(dtype, copy=False)

    def load(part: slice | None = None) -> NDArray[Any]:
        by_head = np.concatenate([floats(keys).mT, floats(values)], 1)
        return by_head.reshape(-1, b[2])[part or ...]

    shape = (b[0] * (a[2] + b[1]), b[2])
    return Weight(name, keys.keys + values.keys, load, shape, dtype, rearranged=True)


def _with_dense_joined(named: Mapping[str, Weight]) -> Iterator[Weight]:
    ends = (".mlp.gate_proj.weight", ".mlp.up_proj.weight")
    for name, weight in named.items():
        if name.endswith(".mlp.down_proj.weight"):
            own = name.replace(".mlp.down_proj.", ".shared_mlp.output_linear.")
            yield replace(weight, name=own, rearranged=not weight.packed)
        elif not name.endswith(ends):
            yield weight
    for stem, gate, up in _pairs(named, *ends):
        yield _one_above_another(f"{stem}.shared_mlp.input_linear.weight", gate, up)


def _one_above_another(name: str, upper: Weight, lower: Weight) -> Weight:
    if (upper.shape, upper.dtype) != (lower.shape, lower.dtype):
        raise ValueError(f"{upper.name} and {lower.name} differ in shape or type")

    def load(part: slice | None = None) -> Any:
        halves = [upper.load(), lower.load()]
        if upper.packed:
            with naming(name):
                return _rows.concatenate(halves, sum(half.shape[0] for half in halves))
        return np.concatenate(halves)[part or ...]

    shape = upper.shape and (2 * upper.shape[0], *upper.shape[1:])
    return Weight(name, upper.keys + lower.keys, load, shape, upper.dtype, not upper.packed)
