"""What the grammar and its short cuts share: the forms of a statement, and the terminals.

Nothing here loads Lark, which most programs never need.
"""

import pkgutil
import re
from functools import cache
from typing import NamedTuple

from xdsl.ir import Attribute

from distir.errors import FormatError


class Fault(FormatError):
    """An error at an offset into the text that the grammar was given."""

    def __init__(self, cause: str, offset: int) -> None:
        super().__init__(cause)
        self.offset = offset


class Statement(NamedTuple):
    """An op's line. One that opens a region has no operand types, and a loop may have no result types."""

    form: str
    results: list[str]
    name: str
    operands: list[str]
    attributes: dict[str, Attribute]
    operand_types: list[Attribute] | None
    result_types: list[Attribute] | None


class Argument(NamedTuple):
    """A block argument or keyword as the text defines it, which may be without a type."""

    name: str
    attributes: dict[str, Attribute]
    type: Attribute | None


class Marker(NamedTuple):
    """Any other line, by the name of its rule."""

    form: str
    arguments: list[Argument]


@cache
def source() -> str:
    """The text of the pir grammar."""
    return (pkgutil.get_data("distir.grammar", "pir.lark") or b"").decode().replace("\r\n", "\n")


@cache
def terminal(name: str) -> str:
    """The regular expression of one of the grammar's terminals."""
    return re.findall(rf"^{name}(?:\.\d)?: +/(.*)/$", source(), re.MULTILINE)[0]  # type: ignore[no-any-return]
