"""Tests a reason by searching again without it, and prices the plan that avoids a change of layout."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from itertools import chain
from typing import NamedTuple

from distir.errors import CompileError
from distir.graph.nodes import Value, port
from distir.layout import Layout, Partial, Placement, Shard
from distir.planning.factors import Split
from distir.planning.search import Changes, Edge, Search

from ..flow import Flow
from ..lower.rank import meshes_of
from ..options import Options
from ..plan import Plan
from ..plan.report import Report
from ..propagate.search import Planner

EFFORT = 40_000
"""How many nodes may be searched, over all trials."""
MOST_TRIALS = 40
AXIS_FACTOR = 3
"""How many times dearer a search is for each mesh axis beyond two."""
PRICING = 3
"""How many searches it is worth to schedule and time a plan."""

_Solution = Sequence[Split]


class Change(NamedTuple):
    """What a reshard does along one axis to a value of the searched program.

    For a reshard within an expanded op, `value` is a result of that op and there are no `placements`.
    """

    value: Value
    axis: int
    placements: tuple[Placement, Placement] | None


class Alternative(NamedTuple):
    """The best plan found that, along `axis`, avoids reducing some `tensors` or else gathering them."""

    tensors: str
    axis: int
    is_reduction: bool
    report: Report


class Trials:
    """Searches again with one thing changed, while `EFFORT` lasts. Each answer is None if it is not known."""

    def __init__(self, plan: Plan, changes: Iterable[Change]) -> None:
        """`changes` are those of the plan, which a search with nothing changed should make again."""
        self._plan, self._changes = plan, changes
        axes = max(sum(n > 1 for n in mesh.shape) for mesh in meshes_of(plan.propagated))
        allowed = min(MOST_TRIALS, EFFORT // len(plan.searched.nodes)) // AXIS_FACTOR ** max(axes - 2, 0)
        self._left = allowed if plan.options else 0
        self._solved: dict[Hashable, _Solution] = {}
        self._reports: dict[tuple[Split, ...], Report] = {}

    def lifting_removes(self, bound: Iterable[Value], changes: Sequence[Change]) -> bool | None:
        """Whether most of the `changes` go when the search is free to lay out the `bound` values."""
        if not self._are_repeated(changes):
            return None
        problem, values = self._planner.sharding.problem, self._followers.union(bound)
        ends = {at for value in values for edge in self._edges_of[value] for at in _ends(problem.edges[edge])}
        # A variable without factors has no choice: it is what fixes a layout.
        lifted = frozenset(at for at in ends if not problem.choosers[at].factors.sizes)
        edges = [
            edge if lifted.isdisjoint(_ends(edge)) else edge._replace(repeats=0) for edge in problem.edges
        ]
        solution = self._solve(lifted, edges)
        return None if solution is None else not self._are_made(changes, solution, edges)

    def alternative(self, changes: Sequence[Change], spares_ends: bool) -> Alternative | None:
        """The best plan that avoids such changes to all tensors of their kind, if it is rid of these.

        With `spares_ends`, it may still make them where a layout is fixed, as at an output.
        """
        value, axis, placements = changes[0]
        if placements is None or not self._are_repeated(changes):
            return None
        sharding, kind = self._planner.sharding, self._kind_of(value)
        is_sum = isinstance(placements[0], Partial)
        shunned, choosers = _leaving(axis, is_sum), sharding.problem.choosers
        edges = [
            edge._replace(shunned=shunned)
            if self._kind_of(each) == kind and (choosers[edge.consumer].factors.sizes or not spares_ends)
            else edge
            for edge, each in zip(sharding.problem.edges, sharding.edge_values)
        ]
        solution = self._solve((kind, shunned, spares_ends), edges)
        if solution is None or self._are_made(changes, solution, edges):
            return None
        if (key := tuple(solution)) not in self._reports and self._left >= PRICING:
            self._left -= PRICING
            with suppress(CompileError):  # `strict` or the stages may refuse it
                plan = self._planner.planned(key).with_settings(self._plan.propagated.settings)
                self._reports[key] = plan.report
        report = self._reports.get(key)
        return Alternative(kind, axis, is_sum, report) if report else None

    @cached_property
    def _options(self) -> Options:
        assert self._plan.options is not None
        return self._plan.options

    @cached_property
    def _planner(self) -> Planner:
        """The plan's own search, with the inputs that `auto` laid out held as they are."""
        program, options, chosen = self._plan.searched, self._options, self._plan.propagated.inputs()
        held = {}
        for name, node in program.inputs().items() if options.auto else ():
            if layout := port(chosen[name]).layout:
                mesh = options.pipeline.meshes[0] if options.pipeline else layout.mesh
                held[port(node)] = Layout(mesh, layout.dims, layout.pending)
        return Planner(program, options, held)

    @cached_property
    def _baseline(self) -> tuple[Search, _Solution]:
        """Of the plain search and those that bet on fusion, the one whose result is nearer the plan."""
        problem, changes = self._planner.sharding.problem, list(self._changes)
        found = []
        for search in chain([self._planner.search], self._planner.bets()):
            solution, self._left = search.solve(), self._left - 1
            missed = sum(not self._is_made(change, solution, solution, problem.edges) for change in changes)
            found.append((missed, search, solution))
            if not missed or self._left <= 1:
                break
        return min(found, key=lambda each: each[0])[1:]

    def _are_repeated(self, changes: Sequence[Change]) -> bool:
        """Whether the baseline makes these changes too. It may not, if the plan put a price on memory."""
        if not changes or (self._left < 2 and not self._solved):
            return False
        return self._are_made(changes, self._baseline[1], self._planner.sharding.problem.edges)

    def _solve(self, key: Hashable, edges: list[Edge]) -> _Solution | None:
        if key not in self._solved and self._left > 0:
            search, self._left = self._baseline[0], self._left - 1
            search.problem = replace(search.problem, edges=edges)  # its tables of costs serve again
            self._solved[key] = search.solve()
        return self._solved.get(key)

    def _are_made(self, changes: Sequence[Change], solution: _Solution, edges: Sequence[Edge]) -> bool:
        """Whether a solution makes most of some changes."""
        made = sum(self._is_made(each, solution, self._baseline[1], edges) for each in changes)
        return made > len(changes) / 2

    def _is_made(
        self, change: Change, solution: _Solution, baseline: _Solution, edges: Sequence[Edge]
    ) -> bool:
        (value, axis, placements), choosers = change, self._planner.sharding.problem.choosers
        own = [edges[at] for at in self._edges_of[value]]
        if placements is None:  # the op gives the axis the same role
            roles = [
                [axis in role for role in each[e.producer]] for e in own[:1] for each in (solution, baseline)
            ]
            return bool(roles) and roles[0] == roles[1]
        for edge in filter(lambda each: each.repeats, own):
            old = choosers[edge.producer].layouts(solution[edge.producer])[1][edge.result]
            new = choosers[edge.consumer].layouts(solution[edge.consumer])[0][edge.operand]
            if old.mesh == new.mesh and axis < old.mesh.ndim and changed(old, new, axis) == placements:
                return True
        return False

    @cached_property
    def _edges_of(self) -> defaultdict[Value, list[int]]:
        found = defaultdict[Value, list[int]](list)
        for at, value in enumerate(self._planner.sharding.edge_values):
            found[value].append(at)
        return found

    @cached_property
    def _followers(self) -> set[Value]:
        """The inputs whose layouts are inferred from the annotations, and so would change with them."""
        inputs = [] if self._options.auto else map(port, self._plan.searched.inputs().values())
        return {value for value in inputs if not value.layout}

    @cached_property
    def _flow(self) -> Flow:
        return Flow(self._plan.searched.nodes)

    def _kind_of(self, value: Value) -> str:
        if value in self._flow.weight_of:
            return "weights"
        return "gradients" if self._flow.is_training and value in self._flow.gradients else "activations"


def _ends(edge: Edge) -> tuple[int, int]:
    return edge.producer, edge.consumer


def changed(before: Layout, after: Layout, axis: int) -> tuple[Placement, Placement] | None:
    """An axis's placements before and after, or None if it does the same in both and nests alike."""
    ends = before.placements[axis], after.placements[axis]
    outer = [[axes[: axes.index(axis)] for axes in each.dims if axis in axes] for each in (before, after)]
    return ends if ends[0] != ends[1] or outer[0] != outer[1] else None


@cache
def _leaving(axis: int, is_sum: bool) -> Changes:
    """The changes that end a pending sum along an axis, or else a split."""
    earlier = Partial if is_sum else Shard

    def leaves_it(before: Layout, after: Layout) -> bool:
        is_there = before.mesh == after.mesh and axis < before.mesh.ndim
        return (
            is_there and isinstance(before.placements[axis], earlier) and bool(changed(before, after, axis))
        )

    return leaves_it
