"""Finding a model's folder and the files in it."""

import atexit
import json
import os
import shutil
import tempfile
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

INDEX = "model.safetensors.index.json"
LARGEST_JSON = 100_000_000  # which is also the limit of a safetensors header

# Tokenizers, templates, licences and the like: whatever makes a model usable and is not a weight.
_SIDE_FILES = (
    *("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.spm", "*.md", "*.py"),
    *("LICENSE*", "NOTICE*"),
)
_TEMPLATE_FOLDER = "additional_chat_templates"


def resolve(model: str | os.PathLike[str]) -> Path:
    """The folder `model`, or the download of the hub model of that name."""
    path = Path(model).expanduser()
    if path.is_dir():
        return tidied(path)
    if path.exists():
        raise ValueError(f"{model} is a file; give the folder that holds config.json")

    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError

    try:
        downloaded = Path(
            snapshot_download(
                os.fspath(model),
                allow_patterns=["model*.safetensors", *_SIDE_FILES],
                ignore_patterns=["*/*.json", "*/*.txt", "*/*.model", "*/*.safetensors"],
            )
        )
    except HFValidationError:
        raise FileNotFoundError(f"{model}: no such folder") from None
    except Exception as error:  # the hub's client raises those of its HTTP library too
        cause = str(error).strip().partition("\n")[0].removeprefix("Got: ")
        raise FileNotFoundError(
            f"{model} is not a folder, and can't be had from the Hugging Face Hub: {cause}"
        ) from None
    return tidied(downloaded)


def tidied(folder: Path) -> Path:
    """`folder`, or if an editor has given its JSON a byte-order mark, a stand-in without those.

    Transformers and the tokenizers take only plain UTF-8. The stand-in lasts until exit.
    """
    encodings = {}
    for file in filter(Path.is_file, folder.glob("*.json")):
        with file.open("rb") as opened:
            encodings[file] = json.detect_encoding(opened.read(4))
    if set(encodings.values()) <= {"utf-8"}:
        return folder
    stand_in = Path(tempfile.mkdtemp(prefix="packmul-")) / folder.resolve().name
    atexit.register(shutil.rmtree, stand_in.parent, ignore_errors=True)
    stand_in.mkdir()
    for file in folder.iterdir():
        if encodings.get(file, "utf-8") == "utf-8":
            (stand_in / file.name).symlink_to(file.absolute())
        else:
            (stand_in / file.name).write_text(json.dumps(_parse(file)), encoding="utf-8")
    return stand_in


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} has no {path.name}")
    content = _parse(path)
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content


def _parse(path: Path) -> Any:
    if path.stat().st_size > LARGEST_JSON:
        raise ValueError(f"{path} is over the limit of {LARGEST_JSON:,} bytes")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files, by the same precedence as in Transformers."""
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    if not (folder / INDEX).is_file():
        if shards := sorted(folder.glob("model-*-of-*.safetensors")):
            total = shards[0].stem.rpartition("-")[2]
            if total.isdecimal() and len(shards) < int(total):
                raise FileNotFoundError(
                    f"{folder} has only {len(shards)} of its {int(total)} shards"
                )
            return shards
        raise FileNotFoundError(f"{folder} has no model.safetensors; pickled weights are not read")
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{folder / INDEX} has no weight_map")
    for tensor, name in weight_map.items():
        if not isinstance(name, str) or Path(name).name != name:
            raise ValueError(f"{folder / INDEX} puts {tensor} outside the folder, in {name!r}")
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder / name}, which holds {tensor}, is missing")
    return [folder / name for name in sorted(set(weight_map.values()))]


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(name)) for name in ("tokenizer*", "vocab.*", "*.model"))


def side_files(folder: Path) -> list[Path]:
    """The files to carry over to a rewritten model, relative to `folder`."""
    found = [*folder.iterdir(), *folder.glob(f"{_TEMPLATE_FOLDER}/*")]
    return sorted(
        path.relative_to(folder)
        for path in found
        if path.is_file()
        and any(fnmatch(path.name, pattern) for pattern in _SIDE_FILES)
        and path.name != "config.json"
        and not path.name.endswith(".index.json")
    )
