"""Finding a model's folder and the files in it."""

import glob
import json
import os
import re
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from packmul._files.stand_ins import stand_in

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
MODULES = "modules.json"  # of sentence-transformers
TEMPLATES = "additional_chat_templates"
LARGEST_JSON = 100_000_000  # which is also the limit of a safetensors header

# Tokenizers, templates, licences and the like: whatever makes a model usable and is not a weight.
_SIDE_FILES = (
    *("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.spm", "*.md", "*.py"),
    *("LICENSE*", "NOTICE*"),
)
_NUMBERED_SHARDS = "model-*-of-*.safetensors"
# A module's weights, in forms that are not needed beside safetensors.
_PICKLES = "pytorch_model*"
_EXPORTS = ("*.onnx", "*.onnx_data", "*.h5", "*.msgpack", "*.ot", "*openvino_model*")


def resolve(
    model: str | os.PathLike[str], revision: str | None = None, with_modules: bool = False
) -> Path:
    """The folder `model`, or the download of the hub model of that name."""
    path = Path(model).expanduser()
    if path.is_dir():
        if revision is not None:
            raise ValueError(f"{model} is a folder, and only a name on the Hub has revisions")
        return _without_marks(path)
    if path.exists():
        raise ValueError(f"{model} is a file; give the folder that holds config.json")

    # The first files say which others are needed, and those come from the same commit.
    name = os.fspath(model)
    path = _download(name, revision, ["model.safetensors", *_SIDE_FILES], ["*/*"])
    wanted = [f"{TEMPLATES}/*"]
    if not _is_single(path):
        shards = indexed_shards(path / INDEX) if (path / INDEX).is_file() else {}
        wanted += [glob.escape(str(shard)) for shard in shards] or [_NUMBERED_SHARDS]
    _download(name, path.name, wanted)
    if with_modules and (modules := module_folders(path)):
        inside = {module: f"{glob.escape(str(module))}/*" for module in modules}
        _download(name, path.name, list(inside.values()), [f"*/{_PICKLES}", *_EXPORTS])
        if bare := [m for m in modules if not any((path / m).rglob("*.safetensors"))]:
            _download(name, path.name, [inside[module] + _PICKLES for module in bare])
    return _without_marks(path)


def _download(
    name: str, revision: str | None, wanted: list[str], unwanted: Sequence[str] = ()
) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError, RevisionNotFoundError

    wanted = [CONFIG, *wanted]  # the client warns when nothing matches
    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=wanted, ignore_patterns=list(unwanted)
            )
        )
    except HFValidationError:
        raise FileNotFoundError(f"{name}: no such folder") from None
    except RevisionNotFoundError:
        raise FileNotFoundError(f"{name} has no revision {revision} on the Hub") from None
    except Exception as error:  # the hub's client raises those of its HTTP library too
        cause = str(error).strip().partition("\n")[0].removeprefix("Got: ")
        at = f" at revision {revision}" if revision else ""
        raise FileNotFoundError(
            f"{name} is not a folder, and can't be had from the Hugging Face Hub{at}: {cause}"
        ) from None


def tidied(folder: Path) -> Path:
    """`folder`, or a stand-in for it if Transformers could not read it as it is."""
    return _with_plain_shards(_without_marks(folder))


def _without_marks(folder: Path) -> Path:
    """Editors give JSON a byte-order mark. Transformers and the tokenizers take plain UTF-8."""
    marked = []
    for file in filter(Path.is_file, folder.glob("*.json")):
        with file.open("rb") as opened:
            if json.detect_encoding(opened.read(4)) != "utf-8":
                marked.append(file)
    if not marked:
        return folder
    return stand_in(folder, {file.name: json.dumps(_parse(file)) for file in marked})


def _with_plain_shards(folder: Path) -> Path:
    """Transformers needs metadata, unpickles by suffix, and takes model.safetensors for all."""
    shards = sorted(_named_shards(folder))
    if not shards or _is_single(folder):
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


def is_named(folder: Path, message: str) -> bool:
    """Whether `message` gives the path of `folder`, or of something in it."""
    return bool(re.search(rf"(?<![^\s'(]){re.escape(str(folder))}(?![^\s/:',])", message))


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
    if _is_single(folder):
        return [folder / "model.safetensors"]
    if not (folder / INDEX).is_file():
        if shards := sorted(folder.glob(_NUMBERED_SHARDS)):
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


def _is_single(folder: Path) -> bool:
    """An index beside model.safetensors is stale, unless that is one of its shards."""
    single, shards = Path("model.safetensors"), _named_shards(folder)
    return (folder / single).is_file() and not (single in shards and len(shards) > 1)


def _named_shards(folder: Path) -> set[Path]:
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
    modules = _parse(file) if file.is_file() else []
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


def side_files(folder: Path) -> list[Path]:
    """The files to carry over to a rewritten model, relative to `folder`."""
    found = {
        path
        for path in (*folder.iterdir(), *folder.glob(f"{TEMPLATES}/*"))
        if any(fnmatch(path.name, pattern) for pattern in _SIDE_FILES)
        # Without the adapter's weights, its config would keep Transformers from loading the model.
        and path.name not in (CONFIG, "adapter_config.json")
        and not path.name.endswith(".index.json")
    }
    for module in module_folders(folder):
        names = files_under(folder / module)
        found |= {folder / module / name for name in names if _is_needed(folder / module, name)}
    # A shard may have a name like theirs, or lie in a module's folder.
    found -= {folder / shard for shard in _named_shards(folder)}
    return sorted(path.relative_to(folder) for path in found if path.is_file())


def _is_needed(module: Path, name: Path) -> bool:
    if any(part.startswith(".") for part in name.parts):
        return False
    if fnmatch(name.name, _PICKLES):
        return not any((module / name).parent.glob("*.safetensors"))
    return not any(fnmatch(name.name, pattern) for pattern in _EXPORTS)
