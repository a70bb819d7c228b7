"""A checkpoint of any dialect, as a list of weights under the names that Transformers uses."""

import functools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packmul._arrays import FLOAT_NAMES
from packmul._files import experts, folder, slabs
from packmul._files.architecture import Architecture
from packmul._files.config import check_config, check_shape
from packmul._files.dialects import Entry, find_entries, quantization_of
from packmul._files.store import Store
from packmul._files.tools.mlx import reading as mlx_reading
from packmul._files.tools.mlx.config import language_model_of, type_in_mlx
from packmul._files.weight import Weight
from packmul._tensor import QuantizedTensor, from_tensors


class Checkpoint:
    """Opening one reads only headers. Each weight is read when it is loaded."""

    def __init__(
        self,
        config: Mapping[str, Any],
        files: Iterable[Path],
        settings: Mapping[str, Any] | None,
        has_model: bool = True,
        raw: bool = False,
    ) -> None:
        """With a model, shapes are compared with its own. Without, the config has to serve."""
        self._has_model = has_model
        self.config = config
        self.settings = settings
        self.dialect: str = settings["quant_method"] if settings else "float"
        self.architecture = Architecture(config)
        self.store = Store(files, raw)
        self.obstacle: str | None = None  # why the names and values may not be Transformers'
        self.left_out: dict[str, str] = {}  # the reason for each

        entries = find_entries(self.store, settings)
        claimed = {key for entry in entries for key in entry.keys.values()}
        weights = [self._packed(entry) for entry in entries]
        weights += [self._float(name) for name in self.store.tensors if name not in claimed]
        if self.dialect == "mlx":
            weights = self._from_mlx(weights)
        fused = experts.as_in_models(weights, self.architecture)
        self.weights = sorted(fused, key=lambda weight: _in_order(weight.name))

    @property
    def nbytes(self) -> int:
        return sum(stored.nbytes for stored in self.store.tensors.values())

    def stored_bytes(self, weight: Weight) -> int:
        return sum(self.store.tensors[key].nbytes for key in weight.keys)

    def where(self, weight: Weight) -> Path:
        return self.store.tensors[weight.keys[0]].path

    def _check_shape(self, key: str, name: str, shape: tuple[int, ...]) -> None:
        if not self._has_model:
            check_shape(self.config, self.store.tensors[key].path, name, shape)

    def _float(self, name: str) -> Weight:
        stored = self.store.tensors[name]
        if self.settings and name.endswith(".weight") and stored.dtype.kind in "iu":
            raise ValueError(f"{stored.path}: {name} is packed, but its scales are missing")
        self._check_shape(name, name, stored.shape)
        return Weight(
            name, (name,), functools.partial(self.store.read, name), stored.shape, stored.dtype
        )

    def _packed(self, entry: Entry) -> Weight:
        stored = functools.cache(lambda: slabs.StoredSlabs(self.store, entry))
        first = next(iter(entry.keys.values()))

        def load(part: slice | None = None) -> QuantizedTensor:
            try:
                if part is None:
                    tensors = {local: self.store.read(key) for local, key in entry.keys.items()}
                else:
                    tensors = stored().read(part)
                options = dict(entry.options)
                if entry.layout in ("mlx", "metal", "gpt_oss"):  # which record no type of their own
                    options["dtype"] = self._float_type(tensors)
                q = from_tensors(entry.layout, tensors, **options)
            except (ValueError, TypeError) as error:
                name = slabs.label(entry.name, part)
                raise ValueError(f"{self.store.tensors[first].path}: {name}: {error}") from None
            self._check_shape(first, entry.name, stored().shape if part else q.shape)
            return q

        def sliced_shape() -> tuple[int, ...]:
            return stored().shape if stored().independent else ()

        return Weight(entry.name, tuple(entry.keys.values()), load, sliced_shape=sliced_shape)

    def _float_type(self, tensors: Mapping[str, NDArray[Any]]) -> str | None:
        declared = self.config.get("dtype") or self.config.get("torch_dtype")
        if declared in FLOAT_NAMES:
            return str(declared)
        coded = "scales" in tensors and tensors["scales"].dtype == np.uint8
        return "bfloat16" if coded else None

    def _from_mlx(self, weights: list[Weight]) -> list[Weight]:
        kind = self.architecture.model_type
        self.obstacle = mlx_reading.obstacle(type_in_mlx(self.config), weights, self._has_model)
        if mlx_reading.has_only_language_model(kind, weights):
            if self._has_model:
                self.obstacle = (
                    f"this MLX checkpoint of {kind} has no vision tower that Transformers can run; "
                    "`packmul convert --layout packmul` makes a model of its language model"
                )
            towers = [w for w in weights if not mlx_reading.in_language_model(w.name)]
            self.left_out = {w.name: "only MLX's language model is read" for w in towers}
            weights = [weight for weight in weights if weight.name not in self.left_out]
            self.config = language_model_of(self.config)
            self.architecture = Architecture(self.config)
        if self.obstacle and self._has_model:
            raise ValueError(self.obstacle)
        return mlx_reading.restored(weights, self.architecture)


def open_checkpoint(
    model: str | os.PathLike[str], raw_if_packed: bool = False
) -> tuple[Path, Checkpoint]:
    """`raw_if_packed` is for those who hand a quantized model's tensors straight to C++."""
    path = folder.resolve(model)
    config = folder.read_json(path / "config.json")
    check_config(config, path / "config.json")
    files, settings = folder.weight_files(path), quantization_of(config)
    raw = raw_if_packed and bool(settings)
    return path, Checkpoint(config, files, settings, has_model=False, raw=raw)


def _in_order(name: str) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in name.split(".")]
