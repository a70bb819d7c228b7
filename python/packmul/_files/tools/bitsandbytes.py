"""The checkpoints of bitsandbytes: 4-bit, and LLM.int8."""

from collections.abc import Iterator, Mapping
from typing import Any

from numpy.typing import NDArray

from packmul._files.reader import (
    Entry,
    Reader,
    Settings,
    present,
    recorded_entries,
    stems,
    with_length,
)
from packmul._files.stores import Store, Tensors
from packmul._files.target import LinearOnlyTarget
from packmul._tensor import QuantizedTensor, from_tensors

_STATES = tuple(f".quant_state.bitsandbytes__{name}" for name in ("nf4", "fp4"))


class BitsandbytesReader(Reader):
    method = layout = "bitsandbytes"
    title = "bitsandbytes 4-bit"

    @classmethod
    def recognizes(cls, settings: Settings) -> bool:
        named = super().recognizes(settings) or bool(settings.get("load_in_4bit"))
        return named and not settings.get("load_in_8bit")

    def entries(self, store: Store) -> Iterator[Entry]:
        return recorded_entries(store, ".absmax", *_STATES)

    def read(self, entry: Entry, tensors: Tensors, length: int | None) -> QuantizedTensor:
        return from_tensors(self.layout, tensors)


class LlmInt8Reader(Reader):
    method = layout = "llm_int8"
    title = "LLM.int8"

    @classmethod
    def recognizes(cls, settings: Settings) -> bool:
        return super().recognizes(settings) or bool(settings.get("load_in_8bit"))

    def entries(self, store: Store) -> Iterator[Entry]:
        for module in stems(store, ".SCB"):
            keys = {part: f"{module}.{part}" for part in ("weight", "SCB", "weight_format")}
            yield Entry(f"{module}.weight", present(store, keys))


class BitsandbytesTarget(LinearOnlyTarget):
    layout = "bitsandbytes"
    default_format = "nf4"

    _double_quant = False
    _dtype = "float32"

    @staticmethod
    def defaults(format: str) -> dict[str, Any]:
        return {"axis": None}

    def for_whole(self, name: str, tensor: NDArray[Any], length: int) -> NDArray[Any] | None:
        if name.endswith(_STATES):
            return with_length(tensor, length)
        return tensor if name.endswith(".quant_map") else None

    def export(self, q: QuantizedTensor) -> Tensors:
        if q.format not in ("nf4", "fp4"):
            raise ValueError(f"bitsandbytes' checkpoints hold nf4 and fp4, not {q.format}")
        return super().export(q)

    def packed(self, name: str, q: QuantizedTensor, first: int) -> Tensors:
        tensors = super().packed(name, q, first)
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
