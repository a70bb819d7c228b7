"""Writing each tool's checkpoints: what it can pack, its names, its defaults and its config."""

import re
from collections.abc import Mapping
from typing import Any

from packmul import _core
from packmul._files.architecture import module_of
from packmul._files.slabs import Tensors
from packmul._files.target import Target
from packmul._files.tools.mlx.writing import Mlx
from packmul._recipe import Choice, Role, is_router
from packmul._tensor import QuantizedTensor

__all__ = ["TARGETS", "Target"]


class Float(Target):
    layout = "float"

    def refusal(self, name: str, role: Role | None) -> str | None:
        return "as asked"

    def config(self, recorded: Mapping[str, Any], float_linears: list[str]) -> dict[str, Any]:
        return {}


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
