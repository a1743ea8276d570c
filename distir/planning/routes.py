"""The few ways to reshard that can be cheapest, built and priced for many pairs of layouts at once.

A route reduces what cannot stay pending, makes one move, and then makes new pending axes for free.
Reducing comes first because it never grows the data. Arrays end in [sources, targets].
"""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from distir.layout import DYNAMIC, Layout, Mesh, Shape, Tensor
from distir.layout.tensor import ITEM_SIZES, nominal
from distir.planning import cuts as bits
from distir.planning.cost import CostModel
from distir.planning.cuts import Bits, Flags, Floats
from distir.planning.moves import Side, collective_seconds, largest_extents, links, positions_in, price_moves
from distir.planning.pending import Pending, commute, refusal, terms

_ASTRAY = 1.25
"""How much padding a cut may waste before it is better put where it leads away from the target."""


class Way(Enum):
    """How to reduce. Each way first takes the slices that lead towards the target.

    The cost is linear in the inverse of the number of other slices, so all or none of them is best.
    """

    ALL_REDUCE = auto()
    SCATTER = auto()
    SLICE_AND_SCATTER = auto()


class Stage(NamedTuple):
    """One reduction, and the cuts that it leaves."""

    way: Way
    axes: Bits
    cuts: Bits


class Route(NamedTuple):
    seconds: Floats
    stages: list[Stage]
    landing: Side
    """Where the move ends."""
    travels: Flags


def _distinct(layouts: Sequence[Layout]) -> tuple[list[Pending], list[int]]:
    found: dict[Pending, int] = {}
    rows = [found.setdefault(layout.essential.pending, len(found)) for layout in layouts]
    return list(found), rows


def _cuts(layouts: Sequence[Layout]) -> Bits:
    return np.array([bits.cuts_of(layout) for layout in layouts], np.uint64).T.copy()


@lru_cache(maxsize=256)
def _fast_axes(cost: CostModel, mesh: Mesh) -> Bits:
    """For each set of axes, those whose links are faster than the set's slowest."""
    bandwidth = links(cost, mesh)[1]
    table = []
    for mask in range(1 << mesh.ndim):
        speeds = {axis: bandwidth[1 << axis] for axis in bits.axes_of(mask)}
        table.append(bits.mask_of(axis for axis in speeds if speeds[axis] > min(speeds.values())))
    return np.array(table, np.uint64)


def _place(shape: Shape, mesh: Mesh, cuts: Bits, guide: Bits, inner: Bits) -> Bits:
    """Add the cuts `inner` to the dimension that they divide best."""
    if not shape or not inner.any():
        return cuts
    extents = largest_extents(tuple(max(n, 1) for n in shape), mesh, cuts)
    left = np.ceil(extents / bits.parts(mesh, inner)) / extents
    outer_first = 1 + 1e-9 * np.arange(len(shape)).reshape(-1, 1, 1)
    score = left * np.where(bits.is_prefix(guide, cuts), outer_first, _ASTRAY * outer_first)
    return bits.join(cuts, inner * (score == score.min(axis=0)))


class Routes:
    """The routes from each of some layouts on one mesh to each of some layouts on another, or the same."""

    def __init__(
        self, tensor: Tensor, sources: Sequence[Layout], targets: Sequence[Layout], cost: CostModel
    ) -> None:
        self.tensor, self.shape, self.cost = tensor, nominal(tensor.shape), cost
        self.mesh, target_mesh = sources[0].mesh, targets[0].mesh
        (olds, rows), (news, columns) = _distinct(sources), _distinct(targets)
        table = [[terms(a, self.mesh.shape, b, target_mesh.shape, tensor.dtype) for b in news] for a in olds]
        depth = max(len(entry.reduced) for row in table for entry in row)
        flat = [[(*entry[:3], *entry.reduced, *[0] * depth)[: 3 + depth] for entry in row] for row in table]
        fields = np.array(flat, np.uint64).transpose(2, 0, 1).take(rows, axis=1).take(columns, axis=2)
        source_kept, target_kept, self.padded, *self.reduced = fields
        if DYNAMIC in tensor.shape:  # a rank cannot tell from its own part how far to pad
            self.padded = np.zeros_like(self.padded)
        self.source = Side(self.mesh, _cuts(sources)[:, :, None], source_kept)
        self.target = Side(target_mesh, _cuts(targets)[:, None, :], target_kept)
        self.axes_match = self.mesh.shape == target_mesh.shape
        self.may_stage = all(commute({kind}, tensor.dtype) for old in olds for _, kind in old)

    def __iter__(self) -> Iterator[Route]:
        """Routes with fewer collectives come first, so that they win ties."""
        if not self.reduced:
            yield self._route([])
            return
        for way in Way if self.shape else [Way.ALL_REDUCE]:
            yield self._route([(way, axes) for axes in self.reduced])
        if self.cost.topology is None or not self.shape or not self.may_stage:
            return
        # Scattering along fast links first leaves less for the slow ones to carry.
        fast = [_fast_axes(self.cost, self.mesh)[axes] for axes in self.reduced]
        for way in Way if any(axes.any() for axes in fast) else ():
            first = Way.SCATTER if way is Way.ALL_REDUCE else way
            pairs = [[(first, quick), (way, axes & ~quick)] for axes, quick in zip(self.reduced, fast)]
            yield self._route([stage for pair in pairs for stage in pair])

    def _route(self, reductions: list[tuple[Way, Bits]]) -> Route:
        cuts, stages, spent = self.source.cuts, [], []
        pending = self.source.kept | sum(self.reduced)
        for way, axes in reductions:
            cuts, received = self._reduce(way, cuts, axes, pending)
            pending = pending & ~axes
            stages.append(Stage(way, axes, cuts))
            spent.append(collective_seconds(self.cost, self.mesh, axes, received))
        landing = self._landing(cuts)
        seconds, travels = price_moves(self.tensor, self.source._replace(cuts=cuts), landing, self.cost)
        return Route(sum(spent, seconds), stages, landing, travels)

    def _reduce(self, way: Way, cuts: Bits, axes: Bits, pending: Bits) -> tuple[Bits, Floats]:
        """The cuts after a reduction along `axes`, and the bytes that it brings the busiest rank."""
        mesh, guide = self.mesh, self.target.cuts * np.uint64(self.axes_match)
        real = np.uint64(bits.mask_of(axis for axis, n in enumerate(mesh.shape) if n > 1))
        idle = (real & ~(pending | bits.used(cuts))) * (axes != 0)
        scattered = axes * np.uint64(way is not Way.ALL_REDUCE)
        cuts = bits.follow(cuts, guide, idle | scattered)
        unused = ~bits.used(cuts)
        sliced = idle if way is Way.SLICE_AND_SCATTER else idle & self.padded * np.uint64(self.axes_match)
        inner = bits.join(bits.in_mesh_order(sliced & unused), bits.in_mesh_order(scattered & unused))
        cuts = _place(self.shape, mesh, cuts, guide, inner)
        shard = largest_extents(self.shape, mesh, cuts).prod(axis=0) * ITEM_SIZES[self.tensor.dtype]
        n = bits.look_up(bits.group_sizes(mesh.shape), axes)
        return cuts, np.ceil(2 * (n - 1) * shard / n) if way is Way.ALL_REDUCE else (n - 1) * shard

    def _landing(self, held: Bits) -> Side:
        """The target, split further along its new sums: what a rank will pad with zeros need not come."""
        if not self.padded.any():
            return self.target
        guide = held * np.uint64(self.axes_match)
        cuts = bits.follow(self.target.cuts, guide, self.padded)
        rest = self.padded & ~bits.used(cuts)
        if self.mesh == self.target.mesh:
            rest *= ~bits.is_prefix(held, cuts).all(axis=0)
        return self.target._replace(
            cuts=_place(self.shape, self.target.mesh, cuts, guide, bits.in_mesh_order(rest))
        )


def spreads(tensor: Tensor, source: Layout, target: Layout) -> bool:
    """Whether the target is a sum over a mesh that has all ranks of the source, so that zeros will do."""
    if source.mesh == target.mesh or DYNAMIC in tensor.shape:
        return False
    old, new = source.essential.pending, target.essential.pending
    return (
        1 < target.mesh.size == target.mesh.parts(axis for axis, _ in new)
        and all(kind == "sum" for _, kind in old + new)
        and bool(positions_in(target.mesh, source.mesh).min() >= 0)
    )


def cheapest(tensor: Tensor, sources: Sequence[Layout], targets: Sequence[Layout], cost: CostModel) -> Floats:
    """The seconds of the best route for each pair, or infinity where there is none."""
    seconds = np.zeros((len(sources), len(targets)))
    (olds, rows), (news, columns) = _distinct(sources), _distinct(targets)
    if 0 not in tensor.shape or DYNAMIC in tensor.shape:
        # Sources with nothing pending have one route, and keep their arrays small.
        batches: dict[tuple[bool, bool], list[int]] = {}
        styles = [(bool(old), all(commute({kind}, tensor.dtype) for _, kind in old)) for old in olds]
        for at, row in enumerate(rows):
            batches.setdefault(styles[row], []).append(at)
        for batch in batches.values():
            routes = Routes(tensor, [sources[at] for at in batch], targets, cost)
            seconds[batch] = np.minimum.reduce([route.seconds for route in routes])
    if sources[0].mesh != targets[0].mesh:
        old_samples, new_samples = dict(zip(rows, sources)), dict(zip(columns, targets))
        free = [[spreads(tensor, a, b) for b in new_samples.values()] for a in old_samples.values()]
        seconds[np.array(free)[np.ix_(rows, columns)]] = 0
    if any(refusal((), new, tensor.dtype) for new in news):
        refused = [[refusal(old, new, tensor.dtype) is not None for new in news] for old in olds]
        seconds[np.array(refused)[np.ix_(rows, columns)]] = np.inf
    return seconds
