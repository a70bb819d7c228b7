"""The checkpoints of AutoGPTQ and GPTQModel."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from packmul import _core
from packmul._files.architecture import Architecture, module_of
from packmul._files.by_layer import ByLayerTarget
from packmul._files.patterns import matches_start
from packmul._files.reader import Contents, Entry, Reader, Settings, present, stems
from packmul._files.stores import Store, Tensors
from packmul._files.weight import Weight
from packmul._recipe import Choice
from packmul._shapes import parse_spec
from packmul._tensor import QuantizedTensor, from_tensors

_VERSIONS = ("gptq", "gptq_v2")
_PARTS = ("qweight", "qzeros", "scales", "g_idx")


def _version(settings: Settings) -> str:
    return str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()


class GptqReader(Reader):
    method = "gptq"
    title = "GPTQ"

    @classmethod
    def recognizes(cls, settings: Settings) -> bool:
        if not super().recognizes(settings):
            return False
        packing = "marlin" if settings.get("is_marlin_format") else _version(settings)
        word = str(settings.get("pack_dtype") or "int32").removeprefix("torch.")
        if packing not in _VERSIONS or word != "int32":
            named = f"{word} words" if packing in _VERSIONS else f"the {packing} packing"
            raise ValueError(
                f"the model is GPTQ in {named}; packmul reads gptq and gptq_v2 in int32"
            )
        for key in ("rotation", "adapter"):
            if settings.get(key):
                raise ValueError(
                    f"the model is GPTQ with {key} = {settings[key]!r}, which is not read"
                )
        return True

    def entries(self, store: Store) -> Iterator[Entry]:
        for module in stems(store, ".qweight", ".qzeros"):
            own = self._settings_of(module)
            bits = self.whole_number("bits", 4, own)
            if bits not in (2, 3, 4, 8):
                raise ValueError(f"config.json: GPTQ is read at 2, 3, 4 or 8 bits, not {bits}")
            size = -1 if own.get("group_size") == -1 else self.whole_number("group_size", 128, own)
            kind = "int" if own.get("sym", True) else "affine"
            keys = present(store, {part: f"{module}.{part}" for part in _PARTS})
            options = {"format": f"{kind}{bits}", "group_size": size}
            yield Entry(f"{module}.weight", keys, options, ordered=bool(own.get("desc_act")))

    def read(self, entry: Entry, tensors: Tensors, length: int | None) -> QuantizedTensor:
        layout, format = _version(self.settings), entry.options["format"]
        options = {"group_size": entry.options["group_size"], "dtype": self.architecture.dtype_name}
        if entry.ordered and "g_idx" not in tensors:
            raise ValueError("config.json has desc_act, but the tensor 'g_idx' is missing")
        # The zero points are stored, and it is they that count, whatever `sym` says.
        with contextlib.suppress(ValueError):
            return from_tensors(layout, tensors, format, **options)
        return from_tensors(layout, tensors, format.replace("int", "affine"), **options)

    def restored(self, contents: Contents, has_model: bool) -> Contents:
        packed = {module_of(weight.name) for weight in contents.weights if weight.packed}

        def is_filler(weight: Weight) -> bool:
            module = module_of(weight.name)
            beside = weight.name.endswith(".bias") and module in packed
            return beside and self.architecture.lacks_bias(module) and not weight.load().any()

        reason = "zeros that AutoGPTQ writes for a layer with no bias"
        fillers = {weight.name: reason for weight in contents.weights if is_filler(weight)}
        weights = [weight for weight in contents.weights if weight.name not in fillers]
        return replace(contents, weights=weights, left_out=fillers)

    def _settings_of(self, module: str) -> Settings:
        dynamic = self.settings.get("dynamic") or {}
        if not isinstance(dynamic, dict) or not all(isinstance(v, dict) for v in dynamic.values()):
            raise ValueError(f"config.json: dynamic must map patterns to settings, not {dynamic!r}")
        for pattern, own in dynamic.items():
            if matches_start(pattern.removeprefix("-:").removeprefix("+:"), module):
                return self.settings if pattern.startswith("-:") else {**self.settings, **own}
        return self.settings


class GptqTarget(ByLayerTarget):
    layout = "gptq"

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self._settings: dict[str, tuple[tuple[str, Any], ...]] = {}
        self._version: str | None = None
        self._ordered = False

    @staticmethod
    def defaults(format: str) -> dict[str, Any]:
        if not format.startswith(("int", "affine")):
            return {}
        return {"scale_dtype": "float16", "zero_point": format.startswith("affine")}

    def adjusted(
        self, name: str, shape: tuple[int, ...], choice: Choice, overridden: bool
    ) -> Choice | str:
        if choice.format.startswith("affine"):  # every layer is planned before any is written
            self._version = "gptq_v2"
        return super().adjusted(name, shape, choice, overridden)

    def ladder(self) -> list[Choice]:
        narrow = (Choice(f"int{bits}", size) for bits in (2, 3) for size in (32, 128))
        return [*narrow, *super().ladder()]

    def export(self, q: QuantizedTensor) -> Tensors:
        """Most readers take only version 1, but they disagree there on a zero point of 0."""
        if self._version == "gptq" and parse_spec(q._spec).zero_point:
            raise ValueError("a GPTQ checkpoint that starts symmetric can't go on with zero points")
        return q.to_tensors(self._version or "gptq_v2")

    def layer(self, module: str, q: QuantizedTensor) -> Tensors:
        spec = parse_spec(q._spec)
        self._version = self._version or _VERSIONS[spec.zero_point]
        tensors = super().layer(module, q)
        self._ordered |= spec.ordered
        self._settings[module] = (
            ("bits", _core.find_format(q.format).bits),
            (
                "group_size",
                q.group_size if q.group_size in (32, 64, 128) or q.group_size < q.shape[1] else -1,
            ),
            ("sym", not spec.zero_point),
        )
        return tensors

    def config(self, recorded: Mapping[str, Any], float_linears: list[str]) -> dict[str, Any]:
        usual = Counter(self._settings.values()).most_common(1)[0][0]
        dynamic: dict[str, Any] = {
            f"-:{re.escape(name)}$": {} for name in float_linears if name != "lm_head"
        } | {
            f"+:{re.escape(module)}$": dict(own)
            for module, own in self._settings.items()
            if own != usual
        }
        settings = dict(usual) | {
            "quant_method": "gptq",
            "checkpoint_format": self._version,
            "format": self._version,
            "desc_act": self._ordered,
            "lm_head": "lm_head" in self._settings,
            "pack_dtype": "int32",
        }
        return {"quantization_config": settings | ({"dynamic": dynamic} if dynamic else {})}
