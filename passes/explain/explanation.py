"""Why a plan communicates: its collectives with their reasons, its ranks and its ops, all folded."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from distir.errors import Location
from distir.graph.nodes import RESHARD, STEP, Block, Node, Value, is_constant, leaves
from distir.layout import Layout, Mesh, Partial, Placement, Replicate, Tensor
from distir.planning.step import LOCAL_KINDS, Step
from distir.planning.traffic import Route, step_traffic
from distir.support import paused_gc

from ..box import layout_of, steps_of
from ..lower.rank import meshes_of
from ..plan import Plan
from ..plan.report import Load, traffic_of
from ..splices import SplitSplice, split_splice
from ..usual_sizes import as_priced
from .causes import Cause, CauseKind, Causes, Site
from .folding import glob, runs, stem

SPLICE = "splice"
"""The kind of a collective that brings each rank the rows that it lacks."""


class Sites(NamedTuple):
    """One op in every layer that has it. `name` has a star for each number that varies."""

    op: str
    name: str
    locations: tuple[Location, ...]

    @classmethod
    def of(cls, sites: Sequence[Site]) -> "Sites":
        locations = sorted({site.location for site in sites if site.location})
        return cls(sites[0].op, glob(site.name for site in sites), tuple(locations))


class Reason(NamedTuple):
    """Why a tensor lies as it does "before" or "after" a reshard: along `axes`, or with none, on its mesh.

    `site` binds `layout`. `through` is an op that therefore needs the tensor whole. The side "here"
    says why the reshard does not come later.
    """

    side: str
    axes: tuple[int, ...]
    force: CauseKind
    site: Sites
    layout: Layout | None
    through: Sites | None


class Move(NamedTuple):
    """What a collective does to one tensor, `times` over: a step of a reshard from `before` to `after`.

    `user` is the op that needs it, and `within` the branch or loop that it runs in.
    """

    times: int
    tensor: Tensor
    step: Step
    before: Layout
    after: Layout
    maker: Sites
    user: Sites
    within: Sites | None
    reasons: tuple[Reason, ...]
    received_bytes: int


class Share(NamedTuple):
    """One rank's part in some collectives."""

    collectives: int
    received_bytes: int
    sent_bytes: int
    seconds: float


class Collective(NamedTuple):
    """Collectives that are alike. `dearest` is of the rank that they hold up longest.

    The `busiest` shares of all collectives add up to the plan's report.
    """

    kind: str
    mesh: Mesh
    axes: tuple[int, ...]
    target_mesh: Mesh
    times: int
    fused: bool
    moves: tuple[Move, ...]
    dearest: Share
    busiest: Share


class Op(NamedTuple):
    """A node of the propagated program, `depth` blocks deep, and the source op that it stems from."""

    node: Node
    depth: int
    site: Sites


class Stretch(NamedTuple):
    """Consecutive ops, which come `times` over."""

    times: int
    ops: list[Op]


class _Why(NamedTuple):
    side: str
    axes: tuple[int, ...]
    cause: Cause


class _Occurrence(NamedTuple):
    """One tensor in one collective."""

    tensor: Tensor
    step: Step
    before: Layout
    after: Layout
    maker: Site
    user: Site
    within: Site
    whys: list[_Why]
    spliced: SplitSplice | None = None
    """Where ranks pass each other rows of the tensor, and its layout stays."""

    @property
    def axes(self) -> tuple[int, ...]:
        """The mesh axes along which it travels."""
        return tuple(sorted(self.spliced.axes)) if self.spliced else Route.of(self.step).axes

    @property
    def received_bytes(self) -> int:
        traffic = self.spliced.traffic() if self.spliced else step_traffic(self.step, self.tensor)
        return int(traffic.received.max())

    @property
    def likeness(self) -> Hashable:
        whys = [(*why[:2], why.cause.force, why.cause.layout, *_like(why.cause)) for why in self.whys]
        return *self[:4], self.spliced, *_like(self), *whys


def _like(fields: tuple[object, ...]) -> list[Hashable]:
    return [(site.op, stem(site.name)) for site in fields if isinstance(site, Site)]


class Explanation:
    """All that `distir explain` says of a plan."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        with paused_gc():
            self._causes = Causes(plan)
        self.busiest_rank = plan.busiest_rank
        self.meshes: list[Mesh] = sorted(meshes_of(plan.propagated), key=lambda mesh: mesh.ids)

    @cached_property
    def ranks(self) -> list[tuple[list[int], Load]]:
        """The ranks that have each load, the busiest first."""
        alike = defaultdict[Load, list[int]](list)
        for rank, load in self.plan.loads.items():
            alike[load].append(rank)
        return [(alike[load], load) for load in sorted(alike, key=lambda x: (x.seconds, x), reverse=True)]

    @cached_property
    def fallbacks(self) -> list[tuple[int, Sites]]:
        """Each op without a rule, and how often it is used so."""
        alike = defaultdict[str, list[Site]](list)
        for node in self.plan.propagated.walk():
            if self._causes.lacks_rule(node):
                alike[node.name].append(Site(node.name, "", node.location))
        return [(len(sites), Sites.of(sites)) for _, sites in sorted(alike.items())]

    @cached_property
    def stretches(self) -> list[Stretch]:
        """The propagated program without its small constants, each run of layers given once."""
        rows = [
            (node, len(outer), self._causes.site(node))
            for node, outer in _nested(self.plan.propagated)
            if not is_constant(node)
        ]
        keys = [
            (node.name, depth, *_like((site,)), *_types(node.operands), None, *_types(node.results))
            for node, depth, site in rows
        ]
        return [
            Stretch(
                times,
                [
                    Op(
                        *rows[at][:2],
                        Sites.of([row[2] for row in rows[at : start + period * times : period]]),
                    )
                    for at in range(start, start + period)
                ],
            )
            for start, period, times in runs(keys)
        ]

    @cached_property
    def collectives(self) -> list[Collective]:
        """The dearest first. Fused collectives of one kind and group count as alike, whatever they carry."""
        nodes, occurrences = (
            defaultdict[Hashable, list[Node]](list),
            defaultdict[Hashable, list[_Occurrence]](list),
        )
        with paused_gc():
            for node, carried in _ReshardIndex(self.plan, self._causes).collectives():
                first = carried[0]
                shared = first.step.kind, first.step.source.mesh, first.axes, first.within.op
                key = shared if carried[1:] else first.likeness
                nodes[key].append(node)
                occurrences[key] += carried
            found = [self._collective(nodes[key], occurrences[key]) for key in nodes]
        return sorted(found, key=lambda collective: -collective.dearest.seconds)

    def _collective(self, nodes: list[Node], occurrences: list[_Occurrence]) -> Collective:
        alike = defaultdict[Hashable, list[_Occurrence]](list)
        for occurrence in occurrences:
            alike[occurrence.likeness].append(occurrence)
        moves = sorted(map(_move, alike.values()), key=lambda move: -move.received_bytes)
        ranks, step = self.plan.ranks, occurrences[0].step
        shares = traffic_of(Block(nodes), ranks, self.plan.cost)
        return Collective(
            step.kind,
            step.source.mesh,
            occurrences[0].axes,
            step.target.mesh,
            len(nodes),
            len(occurrences) > len(nodes),
            tuple(moves),
            Share(*max(shares, key=lambda share: (share[-1], share))),
            Share(*shares[ranks.index(self.busiest_rank)]),
        )


def _types(slots: Sequence[Value | list[Value] | None]) -> list[Hashable]:
    return [(value.shape, value.dtype, value.layout) for value in leaves(slots)]


def _nested(block: Block, outer: tuple[Node, ...] = ()) -> Iterator[tuple[Node, tuple[Node, ...]]]:
    for node in block.nodes:
        yield node, outer
        for inner in node.blocks:
            yield from _nested(inner, (*outer, node))


def _move(alike: list[_Occurrence]) -> Move:
    first, reasons = alike[0], []
    for whys in zip(*(occurrence.whys for occurrence in alike)):
        side, axes, cause = whys[0]
        through = Sites.of([why.cause.through for why in whys]) if cause.through.op else None
        site = Sites.of([why.cause.site for why in whys])
        reasons.append(Reason(side, axes, cause.force, site, cause.layout, through))
    return Move(
        len(alike),
        first.tensor,
        first.step,
        first.before,
        first.after,
        Sites.of([occurrence.maker for occurrence in alike]),
        Sites.of([occurrence.user for occurrence in alike]),
        Sites.of([occurrence.within for occurrence in alike]) if first.within.op else None,
        tuple(reasons),
        len(alike) * first.received_bytes,
    )


class _ReshardIndex:
    """Ties each tensor of each collective to the reshard that it is a step of, and that to its causes."""

    def __init__(self, plan: Plan, causes: Causes) -> None:
        self.boxed, self.priced, self.causes = plan.boxed, as_priced(plan.boxed), causes
        self.maker: dict[Value, Node] = {}
        self.first_user: dict[Value, Node] = {}
        self.reshard: dict[Value, Node] = {}
        for node in plan.propagated.walk():
            for value in leaves(node.operands):
                self.first_user.setdefault(value, node)
            for value in leaves([*node.results, *(block.args for block in node.blocks)]):
                self.maker[value] = node
                if node.name == RESHARD:
                    self.reshard[value], self.maker[value] = node, self.maker[leaves(node.operands)[0]]
        for node in reversed([node for node in self.boxed.walk() if node.name == STEP]):
            for operand, result in zip(leaves(node.operands), leaves(node.results)):
                self.reshard.setdefault(operand, self.reshard[result])

    def collectives(self) -> Iterator[tuple[Node, list[_Occurrence]]]:
        for (node, outer), priced in zip(_nested(self.boxed), self.priced.walk()):
            if node.name == STEP and node.attrs["kind"] not in LOCAL_KINDS:
                within = self.causes.site(outer[-1]) if outer else Site()
                carried = zip(steps_of(priced), leaves(node.results))
                yield (
                    priced,
                    [self._sighting(*moved, self.reshard[value], within) for moved, value in carried],
                )
            elif (spliced := split_splice(node)) and spliced.communicates:
                within = self.causes.site(outer[-1]) if outer else Site()
                yield node, [self._halo(node, spliced, within)]

    def _halo(self, node: Node, spliced: SplitSplice, within: Site) -> _Occurrence:
        value, site = max(leaves(node.operands), key=lambda each: each.shape[spliced.dim]), self.causes.site
        layout, tensor = layout_of(value, node), Tensor(value.shape, value.dtype)
        whys = [_Why("before", (axis,), self.causes.of_placement(value, axis)) for axis in spliced.axes]
        whys.append(_Why("after", spliced.axes, Cause(CauseKind.ROWS, site(node))))
        step = Step(SPLICE, layout, layout)
        return _Occurrence(
            tensor, step, layout, layout, site(self.maker[value]), site(node), within, whys, spliced
        )

    def _sighting(self, step: Step, tensor: Tensor, reshard: Node, within: Site) -> _Occurrence:
        (old,), (new,), site = leaves(reshard.operands), leaves(reshard.results), self.causes.site
        user = site(reshard if reshard.origin else self.first_user.get(new, reshard))
        axes_of = defaultdict[tuple[str, Cause], tuple[int, ...]](tuple)
        for side, axes, cause in self._whys(step, reshard, old, new):
            axes_of[side, cause] += axes
        whys = [_Why(side, axes, cause) for (side, cause), axes in axes_of.items()]
        whys.sort(key=lambda why: why.side == "here")
        ends = layout_of(old, reshard), layout_of(new, reshard)
        return _Occurrence(tensor, step, *ends, site(self.maker[old]), user, within, whys)

    def _whys(self, step: Step, reshard: Node, old: Value, new: Value) -> Iterator[_Why]:
        causes, before, after = self.causes, layout_of(old, reshard), layout_of(new, reshard)
        crosses, was = before.mesh != after.mesh, before.placements
        split = [axis for axis, placement in enumerate(was) if not isinstance(placement, Replicate)]
        travelled = Route.of(step).axes if step.source.mesh == before.mesh else ()
        if crosses:
            axes = [axis for axis in split if axis in travelled]
        else:
            # A detour, such as a slice that is gathered again, serves the axes that really change.
            changed = [axis for axis in split if _role(before, axis) != _role(after, axis)]
            axes = [axis for axis in changed if axis in travelled] or changed
        for axis in axes:
            yield _Why("before", (axis,), causes.of_placement(old, axis))
        if crosses:
            yield from [] if axes else [_Why("before", (), causes.of_mesh(old))]
            yield _Why("after", (), causes.of_mesh(new))
            return
        user = self.first_user.get(new)
        for axis in axes:
            cause = causes.of_placement(new, axis)
            if cause.force is CauseKind.FREE_OUTPUT and not isinstance(was[axis], Partial):
                cause = Cause(CauseKind.SEARCH)
            yield _Why("after", (axis,), cause)
            # Where a user's own reshard comes first, the op after it had no say.
            if user and user.origin is reshard.origin:
                timing = causes.of_timing(user, new, was[axis], before.mesh.shape[axis])
                if timing and {timing.force, cause.force} != {CauseKind.SEARCH}:
                    yield _Why("here", (axis,), timing)


def _role(layout: Layout, axis: int) -> tuple[Placement, list[tuple[int, ...]]]:
    """An axis's placement, and the axes that cut its dimension before it does."""
    return layout.placements[axis], [axes[: axes.index(axis)] for axes in layout.dims if axis in axes]
