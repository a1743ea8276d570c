"""The `comm` dialect of per-rank programs. Ranks are global, and groups keep mesh order.

A cut list is `parts` with, for each operand, a row of `dims`: cut k splits dimension `dims[i][k]` of
what the earlier cuts left into `parts[k]` chunks.

The classes here are the one schema of these ops. In Python, their attributes are integers, strings and
tuples.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

from xdsl.dialects.builtin import I64, ArrayAttr, DenseArrayBase, FloatAttr, IntegerAttr, StringAttr, i64
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import (
    AnyOf,
    IRDLOperation,
    attr_def,
    irdl_op_definition,
    operand_def,
    opt_attr_def,
    opt_operand_def,
    opt_result_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.irdl.declarative_assembly_format import (
    AttributeVariable,
    CustomDirective,
    ParsingState,
    PrintingState,
    irdl_custom_directive,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import MemoryReadEffect, MemoryWriteEffect
from xdsl.utils.exceptions import VerifyException

from distir.dialects.attributes import ValueAttr, attribute_of, value_of
from distir.dialects.checks import described, is_async, pairs, require, require_tensor, require_waits, tensors
from distir.dialects.declared import FUNCTIONAL, DeclaredOp, Integers, Rows
from distir.dialects.dist import StepOp
from distir.errors import LayoutError
from distir.graph.nodes import WAIT
from distir.layout import DYNAMIC, REDUCTIONS
from distir.planning.splice import Splice

_SPLICE = ("sizes", "size", "runs", "parts")


@cache
def attribute_names(name: str) -> tuple[str, ...]:
    """The attributes that the comm op of this name declares."""
    return next((tuple(op.get_irdl_definition().attributes) for op in OPS if op.name == name), ())


@irdl_custom_directive
class Table(CustomDirective):
    """A list of lists of integers, as `[[0, 1], [1, 0]]`."""

    rows: AttributeVariable

    def parse(self, parser: Parser, state: ParsingState) -> None:
        def row() -> Attribute:
            return DenseArrayBase.from_list(
                i64, parser.parse_comma_separated_list(parser.Delimiter.SQUARE, parser.parse_integer)
            )

        self.rows.set(state, ArrayAttr(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, row)))

    def print(self, printer: Printer, state: PrintingState, op: IRDLOperation) -> None:
        state.print_whitespace(printer)
        printer.print_string(str([list(row) for row in value_of(op.attributes[self.rows.name])]))


class _CommOp(DeclaredOp):
    """Other ranks wait for it, so it must not be removed or reordered."""

    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())

    def __init__(
        self, operands: Sequence[SSAValue], result_types: Sequence[Attribute], **attributes: Any
    ) -> None:
        """The op on these tensors, with the attributes that its class declares, as Python values."""
        declared = self.as_declared({name: attribute_of(value) for name, value in attributes.items()})
        Operation.__init__(self, operands=operands, result_types=result_types, attributes=declared)

    def verify_(self) -> None:
        self.verify_own()
        require_waits(self)

    def verify_own(self) -> None:
        """The checks of one kind of op."""


class _GroupOp(_CommOp):
    group = attr_def(Integers)

    def members(self) -> tuple[int, ...]:
        """The ranks of the group, once they are known to be valid."""
        ranks: tuple[int, ...] = self.value("group")
        are_valid = ranks and min(ranks) >= 0 and len(set(ranks)) == len(ranks)
        require(are_valid, "the attribute group must be a list of distinct ranks")
        return ranks


class _CollectiveOp(_GroupOp):
    inputs = var_operand_def()
    outputs = var_result_def()

    def verify_reduction(self) -> None:
        require(
            self.value("reduce") in REDUCTIONS, f"the attribute reduce must be one of {', '.join(REDUCTIONS)}"
        )
        require(
            len({tensor.dtype for tensor in tensors(self.operands)}) == 1, "the operands must have one dtype"
        )


class _CuttingOp(_CollectiveOp):
    parts = attr_def(Integers)
    dims = attr_def(Rows)
    custom_directives = (Table,)

    def verify_cuts(self, *names: str, members: Sequence[int] | None = None) -> None:
        """Check the cut lists called `names`, and that no other dimension changes.

        The group must be the grid over all cuts, or over those with the numbers of parts `members`.
        """
        parts, moved = self.value("parts"), pairs(self)
        require(min(parts, default=1) > 0, "the attribute parts must be a list of positive integers")
        for name in names:
            rows = self.value(name)
            fits = len(rows) == len(moved) and all(
                len(row) == len(parts) and all(0 <= dim < source.ndim for dim in row)
                for row, (source, _) in zip(rows, moved)
            )
            require(
                fits,
                f"the attribute {name} must be a row for each operand, "
                "with one of its dimensions for each of parts",
            )
        for index, (source, target) in enumerate(moved):
            cut = {dim for name in names for dim in self.value(name)[index]}
            shape = tuple(DYNAMIC if dim in cut else n for dim, n in enumerate(source.shape))
            require_tensor(target, shape, source.dtype, "result")
        grid, size = list(parts if members is None else members), len(self.members())
        require(math.prod(grid) == size, f"parts {grid} do not make a group of {size}")


@irdl_op_definition
class AllReduceOp(_CollectiveOp):
    """Reduces each operand over the group, and gives every member the result."""

    name = "comm.all_reduce"
    reduce = attr_def(StringAttr)
    assembly_format = f"$reduce $inputs `group` $group {FUNCTIONAL}"

    def verify_own(self) -> None:
        self.members()
        for source, target in pairs(self):
            require_tensor(target, source.shape, source.dtype, "result")
        self.verify_reduction()


@irdl_op_definition
class AllGatherOp(_CuttingOp):
    """Gives every member the whole of which each member's operand is a chunk."""

    name = "comm.all_gather"
    assembly_format = f"$inputs `group` $group `parts` $parts `dims` custom<Table>($dims) {FUNCTIONAL}"

    def verify_own(self) -> None:
        self.verify_cuts("dims")


@irdl_op_definition
class ReduceScatterOp(_CuttingOp):
    """Gives each member its chunk of the reduction.

    `picks[k]` is -1 where cut k varies over the group, or else the chunk that all members take.
    """

    name = "comm.reduce_scatter"
    reduce = attr_def(StringAttr)
    picks = attr_def(Integers)
    assembly_format = (
        "$reduce $inputs `group` $group `parts` $parts `dims` custom<Table>($dims) "
        f"`picks` $picks {FUNCTIONAL}"
    )

    def verify_own(self) -> None:
        parts, picks = self.value("parts"), self.value("picks")
        fits = len(picks) == len(parts) and all(-1 <= pick < count for pick, count in zip(picks, parts))
        require(fits, "the attribute picks must be -1 or a chunk for each of parts")
        self.verify_cuts("dims", members=[count for count, pick in zip(parts, picks) if pick == -1])
        self.verify_reduction()


@irdl_op_definition
class AllToAllOp(_CuttingOp):
    """An all-gather along `gather_dims`, of which each member takes its chunk along `dims`."""

    name = "comm.all_to_all"
    gather_dims = attr_def(Rows)
    assembly_format = (
        "$inputs `group` $group `parts` $parts `gather_dims` custom<Table>($gather_dims) "
        f"`dims` custom<Table>($dims) {FUNCTIONAL}"
    )

    def verify_own(self) -> None:
        self.verify_cuts("gather_dims", "dims")


@irdl_op_definition
class AllToAllVOp(_GroupOp):
    """Each member in turn is sent the next `sent[k]` rows, and gives the next `received[k]` of the result."""

    name = "comm.all_to_all_v"
    input = operand_def()
    result = result_def()
    sent = attr_def(Integers)
    received = attr_def(Integers)
    assembly_format = f"$input `group` $group `sent` $sent `received` $received {FUNCTIONAL}"

    def verify_own(self) -> None:
        ((source, _),), size = pairs(self), len(self.members())
        for name, tensor in zip(("sent", "received"), tensors([self.input, self.result])):
            counts = self.value(name)
            fits = len(counts) == size and min(counts) >= 0
            require(fits, f"the attribute {name} must be a number of rows for each member")
            require_tensor(tensor, (sum(counts), *source.shape[1:]), source.dtype, f"{name} tensor")


@irdl_op_definition
class ExchangeOp(_GroupOp):
    """Each rank of the target mesh receives the part of its new box that it lacks.

    `pending` lists the source's pending axes, and `target_pending` the target's where they are others.
    """

    name = "comm.exchange"
    input = opt_operand_def()
    result = opt_result_def()
    shape = attr_def(Integers)
    dtype = attr_def(AnyOf.get(StringAttr, ValueAttr))
    source_mesh = attr_def(Integers)
    source_ids = attr_def(Integers)
    source_dims = attr_def(Rows)
    target_mesh = attr_def(Integers)
    target_ids = attr_def(Integers)
    target_dims = attr_def(Rows)
    pending = attr_def(Integers)
    target_pending = opt_attr_def(Integers)
    custom_directives = (Table,)
    assembly_format = (
        "($input^)? `group` $group `shape` $shape `pending` $pending "
        "`from` $source_mesh `of` $source_ids `dims` custom<Table>($source_dims) "
        f"`to` $target_mesh `of` $target_ids `dims` custom<Table>($target_dims) {FUNCTIONAL}"
    )

    def verify_own(self) -> None:
        from distir.planning.exchange import Exchange  # late, as it loads NumPy

        shape, dtype = self.value("shape"), self.value("dtype")
        require(min(shape, default=0) >= DYNAMIC, "the attribute shape must be a shape")
        require(isinstance(dtype, str), "the attribute dtype must be a string")
        try:
            exchange = Exchange.from_attrs({name: value_of(attr) for name, attr in self.attributes.items()})
        except LayoutError as error:
            raise VerifyException(f"the layouts are invalid: {error.cause}") from None
        require(len(exchange.source.dims) == len(shape), "each layout must have mesh axes for each dimension")
        require(set(self.members()) >= set(exchange.group), "the group must hold the ranks of both meshes")
        for local in tensors([*self.operands, *self.results]):
            require_tensor(local, (DYNAMIC,) * len(shape), dtype, "shard")


@irdl_op_definition
class SpliceOp(_GroupOp):
    """A `prim.splice` of tensors that `parts` cuts along `dim`. Each member receives the rows that it lacks.

    `sizes`, `size` and `runs` count the rows of the whole tensors. One of a single row is not cut.
    """

    name = "comm.splice"
    inputs = var_operand_def()
    result = result_def()
    parts = attr_def(Integers)
    dim = attr_def(IntegerAttr[I64])
    sizes = attr_def(Integers)
    size = attr_def(IntegerAttr[I64])
    runs = attr_def(Rows)
    fill = attr_def(AnyOf.get(FloatAttr, IntegerAttr, ValueAttr))  # pir text writes 0.0 as 0
    custom_directives = (Table,)
    assembly_format = (
        "$inputs `group` $group `parts` $parts `dim` $dim `from` $sizes `to` $size "
        f"`runs` custom<Table>($runs) {FUNCTIONAL}"
    )

    def verify_own(self) -> None:
        splice, dim = Splice.from_attrs({key: self.value(key) for key in _SPLICE}), self.value("dim")
        size, (result,) = len(self.members()), tensors(self.results)
        is_grid = min(splice.cuts, default=1) > 0 and math.prod(splice.cuts) == size
        require(is_grid, f"parts {list(splice.cuts)} do not make a group of {size}")
        require(0 <= dim < result.ndim, "the attribute dim must be a dimension of the result")
        require(
            0 < len(self.inputs) == len(splice.sizes), "the attribute sizes must have one for each operand"
        )
        require(isinstance(self.value("fill"), int | float), "the attribute fill must be a number")
        try:
            splice.check()
        except ValueError as error:
            raise VerifyException(str(error)) from None
        shape = tuple(DYNAMIC if at == dim else n for at, n in enumerate(result.shape))
        for operand in tensors(self.operands):
            require_tensor(operand, shape, result.dtype, "operand")


@irdl_op_definition
class BroadcastOp(_GroupOp):
    """Gives every member the root's tensor. Only the root has an operand."""

    name = "comm.broadcast"
    input = opt_operand_def()
    result = result_def()
    root = attr_def(IntegerAttr[I64])
    assembly_format = f"($input^)? `group` $group `root` $root {FUNCTIONAL}"

    def verify_own(self) -> None:
        require(self.value("root") in self.members(), "the attribute root must be a member of the group")
        (target,) = tensors(self.results)
        for source in tensors(self.operands):
            require_tensor(target, source.shape, source.dtype, "result")


class _PointToPointOp(_CommOp):
    peer = attr_def(IntegerAttr[I64])

    def verify_own(self) -> None:
        require(self.value("peer") >= 0, "the attribute peer must be a rank")
        (tensor,) = tensors([*self.operands, *self.results])
        require(DYNAMIC not in tensor.shape, f"needs a static shape, not {tensor}")


@irdl_op_definition
class SendOp(_PointToPointOp):
    """Sends a tensor to `peer` and, unless it is async, waits until that is received."""

    name = "comm.send"
    input = operand_def()
    assembly_format = "$input `to` $peer attr-dict `:` type($input)"


@irdl_op_definition
class RecvOp(_PointToPointOp):
    """Waits for the tensor that `peer` sends."""

    name = "comm.recv"
    result = result_def()
    assembly_format = "`from` $peer attr-dict `:` type($result)"


@irdl_op_definition
class WaitOp(IRDLOperation):
    """Waits for the results of async steps or comm ops, and gives them for use."""

    name = WAIT
    inputs = var_operand_def()
    outputs = var_result_def()
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())
    assembly_format = f"$inputs {FUNCTIONAL}"

    def __init__(self, inputs: Sequence[SSAValue]) -> None:
        super().__init__(operands=[inputs], result_types=[[value.type for value in inputs]])

    def verify_(self) -> None:
        pairs(self)
        for at, (operand, result) in enumerate(zip(self.inputs, self.outputs)):
            is_started = isinstance(start := operand.owner, _CommOp | StepOp) and is_async(start)
            require(is_started, f"operand {at} is not in flight: no async op gives it")
            require(described(operand) == described(result), f"result {at} must have the type of its operand")


OPS: tuple[type[IRDLOperation], ...] = (
    AllReduceOp, AllGatherOp, ReduceScatterOp, AllToAllOp, AllToAllVOp,
    ExchangeOp, SpliceOp, BroadcastOp, SendOp, RecvOp,
    WaitOp,
)  # fmt: skip
