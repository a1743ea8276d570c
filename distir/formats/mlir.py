"""Reads and prints modules in MLIR syntax."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from io import StringIO
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Dialect, TypeAttribute
from xdsl.printer import Printer

from distir.arguments import unexpected
from distir.dialects.attributes import MeshAttr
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


class _Printer(Printer):
    """Prints each mesh by a name, and works out the text of repeated attributes and types only once."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.aliases: dict[str, str] = {}
        """The name of each mesh, by the mesh's own text."""
        self._texts: dict[Hashable, tuple[str, object]] = {}

    def _alias(self, mesh: MeshAttr) -> str:
        return self.aliases.setdefault(mesh.body, f"#mesh{len(self.aliases) or ''}")

    def _once(self, key: Hashable, parts: object, print_anew: Callable[[], None]) -> None:
        """Print the text that is known under `key`. The `parts` whose ids are in the key are kept alive."""
        if known := self._texts.get(key):
            return self.print_string(known[0])
        outer, self.stream = self.stream, (own := StringIO())
        print_anew()
        self.stream = outer
        outer.write(text := own.getvalue())
        if "\n" not in text:  # else it depends on the indent
            self._texts[key] = text, parts

    def print_attr_dict(self, attr_dict: Mapping[str, Attribute]) -> None:
        values = tuple(attr_dict.values())
        self._once((*attr_dict, *map(id, values)), values, partial(super().print_attr_dict, attr_dict))

    def print_function_type(
        self, input_types: Iterable[Attribute], output_types: Iterable[Attribute]
    ) -> None:
        types = tuple(input_types), tuple(output_types)
        key = len(types[0]), *map(id, types[0] + types[1])
        self._once(key, types, partial(super().print_function_type, *types))

    def print_attribute(self, attribute: Attribute) -> None:
        self._once(id(attribute), attribute, partial(self._print_anew, attribute))

    def _print_anew(self, attribute: Attribute) -> None:
        if isinstance(attribute, MeshAttr):
            self.print_string(self._alias(attribute))
        elif isinstance(attribute, LaidOut):
            sign = "!" if isinstance(attribute, TypeAttribute) else "#"
            self.print_string(f"{sign}{attribute.name}<{attribute.body(self._alias(attribute.mesh))}>")
        else:
            super().print_attribute(attribute)


def print_mlir(module: ModuleOp, dialects: Iterable[Dialect] = (), **options: bool) -> str:
    """`to_mlir` with the options of xDSL's printer, and the resources of some dialects."""
    printer = _Printer(stream=(stream := StringIO()), **options)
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
