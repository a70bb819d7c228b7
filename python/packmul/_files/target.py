"""What writing a checkpoint asks of a layout."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from numpy.typing import NDArray

from packmul import _core
from packmul._files.architecture import Architecture
from packmul._files.slabs import Tensors
from packmul._recipe import DEFAULT_EMBEDDING_FORMAT, DEFAULT_FORMAT, Choice, Role
from packmul._tensor import QuantizedTensor, portable_tensors


class Target:
    """Our own layout, which holds everything. The others say how they differ."""

    layout: ClassVar[str] = "packmul"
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

    def begin(self, names: Collection[str]) -> None:
        """Is told which weights will be written, and raises ValueError if they won't do."""

    def omission(self, name: str) -> str | None:
        """Why a weight is not written at all, if it isn't."""
        return None

    def refusal(self, name: str, role: Role | None) -> str | None:
        """Why this kind of weight can't be packed at all, if it can't."""
        return None

    def takes_slabs(self, name: str) -> bool:
        return True

    def export(self, q: QuantizedTensor) -> Tensors:
        """Raises ValueError if the layout can't hold `q`."""
        return q.to_tensors(self.layout)

    def packed(self, name: str, q: QuantizedTensor) -> Tensors:
        return portable_tensors(name, self.export(q))

    def floats(self, name: str, array: NDArray[Any]) -> Tensors:
        """`array` is arranged as in Transformers."""
        return {name: array}

    def adapted(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """The model's own settings, as the layout's tool needs them."""
        return dict(config)

    def config(self, recorded: Mapping[str, Any], float_linears: list[str]) -> dict[str, Any]:
        """The entries for config.json. `recorded` is what is known of how it was quantized."""
        settings = {"quant_method": "packmul", "format_version": _core.LAYOUT_VERSION}
        return {"quantization_config": {**recorded, **settings}}

    def _by_module(self, module: str, q: QuantizedTensor, tensors: Tensors) -> Tensors:
        self.kinds[module] = (q.format, q.group_size)
        return {f"{module}.{part}": tensor for part, tensor in tensors.items()}
