"""The loop over micro-batches, and the markers that cut its body into tasks."""

from collections.abc import Sequence

from xdsl.dialects.builtin import I64, IntegerAttr
from xdsl.ir import Operation, Region
from xdsl.irdl import (
    IRDLOperation,
    attr_def,
    irdl_op_definition,
    opt_attr_def,
    region_def,
    traits_def,
    var_result_def,
)
from xdsl.traits import MemoryWriteEffect

from distir.dialects.attributes import attribute_of, value_of
from distir.dialects.checks import require
from distir.dialects.declared import DeclaredOp, Integers
from distir.dialects.pir import YieldOp, require_alike
from distir.graph.nodes import ACCUMULATE, COLLECT, MICRO_BATCH, MICRO_BATCHES, TASK
from distir.graph.phases import order_fault


@irdl_op_definition
class MicroBatchesOp(DeclaredOp):
    """Runs its body once for each micro-batch, and gives what the trips have accumulated or collected.

    Each mention of a task in `order` runs that task on its next micro-batch.
    """

    name = MICRO_BATCHES
    outputs = var_result_def()
    trips = attr_def(IntegerAttr[I64])
    order = opt_attr_def(Integers)
    body = region_def("single_block")
    assembly_format = "$trips (`order` $order^)? attr-dict-with-keyword $body (`:` type($outputs)^)?"

    def __init__(self, body: Region, trips: int, order: Sequence[int] = ()) -> None:
        attrs = {"trips": attribute_of(trips)} | ({"order": attribute_of(tuple(order))} if order else {})
        types = end.operand_types if (end := body.block.last_op) else ()
        super().__init__(result_types=[types], attributes=self.as_declared(attrs), regions=[body])

    def verify_(self) -> None:
        end, trips = self.body.block.last_op, self.value("trips")
        require(trips > 0, "the attribute trips must be positive")
        require(not self.body.block.args, "the body takes no arguments")
        require(isinstance(end, YieldOp), "the body must end with a yield")
        assert end is not None
        require_alike(self.result_types, end.operand_types, "yielded value")
        totals = [v for op in self.body.block.ops if op.name in (ACCUMULATE, COLLECT) for v in op.results]
        for at, value in enumerate(end.operands):
            require(
                value in totals and end.operands.index(value) == at,
                f"yielded value {at} must be the result of its own {ACCUMULATE} or {COLLECT} in the body",
            )
        for op in self.body.walk():
            require(op.name != self.name, "cannot hold another loop over micro-batches")
            if op.name in (ACCUMULATE, COLLECT):
                is_private = all(use.operation is end for result in op.results for use in result.uses)
                require(is_private and op.parent is end.parent, f"a result of {op.name} can only be yielded")
            if op.name in (MICRO_BATCH, COLLECT):
                attrs = {key: value_of(attr) for key, attr in op.attributes.items()}
                first, of = attrs.get("first"), attrs.get("of")
                if isinstance(first, int) and isinstance(of, int):
                    require(first + trips <= of, f"{trips} trips from micro-batch {first} go past all {of}")
        if "order" in self.attributes:
            require(not (fault := order_fault(self.value("order"), trips, self._needs())), fault or "")

    def _needs(self) -> list[set[int]]:
        """For each task, those whose values it uses."""
        *ops, _ = self.body.block.ops
        require(ops and isinstance(ops[0], TaskOp), f"with an order, the body must begin with {TASK}")
        needs, task_of = list[set[int]](), dict[object, int]()
        for op in ops:
            if isinstance(op, TaskOp):
                needs.append(set())
            owners = (value.owner for inner in op.walk() for value in inner.operands)
            needs[-1].update(task_of[owner] for owner in owners if owner in task_of)
            task_of[op] = len(needs) - 1
        return needs


@irdl_op_definition
class TaskOp(IRDLOperation):
    """Begins a task, which lasts until the next one or the end of the loop's body."""

    name = TASK
    traits = traits_def(MemoryWriteEffect())
    assembly_format = "attr-dict"

    def verify_(self) -> None:
        require(isinstance(self.parent_op(), MicroBatchesOp), f"must stand in the body of {MICRO_BATCHES}")


OPS: tuple[type[Operation], ...] = (MicroBatchesOp, TaskOp)
