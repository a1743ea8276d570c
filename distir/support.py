"""Plumbing that several parts share."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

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
    """A whole file, of no more than the limit."""
    with open(path, "rb") as file:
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
