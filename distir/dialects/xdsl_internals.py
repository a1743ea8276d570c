"""Every use of xDSL's private names. Check this file, and no other, when the pin on xDSL moves.

Most of it is for speed: xDSL's constructors take four times as long as distir's passes do, for each op.
The parser's hooks are for faults that its public methods cannot mend.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, wraps
from operator import attrgetter
from typing import Any, TypeVar

from xdsl.context import Context
from xdsl.dialects.builtin import FileLineColLoc, IntAttr, StringAttr, UnknownLoc
from xdsl.ir import Attribute, Block, Operation, OpResult, Region, SSAValue, SSAValues, Use
from xdsl.parser import AttrParser, Parser, ParserState
from xdsl.utils.lexer import Input, Span
from xdsl.utils.mlir_lexer import MLIRLexer

from distir.errors import Location
from distir.limits import CACHE_SIZE

A = TypeVar("A", bound=Attribute)
T = TypeVar("T")

_UNKNOWN = UnknownLoc()
_new: Any = object.__new__

operands_of: Callable[[Operation], Sequence[SSAValue]] = attrgetter("_operands")
"""`op.operands`, without the wrapper that it builds at each call."""
type_of: Callable[[SSAValue], Attribute] = attrgetter("_type")
"""`value.type`, without a call in Python."""


def set_type(value: SSAValue, type: Attribute) -> None:
    """Retype a value in place, so that those who hold it need not be told."""
    value._type = type


def unchecked(cls: type[A], **fields: Any) -> A:
    """An attribute from fields known to be valid, without the constructor's checks."""
    attr: A = _new(cls)
    attr.__dict__.update(fields)
    return attr


def remember(attr: A, **fields: Any) -> A:
    """Keep facts on an attribute, although it is frozen. They play no part in its equality."""
    attr.__dict__.update(fields)
    return attr


def kept_on_attribute(field: str) -> Callable[[Callable[[Attribute], T]], Callable[[Attribute], T]]:
    """Cache a function of an attribute in the attribute itself, since xDSL is slow to hash one."""

    def decorate(function: Callable[[Attribute], T]) -> Callable[[Attribute], T]:
        @wraps(function)
        def cached(attr: Attribute) -> T:
            try:
                return attr.__dict__[field]  # type: ignore[no-any-return]
            except KeyError:
                found = attr.__dict__[field] = function(attr)
                return found

        return cached

    return decorate


@lru_cache(CACHE_SIZE)
def int_attr(number: int) -> IntAttr:
    """The interned attribute of an integer."""
    return unchecked(IntAttr, data=number)


def new_op(
    cls: type[Operation],
    operands: Iterable[SSAValue],
    result_types: Sequence[Attribute],
    attributes: Mapping[str, Attribute],
    regions: Sequence[Region] = (),
    location: Location | None = None,
) -> Operation:
    """An unverified op. This does what `Operation.create` does, in a quarter of the time."""
    op = _new(cls)
    op._operands = operands = SSAValues(operands)
    uses = []
    for index, operand in enumerate(operands):
        following = operand.first_use
        operand.first_use = use = Use(op, index, None, following)
        if following is not None:
            following._prev_use = use
        uses.append(use)
    op._operand_uses = tuple(uses)
    if len(result_types) == 1:
        op.results = SSAValues((OpResult(result_types[0], op, 0),))
    else:
        op.results = SSAValues([OpResult(type, op, index) for index, type in enumerate(result_types)])
    op.properties = {}
    op.attributes = {**attributes}
    op.location = _UNKNOWN if location is None else location_attr(location)
    op.parent = op._prev_op = op._next_op = None
    for region in regions:
        op.add_region(region)
    return op  # type: ignore[no-any-return]


def ops_in(block: Block) -> list[Operation]:
    """`list(block.ops)`, without three calls in Python for each op."""
    ops, op = [], block._first_op
    while op is not None:
        ops.append(op)
        op = op._next_op
    return ops


def fill_block(block: Block, ops: Iterable[Operation]) -> Block:
    """`block.add_ops` for new ops, without its search for cycles."""
    last = block._last_op
    for op in ops:
        op.parent, op._prev_op = block, last
        if last is None:
            block._first_op = op
        else:
            last._next_op = op
        last = op
    block._last_op = last
    return block


_file_attr = lru_cache(64)(StringAttr)


def location_attr(location: Location) -> FileLineColLoc:
    """xDSL's form of a location, which also remembers the line's text."""
    attr = _new(FileLineColLoc)
    fields = attr.__dict__
    fields["filename"] = _file_attr(location[0])
    fields["line"] = int_attr(location[1])
    fields["column"] = int_attr(location[2])
    fields["_distir_location"] = location
    return attr  # type: ignore[no-any-return]


def locate(op: Operation) -> Location | None:
    """Where an op was read from, if that is known."""
    attr = op.location
    if type(attr) is not FileLineColLoc:
        return None
    known: Location | None = attr.__dict__.get("_distir_location")
    return known or Location(attr.filename.data, attr.line.data, attr.column.data)


def resume_from(parser: AttrParser, position: int) -> None:
    """Go on parsing at an offset in the text, past what was read by other means."""
    parser._resume_from(position)


class _Lexer(MLIRLexer):
    # xDSL's own pattern takes exponential time on a string that is never closed.
    _unescaped_characters_regex = re.compile(r'"(?:[^"\\\n\v\f]++|\\(?:["nt\\]|[0-9A-Fa-f]{2}))*+"')


class TensorElement(Parser._TensorLiteralElement):
    """One number of a dense attribute, before its type is known."""


class HookedParser(Parser):
    """xDSL's parser, with public names for the steps that distir overrides."""

    def __init__(self, context: Context, text: str, filename: str) -> None:
        super().__init__(context, "")
        self._parser_state = ParserState(_Lexer(Input(text, filename)))

    def op_class(self, name: str) -> type[Operation]:
        """The class of the op that is about to be parsed."""
        return super()._get_op_by_name(name)

    def registered_op_class(self, name: str) -> type[Operation] | None:
        """The class that the context has for a name, which may leave out the enclosing op's dialect."""
        return self.ctx.get_optional_op(name, dialect_stack=self._parser_state.dialect_stack)

    def enclosing_dialects(self) -> tuple[str, ...]:
        """The dialects of the ops that are being parsed, which an inner op's name may leave out."""
        return tuple(self._parser_state.dialect_stack)

    def define(self, name: str, value: SSAValue, position: int) -> None:
        """Bind a name that stands, with its `%`, at an offset in the text."""
        self._register_ssa_definition(
            name, (value,), Span(position, position + len(name) + 1, self.lexer.input)
        )

    def parse_tensor_element(self) -> Any:
        """One element of a dense attribute, as something with the method `to_type`."""
        return super()._parse_tensor_literal_element()

    def parse_number_with_span(self) -> tuple[Any, Span]:
        return self.expect(self._parse_optional_bool_int_or_float, "expected a number")

    def _get_op_by_name(self, name: str) -> type[Operation]:
        return self.op_class(name)

    def _parse_tensor_literal_element(self) -> Any:
        return self.parse_tensor_element()
