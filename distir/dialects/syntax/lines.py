"""A short cut for lines spaced as Paddle spaces them.

Lark takes 40 ms to load, and a millisecond for a line. Most of a line repeats, so it is cut into attributes
and types, and each distinct piece is read once: by a pattern if it is of a usual kind, and else by the
grammar. Whatever fails here is left to the grammar whole.
"""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from xdsl.ir import Attribute

from distir.dialects.attributes import attribute_from_text
from distir.dialects.syntax import tokens
from distir.dialects.syntax.spelling import OpDist, spell
from distir.dialects.syntax.statements import Marker, Statement, terminal
from distir.dialects.types import NULL_TYPE, tensor_type, vec_type
from distir.errors import DistirError, FormatError
from distir.layout import Layout
from distir.limits import CACHE_SIZE

_STRING, _NUMBER = terminal("STRING"), terminal("NUMBER")
_VALUE = r"(?:%\w++|<<NULL VALUE>>)"
HEAD = re.compile(
    rf'[ \t]*+\((%\w++(?:, %\w++)*+|)\) = "(\w++\.[-\w.$]++)" (?:\[id: *\d+\] )?'
    rf"\(({_VALUE}(?:, {_VALUE})*+|)\) \{{"
)
"""An op's results, name and operands. What follows is its tail."""
EXTENT = re.compile(rf'(?:[^"/\n]++|{_STRING}|/(?!/))*+')
"""A statement without its comment: up to the first line break that is not in a string."""


def _brackets(depth: int) -> str:
    inner = f"|{_brackets(depth - 1)}" if depth else ""
    return rf'[\[{{](?:[^"\[\]{{}}]++{inner})*+[\]}}]'


# The commas of a bare layout do not end an attribute.
_ENTRY = re.compile(
    rf'((?:[^,"\[\]{{}}]++|{_brackets(3)}|\[?(?:{_STRING})(?:,(?=")|\])?'
    r"|, ?partial\(\d++,|,(?= placements:|process_ids:|dims_mappings:))++)(?:,(?!\Z)|\Z)"
)
_INTEGERS = r"(\[[-\d,]*+\])"
_MESH = rf"shape:{_INTEGERS},process_ids:{_INTEGERS}"
_PARTIAL, _PLACEMENT = r", ?partial\(\d++,\w++\)", r"(?:Shard|Replicate|Partial)\([\w=, ]*+\)"
_SCALAR = re.compile(
    rf'"(?P<string>[^"\\]*+)"|(?P<number>{_NUMBER})|(?P<word>Place\([\w:]++\)|[A-Za-z_]\w*+)'
)
_ITEM = re.compile(r'"[^"\\]*+"|\[[-\d,]*+\]|[-+.\w]++')
_LAYOUT = re.compile(
    rf"mesh_{_MESH},dims_mappings:{_INTEGERS}((?:{_PARTIAL})*+)"
    rf"(?:, placements:\[({_PLACEMENT}(?:, {_PLACEMENT})*+)\])?"
)
_SIDE = r"(operand|result)\((\d++)\):\{(mesh_[^{}]*+)\},"
_OP_DIST = re.compile(rf"\{{mesh:\{{{_MESH}\}},(?P<sides>(?:{_SIDE})*+)chunk_id:(?P<chunk>-?\d{{1,9}})\}}")
_SHAPES = re.compile(terminal("_SHAPES"))
_KEY = re.compile(r"[\w.@]+")
_TENSOR = re.compile(r"tensor<([-\w]++)>|pd_dist\.tensor<([-\w]++), (mesh_shape:[^<>/]*+)>")


class Tail(NamedTuple):
    """The attributes and types of an op. One that opens a region has no operand types."""

    attributes: dict[str, Attribute]
    operand_types: list[Attribute] | None
    result_types: list[Attribute]


def read_statement(text: str) -> Statement | Marker:
    """What a line of pir text means."""
    if text.strip() == "}":
        return Marker("end", [])
    if (head := HEAD.match(text)) and (tail := read_tail(text[head.end() :])):
        results, operands = (names.split(", ") if names else [] for names in (head[1], head[3]))
        form = "region" if tail.operand_types is None else "operation"
        return Statement(form, results, head[2], operands, *tail)
    return _by_grammar("statement", text)  # type: ignore[no-any-return]


def _by_grammar(rule: str, text: str) -> Any:
    from distir.dialects.syntax.grammar import read

    return read(rule, text)


def read_tail(text: str) -> Tail | None:
    """What follows an op's operands, or None if only the grammar can read it."""
    attributes, found, signature = text.rpartition("} : (")
    try:
        if found:
            operands, found, results = signature.partition(") ->")
            results, brace, shapes = results.partition("{")
            if not found or (brace and not _SHAPES.fullmatch(brace + shapes.rstrip())):
                return None
            return Tail(_attributes(attributes), _types(operands), _types(results.strip()))
        attributes, found, results = text.rpartition("} -> ")
        if found and results.endswith(" {"):
            return Tail(_attributes(attributes), None, _types(results[:-2]))
    except DistirError:
        pass
    return None


@lru_cache(CACHE_SIZE)
def _attributes(text: str) -> dict[str, Attribute]:
    found, at = {}, 0
    while at < len(text):
        entry = _ENTRY.match(text, at)
        if entry is None:
            raise FormatError("not as Paddle prints it")
        name, attr = _attribute(entry[1])
        if name in found:
            raise FormatError("an attribute is given twice")
        found[name], at = attr, entry.end()
    return found


@lru_cache(CACHE_SIZE)
def _attribute(entry: str) -> tuple[str, Attribute]:
    name, _, text = entry.partition(":")
    if not _KEY.fullmatch(name):
        raise FormatError("not as Paddle prints it")
    return name, attribute_from_text(read_value(text), text)


def read_value(text: str) -> Any:
    """The Python value that pir text spells."""
    if scalar := _SCALAR.fullmatch(text):
        string, number, word = scalar.group("string", "number", "word")
        return tokens.number(number) if number else tokens.word(word) if word else string
    if text.startswith("["):
        items = _ITEM.findall(text, 1, len(text) - 1)
        if text == f"[{','.join(items)}]" and all(
            item[0] == "[" or _SCALAR.fullmatch(item) for item in items
        ):
            return tuple(map(read_value, items))
    if layout := _LAYOUT.fullmatch(text):
        shape, ids, mapping, partials, placements = layout.groups()
        placed = tuple(re.findall(_PLACEMENT, placements)) if placements else None
        return tokens.layout((shape, ids, None), mapping, tuple(re.findall(_PARTIAL, partials)), placed)
    if mesh := re.fullmatch(rf"\{{{_MESH}\}}", text):
        return tokens.mesh(mesh[1], mesh[2], None)
    return _op_dist(text) or _by_grammar("value", text)


def _op_dist(text: str) -> OpDist | None:
    if not (match := _OP_DIST.fullmatch(text)):
        return None
    sides: dict[str, list[Layout | None]] = {"operand": [], "result": []}
    for side, index, layout in re.findall(_SIDE, match["sides"]):
        if index != str(len(sides[side])) or not _LAYOUT.fullmatch(layout):
            return None
        sides[side].append(_layout(layout)[0])
    mesh = tokens.mesh(match[1], match[2], None)
    return OpDist(mesh, tuple(sides["operand"]), tuple(sides["result"]), int(match["chunk"]))


@lru_cache(CACHE_SIZE)
def _types(text: str) -> list[Attribute]:
    return (
        list(map(read_type, text.replace(">, ", ">\n").replace(">], ", ">]\n").split("\n"))) if text else []
    )


@lru_cache(CACHE_SIZE)
def read_type(text: str) -> Attribute:
    """The type that pir text spells."""
    if tensor := _TENSOR.fullmatch(text):
        return (
            tensor_type(*tokens.shaped(tensor[1]))
            if tensor[1]
            else tokens.dist_tensor(tensor[2], *_layout(tensor[3]))
        )
    if text.startswith("vec[") and text.endswith(">]") and text.count("vec[") == 1:
        return vec_type(map(read_type, text[4:-1].replace(">,", ">\n").split("\n")))
    return NULL_TYPE if text == "<<NULL TYPE>>" else _by_grammar("type", text)


@lru_cache(CACHE_SIZE)
def _layout(text: str) -> tuple[Layout | None, str]:
    """A layout, and its spelling unless that is the usual one."""
    layout = read_value(text)
    return layout, "" if text == spell(layout, names=True) else text
