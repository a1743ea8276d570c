"""Reads and prints modules in MLIR syntax."""

import re
from collections.abc import Iterable
from io import StringIO
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Dialect, TypeAttribute
from xdsl.printer import Printer

from distir.arguments import unexpected
from distir.dialects.attributes import MeshAttr
from distir.dialects.syntax import tokens as tokens
from distir.dialects.syntax.mlir_parser import MlirSource, new_context
from distir.dialects.types import LaidOut
from distir.dialects.verification import verify_module
from distir.errors import FormatError
from distir.limits import MAX_OPS
from distir.support import paused_gc


def parse_mlir(
    text: str, filename: str = "<string>", context: Context | None = None, implicit_module: bool = True
) -> ModuleOp:
    """Read and verify MLIR text, of distir's dialects or any others."""
    source = MlirSource(text.removeprefix("\ufeff"), filename)
    if source.text.count(" = ") > MAX_OPS and len(re.findall(r"^[ \t]*+%", source.text, re.M)) > MAX_OPS:
        raise FormatError(f"{filename}: a program has at most {MAX_OPS} ops")
    with paused_gc():
        with source.parser(context or new_context()) as parser:
            module = parser.parse_module(implicit_module)
        verify_module(module)
    return module


class _AliasingPrinter(Printer):
    """Prints each mesh by a name, and keeps in `aliases` the name of each mesh's own text."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.aliases: dict[str, str] = {}

    def _alias(self, mesh: MeshAttr) -> str:
        return self.aliases.setdefault(mesh.body, f"#mesh{len(self.aliases) or ''}")

    def print_attribute(self, attribute: Attribute) -> None:
        if isinstance(attribute, MeshAttr):
            self.print_string(self._alias(attribute))
        elif isinstance(attribute, LaidOut):
            sign = "!" if isinstance(attribute, TypeAttribute) else "#"
            self.print_string(f"{sign}{attribute.name}<{attribute.body(self._alias(attribute.mesh))}>")
        else:
            super().print_attribute(attribute)


def print_mlir(module: ModuleOp, dialects: Iterable[Dialect] = (), **options: bool) -> str:
    """`to_mlir` with the options of xDSL's printer, and the resources of some dialects."""
    printer = _AliasingPrinter(stream=(stream := StringIO()), **options)
    with paused_gc():
        printer.print_op(module)
        printer.print_metadata(dialects)
    header = "".join(f"{name} = #{MeshAttr.name}<{body}>\n" for body, name in printer.aliases.items())
    return f"{header}{stream.getvalue()}\n"


def to_mlir(module: ModuleOp) -> str:
    """A module in MLIR syntax, with each mesh named once above it."""
    if not isinstance(module, ModuleOp):
        raise unexpected("a module, such as plan.program(0)", module, FormatError)
    return print_mlir(module)
