"""Exchanging some of a folder's files for others, so that a reader finds one set or the other.

No system call renames several files at once. So each name first becomes a link through `current`,
which leads to the old files. Pointing `current` at the new ones is the single step that changes
what is read, and then the files take their links' places.

Without links, config.json leaves first and arrives last, and in between nothing opens the folder.

The state is all in the `work` folder, so `settle` can end an exchange that stopped at any point.
"""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

from packmul._files.folder import CONFIG, files_under


def swap(work: Path, old: Collection[Path]) -> None:
    """Puts the files of `work/new` in the folder that holds `work`, in place of those in `old`."""
    out, new = work.parent, files_under(work / "new")
    for name in new:
        sync(work / "new" / name)
    _sync_folders(work / "new", new)
    if _link_old(work, old):
        _sync_folders(work / "old", old)
        sync_folder(work)
        for name in sorted({*old, *new}):
            (work / "link").symlink_to(_through_current(work, name))
            _move(work / "link", out / name)
        _sync_folders(out, [*old, *new])
        (work / "link").symlink_to("new")
        _move(work / "link", work / "current")
    else:
        for name in reversed(_config_last(old)):
            _move(out / name, work / "old" / name)
            _sync_folders(out, [name])
        _sync_folders(work / "old", old)
        _move(work / "new", work / "current")
    sync_folder(work)
    settle(work)


def settle(work: Path) -> None:
    """Undoes an exchange that has not reached its deciding step, and completes one that has."""
    out, current = work.parent, work / "current"
    names = {name for part in ("old", "new", "current") for name in files_under(work / part)}
    if current.is_symlink():
        for name in sorted(names):
            path = out / name
            if path.is_symlink() and path.readlink() == _through_current(work, name):
                if path.exists():
                    _move(current / name, path)
                else:
                    path.unlink()
    elif not (out / CONFIG).exists():  # or else it is whole, or someone has saved a model since
        chosen = current if current.exists() else work / "old"
        for name in _config_last(files_under(chosen)):
            if name == Path(CONFIG):
                _sync_folders(out, names)
            if not os.path.lexists(out / name):
                _move(chosen / name, out / name)
    for emptied in sorted({p for name in names for p in name.parents if p.name}, reverse=True):
        with contextlib.suppress(OSError):
            (out / emptied).rmdir()
    _sync_folders(out, names)
    for part in ("old", "new", "link", "current"):  # without `current`, `old` would be put back
        _remove(work / part)


def _link_old(work: Path, old: Collection[Path]) -> bool:
    """Gives the old files second names under `current`, if the file system has the links for it."""
    if any((work.parent / name).is_symlink() for name in old):  # which may be relative
        return False
    try:
        (work / "current").symlink_to("old")
        for name in old:
            (work / "old" / name).parent.mkdir(parents=True, exist_ok=True)
            os.link(work.parent / name, work / "old" / name)
    except OSError:
        _remove(work / "old")
        _remove(work / "current")
        return False
    return True


def _through_current(work: Path, name: Path) -> Path:
    return Path(*[".."] * len(name.parent.parts), work.name, "current", name)


def _config_last(names: Iterable[Path]) -> list[Path]:
    return sorted(names, key=lambda name: (name == Path(CONFIG), name))


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)


def _remove(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
    elif path.exists():
        shutil.rmtree(path)


def _sync_folders(root: Path, names: Iterable[Path]) -> None:
    for folder in {parent for name in names for parent in name.parents}:
        sync_folder(root / folder)


def sync_folder(path: Path) -> None:
    # Some file systems can't sync a folder, and one may be writable but not readable.
    with contextlib.suppress(OSError):
        sync(path)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
