"""The `comm` ops, each written once in terms of requests on flat buffers, which a transport answers."""

import itertools
import math
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from distir.dtypes import Array, dtype_named
from distir.errors import RunError
from distir.graph.nodes import Node, Value, leaves
from distir.layout import DYNAMIC, Box, Layout, Mesh, Shape
from distir.planning.exchange import Exchange
from distir.runtime.packing import Packing, Spans, bytes_of, joined, parted
from distir.runtime.shards import extents, index_of, whole_shape, within
from distir.runtime.splicing import Splicing

NOTHING = np.empty(0, np.uint8)
_NO_SPANS = Spans((), (), 0)
_CACHED = 4096
"""How many cuts and packings are remembered. Layers, ranks and runs mostly need the same few."""


class Request(NamedTuple):
    """What a rank asks of the transport. `data` and the reply are flat bytes, and spans are by member.

    | kind           | `data`                     | reply                                          |
    |----------------|----------------------------|------------------------------------------------|
    | all_reduce     | this member's part         | the reduction                                  |
    | reduce_scatter | its part of all of `sent`  | the reduction of its own span                  |
    | all_gather     | its shard                  | every member's shard, at `received`            |
    | all_to_all     | a span of `sent` for each  | a new buffer with what each sent, at `received`|
    | broadcast      | the root's bytes           | the same bytes                                 |
    | send           | likewise, in a group of the sender and the receiver                         |
    """

    kind: str
    group: tuple[int, ...]
    data: Array
    node: Node | None
    """None for what the runtime adds of its own, such as an exchange of sizes."""
    sent: Spans = _NO_SPANS
    received: Spans = _NO_SPANS
    reduction: str = ""
    dtype: np.dtype[Any] = NOTHING.dtype
    root: int = 0
    sizes: Sequence[int] = ()
    """The bytes of each tensor of an all_reduce."""


Requests = Generator[Request, Array, Sequence[Array]]
Communication = Callable[[list[Array]], Requests]
"""It may empty the list once it has packed the arrays, so that they need not outlive their copy."""


def group_of(node: Node, rank: int) -> tuple[int, ...]:
    """The ranks that meet in a comm op; the sender and the receiver, for those."""
    key = "peer" if node.name in ("comm.send", "comm.recv") else "group"
    if key not in node.attrs:
        raise RunError(f"{node.name} lacks the attribute {key!r}", node.location)
    group = node.attrs[key]
    if key == "peer":
        group = (rank, group) if node.name == "comm.send" else (group, rank)
    if rank not in group or len(set(group)) != len(group):
        raise RunError(f"rank {rank} cannot run {node.name} in the group {list(group)}", node.location)
    return tuple(group)


def share_shapes(
    group: tuple[int, ...], shapes: Sequence[Shape], tellers: Sequence[int] | None = None, tells: bool = True
) -> Generator[Request, Array, list[Any]]:
    """For each of this rank's shapes, the corresponding shape on every member, by rank.

    If only some members are `tellers`, they need not wait for the rest.
    """
    own = np.array([n for shape in shapes for n in shape], np.int64)
    told = set(group if tellers is None else tellers)
    spans = Spans.consecutive([own.nbytes * (rank in told) for rank in group])
    table = yield Request("all_gather", group, bytes_of(own) if tells else NOTHING, None, received=spans)
    rows = table.view(np.int64).reshape(len(told), own.size).tolist()
    ranks = [rank for rank in group if rank in told]
    bounds = itertools.pairwise(itertools.accumulate(map(len, shapes), initial=0))
    return [{rank: tuple(row[start:stop]) for rank, row in zip(ranks, rows)} for start, stop in bounds]


def _dtypes(values: Sequence[Value]) -> tuple[np.dtype[Any], ...]:
    return tuple(dtype_named(value.dtype) for value in values)


@lru_cache(_CACHED)
def _cut(
    parts: tuple[int, ...], dims: tuple[int, ...], ndim: int, ids: tuple[int, ...] | None = None
) -> Layout:
    """A cut list is a layout on a mesh with an axis for each cut."""
    axes = tuple(tuple(cut for cut, cut_dim in enumerate(dims) if cut_dim == dim) for dim in range(ndim))
    return Layout(Mesh.from_shape(parts, ids), axes)


def _cuts(node: Node, key: str, ids: tuple[int, ...] | None = None) -> tuple[Layout, ...]:
    rows = zip(node.attrs[key], leaves(node.operands), strict=True)
    return tuple(_cut(node.attrs["parts"], dims, value.ndim, ids) for dims, value in rows)


@lru_cache(_CACHED)
def _boxes(cuts: tuple[Layout, ...], members: tuple[int, ...], shapes: tuple[Shape, ...]) -> list[list[Box]]:
    return [[cut.box(shape, member) for cut, shape in zip(cuts, shapes)] for member in members]


@lru_cache(_CACHED)
def _chunks(
    cuts: tuple[Layout, ...],
    members: tuple[int, ...],
    shapes: tuple[Shape, ...],
    dtypes: tuple[np.dtype[Any], ...],
    gapless: bool,
) -> tuple[Packing, list[list[Shape]]]:
    """How each member's chunks of some arrays are packed, and their shapes."""
    boxes = _boxes(cuts, members, shapes)
    return Packing(shapes, dtypes, boxes, gapless), [[extents(box) for box in row] for row in boxes]


def _all_reduce(node: Node, group: tuple[int, ...], rank: int) -> Communication:
    reduction, dtypes = node.attrs["reduce"], _dtypes(leaves(node.operands))

    def communicate(arrays: list[Array]) -> Requests:
        data, sizes, shapes = joined(arrays), [x.nbytes for x in arrays], [x.shape for x in arrays]
        arrays.clear()
        total = yield Request(
            "all_reduce", group, data, node, reduction=reduction, dtype=dtypes[0], sizes=sizes
        )
        return parted(total, shapes, dtypes)

    return communicate


def _reduce_scatter(node: Node, group: tuple[int, ...], rank: int) -> Communication:
    reduction, dtypes, cuts = node.attrs["reduce"], _dtypes(leaves(node.operands)), _cuts(node, "dims")
    picked = tuple(slice(None) if pick < 0 else pick for pick in node.attrs["picks"])
    members, me = tuple(cuts[0].mesh.grid[picked].ravel().tolist()), group.index(rank)

    def communicate(arrays: list[Array]) -> Requests:
        packing, chunks = _chunks(cuts, members, tuple([array.shape for array in arrays]), dtypes, True)
        data = packing.pack(arrays)
        arrays.clear()
        total = yield Request(
            "reduce_scatter", group, data, node, packing.spans, _NO_SPANS, reduction, dtypes[0]
        )
        return parted(total, chunks[me], dtypes)

    return communicate


def _wholes(cuts: Sequence[Layout], known: Sequence[Shape], arrays: list[Array]) -> Generator[Any, Any, Any]:
    """The shapes of the tensors that `arrays` are chunks of. Only a cut extent needs the other members."""
    if any(n == DYNAMIC and axes for cut, shape in zip(cuts, known) for n, axes in zip(shape, cut.dims)):
        tables = yield from share_shapes(cuts[0].mesh.ids, [array.shape for array in arrays])
        return tuple(whole_shape(cut, table) for cut, table in zip(cuts, tables))
    return tuple(
        tuple(own if n == DYNAMIC else n for n, own in zip(shape, array.shape))
        for shape, array in zip(known, arrays)
    )


def _check_chunks(arrays: Sequence[Array], shapes: Sequence[Shape], node: Node) -> None:
    for array, shape in zip(arrays, shapes):
        if array.shape != shape:
            raise RunError(f"{node.name} has a shard of shape {list(array.shape)}, not {list(shape)}")


def _all_gather(node: Node, group: tuple[int, ...], rank: int) -> Communication:
    dtypes, cuts, me = _dtypes(leaves(node.operands)), _cuts(node, "dims", group), group.index(rank)
    known = tuple(value.shape for value in leaves(node.results))
    static = not any(DYNAMIC in shape for shape in known)
    fixed = _chunks(cuts, group, known, dtypes, False) if static else None

    def communicate(arrays: list[Array]) -> Requests:
        packing, chunks = fixed or _chunks(
            cuts, group, (yield from _wholes(cuts, known, arrays)), dtypes, False
        )
        _check_chunks(arrays, chunks[me], node)
        return packing.unpack(
            (yield Request("all_gather", group, joined(arrays), node, received=packing.spans))
        )

    return communicate


class _Swap:
    """Boxes go from the frames that a rank holds to the frames that it will hold.

    `sends[member][i]` and `receives[member][i]` are boxes of tensor i in the frames' coordinate system.
    """

    def __init__(
        self,
        me: int,
        dtypes: Sequence[np.dtype[Any]],
        held: Sequence[Box],
        sends: Sequence[Sequence[Box | None]],
        wanted: Sequence[Box],
        receives: Sequence[Sequence[Box | None]],
    ) -> None:
        leaving = [list(map(within, row, held)) for row in sends]
        arriving = [list(map(within, row, wanted)) for row in receives]
        # What stays on this rank is copied once, not through the buffers.
        self._staying = [
            (which, index_of(old), index_of(new))
            for which, (old, new) in enumerate(zip(leaving[me], arriving[me]))
            if old is not None and new is not None
        ]
        leaving[me], arriving[me] = [None] * len(held), [None] * len(wanted)
        self._held = [extents(box) for box in held]
        self._out = Packing(self._held, dtypes, leaving)
        self._in = Packing([extents(box) for box in wanted], dtypes, arriving)

    def communicate(self, node: Node, group: tuple[int, ...], arrays: list[Array]) -> Requests:
        _check_chunks(arrays, self._held, node)
        reply = yield Request(
            "all_to_all", group, self._out.pack(arrays), node, self._out.spans, self._in.spans
        )
        results = self._in.unpack(reply)
        for which, old, new in self._staying:
            results[which][new] = arrays[which][old]
        return results


@lru_cache(_CACHED)
def _recut(
    olds: tuple[Layout, ...],
    news: tuple[Layout, ...],
    shapes: tuple[Shape, ...],
    dtypes: tuple[np.dtype[Any], ...],
    me: int,
) -> _Swap:
    held, wanted = (_boxes(cuts, cuts[0].mesh.ids, shapes) for cuts in (olds, news))
    return _Swap(me, dtypes, held[me], wanted, wanted[me], held)


def _all_to_all(node: Node, group: tuple[int, ...], rank: int) -> Communication:
    operands, me = leaves(node.operands), group.index(rank)
    olds, news, dtypes = _cuts(node, "gather_dims", group), _cuts(node, "dims", group), _dtypes(operands)
    # An extent is whole before or after the op, unless both cut it.
    known = tuple(
        tuple(
            before if not was_cut else after if not is_cut else DYNAMIC
            for before, after, was_cut, is_cut in zip(operand.shape, result.shape, old.dims, new.dims)
        )
        for operand, result, old, new in zip(operands, leaves(node.results), olds, news)
    )
    fixed = None if any(DYNAMIC in shape for shape in known) else _recut(olds, news, known, dtypes, me)

    def communicate(arrays: list[Array]) -> Requests:
        swap = fixed or _recut(olds, news, (yield from _wholes(olds, known, arrays)), dtypes, me)
        return (yield from swap.communicate(node, group, arrays))

    return communicate


def _all_to_all_v(node: Node, group: tuple[int, ...], rank: int) -> Communication:
    sent, received = node.attrs["sent"], node.attrs["received"]

    def communicate(arrays: list[Array]) -> Requests:
        (array,) = arrays
        row = array.itemsize * math.prod(array.shape[1:])
        spans = [Spans.consecutive([rows * row for rows in counts]) for counts in (sent, received)]
        reply = yield Request("all_to_all", group, bytes_of(array), node, spans[0], spans[1])
        return parted(reply, [(sum(received), *array.shape[1:])], [array.dtype])

    return communicate


@lru_cache(_CACHED)
def _read_exchange(attrs: tuple[tuple[str, Any], ...]) -> Exchange:
    return Exchange.from_attrs(dict(attrs))


@lru_cache(_CACHED)
def _exchanged(exchange: Exchange, group: tuple[int, ...], shape: Shape, dtype: str, rank: int) -> _Swap:
    sends, receives = map(dict, exchange.transfers(shape, rank))
    held, wanted = (
        [layout.box(shape, rank)] if rank in layout.mesh else []
        for layout in (exchange.source, exchange.target)
    )
    leaving, arriving = ([[boxes.get(peer)] for peer in group] for boxes in (sends, receives))
    return _Swap(group.index(rank), [dtype_named(dtype)], held, leaving, wanted, arriving)


def _exchange(node: Node, group: tuple[int, ...], rank: int) -> Communication:
    exchange = _read_exchange(tuple(node.attrs.items()))
    known, dtype = node.attrs["shape"], node.attrs["dtype"]
    fixed = None if DYNAMIC in known else _exchanged(exchange, group, known, dtype, rank)

    def communicate(arrays: list[Array]) -> Requests:
        if (swap := fixed) is None:
            shape = arrays[0].shape if arrays else known
            (shapes,) = yield from share_shapes(group, [shape], exchange.source.mesh.ids, bool(arrays))
            swap = _exchanged(exchange, group, whole_shape(exchange.source, shapes), dtype, rank)
        return (yield from swap.communicate(node, group, arrays))

    return communicate


def _splice(node: Node, group: tuple[int, ...], rank: int) -> Communication:
    splicing = Splicing(node.attrs, group.index(rank))

    def communicate(arrays: list[Array]) -> Requests:
        data, sent, received = splicing.pack(arrays)
        return [splicing.unpack(arrays, (yield Request("all_to_all", group, data, node, sent, received)))]

    return communicate


def _copy(node: Node, group: tuple[int, ...], rank: int) -> Communication:
    """A broadcast, a send or a receive."""
    kind, root = (
        ("broadcast", group.index(node.attrs["root"])) if node.name == "comm.broadcast" else ("send", 0)
    )
    value = leaves([*node.results, *node.operands])[0]
    if DYNAMIC in value.shape:
        raise RunError(f"{node.name} needs a static shape, not {value.tensor}", node.location)
    dtype = dtype_named(value.dtype)
    spans = Spans.consecutive([value.tensor.nbytes * (member == root) for member in range(len(group))])

    def communicate(arrays: list[Array]) -> Requests:
        data = bytes_of(arrays[0]) if rank == group[root] else NOTHING
        reply = yield Request(kind, group, data, node, received=spans, dtype=dtype, root=root)
        return parted(reply, [value.shape], [dtype])

    return communicate


_COLLECTIVES = {
    "comm.all_reduce": _all_reduce,
    "comm.reduce_scatter": _reduce_scatter,
    "comm.all_gather": _all_gather,
    "comm.all_to_all": _all_to_all,
    "comm.all_to_all_v": _all_to_all_v,
    "comm.exchange": _exchange,
    "comm.splice": _splice,
    "comm.broadcast": _copy,
    "comm.send": _copy,
    "comm.recv": _copy,
}


def communication(node: Node, rank: int) -> Communication:
    """What a comm op does with one rank's operands."""
    if node.name not in _COLLECTIVES:
        raise RunError(f"{node.name} is not a collective that distir knows", node.location)
    try:
        return _COLLECTIVES[node.name](node, group_of(node, rank), rank)
    except (LookupError, TypeError, ValueError) as error:
        raise RunError(f"the attributes of {node.name} do not fit it: {error!r}", node.location) from error
