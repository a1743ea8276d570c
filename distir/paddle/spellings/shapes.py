"""Slices, pads and splices in Paddle's ops. A size is a number or, where it is dynamic, an int64 scalar."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distir.graph.nodes import Node, Value, Word
from distir.layout import DYNAMIC, Shape, Tensor, chunk
from distir.ops.builder import NodeBuilder
from distir.ops.kernel_helpers import working_dtype
from distir.ops.prim.splice import replaced
from distir.planning.splice import Run

Spelling = Callable[..., Any]
"""Is called as an expansion is, on one rank's values. It gives None if the op may stay."""
Size = int | Value
_MOST_SLICES = 32
"""A splice of more pieces than this is a selection by index."""


def scalar(b: NodeBuilder, size: Size) -> Value:
    """A size as a tensor."""
    return size if isinstance(size, Value) else b.full((), size, "int64")


def vector(b: NodeBuilder, sizes: Sequence[Size]) -> Any:
    """Some sizes as one operand."""
    if all(isinstance(size, int) for size in sizes):
        return tuple(sizes)
    return b.op("prim.stack", [scalar(b, size) for size in sizes], axis=0)


def sizes_of(b: NodeBuilder, x: Value) -> list[Size]:
    """The size of each dimension."""
    return [b.extent(x, dim) if n == DYNAMIC else n for dim, n in enumerate(x.shape)]


def shaped(b: NodeBuilder, name: str, x: Value, sizes: Sequence[Size], **attrs: Any) -> Value:
    """The result of an op on `x` and a shape, which no rule could infer where the shape is computed."""
    result = Value(Tensor(tuple(n if isinstance(n, int) else DYNAMIC for n in sizes), x.dtype))
    b.nodes.append(Node(f"pd_op.{name}", [x, b.slot(vector(b, sizes))], [result], attrs))
    return result


def cast(b: NodeBuilder, x: Value, dtype: str) -> Value:
    """`x` in a dtype, which may be its own."""
    return x if x.dtype == dtype else b.op("prim.cast", x, dtype=dtype)


def filled(b: NodeBuilder, sizes: Sequence[Size], value: float, dtype: str) -> Value:
    """One value everywhere."""
    if len(known := [n for n in sizes if isinstance(n, int)]) == len(sizes):
        return b.full(known, value, dtype)
    return shaped(b, "full_with_tensor", b.full((), value, dtype), sizes, dtype=Word(dtype))


def zero_of(x: Value) -> float:
    """What adds nothing to a sum. Adding +0 would turn -0 into +0."""
    return -0.0 if x.tensor.is_float else 0


def cut(b: NodeBuilder, x: Value, dim: int, start: Size, stop: Size) -> Value:
    """A range of one dimension."""
    if start == 0 and stop == x.shape[dim]:
        return x
    flag = 1 if isinstance(start, int) and isinstance(stop, int) else -1
    bounds = vector(b, [start]), vector(b, [stop])
    return b.op("slice", x, *bounds, axes=(dim,), infer_flags=(flag,), decrease_axis=())


def joined(b: NodeBuilder, x: Value, dim: int, pieces: Sequence[Value | tuple[Size, float]]) -> Value:
    """Tensors like `x`, and so many rows of a value, one after another along a dimension."""
    parts = [
        piece
        if isinstance(piece, Value)
        else filled(b, replaced(sizes_of(b, x), dim, piece[0]), piece[1], x.dtype)
        for piece in pieces
        if isinstance(piece, Value) or piece[0] != 0
    ]
    if not parts:
        return cut(b, x, dim, 0, 0)
    return parts[0] if len(parts) == 1 else b.op("prim.concat", parts, axis=dim)


def constant(b: NodeBuilder, array: NDArray[Any], dtype: str = "int64") -> Value:
    """The elements of an array."""
    return b.op("prim.constant", shape=array.shape, values=tuple(array.ravel().tolist()), dtype=dtype)


def _row(b: NodeBuilder, x: Value, *, index: int) -> Value:
    return b.op("slice", x, (index,), (index + 1,), axes=(0,), infer_flags=(1,), decrease_axis=(0,))


def _extent(b: NodeBuilder, x: Value, *, dim: int) -> Value:
    return _row(b, b.op("shape64", x), index=dim) if x.shape[dim] == DYNAMIC else b.extent(x, dim)


def _chunk(b: NodeBuilder, x: Value, *, parts: Shape = (), dims: Shape = (), picks: Shape = ()) -> Value:
    for count, dim, pick in zip(parts, dims, picks):
        if x.shape[dim] != DYNAMIC:
            x = cut(b, x, dim, *chunk(0, x.shape[dim], count, pick))
            continue
        size = b.extent(x, dim)
        step = b.op("prim.floor_divide", b.op("prim.add", size, scalar(b, count - 1)), scalar(b, count))
        start, stop = (
            b.op("prim.minimum", b.op("prim.multiply", step, scalar(b, at)), size) for at in (pick, pick + 1)
        )
        x = cut(b, x, dim, start, stop)
    return x


def _window(
    b: NodeBuilder,
    x: Value,
    *,
    starts: Shape,
    shape: Shape,
    parts: Shape = (),
    dims: Shape = (),
    picks: Shape = (),
) -> Value:
    x = _chunk(b, x, parts=parts, dims=dims, picks=picks)
    for dim, (start, n) in enumerate(zip(starts, shape)):
        if DYNAMIC not in (n, have := x.shape[dim]):
            first, last = (min(max(at, 0), have) for at in (start, start + n))
            before = min(max(-start, 0), n)
            inside = [cut(b, x, dim, first, last)] if first < last else []
            x = joined(b, x, dim, [(before, zero_of(x)), *inside, (n - before - last + first, zero_of(x))])
    return x


def _fitted(b: NodeBuilder, x: Value, dim: int, size: Value, fill: float) -> Value:
    """`x` cut short or filled up along one dimension."""
    kept = b.op("prim.minimum", b.extent(x, dim), size)
    return joined(b, x, dim, [cut(b, x, dim, 0, kept), (b.op("prim.subtract", size, kept), fill)])


def _resize(b: NodeBuilder, x: Value, sizes: Value) -> Value:
    for dim in range(x.ndim):
        x = _fitted(b, x, dim, _row(b, sizes, index=dim), zero_of(x))
    return x


def _lengthen(b: NodeBuilder, x: Value, like: Value, *, axis: int) -> Value:
    return _fitted(b, x, axis, b.extent(like, axis), 0)


def _term(
    b: NodeBuilder,
    x: Value,
    *,
    keep: bool,
    identity: int,
    scale: Shape = (1, 1),
    starts: Shape = (),
    shape: Shape = (),
) -> Value:
    if not keep:
        sizes = [own if n == DYNAMIC else n for n, own in zip(shape or x.shape, sizes_of(b, x))]
        return filled(b, sizes, identity or zero_of(x), x.dtype)
    if scale[0] != scale[1]:
        wide = working_dtype(x.dtype) if x.tensor.is_float else "float64"
        times, over = (b.full((), n, wide) for n in scale)
        x = cast(b, b.op("prim.divide", b.op("prim.multiply", cast(b, x, wide), times), over), x.dtype)
    return _window(b, x, starts=starts, shape=shape)


def _select(b: NodeBuilder, *operands: Value) -> Value:
    """Paddle's `where` does not broadcast."""
    ndim, sizes = max(x.ndim for x in operands), dict[int, Size]()
    for x in operands:
        for dim, n in enumerate(x.shape, ndim - x.ndim):
            if n != 1 and (dim not in sizes or n != DYNAMIC):
                sizes[dim] = b.extent(x, dim - ndim) if n == DYNAMIC else n
    whole = [sizes.get(dim, 1) for dim in range(ndim)]
    shape = tuple(n if isinstance(n, int) else DYNAMIC for n in whole)
    return b.op("where", *(x if x.shape == shape else shaped(b, "expand", x, whole) for x in operands))


def _bounds(tensor: Tensor) -> tuple[float, float]:
    if tensor.is_float:
        return -np.inf, np.inf
    return (0, 1) if tensor.dtype == "bool" else (np.iinfo(tensor.dtype).min, np.iinfo(tensor.dtype).max)


def _extreme(name: str) -> Callable[..., Value]:
    """Paddle refuses to reduce a dimension with no elements, so one that may be so gets the identity."""

    def spelling(b: NodeBuilder, x: Value, *, axes: Shape, keepdims: bool) -> Value:
        wide = cast(b, x, "int32" if x.dtype == "bool" else working_dtype(x.dtype))
        lowest, highest = _bounds(x.tensor)
        identity = lowest if name == "max" else highest
        for dim in (dim % x.ndim for dim in axes if x.shape[dim] <= 0):
            wide = joined(b, wide, dim, [wide, (1, identity)])
        return b.op(name, wide, axes, keepdim=keepdims)

    return spelling


def _own_extreme(name: str) -> Callable[..., Value | None]:
    def spelling(b: NodeBuilder, x: Value, axes: Any, *, keepdim: bool = False) -> Value | None:
        if not isinstance(axes, Value) or axes.tensor.value is None:
            return None
        dims = tuple(map(int, axes.tensor.value)) or tuple(range(x.ndim))
        may_be_empty = x.ndim and any(x.shape[dim] <= 0 for dim in dims)
        return _extreme(name)(b, x, axes=dims, keepdims=keepdim) if may_be_empty else None

    return spelling


def _same_size(b: NodeBuilder, *shards: Value, dims: Shape) -> tuple[()]:
    first, *others = sizes = [b.extent(shard, dim) for shard, dim in zip(shards, dims)]
    for size in others:
        b.nodes.append(Node("pd_op.assert", [b.op("prim.equal", first, size), sizes], [], {"summarize": -1}))
    return ()


def _splice(
    b: NodeBuilder, operands: list[Value], *, dim: int, size: int, runs: Sequence[Shape], fill: float = 0.0
) -> Value:
    """A row that several runs reach is a sum over layers, each of which names one source for every row."""
    like, starts = operands[0], np.cumsum([0, *(x.shape[dim] for x in operands)])
    layers, depth = [np.full(size, -1)], np.zeros(size, int)
    for run in map(Run._make, runs):
        targets = np.array(run.targets)
        for at in np.unique(depth[targets]):
            if at == len(layers):
                layers.append(np.full(size, -1))
            here = depth[targets] == at
            layers[at][targets[here]] = starts[run.operand] + np.array(run.sources)[here]
        depth[targets] += 1

    def selected(rows: NDArray[np.int64], value: float) -> Value:
        is_new = np.where(rows[1:] < 0, rows[:-1] >= 0, (np.diff(rows) != 1) | np.isin(rows[1:], starts))
        stretches = np.split(rows, np.flatnonzero(is_new) + 1) if size else []
        if len(stretches) > _MOST_SLICES:
            index = constant(b, np.where(rows < 0, starts[-1], rows))
            return b.op("index_select", joined(b, like, dim, [*operands, (1, value)]), index, axis=dim)
        pieces: list[Value | tuple[Size, float]] = []
        for stretch in stretches:
            at = int(np.searchsorted(starts, stretch[0], "right")) - 1
            first = int(stretch[0] - starts[at])
            pieces.append(
                cut(b, operands[at], dim, first, first + len(stretch)) if at >= 0 else (len(stretch), value)
            )
        return joined(b, like, dim, pieces)

    total = selected(layers[0], fill)
    for rows in layers[1:]:
        terms = (cast(b, term, working_dtype(like.dtype)) for term in (total, selected(rows, zero_of(like))))
        total = b.op("prim.add", *terms)
    return cast(b, total, like.dtype)


def _batch_runs(block: int, rows: int, of: int, first: int) -> list[Run]:
    return [Run(0, row * block, at * block, block) for at, row in enumerate(range(first, rows, of))]


def _micro_batch(b: NodeBuilder, x: Value, *, dim: int, rows: int, of: int, first: int) -> Value:
    if rows == DYNAMIC:
        return _chunk(b, x, parts=(of,), dims=(dim,), picks=(first,))
    runs = _batch_runs(_static(x, dim) // rows, rows, of, first)
    return _splice(b, [x], dim=dim, size=sum(run.rows for run in runs), runs=runs)


def _collect(
    b: NodeBuilder, x: Value, so_far: Value | None = None, *, dim: int, rows: int, of: int, first: int
) -> Value:
    if rows == DYNAMIC:
        return joined(b, x, dim, [so_far, x] if so_far else [x])
    block = _static(x, dim) // len(range(first, rows, of))
    runs = [run.reversed() for run in _batch_runs(block, rows, of, first)]
    runs += [Run(1, row * block, row * block, block) for row in range(rows) if so_far and row % of != first]
    return _splice(b, [x, so_far] if so_far else [x], dim=dim, size=rows * block, runs=runs)


def _static(x: Value, dim: int) -> int:
    if x.shape[dim] == DYNAMIC:
        raise ValueError("the size of its rows is known only at run time")
    return x.shape[dim]


def _accumulate(b: NodeBuilder, x: Value, so_far: Value | None = None, *, reduce: str) -> Value:
    name = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}[reduce]
    x = cast(b, x, working_dtype(x.dtype))
    return b.op(f"prim.{name}", cast(b, so_far, x.dtype), x) if so_far else x


def spelt_reshape(b: NodeBuilder, x: Value, shape: Value | list[Value], *, shard: Shape) -> Value:
    """A reshape whose `shard` gives some sizes, and makes a 0 copy the operand's even if that is empty."""
    spec = (
        shape
        if isinstance(shape, Value)
        else b.op("prim.stack", [b.op("prim.reshape", n, shape=()) for n in shape], axis=0)
    )
    sizes: list[Size] = []
    for dim, own in enumerate(shard):
        if own != DYNAMIC:
            sizes.append(own)
        elif spec.tensor.value is not None:
            sizes.append(int(spec.tensor.value[dim]) or b.extent(x, dim))
        else:
            size = cast(b, _row(b, spec, index=dim), "int64")
            copies = b.op("prim.equal", size, scalar(b, 0))
            sizes.append(b.op("prim.select", copies, b.extent(x, dim), size) if dim < x.ndim else size)
    return shaped(b, "reshape", x, sizes)


SHAPES: dict[str, Spelling] = {
    "prim.row": _row,
    "prim.extent": _extent,
    "prim.chunk": _chunk,
    "prim.window": _window,
    "prim.resize": _resize,
    "prim.lengthen": _lengthen,
    "prim.select": _select,
    **{f"prim.{name}": _extreme(name) for name in ("max", "min")},
    **{f"pd_op.{a}{name}": _own_extreme(name) for name in ("max", "min") for a in ("", "a")},
    "prim.term": _term,
    "prim.same_size": _same_size,
    "prim.splice": _splice,
    "prim.whole_along": lambda b, x: x,
    "prim.micro_batch": _micro_batch,
    "prim.collect": _collect,
    "prim.accumulate": _accumulate,
}
