"""Deciding, from a checkpoint alone, which of its float weights are packed, and how."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packmul._dtypes import FLOAT_NAMES
from packmul._files import experts, slabs
from packmul._files.checkpoint import Checkpoint
from packmul._files.slabs import Slab
from packmul._files.weight import Weight
from packmul._recipe import Choice, LayerKind, Recipe
from packmul._tensor import QuantizedTensor


@dataclass(frozen=True)
class Layer:
    """A float weight that is to be packed."""

    name: str
    choice: Choice
    shape: tuple[int, ...]  # [..., out, in]
    load: Callable[..., NDArray[Any]]  # in that shape; or, given one, a slab of it
    sliceable: bool

    def prepared(self) -> tuple[Choice, list[Slab]]:
        whole: list[Slab] = [None]
        if not self.sliceable:
            return self.choice, whole
        return slabs.prepared(self.choice, self.shape, self.load)

    def quantized(self) -> QuantizedTensor:
        choice, pieces = self.prepared()
        each = (choice.apply(slabs.label(self.name, slab), self.load(slab)) for slab in pieces)
        return slabs.concatenate(each, pieces)


class Planner:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._architecture = checkpoint.architecture
        self._misfits = experts.misfits(checkpoint.weights, self._architecture)
        self.dropped = dict(checkpoint.left_out)  # the reason for each
        self.tied = self._find_tie(checkpoint.weights)
        for weight in checkpoint.weights:
            if self._architecture.is_stale_mask(weight.name):
                self.dropped[weight.name] = "an attention mask that the model rebuilds"
        self.weights = [w for w in checkpoint.weights if w.name not in self.dropped]

    def plan(
        self,
        weight: Weight,
        recipe: Recipe,
        refusal: Callable[[str, LayerKind], str | None] = lambda name, role: None,
    ) -> Layer | str:
        """How a weight is to be packed, or the reason that it stays in float."""
        role = self._architecture.role(weight.name, weight.shape)
        if role is None or str(weight.dtype) not in FLOAT_NAMES:
            return _why_not_a_layer(weight)
        if self._architecture.is_rearranged(weight.name):
            return "Transformers splits or rearranges it as it loads, which it does only to floats"
        if weight.name in self._misfits:
            return "experts whose shapes don't show which axis is the input"
        turned = self._architecture.is_transposed(weight.name)
        shape = (*weight.shape[:-2], *weight.shape[:-3:-1]) if turned else weight.shape
        choice = refusal(weight.name, role) or recipe.choose(self.names(weight), role, shape[-1])
        if isinstance(choice, str):
            return choice

        def load(slab: Slab = None) -> NDArray[Any]:
            return self.oriented(weight, weight.load(slab))

        return Layer(weight.name, choice, shape, load, self.slices_alike(weight, shape))

    def slices_alike(self, weight: Weight, shape: tuple[int, ...]) -> bool:
        """Whether its first axis is the same one in float as packed."""
        return len(shape) == 3 or not self._architecture.is_transposed(weight.name)

    def oriented(self, weight: Weight, array: NDArray[Any]) -> NDArray[Any]:
        """Between a weight's float form and [..., out, in], in either direction."""
        return array.swapaxes(-1, -2) if self._architecture.is_transposed(weight.name) else array

    def role_by_name(self, weight: Weight) -> LayerKind | None:
        return self._architecture.role(weight.name, (0, 0))

    def names(self, weight: Weight) -> list[str]:
        names = self._architecture.module_names(weight.name)
        return [*names, "lm_head"] if weight is self.tied else names

    def _find_tie(self, weights: list[Weight]) -> Weight | None:
        """The embedding that also serves as the head, if one does."""
        head = next((w for w in weights if self.role_by_name(w) is LayerKind.HEAD), None)
        table = next((w for w in weights if self._architecture.is_token_embedding(w.name)), None)
        if head is None or table is None:
            return table
        comparable = self._architecture.says_tied and not (head.packed or table.packed)
        if comparable and np.array_equal(head.load(), table.load()):
            self.dropped[head.name] = f"tied to {table.name}"
            return table
        return None


def _why_not_a_layer(weight: Weight) -> str:
    if str(weight.dtype) not in FLOAT_NAMES:
        return f"its type is {weight.dtype}"
    if len(weight.shape) < 2:
        return "a vector, such as a norm or a bias"
    stacked = len(weight.shape) == 3 and re.search(r"experts|moe|(in|out)put_linear", weight.name)
    if stacked or re.search(r"experts\.mlp\.[wv]\d$", weight.name):  # DBRX's are one tall matrix
        return "experts in an arrangement of this model's own"
    if len(weight.shape) > 2 and weight.name.endswith(".weight"):
        return "it has more axes than a matrix, as a convolution does"
    return "a parameter that the model uses directly, not a layer's weight"
