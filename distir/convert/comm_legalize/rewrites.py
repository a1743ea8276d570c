"""Each `comm` op in terms of a `Network`. What a member chooses must follow from what all members know."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate

from distir.convert.comm_legalize.cuts import Chunks
from distir.convert.comm_legalize.dynamic import chunked, exchanged, gathered
from distir.convert.comm_legalize.local import static_size
from distir.convert.comm_legalize.network import Network
from distir.graph.nodes import Node, Value, leaves
from distir.layout import DYNAMIC, Box, Shape
from distir.planning.exchange import Exchange
from distir.planning.splice import Run, Splice, routing

Rewrite = Callable[[Network, Node], list[Value]]
"""Emits what stands for a node, and gives its results."""


def _cut(parts: Sequence[int], dims: Sequence[int]) -> set[int]:
    return {dim for count, dim in zip(parts, dims) if count > 1}


def _cuts_dynamic(shape: Shape, parts: Sequence[int], dims: Sequence[int]) -> bool:
    return any(shape[dim] == DYNAMIC for dim in _cut(parts, dims))


def _is_plain(node: Node, whole: Value) -> bool:
    """Whether an op cuts one tensor evenly along dimension 0."""
    parts, dims = node.attrs["parts"], node.attrs["dims"]
    return (
        len(dims) == 1
        and set(dims[0]) == {0}
        and whole.shape[0] > 0
        and not whole.shape[0] % math.prod(parts)
    )


def _fused(net: Network, parts: Sequence[Value], collective: Callable[[Value], Value]) -> list[Value]:
    """One collective on tensors that differ only in their last dimension."""
    last, sizes = parts[0].ndim - 1, [part.shape[-1] for part in parts]
    joined = collective(net.concat(parts, last))
    return [net.rows(joined, last, start, size) for start, size in zip(accumulate(sizes, initial=0), sizes)]


def _on_matrices(
    net: Network, matrices: Sequence[Value], collective: Callable[[Value], Value]
) -> list[Value]:
    lead = matrices[0].ndim - 2
    return _fused(net, matrices, lambda x: net.move(collective(net.move(x, lead, 0)), 0, lead))


def _all_reduce(net: Network, node: Node) -> list[Value]:
    operands, reduction = leaves(node.operands), node.attrs["reduce"]
    if len(operands) == 1 and net.reduces(operands[0].tensor, reduction):
        return [net.all_reduce(operands[0], reduction)]
    wholes = [Chunks(x.shape) for x in operands]
    flat = [
        net.reshape(each.to_row(net, x), (*each.lead, each.elements)) for each, x in zip(wholes, operands)
    ]
    totals = _fused(net, flat, lambda x: net.all_reduce(x, reduction))
    return [each.from_row(net, total, each.shape) for each, total in zip(wholes, totals)]


def _all_gather(net: Network, node: Node) -> list[Value]:
    operands, results, parts, dims = (
        leaves(node.operands),
        leaves(node.results),
        node.attrs["parts"],
        node.attrs["dims"],
    )
    if _cuts_dynamic(results[0].shape, parts, dims[0]):
        return [gathered(net, operands[0], parts, dims[0])]
    if _is_plain(node, results[0]):
        return [net.all_gather(operands[0])]
    chunks = [Chunks(whole.shape, parts, row) for whole, row in zip(results, dims)]
    matrices = _on_matrices(net, [each.to_row(net, x) for each, x in zip(chunks, operands)], net.all_gather)
    return [each.from_matrix(net, matrix) for each, matrix in zip(chunks, matrices)]


def _reduce_scatter(net: Network, node: Node) -> list[Value]:
    operands, results = leaves(node.operands), leaves(node.results)
    parts, dims, picks, reduction = (node.attrs[key] for key in ("parts", "dims", "picks", "reduce"))
    members = [0]
    for count, pick in zip(parts, picks):
        members = [at * count + own for at in members for own in (range(count) if pick < 0 else [pick])]
    if _cuts_dynamic(operands[0].shape, parts, dims[0]):
        return [chunked(net, _all_reduce(net, node)[0], parts, dims[0], members[net.me], results[0].shape)]
    if _is_plain(node, operands[0]) and max(picks) < 0 and net.scatters(operands[0].tensor, reduction):
        return [net.reduce_scatter(operands[0], reduction)]
    chunks = [Chunks(x.shape, parts, row) for x, row in zip(operands, dims)]
    runs = [Run(0, member, at, 1) for at, member in enumerate(members)]
    matrices = [
        net.splice([each.to_matrix(net, x)], len(each.lead), net.size, runs)
        for each, x in zip(chunks, operands)
    ]
    rows = _on_matrices(net, matrices, lambda x: net.reduce_scatter(x, reduction))
    return [each.from_row(net, row, result.shape) for each, row, result in zip(chunks, rows, results)]


def _whole_shape(node: Node, at: int) -> Shape:
    """The shape of what an all_to_all cuts anew. A size is whole before or after it, unless both cut it."""
    x, result = leaves(node.operands)[at], leaves(node.results)[at]
    old, new = (_cut(node.attrs["parts"], node.attrs[key][at]) for key in ("gather_dims", "dims"))
    return tuple(
        before if dim not in old else after if dim not in new else DYNAMIC
        for dim, (before, after) in enumerate(zip(x.shape, result.shape))
    )


def _all_to_all(net: Network, node: Node) -> list[Value]:
    operands, results = leaves(node.operands), leaves(node.results)
    parts, olds, news = (node.attrs[key] for key in ("parts", "gather_dims", "dims"))
    shapes = [_whole_shape(node, at) for at in range(len(operands))]
    if _cuts_dynamic(shapes[0], parts * 2, olds[0] + news[0]):
        return [
            chunked(net, gathered(net, operands[0], parts, olds[0]), parts, news[0], net.me, results[0].shape)
        ]
    leaving = [
        Chunks(Chunks(shape, parts, old).padded, parts, new) for shape, old, new in zip(shapes, olds, news)
    ]
    arriving = [
        Chunks(Chunks(shape, parts, new).padded, parts, old) for shape, old, new in zip(shapes, olds, news)
    ]
    sent = [each.to_matrix(net, net.window(x, each.shape)) for each, x in zip(leaving, operands)]
    return [
        net.window(each.from_matrix(net, matrix), result.shape)
        for each, matrix, result in zip(arriving, _on_matrices(net, sent, net.all_to_all), results)
    ]


def _extents(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def _exchange(net: Network, node: Node) -> list[Value]:
    exchange, shape, dtype = Exchange.from_attrs(node.attrs), node.attrs["shape"], str(node.attrs["dtype"])
    operands, results = leaves(node.operands), leaves(node.results)
    if DYNAMIC in shape:
        return exchanged(net, exchange, operands, results, shape, dtype)

    def held(box: Box) -> Value:
        origin = exchange.source.box(shape, net.rank)
        return net.window(operands[0], _extents(box), [new[0] - old[0] for new, old in zip(box, origin)])

    sends, receives = exchange.transfers(shape, net.rank)
    sent = {
        peer: net.reshape(held(box), (math.prod(_extents(box)),)) for peer, box in sends if peer != net.rank
    }
    counts = {peer: math.prod(_extents(box)) for peer, box in receives if peer != net.rank}
    largest = (end.local_shape(shape, end.mesh.ids[0]) for end in (exchange.source, exchange.target))
    no_rows = net.full((0,), 0, dtype)
    if net.target.send and exchange.target.mesh.size < net.size:  # a rank that only sends need not wait
        arrived = net.in_turn(sent, counts, no_rows)
    else:
        arrived = net.swap(sent, counts, no_rows, math.prod(map(min, *largest)))
    pieces = [
        (box, net.reshape(arrived[peer], _extents(box)) if peer in arrived else held(box))
        for peer, box in receives
    ]
    return [net.assemble(pieces) if pieces else net.full(result.shape, 0, dtype) for result in results]


def _splice(net: Network, node: Node) -> list[Value]:
    operands, (result,), dim = leaves(node.operands), leaves(node.results), node.attrs["dim"]
    splice = Splice.from_attrs(node.attrs)
    splice.check()
    routes = routing(splice)
    leaving: dict[int, list[Run]] = {}
    for _, receiver, run in routes.leaving.get(net.me, ()):
        runs = leaving.setdefault(net.group[receiver], [])
        runs.append(run._replace(target=runs[-1].targets.stop if runs else 0, target_step=1))
    sent = {
        peer: net.move(net.splice(operands, dim, runs[-1].targets.stop, runs), dim, 0)
        for peer, runs in leaving.items()
    }
    counts, runs = dict[int, int](), list[Run]()
    for sender, _, run in routes.arriving.get(net.me, ()):
        if sender != net.me:
            start = counts.setdefault(peer := net.group[sender], 0)
            counts[peer] += run.rows
            run = run._replace(operand=len(operands) + list(counts).index(peer), source=start, source_step=1)
        runs.append(run)
    no_rows = net.move(net.rows(operands[0], dim, 0, 0), dim, 0)
    arrived = net.swap(sent, counts, no_rows, max(routes.sent.values(), default=0))
    sources = [*operands, *(net.move(arrived[peer], 0, dim) for peer in counts)]
    return [net.splice(sources, dim, result.shape[dim], runs, float(node.attrs["fill"]))]


def _broadcast(net: Network, node: Node) -> list[Value]:
    (result,) = leaves(node.results)
    return [net.broadcast(next(iter(leaves(node.operands)), None), result.tensor, node.attrs["root"])]


def _send(net: Network, node: Node) -> list[Value]:
    net.send(leaves(node.operands)[0], node.attrs["peer"])
    return []


def _recv(net: Network, node: Node) -> list[Value]:
    return [net.recv(leaves(node.results)[0].tensor, node.attrs["peer"])]


def _whole_of(node: Node, at: int) -> Shape:
    if node.name == "comm.all_to_all":
        return _whole_shape(node, at)
    return leaves(node.results if node.name == "comm.all_gather" else node.operands)[at].shape


def _in_batches(rewrite: Rewrite) -> Rewrite:
    """Static operands of one dtype share a collective. A dynamic one has its own, and an empty one none."""

    def batched(net: Network, node: Node) -> list[Value]:
        operands, results, parts = leaves(node.operands), leaves(node.results), node.attrs.get("parts", ())
        tables = {key: node.attrs[key] for key in _ROWS if key in node.attrs}
        made, batches = dict[int, Value](), dict[str | int, list[int]]()
        for at, x in enumerate(operands):
            shape = _whole_of(node, at)
            if net.size == 1 and math.prod(parts) == 1:
                made[at] = x
            elif static_size(shape) or any(_cuts_dynamic(shape, parts, rows[at]) for rows in tables.values()):
                batches.setdefault(at if DYNAMIC in shape else x.dtype, []).append(at)
            else:
                made[at] = net.window(x, results[at].shape)
        for batch in batches.values():
            attrs = {**node.attrs, **{key: tuple(rows[at] for at in batch) for key, rows in tables.items()}}
            part = Node(node.name, [operands[at] for at in batch], [results[at] for at in batch], attrs)
            made.update(zip(batch, rewrite(net, part)))
        return [made[at] for at in range(len(results))]

    return batched


_ROWS = ("dims", "gather_dims")
"""The attributes that have a row for each operand."""

REWRITES: dict[str, Rewrite] = {
    "comm.all_reduce": _in_batches(_all_reduce),
    "comm.all_gather": _in_batches(_all_gather),
    "comm.reduce_scatter": _in_batches(_reduce_scatter),
    "comm.all_to_all": _in_batches(_all_to_all),
    "comm.exchange": _exchange,
    "comm.splice": _splice,
    "comm.broadcast": _broadcast,
    "comm.send": _send,
    "comm.recv": _recv,
}
