"""Verifies modules. A failure names its place, where xDSL's prints the whole module."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from distir.dialects.naming import DEFINED, locate, op_fault, pir_name
from distir.dialects.pir import OpaqueOp
from distir.dialects.types import describe
from distir.errors import FormatError
from distir.graph.nodes import SCF_FOR, SCF_IF
from distir.layout.tensor import shape_fault

_IN_ORDER = {ModuleOp.name, "func.func", SCF_FOR, SCF_IF, *DEFINED}
"""The ops whose blocks run from top to bottom. xDSL accepts a use before its definition anywhere."""


def verify_module(module: ModuleOp) -> None:
    """Raise a located `FormatError` for the first op of a module that is wrong."""
    defined: set[SSAValue] = set()

    def visit(op: Operation, in_order: bool) -> None:
        if in_order and not defined.issuperset(op.operands):
            raise FormatError(f"{pir_name(op)} uses a value before its definition", locate(op))
        for region in op.regions:
            for block in region.blocks:
                defined.update(block.args)
                for inner in block.ops:
                    visit(inner, in_order and op.name in _IN_ORDER and len(region.blocks) == 1)
        defined.update(op.results)
        try:
            _verify(op)
        except MemoryError:
            raise
        except Exception as error:  # other dialects' verifiers raise what they like
            raise op_fault(op, error) from None

    visit(module, True)


def _verify(op: Operation) -> None:
    arguments = [argument for region in op.regions for block in region.blocks for argument in block.args]
    for value in (*op.results, *arguments):
        if (found := describe(value.type)) and (fault := shape_fault(found[0].shape)):
            raise VerifyException(fault)
    if op.next_op is not None and not op.successors and (op.name in DEFINED or isinstance(op, OpaqueOp)):
        op.verify_()  # the rest of `verify` concerns only the ends of blocks
    else:
        op.verify(verify_nested_ops=False)
