"""What writing a checkpoint asks of a tool's layout."""

import abc
import re
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from numpy.typing import NDArray

from packmul._files.architecture import Architecture, module_of
from packmul._files.stores import Tensors
from packmul._recipe import DEFAULT_EMBEDDING_FORMAT, DEFAULT_FORMAT, Choice, LayerKind, is_router
from packmul._tensor import QuantizedTensor


class Target(abc.ABC):
    layout: ClassVar[str]
    framework: ClassVar[str] = "pt"
    default_format: ClassVar[str] = DEFAULT_FORMAT

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self.kinds: dict[str, tuple[str, int]] = {}  # each packed module's format and group size

    @staticmethod
    def defaults(format: str) -> dict[str, Any]:
        """How the layout's own tool would quantize to `format`."""
        return {}

    @staticmethod
    def embedding_choice(linear: Choice) -> Choice | None:
        return Choice(DEFAULT_EMBEDDING_FORMAT)

    def begin(self, names: Collection[str]) -> None:  # noqa: B027
        """Is told which weights will be written, and raises ValueError if they won't do."""

    def omission(self, name: str) -> str | None:
        """Why a weight is not written at all, if it isn't."""
        return None

    def refusal(self, name: str, role: LayerKind | None) -> str | None:
        """Why this kind of weight can't be packed at all, if it can't."""
        return None

    def takes_slabs(self, name: str) -> bool:
        return True

    def for_whole(self, name: str, tensor: NDArray[Any], length: int) -> NDArray[Any] | None:
        """If a slab's tensor describes the whole weight, what it is for a first axis of `length`.

        Otherwise, the slabs' tensors are written one after another.
        """
        return None

    def export(self, q: QuantizedTensor) -> Tensors:
        """Raises ValueError if the layout can't hold `q`."""
        return q.to_tensors(self.layout)

    def packed(self, name: str, q: QuantizedTensor) -> Tensors:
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
        if role in (LayerKind.LINEAR, LayerKind.HEAD) and not is_router([module_of(name)]):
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
