"""Our own checkpoints, which hold everything."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from packmul import _core
from packmul._files.reader import Entry, Reader, Settings, Slicing, recorded_entries, with_length
from packmul._files.stores import Store, Tensors
from packmul._files.target import Target
from packmul._recipe import Choice
from packmul._shapes import parse_spec
from packmul._tensor import QuantizedTensor, from_tensors, portable_tensors

FIRST_VERSION = 1


def check_version(version: object) -> None:
    if not isinstance(version, int) or not FIRST_VERSION <= version <= _core.LAYOUT_VERSION:
        raise ValueError(
            f"config.json has format_version {version!r}, but this packmul reads versions 1 to "
            f"{_core.LAYOUT_VERSION}; a newer one may read it"
        )


def lowest_version(tensors: Iterable[QuantizedTensor]) -> int:
    """The `format_version` that a checkpoint of these needs."""
    return max((parse_spec(q._spec).layout_version for q in tensors), default=FIRST_VERSION)


class OwnReader(Reader):
    method = layout = "packmul"
    title = "its own"

    @classmethod
    def recognizes(cls, settings: Settings) -> bool:
        if named := super().recognizes(settings):
            check_version(settings.get("format_version"))
        return named

    def entries(self, store: Store) -> Iterator[Entry]:
        return recorded_entries(store, ".spec", ".scales")

    def read(self, entry: Entry, tensors: Tensors, length: int | None) -> QuantizedTensor:
        if length is not None:
            tensors = tensors | {"weight.spec": with_length(tensors["weight.spec"], length)}
        return from_tensors(self.layout, tensors)

    def slicing(self, store: Store, entry: Entry) -> Slicing | None:
        spec = _core.Spec(store.read(entry.keys["weight.spec"]).tobytes().decode())
        if spec.slice_lengths is None:
            return None
        straddles = spec.axis is None and spec.shape[-1] % spec.group_size != 0
        return Slicing(tuple(spec.shape), spec.slice_lengths, not (spec.double_quant or straddles))


class OwnTarget(Target):
    layout = "packmul"

    _version = FIRST_VERSION

    def ladder(self) -> list[Choice]:
        narrow = None if self.architecture.dtype_name in ("float16", "bfloat16") else "float16"
        return [
            *(Choice(f"affine{bits}", 128, scale_dtype=narrow) for bits in (2, 3, 5)),
            *(Choice(f"int{bits}", 64, scale_dtype=narrow) for bits in (7, 8)),
            *map(Choice, ("q2_k", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k")),
        ]

    def begin(self, names: Collection[str], source: Path) -> None:
        """It has a place for every weight."""

    def for_whole(self, name: str, tensor: NDArray[Any], length: int) -> NDArray[Any] | None:
        if name.endswith(".spec"):
            return with_length(tensor, length)
        return tensor if name.endswith((".tensor_scale", ".tensor_range", ".table")) else None

    def packed(self, name: str, q: QuantizedTensor, first: int) -> Tensors:
        self._version = max(self._version, lowest_version([q]))
        return portable_tensors(name, self.export(q))

    def config(self, recorded: Mapping[str, Any], float_linears: list[str]) -> dict[str, Any]:
        settings = {"quant_method": "packmul", "format_version": self._version}
        return {"quantization_config": {**recorded, **settings}}
