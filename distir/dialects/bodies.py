"""The base of distir's attributes and types, which read their own MLIR syntax."""

import re
from abc import abstractmethod
from functools import cached_property
from typing import Any, TypeVar

from xdsl.ir import Attribute, Data
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from distir.errors import DistirError

A = TypeVar("A", bound=Attribute)

_BRACKET = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|[<>]')


def unchecked(cls: type[A], **fields: Any) -> A:
    """An attribute from fields known to be valid, without the constructor's slow checks."""
    attr = object.__new__(cls)
    attr.__dict__.update(fields)
    return attr


class BodyAttr(Data[Any]):
    """Takes the text between its angle brackets whole, so that it can be remembered: xDSL's lexer is slow."""

    @classmethod
    @abstractmethod
    def read_body(cls, body: str) -> Attribute: ...

    @abstractmethod
    def write_body(self) -> str: ...

    @cached_property
    def _bracketed(self) -> str:
        return f"<{self.write_body()}>"

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(self._bracketed)

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Attribute:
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
            found = cls.read_body(text[start + 1 : bracket.start()].strip())
        except DistirError as error:
            parser.raise_error(error.cause, start)
        parser._resume_from(bracket.end())
        return found

    def __post_init__(self) -> None:
        if type(self.data) is type(self):  # xDSL's parser wraps what `parse_parameter` gave, which is whole
            self.__dict__.update(self.data.__dict__)
        else:
            self.verify()
