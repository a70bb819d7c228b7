"""What reading a checkpoint asks of the tool that wrote it."""

import functools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from packmul._files.architecture import Architecture
from packmul._files.stores import Store, Tensors
from packmul._files.weight import Weight
from packmul._tensor import QuantizedTensor, from_tensors

Settings: TypeAlias = Mapping[str, Any]

ACTIVATION_SCALES = (
    "scales for rounding activations, which packmul does in its own way or not at all"
)
_ACTIVATION = re.compile(
    r".*[._]((in|out)put_(global_)?(scale|zero_point)|activation_scale)"
    r"|.*\.([kvq]|kv|prob)_(scale|zero_point)"
)


@dataclass(frozen=True)
class Entry:
    """One packed weight: the arguments of `from_tensors`, with stored names for the tensors."""

    name: str
    keys: Mapping[str, str]
    options: Mapping[str, Any] = field(default_factory=dict)
    ordered: bool = False  # as for `Weight`


@dataclass(frozen=True)
class Slicing:
    """How some rows, or some experts, of a packed weight can be read without the others."""

    shape: tuple[int, ...]
    lengths: Mapping[str, int]  # of each tensor's first axis, for one index; the others are whole
    independent: bool = True  # slices that are joined again give the very same tensor


@dataclass(frozen=True)
class Contents:
    """A checkpoint's weights, and the model that they are for."""

    weights: list[Weight]
    architecture: Architecture
    obstacle: str | None = None  # why the names and values may not be Transformers'
    left_out: Mapping[str, str] = field(default_factory=dict)  # the reason for each


class Reader:
    """A float checkpoint. Each tool's reader says how its own differ."""

    method: ClassVar[str] = "float"  # the `quant_method` in config.json
    title: ClassVar[str] = "float"
    layout: ClassVar[str]  # of `from_tensors`

    def __init__(self, settings: Settings, architecture: Architecture) -> None:
        self.settings, self.architecture = settings, architecture

    @classmethod
    def recognizes(cls, settings: Settings) -> bool:
        """Raises ValueError for settings of this tool's that can't be read."""
        return str(settings.get("quant_method")).lower() == cls.method

    def entries(self, store: Store) -> Iterator[Entry]:
        return iter(())

    def read(self, entry: Entry, tensors: Tensors, length: int | None) -> QuantizedTensor:
        """`length` is that of the first axis, if it has been sliced."""
        dtype = self.architecture.dtype_name
        return from_tensors(self.layout, tensors, **entry.options, dtype=dtype)

    def unclaimed(self, store: Store, name: str) -> Weight:
        """A tensor that is in no entry."""
        stored = store.tensors[name]
        is_code = stored.dtype.kind in "iu" and name.endswith((".weight", ".qweight", "_packed"))
        if self.settings and (is_code or stored.dtype.name.startswith("float8")):
            raise ValueError(f"{stored.path}: {name} is packed, but its scales are missing")
        if stored.dtype.name.startswith("float8"):
            raise ValueError(f"{stored.path}: {name} is FP8, but config.json does not say how")
        load = functools.partial(store.read, name)
        return Weight(name, (name,), load, stored.shape, stored.dtype)

    def slicing(self, store: Store, entry: Entry) -> Slicing | None:
        """May raise for a damaged weight, which is then read whole, and refused there."""
        return None

    def restored(self, contents: Contents, has_model: bool) -> Contents:
        """Undoes what the tool does to a model besides packing it."""
        return contents

    @staticmethod
    def own_config(config: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """The config of what the tool has kept, where that is not the model which it names."""
        return None

    @staticmethod
    def renamings(model_type: str) -> Mapping[str, str]:
        """Regular expressions from the stored names to Transformers'."""
        return {}

    def whole_number(self, key: str, default: int, settings: Settings | None = None) -> int:
        value = (self.settings if settings is None else settings).get(key) or default
        if not isinstance(value, int) or not 0 < value < 2**31:
            raise ValueError(f"config.json: {key} must be a positive whole number, not {value!r}")
        return value


class UnrecordedReader(Reader):
    """For layouts with no record: each tensor has the weight's first axis, and none its type."""

    def read(self, entry: Entry, tensors: Tensors, length: int | None) -> QuantizedTensor:
        coded = "scales" in tensors and tensors["scales"].dtype == np.uint8
        own = self.architecture.dtype_name or ("bfloat16" if coded else None)
        return from_tensors(self.layout, tensors, **entry.options, dtype=own)

    def slicing(self, store: Store, entry: Entry) -> Slicing | None:
        *leading, groups = store.tensors[entry.keys["scales"]].shape
        lengths = {name: 1 for name in entry.keys if name != "global_scale"}
        return Slicing((*leading, groups * entry.options["group_size"]), lengths)


def without_activation_scales(contents: Contents) -> Contents:
    """They say how a tool rounds activations and its cache, and none is folded into a weight."""
    found = {w.name: ACTIVATION_SCALES for w in contents.weights if _ACTIVATION.fullmatch(w.name)}
    weights = [weight for weight in contents.weights if weight.name not in found]
    return replace(contents, weights=weights, left_out={**contents.left_out, **found})


def stems(store: Store, *suffixes: str) -> list[str]:
    """What comes before any of the suffixes in the tensors' names."""
    found = (n.removesuffix(s) for n in store.tensors for s in suffixes if n.endswith(s))
    return list(dict.fromkeys(found))


def present(store: Store, keys: Mapping[str, str]) -> dict[str, str]:
    """The layout itself says which tensor is missing."""
    return {local: stored for local, stored in keys.items() if stored in store.tensors}


def recorded_entries(store: Store, *markers: str) -> Iterator[Entry]:
    """For layouts that name a weight's tensors by adding to its name."""
    own: dict[str, dict[str, str]] = {name: {} for name in stems(store, *markers)}
    for key in store.tensors:
        name = key
        while name and name not in own:
            name = name.rpartition(".")[0]
        if name:
            own[name]["weight" + key.removeprefix(name)] = key
    return (Entry(name, keys) for name, keys in own.items())


def with_length(record: NDArray[Any], length: int) -> NDArray[Any]:
    """A weight's JSON record, for another length of its first axis."""
    fields = json.loads(record.tobytes())
    fields["shape"][0] = length
    return np.frombuffer(json.dumps(fields).encode(), np.uint8)
