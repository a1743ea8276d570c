"""The `prim` ops by which values enter the loop over micro-batches, and leave it.

`unrolled` marks as `in_place` those whose `so_far` is the trip before's result, which nothing else reads.
"""

from typing import Any

import numpy as np

from distir.dtypes import NARROW, REDUCERS, Array
from distir.graph.nodes import ACCUMULATE, COLLECT, MICRO_BATCH
from distir.layout import DYNAMIC, Shape, chunk
from distir.ops.domains import Domain
from distir.ops.entry import Changes
from distir.ops.registry import define
from distir.ops.rule import Call, Dims, Rule
from distir.ops.rule_helpers import common_shape, dims_of, moving

_REDUCTIONS = ("sum", "max", "min", "prod")


def _resized(shape: Shape, dim: int, *sizes: int) -> Shape:
    return (*shape[:dim], *sizes, *shape[dim + 1 :])


def _block(size: int, rows: int) -> int:
    """The elements in each of so many rows."""
    if size % rows:
        raise ValueError(f"{size} elements are not {rows} equal rows")
    return size // rows


def _micro_batch(x: Array, *, dim: int, rows: int, of: int, first: int) -> Array:
    before = (slice(None),) * dim
    if rows == DYNAMIC:
        return x[(*before, slice(*chunk(0, x.shape[dim], of, first)))]
    block = _block(x.shape[dim], rows)
    taken = x.reshape(_resized(x.shape, dim, rows, block))[(*before, slice(first, None, of))]
    return taken.reshape(_resized(x.shape, dim, taken.shape[dim] * block))


def _collect(
    x: Array, so_far: Array | None = None, *, dim: int, rows: int, of: int, first: int, in_place: bool = False
) -> Array:
    if rows == DYNAMIC:
        return x if so_far is None else np.concatenate([so_far, x], dim)
    count = len(range(first, rows, of))
    block = _block(x.shape[dim], count)
    shape = _resized(x.shape, dim, rows * block)
    if so_far is None:
        so_far = np.zeros(shape, x.dtype)
    elif not in_place:
        so_far = so_far.copy()
    whole = so_far.reshape(_resized(shape, dim, rows, block))
    whole[(*(slice(None),) * dim, slice(first, None, of))] = x.reshape(_resized(shape, dim, count, block))
    return whole.reshape(shape)


def _accumulate(x: Array, so_far: Array | None = None, *, reduce: str, in_place: bool = False) -> Any:
    if so_far is None:
        return x.copy()  # the next trip overwrites it
    return REDUCERS[reduce](so_far, x, out=so_far if in_place else None)


def _cut(call: Call) -> tuple[int, int, int]:
    """The dimension of the batch, its rows, and how many of them the micro-batch has."""
    dim, rows, of, first = (call.attrs[key] for key in ("dim", "rows", "of", "first"))
    if not 0 <= dim < call.tensor(0).ndim:
        raise ValueError(f"{call.tensor(0)} has no dimension {dim}")
    if not 0 <= first < (of if rows == DYNAMIC else min(of, rows)):
        raise ValueError(f"{rows} rows in {of} micro-batches have no micro-batch {first}")
    return dim, rows, len(range(first, rows, of))


def _both_sides(call: Call, size: int) -> tuple[Dims, Dims, dict[str, int]]:
    """The dimensions of the operand and of a result with `size` elements of the batch, and their units."""
    shape, (dim, rows, of) = call.tensor(0).shape, (call.attrs[key] for key in ("dim", "rows", "of"))
    splits = DYNAMIC not in (rows, size) and rows % of == 0
    whole = () if splits else {dim}
    units = {f"d{dim}": rows // of} if splits else {}
    return dims_of(shape, whole), dims_of(_resized(shape, dim, size), whole), units


def _micro_batch_rule(call: Call) -> Rule:
    x, (dim, rows, count) = call.tensor(0), _cut(call)
    if (size := x.shape[dim]) != DYNAMIC:
        start, stop = chunk(0, size, call.attrs["of"], call.attrs["first"])
        size = stop - start if rows == DYNAMIC else _block(size, rows) * count
    operand, result, units = _both_sides(call, size)
    return Rule([operand], [result], linear=moving(x), units=units, flops=0)


def _given(call: Call) -> set[int]:
    return {at for at, operand in enumerate(call.operands) if operand is not None}


def _collect_rule(call: Call) -> Rule:
    x, (dim, rows, count) = call.tensor(0), _cut(call)
    size = DYNAMIC if DYNAMIC in (rows, x.shape[dim]) else _block(x.shape[dim], count) * rows
    operand, result, units = _both_sides(call, size)
    if 1 in _given(call):
        common_shape([call.tensor(1).shape, _resized(x.shape, dim, size)])
    return Rule([operand, result], [result], linear=moving(x, _given(call)), units=units, flops=x.size)


def _accumulate_rule(call: Call) -> Rule:
    x, reduction, given = call.tensor(0), call.attrs["reduce"], _given(call)
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduce must be one of {', '.join(_REDUCTIONS)}, not {reduction!r}")
    dims = dims_of(common_shape([call.tensor(at).shape for at in given]))
    passed = [(kind, group) for kind, group in moving(x, given) if kind.replace("avg", "sum") == reduction]
    return Rule([dims, dims], [dims], linear=passed, dtypes=["float32" if x.dtype in NARROW else x.dtype])


def _local_rows(whole: Call, local: Call) -> Changes:
    all_of_it, own = (call.tensor(0).shape[whole.attrs["dim"]] for call in (whole, local))
    return {} if own == all_of_it else {"rows": whole.attrs["rows"] * own // all_of_it}


define(
    MICRO_BATCH,
    _micro_batch,
    _micro_batch_rule,
    localize=_local_rows,
    bounded={0},
    domain=Domain(passes_on=True),
)
define(COLLECT, _collect, _collect_rule, localize=_local_rows)
define(ACCUMULATE, _accumulate, _accumulate_rule)
