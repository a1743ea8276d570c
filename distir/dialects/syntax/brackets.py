"""Reads the text in an attribute's angle brackets whole, so that it can be cached. xDSL's lexer is slow."""

import re
from collections.abc import Callable
from typing import TypeVar

from xdsl.parser import AttrParser

from distir.dialects.xdsl_internals import resume_from
from distir.errors import DistirError

T = TypeVar("T")

_BRACKET = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|[<>]')


def parse_bracketed(parser: AttrParser, read: Callable[[str], T]) -> T:
    """What `read` makes of the text in the brackets that come next. Its errors get their place."""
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
    resume_from(parser, bracket.end())
    return found
