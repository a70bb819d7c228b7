"""Writing a checkpoint as mlx-lm would have arranged it."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packmul import _core
from packmul._files.architecture import Architecture, module_of
from packmul._files.stores import Tensors, Writer
from packmul._files.stores.safetensors import ShardWriter
from packmul._files.target import Target
from packmul._files.tools.mlx.config import for_mlx, type_in_mlx
from packmul._files.tools.mlx.models import (
    ALWAYS_TIED,
    MODELS,
    MODES,
    NEVER_TIED,
    UNWRAPPING,
    WRAPPED,
    WRAPPERS,
    renamed,
)
from packmul._files.tools.mlx.restoring import in_language_model, is_convolution
from packmul._recipe import Choice, LayerKind
from packmul._tensor import QuantizedTensor

_GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_BUFFERS = re.compile(r".*\.(inv_freq|(attention|attn)\.(masked_)?bias)")
_PREDICTING = re.compile(r"(model\.)?mtp(_layers)?\.")
_DENSE = ".shared_mlp.input_linear.weight"


def _refused(reason: str) -> ValueError:
    return ValueError(f"{reason}; use --layout packmul")


class MlxTarget(Target):
    layout = "mlx"
    needs_stacks = True

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self._wraps = architecture.model_type in (*WRAPPERS, *WRAPPED)
        self._kind = kind = type_in_mlx(architecture.config)
        if kind not in MODELS:
            raise _refused(f"packmul can't arrange the weights of {kind} as mlx-lm needs them")
        self._model = MODELS[kind]
        if not self._model.agrees:
            raise _refused(f"mlx-lm and Transformers compute {kind} differently")
        if architecture.class_name and not architecture.class_name.endswith(_GENERATING):
            raise _refused(f"mlx-lm runs {kind} to generate, not as {architecture.class_name}")
        self._splits_dense = self._model.splits_dense and not architecture.experts
        self._tied = True

    def writer(self, folder: Path) -> Writer:
        return ShardWriter(folder, "mlx", always_indexed=True)

    def begin(self, names: Collection[str], source: Path) -> None:
        super().begin(names, source)
        if (
            not any(map(self.architecture.is_token_embedding, names))
            and "lm_head.weight" in names
            and self.architecture.says_tied
        ):
            raise _refused("mlx-lm needs a tied embedding under its own name, not as lm_head")
        tied = all(self.architecture.role(name, (0, 0)) is not LayerKind.HEAD for name in names)
        if self._kind in (NEVER_TIED if tied else ALWAYS_TIED):
            how = "is" if tied else "is not"
            raise _refused(f"mlx-lm can't run {self._kind} if its head {how} tied to its embedding")
        self._tied = tied
        for_mlx(self.architecture.config, tied)  # which may refuse it too

    @staticmethod
    def defaults(format: str) -> dict[str, Any]:
        method = {"method": "mlx"} if "mlx" in _core.find_format(format).methods else {}
        return method | ({"tensor_scale": 1} if format == "nvfp4" else {})

    @staticmethod
    def embedding_choice(linear: Choice) -> Choice | None:
        return linear

    def ladder(self) -> list[Choice]:
        sizes = [(bits, size) for bits in (2, 3, 4, 5, 6) for size in (32, 64, 128)]
        return [Choice(f"affine{bits}", size) for bits, size in (*sizes, (8, 32), (8, 64))]

    def omission(self, name: str) -> str | None:
        if self.architecture.model_type in WRAPPERS and not in_language_model(name):
            return "mlx-lm runs only the language model"
        if _BUFFERS.fullmatch(name):
            return "a buffer that the model rebuilds"
        layer, count = re.match(r"model\.layers\.(\d+)\.", name), self.architecture.layers
        if _PREDICTING.match(name) or (layer and count and int(layer[1]) >= count):
            return "mlx-lm predicts one token at a time"
        return None

    def refusal(self, name: str, role: LayerKind | None) -> str | None:
        if self._model.splits_latent and name.endswith(".kv_b_proj.weight"):
            return "mlx-lm splits it by head as it loads, and would round it again"
        return None

    def takes_slabs(self, name: str) -> bool:
        return not (self._splits_dense and name.endswith(_DENSE))

    def export(self, q: QuantizedTensor) -> Tensors:
        tensors = super().export(q)
        if "global_scale" in tensors:
            raise ValueError("mlx-lm's checkpoints have no place for nvfp4's tensor scale")
        return tensors

    def packed(self, name: str, q: QuantizedTensor, first: int) -> Tensors:
        result: Tensors = {}
        for part, tensor in self.export(q).items():
            for own, share in self._shares(name, tensor).items():
                result |= self._by_module(module_of(own), q, {part: share})
        return result

    def floats(self, name: str, array: NDArray[Any]) -> Tensors:
        if self.architecture.is_transposed(name) or is_convolution(name, array.shape):
            array = array.mT
        if self._renamed(name).endswith(self._model.adds_one):
            # In a wider type than the model's, it would widen all that MLX computes after it.
            array = (array.astype(np.float32) + 1).astype(self.architecture.dtype or array.dtype)
        return self._shares(name, array)

    def adapted(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return for_mlx(config, self._tied)

    def config(self, recorded: Mapping[str, Any], float_linears: list[str]) -> dict[str, Any]:
        def spelled(format: str, group_size: int) -> dict[str, Any]:
            mode = next((mode for mode in MODES if MODES[mode] == format), "affine")
            return {"group_size": group_size, "bits": _core.find_format(format).bits, "mode": mode}

        usual = Counter(self.kinds.values()).most_common(1)[0][0]
        others = {module: spelled(*kind) for module, kind in self.kinds.items() if kind != usual}
        return dict.fromkeys(("quantization", "quantization_config"), spelled(*usual) | others)

    def _shares(self, name: str, array: NDArray[Any]) -> Tensors:
        """A weight's floats, codes or scales, cut among MLX's modules and under its names."""
        shares = {name: array}
        if self.architecture.is_experts(name.removesuffix("_bias")):
            kind = "bias" if name.endswith("_bias") else "weight"
            stacks = _stacks(name, array, self.architecture.is_gpt_oss)
            shares = {f"{module}.{kind}": stack for module, stack in stacks.items()}
        elif self._splits_dense and name.endswith(_DENSE):
            names = (name.replace(_DENSE, f".mlp.{half}_proj.weight") for half in ("gate", "up"))
            shares = dict(zip(names, np.split(array, 2), strict=True))
        elif self._splits_dense:
            shares = {name.replace(".shared_mlp.output_linear.", ".mlp.down_proj."): array}
        return {self._renamed(own): share for own, share in shares.items()}

    def _renamed(self, name: str) -> str:
        name = renamed(name, UNWRAPPING)
        if name.startswith(("embed_tokens.", "layers.", "norm.")):  # saved without its head
            name = f"model.{name}"
        return "language_model." * self._wraps + renamed(name, self._model.to_mlx)


def _stacks(name: str, array: Any, gpt_oss: bool) -> dict[str, Any]:
    """An `[experts, out, ...]` array, cut among the modules that MLX has."""
    block, _, projection = name.removesuffix("_bias").rpartition(".experts.")
    parts = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
    step = len(parts)
    halves = [array[:, i::step] for i in range(step)] if gpt_oss else np.split(array, step, 1)
    return {f"{block}.switch_mlp.{part}": half for part, half in zip(parts, halves, strict=True)}
