"""The files in a model's folder."""

import json
import os
import re
from pathlib import Path
from typing import Any

from packmul._files.stand_ins import is_stand_in

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
MODULES = "modules.json"  # of sentence-transformers
TEMPLATES = "additional_chat_templates"
LARGEST_JSON = 100_000_000  # which is also the limit of a safetensors header

GPTQ_SETTINGS = "quantize_config.json"
NUMBERED_SHARDS = "model-*-of-*.safetensors"
GGUF_PARTS = "part-*.gguf"  # in the stand-in for a GGUF file


def is_named(folder: Path, message: str) -> bool:
    """Whether `message` gives the path of `folder`, or of something in it."""
    return bool(re.search(rf"(?<![^\s'(]){re.escape(str(folder))}(?![^\s/:',])", message))


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} has no {path.name}")
    content = parse_json(path)
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content


def parse_json(path: Path) -> Any:
    if path.stat().st_size > LARGEST_JSON:
        raise ValueError(f"{path} is over the limit of {LARGEST_JSON:,} bytes")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def weight_files(folder: Path) -> list[Path]:
    """Safetensors files have the same precedence as in Transformers."""
    if parts := gguf_parts(folder):
        return parts
    if is_single(folder):
        return [folder / "model.safetensors"]
    if not (folder / INDEX).is_file():
        if shards := sorted(folder.glob(NUMBERED_SHARDS)):
            total = shards[0].stem.rpartition("-")[2]
            if total.isdecimal() and len(shards) < int(total):
                raise FileNotFoundError(
                    f"{folder} has only {len(shards)} of its {int(total)} shards"
                )
            return shards
        raise FileNotFoundError(f"{folder} has no model.safetensors; pickled weights are not read")
    indexed = indexed_shards(folder / INDEX)
    for name, tensor in indexed.items():
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder / name}, which holds {tensor}, is missing")
    return [folder / name for name in sorted(indexed)]


def gguf_parts(folder: Path) -> list[Path]:
    """The real files, if `folder` stands in for GGUF ones."""
    parts = sorted(folder.glob(GGUF_PARTS)) if is_stand_in(folder) else []
    return [part.readlink() for part in parts]


def name_of_weights(folder: Path) -> str | None:
    """That of the one file of weights, if the settings give it another than the usual."""
    file = folder / CONFIG
    name = read_json(file).get("transformers_weights") if file.is_file() else None
    usual = (folder / "model.safetensors").exists() or (folder / INDEX).exists()
    if name is None and not usual and (file := folder / GPTQ_SETTINGS).is_file():
        settings = read_json(file)
        by_default = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g"
        name = f"{settings.get('model_file_base_name') or by_default}.safetensors"
    if name is not None and not re.fullmatch(r"[^/\0]*\.safetensors", str(name)):
        key = "transformers_weights" if file.name == CONFIG else "model_file_base_name"
        raise ValueError(f"{file}: {key} must be a safetensors file in the folder, not {name!r}")
    return None if name == "model.safetensors" else name


def is_single(folder: Path) -> bool:
    """An index beside model.safetensors is stale, unless that is one of its shards."""
    single, shards = Path("model.safetensors"), named_shards(folder)
    return (folder / single).is_file() and not (single in shards and len(shards) > 1)


def named_shards(folder: Path) -> set[Path]:
    try:
        return set(indexed_shards(folder / INDEX))
    except (ValueError, FileNotFoundError):
        return set()


def indexed_shards(index: Path) -> dict[Path, str]:
    """Each file that an index names, with one of the tensors in it."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{index} has no weight_map")
    shards: dict[str, str] = {}
    for tensor, name in weight_map.items():
        if not isinstance(name, str) or (name not in shards and _leaves(index.parent, name)):
            raise ValueError(f"{index} puts {tensor} outside the folder, in {name!r}")
        shards.setdefault(name, tensor)
    return {Path(name): tensor for name, tensor in shards.items()}


def module_folders(folder: Path) -> list[Path]:
    """The folders that modules.json names, relative to `folder`. An empty one may be absent."""
    file = folder / MODULES
    modules = parse_json(file) if file.is_file() else []
    if not isinstance(modules, list) or not all(isinstance(each, dict) for each in modules):
        raise ValueError(f"{file} must hold a list of JSON objects")
    names = [module.get("path") or "" for module in modules]
    for name in names:
        if not isinstance(name, str) or _leaves(folder, name):
            raise ValueError(f"{file} puts a module outside the folder, in {name!r}")
    return sorted({Path(name) for name in names} - {Path()})


def _leaves(folder: Path, name: str) -> bool:
    """Whether a path that a file gives goes out of `folder`, or into one such as `.git`."""
    path = Path(name)
    if path.is_absolute() or "\0" in name or ".." in path.parts:
        return True
    inner = path if (folder / path).is_dir() else path.parent
    if any(part.startswith(".") for part in inner.parts):
        return True
    # A folder of links is also the one that its weights or config are really in.
    marks = (folder / CONFIG, *folder.glob("*.safetensors")) if inner.name else ()
    homes = [folder.resolve(), *(mark.resolve().parent for mark in marks if mark.is_file())]
    return not any(map((folder / inner).resolve().is_relative_to, homes))


def files_under(folder: Path) -> list[Path]:
    """Relative to `folder`, which may be absent. Links to folders inside it are not followed."""
    found = (Path(root, name) for root, _, names in os.walk(folder) for name in names)
    return sorted(path.relative_to(folder) for path in found)


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(name)) for name in ("tokenizer*", "vocab.*", "*.model"))


def template_file(folder: Path) -> Path:
    """The file that has the chat template, if there is one."""
    files = (folder / "chat_template.jinja", folder / "chat_template.json")
    return next(filter(Path.is_file, files), folder / "tokenizer_config.json")


def generation_config(folder: Path) -> dict[str, Any]:
    file = folder / "generation_config.json"
    return read_json(file) if file.is_file() else {}


def end_tokens(folder: Path, in_config: object) -> list[int]:
    given = generation_config(folder).get("eos_token_id")
    file = folder / (CONFIG if given is None else "generation_config.json")
    given = in_config if given is None else given
    ids: list[Any] = given if isinstance(given, list) else [] if given is None else [given]
    if any(type(each) is not int for each in ids):
        raise ValueError(f"{file}: eos_token_id must be a token id or a list, not {given!r}")
    return ids
