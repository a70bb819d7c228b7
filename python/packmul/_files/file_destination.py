"""An output that is one GGUF file: it is there whole, or not at all."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from packmul._files import folder, swap
from packmul._files.destination import JOURNAL, WORK, Destination, locked, made
from packmul._files.stores.gguf import is_gguf

RESULT = "model.gguf"  # in the folder that is filled


class FileDestination(Destination):
    @property
    def journal(self) -> Path:
        return self.path.with_name(f".{self.path.name}{JOURNAL}")

    def check(self, source: Path | None) -> None:
        if self.path.is_dir():
            raise FileExistsError(f"{self.path} is a folder, but GGUF needs the name of a file")
        if not self.path.exists():
            return
        if source is not None and any(map(self.path.samefile, folder.gguf_parts(source))):
            raise ValueError(f"{self.path} is the input; write somewhere else")
        if not self.path.is_file() or (self.path.stat().st_size and not is_gguf(self.path)):
            raise FileExistsError(f"{self.path} exists, and is not a GGUF file")
        if self.path.stat().st_size and not self.overwrite:
            raise FileExistsError(f"{self.path} exists; give --overwrite to replace it")

    @contextlib.contextmanager
    def filling(self) -> Iterator[Path]:
        beside = self.path.parent.resolve()
        work = beside / f".{self.path.name}{WORK}"
        if work.is_symlink():
            raise FileExistsError(f"{work} is a link; remove it")
        try:
            with made(beside), _emptied(work, self.path) as new:
                yield new
                swap.sync(new / RESULT)
                self._move_in(new / RESULT)
                swap.sync_folder(beside)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # which name no file
                raise OSError(f"can't write {self.path}: {error.strerror}") from None
            raise

    def _move_in(self, result: Path) -> None:
        try:
            self.check(None)
        except FileExistsError as error:  # it changed meanwhile, and the work may be hours'
            aside = result.rename(self.path.with_name(f"{self.path.name}.{os.getpid()}.gguf"))
            raise FileExistsError(f"{error}. The result is {aside}") from None
        if self.path.exists():
            shutil.copymode(self.path, result)
        result.replace(self.path)


@contextlib.contextmanager
def _emptied(work: Path, out: Path) -> Iterator[Path]:
    new = work / "new"
    try:
        with locked(work / "lock", out):
            shutil.rmtree(new, ignore_errors=True)  # after a run that was killed
            new.mkdir()
            try:
                yield new
            finally:
                shutil.rmtree(new, ignore_errors=True)
    finally:
        with contextlib.suppress(OSError):
            work.rmdir()
