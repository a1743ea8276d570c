"""The few ways to reshard that can be cheapest, built and priced for many pairs of layouts at once.

A route reduces what cannot stay pending, makes one move, and then makes new pending axes for free.
Reducing comes first because it never grows the data. On a cluster, the move may also be relayed in two
levels. Arrays end in [routes, targets].
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from distir.layout import DYNAMIC, Layout, Mesh, Shape, Tensor
from distir.layout.tensor import ITEM_SIZES, nominal
from distir.planning import cuts as bits
from distir.planning.cost import CostModel, ring_bytes
from distir.planning.cuts import Bits, Flags, Floats
from distir.planning.moves import (
    Ends,
    collective_price,
    fast_axes,
    largest_extents,
    positions_in,
    price_moves,
)
from distir.planning.pending import Pending, commute, refusal, terms
from distir.planning.relay import waypoints

_DETOUR_PENALTY = 1.25
"""How much a cut may waste on uneven chunks before it is better put where it leads away from the target."""
_BATCH = 4096
"""Pairs priced at a time: few enough for their arrays to stay in the processor's cache."""


class _Way(NamedTuple):
    """How to reduce. Every way first takes the slices that lead towards the target."""

    scatters: bool
    slices_all: bool
    """Whether to slice along the other replicated axes too. The cost is linear in the inverse of the
    number of slices, so all or none of them is best."""
    staged: bool
    """Whether to scatter along fast links first, which leaves less for the slow ones to carry."""


class Stage(NamedTuple):
    """One reduction along `axes`, which may be none, and the cuts that it leaves."""

    scatters: Flags
    axes: Bits
    cuts: Bits


class Leg(NamedTuple):
    """A move or a part of one: where it ends, and whether it needs communication."""

    cuts: Bits
    travels: Flags


@lru_cache(maxsize=1 << 14)
def _ways(source: Layout, dtype: str, may_stage: bool) -> tuple[_Way, ...]:
    """Ways with fewer collectives come first, so that they win ties."""
    source = source.essential
    ways = [_Way(False, False, False)]
    if source.pending and source.dims:
        ways.append(_Way(True, False, False))
        if source.mesh.parts(source.idle_axes) > 1:
            ways.append(_Way(True, True, False))
        if (
            may_stage
            and len(source.pending) > 1
            and all(commute({kind}, dtype) for _, kind in source.pending)
        ):
            ways += [way._replace(staged=True) for way in ways]
    return tuple(ways)


def _distinct(layouts: Sequence[Layout]) -> tuple[list[Pending], list[int]]:
    found: dict[Pending, int] = {}
    rows = [found.setdefault(layout.essential.pending, len(found)) for layout in layouts]
    return list(found), rows


def _cuts(layouts: Sequence[Layout]) -> Bits:
    return np.array([bits.cuts_of(layout) for layout in layouts], np.uint64).T.copy()


def _guide(mesh: Mesh, other: Mesh, axes: Bits) -> Bits:
    """Axes of the other end's mesh, or none where they mean something else on this one."""
    return axes if mesh.shape == other.shape else np.zeros_like(axes)


def _place(shape: Shape, mesh: Mesh, cuts: Bits, inner: Bits, other: Mesh, other_cuts: Bits) -> Bits:
    """Add the cuts `inner` to the dimension that they divide best, and that suits the other end."""
    if not shape or not inner.any():
        return cuts
    if mesh.shape == other.shape:
        suits = bits.is_prefix(other_cuts, cuts)
    else:
        suits = bits.parts(other, other_cuts) > bits.parts(mesh, cuts)
    extents = largest_extents(tuple(max(n, 1) for n in shape), mesh, cuts)
    left = np.ceil(extents / bits.parts(mesh, inner)) / extents
    outer_first = 1 + 1e-9 * np.arange(len(shape)).reshape(-1, 1, 1)
    score = left * np.where(suits, outer_first, _DETOUR_PENALTY * outer_first)
    return bits.join(cuts, inner * (score == score.min(axis=0)))


class Routes:
    """Every route from some layouts on one mesh to some layouts on another, or on the same.

    The routes of source i start at row `firsts[i]`. Each move ends at `landing`, by one of `paths`: directly
    or, if there are two, in two levels. The prices have a first dimension for those.
    """

    def __init__(
        self, tensor: Tensor, sources: Sequence[Layout], targets: Sequence[Layout], cost: CostModel
    ) -> None:
        self._tensor, self._shape = tensor, nominal(tensor.shape)
        self._mesh = mesh = sources[0].mesh
        self._target_mesh, self._target = targets[0].mesh, _cuts(targets)[:, None, :]

        ways = [_ways(source, tensor.dtype, cost.topology is not None) for source in sources]
        counts = np.array(list(map(len, ways)))
        self.firsts = np.cumsum(counts) - counts
        scatters, slices_all, staged = np.array([way for each in ways for way in each]).T[:, :, None]
        source_kept, target_kept, self._padded, *reduced = self._terms(sources, targets).repeat(
            counts, axis=1
        )

        cuts, pending = _cuts(sources).repeat(counts, axis=1)[:, :, None], source_kept | sum(reduced)
        self.stages: list[Stage] = []
        spent = []
        for axes in reduced:
            fast = fast_axes(cost, mesh)[axes] * staged if staged.any() else None
            parts = [(scatters, axes)] if fast is None else [(staged, fast), (scatters, axes & ~fast)]
            for scatter, part in parts:
                cuts = self._cuts_after(cuts, part, part * scatter, pending, slices_all)
                pending = pending & ~part
                self.stages.append(Stage(scatter, part, cuts))
                spent.append(collective_price(cost, mesh, part, self._received(self.stages[-1])))
        self.landing = Ends(self._target_mesh, self._landing(cuts), target_kept)
        start = Ends(mesh, cuts, source_kept)
        paths = [[start, self.landing]]
        may_relay = cost.topology is not None and mesh == self._target_mesh and tensor.shape
        if may_relay and (stops := waypoints(tensor.shape, mesh, cuts, self.landing.cuts, cost)):
            paths.append([start, *(start._replace(cuts=stop) for stop in stops), self.landing])
        self.paths: list[list[Leg]] = []
        self.latency, self.transfer = totals = np.zeros((2, len(paths), *target_kept.shape))
        for at, path in enumerate(paths):
            prices, travels = zip(*(price_moves(tensor, *ends, cost) for ends in pairwise(path)))
            self.paths.append([Leg(end.cuts, flags) for end, flags in zip(path[1:], travels)])
            for price in (*prices, *spent):
                totals[0, at] += price.latency
                totals[1, at] += price.transfer

    def _terms(self, sources: Sequence[Layout], targets: Sequence[Layout]) -> Bits:
        """The fields of each pair's `Terms`, the sets to reduce filled up with empty ones."""
        (olds, rows), (news, columns) = _distinct(sources), _distinct(targets)
        meshes, dtype = (self._mesh.shape, self._target_mesh.shape), self._tensor.dtype
        may_pad = DYNAMIC not in self._tensor.shape  # or a rank could not tell from its part how far to pad
        table = [terms(old, new, *meshes, dtype, may_pad) for old in olds for new in news]
        depth = max(len(entry.reduced) for entry in table)
        flat = np.array(
            [(*entry[:3], *entry.reduced, *[0] * depth)[: 3 + depth] for entry in table], np.uint64
        )
        return flat.T.reshape(-1, len(olds), len(news)).take(rows, axis=1).take(columns, axis=2)

    def _cuts_after(self, cuts: Bits, axes: Bits, scattered: Bits, pending: Bits, slices_all: Flags) -> Bits:
        mesh, other = self._mesh, self._target_mesh
        real = np.uint64(bits.mask_of(axis for axis, n in enumerate(mesh.shape) if n > 1))
        idle = (real & ~(pending | bits.used(cuts))) * (axes != 0)
        cuts = bits.follow(cuts, _guide(mesh, other, self._target), idle | scattered)
        unused = ~bits.used(cuts)
        sliced = np.where(slices_all, idle, idle & _guide(mesh, other, self._padded))
        inner = bits.join(bits.in_mesh_order(sliced & unused), bits.in_mesh_order(scattered & unused))
        return _place(self._shape, mesh, cuts, inner, other, self._target)

    def _received(self, stage: Stage) -> Floats:
        """The bytes that a reduction brings the busiest rank."""
        elements: Floats = largest_extents(self._shape, self._mesh, stage.cuts).prod(axis=0)
        n = bits.look_up(bits.group_sizes(self._mesh.shape), stage.axes)
        size = elements * ITEM_SIZES[self._tensor.dtype]
        return np.where(stage.scatters, (n - 1) * size, ring_bytes(n, size))

    def _landing(self, held: Bits) -> Bits:
        """The target, split further along its new sums: what a rank will pad with zeros need not come."""
        if not self._padded.any():
            return self._target
        cuts = bits.follow(self._target, _guide(self._target_mesh, self._mesh, held), self._padded)
        rest = self._padded & ~bits.used(cuts)
        if self._mesh == self._target_mesh:
            rest *= ~bits.is_prefix(held, cuts).all(axis=0)
        return _place(self._shape, self._target_mesh, cuts, bits.in_mesh_order(rest), self._mesh, held)


_shared_routes = lru_cache(maxsize=512)(Routes)


def priced_routes(
    tensor: Tensor, sources: Sequence[Layout], targets: Sequence[Layout], cost: CostModel, fused: float = 1
) -> tuple[Routes, Floats]:
    """The routes and their seconds. A size that every split divides only scales the traffic."""
    unit = math.lcm(sources[0].mesh.size, targets[0].mesh.size)
    scales = [n // unit if n > 0 and n % unit == 0 else 1 for n in tensor.shape]
    least = Tensor(tuple(n // scale for n, scale in zip(tensor.shape, scales)), tensor.dtype)
    routes = _shared_routes(least, tuple(sources), tuple(targets), cost)
    return routes, routes.latency / fused + routes.transfer * float(math.prod(scales))


def is_empty(tensor: Tensor) -> bool:
    """Whether every rank knows its new shard without being told anything."""
    return 0 in tensor.shape and DYNAMIC not in tensor.shape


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


def cheapest(
    tensor: Tensor, sources: Sequence[Layout], targets: Sequence[Layout], cost: CostModel, fused: float
) -> Floats:
    """The seconds of the best route for each pair, or infinity where there is none."""
    seconds = np.zeros((len(sources), len(targets)))
    (olds, rows), (news, columns) = _distinct(sources), _distinct(targets)
    # A batch of sources with nothing pending skips most of the work.
    order = sorted(range(len(sources)), key=lambda at: len(olds[rows[at]]))
    step = max(1, _BATCH // len(targets))
    if not is_empty(tensor):
        for first in range(0, len(order), step):
            batch = order[first : first + step]
            routes, each = priced_routes(tensor, [sources[at] for at in batch], targets, cost, fused)
            seconds[batch] = np.minimum.reduceat(each.min(axis=0), routes.firsts)
    if sources[0].mesh != targets[0].mesh:
        old_samples, new_samples = dict(zip(rows, sources)), dict(zip(columns, targets))
        free = [[spreads(tensor, a, b) for b in new_samples.values()] for a in old_samples.values()]
        seconds[np.array(free)[np.ix_(rows, columns)]] = 0
    if any(refusal((), new, tensor.dtype) for new in news if new):
        refused = [[refusal(old, new, tensor.dtype) is not None for new in news] for old in olds]
        seconds[np.array(refused)[np.ix_(rows, columns)]] = np.inf
    return seconds
