"""MLIR text, read by xDSL's parser with distir's limits and located errors."""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import FunctionType, ModuleOp, UnknownLoc, UnregisteredOp
from xdsl.ir import Attribute, Operation
from xdsl.parser import Parser, ParserState
from xdsl.universe import Universe
from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Input
from xdsl.utils.mlir_lexer import MLIRLexer

from distir.dialects.catalog import COMPUTE_DIALECTS, DIALECTS
from distir.dialects.naming import location_attr, op_class
from distir.dialects.types import tensor_type
from distir.dialects.verification import verify_module
from distir.errors import DistirError, FormatError, Location
from distir.formats import pir_tokens as tokens
from distir.formats.mlir_floats import FloatParser
from distir.formats.pir_grammar import terminal
from distir.formats.pir_lines import read_type
from distir.layout import Mesh
from distir.layout.spelling import parse_layout
from distir.limits import MAX_NESTING, MAX_OPS
from distir.support import paused_gc

_LONGEST_REMEMBERED = 1 << 14
_AXIS = r'(?:(\w++|"(?:[^"\\]|\\.)*+")\s*+=\s*+)?(\d{1,9})'
_DIST_TYPE = re.compile(
    rf"(?P<shaped>[-?\w]++)\s*+,\s*+mesh\s*+\[\s*+(?P<axes>{_AXIS}(?:\s*+,\s*+{_AXIS})*+)\s*+\]"
    r"\s*+(?:of\s*+(?P<ids>\[[^\]]*+\])\s*+)?,(?P<layout>.*)",
    re.DOTALL,
)


def new_context() -> Context:
    """A context that knows every installed dialect, and keeps what it does not know."""
    context = Context(allow_unregistered=True)
    for name, factory in (Universe.get_multiverse().all_dialects | DIALECTS).items():
        context.register_dialect(name, factory)
    return context


def parse_mlir(
    text: str, filename: str = "<string>", context: Context | None = None, implicit_module: bool = True
) -> ModuleOp:
    """Read and verify MLIR text, of distir's dialects or any others."""
    source = _Source(text.removeprefix("\ufeff"), filename)
    if source.text.count(" = ") > MAX_OPS and len(re.findall(r"^[ \t]*+%", source.text, re.M)) > MAX_OPS:
        raise FormatError(f"{filename}: a program has at most {MAX_OPS} ops")
    with paused_gc():
        with source.parser(context or new_context()) as parser:
            module = parser.parse_module(implicit_module)
        verify_module(module)
    return module


def parse_fragment(text: str, is_type: bool) -> Attribute:
    """One attribute or type, as pir text quotes those of other dialects."""
    with _Source(text, "<mlir>").parser(new_context()) as parser:
        return parser.parse_type() if is_type else parser.parse_attribute()


def read_dist_type(body: str) -> Attribute:
    """The type `!pd_dist.tensor<body>`, in the readable form or in Paddle's."""
    if re.match(r"[-?\w]++, mesh_shape:", body):
        return read_type(f"pd_dist.tensor<{body}>")
    match = _DIST_TYPE.fullmatch(body)
    if match is None:
        raise FormatError("expected a type like !pd_dist.tensor<8x?xf32, mesh[dp=2, tp=4], [S[0], R]>")
    axes = re.findall(_AXIS, match["axes"])
    names = [json.loads(name) if name[0] == '"' else name for name, _ in axes if name]
    ids = tokens.integers(match["ids"]) if match["ids"] else None
    mesh = Mesh.from_shape([int(size) for _, size in axes], ids, names or None)
    shape, dtype = tokens.shaped(match["shaped"])
    return tensor_type(shape, dtype, parse_layout(match["layout"], mesh, len(shape)))


class _Source:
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


class _Lexer(MLIRLexer):
    # xDSL's own pattern takes exponential time on a string that is never closed.
    _unescaped_characters_regex = re.compile(r'"(?:[^"\\\n\v\f]++|\\(?:["nt\\]|[0-9A-Fa-f]{2}))*+"')


class _Parser(FloatParser):
    """Gives each op its location, and keeps unknown ops as the pir reader does."""

    def __init__(self, context: Context, source: _Source) -> None:
        super().__init__(context, "")
        self._parser_state = ParserState(_Lexer(Input(source.text, source.filename)))
        self.source, self.depth = source, 0
        self.seen: dict[tuple[str, str], tuple[Any, int]] = {}

    def remembered(self, parse: Callable[[], Any]) -> Any:
        """Parse a phrase once for all lines that end alike, as those of repeated layers do."""
        text, start = self.source.text, self.pos
        stop = text.find("\n", start, start + _LONGEST_REMEMBERED)
        if stop < 0:
            return parse()
        key = parse.__name__, text[start:stop]
        if key in self.seen:
            found, length = self.seen[key]
            self._resume_from(start + length)
            return found
        found = parse()
        if not text[stop : self.pos].strip():  # else the phrase went on past the line
            self.seen[key] = found, min(self.pos, stop) - start
        return found

    def parse_optional_attr_dict(self) -> dict[str, Attribute]:
        return dict(self.remembered(super().parse_optional_attr_dict))

    def parse_function_type(self) -> FunctionType:
        return self.remembered(super().parse_function_type)  # type: ignore[no-any-return]

    def parse_operation(self) -> Operation:
        start = self.pos
        if self.depth > MAX_NESTING + 1:  # the module is one level more
            self.raise_error(f"regions nest at most {MAX_NESTING} deep")
        self.depth += 1
        op = super().parse_operation()
        self.depth -= 1
        if isinstance(op.location, UnknownLoc):
            op.location = location_attr(self.source.at(start))
        return op

    def _get_op_by_name(self, name: str) -> type[Operation]:
        # Loading the compute dialects would import every kernel.
        known = None if name.partition(".")[0] in COMPUTE_DIALECTS else self.find_op(name)
        if known is not None and not issubclass(known, UnregisteredOp):
            return known
        if not re.fullmatch(terminal("OP_NAME"), f'"{name}"'):
            self.raise_error(f"unknown op {name!r:.80}")
        return op_class(name)

    def find_op(self, name: str) -> type[Operation] | None:
        return self.ctx.get_optional_op(name, dialect_stack=self._parser_state.dialect_stack)
