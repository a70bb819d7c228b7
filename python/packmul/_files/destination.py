"""An output folder that gets a whole model or none, and loses nothing but the model it had."""

import contextlib
import errno
import fcntl
import filecmp
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packmul._files import folder, side_files, swap
from packmul._files.ownership import holds_model, obstacle, own_files

WORK = ".packmul-partial"
JOURNAL = ".packmul-calibration"


@dataclass
class Destination:
    path: Path
    overwrite: bool
    other_inputs: Sequence[Path] = ()
    notes: list[str] = field(default_factory=list)  # on the files of others that were in the way

    @property
    def journal(self) -> Path:
        """A folder for work that is to outlast a run that is killed."""
        return self.path / JOURNAL

    def check(self, source: Path | None) -> None:
        """Refuses before any work is done. `source` is None until it has been downloaded."""
        incoming = side_files.of(source) if source else []
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise FileExistsError(f"{self.path} exists and is not a folder")
        if (self.path / WORK).exists():
            with _workplace(self.path):  # which clears up after a run that was killed
                pass
        if source is not None and self._endangers(source):
            raise ValueError(f"{self.path} holds the input; write somewhere else")
        deleted, _ = self._replaced(source or self.path, incoming)
        for file in filter(Path.exists, self.other_inputs):
            if any((self.path / n).exists() and file.samefile(self.path / n) for n in deleted):
                raise ValueError(f"{file} is an input, and would be deleted with the old model")

    def filling(self) -> contextlib.AbstractContextManager[Path]:
        """A folder to write in, whose content takes effect if the block succeeds."""
        return all_or_nothing(self)

    def _endangers(self, source: Path) -> bool:
        """By identity, since a mount gives a folder a second name that no path resolves to."""
        files = [*source.iterdir(), *(source / name for name in side_files.of(source))]
        with contextlib.suppress(ValueError, OSError):  # opening the input reports these
            files += folder.weight_files(source)
        files = [file for file in files if file.is_file()]
        places = {source.resolve(), *(hop.parent for file in files for hop in _hops(file))}
        if self.overwrite:
            places |= {parent for place in places for parent in place.parents}
        if any(map(self.path.samefile, places)):
            return True
        # A file may be mounted by itself. One with a hard link elsewhere would survive.
        inputs = [status for file in files if (status := file.stat()).st_nlink == 1]
        replaced = [(self.path / name).lstat() for name in own_files(self.path)]
        return any(os.path.samestat(a, b) for a in inputs for b in replaced)

    def _replaced(self, root: Path, incoming: Iterable[Path]) -> tuple[set[Path], set[Path]]:
        """The files to delete, and those to keep under other names, to make way for `incoming`."""
        out, is_model = self.path, holds_model(self.path)
        if os.path.lexists(out / folder.CONFIG) and not is_model:
            raise FileExistsError(
                f"{out} holds something other than a model, to judge by its {folder.CONFIG}"
            )
        if is_model and not self.overwrite:
            raise FileExistsError(f"{out} holds a model; give --overwrite to replace it")
        own = own_files(out)
        deleted, renamed = (own, set()) if is_model else (set(), own)
        for name in sorted(set(incoming) - own):
            if found := obstacle(out, name):
                raise FileExistsError(f"{found} is in the way of the model's {name}; move it")
            if not _is_document(name) and _differs(out / name, root / name):
                renamed.add(name)
        if renamed and not self.overwrite:
            raise FileExistsError(
                f"{out / min(renamed)} is in the model's way; give --overwrite to have it renamed"
            )
        return deleted, renamed

    def _make_way(self, new: Path) -> set[Path]:
        """The files that are to leave. Those that are not a model's come back under other names."""
        out, incoming = self.path, folder.files_under(new)
        deleted, renamed = self._replaced(new, incoming)
        for name in sorted(set(incoming) - deleted - renamed):
            if os.path.lexists(out / name):
                if _differs(out / name, new / name):
                    self.notes.append(f"kept {out / name}, and left out the input's {name}")
                (new / name).unlink()
        for name in sorted(renamed):
            names = (f"{name}.old{i or ''}" for i in itertools.count())
            spare = next(n for n in names if not any(os.path.lexists(f / n) for f in (out, new)))
            if (out / name).exists():
                _duplicate(out / name, new / spare)
                self.notes.append(f"{out / name} was in the way, and is now {spare}")
        if (out / "adapter_config.json").exists():
            self.notes.append(
                f"kept the adapter in {out}, which Transformers will apply to this model"
            )
        return deleted | renamed


@contextlib.contextmanager
def all_or_nothing(out: Path | Destination) -> Iterator[Path]:
    """A folder to fill. Its files move to `out` if the block succeeds, and vanish if it does not.

    Given a plain path, they replace any model that is there.
    """
    to = out if isinstance(out, Destination) else Destination(out, overwrite=True)
    try:
        with made(to.path.resolve()), _workplace(to.path) as work:
            new = work / "new"
            to._replaced(new, ())  # another run may have finished since the check
            new.mkdir()
            yield new
            try:
                leaving = to._make_way(new)
            except FileExistsError as error:  # it changed meanwhile, and the work may be hours'
                aside = new.rename(tempfile.mkdtemp(prefix="packmul-", dir=to.path))
                raise FileExistsError(f"{error}. The result is in {aside}") from None
            swap.swap(work, leaving)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # which name no file
            raise OSError(f"can't write to {to.path}: {error.strerror}") from None
        raise


@contextlib.contextmanager
def made(out: Path) -> Iterator[None]:
    missing = [path for path in (out, *out.parents) if not path.exists()]
    try:
        out.mkdir(parents=True, exist_ok=True)
        for path in missing:
            swap.sync_folder(path.parent)
        yield
    except BaseException:
        for path in missing:
            with contextlib.suppress(OSError):
                path.rmdir()
        raise


@contextlib.contextmanager
def _workplace(out: Path) -> Iterator[Path]:
    """A hidden folder in `out`, which one run has at a time."""
    work = out.resolve() / WORK
    entries = set(work.glob("*")) - {work / "link"}  # which is only ever renamed or deleted
    if not all(path.resolve().is_relative_to(work) for path in (work, *entries)):
        raise FileExistsError(f"{work} has a link that leads out of it; remove that")
    try:
        with locked(work / "lock", out):
            try:
                swap.settle(work)
                yield work
            finally:
                swap.settle(work)
    finally:
        with contextlib.suppress(OSError):
            work.rmdir()


@contextlib.contextmanager
def locked(path: Path, out: Path) -> Iterator[None]:
    """A file, since network file systems don't share their locks on folders."""
    busy = f"another run is writing to {out}"
    try:
        path.parent.mkdir(exist_ok=True)
        try:
            file, is_new = path.open("x+b"), True
        except FileExistsError:
            file, is_new = path.open("r+b"), False
    except FileNotFoundError:
        raise FileExistsError(busy) from None
    except OSError as error:
        raise type(error)(f"can't write to {out}: {error.strerror}") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(busy) from None
        except OSError:  # there are no locks here, so having made the file must serve
            if not is_new:
                raise FileExistsError(f"{busy}; if it was killed, delete {path}") from None
        # The last holder may have deleted it since it was opened.
        if not (path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno()))):
            raise FileExistsError(busy)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _hops(file: Path) -> Iterator[Path]:
    """`file`, and each name that it leads to if it is a link."""
    while True:
        file = file.parent.resolve() / file.name
        yield file
        if not file.is_symlink():
            return
        file = file.parent / file.readlink()


def _is_document(name: Path) -> bool:
    return name.suffix in (".md", ".txt") or name.name.startswith(("LICENSE", "NOTICE"))


def _differs(present: Path, incoming: Path) -> bool:
    if not present.is_file():
        return os.path.lexists(present)
    return not filecmp.cmp(present, incoming, shallow=False)


def _duplicate(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copy2(source, target)
