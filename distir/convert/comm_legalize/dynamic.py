"""Moves whose sizes are known only at run time: members share their sizes, gather, and keep their chunks."""

from collections.abc import Sequence

import numpy as np

from distir.convert.comm_legalize.network import Network
from distir.graph.nodes import Value
from distir.layout import DYNAMIC, Layout, Shape, Tensor
from distir.planning.exchange import Exchange


def gathered(
    net: Network,
    x: Value | None,
    parts: Sequence[int],
    dims: Sequence[int],
    holders: Sequence[int] | None = None,
    like: Tensor | None = None,
) -> Value:
    """The whole of which `holders`, by default the group, have the chunks.

    A member with no chunk has no `x`, and all members then need the whole tensor's type, `like`.
    """
    known = like or (x and x.tensor)
    assert known is not None
    cut, ndim = {dim for count, dim in zip(parts, dims) if count > 1}, known.ndim
    shape = tuple(DYNAMIC if dim in cut else n for dim, n in enumerate(known.shape))
    x = x or net.full((0,) * ndim, 0, known.dtype)
    extents = [net.emit("prim.extent", [x], Tensor((), "int64"), dim=dim) for dim in range(ndim)]
    sizes = net.all_gather(net.reshape(net.op("stack", [extents], (ndim,), axis=0), (1, ndim)))
    largest = net.op("max", [sizes], (ndim,), axes=(0,), keepdims=False)
    padded = net.op("resize", [x, largest], shape)
    chunks = net.all_gather(net.op("expand_dims", [padded], (1, *shape), axes=(0,)))
    places = map(net.group.index, net.group if holders is None else holders)
    pieces = [net.op("resize", [net.row(chunks, at), net.row(sizes, at)], shape) for at in places]
    for count, dim in reversed(list(zip(parts, dims))):
        pieces = [net.concat(pieces[at : at + count], dim) for at in range(0, len(pieces), count)]
    return pieces[0]


def chunked(
    net: Network, whole: Value, parts: Sequence[int], dims: Sequence[int], member: int, shape: Shape
) -> Value:
    """The chunk of the member at some place in the grid over the cuts."""
    picks = tuple(map(int, np.unravel_index(member, parts))) if parts else ()
    return net.op("chunk", [whole], shape, parts=tuple(parts), dims=tuple(dims), picks=picks)


def exchanged(
    net: Network,
    exchange: Exchange,
    operands: Sequence[Value],
    results: Sequence[Value],
    shape: Shape,
    dtype: str,
) -> list[Value]:
    """A `comm.exchange` of a tensor with a dynamic size. A rank takes the term of its own number."""
    source, target = exchange.source, exchange.target
    old, new = _cut_list(source), _cut_list(target)
    term = _place(target, [axis for axis, _ in target.pending], net.rank) if results else 0
    first = source.mesh.group(source.mesh.ids[0], [axis for axis, _ in source.pending])[term]
    holders = source.mesh.group(first, _splitting(source))
    whole = gathered(net, next(iter(operands), None), *old, holders, Tensor(shape, dtype))
    return [
        chunked(net, whole, *new, _place(target, _splitting(target), net.rank), each.shape)
        for each in results
    ]


def _splitting(layout: Layout) -> list[int]:
    return [axis for axes in layout.dims for axis in axes]


def _cut_list(layout: Layout) -> tuple[list[int], list[int]]:
    dims = [dim for dim, axes in enumerate(layout.dims) for _ in axes]
    return [layout.mesh.shape[axis] for axis in _splitting(layout)], dims


def _place(layout: Layout, axes: Sequence[int], rank: int) -> int:
    return layout.mesh.group(rank, axes).index(rank)
