"""Plumbing that several parts share."""

import errno
import gc
import os
import re
import shutil
import signal
import stat
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import IO

from distir.arguments import as_path
from distir.errors import DistirError, FormatError
from distir.limits import MAX_FILE_BYTES

SCRATCH_PREFIX = ".distir."
"""How the name of every scratch file and folder starts."""


@contextmanager
def paused_gc() -> Iterator[None]:
    """Building a module makes many long-lived objects; collecting meanwhile doubles the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def handling(signals: Iterable[int], handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    """Handle signals for a while. Only the main thread is given them, so in any other this does nothing."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {n: old for n in signals if is_main and (old := signal.getsignal(n)) is not None}
    try:
        for number in before:
            signal.signal(number, handler)
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C, SIGTERM and a hang-up until the block ends."""
    caught: list[int] = []
    try:
        with handling((signal.SIGINT, signal.SIGTERM, signal.SIGHUP), lambda n, _: caught.append(n)):
            yield
    finally:
        for number in caught:
            signal.raise_signal(number)


@contextmanager
def naming(path: object) -> Iterator[None]:
    """Blame `path` for an OSError that names no file, as that of a failed write does, or a scratch file."""
    try:
        yield
    except OSError as error:
        if error.filename is None or f"{os.sep}{SCRATCH_PREFIX}" in f"{error.filename} {error.filename2}":
            error.strerror = error.strerror or str(error)
            error.filename = str(path)
        raise


def is_same_file(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> bool:
    """Whether two paths lead to one regular file, through links of either kind."""
    return os.path.isfile(first) and os.path.isfile(second) and os.path.samefile(first, second)


def protect(given: Collection[str | os.PathLike[str]], path: str | os.PathLike[str]) -> None:
    """Refuse to write `path` if it is one of the files that the user gave."""
    for source in given:
        if is_same_file(path, source):
            alias = "" if os.path.normpath(path) == os.path.normpath(source) else f", {source}"
            raise DistirError(f"{path}: this would overwrite an input{alias}. Choose another output")


def inherit_mode(new: Path, old: Path) -> None:
    """Give a file the permissions of the one that it will replace and, where allowed, its group and owner."""
    if old.is_file():
        status = old.stat()
        with suppress(OSError):
            os.chown(new, -1, status.st_gid)
            os.chown(new, status.st_uid, -1)
        new.chmod(status.st_mode & 0o777)


def check_target(path: str | os.PathLike[str]) -> None:
    """Refuse a path at which no file can be written."""
    name = as_path(path, "the path of a file to write")
    try:
        is_folder = stat.S_ISDIR(os.stat(name).st_mode)
    except FileNotFoundError:
        if not os.path.isdir(os.path.dirname(name) or os.curdir):
            raise
        return
    if is_folder:
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), name)


@contextmanager
def whole_file(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Yield a scratch file, whose bytes become those of `path` only if the block succeeds."""
    check_target(path)
    if _is_stream(path):
        from tempfile import TemporaryFile

        with naming(path), TemporaryFile() as spool, open(path, "ab") as stream:
            yield spool
            spool.seek(0)
            shutil.copyfileobj(spool, stream)
        return
    target = Path(os.path.realpath(path))
    scratch = target.with_name(f"{SCRATCH_PREFIX}{os.urandom(6).hex()}.tmp")
    try:
        with naming(path):
            with scratch.open("xb") as file:
                inherit_mode(scratch, target)
                yield file
            scratch.replace(target)
    finally:
        with suppress(OSError):
            scratch.unlink()


def _is_stream(path: str | os.PathLike[str]) -> bool:
    """Whether a path cannot be replaced: a pipe, a device, or a descriptor that the shell has opened."""
    is_descriptor = re.fullmatch(r"/dev/std(out|err)|/(dev|proc/self)/fd/\d+", os.path.abspath(path))
    return bool(is_descriptor) or (os.path.exists(path) and not os.path.isfile(path))


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    """A whole file, of no more than the limit."""
    with naming(path), open(path, "rb") as file:
        _require_small(os.fstat(file.fileno()).st_size, path)
        return read_stream(file, path)


def read_stream(stream: IO[bytes], name: object) -> bytes:
    """A pipe has no size to ask for, so the read is bounded too."""
    pieces, size = [], 0
    while piece := stream.read(1 << 24):
        _require_small(size := size + len(piece), name)
        pieces.append(piece)
    return b"".join(pieces)


def _require_small(size: int, name: object) -> None:
    if size > MAX_FILE_BYTES:
        raise FormatError(f"{name}: a file has at most {MAX_FILE_BYTES:,} bytes")
