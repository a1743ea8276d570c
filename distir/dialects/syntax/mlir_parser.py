"""xDSL's MLIR parser, with distir's limits and located errors."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, TypeVar

from xdsl.context import Context
from xdsl.dialects.builtin import UnknownLoc, UnregisteredOp
from xdsl.ir import Attribute, Operation
from xdsl.parser import Parser
from xdsl.universe import Universe
from xdsl.utils.exceptions import ParseError

from distir.dialects.attributes import attribute_of
from distir.dialects.catalog import COMPUTE_DIALECTS, DIALECTS
from distir.dialects.naming import op_class
from distir.dialects.syntax.mlir_floats import FloatParser
from distir.dialects.syntax.mlir_repeats import RepeatParser
from distir.dialects.syntax.statements import terminal
from distir.dialects.xdsl_internals import location_attr
from distir.errors import DistirError, FormatError, Location
from distir.limits import MAX_NESTING

T = TypeVar("T")

_BRACKETED_TYPES = re.compile(r"\([^()\n]*+(?:\([^()\n]*+\)[^()\n]*+)*+\)(?!\s*+->)")
"""A list of types in round brackets, which is not the start of a function's type."""


def new_context() -> Context:
    """A context that knows every installed dialect, and keeps what it does not know."""
    context = Context(allow_unregistered=True)
    for name, factory in (Universe.get_multiverse().all_dialects | DIALECTS).items():
        context.register_dialect(name, factory)
    return context


def parse_fragment(text: str, is_type: bool) -> Attribute:
    """One attribute or type, as pir text quotes those of other dialects."""
    with MlirSource(text, "<mlir>").parser(new_context()) as parser:
        return parser.parse_type() if is_type else parser.parse_attribute()


class MlirSource:
    """MLIR text, and the means to parse it and to find a place in it."""

    def __init__(self, text: str, filename: str) -> None:
        self.text, self.filename, self.lines = text, filename, text.split("\n")
        self.starts = [0, *accumulate(len(line) + 1 for line in self.lines[:-1])]

    def at(self, offset: int) -> Location:
        index = bisect_right(self.starts, offset) - 1
        return Location(self.filename, index + 1, offset - self.starts[index] + 1, self.lines[index].rstrip())

    @contextmanager
    def parser(self, context: Context) -> Iterator[Parser]:
        parser = None
        try:
            yield (parser := _Parser(context, self))
        except ParseError as error:
            raise FormatError(" ".join(error.msg.split()), self.at(error.span.start)) from None
        except MemoryError:
            raise
        except Exception as error:  # dialects' parsers and attributes' verifiers raise what they like
            cause = error.cause if isinstance(error, DistirError) else str(error) or "cannot read this"
            cause = "brackets nest too deeply" if isinstance(error, RecursionError) else cause
            raise FormatError(
                f"{' '.join(cause.split()):.600}", self.at(parser.pos if parser else 0)
            ) from None


class _Parser(RepeatParser, FloatParser):
    """Gives each op its location, and keeps unknown ops as the pir reader does."""

    def __init__(self, context: Context, source: MlirSource) -> None:
        super().__init__(context, source.text, source.filename)
        self.arguments: list[str] = []
        self.source, self.depth = source, 0

    def parse_optional_argument(self, expect_type: bool = True) -> Any:
        argument = super().parse_optional_argument(expect_type)
        if argument is not None:
            self.arguments.append(argument.name.text[1:])
        return argument

    def parse_comma_separated_list(
        self, delimiter: Any, parse: Callable[[], T], *args: Any, **kwargs: Any
    ) -> list[T]:
        """MLIR and xDSL print the results of a `linalg.generic` in brackets, but xDSL reads them without."""
        if (
            delimiter is self.Delimiter.NONE
            and parse == self.parse_attribute
            and _BRACKETED_TYPES.match(self.source.text, self.pos)
        ):
            delimiter = self.Delimiter.PAREN
        return super().parse_comma_separated_list(delimiter, parse, *args, **kwargs)

    def parse_operation(self) -> Operation:
        start, outer, self.arguments = self.pos, self.arguments, []
        if self.depth > MAX_NESTING + 1:  # the module is one level more
            self.raise_error(f"regions nest at most {MAX_NESTING} deep")
        self.depth += 1
        op = super().parse_operation()
        self.depth -= 1
        if op.name == "func.func" and op.regions[0].blocks:
            _keep_argument_names(op, self.arguments)
        elif op.name.startswith("linalg."):
            from distir.dialects.linalg_additions import extend_factors

            extend_factors(op)
        self.arguments = outer
        if isinstance(op.location, UnknownLoc):
            op.location = location_attr(self.source.at(start))
        return op

    def op_class(self, name: str) -> type[Operation]:
        if name == "linalg.batch_matmul":
            from distir.dialects.linalg_additions import BatchMatmulOp

            return BatchMatmulOp
        # Loading the compute dialects would import every kernel.
        known = None if name.partition(".")[0] in COMPUTE_DIALECTS else self.registered_op_class(name)
        if known is not None and not issubclass(known, UnregisteredOp):
            return known
        if not re.fullmatch(terminal("OP_NAME"), f'"{name}"'):
            self.raise_error(f"unknown op {name!r:.80}")
        return op_class(name)


def _keep_argument_names(function: Operation, written: list[str]) -> None:
    """xDSL reads `%w_1` and `%w_2` both as `w`, but inputs are fed and annotated by their names."""
    arguments = function.regions[0].blocks[0].args
    if len(written) == len(arguments) and any(
        arg.name_hint not in (None, name) for arg, name in zip(arguments, written)
    ):
        names = [name if arg.name_hint else f"arg{arg.index}" for arg, name in zip(arguments, written)]
        function.attributes.setdefault("input_names", attribute_of(tuple(names)))
