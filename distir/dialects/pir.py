"""The ops that give a program its structure: inputs, outputs, lists and control flow.

xDSL has dialects named `builtin` and `cf` of its own, so in MLIR syntax Paddle's are prefixed with `pir.`.
"""

from collections.abc import Sequence
from typing import ClassVar

from xdsl.ir import Attribute, Operation
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_result_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import IsTerminator, NoTerminator, Pure

from distir.dialects.checks import described, require, string
from distir.dialects.types import NullType, VecType, describe, tensor_type, type_text
from distir.layout.tensor import shapes_agree

NULL_VALUE, KEYWORD_PREFIX, ARG_ATTRS = "<<NULL VALUE>>", "%kwarg_", "arg_attrs"
UNUSED_KEYWORD_TYPE = tensor_type((), "undefined")
"""Paddle prints the type of a keyword only where it is used."""


class OpaqueOp(Operation):
    """An op that is kept as it is written. Compute ops are subclasses, made on demand."""

    traits = traits_def(NoTerminator())


class _NamedOp(IRDLOperation):
    """An input or an output."""

    NAMED_BY: ClassVar[str] = "name"

    def verify_(self) -> None:
        string(self, self.NAMED_BY)


@irdl_op_definition
class DataOp(_NamedOp):
    name = "pd_op.data"
    result = result_def()


@irdl_op_definition
class ParameterOp(_NamedOp):
    name = "pir.builtin.parameter"
    NAMED_BY: ClassVar[str] = "parameter_name"
    result = result_def()


@irdl_op_definition
class KeywordOp(_NamedOp):
    """A keyword argument of a block."""

    name = "pir.keyword"
    result = result_def()


@irdl_op_definition
class FetchOp(_NamedOp):
    name = "pd_op.fetch"
    input = operand_def()
    result = opt_result_def()

    def verify_(self) -> None:
        string(self, self.NAMED_BY)
        if self.result:
            both = (describe(self.input.type) is None) == (describe(self.result.type) is None)
            require(both, f"the result must be like {type_text(self.input.type)}")
            _require_alike([self.input.type], self.result_types, "result")


@irdl_op_definition
class ShadowOutputOp(_NamedOp):
    name = "pir.builtin.shadow_output"
    NAMED_BY: ClassVar[str] = "output_name"
    input = operand_def()


@irdl_op_definition
class NullOp(IRDLOperation):
    """Gives `<<NULL VALUE>>`, which stands for an omitted operand."""

    name = "pir.null"
    result = result_def(NullType)
    traits = traits_def(Pure())


@irdl_op_definition
class CombineOp(IRDLOperation):
    name = "pir.builtin.combine"
    inputs = var_operand_def()
    result = result_def(VecType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        _require_alike(self.inputs.types, self.result.type.elements, "list element")


@irdl_op_definition
class SplitOp(IRDLOperation):
    name = "pir.builtin.split"
    input = operand_def(VecType)
    outputs = var_result_def()
    traits = traits_def(Pure())

    def verify_(self) -> None:
        assert isinstance(self.input.type, VecType)
        _require_alike(self.input.type.elements, self.outputs.types, "result")


@irdl_op_definition
class YieldOp(IRDLOperation):
    name = "pir.cf.yield"
    inputs = var_operand_def()
    traits = traits_def(IsTerminator())


@irdl_op_definition
class IfOp(IRDLOperation):
    name = "pd_op.if"
    condition = operand_def()
    outputs = var_result_def()
    then_region = region_def()
    else_region = region_def()
    traits = traits_def(NoTerminator())

    def verify_(self) -> None:
        _require_condition(self)
        _require_yields(self, self.result_types)


@irdl_op_definition
class WhileOp(IRDLOperation):
    """The body takes the carried values, and yields the next condition before them.

    `arg_attrs` holds a dictionary for each argument of the body.
    """

    name = "pd_op.while"
    condition = operand_def()
    inputs = var_operand_def()
    outputs = var_result_def()
    body = region_def("single_block")
    traits = traits_def(NoTerminator())

    def verify_(self) -> None:
        _require_condition(self)
        _require_alike(self.inputs.types, self.outputs.types, "result", shapes=False)
        _require_alike(self.inputs.types, self.body.block.arg_types, "block argument", shapes=False)
        _require_yields(self, self.operand_types)


@irdl_op_definition
class PyLayerOp(IRDLOperation):
    name = "pd_op.pylayer"
    inputs = var_operand_def()
    outputs = var_result_def()
    body = region_def()
    traits = traits_def(NoTerminator())

    def verify_(self) -> None:
        _require_yields(self, self.result_types)


def _require_condition(op: Operation) -> None:
    condition, _ = described(op.operands[0])
    require(all(abs(n) == 1 for n in condition.shape), f"the condition must be one element, not {condition}")


def _require_yields(op: Operation, types: Sequence[Attribute]) -> None:
    for region in op.regions:
        require(len(region.blocks) <= 1, "a region must have one block")
        last = region.block.last_op if region.blocks else None
        yielded = last.operand_types if isinstance(last, YieldOp) else ()
        _require_alike(types, yielded, "yielded value", shapes=False)


def _require_alike(
    wanted: Sequence[Attribute], found: Sequence[Attribute], role: str, shapes: bool = True
) -> None:
    """Layouts may differ: Paddle retypes a plain value when a distributed op uses it."""
    require(len(wanted) == len(found), f"needs {len(wanted)} {role}s, not {len(found)}")
    for index, (first, second) in enumerate(zip(wanted, found)):
        if first is not second and (a := describe(first)) and (b := describe(second)):
            alike = a[0].dtype == b[0].dtype and (not shapes or shapes_agree(a[0].shape, b[0].shape))
            require(alike, f"{role} {index} must be like {type_text(first)}, not {type_text(second)}")


OPS: tuple[type[Operation], ...] = (
    DataOp, ParameterOp, KeywordOp, FetchOp, ShadowOutputOp, NullOp, CombineOp, SplitOp,
    YieldOp, IfOp, WhileOp, PyLayerOp,
)  # fmt: skip
