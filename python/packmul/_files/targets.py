"""Writing each tool's checkpoints: what it can pack, its names, its defaults and its config."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, ClassVar

from numpy.typing import NDArray

from packmul import _core
from packmul._files.architecture import Architecture, module_of
from packmul._files.dialects import MLX_MODES
from packmul._files.experts import mlx_stacks
from packmul._files.slabs import Tensors
from packmul._recipe import DEFAULT_EMBEDDING_FORMAT, DEFAULT_FORMAT, Choice, Role, is_router
from packmul._tensor import QuantizedTensor, portable_tensors


class Target:
    """Our own layout, which holds everything. The others say how they differ."""

    layout: ClassVar[str] = "packmul"
    framework: ClassVar[str] = "pt"
    default_format: ClassVar[str] = DEFAULT_FORMAT

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self.kinds: dict[str, tuple[str, int]] = {}  # each packed module's format and group size

    @staticmethod
    def defaults(format: str) -> dict[str, Any]:
        """How the layout's own tool would quantize to `format`."""
        return {}

    @staticmethod
    def embedding_choice(linear: Choice) -> Choice | None:
        return Choice(DEFAULT_EMBEDDING_FORMAT)

    def refusal(self, name: str, role: Role | None) -> str | None:
        """Why this kind of weight can't be packed at all, if it can't."""
        return None

    def export(self, q: QuantizedTensor) -> Tensors:
        """Raises ValueError if the layout can't hold `q`."""
        return q.to_tensors(self.layout)

    def packed(self, name: str, q: QuantizedTensor) -> Tensors:
        return portable_tensors(name, self.export(q))

    def floats(self, name: str, array: NDArray[Any]) -> Tensors:
        """`array` is arranged as in Transformers."""
        return {name: array}

    def config(self, recorded: Mapping[str, Any], float_linears: list[str]) -> dict[str, Any]:
        """The entries for config.json. `recorded` is what is known of how it was quantized."""
        settings = {"quant_method": "packmul", "format_version": _core.LAYOUT_VERSION}
        return {"quantization_config": {**recorded, **settings}}

    def _by_module(self, module: str, q: QuantizedTensor, tensors: Tensors) -> Tensors:
        self.kinds[module] = (q.format, q.group_size)
        return {f"{module}.{part}": tensor for part, tensor in tensors.items()}


class Float(Target):
    layout = "float"

    def refusal(self, name: str, role: Role | None) -> str | None:
        return "as asked"

    def config(self, recorded: Mapping[str, Any], float_linears: list[str]) -> dict[str, Any]:
        return {}


class Mlx(Target):
    layout = "mlx"
    framework = "mlx"

    @staticmethod
    def defaults(format: str) -> dict[str, Any]:
        method = {"method": "mlx"} if "mlx" in _core.find_format(format).methods else {}
        return method | ({"tensor_scale": 1} if format == "nvfp4" else {})

    @staticmethod
    def embedding_choice(linear: Choice) -> Choice | None:
        return linear

    def export(self, q: QuantizedTensor) -> Tensors:
        tensors = super().export(q)
        if "global_scale" in tensors:
            raise ValueError("mlx-lm's checkpoints have no place for nvfp4's tensor scale")
        return tensors

    def packed(self, name: str, q: QuantizedTensor) -> Tensors:
        tensors = self.export(q)
        if len(q.shape) != 3:
            return self._by_module(module_of(self._renamed(name)), q, tensors)
        result: Tensors = {}
        for part, tensor in tensors.items():
            for module, share in mlx_stacks(name, tensor, self.architecture.is_gpt_oss).items():
                result |= self._by_module(module, q, {part: share})
        return result

    def floats(self, name: str, array: NDArray[Any]) -> Tensors:
        if self.architecture.model_type == "gpt2":
            return {
                self._renamed(name): array.T if self.architecture.is_transposed(name) else array
            }
        is_bias = name.endswith("_proj_bias") and ".experts." in name
        if is_bias or self.architecture.role(name, array.shape, packed=False) is Role.EXPERTS:
            oriented = array.swapaxes(-1, -2) if self.architecture.is_transposed(name) else array
            stacks = mlx_stacks(name, oriented, self.architecture.is_gpt_oss)
            return {
                f"{module}.{'bias' if is_bias else 'weight'}": a for module, a in stacks.items()
            }
        return {name: array}

    def config(self, recorded: Mapping[str, Any], float_linears: list[str]) -> dict[str, Any]:
        def spelled(format: str, group_size: int) -> dict[str, Any]:
            mode = next((mode for mode in MLX_MODES if MLX_MODES[mode] == format), "affine")
            return {"group_size": group_size, "bits": _core.find_format(format).bits, "mode": mode}

        usual = Counter(self.kinds.values()).most_common(1)[0][0]
        others = {module: spelled(*kind) for module, kind in self.kinds.items() if kind != usual}
        return dict.fromkeys(("quantization", "quantization_config"), spelled(*usual) | others)

    def _renamed(self, name: str) -> str:
        gpt2 = self.architecture.model_type == "gpt2"
        return "model." + name.removeprefix("transformer.") if gpt2 else name


class _LinearOnly(Target):
    """The layouts of Transformers' own quantizers."""

    @staticmethod
    def embedding_choice(linear: Choice) -> Choice | None:
        return None

    def refusal(self, name: str, role: Role | None) -> str | None:
        if role in (Role.LINEAR, Role.HEAD) and not is_router([module_of(name)]):
            return None
        return f"the {self.layout} layout packs only linear layers"

    def _skip_list(self, float_linears: list[str]) -> list[str] | None:
        """None means the head. An entry is a suffix, and also a regex for the start of a name."""
        if float_linears == ["lm_head"]:
            return None
        return [
            rf"(.*\.)?{re.escape(module)}$"
            if any(re.match(module, other) or other.endswith(module) for other in self.kinds)
            else module
            for module in float_linears
        ]


class Metal(_LinearOnly):
    layout = "metal"

    @staticmethod
    def defaults(format: str) -> dict[str, Any]:
        return {"method": "metal"} if "metal" in _core.find_format(format).methods else {}

    def refusal(self, name: str, role: Role | None) -> str | None:
        if role is Role.LINEAR and self.architecture.is_transposed(name):
            return "the metal layout does not pack Conv1D layers"
        return super().refusal(name, role)

    def export(self, q: QuantizedTensor) -> Tensors:
        tensors = super().export(q)
        if q.group_size not in (32, 64, 128):
            raise ValueError(f"Metal's kernels take groups of 32, 64 or 128, not {q.group_size}")
        for module, (format, group_size) in list(self.kinds.items())[:1]:
            if (format, group_size) != (q.format, q.group_size):
                raise ValueError(
                    f"the metal layout has one setting for a whole model, but this is {q.format} "
                    f"in groups of {q.group_size}, and {module} is {format} in {group_size}"
                )
        return tensors

    def packed(self, name: str, q: QuantizedTensor) -> Tensors:
        return self._by_module(module_of(name), q, self.export(q))

    def config(self, recorded: Mapping[str, Any], float_linears: list[str]) -> dict[str, Any]:
        format, group_size = next(iter(self.kinds.values()))
        settings = {
            "quant_method": "metal",
            "bits": _core.find_format(format).bits,
            "group_size": group_size,
            "modules_to_not_convert": self._skip_list(float_linears),
        }
        return {"quantization_config": settings}


class Bitsandbytes(_LinearOnly):
    layout = "bitsandbytes"
    default_format = "nf4"

    _double_quant = False
    _dtype = "float32"

    @staticmethod
    def defaults(format: str) -> dict[str, Any]:
        return {"axis": None}

    def export(self, q: QuantizedTensor) -> Tensors:
        if q.format not in ("nf4", "fp4"):
            raise ValueError(f"bitsandbytes' checkpoints hold nf4 and fp4, not {q.format}")
        return super().export(q)

    def packed(self, name: str, q: QuantizedTensor) -> Tensors:
        tensors = self._by_module(module_of(name), q, self.export(q))
        self._double_quant, self._dtype = q.double_quant, str(q.dtype)
        return tensors

    def config(self, recorded: Mapping[str, Any], float_linears: list[str]) -> dict[str, Any]:
        settings = {
            "quant_method": "bitsandbytes",
            "_load_in_4bit": True,
            "_load_in_8bit": False,
            "load_in_4bit": True,
            "load_in_8bit": False,
            "bnb_4bit_compute_dtype": self._dtype,
            "bnb_4bit_quant_storage": "uint8",
            "bnb_4bit_quant_type": next(iter(self.kinds.values()))[0],
            "bnb_4bit_use_double_quant": self._double_quant,
            "llm_int8_enable_fp32_cpu_offload": False,
            "llm_int8_has_fp16_weight": False,
            "llm_int8_skip_modules": self._skip_list(float_linears),
            "llm_int8_threshold": 6.0,
        }
        return {"quantization_config": settings}


TARGETS: dict[str, type[Target]] = {
    target.layout: target for target in (Target, Mlx, Metal, Bitsandbytes, Float)
}
