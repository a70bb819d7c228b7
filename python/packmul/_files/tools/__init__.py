"""The tools whose checkpoints are read and written. Each has a module here, and a row."""

from collections.abc import Mapping
from typing import Any

from packmul._files.reader import Reader
from packmul._files.stores import Store
from packmul._files.target import Target
from packmul._files.tools.awq import AwqReader
from packmul._files.tools.bitsandbytes import BitsandbytesReader, BitsandbytesTarget, LlmInt8Reader
from packmul._files.tools.compressed_tensors import CompressedTensorsReader, CompressedTensorsTarget
from packmul._files.tools.floats import FloatTarget
from packmul._files.tools.fp8 import Fp8Reader
from packmul._files.tools.gguf.reading import GgufReader
from packmul._files.tools.gguf.writing import GgufTarget
from packmul._files.tools.gpt_oss import GptOssReader
from packmul._files.tools.gptq import GptqReader, GptqTarget
from packmul._files.tools.metal import MetalReader, MetalTarget
from packmul._files.tools.mlx.reading import MlxReader
from packmul._files.tools.mlx.writing import MlxTarget
from packmul._files.tools.own import OwnReader, OwnTarget

_TOOLS: tuple[tuple[type[Reader] | None, type[Target] | None], ...] = (
    (OwnReader, OwnTarget),
    (MlxReader, MlxTarget),
    (MetalReader, MetalTarget),
    (BitsandbytesReader, BitsandbytesTarget),
    (LlmInt8Reader, None),
    (GptOssReader, None),
    (GgufReader, GgufTarget),
    (GptqReader, GptqTarget),
    (AwqReader, None),
    (CompressedTensorsReader, CompressedTensorsTarget),
    (Fp8Reader, None),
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
        f"the model is quantized with {settings.get('quant_method', 'an unnamed method')}; "
        f"packmul reads {', '.join(titles)} and {last} checkpoints"
    )


def reader_class(settings: Mapping[str, Any] | None, store: Store | None = None) -> type[Reader]:
    """`settings` come from `quantization_of`."""
    if store and store.tool:
        return READERS[store.tool]
    return READERS[settings["quant_method"]] if settings else Reader
