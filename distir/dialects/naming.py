"""Ops by their pir names: making them, naming them, and finding their source."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from xdsl.dialects.builtin import UnregisteredOp
from xdsl.ir import Attribute, Operation, Region, SSAValue

from distir.dialects import comm, dist, micro_batches, pir
from distir.dialects.declared import DeclaredOp
from distir.dialects.xdsl_internals import locate as locate
from distir.dialects.xdsl_internals import new_op
from distir.errors import Location

_RENAMED = ("builtin.", "cf.")
"""Paddle's dialects whose names xDSL uses too."""
_PREFIXED = tuple(f"pir.{dialect}" for dialect in _RENAMED)
DEFINED = {cls.name: cls for cls in (*pir.OPS, *dist.OPS, *comm.OPS, *micro_batches.OPS)}
"""The ops that have verifiers, by their names in MLIR syntax."""
_DECLARED = {name: cls for name, cls in DEFINED.items() if issubclass(cls, DeclaredOp)}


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
    """An unverified op, by its name in pir text."""
    return new_op(op_class(name), operands, result_types, as_declared(name, attributes), regions, location)


def as_declared(name: str, attributes: Mapping[str, Attribute]) -> Mapping[str, Attribute]:
    """Some attributes in the types that an op's class declares for them, if it declares any."""
    return _DECLARED[name].as_declared(attributes) if name in _DECLARED else attributes
