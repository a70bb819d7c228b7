"""Any tool's checkpoint, as a list of weights under the names that Transformers uses."""

import contextlib
import functools
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packmul._files import experts, folder, slabs, sources
from packmul._files.architecture import Architecture
from packmul._files.config import check_config, check_shape
from packmul._files.reader import ACTIVATION_SCALES, Contents, Entry, Slicing
from packmul._files.stores import Store, Tensors
from packmul._files.tools import quantization_of, reader_class
from packmul._files.weight import MIXED, Weight, naming
from packmul._tensor import QuantizedTensor


class Checkpoint:
    """Opening one reads only headers. Each weight is read when it is loaded."""

    def __init__(
        self,
        config: Mapping[str, Any],
        store: Store,
        settings: Mapping[str, Any] | None,
        has_model: bool = True,
        fuses: bool = True,
    ) -> None:
        """With a model, shapes are compared with its own. Without, the config has to serve.

        Experts that are stored one by one become stacks if it `fuses`.
        """
        self._has_model = has_model
        self.architecture = Architecture(config)
        self._reader = reader_class(settings, store)(settings or {}, self.architecture)
        self.store, self.settings = store, settings
        self.tool = self._reader.method if settings else "float"

        entries = list(self._reader.entries(store))
        claimed = {key for entry in entries for key in entry.keys.values()}
        weights = [self._packed(entry) for entry in entries]
        weights += [self._float(name) for name in store.tensors if name not in claimed]
        contents = self._reader.restored(Contents(weights, self.architecture), has_model)
        self.architecture = contents.architecture
        self.obstacle, self.left_out = contents.obstacle, contents.left_out
        fused = (
            experts.as_in_models(contents.weights, self.architecture) if fuses else contents.weights
        )
        self.weights = sorted(fused, key=lambda weight: _in_order(weight.name))

    @property
    def config(self) -> Mapping[str, Any]:
        return self.architecture.config

    @property
    def nbytes(self) -> int:
        return sum(stored.nbytes for stored in self.store.tensors.values())

    def stored_bytes(self, weight: Weight) -> int:
        return sum(self.store.tensors[key].nbytes for key in weight.keys)

    def where(self, weight: Weight) -> Path:
        return self.store.tensors[weight.keys[0]].path

    def refuse_decoding(self) -> None:
        """Unless the user has asked for that, every packed weight has to stay packed."""
        for weight in self.weights:
            if weight.decoded_from:
                what = f"{weight.keys[0]} has the type {weight.decoded_from}"
                if weight.decoded_from == MIXED:
                    what = f"{weight.name} has experts of several formats or group sizes"
                raise ValueError(
                    f"{self.where(weight)}: {what}, which packmul can only decode: use "
                    "`packmul convert --requantize`, or `from_pretrained` with dequantize=True"
                )

    def warn_of_activation_scales(self) -> None:
        if count := list(self.left_out.values()).count(ACTIVATION_SCALES):
            warnings.warn(f"left out {count} {ACTIVATION_SCALES}", stacklevel=3)

    def _check_shape(self, key: str, name: str, shape: tuple[int, ...]) -> None:
        if not self._has_model:
            check_shape(self.config, self.store.tensors[key].path, name, shape)

    def _float(self, name: str) -> Weight:
        weight = self._reader.unclaimed(self.store, name)
        self._check_shape(name, weight.name, weight.shape)
        return weight

    def _packed(self, entry: Entry) -> Weight:
        slicing = functools.cache(lambda: self._slicing(entry))
        first = next(iter(entry.keys.values()))

        def load(part: slice | None = None) -> QuantizedTensor:
            found = slicing() if part else None
            with naming(f"{self.store.tensors[first].path}: {slabs.label(entry.name, part)}"):
                tensors = self._read(entry, part, found)
                length = part.stop - part.start if part else None
                q = self._reader.read(entry, tensors, length)
            self._check_shape(first, entry.name, found.shape if found else q.shape)
            return q

        def sliced_shape() -> tuple[int, ...]:
            found = slicing()
            return found.shape if found and found.independent else ()

        keys = tuple(entry.keys.values())
        scheme = (entry.options.get("format"), entry.options.get("group_size"))
        return Weight(
            entry.name, keys, load, sliced_shape=sliced_shape, ordered=entry.ordered, scheme=scheme
        )

    def _slicing(self, entry: Entry) -> Slicing | None:
        with contextlib.suppress(LookupError, TypeError, ValueError):
            found = self._reader.slicing(self.store, entry)
            if found and len(found.shape) > 1:
                firsts = {n: self.store.tensors[entry.keys[n]].shape[0] for n in found.lengths}
                if firsts == {n: length * found.shape[0] for n, length in found.lengths.items()}:
                    return found
        return None

    def _read(self, entry: Entry, part: slice | None, slicing: Slicing | None) -> Tensors:
        slices = {}
        if part is not None:
            if slicing is None:
                raise ValueError("its rows or experts share bytes or scales, so it can't be split")
            slices = {k: slice(part.start * n, part.stop * n) for k, n in slicing.lengths.items()}
        return {name: self.store.read(key, slices.get(name)) for name, key in entry.keys.items()}


def open_checkpoint(
    model: str | os.PathLike[str], raw_if_packed: bool = False, always_fuses: bool = True
) -> tuple[Path, Checkpoint]:
    """`raw_if_packed` is for those who hand a quantized model's tensors straight to C++.

    A model's own code has no place for stacks of experts, unless its files have them.
    """
    path = sources.resolve(model)
    config = folder.read_json(path / "config.json")
    check_config(config, path / "config.json")
    files, settings = folder.weight_files(path), quantization_of(config)
    store = sources.open_store(files, raw=raw_if_packed and bool(settings))
    fuses = always_fuses or "auto_map" not in config
    return path, Checkpoint(config, store, settings, has_model=False, fuses=fuses)


def _in_order(name: str) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in name.split(".")]
