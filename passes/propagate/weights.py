"""Searches for layouts under each way to hold the weights.

The search adds up work and traffic. But the traffic of weights and their gradients may hide behind work, or
happen once for all micro-batches, or again for each. Each case gives it another weight, and the timeline
decides among the plans.
"""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from distir.graph.nodes import ACCUMULATE, TASK, Value, leaves
from distir.graph.phases import opened
from distir.ops.analysis import replacements
from distir.planning.factors import Split
from distir.planning.search import MemoryPrice, Search

from ..flow import Flow
from ..options import REGATHER, Residency
from ..plan import Plan
from ..schedule.reorder import gathers_of
from ..timeline.meter import Meter
from .search import Planner

EFFORT = 90_000
"""How many nodes may be scheduled in search of a quicker plan, once one fits. Until then, twice as many."""
GOOD_ENOUGH = 0.04
"""A plan that waits for traffic no longer than this share of its time is not improved on."""
SHOWING, SHOWING_IN_TASKS = 0.05, 0.3
"""What traffic that can overlap counts for: in a whole step, and in the short tasks of a pipeline."""
RENTS = (0.25, 16.0)
"""What a rank's whole memory is worth, in steps' times. The second price is for when nothing fits."""


class _Case(NamedTuple):
    """How many times over the moving of a weight and of a gradient counts, and how long they stay."""

    gathers: float
    reductions: float
    residency: Residency


def weigh_weights(planner: Planner, offer: Callable[[Plan], bool], best: Callable[[], Plan | None]) -> None:
    """Offer the plans of each case, the most promising first, until the best is good enough."""
    size, effort = len(planner.program.nodes), 0
    for rent in RENTS:
        for plan in _Cases(planner).plans(rent):
            offer(plan)
            planner.options.effort.nodes += size
            effort += size
            found = best()
            if (found and _is_good_enough(found)) or effort + size > EFFORT * (1 if found else 2):
                return
        if best() or planner.options.memory is None:
            return


def _is_good_enough(plan: Plan) -> bool:
    return (
        max(lane.traffic_seconds for lane in plan.timeline.timed_lanes) <= GOOD_ENOUGH * plan.report.seconds
    )


class _Cases:
    def __init__(self, planner: Planner) -> None:
        self._planner, nodes = planner, planner.program.nodes
        self._trips = sum(node.attrs["trips"] or 0 for node in nodes if node.name == TASK) or 1
        flow = Flow(nodes)
        self._weights = list(flow.weight_of)
        self._gradients: list[Value] = []
        """The gradients as they are made, before they are added up or update their weights."""
        for node in flow.later:
            if node.name == ACCUMULATE or (self._trips == 1 and not replacements(node)):
                made = leaves(node.operands[:1] if node.name == ACCUMULATE else node.results)
                self._gradients += filter(flow.gradients.__contains__, made)

    def _cases(self) -> list[_Case]:
        options, again = self._planner.options, 2 * self._trips
        hidden = 1 if not options.cost.overlap else SHOWING_IN_TASKS if options.pipeline else SHOWING
        cases = [
            _Case(again * hidden, hidden, Residency.USE),
            _Case(1, 1, Residency.STEP),
            _Case(1, 1, Residency.MACHINE),
            _Case(again, 1, Residency.USE),
        ]
        return sorted(dict.fromkeys(cases), key=lambda case: case.residency is not options.residency)

    def plans(self, rent: float) -> Iterator[Plan]:
        """The plan of each case that differs from the earlier ones."""
        planner, options = self._planner, self._planner.options
        price = MemoryPrice(resident=rent * self._least_seconds() / (options.memory or math.inf))
        solved: dict[tuple[float, float], tuple[Split, ...]] = {}
        seen: set[tuple[tuple[Split, ...], float | None]] = set()
        written = lru_cache(maxsize=1)(planner.planned)
        for gathers, reductions, residency in self._cases():
            if (gathers, reductions) not in solved:
                weights = dict.fromkeys(self._weights, gathers) | dict.fromkeys(self._gradients, reductions)
                search = Search(
                    planner.sharding.variables.weighted(weights), options.cost, options.strict, rough=True
                )
                solved[gathers, reductions] = tuple(search.solve(price))
            plan = written(splits := solved[gathers, reductions])
            links = set(gathers_of(opened(plan.boxed), Meter(plan.boxed, plan.cost)).values())
            choose = {Residency.MACHINE: max, Residency.USE: min}.get(residency)
            bandwidth = int(choose(links)) if choose and links else None
            if (splits, bandwidth) not in seen:
                seen.add((splits, bandwidth))
                yield plan.with_settings({REGATHER: bandwidth})

    def _least_seconds(self) -> float:
        """The time of the work, were it split perfectly."""
        problem, cost = self._planner.sharding.problem, self._planner.options.cost
        each = {c: c.seconds(c.factors.unsplit, cost)[0] / c.mesh.size for c in set(problem.choosers)}
        return sum(each[chooser] * repeats for chooser, repeats in zip(problem.choosers, problem.repeats))
