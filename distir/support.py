"""Plumbing that several parts share."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from distir.errors import FormatError
from distir.limits import MAX_FILE_BYTES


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
def whole_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only if the block succeeds."""
    if Path(path).exists() and not Path(path).is_file():  # /dev/stdout and pipes cannot be replaced
        yield Path(path)
        return
    target = Path(path).resolve()
    scratch = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        yield scratch
        scratch.replace(target)
    except OSError as error:
        if error.filename == str(scratch):
            error.filename = str(path)
        raise
    finally:
        scratch.unlink(missing_ok=True)


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    """A whole file. A pipe has no size to ask for, so the read is bounded too."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        data = file.read(size or MAX_FILE_BYTES + 1) if size <= MAX_FILE_BYTES else b""
    if max(size, len(data)) > MAX_FILE_BYTES:
        raise FormatError(f"{path}: a file has at most {MAX_FILE_BYTES:,} bytes")
    return data
