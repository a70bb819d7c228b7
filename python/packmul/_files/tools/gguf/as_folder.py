"""Showing a GGUF file as a Transformers folder, so that all that reads one reads it too."""

import json
import warnings
from pathlib import Path
from typing import Any

import safetensors.numpy

from packmul._blueprints.settings import UnsupportedError
from packmul._files.config import check_config
from packmul._files.folder import CONFIG, GGUF_PARTS
from packmul._files.stand_ins import stand_in
from packmul._files.stores.gguf import GgufStore, parts_of, read_header
from packmul._files.tools.gguf import rope
from packmul._files.tools.gguf.config import config_of
from packmul._files.tools.gguf.vocabulary import Vocabulary
from packmul._files.weight import naming


def as_folder(file: Path) -> Path:
    parts = parts_of(file)
    metadata, store = read_header(parts[0]).metadata, GgufStore(parts)
    files: dict[str, str | bytes | Path | None] = {
        GGUF_PARTS.replace("*", f"{index:05}"): part for index, part in enumerate(parts)
    }
    with naming(file):
        ropes = {name: store.read(name) for name in rope.TENSORS if name in store.tensors}
        config = config_of(metadata, {n: each.shape for n, each in store.tensors.items()}, ropes)
        if metadata.get("tokenizer.ggml.model") not in (None, "none", "no_vocab"):
            try:
                vocabulary = Vocabulary(metadata)
                files |= vocabulary.files()
                config |= _token_ids(vocabulary)
            except UnsupportedError as error:
                warnings.warn(f"{file} opens with no tokenizer: {error}", stacklevel=1)
    check_config(config, file)
    if any(each.blocks for each in store.tensors.values()):
        config["quantization_config"] = {"quant_method": "gguf"}
    # Transformers wants a file of weights, though we read them all.
    files["model.safetensors"] = safetensors.numpy.save({}, {"format": "pt"})
    return stand_in(file, files | {CONFIG: json.dumps(config)})


def _token_ids(vocabulary: Vocabulary) -> dict[str, Any]:
    ends = vocabulary.end_tokens()
    return {
        "bos_token_id": vocabulary.roles.get("bos"),
        "eos_token_id": ends if len(ends) > 1 else next(iter(ends), None),
    }
