"""Changes several files of a folder in one step, wherever the process is stopped.

New files are staged inside the folder, and renaming the stage to a journal commits them. They are then
moved into place. If that is cut short, readers look in the journal first, and the next writer finishes it.
"""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from distir.support import SCRATCH_PREFIX, inherit_mode, uninterrupted

_STAGE, _JOURNAL = f"{SCRATCH_PREFIX}stage", f"{SCRATCH_PREFIX}journal"
_REMOVALS = f"{SCRATCH_PREFIX}removals"
"""The file of a journal that lists the names to remove, between slashes."""
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Change(NamedTuple):
    """The files to put in a folder, which are those written to `stage`, and the names to remove from it."""

    stage: Path
    removals: set[str]


def committed(folder: Path, name: str) -> Path:
    """Where a reader finds one of the folder's files."""
    waiting = folder / _JOURNAL / name
    return waiting if os.path.exists(waiting) else folder / name


@contextmanager
def transaction(folder: Path) -> Iterator[Change]:
    """A change that is made if the block succeeds. Writers take turns. `folder` is a real path."""
    if not os.path.lexists(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _scratch(_twin_of(folder)) as twin:
            if not os.path.lexists(folder):
                yield Change(twin, set())
                twin.rename(folder)
                return
    with _locked(folder):
        _finish(folder)
        with _scratch(folder / _STAGE) as stage:
            yield (change := Change(stage, set()))
            for name in os.listdir(stage):
                inherit_mode(stage / name, folder / name)
            (stage / _REMOVALS).write_bytes(os.fsencode("/".join(change.removals)))
            with uninterrupted():
                stage.rename(folder / _JOURNAL)
                _finish(folder)


def _twin_of(folder: Path) -> Path:
    """The scratch folder beside `folder`. Its name is fixed, so that what a killed writer left is found."""
    digest = hashlib.sha256(os.fsencode(folder.name)).hexdigest()
    return folder.parent / f"{SCRATCH_PREFIX}{digest[:12]}.tmp"


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold the lock of the folder that is at this path now: it may be another than when the wait began."""
    while True:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            if os.path.samestat(os.fstat(descriptor), os.lstat(folder)):
                yield
                return
        finally:
            os.close(descriptor)


@contextmanager
def _scratch(path: Path) -> Iterator[Path]:
    """An empty, locked folder, which is removed afterwards unless it was renamed."""
    with ExitStack() as held:
        while True:
            with suppress(FileExistsError):
                path.mkdir()
            with suppress(FileNotFoundError):  # the writer that held it has finished
                held.enter_context(_locked(path))
                if not os.listdir(path):
                    break
                shutil.rmtree(path)
            held.close()
        made = os.lstat(path)
        try:
            yield path
        finally:
            with suppress(OSError):
                if os.path.samestat(made, os.lstat(path)):
                    shutil.rmtree(path)


def _finish(folder: Path) -> None:
    """Carry out the journal, if there is one. This may be repeated from any point."""
    journal = folder / _JOURNAL
    if journal.is_symlink() or not journal.is_dir():
        return
    arriving, present = set(os.listdir(journal)), set(os.listdir(folder)) - {_JOURNAL}
    if _REMOVALS in arriving:
        arriving.remove(_REMOVALS)
        leaving = present.intersection(os.fsdecode((journal / _REMOVALS).read_bytes()).split("/"))
        final = {name: folder / name for name in present - leaving} | {n: journal / n for n in arriving}
        # Where files are only added, the folder is the user's own, and is better left where it is.
        with _stand_in(folder, final, bool(present & arriving or not present)) as home:
            for name in leaving:
                (home / name).unlink()
            for name in arriving:
                (home / _JOURNAL / name).replace(home / name)
    shutil.rmtree(journal)


@contextmanager
def _stand_in(folder: Path, files: dict[str, Path], wanted: bool) -> Iterator[Path]:
    """Put a twin with links to `files` in the folder's place for a while, and yield where the folder is.

    So programs that know nothing of the journal also see one step. It takes Linux, and a folder without
    subfolders that is neither a mount point nor the working folder. Any other stays in its place.
    """
    with ExitStack() as stack:
        try:
            if is_swapped := wanted and not folder.samefile("."):
                twin, owner = stack.enter_context(_scratch(_twin_of(folder))), folder.stat()
                os.chown(twin, owner.st_uid, owner.st_gid)
                shutil.copystat(folder, twin)
                for name, source in files.items():
                    os.link(source, twin / name, follow_symlinks=False)
                linked = _entries(twin)
                is_swapped = _exchange(folder, twin)
        except OSError:
            is_swapped = False
        if not is_swapped:
            yield folder
            return
        try:
            yield twin
        finally:
            if _exchange(folder, twin):
                for name, _ in _entries(twin) - linked:  # what other programs wrote meanwhile
                    (twin / name).replace(folder / name)


def _entries(folder: Path) -> set[tuple[str, int]]:
    return {(entry.name, entry.inode()) for entry in os.scandir(folder)}


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths atomically. Returns whether the system could."""
    import ctypes

    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(rename and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0)
