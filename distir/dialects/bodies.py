"""The text between the angle brackets of distir's attributes and types in MLIR syntax."""

import re
from collections.abc import Callable
from typing import TypeVar

from xdsl.parser import AttrParser

from distir.errors import DistirError

T = TypeVar("T")

_BRACKET = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|[<>]')


def parse_body(parser: AttrParser, read: Callable[[str], T]) -> T:
    """Hand the whole body to `read`, which can then remember it: xDSL's lexer takes 10 µs a token."""
    text, start, depth = parser.lexer.input.content, parser.pos, 0
    if not text.startswith("<", start):
        parser.raise_error("expected '<'")
    for bracket in _BRACKET.finditer(text, start):
        depth += {"<": 1, ">": -1}.get(bracket[0], 0)
        if depth == 0:
            break
    else:
        parser.raise_error("this '<' is never closed")
    try:
        found = read(text[start + 1 : bracket.start()].strip())
    except DistirError as error:
        parser.raise_error(error.cause, start)
    parser._resume_from(bracket.end())
    return found
