"""The checkpoints of Transformers' Metal quantizer."""

from collections.abc import Iterator, Mapping
from typing import Any

from packmul import _core
from packmul._files.reader import Entry, UnrecordedReader, present, stems
from packmul._files.stores import Store, Tensors
from packmul._files.target import LinearOnlyTarget
from packmul._recipe import LayerKind
from packmul._tensor import QuantizedTensor


class MetalReader(UnrecordedReader):
    method = layout = "metal"
    title = "Metal"

    def entries(self, store: Store) -> Iterator[Entry]:
        options = {
            "format": f"affine{self.whole_number('bits', 4)}",
            "group_size": self.whole_number("group_size", 64),
        }
        for module in stems(store, ".scales", ".qbiases"):
            keys = {part: f"{module}.{part}" for part in ("weight", "scales", "qbiases")}
            yield Entry(f"{module}.weight", present(store, keys), options)


class MetalTarget(LinearOnlyTarget):
    layout = "metal"

    @staticmethod
    def defaults(format: str) -> dict[str, Any]:
        return {"method": "metal"} if "metal" in _core.find_format(format).methods else {}

    def refusal(self, name: str, role: LayerKind | None) -> str | None:
        if role is LayerKind.LINEAR and self.architecture.is_transposed(name):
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

    def config(self, recorded: Mapping[str, Any], float_linears: list[str]) -> dict[str, Any]:
        format, group_size = next(iter(self.kinds.values()))
        settings = {
            "quant_method": "metal",
            "bits": _core.find_format(format).bits,
            "group_size": group_size,
            "modules_to_not_convert": self._skip_list(float_linears),
        }
        return {"quantization_config": settings}
