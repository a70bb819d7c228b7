"""The one line that a failure prints."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from packmul._files.folder import CONFIG, gguf_parts, is_named, weight_files
from packmul._files.sources import open_store
from packmul._files.stand_ins import with_real_names


def describe(error: BaseException, subject: str) -> str:
    """`subject` is named if the error is of a kind that was not foreseen."""
    if isinstance(error, OSError) and error.filename and not error.filename2:
        text = f"{error.filename}: {error.strerror}"
    elif isinstance(error, ValueError | TypeError | OSError | ImportError | RuntimeError):
        text = str(error) or type(error).__name__
    elif isinstance(error, MemoryError):
        text = f"out of memory: {error}".removesuffix(": ")
    else:
        text = f"unexpected {type(error).__name__} with {subject}: {error}"
    return " ".join(with_real_names(text).split())


@contextlib.contextmanager
def about(folder: Path) -> Iterator[None]:
    """For work on a model. Code that sees only a tensor or a setting can't say where it is from."""
    try:
        yield
    except ValueError as error:
        message = str(error)
        if is_named(folder, message) or any(str(part) in message for part in gguf_parts(folder)):
            raise
        if message.startswith(CONFIG):
            raise ValueError(f"{folder}/{message}") from None
        raise ValueError(f"{_holder(folder, message)}: {message}") from None


def _holder(folder: Path, message: str) -> Path:
    """The file with the tensor that `message` starts with, or else the folder."""
    with contextlib.suppress(ValueError, OSError, KeyError):
        return open_store(weight_files(folder)).tensors[re.split(r"[\s:\[]", message)[0]].path
    return folder
