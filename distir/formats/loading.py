"""Reads a program from a file in any format."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO

from xdsl.dialects.builtin import ModuleOp

from distir.errors import FormatError, Location
from distir.limits import MAX_FILE_BYTES

STDIN = "<stdin>"


def load(path: str | os.PathLike[str]) -> ModuleOp:
    """Read MLIR text (`.mlir`), Paddle's JSON (`.json`) or pir text (any other name; `-` is stdin)."""
    name = os.fspath(path)
    return parser_for(format_of(name))(read_source(name), STDIN if name == "-" else name)


def format_of(name: str) -> str:
    return {".mlir": "mlir", ".json": "json"}.get(Path(name).suffix.lower(), "pir")


def parser_for(format: str) -> Callable[[str, str], ModuleOp]:
    if format == "mlir":
        from distir.formats.mlir import parse_mlir

        return parse_mlir
    if format == "json":
        from distir.formats.paddle_json import parse_json

        return parse_json
    from distir.formats.pir import parse

    return parse


def read_source(name: str) -> str:
    """The text of a file, or of stdin for `-`."""
    if name == "-":
        return read_text(sys.stdin.buffer, STDIN)
    try:
        with open(name, "rb") as stream:
            if os.fstat(stream.fileno()).st_size > MAX_FILE_BYTES:
                raise _too_large(name)
            return read_text(stream, name)
    except OSError as error:
        raise FormatError(f"{name}: {error.strerror}") from None


def read_text(stream: IO[bytes], name: str) -> str:
    content = bytearray()
    for piece in iter(partial(stream.read, 1 << 24), b""):
        content += piece
        if len(content) > MAX_FILE_BYTES:
            raise _too_large(name)
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        before = error.object[: error.start]
        location = Location(name, before.count(b"\n") + 1, len(before) - before.rfind(b"\n"))
        raise FormatError("this is not UTF-8 text", location) from None


def _too_large(name: str) -> FormatError:
    return FormatError(f"{name}: a program has at most {MAX_FILE_BYTES} bytes")
