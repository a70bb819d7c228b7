"""The weights of a GGUF file, as Transformers names and arranges them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packmul import _core
from packmul._files.architecture import count_in
from packmul._files.reader import Contents, Entry, Reader, Slicing
from packmul._files.stores import Store, Tensors
from packmul._files.tools.gguf import rope
from packmul._files.tools.gguf.models import MODELS, GgufModel, rows_in_pairs
from packmul._files.weight import Weight
from packmul._tensor import QuantizedTensor


def block_of(type_name: str) -> tuple[int, int]:
    """How many values a block of ggml's has, and how many bytes."""
    import gguf

    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name.upper()]]
    return values, size


def is_held(type_name: str) -> bool:
    """ggml's NVFP4 has the name of one of our formats, and other bytes."""
    name = type_name.lower()
    return name.startswith(("q", "iq", "mxfp4")) and any(f.name == name for f in _core.formats())


class GgufReader(Reader):
    method = layout = "gguf"
    title = "GGUF"

    def entries(self, store: Store) -> Iterator[Entry]:
        for key, stored in store.tensors.items():
            if stored.blocks and is_held(stored.blocks):
                yield Entry(self._name(store, key), {"weight": key}, {"format": stored.blocks})

    def read(self, entry: Entry, tensors: Tensors, length: int | None) -> QuantizedTensor:
        blocks = self._in_halves(entry.keys["weight"], tensors["weight"])
        return super().read(entry, {"weight": blocks}, length)

    def slicing(self, store: Store, entry: Entry) -> Slicing | None:
        key = entry.keys["weight"]
        shape = _logical_shape(store, key)
        return None if self._pairs(key, shape[0]) is not None else Slicing(shape, {"weight": 1})

    def unclaimed(self, store: Store, name: str) -> Weight:
        stored, shape = store.tensors[name], _logical_shape(store, name)
        if name in rope.TENSORS:
            return super().unclaimed(store, name)
        whole = self._pairs(name, shape[0]) is not None

        def load(part: slice | None = None) -> NDArray[Any]:
            values = store.read(name, None if whole else part)
            values = _decoded(values, stored.blocks) if stored.blocks else values
            return self._in_halves(name, values)[part or ...] if whole else values

        dtype = np.dtype(np.float32) if stored.blocks else stored.dtype
        weight = Weight(self._name(store, name), (name,), load, shape, dtype, rearranged=True)
        weight = replace(weight, decoded_from=stored.blocks)
        if self._model.adds_one and name.endswith("norm.weight"):
            return weight.less_one()
        is_conv1d = len(shape) == 2 and self.architecture.is_transposed(weight.name)
        return weight.transposed() if is_conv1d else weight

    def restored(self, contents: Contents, has_model: bool) -> Contents:
        weights = [weight for weight in contents.weights if weight.name not in rope.TENSORS]
        found = {
            w.name: "it is in the config now" for w in contents.weights if w.name in rope.TENSORS
        }
        return replace(contents, weights=weights, left_out=found)

    @property
    def _model(self) -> GgufModel:
        if self.architecture.model_type not in MODELS:
            raise ValueError(f"a GGUF file can't be read as {self.architecture.model_type}")
        return MODELS[self.architecture.model_type]

    def _name(self, store: Store, key: str) -> str:
        if name := self._model.own_name(key):
            return name
        where, kind = store.tensors[key].path, self._model.architecture
        raise ValueError(f"{where} has {key}, for which packmul knows no place in {kind}")

    def _pairs(self, key: str, rows: int) -> NDArray[np.intp] | None:
        head_size = count_in(self.architecture.config, "head_dim")
        return rows_in_pairs(key, rows, head_size) if self._model.pairs_rows else None

    def _in_halves(self, key: str, array: NDArray[Any]) -> NDArray[Any]:
        pairs = self._pairs(key, len(array))
        return array if pairs is None else array[np.argsort(pairs)]


def _logical_shape(store: Store, key: str) -> tuple[int, ...]:
    stored = store.tensors[key]
    values, size = block_of(stored.blocks) if stored.blocks else (1, 1)
    return *stored.shape[:-1], stored.shape[-1] // size * values


def _decoded(blocks: NDArray[Any], type_name: str) -> NDArray[np.float32]:
    import gguf

    try:
        return np.asarray(gguf.dequantize(blocks, gguf.GGMLQuantizationType[type_name]), np.float32)
    except NotImplementedError:
        raise ValueError(f"the gguf package can't decode the type {type_name}") from None
