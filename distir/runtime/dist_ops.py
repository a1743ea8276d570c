"""What the dist ops mean on one device, where every tensor is whole except in a local view."""

from collections.abc import Callable, Collection, Generator
from typing import Any

import numpy as np

from distir.dtypes import Array, identity_of
from distir.errors import RunError
from distir.graph.nodes import (
    DIST_RESHAPE,
    FROM_LOCAL,
    RESHARD,
    SHARD_TENSOR,
    STEP,
    TO_LOCAL,
    Block,
    Node,
    Value,
    leaves,
    uses,
)
from distir.layout import DYNAMIC, Layout
from distir.layout.placement import IDENTITIES
from distir.runtime.comparison import differing
from distir.runtime.kernels import CALLS, SEED, Env, Instruction, check_shape
from distir.runtime.shards import assemble, index_of


class PerRank(dict[int, Any]):
    """A plain value after `dtensor_to_local`: each rank has its own."""

    def of(self, rank: int) -> Any:
        if rank not in self:
            raise RunError(f"rank {rank} needs a local value that only ranks {list(self)} have")
        return self[rank]


def agreed(array: Array | PerRank, what: str, node: Node) -> Array:
    """The one value of something that every rank must see alike."""
    if not isinstance(array, PerRank):
        return array
    first: Array = next(iter(array.values()))
    if any(other.shape != first.shape or differing(other, first).any() for other in array.values()):
        raise RunError(
            f"{what} is a local value that differs between ranks; pass it through dtensor_from_local",
            node.location,
        )
    return first


def _layout(value: Value) -> Layout:
    if value.layout is None:
        raise RunError(f"a distributed type is needed in place of {value.tensor}")
    return value.layout


def _same(node: Node, arrays: list[Any]) -> list[Any]:
    return [agreed(array, f"the operand of {node.name}", node) for array in arrays]


def _term(whole: Array, layout: Layout, rank: int) -> Array:
    """A rank's shard as a reshard makes it: all terms of a sum or product but the first are the identity."""
    piece, coordinate = whole[index_of(layout.box(whole.shape, rank))], layout.mesh.coordinate(rank)
    fills = [IDENTITIES[kind] for axis, kind in layout.pending if coordinate[axis] and kind in IDENTITIES]
    return identity_of(piece.shape, piece.dtype, fills[-1]) if fills else np.asarray(piece)


def _pieces(node: Node, arrays: list[Any]) -> PerRank:
    pieces = PerRank()
    for value, array in zip(leaves(node.operands), _same(node, arrays)):
        layout = _layout(value)
        pieces.update((rank, _term(array, layout, rank)) for rank in layout.mesh.ids)
    return pieces


def _joined(node: Node, pieces: PerRank) -> list[Any]:
    wholes = []
    for value in leaves(node.results):
        layout = _layout(value)
        held = {rank: pieces.of(rank) for rank in layout.mesh.ids}
        wholes.append(assemble(held, layout, f"the result of {node.name}"))
        check_shape(wholes[-1], value.tensor, node)
    return wholes


def _from_local(node: Node, arrays: list[Any]) -> list[Any]:
    (array,) = arrays
    ranks = _layout(leaves(node.results)[0]).mesh.ids
    return _joined(node, array if isinstance(array, PerRank) else PerRank(dict.fromkeys(ranks, array)))


def _reshape_pieces(node: Node, arrays: list[Any]) -> list[Any]:
    (result,), pieces = leaves(node.results), _pieces(node, arrays)
    for rank in _layout(result).mesh.ids:
        piece, shape = pieces.of(rank), _layout(result).local_shape(result.shape, rank)
        if shape.count(DYNAMIC) > 1:  # as in Paddle's reshape, the leading ones are kept
            last = len(shape) - 1 - shape[::-1].index(DYNAMIC)
            shape = tuple(piece.shape[d] if n == DYNAMIC and d < last else n for d, n in enumerate(shape))
        pieces[rank] = piece.reshape(shape)
    return _joined(node, pieces)


def _regroup_pieces(node: Node, arrays: list[Any]) -> list[Any]:
    return _joined(node, _pieces(node, arrays))


GLOBAL_MEANINGS: dict[str, Callable[[Node, list[Any]], list[Any]]] = {
    SHARD_TENSOR: _same,
    RESHARD: _same,
    STEP: _same,
    TO_LOCAL: lambda node, arrays: [_pieces(node, arrays)],
    FROM_LOCAL: _from_local,
    "dist_op.moe_sub_mesh_tensors": _regroup_pieces,
    "dist_op.moe_global_mesh_tensor": _regroup_pieces,
    DIST_RESHAPE: _reshape_pieces,
}


def dist_instruction(node: Node, kept: Collection[Value]) -> Instruction:
    """The instruction of a dist op, or of a `fetch` whose result is used."""
    meaning = GLOBAL_MEANINGS.get(node.name, _same)
    operands, results = leaves(node.operands), leaves(node.results)

    def instruction(env: Env) -> None:
        arrays = meaning(node, [env[value] for value in operands])
        env.update((value, array) for value, array in zip(results, arrays) if value in kept)

    return instruction


def holds_dist_ops(node: Node) -> bool:
    """Whether a node is a dist op, or has one in its blocks."""
    return any(inner.name in GLOBAL_MEANINGS for inner in Block([node]).walk())


def once_per_rank(
    node: Node, kept: Collection[Value], whole: Instruction, local: Instruction, constants: Env
) -> Instruction:
    """An instruction that runs `local` for each rank when the node reads a local value, and else `whole`."""
    read = uses(node)

    def instruction(env: Env) -> Generator[Any, Any, None]:
        given = {value: env[value] for value in read if value in env}
        views = [array for array in given.values() if isinstance(array, PerRank)]
        if not views:
            yield from whole(env) or ()
            return
        env.update((value, PerRank()) for value in kept)
        for rank in views[0]:
            own = {**constants, SEED: env[SEED], CALLS: env[CALLS].setdefault(rank, {})}
            own.update(
                (v, array.of(rank) if isinstance(array, PerRank) else array) for v, array in given.items()
            )
            yield from local(own) or ()
            for value in kept:
                env[value][rank] = own[value]

    return instruction
