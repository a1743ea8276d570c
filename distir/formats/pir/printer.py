"""Prints a module as pir text."""

from collections.abc import Iterable, Mapping
from typing import Any

from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, ModuleOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from distir.dialects.attributes import SETTING_PREFIX, attribute_text, value_of
from distir.dialects.naming import locate, pir_name
from distir.dialects.pir import (
    ARG_ATTRS,
    KEYWORD_PREFIX,
    NULL_VALUE,
    UNUSED_KEYWORD_TYPE,
    NullOp,
    settings_holder,
)
from distir.dialects.syntax.spelling import spell
from distir.dialects.types import type_text
from distir.dialects.xdsl_internals import operands_of, type_of
from distir.errors import FormatError
from distir.graph.nodes import KEYWORD, WHILE
from distir.support import paused_gc

_INDENT = "    "
_UNREGISTERED_NAME = "op_name__"
"""The attribute in which xDSL keeps the name of an op that it does not know."""


def to_pir(module: ModuleOp) -> str:
    """The module as Paddle would print it."""
    if not isinstance(module, ModuleOp):
        raise FormatError(f"expected a module, such as plan.program(0), not a {type(module).__name__}")
    printer = _Printer(module)
    with paused_gc():
        printer.block(module.body.block, _INDENT)
    return "".join(["{\n", *printer.lines, "}\n"])


def format_attribute(value: Any) -> str:
    """A Python value, or an attribute, as pir spells it."""
    return attribute_text(value) if isinstance(value, Attribute) else spell(value)


def _dictionary(attributes: Mapping[str, Attribute], without: str = _UNREGISTERED_NAME) -> str:
    return ",".join(
        [f"{key}:{attribute_text(attributes[key])}" for key in sorted(attributes) if key != without]
    )


def _types(values: Iterable[SSAValue]) -> str:
    return ", ".join([type_text(type_of(value)) for value in values])


def _reads_back(value: SSAValue, default: Attribute) -> bool:
    """Whether a reader can tell the type of a value that Paddle defines without one."""
    return value.type == default or any(not use.operation.regions for use in value.uses)


def _argument(name: str, attributes: str, value: SSAValue, default: Attribute) -> str:
    return f"{name} {{{attributes}}}{'' if _reads_back(value, default) else f' : {type_text(value.type)}'}"


class _Printer:
    def __init__(self, module: ModuleOp) -> None:
        self.settings = {
            name: attr for name, attr in module.attributes.items() if name.startswith(SETTING_PREFIX)
        }
        self.holder = settings_holder(module)
        self.lines: list[str] = []
        self.names: dict[int, str] = {}
        """By the values' ids: xDSL hashes them in Python."""
        self.results = self.arguments = 0
        self.dictionaries: dict[tuple[object, ...], str] = {}

    def attributes(self, op: Operation) -> str:
        """Attributes are interned, so most ops have the very same ones as an earlier op."""
        attributes = op.attributes | op.properties if op.properties else op.attributes
        if op is self.holder:
            attributes = attributes | self.settings
        key = (*attributes, *map(id, attributes.values()))
        return self.dictionaries.get(key) or self.dictionaries.setdefault(key, _dictionary(attributes))

    def block(self, block: Block, indent: str) -> None:
        names, lines, start = self.names, self.lines, len(self.lines)
        keywords: list[str] = []
        for op in block.ops:
            if op.name == NullOp.name:
                names[id(op.results[0])] = NULL_VALUE
            elif op.name == KEYWORD:
                keywords.append(f"{indent}{_INDENT}{self.keyword(op)}\n")
            else:
                try:
                    operands = ", ".join([names[id(value)] for value in operands_of(op)])
                except KeyError:
                    raise FormatError(
                        f"{pir_name(op)} uses a value before its definition", locate(op)
                    ) from None
                results = []
                for value in op.results:
                    names[id(value)] = name = f"%{self.results}"
                    self.results += 1
                    results.append(name)
                head = f'{indent}({", ".join(results)}) = "{pir_name(op)}"'
                if op.regions or op.successors:
                    self.region_op(op, head, operands, indent)
                else:
                    types = f"({_types(operands_of(op))}) -> {_types(op.results)}"
                    lines.append(f"{head} ({operands}) {{{self.attributes(op)}}} : {types}\n")
        if keywords:
            lines[start:start] = [f"{indent}^kw:\n", *keywords]

    def keyword(self, op: Operation) -> str:
        value = op.results[0]
        name = self.names[id(value)] = KEYWORD_PREFIX + value_of(op.attributes["name"])
        return _argument(name, _dictionary(op.attributes, "name"), value, UNUSED_KEYWORD_TYPE)

    def region_op(self, op: Operation, head: str, operands: str, indent: str) -> None:
        blocks = [_only_block(op, region) for region in op.regions]
        if op.name == WHILE:
            self.loop_header(op, blocks[0], head, operands, indent)
        elif op.successors or any(block.args for block in blocks):
            raise _unprintable(op)
        else:
            self.lines.append(f"{head} ({operands}) {{{self.attributes(op)}}} -> {_types(op.results)} {{\n")
        for index, block in enumerate(blocks):
            if index:
                self.lines.append(f"{indent}}} else {{\n")
            self.block(block, indent + _INDENT)
        self.lines.append(f"{indent}}}\n")

    def loop_header(self, op: Operation, body: Block, head: str, operands: str, indent: str) -> None:
        """Paddle prints neither the attributes nor the types of a loop; they are added where needed."""
        condition, _, inputs = operands.partition(", ")
        initial = op.operand_types[1:]
        attributes = _dictionary(op.attributes, ARG_ATTRS)
        as_paddle = not attributes and all(map(_reads_back, op.results, initial))
        extension = "" if as_paddle else f" {{{attributes}}} -> {_types(op.results)}"
        listed = op.attributes.get(ARG_ATTRS)
        dictionaries = listed.data if isinstance(listed, ArrayAttr) else ()
        arguments = []
        for index, (value, default) in enumerate(zip(body.args, initial)):
            self.names[id(value)] = name = f"%arg_{self.arguments}"
            self.arguments += 1
            own = dictionaries[index] if index < len(dictionaries) else None
            text = _dictionary(own.data) if isinstance(own, DictionaryAttr) else ""
            arguments.append(_argument(name, text, value, default))
        self.lines.append(f"{head} (cond={condition}, inputs={inputs}){extension} {{ \n")
        self.lines.append(f"{indent}^{', '.join(arguments)}\n")


def _only_block(op: Operation, region: Region) -> Block:
    if len(region.blocks) > 1:
        raise _unprintable(op)
    return region.block if region.blocks else Block()


def _unprintable(op: Operation) -> FormatError:
    return FormatError(
        f"pir text cannot hold the blocks of {pir_name(op)}: print it as MLIR (-t mlir)", locate(op)
    )
