"""Telling a model's own files from whatever else is in its folder."""

import contextlib
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from packmul._files import folder

_INDEXES = (folder.INDEX, "pytorch_model.bin.index.json")
_NUMBER = "[0-9]" * 5
_WEIGHTS = (
    *("model.safetensors", f"model-{_NUMBER}-of-{_NUMBER}.safetensors", *_INDEXES),
    *("pytorch_model.bin", f"pytorch_model-{_NUMBER}-of-{_NUMBER}.bin"),
)
# What loaders look for by name, so that one left from another model would be mixed in.
_NAMES = (
    *_WEIGHTS,
    *(folder.CONFIG, "generation_config.json", "quantize_config.json", "quantization_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "normalizer.json", "tekken.json", "qwen.tiktoken"),
    *("tokenizer.model", "tiktoken.model", "spiece.model", "spm.model", "sentencepiece*.model"),
    *("source.spm", "target.spm", "chat_template.jinja", "chat_template.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *(folder.MODULES, "sentence_*_config.json", "config_sentence_transformers.json"),
    "router_config.json",
)


def holds_model(path: Path) -> bool:
    try:
        config = folder.read_json(path / folder.CONFIG)
    except (ValueError, FileNotFoundError):
        return False
    # Any one of these signs may be another program's.
    signs = sum(
        bool(config.get(key)) for key in ("model_type", "architectures", "quantization_config")
    )
    return signs + any(any(path.glob(name)) for name in _WEIGHTS) >= 2


def own_files(path: Path) -> set[Path]:
    """The files that a loader would take as part of a model in `path`, relative to it."""
    names = [Path(each.name) for each in path.iterdir()]
    with contextlib.suppress(ValueError):  # a damaged list names nothing
        for module in folder.module_folders(path):
            names += [module / name for name in folder.files_under(path / module)]
    own = {name for name in names if any(fnmatchcase(name.name, each) for each in _NAMES)}
    own |= {file.relative_to(path) for file in path.glob(f"{folder.TEMPLATES}/*.jinja")}
    own.update(_shards(path))
    return {name for name in own if not obstacle(path, name)}


def obstacle(path: Path, name: Path) -> Path | None:
    """What keeps `name` from being a file in `path` itself: a folder, or a link on the way."""
    for parent in (path / parent for parent in name.parents if parent.name):
        if parent.is_symlink() or parent.is_file():
            return parent
    return path / name if (path / name).is_dir() else None


def _shards(path: Path) -> Iterator[Path]:
    """An index may name anything, so only what looks like weights counts."""
    for index in _INDEXES:
        with contextlib.suppress(ValueError, FileNotFoundError):
            for name in folder.indexed_shards(path / index):
                if (path / name).is_file() and _is_weights(path / name):
                    yield name


def _is_weights(file: Path) -> bool:
    if file.suffix in (".safetensors", ".bin"):
        return True
    with file.open("rb") as opened:
        return opened.read(9)[4:] == b"\0\0\0\0{"
