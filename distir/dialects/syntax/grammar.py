"""Reads statements, types and attributes by `grammar/pir.lark`."""

import re
from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import Any

from lark import Lark, Token, Transformer, UnexpectedCharacters, UnexpectedToken
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Attribute

from distir.dialects.attributes import OpDist, attribute_of
from distir.dialects.syntax import tokens
from distir.dialects.syntax.statements import Argument, Fault, Marker, Statement, source, terminal
from distir.dialects.types import NULL_TYPE, OpaqueType, tensor_type, vec_type
from distir.errors import DistirError, FormatError
from distir.layout import Layout, Mesh
from distir.limits import MAX_NESTING


def _at(token: Token, build: Callable[..., Any], *parts: Any) -> Any:
    """Call `build`, and blame `token` if it fails."""
    try:
        return build(*parts)
    except DistirError as error:
        raise Fault(error.cause, token.start_pos or 0) from None


def _leaf(build: Callable[[str], Any]) -> Callable[[Any, list[Token]], Any]:
    return lambda _, children: _at(children[0], build, str(children[0]))


def _fields(*parts: Token | None) -> tuple[Any, ...]:
    return tuple(part and str(part) for part in parts)


def _foreign(text: str, is_type: bool) -> Attribute:
    # This is rare, and loads xDSL's table of dialects.
    from distir.dialects.syntax.mlir_parser import parse_fragment

    return parse_fragment(tokens.from_json(text.removeprefix("mlir")), is_type)


def _opaque_type(text: str) -> Attribute:
    if text.startswith(("builtin.tensor<", "pd_op.tensor<")):
        raise FormatError(f"unknown type {text:.80}")
    return OpaqueType(StringAttr(text))


def _is_entry(value: Any) -> bool:
    return all(map(_is_entry, value)) if type(value) is tuple else isinstance(value, Layout | None)


class _Builder(Transformer[Token, Any]):
    """A method for each rule of the grammar. Lark calls them as it parses."""

    number = _leaf(tokens.number)
    complex = _leaf(tokens.complex_number)
    string = _leaf(tokens.string)
    word = _leaf(tokens.word)
    placement = _leaf(lambda text: tokens.placement(text)[0])
    foreign = _leaf(lambda text: _foreign(text, is_type=False))
    foreign_type = _leaf(lambda text: _foreign(text, is_type=True))
    opaque_type = _leaf(_opaque_type)
    tensor = _leaf(lambda text: tensor_type(*tokens.shaped(text)))
    array = entries = tuple
    types = arguments = list

    def values(self, children: list[Token]) -> list[str]:
        return list(map(str, children))

    def partials(self, children: list[Token]) -> tuple[str, ...]:
        return tuple(map(str, children))

    placements = partials

    def mesh(self, children: list[Any]) -> Mesh:
        return _at(children[0], tokens.mesh, *_fields(*children[1:4]))  # type: ignore[no-any-return]

    def dist(self, children: list[Any]) -> Any:
        start, shape, ids, names, mapping, partials, placements = children
        return _at(start, tokens.layout, _fields(shape, ids, names), str(mapping), partials, placements)

    def op_dist(self, children: list[Any]) -> OpDist:
        *mesh, entries, chunk = children
        sides: dict[str, list[Any]] = {"operand": [], "result": []}
        for label, entry in zip(entries[::2], entries[1::2]):
            side = "operand" if "operand" in label else "result"
            if f"({len(sides[side])})" not in label or not _is_entry(entry):
                raise Fault(f"expected {side}({len(sides[side])}) with its layout", label.start_pos + 1)
            sides[side].append(entry)
        if type(chunk_id := self.number([chunk])) is not int:
            raise Fault("chunk_id must be an integer", chunk.start_pos)
        return OpDist(self.mesh(mesh), tuple(sides["operand"]), tuple(sides["result"]), chunk_id)

    def attribute(self, children: list[Any]) -> tuple[Token, Any]:
        return children[0], children[1]

    def attributes(self, children: list[tuple[Token, Any]]) -> dict[str, Attribute]:
        found: dict[str, Attribute] = {}
        for key, value in children:
            name = key[:-1].rstrip()
            if name in found:
                raise Fault(f"the attribute {name:.80} is given twice", key.start_pos or 0)
            found[name] = attribute_of(value)
        return found

    def dist_tensor(self, children: list[Any]) -> Any:
        return _at(children[0], tokens.dist_tensor, str(children[0]), children[1])

    def vec(self, children: list[list[Attribute]]) -> Attribute:
        return vec_type(children[0])

    def null_type(self, _: object) -> Attribute:
        return NULL_TYPE

    def operation(self, children: list[Any]) -> Statement:
        results, name, *rest = children
        return Statement("operation", results, name[1:-1], *rest)

    def region_header(self, children: list[Any]) -> Statement:
        results, name, operands, attributes, types = children
        return Statement("region", results, name[1:-1], operands, attributes, None, types)

    def while_header(self, children: list[Any]) -> Statement:
        results, name, condition, inputs, attributes, types = children
        return Statement(
            "loop", results, name[1:-1], [str(condition), *inputs], attributes or {}, None, types
        )

    def argument(self, children: list[Any]) -> Argument:
        return Argument(str(children[0]), children[1] or {}, children[2])

    def arguments_line(self, children: list[list[Argument]]) -> Marker:
        return Marker("arguments", children[0])

    def keywords_line(self, _: object) -> Marker:
        return Marker("keywords", [])

    def keyword_line(self, children: list[Argument]) -> Marker:
        return Marker("keyword", children)

    def else_line(self, _: object) -> Marker:
        return Marker("else", [])

    def end_line(self, _: object) -> Marker:
        return Marker("end", [])


@cache
def _lark() -> Lark:
    return Lark(source(), parser="lalr", start=["statement", "type", "value"], transformer=_Builder())


def read(rule: str, text: str) -> Any:
    """What `text` means as a statement, a type or a value."""
    if text.count("[") + text.count("{") > MAX_NESTING:
        _check_nesting(text)
    try:
        return _lark().parse(text, rule)
    except UnexpectedToken as error:
        offset = len(text.rstrip()) if error.token.type == "$END" else error.token.start_pos or 0
        raise _unexpected(text, offset, error.expected) from None
    except UnexpectedCharacters as error:
        raise _unexpected(text, error.pos_in_stream or 0, error.allowed) from None


def _check_nesting(text: str) -> None:
    # An unclosed string takes the rest of the text, so that no part is scanned twice.
    marks = re.findall(rf'{terminal("STRING")}|"[\s\S]*|[\[\]{{}}]', text)
    steps = {"[": 1, "{": 1, "]": -1, "}": -1}
    if max(accumulate(steps.get(mark, 0) for mark in marks)) > MAX_NESTING:
        raise Fault(f"lists nest at most {MAX_NESTING} deep", len(text) - len(text.lstrip()))


_DESCRIPTIONS = {
    "$END": "the end of the line",
    "VALUE": "a value such as %0",
    "OP_NAME": 'an op\'s name such as "pd_op.add"',
    "KEY": "an attribute's name",
    "SHAPED": "a shape and a dtype",
    "OPAQUE_TYPE": "a type",
    "WORD": "an attribute's value",
    "NUMBER": "a number",
    "INTEGERS": "a list of integers",
    "PLACEMENT": "a placement",
    "MESH_SHAPE": "'mesh_shape:'",
    "SHAPE": "'{shape:'",
    "ENTRY": "',operand(N):{' or ',result(N):{'",
    "_PROCESS_IDS": "',process_ids:'",
    "_DIMS_MAPPINGS": "',dims_mappings:'",
    "_PLACEMENTS": "', placements:['",
    "_CHUNK_ID": "',chunk_id:'",
}


def _unexpected(text: str, offset: int, expected: set[str]) -> Fault:
    literals = {t.name: repr(t.pattern.value) for t in _lark().terminals if t.pattern.type == "str"}
    if "WORD" in expected:
        expected = expected & {"WORD", "RSQB"}
    wanted = sorted(filter(None, (_DESCRIPTIONS.get(name) or literals.get(name) for name in expected)))
    if "OPAQUE_TYPE" in expected:
        wanted = ["a type"]
    if "CIRCUMFLEX" in expected:
        wanted = ["an op", "'}'"]
    rest = text[offset : offset + 24].split("\n")[0].rstrip()
    if rest.startswith('"') and "WORD" in expected:
        return Fault("this string is never closed", offset)
    found = repr(rest) if rest else "the end of the line"
    return Fault(f"expected {' or '.join(wanted)}, found {found}", offset)
