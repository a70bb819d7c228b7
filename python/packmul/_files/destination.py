"""An output folder that appears whole or not at all, and replaces only what it may."""

import contextlib
import fcntl
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


def check_destination(out: Path, source: Path | None, overwrite: bool) -> None:
    # A folder of links, such as a hub cache's, is also the files that they lead to.
    inputs = [source, *source.iterdir()] if source is not None else []
    if any(
        path.resolve().is_relative_to(out.resolve())
        for path in inputs
        if not path.is_dir() or path == source
    ):
        raise ValueError(f"{out} holds the input; write somewhere else")
    _recover(out.resolve())
    if not out.exists():
        return
    if not out.is_dir():
        raise FileExistsError(f"{out} exists and is not a folder")
    if any(out.iterdir()):
        if not (out / "config.json").exists():
            raise FileExistsError(f"{out} exists and holds something other than a model")
        if not overwrite:
            raise FileExistsError(f"{out} exists; give --overwrite to replace it")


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
            if replaces and out.exists():
                out.rename(work / "old")
            _put_in_place(work / "new", out)
        finally:
            _clear(work, out)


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
