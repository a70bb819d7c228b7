"""Downloading from the Hugging Face Hub only what will be read."""

import glob
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from packmul._files import folder, side_files


def download_model(name: str, revision: str | None, with_modules: bool) -> Path:
    # The first files say which others are needed, and those come from the same commit.
    first = [folder.CONFIG, "model.safetensors", *side_files.PATTERNS]
    path = _download(name, revision, first, ["*/*"])
    wanted = [folder.CONFIG, f"{folder.TEMPLATES}/*"]  # the client warns when nothing matches
    if own_name := folder.name_of_weights(path):
        wanted += [glob.escape(own_name)]
    elif not folder.is_single(path):
        index = path / folder.INDEX
        shards = folder.indexed_shards(index) if index.is_file() else {}
        wanted += [glob.escape(str(shard)) for shard in shards] or [folder.NUMBERED_SHARDS]
    _download(name, path.name, wanted)
    if with_modules and (modules := folder.module_folders(path)):
        inside = {module: f"{glob.escape(str(module))}/*" for module in modules}
        unwanted = [f"*/{side_files.PICKLES}", *side_files.EXPORTS]
        _download(name, path.name, [folder.CONFIG, *inside.values()], unwanted)
        if bare := [m for m in modules if not any((path / m).rglob("*.safetensors"))]:
            pickles = [inside[module] + side_files.PICKLES for module in bare]
            _download(name, path.name, [folder.CONFIG, *pickles])
    return path


def download_files(name: str, files: list[str]) -> Path:
    return _download(name, None, files)


def download_gguf(name: str, tag: str, revision: str | None) -> Path:
    """The file whose name ends with `tag`, such as Q4_K_M, or is it. Of a split one, the first."""
    if tag.lower().endswith(".gguf"):
        patterns = [re.sub(r"-\d{5}(?=-of-\d{5}\.gguf$)", "-?????", glob.escape(tag))]
    else:
        any_case = "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in tag)
        ends = (".gguf", "-?????-of-?????.gguf")
        patterns = [f"{start}{any_case}{end}" for start in ("", "*[-._/]") for end in ends]
    # Vision towers, and Unsloth's own mixes unless they are asked for, end with such tags too.
    unwanted = [each for each in ("*mmproj*", "*[-_.]UD-*") if each.strip("*[-_.]") not in tag]
    path = _download(name, revision, patterns, unwanted)

    found = [
        file
        for file in map(str, folder.files_under(path))  # the cache may hold others too
        if any(fnmatchcase(file, each) for each in patterns)
        and not any(fnmatchcase(file, each) for each in unwanted)
    ]
    firsts = [file for file in found if not re.search(r"-(?!00001)\d{5}-of-\d{5}\.gguf$", file)]
    if not firsts:
        raise FileNotFoundError(f"{name} has no GGUF file for {tag}")
    if len(firsts) > 1:
        raise ValueError(f"{name} has {' and '.join(firsts)}; name one as {name}:FILE")
    return path / firsts[0]


def _download(
    name: str, revision: str | None, wanted: list[str], unwanted: Sequence[str] = ()
) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError, RevisionNotFoundError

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
