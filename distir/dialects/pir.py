"""The ops that give a program its structure: inputs, outputs, lists and control flow.

xDSL has dialects named `builtin` and `cf` of its own, so in MLIR syntax Paddle's are prefixed with `pir.`.
"""

from collections.abc import Sequence
from typing import ClassVar

from xdsl.dialects.builtin import BytesAttr, ModuleOp, StringAttr
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import (
    AnyOf,
    IRDLOperation,
    attr_def,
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

from distir.dialects.attributes import ValueAttr, value_of
from distir.dialects.checks import described, require
from distir.dialects.effects import EffectsOfEntry, PureUnlessOverwritten
from distir.dialects.types import NullType, VecType, describe, tensor_type, type_text
from distir.layout.tensor import shapes_agree

NULL_VALUE, KEYWORD_PREFIX, ARG_ATTRS = "<<NULL VALUE>>", "%kwarg_", "arg_attrs"
UNUSED_KEYWORD_TYPE = tensor_type((), "undefined")
"""Paddle prints the type of a keyword only where it is used."""


class OpaqueOp(Operation):
    """An op that is kept as it is written. Compute ops are subclasses, made on demand."""

    traits = traits_def(NoTerminator(), EffectsOfEntry())


_NAME = AnyOf.get(StringAttr, BytesAttr, ValueAttr)
"""xDSL reads a string that is not ASCII as bytes, and one from Paddle's JSON may carry its kind."""


class PortOp(IRDLOperation):
    """An input or an output."""

    NAMED_BY: ClassVar[str] = "name"

    def verify_(self) -> None:
        is_text = isinstance(value_of(self.attributes[self.NAMED_BY]), str)
        require(is_text, f"the attribute {self.NAMED_BY} must be a string")


class _InputOp(PortOp):
    result = result_def()

    def __init__(self, name: str, type: Attribute) -> None:
        super().__init__(result_types=[type], attributes={self.NAMED_BY: StringAttr(name)})


@irdl_op_definition
class DataOp(_InputOp):
    """An input that is fed at each run."""

    name = "pd_op.data"
    input_name = attr_def(_NAME, attr_name="name")


@irdl_op_definition
class ParameterOp(_InputOp):
    """An input that is a weight."""

    name = "pir.builtin.parameter"
    NAMED_BY: ClassVar[str] = "parameter_name"
    parameter_name = attr_def(_NAME)


@irdl_op_definition
class KeywordOp(_InputOp):
    """A keyword argument of a block."""

    name = "pir.keyword"
    input_name = attr_def(_NAME, attr_name="name")


@irdl_op_definition
class FetchOp(PortOp):
    """An output that every rank gets whole."""

    name = "pd_op.fetch"
    input = operand_def()
    result = opt_result_def()
    output_name = attr_def(_NAME, attr_name="name")

    def __init__(self, name: str, input: SSAValue) -> None:
        super().__init__(operands=[input], result_types=[input.type], attributes={"name": StringAttr(name)})

    def verify_(self) -> None:
        PortOp.verify_(self)
        if self.result:
            both = (describe(self.input.type) is None) == (describe(self.result.type) is None)
            require(both, f"the result must be like {type_text(self.input.type)}")
            require_alike([self.input.type], self.result_types, "result")


@irdl_op_definition
class ShadowOutputOp(PortOp):
    """An output that stays in its operand's layout."""

    name = "pir.builtin.shadow_output"
    NAMED_BY: ClassVar[str] = "output_name"
    input = operand_def()
    output_name = attr_def(_NAME)

    def __init__(self, name: str, input: SSAValue) -> None:
        super().__init__(operands=[input], attributes={"output_name": StringAttr(name)})


@irdl_op_definition
class NullOp(IRDLOperation):
    """Gives `<<NULL VALUE>>`, which stands for an omitted operand."""

    name = "pir.null"
    result = result_def(NullType)
    traits = traits_def(Pure())


@irdl_op_definition
class CombineOp(IRDLOperation):
    """Makes a list of its operands."""

    name = "pir.builtin.combine"
    inputs = var_operand_def()
    result = result_def(VecType)
    traits = traits_def(PureUnlessOverwritten())

    def verify_(self) -> None:
        require_alike(self.inputs.types, self.result.type.elements, "list element")


@irdl_op_definition
class SplitOp(IRDLOperation):
    """Gives each tensor of a list."""

    name = "pir.builtin.split"
    input = operand_def(VecType)
    outputs = var_result_def()
    traits = traits_def(PureUnlessOverwritten())

    def verify_(self) -> None:
        assert isinstance(self.input.type, VecType)
        require_alike(self.input.type.elements, self.outputs.types, "result")


@irdl_op_definition
class YieldOp(IRDLOperation):
    """Ends a block of a branch or loop, and gives its values."""

    name = "pir.cf.yield"
    inputs = var_operand_def()
    traits = traits_def(IsTerminator())


@irdl_op_definition
class IfOp(IRDLOperation):
    """Runs one of two blocks, and gives what that yields."""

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
        require_alike(self.inputs.types, self.outputs.types, "result", shapes=False)
        require_alike(self.inputs.types, self.body.block.arg_types, "block argument", shapes=False)
        _require_yields(self, self.operand_types)


@irdl_op_definition
class PyLayerOp(IRDLOperation):
    """Runs its block once. Paddle wraps a function with a gradient of its own so."""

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
        require_alike(types, yielded, "yielded value", shapes=False)


def require_alike(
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


def settings_holder(module: ModuleOp) -> Operation | None:
    """The op on which pir text has the module's own attributes: the first that is printed as a plain op."""
    return next((op for op in module.ops if not op.regions and not isinstance(op, NullOp | KeywordOp)), None)
