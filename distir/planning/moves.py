"""What it costs to bring every rank the part of its new box that it lacks, for many pairs at once."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distir.layout import DYNAMIC, Mesh, Shape, Tensor
from distir.layout.tensor import ITEM_SIZES, nominal
from distir.planning import cuts as bits
from distir.planning.cost import CostModel
from distir.planning.cuts import Bits, Flags, Floats

_BATCH = 1 << 16
"""Pairs times ranks compared at a time: few enough to stay in the processor's cache."""


class Ends(NamedTuple):
    """One end of many moves: the cuts of each dimension, and the axes that stay pending."""

    mesh: Mesh
    cuts: Bits
    kept: Bits


@lru_cache(maxsize=256)
def links(cost: CostModel, mesh: Mesh) -> tuple[Floats, Floats]:
    """The latency and the bandwidth for each set of axes. The empty set costs nothing."""
    table = [(0.0, np.inf)] + [cost.link(mesh, bits.axes_of(mask)) for mask in range(1, 1 << mesh.ndim)]
    latency, bandwidth = np.array(table, np.float64).T.copy()
    return latency, bandwidth


@lru_cache(maxsize=256)
def fast_axes(cost: CostModel, mesh: Mesh) -> Bits:
    """For each set of axes, those whose links are faster than the set's slowest."""
    bandwidth = links(cost, mesh)[1]
    table = []
    for mask in range(1 << mesh.ndim):
        speeds = {axis: bandwidth[1 << axis] for axis in bits.axes_of(mask)}
        table.append(bits.mask_of(axis for axis in speeds if speeds[axis] > min(speeds.values())))
    return np.array(table, np.uint64)


class Price(NamedTuple):
    """Seconds, in the part that is the same for any size and the part that grows with it."""

    latency: Floats
    transfer: Floats


def collective_price(cost: CostModel, mesh: Mesh, axes: Bits, received: Floats) -> Price:
    """The price of collectives along these sets of axes that bring a rank so many bytes."""
    latency, bandwidth = links(cost, mesh)
    return Price(bits.look_up(latency, axes), received / bits.look_up(bandwidth, axes))


def largest_extents(shape: Shape, mesh: Mesh, cuts: Bits) -> Floats:
    """The size of each dimension on the rank that holds the most of it."""
    return np.ceil(np.array(shape, np.float64).reshape(-1, 1, 1) / bits.parts(mesh, cuts))


def price_moves(tensor: Tensor, source: Ends, target: Ends, cost: CostModel) -> tuple[Price, Flags]:
    """The price of each move, and whether it needs communication."""
    lacking = _lacking(nominal(tensor.shape), source, target)
    travels = _may_travel(tensor.shape, source, target) if DYNAMIC in tensor.shape else lacking > 0
    received = lacking * ITEM_SIZES[tensor.dtype]
    if cost.topology is not None and source.mesh == target.mesh:
        axes = bits.travel(source.cuts, target.cuts)
        return collective_price(cost, source.mesh, np.where(travels, axes, 0), received), travels
    latency, bandwidth = channel = np.array(cost.between(source.mesh, target.mesh)).reshape(2, 1, 1)
    if cost.topology is not None and DYNAMIC not in tensor.shape and are_twins(source.mesh, target.mesh):
        paired = (source.cuts == target.cuts).all(axis=0) & (source.kept == target.kept)
        pairs = np.array(cost.between(source.mesh, target.mesh, paired=True)).reshape(2, 1, 1)
        latency, bandwidth = np.where(paired, pairs, channel)
    return Price(np.where(travels, latency, 0.0), received / bandwidth * travels), travels


def are_twins(source: Mesh, target: Mesh) -> bool:
    """Whether two meshes have one shape and no rank in common, as the stages of a pipeline do."""
    return source.shape == target.shape and bool(positions_in(source, target).max() < 0)


@lru_cache(maxsize=256)
def positions_in(source: Mesh, target: Mesh) -> NDArray[np.intp]:
    """Where each rank of `target` is among the ids of `source`, or -1."""
    places = {rank: at for at, rank in enumerate(source.ids)}
    return np.array([places.get(rank, -1) for rank in target.ids], np.intp)


@lru_cache(maxsize=4096)
def further_cuts(
    source: Mesh, source_axes: tuple[int, ...], target: Mesh, target_axes: tuple[int, ...]
) -> tuple[int, ...] | None:
    """The axes by which every rank cuts its old chunk to get its new one, whatever the extent."""
    places = positions_in(source, target)
    nests = len(source_axes) <= len(target_axes) and places.min() >= 0
    if nests and all(
        source.shape[old] == target.shape[new]
        and np.array_equal(source.coordinates[old, places], target.coordinates[new])
        for old, new in zip(source_axes, target_axes)
    ):
        return target_axes[len(source_axes) :]
    return None


def _may_travel(shape: Shape, source: Ends, target: Ends) -> Flags:
    """Whether data moves for some extent of the dynamic dimensions."""
    roomy = source.mesh.size * target.mesh.size  # leaves no rank empty, which would hide what it lacks
    travels = _lacking(tuple(roomy if n == DYNAMIC else n for n in shape), source, target) > 0
    dynamic = [dim for dim, n in enumerate(shape) if n == DYNAMIC]
    old, new = source.cuts[dynamic], target.cuts[dynamic]
    if source.mesh == target.mesh:
        return travels | ~bits.is_prefix(old, new).all(axis=0)
    old, new, _ = np.broadcast_arrays(old, new, travels)
    for row, column in np.argwhere(~travels):
        travels[row, column] = any(
            further_cuts(source.mesh, bits.decode(a), target.mesh, bits.decode(b)) is None
            for a, b in zip(old[:, row, column].tolist(), new[:, row, column].tolist())
        )
    return travels


def _lacking_first(shape: Shape, source: Ends, target: Ends) -> tuple[Floats, Floats, Flags]:
    """On one mesh: the largest new box, the most that a rank lacks, and where that is only a guess."""
    whole = np.array(shape, np.float64).reshape(-1, 1, 1)
    old, new = whole / bits.parts(source.mesh, source.cuts), whole / bits.parts(target.mesh, target.cuts)
    old_extents, new_extents = np.ceil(old), np.ceil(new)
    shared = source.cuts & target.cuts
    sliced = shared == source.cuts
    # Two lists that part ways leave some rank with nothing that it needs.
    parted = ~sliced & (shared != target.cuts)
    apart = parted.any(axis=0)
    needed = new_extents.prod(axis=0)
    lacking = needed - np.minimum(old_extents, new_extents).prod(axis=0) * ~apart
    old_uneven, new_uneven = old != old_extents, new != new_extents
    unsure = (old_uneven & ~sliced).any(axis=0) & ~apart
    if new_uneven.any():  # that rank's box may be a small one, if the axis at the fork also cuts unevenly
        beyond = source.cuts & ~target.cuts
        fork = bits.members(beyond & -beyond)
        in_doubt = new_uneven & (fork & bits.used(target.cuts * new_uneven) != 0)
        unsure |= apart & ~(parted & ~in_doubt).any(axis=0)
    return needed, lacking, unsure


def _lacking(shape: Shape, source: Ends, target: Ends) -> Floats:
    """The elements that the worst-placed rank lacks."""
    if source.mesh == target.mesh:
        needed, lacking, unsure = _lacking_first(shape, source, target)
    else:
        needed = largest_extents(shape, target.mesh, target.cuts).prod(axis=0)
        lacking = needed + np.zeros(source.kept.shape)
        unsure = np.full(lacking.shape, positions_in(source.mesh, target.mesh)[0] >= 0)
    if unsure.any():
        for ranks in _samples(source.mesh, target.mesh):
            found = _lacking_among(ranks, shape, _select(source, unsure), _select(target, unsure))
            lacking[unsure] = found
            unsure &= lacking < needed  # no rank can lack more than the largest box
            if not unsure.any():
                break
    return lacking


def _select(side: Ends, chosen: Flags) -> Ends:
    cuts = np.broadcast_to(side.cuts, (len(side.cuts), *chosen.shape))[:, chosen]
    return Ends(side.mesh, cuts, np.broadcast_to(side.kept, chosen.shape)[chosen])


@lru_cache(maxsize=256)
def _samples(source: Mesh, target: Mesh) -> tuple[NDArray[np.intp], ...]:
    """Positions in `target` to compare: on a large mesh, first those likely to be worst placed."""
    everyone = np.arange(target.size)
    last = np.array(target.shape)[:, None] - 1
    likely = ((target.coordinates == 0) | (target.coordinates == last)).all(axis=0)
    likely[positions_in(source, target).argmin()] = True
    return (everyone[likely], everyone) if 8 * likely.sum() <= target.size else (everyone,)


def _spans(n: int, mesh: Mesh, cuts: Bits, places: NDArray[np.intp]) -> tuple[Floats, Floats]:
    """The start and stop of a dimension for each of `cuts` (rows) on each of `places` (columns)."""
    sizes = np.array([*mesh.shape, *[1] * (9 - mesh.ndim)], np.float64)
    coordinates = np.zeros((9, len(places)))
    coordinates[: mesh.ndim] = mesh.coordinates[:, places]
    start = np.zeros((len(cuts), len(places)))
    stop = start + n
    for depth in range(int(np.bitwise_count(cuts).max())):
        axes = np.bitwise_count((cuts >> np.uint64(8 * depth)).astype(np.uint8) - np.uint8(1))  # none is 8
        step = np.ceil((stop - start) / sizes[axes, None])
        start = np.minimum(start + coordinates[axes] * step, stop)
        stop = np.minimum(start + step, stop)
    return start, stop


def _lacking_among(ranks: NDArray[np.intp], shape: Shape, source: Ends, target: Ends) -> Floats:
    """The most that any of `ranks` lacks, for a flat list of pairs."""
    places = positions_in(source.mesh, target.mesh)[ranks]

    def compare(n: int, old: Bits, new: Bits) -> tuple[Floats, Floats, NDArray[np.intp]]:
        """New extents and overlaps for each distinct pair of lists, and the row of each pair."""
        olds, old_row = np.unique(old, return_inverse=True)
        news, new_row = np.unique(new, return_inverse=True)
        pairs, row = np.unique(old_row * len(news) + new_row, return_inverse=True)
        old_start, old_stop = (x[pairs // len(news)] for x in _spans(n, source.mesh, olds, places))
        start, stop = (x[pairs % len(news)] for x in _spans(n, target.mesh, news, ranks))
        return stop - start, np.maximum(np.minimum(stop, old_stop) - np.maximum(start, old_start), 0), row

    tables = [compare(*dimension) for dimension in zip(shape, source.cuts, target.cuts)]
    if source.mesh != target.mesh:
        # A rank's old data counts only if it belongs to the same term of what stays pending.
        _, overlap, row = compare(source.mesh.size, *map(bits.in_mesh_order, (source.kept, target.kept)))
        tables.append((np.ones_like(overlap), ((overlap > 0) & (places >= 0)).astype(np.float64), row))
    lacking, step = np.empty(len(source.kept)), max(1, _BATCH // len(ranks))
    for at in range(0, len(lacking), step):
        needed, held = (table[tables[0][2][at : at + step]] for table in tables[0][:2])
        for extent, overlap, row in tables[1:]:
            needed *= extent[row[at : at + step]]
            held *= overlap[row[at : at + step]]
        lacking[at : at + step] = (needed - held).max(axis=1)
    return lacking
