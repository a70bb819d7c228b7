"""What the layouts that vLLM reads have in common: each linear layer, or expert, is by itself."""

import math
import re
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from packmul._files import experts
from packmul._files.architecture import Architecture, count_in, module_of
from packmul._files.stores import Tensors
from packmul._files.target import LinearOnlyTarget
from packmul._recipe import Choice, LayerKind
from packmul._tensor import QuantizedTensor

_WIDTHS = ("hidden_size", "n_embd", "intermediate_size", "moe_intermediate_size")


class ByLayerTarget(LinearOnlyTarget):
    default_format = "int4"

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        text = architecture.text_config
        attended = count_in(text, "num_attention_heads") * count_in(text, "head_dim")
        # Their kernels want whole groups, and are quickest with 128.
        fitting = math.gcd(128, attended, *(count_in(text, key) for key in _WIDTHS))
        self._group_size = fitting if fitting >= 32 else 128

    def adjusted(
        self, name: str, shape: tuple[int, ...], choice: Choice, overridden: bool
    ) -> Choice | str:
        choice = replace(choice, **self.required(choice.format))
        is_integer = choice.format.startswith(("int", "affine"))
        if is_integer and choice.group_size is None:
            return replace(choice, group_size=self._group_size)
        return choice

    def required(self, format: str) -> dict[str, Any]:
        """The options without which the layout can't hold `format` as its tools expect it."""
        return self.defaults(format)

    def refusal(self, name: str, role: LayerKind | None) -> str | None:
        if role is LayerKind.EXPERTS and experts.are_stored_one_by_one(self.architecture):
            return None
        return super().refusal(name, role)

    def ladder(self) -> list[Choice]:
        """The widths that vLLM's fast kernels take."""
        return [Choice(f"int{bits}", size) for bits in (4, 8) for size in (32, 64, 128)]

    def fused_name(self, name: str) -> str:
        name = re.sub(r"\.[qkv]_proj\.", ".qkv_proj.", name)
        return re.sub(r"\.(gate|up)_proj\.", ".gate_up_proj.", name)

    def alike_name(self, name: str) -> str:
        return "experts" if self.architecture.is_experts(name) else self.fused_name(name)

    def takes_slabs(self, name: str) -> bool:
        return self.stores_apart(name)

    def stores_apart(self, name: str) -> bool:
        return self.architecture.is_experts(name)

    def packed(self, name: str, q: QuantizedTensor, first: int) -> Tensors:
        if not self.stores_apart(name):
            return self.layer(module_of(experts.stored_name(name, self.architecture)), q)
        tensors: Tensors = {}
        for module, share in experts.one_by_one(name, q, first, self.architecture):
            tensors |= self.layer(module, share)
        return tensors

    def layer(self, module: str, q: QuantizedTensor) -> Tensors:
        return self._by_module(module, q, self.export(q))

    def floats(self, name: str, array: NDArray[Any]) -> Tensors:
        own = name if self.stores_apart(name) else experts.stored_name(name, self.architecture)
        return {own: array}
