"""`prim.splice`, which copies ranges of rows, and what expansions build it with.

It is the one op whose tensors are split alike along a dimension although rows cross between shards. Lowering
turns it into an exchange of just those rows.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from distir.dtypes import Array
from distir.graph.nodes import Value
from distir.layout import DYNAMIC, Shape
from distir.ops.builder import NodeBuilder
from distir.ops.registry import define
from distir.ops.rule import Call, Dim, Dims, Rule
from distir.ops.rule_helpers import common_shape, dims_of, summing
from distir.planning.splice import Run, Splice, is_cut


def replaced(items: Sequence[Any], at: int, item: Any) -> tuple[Any, ...]:
    """A shape, or the dimensions of a rule, with another entry at one place."""
    return (*items[:at], item, *items[at + 1 :])


def ragged_dim(dim: int, size: int) -> Dim:
    """A dimension that is spliced along, in a rule: the factor that `dims_of` names, unless it is one row."""
    return (f"d{dim}", size) if is_cut(size) else size


def rows_at(dim: int, rows: range) -> tuple[slice, ...]:
    """The index of some rows along a dimension."""
    return (*[slice(None)] * dim, slice(rows.start, None if rows.stop < 0 else rows.stop, rows.step))


def assembled(shape: Shape, dtype: Any, dim: int, fill: float, parts: Iterable[tuple[range, Array]]) -> Array:
    """An array with each part at its rows. Parts that overlap add up, and other rows hold `fill`."""
    result, is_written = np.empty(shape, dtype), np.zeros(shape[dim], bool)
    leading: Any = [slice(None)] * dim
    for rows, part in parts:
        earlier, view = is_written[rows_at(0, rows)], result[rows_at(dim, rows)]
        if earlier.any():
            shared: Any = (*leading, earlier)
            total = view[shared] + part[shared]
            view[...] = part
            view[shared] = total
        else:
            view[...] = part
        earlier[:] = True
    result[(*leading, ~is_written)] = np.asarray(fill).astype(dtype)
    return result


def _splice(
    operands: list[Array], *, dim: int, size: int, runs: Sequence[Sequence[int]], fill: float = 0.0
) -> Array:
    each = (Run(*fields) for fields in runs)
    parts = ((run.targets, operands[run.operand][rows_at(dim, run.sources)]) for run in each)
    return assembled(replaced(operands[0].shape, dim, size), operands[0].dtype, dim, fill, parts)


_check = lru_cache(maxsize=256)(Splice.check)


def _splice_rule(call: Call) -> Rule:
    operands, dim, size = call.tensors(0), call.attrs["dim"], call.attrs["size"]
    if not 0 <= dim < operands[0].ndim or len({operand.dtype for operand in operands}) > 1:
        raise ValueError(f"they must have one dtype, and a dimension {dim}")
    sizes = tuple(operand.shape[dim] for operand in operands)
    _check(Splice(sizes, size, call.attrs["runs"]))
    dims = dims_of(common_shape([replaced(operand.shape, dim, DYNAMIC) for operand in operands]))
    each: list[Dims] = [replaced(dims, dim, ragged_dim(dim, n)) for n in sizes]
    return Rule(
        [each],
        [replaced(dims, dim, ragged_dim(dim, size))],
        reductions={f"d{dim}": None},
        linear=() if call.attrs.get("fill") else summing(operands[0], {0}),
        ragged={f"d{dim}": 1},
    )


define("prim.splice", _splice, _splice_rule, splices=True)


def splice(
    builder: NodeBuilder, operands: Sequence[Value], dim: int, size: int, runs: Iterable[Run], fill: float = 0
) -> Value:
    """The result of a `prim.splice`, or its operand if it would change nothing."""
    fields = joined_runs(tuple(runs))
    if len(operands) == 1 and operands[0].shape[dim] == size and fields == (Run(0, 0, 0, size),):
        return operands[0]
    return builder.op("prim.splice", list(operands), dim=dim, size=size, runs=fields, fill=float(fill))


@lru_cache(maxsize=256)
def joined_runs(runs: tuple[Run, ...]) -> tuple[tuple[int, ...], ...]:
    """The fields of some runs, less the empty ones. One that starts where the last stops is joined to it."""
    joined: list[tuple[int, ...]] = []
    following = None
    for operand, source, target, rows, source_step, target_step in runs:
        if rows <= 0:
            continue
        if following == (operand, source, target, source_step, target_step):
            _, source, target, earlier, _, _ = joined.pop()
            rows += earlier
        joined.append((operand, source, target, rows, source_step, target_step))
        following = (
            operand,
            source + rows * source_step,
            target + rows * target_step,
            source_step,
            target_step,
        )
    return tuple(joined)
