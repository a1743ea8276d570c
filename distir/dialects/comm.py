"""The `comm` dialect of per-rank programs. Ranks are global, and groups keep mesh order.

A cut list is `parts` with, for each operand, a row of `dims`: cut k splits dimension `dims[i][k]` of
what the earlier cuts left into `parts[k]` chunks.
"""

import math
from typing import Any

from xdsl.ir import Operation
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_result_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import MemoryReadEffect, MemoryWriteEffect
from xdsl.utils.exceptions import VerifyException

from distir.dialects.checks import are_integers, attribute, pairs, require, require_tensor, string, tensors
from distir.errors import LayoutError
from distir.layout import DYNAMIC, REDUCTIONS, Layout, Mesh


class _CommOp(IRDLOperation):
    """Other ranks wait for it, so it must not be removed or reordered."""

    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())


class _CollectiveOp(_CommOp):
    inputs = var_operand_def()
    outputs = var_result_def()


def _group(op: Operation) -> Any:
    def accepts(ranks: Any) -> bool:
        return are_integers(ranks) and 0 < len(ranks) == len(set(ranks))

    return attribute(op, "group", accepts, "a list of distinct ranks")


def _require_reduction(op: Operation) -> None:
    attribute(op, "reduce", lambda value: value in REDUCTIONS, f"one of {', '.join(REDUCTIONS)}")
    require(len({tensor.dtype for tensor in tensors(op.operands)}) == 1, "the operands must have one dtype")


def _cuts(op: Operation, *names: str) -> Any:
    """Check the cut lists called `names`, and that no other dimension changes. Returns `parts`."""
    parts = attribute(op, "parts", lambda value: are_integers(value, 1), "a list of positive integers")
    moved = pairs(op)

    def accepts(rows: Any) -> bool:
        return (
            type(rows) is tuple
            and len(rows) == len(moved)
            and all(are_integers(row) and len(row) == len(parts) for row in rows)
            and all(dim < source.ndim for row, (source, _) in zip(rows, moved) for dim in row)
        )

    wanted = "a row for each operand, with one of its dimensions for each of parts"
    tables = [attribute(op, name, accepts, wanted) for name in names]
    for index, (source, target) in enumerate(moved):
        cut = {dim for rows in tables for dim in rows[index]}
        shape = tuple(DYNAMIC if dim in cut else n for dim, n in enumerate(source.shape))
        require_tensor(target, shape, source.dtype, "result")
    return parts


def _require_members(op: Operation, parts: Any) -> None:
    members = len(_group(op))
    require(math.prod(parts) == members, f"parts {list(parts)} do not make a group of {members}")


@irdl_op_definition
class AllReduceOp(_CollectiveOp):
    name = "comm.all_reduce"

    def verify_(self) -> None:
        _group(self)
        for source, target in pairs(self):
            require_tensor(target, source.shape, source.dtype, "result")
        _require_reduction(self)


@irdl_op_definition
class AllGatherOp(_CollectiveOp):
    """Each member's operand is its chunk of the result."""

    name = "comm.all_gather"

    def verify_(self) -> None:
        _require_members(self, _cuts(self, "dims"))


@irdl_op_definition
class ReduceScatterOp(_CollectiveOp):
    """`picks[k]` is -1 where cut k varies over the group, or else the chunk that all members take."""

    name = "comm.reduce_scatter"

    def verify_(self) -> None:
        parts = _cuts(self, "dims")

        def accepts(picks: Any) -> bool:
            return are_integers(picks, -1) and len(picks) == len(parts) and all(map(int.__lt__, picks, parts))

        picks = attribute(self, "picks", accepts, "-1 or a chunk for each of parts")
        _require_members(self, [count for count, pick in zip(parts, picks) if pick == -1])
        _require_reduction(self)


@irdl_op_definition
class AllToAllOp(_CollectiveOp):
    """An all-gather along `gather_dims`, of which each member takes its chunk along `dims`."""

    name = "comm.all_to_all"

    def verify_(self) -> None:
        _require_members(self, _cuts(self, "gather_dims", "dims"))


@irdl_op_definition
class ExchangeOp(_CommOp):
    """Each rank of the target mesh receives the part of its new box that it lacks."""

    name = "comm.exchange"
    input = opt_operand_def()
    result = opt_result_def()

    def verify_(self) -> None:
        _group(self)
        shape = attribute(self, "shape", lambda value: are_integers(value, DYNAMIC), "a shape")
        attribute(self, "pending", are_integers, "a list of mesh axes")
        dtype = string(self, "dtype")

        def accepts(dims: Any) -> bool:
            return type(dims) is tuple and len(dims) == len(shape) and all(map(are_integers, dims))

        for end in "source", "target":
            sizes, ids = (
                attribute(self, f"{end}_{part}", are_integers, "a list") for part in ("mesh", "ids")
            )
            dims = attribute(self, f"{end}_dims", accepts, "a list of mesh axes for each dimension")
            try:
                Layout(Mesh.from_shape(sizes, ids), dims)
            except LayoutError as error:
                raise VerifyException(f"the {end} is invalid: {error.cause}") from None
        for local in tensors([*self.operands, *self.results]):
            require_tensor(local, (DYNAMIC,) * len(shape), dtype, "shard")


@irdl_op_definition
class BroadcastOp(_CommOp):
    """Only the root has an operand."""

    name = "comm.broadcast"
    input = opt_operand_def()
    result = result_def()

    def verify_(self) -> None:
        attribute(self, "root", _group(self).__contains__, "a member of the group")
        (target,) = tensors(self.results)
        for source in tensors(self.operands):
            require_tensor(target, source.shape, source.dtype, "result")


class _PointToPointOp(_CommOp):
    def verify_(self) -> None:
        attribute(self, "peer", lambda rank: are_integers((rank,)), "a rank")
        (tensor,) = tensors([*self.operands, *self.results])
        require(DYNAMIC not in tensor.shape, f"needs a static shape, not {tensor}")


@irdl_op_definition
class SendOp(_PointToPointOp):
    name = "comm.send"
    input = operand_def()


@irdl_op_definition
class RecvOp(_PointToPointOp):
    name = "comm.recv"
    result = result_def()


OPS: tuple[type[Operation], ...] = (
    AllReduceOp, AllGatherOp, ReduceScatterOp, AllToAllOp, ExchangeOp, BroadcastOp, SendOp, RecvOp,
)  # fmt: skip
