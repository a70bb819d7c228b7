"""Tokenizers, templates, licences and the like: what makes a model usable and is not a weight."""

from fnmatch import fnmatch
from pathlib import Path

from packmul._files.folder import (
    CONFIG,
    GPTQ_SETTINGS,
    TEMPLATES,
    files_under,
    module_folders,
    named_shards,
)

PATTERNS = (
    *("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.spm", "*.md", "*.py"),
    *("LICENSE*", "NOTICE*"),
)
# A module's weights, in forms that are not needed beside safetensors.
PICKLES = "pytorch_model*"
EXPORTS = ("*.onnx", "*.onnx_data", "*.h5", "*.msgpack", "*.ot", "*openvino_model*")
# These describe the weights that were, or an adapter that would not load without its own.
_OUTDATED = (CONFIG, GPTQ_SETTINGS, "quant_config.json", "adapter_config.json")


def of(folder: Path) -> list[Path]:
    """The files to carry over to a rewritten model, relative to `folder`."""
    found = {
        path
        for path in (*folder.iterdir(), *folder.glob(f"{TEMPLATES}/*"))
        if any(fnmatch(path.name, pattern) for pattern in PATTERNS)
        and path.name not in _OUTDATED
        and not path.name.endswith(".index.json")
    }
    for module in module_folders(folder):
        names = files_under(folder / module)
        found |= {folder / module / name for name in names if _is_needed(folder / module, name)}
    # A shard may have a name like theirs, or lie in a module's folder.
    found -= {folder / shard for shard in named_shards(folder)}
    return sorted(path.relative_to(folder) for path in found if path.is_file())


def _is_needed(module: Path, name: Path) -> bool:
    if any(part.startswith(".") for part in name.parts):
        return False
    if fnmatch(name.name, PICKLES):
        return not any((module / name).parent.glob("*.safetensors"))
    return not any(fnmatch(name.name, pattern) for pattern in EXPORTS)
