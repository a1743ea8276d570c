"""Builds a module from the statements of pir text."""

import re
from dataclasses import dataclass, field

from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, ModuleOp, NoneType
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from distir.arguments import as_path
from distir.dialects.attributes import SETTING_PREFIX, attribute_of
from distir.dialects.naming import DEFINED, create_op, locate, pir_name
from distir.dialects.pir import (
    ARG_ATTRS,
    KEYWORD_PREFIX,
    NULL_VALUE,
    UNUSED_KEYWORD_TYPE,
    settings_holder,
)
from distir.dialects.syntax.lines import EXTENT, HEAD, Tail, read_statement, read_tail
from distir.dialects.syntax.statements import Argument, Fault, Marker, Statement
from distir.dialects.types import NULL_TYPE, type_text
from distir.dialects.verification import Verifier, is_self_contained
from distir.dialects.xdsl_internals import fill_block, set_type, type_of
from distir.errors import FormatError, Location
from distir.graph.nodes import KEYWORD, WHILE
from distir.limits import MAX_FILE_BYTES, MAX_NESTING, MAX_OPS
from distir.support import paused_gc

_UNTYPED = NoneType()
"""Stands in where the text defines a value without its type, until a use gives that."""

_OP_LINE = re.compile(r'[ \t]*+(?:\([^()\n]*+\)\s*+=\s*+"|\^kw:)')
_OPENING = re.compile(r"[ \t]*+\{\s*+(?://.*)?|(?![ \t]*+//).*\{\s*+")
_EMPTY = re.compile(r"^[ \t]*+\{(?:\s++|//.*+)*+\}", re.MULTILINE)
_MLIR = re.compile(r'\s*+(?:%\w++(?::\d++)? = |%\w++, %|func\.func |"[\w.]++"\()')
_DEVELOPMENT_BUILD = re.compile(
    r"(?:builtin|pd_op)\.tensor<|[:\[,]\((?:Int32|Int64|Float|Double|String|pd_op\.\w+)\)"
)


def parse(text: str, filename: str = "<string>") -> ModuleOp:
    """Read pir text. Lines above and below the program, such as a log's, are passed over."""
    if not isinstance(text, str):
        raise FormatError(f"expected pir text, not a {type(text).__name__}; distir.load reads a file")
    filename = filename if isinstance(filename, str) else as_path(filename, "a file's name", FormatError)
    if len(text) > MAX_FILE_BYTES or text.count(') = "') > MAX_OPS:
        raise FormatError(f"{filename}: a program has at most {MAX_OPS} ops and {MAX_FILE_BYTES} bytes")
    text = text.removeprefix("\ufeff")
    with paused_gc():
        return _Parser(text.replace("\r\n", "\n") if "\r" in text else text, filename).module()


@dataclass
class _Scope:
    """An open block. `statement` is the op that it belongs to, which is made when its last block closes."""

    statement: Statement | None
    location: Location
    visible: int
    """How many values were defined when the block opened."""
    operands: list[SSAValue] = field(default_factory=list)
    closed: list[Region] = field(default_factory=list)
    block: Block = field(default_factory=Block)
    ops: list[Operation] = field(default_factory=list)
    arg_attrs: list[Attribute] = field(default_factory=list)


class _Parser:
    def __init__(self, text: str, filename: str) -> None:
        self.text, self.filename = text, filename
        self.lines = text.split("\n")
        self.scopes: list[_Scope] = []
        self.values: dict[str, SSAValue] = {}
        self.null: SSAValue | None = None
        self.untyped: list[tuple[SSAValue, SSAValue | None]] = []
        """Values defined without a type, each with the loop input whose type it has if it is never used."""
        self.unverified: dict[object, Operation] = {}
        """One op for each distinct signature."""

    def module(self) -> ModuleOp:
        opening = self.find_opening()
        if opening is None:
            return ModuleOp([])
        top = _Scope(None, self.at(opening), 0)
        self.scopes.append(top)
        last = next(index for index in reversed(range(len(self.lines))) if self.lines[index].strip())
        try:
            end = self.read_statements(opening + 1)
        except FormatError as error:
            if error.location and error.location.line == last + 1:
                raise FormatError(f"the file is cut short: {error.cause}", error.location) from None
            raise
        if self.scopes:
            cause = f"the file is cut short: the '{{' on line {self.scopes[-1].location.line} is never closed"
            raise FormatError(cause, self.at(last)._replace(column=len(self.lines[last]) + 1))
        for index in range(end, len(self.lines)):
            if _OP_LINE.match(self.lines[index]):
                raise FormatError(f"an op follows the program's last '}}' on line {end}", self.at(index))
        null = [] if self.null is None else [self.null.owner]
        module = ModuleOp(Region(fill_block(top.block, [*null, *top.ops])))  # type: ignore[list-item]
        self.settle_types()
        if holder := settings_holder(module):
            for name in [name for name in holder.attributes if name.startswith(SETTING_PREFIX)]:
                module.attributes[name] = holder.attributes.pop(name)
        verifier = Verifier()
        for op in self.unverified.values():
            verifier.verify(op)
        return module

    def at(self, index: int) -> Location:
        line = self.lines[index]
        return Location(self.filename, index + 1, len(line) - len(line.lstrip()) + 1, line)

    def find_opening(self) -> int | None:
        """The line of the program's '{': the last above the first op. None for an empty program."""
        first = next((index for index, line in enumerate(self.lines) if _OP_LINE.match(line)), None)
        if first is None and _EMPTY.search(self.text):
            return None
        for index in reversed(range(len(self.lines) if first is None else first)):
            if _OPENING.fullmatch(self.lines[index]):
                return index
        if first is None:
            start = next((index for index, line in enumerate(self.lines) if line.strip()), 0)
            raise FormatError("found no pir program: it starts with a line '{'", self.at(start))
        raise FormatError("expected a line '{' above the first op", self.at(first))

    def read_statements(self, start: int) -> int:
        """Read up to the program's last brace. Returns the index of the line after it."""
        tails: dict[str, Tail | None] = {}
        lines, filename, new = self.lines, self.filename, tuple.__new__
        following = resume = sum(map(len, lines[:start])) + start
        for index in range(start, len(lines)):
            line, offset = lines[index], following
            following += len(line) + 1
            if offset < resume:  # inside a string that began on an earlier line
                continue
            if head := HEAD.match(line):
                rest = line[head.end() :]
                tail = tails.get(rest) or tails.setdefault(rest, read_tail(rest))
                if tail and tail[1] is not None:
                    results, name, operands = head.groups()
                    op = self.add_op(
                        results.split(", ") if results else [],
                        name,
                        operands.split(", ") if operands else [],
                        tail,
                        new(Location, (filename, index + 1, head.start(1), line)),
                    )
                    if op.name in DEFINED:
                        self.unverified.setdefault((name, rest) if is_self_contained(op) else op, op)
                    continue
            resume = self.read_other(index, offset)
            if not self.scopes:
                return index + 1
        return len(lines)

    def read_other(self, index: int, offset: int) -> int:
        """Read any statement that starts at `offset`. Returns where it ends."""
        end = EXTENT.match(self.text, offset).end()  # type: ignore[union-attr]
        if self.text.startswith('"', end):  # an unclosed string: the grammar will say so
            end = found if (found := self.text.find("\n", end)) >= 0 else len(self.text)
        text = self.text[offset:end].rstrip()
        if not text:
            return end
        try:
            statement = read_statement(text)
        except Fault as fault:
            raise self.explain(fault, text, index) from None
        location = self.at(index)
        if isinstance(statement, Marker):
            self.add_marker(statement, location)
        elif statement.form == "operation":
            assert statement.result_types is not None
            tail = Tail(statement.attributes, statement.operand_types, statement.result_types)
            op = self.add_op(statement.results, statement.name, statement.operands, tail, location)
            self.unverified[op] = op
        else:
            self.open(statement, location)
        return end

    def explain(self, fault: Fault, text: str, index: int) -> FormatError:
        before, cause = text[: fault.offset], fault.cause
        location = self.at(index + before.count("\n"))._replace(column=len(before) - before.rfind("\n"))
        if _DEVELOPMENT_BUILD.search(text):
            cause = "this is the syntax of Paddle's 2024 development builds: print the program with Paddle 3"
        elif _MLIR.match(text):
            cause = "this looks like MLIR, not pir: name the file *.mlir, or pass -f mlir to distir-opt"
        return FormatError(cause, location)

    def add_op(self, results: list[str], name: str, names: list[str], tail: Tail, at: Location) -> Operation:
        attributes, operand_types, result_types = tail
        assert operand_types is not None
        values = self.values
        operands = [values.get(operand) or self.missing(operand, at) for operand in names]
        if len(operands) != len(operand_types):
            raise FormatError(f"{len(operands)} operands have {len(operand_types)} types", at)
        for operand, spelled, type in zip(operands, names, operand_types):
            if type_of(operand) is not type:
                self.reconcile(operand, spelled, type, at)
        op = create_op(name, operands, result_types, attributes, (), at)
        self.add(op, results, at)
        return op

    def add(self, op: Operation, names: list[str], at: Location) -> None:
        if len(names) != len(op.results):
            raise FormatError(f"{len(names)} results have {len(op.results)} types", at)
        for name, result in zip(names, op.results):
            if self.values.setdefault(name, result) is not result or name == NULL_VALUE:
                raise self.redefined(name, at)
        self.scopes[-1].ops.append(op)

    def redefined(self, name: str, at: Location) -> FormatError:
        return FormatError(f"{name:.80} is already defined{_origin(self.values[name])}", _pointing(at, name))

    def missing(self, name: str, at: Location) -> SSAValue:
        if name != NULL_VALUE:
            raise FormatError(f"{name:.80} is not defined here", _pointing(at, name, use=True))
        if self.null is None:
            self.null = create_op("pir.null", (), (NULL_TYPE,), {}).results[0]
        return self.null

    def reconcile(self, value: SSAValue, name: str, type: Attribute, at: Location) -> None:
        if type_of(value) is _UNTYPED:
            set_type(value, type)
        elif type_of(value) != type:
            raise FormatError(
                f"{name:.80} is used as {type_text(type):.400}, but is defined{_origin(value)} "
                f"as {type_text(type_of(value)):.400}",
                _pointing(at, name, use=True),
            )

    def open(self, statement: Statement, at: Location) -> None:
        if len(self.scopes) > MAX_NESTING:
            raise FormatError(f"regions nest at most {MAX_NESTING} deep", at)
        if (statement.form == "loop") != (statement.name == WHILE):
            raise FormatError(f"{WHILE}, and no other op, has operands like (cond=%0, inputs=%1)", at)
        operands = [self.values.get(name) or self.missing(name, at) for name in statement.operands]
        self.scopes.append(_Scope(statement, at, len(self.values), operands))

    def add_marker(self, marker: Marker, at: Location) -> None:
        scope = self.scopes[-1]
        in_loop = scope.statement is not None and scope.statement.form == "loop"
        if marker.form == "arguments":
            if not in_loop or scope.ops or scope.block.args:
                raise FormatError("block arguments stand only on the first line of a loop's body", at)
            if len(marker.arguments) != (carried := len(scope.operands) - 1):
                raise FormatError(f"the loop has {carried} inputs but {len(marker.arguments)} arguments", at)
            self.add_arguments(scope, marker.arguments, at)
        elif marker.form == "keyword":
            self.add_keyword(marker.arguments[0], at)
        elif marker.form == "else":
            if scope.statement is None or in_loop:
                raise FormatError("'else' follows no 'if'", at)
            self.close_block(scope)
        elif marker.form == "end":
            self.scopes.pop()
            if scope.statement is not None:
                self.close_op(scope, scope.statement)

    def add_arguments(self, scope: _Scope, arguments: list[Argument], at: Location) -> None:
        scope.block = Block(arg_types=[argument.type or _UNTYPED for argument in arguments])
        for argument, value, initial in zip(arguments, scope.block.args, scope.operands[1:]):
            if self.values.setdefault(argument.name, value) is not value or argument.name == NULL_VALUE:
                raise self.redefined(argument.name, at)
            self.untyped.append((value, initial))
            scope.arg_attrs.append(DictionaryAttr(argument.attributes))

    def add_keyword(self, argument: Argument, at: Location) -> None:
        if not argument.name.startswith(KEYWORD_PREFIX):
            raise FormatError(f"expected an op, or a keyword such as {KEYWORD_PREFIX}x", at)
        attributes = argument.attributes | {"name": attribute_of(argument.name.removeprefix(KEYWORD_PREFIX))}
        op = create_op(KEYWORD, (), (argument.type or _UNTYPED,), attributes, (), at)
        self.add(op, [argument.name], at)
        self.untyped.append((op.results[0], None))

    def close_block(self, scope: _Scope) -> None:
        scope.closed.append(Region(fill_block(scope.block, scope.ops)))
        scope.block, scope.ops = Block(), []
        while len(self.values) > scope.visible:
            self.values.popitem()

    def close_op(self, scope: _Scope, statement: Statement) -> None:
        self.close_block(scope)
        attributes, types = statement.attributes, statement.result_types
        if any(attrs.data for attrs in scope.arg_attrs):  # type: ignore[attr-defined]
            attributes = attributes | {ARG_ATTRS: ArrayAttr(scope.arg_attrs)}
        if types is None:
            types = [_UNTYPED] * len(statement.results)
        op = create_op(statement.name, scope.operands, types, attributes, scope.closed, scope.location)
        self.add(op, statement.results, scope.location)
        if statement.form == "loop":
            self.untyped += zip(op.results, scope.operands[1:])
        self.unverified[op] = op

    def settle_types(self) -> None:
        for value, initial in reversed(self.untyped):  # a keyword that only a loop uses
            if initial is not None and type_of(initial) is _UNTYPED and _is_keyword(initial):
                set_type(initial, type_of(value))
        for value, initial in self.untyped:
            if type_of(value) is _UNTYPED:
                set_type(value, UNUSED_KEYWORD_TYPE if initial is None else type_of(initial))


def _is_keyword(value: SSAValue) -> bool:
    return isinstance(value.owner, Operation) and pir_name(value.owner) == KEYWORD


def _origin(value: SSAValue) -> str:
    location = locate(value.owner) if isinstance(value.owner, Operation) else None
    return f" on line {location.line}" if location else ""


def _pointing(at: Location, name: str, use: bool = False) -> Location:
    """The place on an op's line where `name` is defined or used."""
    found = re.compile(re.escape(name) + r"(?!\w)").search(at.text, at.text.find("=") if use else 0)
    return at._replace(column=found.start() + 1) if found else at
