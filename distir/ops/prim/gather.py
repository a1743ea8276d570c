"""Reading and writing by index: the three ops that all the indexing ops are said in.

`prim.take`, `prim.put` and `prim.spread` (the gradient of take) are given the global positions and extents
of the indexed dimensions. A rank skips the indices that fall outside its shard, so those dimensions split.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from distir.dtypes import Array, identity_of
from distir.graph.nodes import leaves
from distir.layout import DYNAMIC, Shape, Tensor
from distir.ops.registry import define
from distir.ops.rule import Call, Dim, Dims, Entry, NoRule, Rule
from distir.ops.rule_helpers import axis_of, broadcast, dims_of, factors_in, moving, summing
from distir.ops.tracing import Term, along, apply, define_formula, extent, positions

SELECT, POINTS, ALONG = "select", "points", "along"
"""How an index addresses a tensor.

- select: each of its elements picks a slice along `axis`.
- points: its last dimension, or a list of index tensors, holds coordinates in the leading dimensions.
- along: it has the tensor's rank, and each element replaces the coordinate on `axis`.
"""


def _indexed(mode: str, axis: int, ndim: int, index: Any) -> range:
    if mode == POINTS:
        return range(len(index) if isinstance(index, list) else index.shape[-1])
    return range(axis_of(axis, ndim), axis_of(axis, ndim) + 1)


def _sizes(dims: Dims) -> Shape:
    return tuple(dim[1] if isinstance(dim, tuple) else dim if isinstance(dim, int) else 0 for dim in dims)


class Access(NamedTuple):
    """The dimensions, for a rule, of a tensor, of an index into it and of the elements addressed."""

    tensor: Tensor
    dims: Dims
    index_dims: Entry
    picked: Dims
    indexed: list[str]

    @classmethod
    def of(cls, x: Tensor, index: Tensor | list[Tensor], mode: str, axis: int = 0) -> "Access":
        span, dims = _indexed(mode, axis, x.ndim, index), dims_of(x.shape)
        if span.stop == DYNAMIC:
            raise NoRule("the number of coordinates is known only at run time")
        if span.stop > x.ndim:
            raise ValueError(f"{x} has too few dimensions for the index")
        indexed = factors_in(dims[span.start : span.stop])
        entry: Entry
        if isinstance(index, list):
            entry, own = broadcast(*(tensor.shape for tensor in index), prefix="i")
        elif mode == POINTS:
            entry = dims_of(index.shape, {index.ndim - 1}, "i")
            own = entry[:-1]
        else:
            entry = own = dims_of(index.shape, prefix="i")
        if mode != ALONG:
            return cls(x, dims, entry, (*dims[: span.start], *own, *dims[span.stop :]), indexed)
        if len(own) != x.ndim:
            raise ValueError(f"the index needs the {x.ndim} dimensions of {x}")
        # An index that is shorter than the tensor addresses its start, which only the first rank has.
        sizes = _sizes(own)
        short = [at for at, n in enumerate(sizes) if at not in span and n != x.shape[at]]
        shared = dims_of(sizes, short)
        picked = (*shared[: span.start], own[span.start], *shared[span.stop :])
        return cls(x, dims_of(x.shape, short), picked, picked, indexed)

    @property
    def own(self) -> list[str]:
        """The factors that only the index has."""
        return [factor for factor in factors_in(self.picked) if factor not in factors_in(self.dims)]

    @property
    def merged(self) -> dict[str, str | None]:
        """How the ranks' reads, each zero outside its shard, make up the result."""
        return dict.fromkeys(self.indexed, "any" if self.tensor.dtype == "bool" else "sum")

    def reading(self, at: int = 0) -> Rule:
        """The rule of a read whose first two operands are the tensor, at `at`, and the index."""
        return Rule(
            [self.index_dims, self.dims] if at else [self.dims, self.index_dims],
            [self.picked],
            reductions=self.merged,
            linear=moving(self.tensor, (at,)),
            expanded=self.indexed,
            dtypes=[self.tensor.dtype],
            flops=Tensor(_sizes(self.picked)).size,
        )

    def writing(self, updates: Tensor, reduce: str, include_self: bool = True) -> Rule:
        """The rule of a write whose operands are the tensor, the index and `updates`."""
        # Only additions may come from several ranks in any order.
        adds = reduce == "add" and include_self and self.tensor.dtype != "bool"
        whole = [] if adds else self.own
        dims: list[Dim] = [None] * updates.ndim
        for at, (dim, n) in enumerate(zip(reversed(self.picked), reversed(updates.shape)), 1):
            if isinstance(dim, tuple) and n == dim[1]:
                dims[-at] = dim
            elif n != 1:
                whole += factors_in([dim])
        return Rule(
            [self.dims, self.index_dims, tuple(dims)],
            [self.dims],
            linear=summing(self.tensor, (0, 2)) if reduce in ("add", "assign") else (),
            addends={0} if adds else (),
            expanded=self.indexed,
            units=dict.fromkeys(whole, 1),
        )


def _frame(x: Term, index: Term, mode: str, axis: int) -> tuple[list[Term], list[Term]]:
    span = _indexed(mode, axis, x.ndim, index)
    return [positions(x, dim) for dim in span], [extent(x, dim) for dim in span]


def _access(
    name: str, operands: Sequence[Term], mode: str, axis: int, ignore: int | None, **attrs: Any
) -> Term:
    frame = _frame(operands[0], operands[1], mode, axis)
    return apply(
        name, *operands, *frame, mode=mode, axis=axis, ignored=() if ignore is None else (ignore,), **attrs
    )


def take(
    x: Term, index: Term, mode: str, axis: int = 0, ignore: int | None = None, from_end: bool = True
) -> Term:
    """The elements that an index addresses; zeros where it is `ignore`.

    Without `from_end`, as for labels and token ids, any other negative index is out of range.
    """
    return _access("prim.take", (x, index), mode, axis, ignore, from_end=from_end)


def spread(
    like: Term, index: Term, updates: Term, mode: str, axis: int = 0, ignore: int | None = None
) -> Term:
    """Zeros in the shape of `like`, with `updates` added where the index says."""
    return _access("prim.spread", (like, index, updates), mode, axis, ignore)


def put(
    x: Term,
    index: Term,
    updates: Term,
    mode: str,
    axis: int = 0,
    ignore: int | None = None,
    reduce: str = "add",
    include_self: bool = True,
) -> Term:
    """`x` with `updates` written in. Without `include_self`, what is written to loses its old value."""
    return _access(
        "prim.put", (x, index, updates), mode, axis, ignore, reduce=reduce, include_self=include_self
    )


class _Rows(NamedTuple):
    """An index as row numbers in the tensor seen as `folded`: before, among and after the indexed dims."""

    folded: tuple[int, int, int]
    picked: Shape
    rows: Array
    here: Array
    """For each element of the index, whether it is among `rows`."""
    roomy: range
    """The dimensions of `picked` along which there may be more updates than are used."""

    def gathered(self, updates: Array) -> Array:
        """The updates that go to `rows`, folded as the tensor is."""
        used = [slice(n if dim in self.roomy else None) for dim, n in enumerate(self.picked)]
        updates = updates[(..., *used[max(len(used) - updates.ndim, 0) :])]
        if updates.ndim > len(self.picked):
            updates = updates.reshape(updates.shape[updates.ndim - len(self.picked) :])
        updates = np.broadcast_to(updates, self.picked).reshape(
            self.folded[0], self.here.size, self.folded[2]
        )
        return updates if self.rows.size == self.here.size else updates[:, self.here]


def _rows(
    shape: Shape,
    index: Any,
    places: list[Array],
    extents: list[Array],
    mode: str,
    axis: int,
    ignored: Collection[int],
    from_end: bool = True,
) -> _Rows:
    span = _indexed(mode, axis, len(shape), index)
    if isinstance(index, list):
        coordinates = list(np.broadcast_arrays(*index))
    else:
        coordinates = list(np.moveaxis(index, -1, 0)) if mode == POINTS else [index]
    own = np.shape(coordinates[0]) if coordinates else index.shape[:-1]
    here = np.ones(own, bool)
    for at, (place, size) in enumerate(zip(places, map(int, extents))):
        wanted = np.asarray(coordinates[at], np.int64)
        for value in ignored:
            here &= wanted != value
            wanted = np.where(here, wanted, 0)
        low, high = wanted.min(initial=0), wanted.max(initial=0)
        least = -size if from_end else 0
        if here.any() and (low < least or high >= size):
            raise IndexError(
                f"index {low if low < least else high} is out of range for a dimension of {size}"
            )
        if low < 0:
            wanted = np.where(wanted < 0, wanted + size, wanted)
        if place.size != size:
            wanted = wanted - (place[0] if place.size else 0)
            here &= (wanted >= 0) & (wanted < place.size)
        coordinates[at] = wanted
    if mode == ALONG:
        if any(n > have for dim, (n, have) in enumerate(zip(own, shape)) if dim not in span):
            raise IndexError(f"an index of shape {list(own)} does not fit in {list(shape)}")
        grid: Any = np.indices(own, sparse=True)
        coordinates = [*grid[: span.start], *coordinates, *grid[span.stop :]]
        span = range(len(shape))
    before, among, after = shape[: span.start], shape[span.start : span.stop], shape[span.stop :]
    *leading, last = coordinates or [np.zeros(own, np.int64)]  # a point with no coordinates picks everything
    rows = sum((line * math.prod(among[at:]) for at, line in enumerate(leading, 1)), last)
    folded = math.prod(before), math.prod(among), math.prod(after)
    roomy = range(0) if mode == POINTS else range(len(before), len(before) + len(own))
    rows = np.ravel(rows if here.all() else rows[here])
    return _Rows(folded, (*before, *own, *after), rows, here.ravel(), roomy)


def _take(
    x: Array, index: Any, places: list[Array], extents: list[Array],
    *, mode: str, axis: int, ignored: Shape, from_end: bool = True,
) -> Array:  # fmt: skip
    folded, shape, rows, here, _ = _rows(x.shape, index, places, extents, mode, axis, ignored, from_end)
    found = x.reshape(folded).take(rows, axis=1)
    if rows.size == here.size:
        return found.reshape(shape)
    result = identity_of((folded[0], here.size, folded[2]), x.dtype)  # another rank has these elements
    if ignored:
        result[:, np.isin(index, ignored).ravel()] = 0
    result[:, here] = found
    return result.reshape(shape)


_COMBINE: dict[str, np.ufunc] = {
    "add": np.add, "mean": np.add, "mul": np.multiply, "multiply": np.multiply,
    "amax": np.maximum, "amin": np.minimum,
}  # fmt: skip


def _write(target: Array, where: _Rows, updates: Array, reduce: str, include_self: bool) -> Array:
    """Change `target`, which is contiguous and the caller's own."""
    view, rows, updates = target.reshape(where.folded), where.rows, where.gathered(updates)
    if reduce == "assign":
        view[:, rows] = updates
        return target
    combine = _COMBINE[reduce]
    if not include_self:
        view[:, rows] = updates if combine.identity is None else combine.identity
    # ufunc.at is many times faster on a flat array than on rows.
    before, among, after = where.folded
    flat = ((np.arange(before)[:, None] * among + rows) * after)[..., None] + np.arange(after)
    combine.at(target.reshape(-1), flat.ravel(), updates.astype(target.dtype, copy=False).ravel())
    if reduce == "mean":
        counts = np.maximum(np.bincount(rows, minlength=among) + include_self, 1)[:, None]
        (np.floor_divide if view.dtype.kind in "iu" else np.divide)(view, counts, out=view, casting="unsafe")
    return target


def _put(
    x: Array, index: Any, updates: Array, places: list[Array], extents: list[Array],
    *, mode: str, axis: int, ignored: Shape, reduce: str, include_self: bool,
) -> Array:  # fmt: skip
    where = _rows(x.shape, index, places, extents, mode, axis, ignored)
    return _write(np.array(x, order="C"), where, updates, reduce, include_self)


def _spread(
    like: Array, index: Any, updates: Array, places: list[Array], extents: list[Array],
    *, mode: str, axis: int, ignored: Shape,
) -> Array:  # fmt: skip
    where = _rows(like.shape, index, places, extents, mode, axis, ignored)
    return _write(np.zeros(like.shape, updates.dtype), where, updates, "add", True)


def access_of(call: Call, mode: str, axis: int = 0, tensor: int = 0, index: int = 1) -> Access:
    """How a call's operand `index` addresses its operand `tensor`."""
    slot = call.operands[index]
    return Access.of(call.tensor(tensor), slot if isinstance(slot, list) else call.tensor(index), mode, axis)


def _positioned(call: Call) -> Rule:
    """The rule of all three ops: each indexed factor splits along with its positions."""
    access = access_of(call, call.attrs["mode"], call.attrs["axis"])
    if call.name == "prim.take":
        rule = access.reading()
    elif call.name == "prim.put":
        rule = access.writing(call.tensor(2), call.attrs["reduce"], call.attrs["include_self"])
    else:
        updates = call.tensor(2)
        rule = replace(
            access.writing(updates, "add"), addends=(), linear=summing(updates, (2,)), dtypes=[updates.dtype]
        )
    places: list[Dims] = [(factor,) for factor in access.indexed]
    return replace(rule, operands=[*rule.operands, places], expanded=(), ordered=access.indexed)


define("prim.take", _take, _positioned)
define("prim.put", _put, _positioned)
define("prim.spread", _spread, _positioned)


def _take_in_rows(x: Term, coordinates: list[Term]) -> Term:
    rows = along(positions(coordinates[0], 0), 0, coordinates[0].ndim)
    return take(x, [rows, *coordinates], POINTS)


def _take_in_rows_rule(call: Call) -> Rule:
    """The rows of the tensor and those of the coordinates are one factor."""
    coordinates = call.tensors(1)
    access = Access.of(call.tensor(0), [coordinates[0], *coordinates], POINTS)
    shared = access._replace(
        dims=(access.picked[0], *access.dims[1:]),
        index_dims=leaves([access.index_dims])[1:],
        indexed=access.indexed[1:],
    )
    return shared.reading()


define_formula("prim.take_in_rows", _take_in_rows, _take_in_rows_rule, own_kernel_only=True)
