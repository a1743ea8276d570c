"""Why a plan communicates: its collectives with their reasons, its ranks and its ops, all folded."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

from distir.graph.nodes import MICRO_BATCHES, OUTPUT_NAMES, Block, Node, Value, is_constant, leaves, made_by
from distir.layout import Layout, Mesh, Tensor
from distir.ops.analysis import call_of
from distir.ops.registry import lookup
from distir.planning.step import Step
from distir.planning.traffic import Route
from distir.support import paused_gc

from ..lower.rank import meshes_of
from ..plan import Plan
from ..plan.report import Load, traffic_of
from .causes import Causes, Site, op_name
from .folding import runs
from .history import History, Track
from .reasons import Judge, Reason, Sites
from .roles import Part, Roles
from .sightings import Ops, Sighting, Sightings, like, nested
from .trials import Alternative, Trials


class Move(NamedTuple):
    """What a collective does to one tensor, `times` over: a step of a reshard from `before` to `after`.

    `user` is the op that needs it, and `within` the branch or loop that it runs in. `trips` counts the
    micro-batches that repeat it. `received_bytes` is the most that any rank gets.
    """

    times: int
    trips: int
    tensor: Tensor
    name: Sites
    part: Part
    step: Step
    route: Route
    before: Layout
    after: Layout
    maker: Sites
    user: Sites
    within: Sites | None
    reasons: tuple[Reason, ...]
    alternative: Alternative | None
    received_bytes: int
    ops: tuple[Ops, ...]


class Share(NamedTuple):
    """One rank's part in some collectives."""

    collectives: int
    received_bytes: int
    sent_bytes: int
    seconds: float


class Collective(NamedTuple):
    """One entry: collectives that are alike, with a route for each stage that has them.

    `mesh` and `target_mesh` are those of the first route. `dearest` is the share of the rank on which they
    take longest, and `busiest` that of the plan's busiest rank, so those of all entries add up to the report.
    """

    kind: str
    mesh: Mesh
    axes: tuple[int, ...]
    target_mesh: Mesh
    routes: tuple[Route, ...]
    times: int
    fused: bool
    moves: tuple[Move, ...]
    dearest: Share
    busiest: Share
    nodes: tuple[Node, ...]


class Op(NamedTuple):
    """A row of the table of ops: like nodes, one from each layer, `depth` blocks deep, and their source."""

    nodes: list[Node]
    depth: int
    site: Sites


class Stretch(NamedTuple):
    """Consecutive ops, which are repeated `times` times."""

    times: int
    ops: list[Op]


class Held(NamedTuple):
    """Like tensors that a rank holds at its peak."""

    times: int
    name: Sites
    maker: Sites
    tensor: Tensor
    layout: Layout | None
    size: int


_Carriers = list[tuple[Node, list[Sighting]]]


class Explanation:
    """All that `distir explain` says of a plan."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        with paused_gc():
            self.causes, self.roles = Causes(plan), Roles(plan.propagated)
            self.sightings = Sightings(plan, self.causes, self.roles)
        self.busiest_rank = plan.busiest_rank
        layouts = {value.layout for value in made_by(plan.propagated.walk())}
        meshes = {layout.mesh for layout in layouts if layout} or meshes_of(plan.propagated)
        self.meshes: list[Mesh] = sorted(meshes, key=lambda mesh: (mesh.ids, mesh.shape))

    @cached_property
    def history(self) -> History:
        """Each rank's work, traffic, waiting and memory over time."""
        with paused_gc():
            return History(self.plan.timeline, self.sightings.parts)

    def tracks(self, most: int) -> list[Track]:
        """At most so many of the history's tracks, evenly spread, with the busiest and the fullest."""
        tracks = self.history.tracks
        kept = {self.history.of(rank) for rank in (self.busiest_rank, self.fullest_rank)}
        count = len(tracks) if len(tracks) <= most else most - len(kept)
        kept.update(tracks[at * (len(tracks) - 1) // max(count - 1, 1)] for at in range(count))
        return [track for track in tracks if track in kept]

    @cached_property
    def ranks(self) -> list[tuple[list[int], Load]]:
        """The ranks that have each load, the last to finish first."""
        alike = defaultdict[Load, list[int]](list)
        for rank, load in self.plan.loads.items():
            alike[load].append(rank)
        return [(alike[load], load) for load in sorted(alike, key=lambda x: (x.seconds, x), reverse=True)]

    @cached_property
    def fullest_rank(self) -> int:
        """The first rank with the highest peak."""
        timeline = self.plan.timeline
        return max(timeline.lanes, key=lambda lane: timeline.holdings(lane).peak).ranks[0]

    @cached_property
    def live_at_peak(self) -> list[Held]:
        """What the fullest rank holds at its peak, the largest first. Only one micro-batch's are listed."""
        timeline, sightings = self.plan.timeline, self.sightings
        lane = next(lane for lane in timeline.lanes if self.fullest_rank in lane.ranks)
        alike = defaultdict[Hashable, list[tuple[Site, Site, Value, int]]](list)
        for value, _, size, _, _ in timeline.holdings(lane).live_at_peak():
            sites = sightings.name(value), sightings.maker(value)
            alike[*like(sites), *_types([value])].append((*sites, value, size))
        found = []
        for names, makers, (value, *_), sizes in (zip(*each) for each in alike.values()):
            found.append(
                Held(len(sizes), Sites.of(names), Sites.of(makers), value.type, value.layout, sum(sizes))
            )
        return sorted(found, key=lambda held: -held.size)

    @cached_property
    def fallbacks(self) -> list[tuple[int, Sites]]:
        """Each op without a rule, and how often it is used so."""
        alike = defaultdict[str, list[Site]](list)
        for node in self.plan.propagated.walk():
            if self.causes.lacks_rule(node):
                alike[node.name].append(Site(op_name(node), "", node.location))
        return [(len(sites), Sites.of(sites)) for _, sites in sorted(alike.items())]

    @cached_property
    def stretches(self) -> list[Stretch]:
        """The propagated program without its constants and outputs, each run of layers given once."""
        rows = [
            (node, len(outer), self.causes.site(node))
            for node, outer in nested(self.plan.propagated)
            if not _is_noise(node)
        ]
        keys = [
            (node.name, depth, *like((site,)), *_types(node.operands), None, *_types(node.results))
            for node, depth, site in rows
        ]

        def op(first: int, stop: int, period: int) -> Op:
            nodes, depths, sites = zip(*rows[first:stop:period])
            return Op(list(nodes), depths[0], Sites.of(sites))

        return [
            Stretch(times, [op(at, start + period * times, period) for at in range(start, start + period)])
            for start, period, times in runs(keys)
        ]

    @cached_property
    def collectives(self) -> list[Collective]:
        """The dearest first. Fused collectives of one kind and group count as alike, whatever they carry."""
        with paused_gc():
            alike = defaultdict[Hashable, _Carriers](list)
            for node, carried in self.sightings.collectives():
                alike[carried[0].carrier if carried[1:] else carried[0].likeness].append((node, carried))
            everything = [sighting for each in alike.values() for _, carried in each for sighting in carried]
            changes = [change for sighting in everything for change in sighting.changes.values()]
            judge = Judge(self.causes, Trials(self.plan, changes))
            priced = [(carriers, self._shares(carriers)) for carriers in alike.values()]
            priced.sort(key=lambda each: -each[1][0].seconds)
            return [_collective(carriers, *shares, judge) for carriers, shares in priced]

    def _shares(self, carriers: _Carriers) -> tuple[Share, Share]:
        """The shares of the rank on which some collectives take longest, and of the busiest."""
        ranks, priced = self.plan.ranks, self.plan.timeline.meter.priced
        loops = [
            Node(MICRO_BATCHES, [], [], {"trips": carried[0].trips}, blocks=[Block([priced(node)])])
            for node, carried in carriers
        ]
        shares = traffic_of(Block(loops), ranks, self.plan.cost)
        dearest = max(shares, key=lambda share: (share[-1], share))
        return Share(*dearest), Share(*shares[ranks.index(self.busiest_rank)])


def _types(slots: Sequence[Value | list[Value] | None]) -> list[Hashable]:
    return [(value.shape, value.dtype, value.layout) for value in leaves(slots)]


def _is_noise(node: Node) -> bool:
    """Whether a node only names a result, or makes a tensor that costs nothing, such as an empty one."""
    if is_constant(node) or node.name in OUTPUT_NAMES:
        return True
    entry = lookup(node.name)
    return bool(entry and entry.rematerialized and entry.is_rematerialized(call_of(node)))


def _collective(carriers: _Carriers, dearest: Share, busiest: Share, judge: Judge) -> Collective:
    alike = defaultdict[Hashable, list[Sighting]](list)
    for _, carried in carriers:
        for sighting in carried:
            alike[sighting.likeness].append(sighting)
    sized = sorted(((_received(each), each) for each in alike.values()), key=lambda pair: -pair[0])
    firsts = [carried[0] for _, carried in carriers]
    routes = sorted({first.route: None for first in firsts}, key=lambda route: route.mesh.ids)
    return Collective(
        firsts[0].step.kind,
        routes[0].mesh,
        routes[0].axes,
        routes[0].target or routes[0].mesh,
        tuple(routes),
        sum(first.trips for first in firsts),
        any(carried[1:] for _, carried in carriers),
        tuple(_move(each, size, judge) for size, each in sized),
        dearest,
        busiest,
        tuple(node for node, _ in carriers),
    )


def _received(alike: Sequence[Sighting]) -> int:
    by_mesh = Counter[Mesh]()
    for sighting in alike:
        by_mesh[sighting.step.target.mesh] += sighting.received_bytes
    return max(by_mesh.values())


def _move(alike: Sequence[Sighting], received_bytes: int, judge: Judge) -> Move:
    first, reasons = alike[0], judge.reasons(alike)
    trips = Counter[Node]()
    for sighting in {(each.ops.mover, each.trips): each for each in alike}.values():
        trips[sighting.ops.mover] += sighting.trips
    return Move(
        sum(sighting.trips for sighting in alike),
        max(trips.values()),
        first.tensor,
        Sites.of([sighting.name for sighting in alike]),
        first.part,
        first.step,
        first.route,
        first.before,
        first.after,
        Sites.of([sighting.maker for sighting in alike]),
        Sites.of([sighting.user for sighting in alike]),
        Sites.of([sighting.within for sighting in alike]) if first.within.op else None,
        reasons,
        judge.alternative(alike, reasons),
        received_bytes,
        tuple(sighting.ops for sighting in alike),
    )
