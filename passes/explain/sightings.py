"""Finds the reshard behind each tensor that a collective of the schedule carries, and its causes."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from distir.graph.nodes import (
    ACCUMULATE,
    ASYNC,
    COLLECT,
    MICRO_BATCH,
    MICRO_BATCHES,
    RESHARD,
    STEP,
    Block,
    Node,
    Value,
    leaves,
    lineage,
    uses,
)
from distir.layout import Layout, Partial, Replicate, Tensor
from distir.planning.step import LOCAL_KINDS, Step
from distir.planning.traffic import Route, step_traffic

from ..box import layout_of, steps_of
from ..names import stem
from ..plan import Plan
from ..splices import SplitSplice, split_splice
from .causes import Cause, CauseKind, Causes, Site
from .roles import Part, Roles
from .trials import Change, changed

SPLICE = "splice"
"""The kind of a collective that brings each rank the rows that it lacks."""


class Why(NamedTuple):
    """The nearest cause of one side of a reshard.

    It `is_direct` if it fixes the moved tensor itself, and no other use needs that layout too.
    """

    side: str
    axes: tuple[int, ...]
    cause: Cause
    is_direct: bool = False


class Ops(NamedTuple):
    """The nodes of the propagated program that make a tensor, move it and need it."""

    maker: Node
    mover: Node
    user: Node


class Sighting(NamedTuple):
    """One tensor in one collective, which runs `trips` times."""

    tensor: Tensor
    step: Step
    before: Layout
    after: Layout
    name: Site
    maker: Site
    user: Site
    within: Site
    whys: list[Why]
    ops: Ops
    changes: dict[int, Change]
    part: Part = Part.FORWARD
    trips: int = 1
    spliced: SplitSplice | None = None
    """Set for a halo exchange, in which ranks pass each other rows and the layout stays."""

    @property
    def route(self) -> Route:
        return (
            Route(self.before.mesh, tuple(sorted(self.spliced.axes))) if self.spliced else Route.of(self.step)
        )

    @property
    def received_bytes(self) -> int:
        traffic = self.spliced.traffic() if self.spliced else step_traffic(self.step, self.tensor)
        return int(traffic.received.max()) * self.trips

    @property
    def carrier(self) -> Hashable:
        """A key that is equal for collectives of one kind and group, on whichever stage they run."""
        (kind, source, target), route = self.step, self.route
        return kind, source.mesh.shape, route.axes, route.target and target.mesh.shape, self.within.op

    @property
    def likeness(self) -> Hashable:
        """A key that is equal for tensors that move alike and for one reason, in whichever layer they are."""
        layouts = list(map(_outline, (*self.step[1:], self.before, self.after)))
        whys = [(*why[:2], why.cause.kind, _outline(why.cause.layout), *like(why.cause)) for why in self.whys]
        splice = self.spliced and self.spliced[:-1]
        return self.carrier, self.tensor, self.part, self.trips > 1, splice, *layouts, *like(self), *whys


def like(fields: tuple[object, ...]) -> list[Hashable]:
    """The sites among some fields, without their places and the numbers in their names."""
    return [(site.op, stem(site.name)) for site in fields if isinstance(site, Site)]


def _outline(layout: Layout | None) -> Hashable:
    return layout and (layout.mesh.shape, layout.dims, layout.pending)


def nested(block: Block, outer: tuple[Node, ...] = ()) -> Iterator[tuple[Node, tuple[Node, ...]]]:
    """Each node, with those around it."""
    for node in block.nodes:
        yield node, outer
        for inner in node.blocks:
            yield from nested(inner, (*outer, node))


class Sightings:
    """Says what the nodes and values of the scheduled program stand for in the propagated one."""

    def __init__(self, plan: Plan, causes: Causes, roles: Roles) -> None:
        self._timeline, self._causes, self._roles = plan.timeline, causes, roles
        self._originals = plan.timeline.meter.originals
        self._searched = {v: node for node in plan.searched.walk() for v in leaves(node.results)}
        self._results = {node.origin: v for v, node in reversed(self._searched.items()) if node.origin}
        self._maker: dict[Value, Node] = {}
        self._users = defaultdict[Value, list[Node]](list)
        self._reshard: dict[Value, Node] = {}
        for outer in plan.propagated.nodes:
            for node in Block([outer]).walk():
                self._note(node)
            if outer.name == MICRO_BATCHES:
                self._maker.update(
                    zip(leaves(outer.results), map(self._maker.__getitem__, outer.blocks[0].yields))
                )
        for node in reversed([node for node in plan.boxed.walk() if node.name == STEP]):
            for operand, result in zip(leaves(node.operands), leaves(node.results)):
                if operand not in self._maker:
                    self._reshard[operand] = self._reshard[result]
        self.parts = self._parts()
        """The part of the step that each node of the schedule serves."""

    def name(self, value: Value) -> Site:
        """What a value of the schedule is called."""
        return self._roles.name(self._propagated(value))

    def maker(self, value: Value) -> Site:
        """The source op that makes the elements of a value of the schedule."""
        maker = self._maker.get(self._propagated(value))
        return self._causes.site(maker) if maker else Site()

    def collectives(self) -> Iterator[tuple[Node, list[Sighting]]]:
        """Each collective of the schedule, with the tensors that it carries."""
        priced = self._timeline.meter.priced
        for phase in self._timeline.phases:
            for node, outer in nested(Block(list(phase.nodes()))):
                results = list(map(self._original, leaves(node.results)))
                if node.name == STEP and node.attrs["kind"] not in LOCAL_KINDS:
                    moved = zip(steps_of(priced(node)), results)
                    carried = [self._of_step(*pair, self._reshard[value]) for pair, value in moved]
                elif split_splice(node) and (spliced := split_splice(priced(node))) and spliced.communicates:
                    carried = [self._of_halo(self._maker[results[0]], spliced)]
                else:
                    continue
                within, part = self._causes.site(outer[-1]) if outer else Site(), self.parts[node]
                parts = [part if part is Part.RECOMPUTED else self._part(value) or part for value in results]
                trips = phase.trips or 1
                yield (
                    node,
                    [
                        each._replace(within=within, part=own, trips=trips)
                        for each, own in zip(carried, parts)
                    ],
                )

    def _part(self, value: Value) -> Part | None:
        return self._roles.parts.get(self._propagated(value))

    def _propagated(self, value: Value) -> Value:
        """The value that a copy stands for, or that a step on the way leads to."""
        value = self._original(value)
        return leaves(self._reshard[value].results)[0] if value in self._reshard else value

    def _note(self, node: Node) -> None:
        operands = leaves(node.operands)
        for value in operands:
            self._users[value].append(node)
        only_passes = node.name in (RESHARD, MICRO_BATCH, ACCUMULATE, COLLECT)
        for value in leaves([*node.results, *(block.args for block in node.blocks)]):
            self._maker[value] = self._maker[operands[0]] if only_passes else node
            if node.name == RESHARD:
                self._reshard[value] = node

    def _original(self, value: Value) -> Value:
        return self._originals.get(value, value)

    def _parts(self) -> dict[Node, Part]:
        """Each node's part. One that reads no data, such as a weight's gather, takes its first user's."""
        parts, wanted = dict[Node, Part](), dict[Value, Part]()
        nodes = Block([node for phase in self._timeline.phases for node in phase.nodes()]).walk()
        for node in reversed(list(nodes)):
            results = leaves(node.results)
            own = max(filter(None, map(self._part, results)), key=list(Part).index, default=None)
            served = next(filter(None, map(wanted.get, results)), None)
            if node.attrs.get(ASYNC):  # its results are copies of those of its wait
                own = served
            elif own is Part.FORWARD and not self._originals.keys().isdisjoint(results):
                own = Part.RECOMPUTED
            parts[node] = own or served or Part.FORWARD
            wanted.update(dict.fromkeys(uses(node), parts[node]))
        return parts

    def _of_halo(self, node: Node, spliced: SplitSplice) -> Sighting:
        value, site = max(leaves(node.operands), key=lambda each: each.shape[spliced.dim]), self._causes.site
        layout, tensor = layout_of(value, node), value.type
        whys = [self._why("before", axis, value) for axis in spliced.axes]
        whys.append(Why("after", spliced.axes, Cause(CauseKind.ROWS, site(node))))
        ops, result = Ops(self._maker[value], node, node), self._results.get(node.origin)
        changes = {axis: Change(result, axis, None) for axis in spliced.axes if result}
        sites = self._roles.name(value), site(ops.maker), site(node), Site()
        step = Step(SPLICE, layout, layout)
        return Sighting(tensor, step, layout, layout, *sites, whys, ops, changes, spliced=spliced)

    def _of_step(self, step: Step, tensor: Tensor, reshard: Node) -> Sighting:
        (old,), (new,), site = leaves(reshard.operands), leaves(reshard.results), self._causes.site
        before, after = layout_of(old, reshard), layout_of(new, reshard)
        users = self._users[new]
        user = next((each for each in users if each.origin is reshard.origin), reshard)
        ops = Ops(self._maker[old], reshard, user if reshard.origin or not users else users[0])
        if before.mesh == after.mesh:
            axes = _changing_axes(step, before, after)
            whys = self._whys(axes, reshard, old, new)
        else:
            axes = []
            whys = [Why("before", (), self._causes.of_mesh(old)), Why("after", (), self._causes.of_mesh(new))]
        source = next((value for value in lineage(new) if value in self._searched), None)
        value = source or self._results.get(reshard.origin)
        changes = {
            axis: Change(value, axis, changed(before, after, axis) if source else None)
            for axis in axes
            if value
        }
        sites = self._roles.name(new), site(ops.maker), site(ops.user), Site()
        return Sighting(tensor, step, before, after, *sites, whys, ops, changes)

    def _why(self, side: str, axis: int, value: Value) -> Why:
        cause = self._causes.of_placement(value, axis)
        is_alone = side == "before" or len(self._users[value]) <= 1
        return Why(side, (axis,), cause, cause.value is value and is_alone and not cause.through.op)

    def _whys(self, axes: list[int], reshard: Node, old: Value, new: Value) -> list[Why]:
        before, user = layout_of(old, reshard), next(iter(self._users[new]), None)
        whys, timings = [self._why("before", axis, old) for axis in axes], []
        for axis in axes:
            why, earlier = self._why("after", axis, new), before.placements[axis]
            if why.cause.kind is CauseKind.FREE_OUTPUT and not isinstance(earlier, Partial):
                why = Why("after", (axis,), Cause(CauseKind.SEARCH))
            whys.append(why)
            # Where a user's own reshard comes first, the op after it had no say.
            if user and user.origin is reshard.origin:
                timing = self._causes.of_timing(user, new, earlier, before.mesh.shape[axis])
                timings += [Why("here", (axis,), timing)] if timing else []
        return whys + timings


def _changing_axes(step: Step, before: Layout, after: Layout) -> list[int]:
    """The axes whose change of placement a step serves.

    A step of a detour, such as the gather of a slice, travels along other axes than those that change.
    """
    travelled = Route.of(step).axes if step.source.mesh == before.mesh else ()
    split = [axis for axis, placement in enumerate(before.placements) if not isinstance(placement, Replicate)]
    changing = [axis for axis in split if changed(before, after, axis)]
    return [axis for axis in changing if axis in travelled] or changing
