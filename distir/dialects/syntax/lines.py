"""A short cut for lines spaced as Paddle spaces them.

Lark takes a millisecond for a line. Most of a line repeats, so it is cut into attributes and types,
and the grammar reads each distinct piece once. Whatever fails here is left to the grammar whole.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from xdsl.ir import Attribute

from distir.dialects.attributes import attribute_from_text, attribute_of
from distir.dialects.syntax import tokens as tokens
from distir.dialects.syntax.grammar import dist_tensor, read, terminal
from distir.dialects.syntax.spelling import spell
from distir.dialects.types import tensor_type, vec_type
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
_SIMPLE = re.compile(rf'"([^"\\]*+)"|({_NUMBER})|\[(-?\d[-+.,\de]*+)\]')
_SHAPES = re.compile(terminal("_SHAPES"))
_KEY = re.compile(r"[\w.@]+")
_TENSOR = re.compile(r"tensor<([-\w]++)>|pd_dist\.tensor<([-\w]++), (mesh_shape:[^<>/]*+)>")


class Tail(NamedTuple):
    """The attributes and types of an op. One that opens a region has no operand types."""

    attributes: dict[str, Attribute]
    operand_types: list[Attribute] | None
    result_types: list[Attribute]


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
    except (DistirError, ValueError):  # ValueError: digits and signs that make no number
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
    simple = _SIMPLE.fullmatch(text)
    if simple is None:
        return name, attribute_from_text(read("value", text), text)
    if text[0] == "[":
        return name, attribute_of(tuple(map(tokens.number, text[1:-1].split(","))))
    return name, attribute_of(tokens.number(text) if simple[1] is None else simple[1])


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
            else dist_tensor(tensor[2], *_layout(tensor[3]))
        )
    if text.startswith("vec[") and text.endswith(">]") and text.count("vec[") == 1:
        return vec_type(map(read_type, text[4:-1].replace(">,", ">\n").split("\n")))
    return read("type", text)  # type: ignore[no-any-return]


@lru_cache(CACHE_SIZE)
def _layout(text: str) -> tuple[Layout | None, str]:
    """A layout, and its spelling unless that is the usual one."""
    layout = read("value", text)
    return layout, "" if text == spell(layout, names=True) else text
