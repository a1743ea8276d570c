"""Reads a program from a file in any format."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from distir.arguments import as_path
from distir.errors import FormatError, Location
from distir.support import read_bytes, read_stream

STDIN = "<stdin>"


def load(path: str | os.PathLike[str]) -> ModuleOp:
    """Read MLIR text (`.mlir`), Paddle's JSON (`.json`) or pir text (any other name; `-` is stdin)."""
    name = as_path(path, kind=FormatError)
    return parser_for(format_of(name))(read_source(name), STDIN if name == "-" else name)


def source_files(name: str) -> list[str | Path]:
    """The files that make up a model: its own, or whatever stdin is for `-`, and the weights beside it."""
    weights = weights_beside(name)
    return ["/dev/stdin" if name == "-" else name, *([weights] if weights else [])]


def weights_beside(model_path: str | os.PathLike[str]) -> Path | None:
    """The weights that Paddle saved with a JSON program, if they are there."""
    model = Path(model_path)
    if model.suffix.lower() != ".json":
        return None
    weights = model.with_suffix(".pdiparams")
    return weights if os.path.isfile(weights) else None


def format_of(name: str) -> str:
    """The format that a file's name implies: "mlir", "json" or "pir"."""
    return {".mlir": "mlir", ".json": "json"}.get(Path(name).suffix.lower(), "pir")


def parser_for(format: str) -> Callable[[str, str], ModuleOp]:
    """The function that reads a format, from its text and its file's name."""
    if format == "mlir":
        from distir.formats.mlir import parse_mlir

        return parse_mlir
    if format == "json":
        from distir.formats.paddle.json_program import parse_json

        return parse_json
    from distir.formats.pir import parse

    return parse


def read_source(name: str) -> str:
    """The text of a file, or of stdin for `-`."""
    name = as_path(name, kind=FormatError)
    try:
        data = read_stream(sys.stdin.buffer, STDIN) if name == "-" else read_bytes(name)
    except OSError as error:
        raise FormatError(f"{name}: {error.strerror}") from None
    return decoded(data, STDIN if name == "-" else name)


def decoded(data: bytes, name: str) -> str:
    """UTF-8 bytes as text, without a byte-order mark."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        before = error.object[: error.start]
        location = Location(name, before.count(b"\n") + 1, len(before) - before.rfind(b"\n"))
        raise FormatError("this is not UTF-8 text", location) from None
