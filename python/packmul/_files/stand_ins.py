"""Temporary folders that show a model's files as a stricter reader needs them."""

import atexit
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

_REAL_NAMES: dict[str, str] = {}


def stand_in(folder: Path, changes: Mapping[str, str | Path | None]) -> Path:
    """Links to what is in `folder`, but for the names given a text, another target, or nothing.

    It lasts until exit.
    """
    made = Path(tempfile.mkdtemp(prefix="packmul-")) / folder.resolve().name
    atexit.register(shutil.rmtree, made.parent, ignore_errors=True)
    made.mkdir()
    _REAL_NAMES[str(made)] = str(folder)
    for name, content in {**{each.name: each for each in folder.iterdir()}, **changes}.items():
        if isinstance(content, str):
            (made / name).write_text(content, encoding="utf-8")
        elif content is not None:
            (made / name).symlink_to(content.absolute())
            _REAL_NAMES[str(made / name)] = str(content)
    return made


def with_real_names(message: str) -> str:
    """The latest come first, since one stand-in may be for another."""
    for name, real in reversed(_REAL_NAMES.items()):
        message = message.replace(name, real)
    return message
