"""The tools whose checkpoints are read and written. Each has a module here, and a row."""

from collections.abc import Mapping
from typing import Any

from packmul._files.reader import Reader
from packmul._files.target import Target
from packmul._files.tools.bitsandbytes import BitsandbytesReader, BitsandbytesTarget
from packmul._files.tools.floats import FloatTarget
from packmul._files.tools.gpt_oss import GptOssReader
from packmul._files.tools.metal import MetalReader, MetalTarget
from packmul._files.tools.mlx.reading import MlxReader
from packmul._files.tools.mlx.writing import MlxTarget
from packmul._files.tools.own import OwnReader, OwnTarget

_TOOLS: tuple[tuple[type[Reader] | None, type[Target] | None], ...] = (
    (OwnReader, OwnTarget),
    (MlxReader, MlxTarget),
    (MetalReader, MetalTarget),
    (BitsandbytesReader, BitsandbytesTarget),
    (GptOssReader, None),
    (None, FloatTarget),
)
READERS = {reader.method: reader for reader, _ in _TOOLS if reader}
TARGETS = {target.layout: target for _, target in _TOOLS if target}


def quantization_of(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """A config's quantization settings, with `quant_method` set to one of `READERS`."""
    text_config = config.get("text_config") or {}
    settings = config.get("quantization") or config.get("quantization_config")
    settings = settings or text_config.get("quantization_config")
    if not settings:
        return None
    if not isinstance(settings, dict):
        raise ValueError(
            f"config.json: the quantization settings must be an object, not {settings!r}"
        )
    for method, reader in READERS.items():
        if reader.recognizes(settings):
            return settings | {"quant_method": method}
    *titles, last = (reader.title for reader in READERS.values())
    raise ValueError(
        f"the model is quantized with {_title_of(settings)}; packmul reads {', '.join(titles)} "
        f"and {last} checkpoints"
    )


def reader_for(settings: Mapping[str, Any] | None) -> Reader:
    """`settings` come from `quantization_of`."""
    return READERS[settings["quant_method"]](settings) if settings else Reader({})


def _title_of(settings: Mapping[str, Any]) -> str:
    method = str(settings.get("quant_method", "unnamed")).lower()
    titles = {"gptq": "GPTQ", "awq": "AWQ"}
    return "LLM.int8" if settings.get("load_in_8bit") else titles.get(method, method)
