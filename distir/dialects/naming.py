"""Ops by their pir names: making them, naming them, and finding their source."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

from xdsl.dialects.builtin import FileLineColLoc, StringAttr, UnknownLoc, UnregisteredOp
from xdsl.ir import Attribute, Block, Operation, OpResult, Region, SSAValue, SSAValues, Use
from xdsl.utils.exceptions import DiagnosticException

from distir.dialects import comm, dist, pir
from distir.dialects.types import int_attr
from distir.errors import FormatError, Location

_RENAMED = ("builtin.", "cf.")
"""Paddle's dialects whose names xDSL uses too."""
_PREFIXED = tuple(f"pir.{dialect}" for dialect in _RENAMED)
DEFINED = {cls.name: cls for cls in (*pir.OPS, *dist.OPS, *comm.OPS)}
"""The ops that have verifiers, by their names in MLIR syntax."""

_UNKNOWN = UnknownLoc()
_new: Any = object.__new__


def pir_name(op: Operation) -> str:
    """The name of any op in pir text."""
    name = op.name
    if name == UnregisteredOp.name and isinstance(op, UnregisteredOp):
        name = op.op_name.data
    return name[4:] if name.startswith(_PREFIXED) else name


@cache
def op_class(name: str) -> type[Operation]:
    """The class of the ops that have this name, in pir text or in MLIR syntax."""
    if name.startswith(_RENAMED):
        return op_class(f"pir.{name}")
    return DEFINED.get(name) or type("OpaqueOp", (pir.OpaqueOp,), {"name": name})


def create_op(
    name: str,
    operands: Iterable[SSAValue],
    result_types: Sequence[Attribute],
    attributes: Mapping[str, Attribute],
    regions: Sequence[Region] = (),
    location: Location | None = None,
) -> Operation:
    """An unverified op. This does what `Operation.create` does, in a quarter of the time."""
    op = _new(op_class(name))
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


def verify_op(op: Operation) -> None:
    """Run one op's verifier. A failure names its place, where xDSL's prints the whole module."""
    try:
        op.verify_()
    except DiagnosticException as error:
        raise op_fault(op, error) from None


def op_fault(op: Operation, error: Exception) -> FormatError:
    return FormatError(f"{pir_name(op)}: {' '.join(str(error).split()):.600}", locate(op))
