"""From what a user calls a model to a folder with a config.json, and the store of its tensors."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from packmul._files import folder, hub, tidying
from packmul._files.stores import Store
from packmul._files.stores.gguf import GgufStore, is_gguf
from packmul._files.stores.safetensors import SafetensorsStore
from packmul._files.tools.gguf.as_folder import as_folder

_TAGGED = re.compile(r"([\w.-]+/[\w.-]+):([\w./-]+)")


def resolve(
    model: str | os.PathLike[str], revision: str | None = None, with_modules: bool = False
) -> Path:
    """`model` is a folder, a GGUF file, or a name on the Hub, with a colon and a tag for GGUF."""
    path = Path(model).expanduser()
    if path.exists() and revision is not None:
        kind = "folder" if path.is_dir() else "file"
        raise ValueError(f"{model} is a {kind}, and only a name on the Hub has revisions")
    if file := gguf_file(model, revision):
        return as_folder(file)
    if path.is_dir():
        return tidying.for_us(path)
    if path.exists():
        raise ValueError(f"{model} is a file, and not GGUF; give the folder that holds config.json")
    path = hub.download_model(os.fspath(model), revision, with_modules)
    if not (path / folder.CONFIG).exists():
        raise FileNotFoundError(f"{model} has no config.json; for GGUF, add a tag such as :Q4_K_M")
    return tidying.for_us(path)


def gguf_file(model: str | os.PathLike[str], revision: str | None = None) -> Path | None:
    """The GGUF file that `model` names, if it does. A folder may hold one, and no safetensors."""
    path = Path(model).expanduser()
    if path.is_dir():
        return None if any(path.glob("*.safetensors")) else _only_gguf(path)
    if path.exists():
        return path if path.suffix.lower() == ".gguf" or is_gguf(path) else None
    if tagged := _TAGGED.fullmatch(os.fspath(model)):
        return hub.download_gguf(tagged[1], tagged[2], revision)
    if path.suffix.lower() == ".gguf":
        raise FileNotFoundError(f"{model}: no such file")
    return None


def open_store(files: Sequence[Path], raw: bool = False) -> Store:
    """If `raw`, bfloat16 is `RAW_BFLOAT16`."""
    return GgufStore(files, raw) if is_gguf(files[0]) else SafetensorsStore(files, raw)


def _only_gguf(path: Path) -> Path | None:
    later_part = re.compile(r".*-(?!00001)\d{5}-of-\d{5}")
    files = [f for f in sorted(path.glob("*.gguf")) if not later_part.fullmatch(f.stem)]
    files = [file for file in files if "mmproj" not in file.name]
    if len(files) > 1:
        raise ValueError(f"{path} has several models, such as {files[0].name}; name the file")
    return next(iter(files), None)
