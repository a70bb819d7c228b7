"""Temporary folders that show a model's files as a stricter reader needs them."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

_REAL_NAMES: dict[str, str] = {}


def stand_in(original: Path, changes: Mapping[str, str | bytes | Path | None]) -> Path:
    """Links to what is in a folder, but for the names given a content, another target, or nothing.

    `original` may also be a file that is to be shown as a folder. The result lasts until exit.
    """
    made = Path(tempfile.mkdtemp(prefix="packmul-")) / original.resolve().name
    atexit.register(_remove, made.parent, os.getpid())
    made.mkdir()
    _REAL_NAMES[str(made)] = str(original)
    present = {each.name: each for each in original.iterdir()} if original.is_dir() else {}
    for name, content in {**present, **changes}.items():
        if isinstance(content, Path):
            (made / name).symlink_to(content.absolute())
            _REAL_NAMES[str(made / name)] = str(content)
        elif content is not None:
            (made / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return made


def _remove(folder: Path, maker: int) -> None:
    if os.getpid() == maker:  # and not a forked child
        shutil.rmtree(folder, ignore_errors=True)


def is_stand_in(folder: Path) -> bool:
    return str(folder) in _REAL_NAMES


def with_real_names(message: str) -> str:
    """The latest come first, since one stand-in may be for another."""
    for name, real in reversed(_REAL_NAMES.items()):
        message = message.replace(name, real)
    return message
