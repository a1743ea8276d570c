"""Reads a program from a file in any format."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from distir.errors import FormatError, Location
from distir.support import read_bytes, read_stream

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
    try:
        data = read_stream(sys.stdin.buffer, STDIN) if name == "-" else read_bytes(name)
    except OSError as error:
        raise FormatError(f"{name}: {error.strerror}") from None
    return decoded(data, STDIN if name == "-" else name)


def decoded(data: bytes, name: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        before = error.object[: error.start]
        location = Location(name, before.count(b"\n") + 1, len(before) - before.rfind(b"\n"))
        raise FormatError("this is not UTF-8 text", location) from None
