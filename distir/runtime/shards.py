"""From a global tensor to the shard that each rank holds, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from distir.dtypes import Array, combined, identity_of
from distir.errors import RunError
from distir.layout import DYNAMIC, Box, Layout, Shape
from distir.runtime.comparison import differing

_SMALL = 64
"""Elements below this size can be doubled, negated and stepped by one in every signed type."""


def index_of(box: Box) -> tuple[Any, ...]:
    """An index that gives a view of the box, also where there are no dimensions."""
    return (*(slice(*span) for span in box), ...)


def extents(box: Box) -> Shape:
    """The shape of a box."""
    return tuple([stop - start for start, stop in box])


def within(box: Box | None, frame: Box) -> Box | None:
    """The part of a box that lies in `frame`, in the frame's coordinates."""
    if box is None:
        return None
    spans = []
    for (start, stop), (first, end) in zip(box, frame):
        start, stop = max(start, first), min(stop, end)
        if start >= stop:
            return None
        spans.append((start - first, stop - first))
    return tuple(spans)


def fits(shape: Shape, declared: Shape) -> bool:
    """Whether an array's shape is one that a declared shape allows."""
    return len(shape) == len(declared) and all(m in (n, DYNAMIC) for n, m in zip(shape, declared))


def part_of(whole: Array, layout: Layout, rank: int) -> Array:
    """A rank's term of a box, under the reductions that are pending in a layout."""
    for axis, reduction in layout.pending:
        if layout.mesh.shape[axis] > 1:
            whole = np.asarray(_part(whole, reduction, layout.mesh.coordinate(rank)[axis]), whole.dtype)
    return whole


def _part(whole: Array, reduction: str, member: int) -> Any:
    """Parts that reduce exactly to `whole`, and yet differ, so that a missed reduction shows."""
    if reduction in ("any", "all"):
        return whole if member == 1 else np.full_like(whole, reduction == "all")
    signed = whole.dtype.kind not in "bu"
    if reduction == "prod":
        if member == 0:
            return -whole if signed else whole
        return np.full_like(whole, -1 if signed and member == 1 else 1)
    if member > 1 or not signed:
        return identity_of(whole.shape, whole.dtype) if reduction == "sum" and member else whole
    small = (np.abs(whole) < _SMALL) & (whole.real > -_SMALL)  # abs of the lowest integer is negative
    if reduction in ("max", "min"):
        return whole if member else np.where(small, whole + (1 if reduction == "min" else -1), whole)
    moved = small & (whole != 0)
    if member == 0:
        return np.where(moved, whole + whole, whole)
    if reduction == "avg":
        return np.where(moved, np.zeros_like(whole), whole)
    return np.where(moved, -whole, identity_of((), whole.dtype))


def first_replicas(layout: Layout) -> list[int]:
    """The ranks that hold no copy of an earlier rank's shard. Together they have the whole tensor."""
    used = [axis for axes in layout.dims for axis in axes] + [axis for axis, _ in layout.pending]
    return list(layout.mesh.group(layout.mesh.ids[0], used))


def whole_shape(layout: Layout, shapes: Mapping[int, Shape]) -> Shape:
    """The global shape, from the shapes of the ranks' shards."""
    first = layout.mesh.ids[0]
    return tuple(
        sum(shapes[rank][dim] for rank in layout.mesh.group(first, axes)) if axes else shapes[first][dim]
        for dim, axes in enumerate(layout.dims)
    )


def assemble(shards: Mapping[int, Array], layout: Layout, what: str) -> Array:
    """The global tensor. `shards` has the first replicas at least; any others must agree with them."""
    mesh = layout.mesh
    if mesh.size == 1:
        return shards[mesh.ids[0]]
    shape = whole_shape(layout, {rank: shard.shape for rank, shard in shards.items()})
    pending = [axis for axis, _ in layout.pending]
    holders: dict[Box, dict[tuple[int, ...], int]] = {}
    for rank in filter(shards.__contains__, mesh.ids):
        box, shard, coordinate = layout.box(shape, rank), shards[rank], mesh.coordinate(rank)
        if shard.shape != extents(box):
            raise RunError(
                f"rank {rank} holds a shard of shape {list(shard.shape)} of {what}, "
                f"where {layout} over {list(shape)} gives it {list(extents(box))}"
            )
        twin = holders.setdefault(box, {}).setdefault(tuple(coordinate[axis] for axis in pending), rank)
        if shard is not shards[twin] and differing(shard, shards[twin]).any():
            raise RunError(f"ranks {twin} and {rank} should hold the same values of {what}, but they differ")
    blocks = {
        box: _reduced([shards[rank] for _, rank in sorted(parts.items())], layout)
        for box, parts in holders.items()
    }
    if len(blocks) == 1:
        return blocks.popitem()[1]
    whole = np.empty(shape, shards[mesh.ids[0]].dtype)
    for box, block in blocks.items():
        whole[index_of(box)] = block
    return whole


def _reduced(parts: list[Array], layout: Layout) -> Array:
    for axis, reduction in reversed(layout.pending):
        n = layout.mesh.shape[axis]
        parts = [combined(parts[at : at + n], reduction) for at in range(0, len(parts), n)]
    return parts[0]
