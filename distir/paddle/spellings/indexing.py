"""`prim.take`, `put` and `spread` in Paddle's ops. An index of another rank goes to a spare row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from distir.graph.nodes import Value
from distir.layout import DYNAMIC, Shape
from distir.ops.builder import NodeBuilder
from distir.ops.kernel_helpers import working_dtype
from distir.ops.prim.gather import ALONG, POINTS
from distir.ops.rule_helpers import axis_of
from distir.paddle.spellings.shapes import Spelling, cast, cut, filled, joined, scalar, sizes_of, zero_of


class _Address(NamedTuple):
    """Coordinates in the rank's shard for the dimensions from `first` on, and which of them lie in it."""

    first: int
    coordinates: list[Value]
    here: Value
    is_along: bool

    @property
    def dims(self) -> range:
        return range(self.first, self.first + len(self.coordinates))

    def redirected(self, b: NodeBuilder, rows: Sequence[Value]) -> list[Value]:
        return [b.op("prim.select", self.here, line, row) for line, row in zip(self.coordinates, rows)]


def _address(
    b: NodeBuilder,
    x: Value,
    index: Any,
    places: list[Value],
    extents: list[Value],
    mode: str,
    axis: int,
    ignored: Shape,
) -> _Address:
    if isinstance(index, list):
        nothing = b.op("prim.zeros_like", index[0], dtype="int64")
        for line in index[1:]:
            nothing = b.op("prim.add", nothing, b.op("prim.zeros_like", line, dtype="int64"))
        lines = [b.op("prim.add", nothing, cast(b, line, "int64")) for line in index]
    elif mode == POINTS:
        last = b.op("prim.transpose", cast(b, index, "int64"), perm=(index.ndim - 1, *range(index.ndim - 1)))
        lines = [b.op("prim.row", last, index=at) for at in range(index.shape[-1])]
    else:
        lines = [cast(b, index, "int64")]
    zero, tests, coordinates = scalar(b, 0), list[Value](), list[Value]()
    for line, place, size in zip(lines, places, extents):
        tests += [b.op("prim.not_equal", line, scalar(b, value)) for value in ignored]
        line = b.op("prim.select", b.op("prim.less", line, zero), b.op("prim.add", line, size), line)
        if place.shape[0]:  # the sum of no position is 0
            start = b.op("prim.sum", cut(b, place, 0, 0, 1), axes=(0,), keepdims=False)
            line = b.op("prim.subtract", line, start)
        tests += [b.op("prim.greater_equal", line, zero), b.op("prim.less", line, b.extent(place, 0))]
        coordinates.append(line)
    here, *others = tests
    for test in others:
        here = b.op("prim.logical_and", here, test)
    return _Address(0 if mode == POINTS else axis_of(axis, x.ndim), coordinates, here, mode == ALONG)


def _moved(b: NodeBuilder, x: Value, start: int, count: int, to: int) -> Value:
    """`x` with `count` dimensions moved from one place to another."""
    rest = [dim for dim in range(x.ndim) if not start <= dim < start + count]
    perm = (*rest[:to], *range(start, start + count), *rest[to:])
    return x if start == to or not count else b.op("prim.transpose", x, perm=perm)


def _points(b: NodeBuilder, coordinates: list[Value]) -> Value:
    """One more leading dimension keeps a single point from being a special case of Paddle's."""
    return b.op("prim.expand_dims", b.op("prim.stack", coordinates, axis=coordinates[0].ndim), axes=(0,))


def _read(b: NodeBuilder, x: Value, at: _Address, coordinates: list[Value]) -> Value:
    if at.is_along:
        return b.op("take_along_axis", x, coordinates[0], axis=at.first)
    found = b.op("gather_nd", _moved(b, x, at.first, len(coordinates), 0), _points(b, coordinates))
    return _moved(b, b.op("prim.squeeze", found, axes=(0,)), 0, at.here.ndim, at.first)


def _take(
    b: NodeBuilder,
    x: Value,
    index: Any,
    places: list[Value],
    extents: list[Value],
    *,
    mode: str,
    axis: int,
    ignored: Shape,
) -> Value:
    at, dtype = _address(b, x, index, places, extents, mode, axis, ignored), x.dtype
    x = cast(b, x, "int32") if dtype == "bool" else x
    for dim in at.dims:
        x = x if x.shape[dim] > 0 else joined(b, x, dim, [x, (1, 0)])
    found = _read(b, x, at, at.redirected(b, [scalar(b, 0)] * len(at.dims)))
    spare = tuple(dim for dim in range(found.ndim) if not at.first <= dim < at.first + at.here.ndim)
    here = b.op("prim.expand_dims", at.here, axes=spare) if spare and not at.is_along else at.here
    return cast(b, b.op("prim.select", here, found, b.full((), zero_of(x), x.dtype)), dtype)


def _fitted(b: NodeBuilder, updates: Value, picked: Value, roomy: range) -> Value:
    """Updates in the shape of what is addressed. There may be more of them, or they broadcast."""
    if (extra := updates.ndim - picked.ndim) > 0:
        updates = b.op("prim.squeeze", updates, axes=tuple(range(extra)))
    for dim in roomy:
        own = dim - picked.ndim + updates.ndim
        if (
            own >= 0
            and updates.shape[own] != 1
            and (updates.shape[own], DYNAMIC) != (picked.shape[dim], picked.shape[dim])
        ):
            updates = cut(b, updates, own, 0, sizes_of(b, picked)[dim])
    if updates.shape == picked.shape and DYNAMIC not in picked.shape:
        return updates
    return b.op("prim.add", updates, filled(b, sizes_of(b, picked), zero_of(updates), updates.dtype))


def _put(
    b: NodeBuilder, x: Value, index: Any, updates: Value, places: list[Value], extents: list[Value],
    *, mode: str, axis: int, ignored: Shape, reduce: str = "add", include_self: bool = True,
) -> Value:  # fmt: skip
    at, sizes, dtype = _address(b, x, index, places, extents, mode, axis, ignored), sizes_of(b, x), x.dtype
    x = cast(b, x, "int32" if dtype == "bool" else working_dtype(dtype))
    for dim in at.dims:
        x = joined(b, x, dim, [x, (1, 0)])
    lines = at.redirected(b, [scalar(b, sizes[dim]) for dim in at.dims])
    first = 0 if at.is_along else at.first
    roomy = range(0) if mode == POINTS else range(first, first + at.here.ndim)
    updates = _fitted(b, cast(b, updates, x.dtype), _read(b, x, at, lines), roomy)
    if at.is_along:
        x = b.op(
            "put_along_axis", x, lines[0], updates, axis=at.first, reduce=reduce, include_self=include_self
        )
    elif reduce in ("add", "assign"):
        x = _moved(b, x, at.first, len(lines), 0)
        updates = b.op("prim.expand_dims", _moved(b, updates, at.first, at.here.ndim, 0), axes=(0,))
        if reduce == "assign" or not include_self:
            written = updates if reduce == "assign" else b.op("prim.zeros_like", updates, dtype=x.dtype)
            x = b.op(
                "index_put",
                x,
                [b.op("prim.expand_dims", line, axes=(0,)) for line in lines],
                written,
                accumulate=False,
            )
        if reduce == "add":
            x = b.op("scatter_nd_add", x, _points(b, lines), updates)
        x = _moved(b, x, 0, len(lines), at.first)
    else:
        raise ValueError(f"Paddle writes by {reduce!r} only along an axis")
    for dim in at.dims:
        x = cut(b, x, dim, 0, sizes[dim])
    return cast(b, x, dtype)


def _spread(
    b: NodeBuilder, like: Value, index: Any, updates: Value, places: list[Value], extents: list[Value],
    *, mode: str, axis: int, ignored: Shape,
) -> Value:  # fmt: skip
    zeros = filled(b, sizes_of(b, like), 0, updates.dtype)
    return _put(b, zeros, index, updates, places, extents, mode=mode, axis=axis, ignored=ignored)


INDEXING: dict[str, Spelling] = {"prim.take": _take, "prim.put": _put, "prim.spread": _spread}
