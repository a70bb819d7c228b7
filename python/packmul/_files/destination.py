"""An output folder that appears whole or not at all, and replaces only what it may."""

import contextlib
import fcntl
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from packmul._files import folder

# Files that belong to whichever model is in a folder.
_MODEL_FILES = (
    *("config.json", "generation_config.json", "model*.safetensors", folder.INDEX),
    *("tokenizer.*", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.*", "merges.txt", "chat_template.*"),
)


def check_destination(out: Path, source: Path | None, overwrite: bool) -> None:
    """`source` is None until the input has been downloaded, and then this is called again."""
    if source is not None and out.is_dir() and _holds(out, source):
        raise ValueError(f"{out} holds the input; write somewhere else")
    _recover(out.resolve())
    if not out.exists():
        return
    if not out.is_dir():
        raise FileExistsError(f"{out} exists and is not a folder")
    if any(out.iterdir()):
        if not (out / "config.json").exists() or not any(out.glob("model*.safetensors")):
            raise FileExistsError(f"{out} exists and holds something other than a model")
        if not overwrite:
            raise FileExistsError(f"{out} exists; give --overwrite to replace it")
        if source is not None and (other := _stranger(out, source)):
            raise FileExistsError(
                f"{out} also holds {other}, which --overwrite would delete; move it, or write "
                "somewhere else"
            )


def _holds(out: Path, source: Path) -> bool:
    """By identity, since a mount gives a folder a second name that no path resolves to."""
    # A folder of links, such as a hub cache's, is also the files that they lead to.
    places = {source.resolve(), *(p.resolve().parent for p in source.iterdir() if p.is_file())}
    return any(out.samefile(each) for place in places for each in (place, *place.parents))


def _stranger(out: Path, source: Path) -> Path | None:
    """Something in `out` that is neither a model's own file nor due to be copied from `source`."""
    copied = {path for file in folder.side_files(source) for path in (file, file.parent)}
    for path in out.rglob("*"):
        name = path.relative_to(out)
        own = path.parent == out and path.is_file() and any(map(name.match, _MODEL_FILES))
        if not own and name not in copied:
            return name
    return None


@contextlib.contextmanager
def all_or_nothing(out: Path) -> Iterator[Path]:
    """A folder to fill, which replaces `out` if the block succeeds and vanishes if it does not."""
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    replaces = out.is_dir() and any(out.iterdir())
    work = Path(tempfile.mkdtemp(prefix=_prefix(out), dir=out.parent))
    with _claim(work):
        try:
            (work / "new").mkdir()
            yield work / "new"
            _sync(*(work / "new").rglob("*"), work / "new")
            if replaces and out.exists():
                out.rename(work / "old")
            _put_in_place(work / "new", out)
            _sync(out.parent)  # before the old model is deleted
        finally:
            _clear(work, out)


def _sync(*paths: Path) -> None:
    for path in paths:
        # Some file systems can't sync a folder, and one may be writable but not readable.
        with contextlib.suppress(OSError) if path.is_dir() else contextlib.nullcontext():
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _put_in_place(new: Path, out: Path) -> None:
    try:
        new.rename(out)
    except OSError:
        if not out.exists():
            raise
        aside = new.rename(tempfile.mkdtemp(prefix=f"{out.name}-", dir=out.parent))
        raise FileExistsError(
            f"{out} was made by something else meanwhile, so the result is in {aside}"
        ) from None


def _prefix(out: Path) -> str:
    return f".{out.name}.partial-"


@contextlib.contextmanager
def _claim(work: Path) -> Iterator[bool]:
    """Whether no living process has `work`. Where folders can't be locked, that is never known."""
    descriptor = os.open(work, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            claimed = True
        except OSError:
            claimed = False
        yield claimed
    finally:
        os.close(descriptor)


def _recover(out: Path) -> None:
    """Clears up after a run that was killed."""
    for work in out.parent.glob(f"{glob.escape(_prefix(out))}*"):
        with contextlib.suppress(OSError), _claim(work) as abandoned:
            if abandoned and any(work.iterdir()):  # an empty one may be about to be claimed
                _clear(work, out)


def _clear(work: Path, out: Path) -> None:
    if (work / "old").exists() and not out.exists():
        (work / "old").rename(out)
    shutil.rmtree(work, ignore_errors=True)
