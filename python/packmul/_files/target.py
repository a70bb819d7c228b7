"""What writing a checkpoint asks of a tool's layout."""

import abc
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar

from numpy.typing import NDArray

from packmul import _core
from packmul._files.architecture import DIVISORS, Architecture, module_of
from packmul._files.destination import Destination
from packmul._files.stores import Tensors, Writer
from packmul._files.stores.safetensors import ShardWriter
from packmul._recipe import DEFAULT_EMBEDDING_FORMAT, DEFAULT_FORMAT, Choice, LayerKind, is_router
from packmul._tensor import QuantizedTensor

# The linear layers in models' `_keep_in_fp32_modules`.
_KEPT_IN_FLOAT32 = (
    ({"t5", "mt5", "umt5", "udop", "pop2piano"}, ["wo"]),
    ({"blip-2"}, ["qformer"]),
    ({"deepseek_v32", "glm_moe_dsa"}, ["indexer.weights_proj"]),
)


class Target(abc.ABC):
    layout: ClassVar[str]
    destination: ClassVar[type[Destination]] = Destination
    needs_stacks: ClassVar[bool] = False  # of experts, even where a model's own code has none
    default_format: ClassVar[str] = DEFAULT_FORMAT

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self.mix: str | None = None  # the name that the user gave for a format
        self.notes: list[str] = []  # for the user
        self.kinds: dict[str, tuple[str, int]] = {}  # each packed module's format and group size

    @classmethod
    def format_named(cls, name: str) -> str:
        """The format of most layers, for a name that may be one of the tool's mixes."""
        return _core.find_format(name).name

    @staticmethod
    def defaults(format: str) -> dict[str, Any]:
        """How the layout's own tool would quantize to `format`."""
        return {}

    @staticmethod
    def embedding_choice(linear: Choice) -> Choice | None:
        return Choice(DEFAULT_EMBEDDING_FORMAT)

    def ladder(self) -> list[Choice]:
        """What a budget of bits may choose among, if the layout can mix formats."""
        return []

    def alike_name(self, name: str) -> str:
        """The same for weights that the layout's readers need in one format."""
        return name

    def writer(self, folder: Path) -> Writer:
        return ShardWriter(folder, "pt")

    def begin(self, names: Collection[str], source: Path) -> None:
        """Is told which weights will be written, and raises ValueError if they won't do."""
        if name := next((name for name in names if name.endswith(DIVISORS)), None):
            raise ValueError(f"only the packmul layout has a place for AWQ's {name}")

    def adjusted(
        self, name: str, shape: tuple[int, ...], choice: Choice, overridden: bool
    ) -> Choice | str:
        """What the tool would make of a choice for one weight, or why it stays in float."""
        return choice

    def omission(self, name: str) -> str | None:
        """Why a weight is not written at all, if it isn't."""
        return None

    def refusal(self, name: str, role: LayerKind | None) -> str | None:
        """Why this kind of weight can't be packed at all, if it can't."""
        return None

    def fused_name(self, name: str) -> str:
        """The same for weights that the layout's readers join, and so need one tensor scale for."""
        return name

    def takes_slabs(self, name: str) -> bool:
        return True

    def stores_apart(self, name: str) -> bool:
        """Whether each expert of a stack has tensors of its own."""
        return False

    def for_whole(self, name: str, tensor: NDArray[Any], length: int) -> NDArray[Any] | None:
        """If a slab's tensor describes the whole weight, what it is for a first axis of `length`.

        Otherwise, the slabs' tensors are written one after another.
        """
        return None

    def export(self, q: QuantizedTensor) -> Tensors:
        """Raises ValueError if the layout can't hold `q`."""
        return q.to_tensors(self.layout)

    def packed(self, name: str, q: QuantizedTensor, first: int) -> Tensors:
        """`q` may be a slab, from index `first`."""
        return self._by_module(module_of(name), q, self.export(q))

    def floats(self, name: str, array: NDArray[Any]) -> Tensors:
        """`array` is arranged as in Transformers."""
        return {name: array}

    def adapted(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """The model's own settings, as the layout's tool needs them."""
        return dict(config)

    @abc.abstractmethod
    def config(self, recorded: Mapping[str, Any], float_linears: list[str]) -> dict[str, Any]:
        """The entries for config.json. `recorded` is what is known of how it was quantized."""

    def _by_module(self, module: str, q: QuantizedTensor, tensors: Tensors) -> Tensors:
        self.kinds[module] = (q.format, q.group_size)
        return {f"{module}.{part}": tensor for part, tensor in tensors.items()}


class LinearOnlyTarget(Target):
    """The layouts of Transformers' own quantizers."""

    @staticmethod
    def embedding_choice(linear: Choice) -> Choice | None:
        return None

    def refusal(self, name: str, role: LayerKind | None) -> str | None:
        if any(f".{part}." in f".{name}" for part in self._kept_in_float32):
            return "Transformers keeps it in float32, and won't load it packed"
        if role in (LayerKind.LINEAR, LayerKind.HEAD) and not is_router([module_of(name)]):
            return None
        return f"the {self.layout} layout packs only linear layers"

    @property
    def _kept_in_float32(self) -> list[str]:
        types = self.architecture.model_types
        return [part for kinds, parts in _KEPT_IN_FLOAT32 if types & kinds for part in parts]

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
