"""Verifies ops and modules. A failure names its place, where xDSL's prints the whole module."""

from collections.abc import Callable, Hashable

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Attribute, Operation

from distir.dialects.naming import DEFINED, locate, pir_name
from distir.dialects.pir import OpaqueOp, PortOp, YieldOp
from distir.dialects.types import describe
from distir.dialects.xdsl_internals import kept_on_attribute, operands_of, type_of
from distir.errors import FormatError, LayoutError
from distir.graph.nodes import ASYNC, SCF_FOR, SCF_IF, TASK, WAIT
from distir.layout.tensor import shape_fault

_IN_ORDER = {ModuleOp.name, "func.func", SCF_FOR, SCF_IF, *DEFINED}
"""The ops whose blocks run from top to bottom. xDSL accepts a use before its definition anywhere."""
_PLACED = (YieldOp.name, TASK, WAIT)


def is_self_contained(op: Operation) -> bool:
    """Whether the verifier of one of distir's ops looks at nothing but the op's attributes and types."""
    return not (op.regions or op.name in _PLACED or ASYNC in op.attributes)


def _signature(op: Operation) -> Hashable:
    """Equal for ops that verify alike. Attributes and types are interned, so their ids stand for them."""
    if op.properties or not is_self_contained(op):
        return op
    operands = operands_of(op)
    types = *map(id, map(type_of, operands)), len(operands), *map(id, map(type_of, op.results))
    if isinstance(op, PortOp) and type(op.attributes.get(op.NAMED_BY)) is StringAttr:
        return op.name, types  # each has a name of its own, and any string will do
    return op.name, types, *op.attributes, *map(id, op.attributes.values())


class Verifier:
    """Runs the verifiers of distir's ops, once for all that are alike: xDSL's take 20 microseconds each."""

    def __init__(self) -> None:
        self._passed: dict[Hashable, Operation] = {}
        """The op keeps the ids in its signature alive."""

    def verify(self, op: Operation) -> None:
        """Raise a located `FormatError` if an op is wrong in itself."""
        if op.name in DEFINED and (signature := _signature(op)) not in self._passed:
            _run(op, op.verify_)
            self._passed[signature] = op


def verify_module(module: ModuleOp) -> None:
    """Raise a located `FormatError` for the first op of a module that is wrong."""
    defined: set[int] = set()  # by id, since xDSL hashes values in Python
    verifier = Verifier()

    def visit(op: Operation, in_order: bool) -> None:
        if in_order and not defined.issuperset(map(id, operands_of(op))):
            raise FormatError(f"{pir_name(op)} uses a value before its definition", locate(op))
        types = list(map(type_of, op.results))
        for region in op.regions:
            is_in_order = in_order and op.name in _IN_ORDER and len(region.blocks) == 1
            for block in region.blocks:
                defined.update(map(id, block.args))
                types += block.arg_types
                for inner in block.ops:
                    visit(inner, is_in_order)
        defined.update(map(id, op.results))
        if fault := next(filter(None, map(_shape_fault, types)), None):
            raise _located(op, fault)
        is_own = op.name in DEFINED or isinstance(op, OpaqueOp)
        if is_own and op.next_op is not None and not op.successors:
            verifier.verify(op)  # the rest of `Operation.verify` concerns only the ends of blocks
        else:
            _run(op, lambda: op.verify(verify_nested_ops=False))

    visit(module, True)


@kept_on_attribute("distir_shape_fault")
def _shape_fault(type: Attribute) -> str | None:
    try:
        found = describe(type)
    except LayoutError as error:  # an encoding that does not fit its tensor
        return str(error)
    return shape_fault(found[0].shape) if found else None


def _run(op: Operation, verify: Callable[[], None]) -> None:
    try:
        verify()
    except MemoryError:
        raise
    except Exception as error:  # other dialects' verifiers raise what they like
        raise _located(op, " ".join(str(error).split()) or "does not verify") from None


def _located(op: Operation, cause: str) -> FormatError:
    return FormatError(f"{pir_name(op)}: {cause:.600}", locate(op))
