"""Showing a folder, as its tool or its owner left it, in the one form that readers take."""

import json
from pathlib import Path

from packmul._files.folder import (
    CONFIG,
    GPTQ_SETTINGS,
    INDEX,
    is_single,
    name_of_weights,
    named_shards,
    parse_json,
    read_json,
)
from packmul._files.stand_ins import stand_in
from packmul._files.stores.safetensors import SafetensorsStore


def for_us(folder: Path) -> Path:
    """`folder`, or a stand-in for it."""
    return _with_usual_names(_without_marks(folder))


def for_transformers(folder: Path) -> Path:
    return _with_plain_shards(for_us(folder))


def _with_usual_names(folder: Path) -> Path:
    """AutoGPTQ names its file after its settings, and may keep those only beside the config."""
    if not (folder / CONFIG).is_file():
        return folder
    given = read_json(folder / CONFIG)
    config = {key: value for key, value in given.items() if key != "transformers_weights"}
    changes: dict[str, str | Path | None] = {}
    if name := name_of_weights(folder):
        changes = {"model.safetensors": folder / name, INDEX: None}
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder} has no {name}")
    # Converters have copied this file to models that are not GPTQ's.
    if (folder / GPTQ_SETTINGS).is_file() and "quantization" not in config:
        own = config.get("quantization_config")
        if isinstance(own, dict) and own.get("quant_method") == "gptq":
            config["quantization_config"] = read_json(folder / GPTQ_SETTINGS) | own
        elif own is None and _has_gptq_weights(folder / (name or "model.safetensors")):
            settings = read_json(folder / GPTQ_SETTINGS)
            config["quantization_config"] = {"quant_method": "gptq"} | settings
    if config != given:
        changes[CONFIG] = json.dumps(config)
    return stand_in(folder, changes | {GPTQ_SETTINGS: None}) if changes else folder


def _has_gptq_weights(file: Path) -> bool:
    index = file.with_name(INDEX)
    if not file.is_file():
        return index.is_file() and b'.qweight"' in index.read_bytes()
    return any(name.endswith(".qweight") for name in SafetensorsStore([file]).tensors)


def _without_marks(folder: Path) -> Path:
    """Editors give JSON a byte-order mark. Transformers and the tokenizers take plain UTF-8."""
    marked = []
    for file in filter(Path.is_file, folder.glob("*.json")):
        with file.open("rb") as opened:
            if json.detect_encoding(opened.read(4)) != "utf-8":
                marked.append(file)
    if not marked:
        return folder
    return stand_in(folder, {file.name: json.dumps(parse_json(file)) for file in marked})


def _with_plain_shards(folder: Path) -> Path:
    """Transformers needs metadata, unpickles by suffix, and takes model.safetensors for all."""
    shards = sorted(named_shards(folder))
    if not shards or is_single(folder):
        return folder
    index = read_json(folder / INDEX)
    if isinstance(index.get("metadata"), dict) and all(
        shard.suffix == ".safetensors" and shard != Path("model.safetensors") for shard in shards
    ):
        return folder
    names = {shard: f"shard-{i}.safetensors" for i, shard in enumerate(shards)}
    places = {tensor: names[Path(shard)] for tensor, shard in index["weight_map"].items()}
    links = {name: folder / shard for shard, name in names.items()}
    plain = json.dumps({"metadata": {}, "weight_map": places})
    return stand_in(folder, {"model.safetensors": None, INDEX: plain, **links})
