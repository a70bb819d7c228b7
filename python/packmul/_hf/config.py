import copy
from collections.abc import Iterable, Mapping
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from packmul import _core
from packmul._files.tools.own import FIRST_VERSION, check_version
from packmul._options import precision_named
from packmul._recipe import (
    DEFAULT_EMBEDDING_FORMAT,
    DEFAULT_FORMAT,
    Choice,
    Recipe,
    as_patterns,
    check_precision,
)

_UNSAVED = ("grad_precision", "dequantize")


class PackmulConfig(QuantizationConfigMixin):
    """How Transformers' `from_pretrained` should quantize a model: its `quantization_config`.

    Args:
        format, group_size, method, double_quant: As for `quantize`, for linear layers and experts.
        embedding_format: For embeddings and the output head. None leaves them in float.
        skip: Globs over whole module names, for modules to leave in float.
        overrides: Globs to a format, or to a dict of `quantize`'s arguments. The first match wins.
            A pattern here or in `skip` that matches nothing is an error.
        precision: "exact" or "fast". By default, exact in training mode and fast in eval mode.
        grad_precision: The same, for gradients through packed weights. It is not saved.
        dequantize: Give an ordinary float model that holds the quantized values.
    """

    def __init__(
        self,
        format: str = DEFAULT_FORMAT,
        group_size: int | None = None,
        method: str | None = None,
        double_quant: bool = False,
        *,
        embedding_format: str | None = DEFAULT_EMBEDDING_FORMAT,
        skip: Iterable[str] | None = None,
        overrides: Mapping[str, str | Mapping[str, Any]] | None = None,
        precision: str | None = None,
        grad_precision: str = "exact",
        dequantize: bool = False,
    ) -> None:
        self.quant_method = "packmul"
        self.format_version = FIRST_VERSION  # until saving finds that a tensor needs a later one
        self.format: str | None = _core.find_format(format).name  # None: quantized elsewhere
        self.group_size = group_size
        self.method = method
        self.double_quant = double_quant
        self.embedding_format = embedding_format
        self.skip = as_patterns(skip)
        self.overrides = dict(overrides or {})
        self.precision = check_precision(precision)
        self.grad_precision = precision_named(grad_precision, "grad_precision")
        self.dequantize = dequantize
        # Another tool's settings, while its checkpoint is being loaded.
        self._foreign: dict[str, Any] | None = None
        # From keywords that Transformers does not show to a quantizer.
        self._checks_sizes = False
        self._max_memory: Mapping[Any, Any] | None = None
        self._recipe()

    def _recipe(self) -> Recipe:
        linear = Choice(
            self.format or DEFAULT_FORMAT, self.group_size, self.method, self.double_quant
        )
        embedding = Choice(self.embedding_format) if self.embedding_format else None
        return Recipe(linear, embedding, self.skip, self.overrides)

    def get_loading_attributes(self) -> dict[str, Any]:
        """What Transformers takes from a given config when the checkpoint has one of its own."""
        return {key: vars(self)[key] for key in ("precision", *_UNSAVED) if vars(self)[key]}

    def to_dict(self) -> dict[str, Any]:
        saved = {k: v for k, v in vars(self).items() if k not in _UNSAVED and k[0] != "_"}
        return copy.deepcopy(saved)

    @classmethod
    def from_dict(
        cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        # What was recorded only describes the tensors, so it is kept without being judged.
        check_version(config_dict.get("format_version", FIRST_VERSION))
        config: Any = cls()
        config.__dict__.update(config_dict)
        check_precision(config.precision)
        unused = config.update(**kwargs)
        return (config, unused) if return_unused_kwargs else config
