"""Recomputation: values are dropped while nothing needs them, and made again where something does."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace

from distir.graph.nodes import Node, Value, leaves, renamed
from distir.graph.phases import Phase

from ..flow import Flow
from ..timeline import Timeline
from ..timeline.meter import Meter
from .knapsack import Drops, Knapsack
from .moving import copied

MOST_ROUNDS = 10
OUT_OF_REACH = 1.15
"""A peak that stays this many times the bound is given up on."""
SQUEEZE = 0.9
"""By what factor the peak is lowered at a time, when the least is sought."""
MARGIN = 0.004
"""By what share of the bound a round aims lower, for what it cannot foresee."""


def with_drops(phases: Sequence[Phase], drops: Drops, meter: Meter) -> list[Phase]:
    """The program in which each dropped value is made again for its next user."""
    ending: dict[Node, list[Value]] = {}
    for value, node in drops.items():
        ending.setdefault(node, []).append(value)
    return [_Remaking(phase, ending, meter).phase for phase in phases]


class _Remaking:
    """One phase of `with_drops`. `ending` has the values that are dropped after each node."""

    def __init__(self, phase: Phase, ending: Mapping[Node, list[Value]], meter: Meter) -> None:
        self._meter = meter
        self._maker = {value: node for node in phase.nodes() for value in leaves(node.results)}
        self._gone: set[Value] = set()
        self._turns: list[list[int]] = [[] for _ in phase.tasks]
        for turn, (task, _) in enumerate(phase.runs()):
            self._turns[task].append(turn)
        self._copies: dict[Value, tuple[Value, int]] = {}
        """The latest copy of each value, and the task that made it."""
        self.phase = replace(phase, tasks=[[] for _ in phase.tasks])
        for at, nodes in enumerate(phase.tasks):
            for node in nodes:
                self._add(node, at)
                self._gone.update(ending.get(node, ()))

    def _lacks(self, value: Value, task: int) -> bool:
        """A task can use another's copy only if it never runs before that task."""
        if value not in self._copies:
            return value in self._gone
        other = self._copies[value][1]
        return other != task and any(map(operator.gt, self._turns[other], self._turns[task]))

    def _add(self, node: Node, task: int) -> None:
        if self._gone.isdisjoint(leaves(node.operands)):  # only what is gone has copies
            self.phase.tasks[task].append(node)
            return
        stack = [node]
        while stack:
            operands = leaves(stack[-1].operands)
            if lacking := next((value for value in operands if self._lacks(value, task)), None):
                stack.append(self._maker[lacking])
                continue
            each = renamed(stack.pop(), {v: self._copies[v][0] for v in operands if v in self._copies})
            if stack:
                originals, each = leaves(each.results), copied(each, leaves(each.operands), self._meter)
                made = zip(originals, leaves(each.results))
                self._copies.update((old, (new, task)) for old, new in made if self._lacks(old, task))
            self.phase.tasks[task].append(each)


def fit(timeline: Timeline, bound: int, reserve: int, weights_only: bool) -> Timeline:
    """The timeline of a program that recomputes enough to stay within `bound`, or as near as it gets.

    `reserve` more bytes are freed if that can be done at once. With `weights_only`, nothing is made again but
    what comes of the weights alone, such as a gathered weight.
    """
    best, meter, weights = timeline, timeline.meter, set[Value]()
    for turn in range(MOST_ROUNDS):
        limit, drops, taken = bound - (0 if turn else reserve), Drops(), set[Node]()
        if timeline.peak_bytes <= limit:
            break
        if not turn:
            weights.update(Flow([node for phase in timeline.phases for node in phase.nodes()]).weight_of)
            weights.update([meter.originals.get(value, value) for value in weights])
        weights.update(copy for copy, original in meter.originals.items() if original in weights)
        for lane in sorted(timeline.lanes, key=lambda lane: -timeline.holdings(lane).peak):
            own = [n for tasks in lane.tasks for task in tasks for n, _ in task if len(meter.meshes(n)) == 1]
            if timeline.holdings(lane).peak > limit and taken.isdisjoint(own):
                taken.update(own)
                aim = limit - int(bound * MARGIN)
                knapsack = Knapsack(timeline, lane, aim, weights, weights_only)
                if aim + knapsack.shortfall > bound * OUT_OF_REACH:
                    return best
                drops |= knapsack.drops
        if not drops:
            break
        timeline = Timeline(with_drops(timeline.phases, drops, meter), meter)
        if timeline.peak_bytes < best.peak_bytes:
            best = timeline
        elif turn:
            break
    return best


def squeezed(timeline: Timeline, bound: int, weights_only: bool) -> Timeline:
    """As `fit`, but in steps that do not depend on the bound. So the least peak that it finds can be had."""
    while timeline.peak_bytes > bound:
        lower = fit(timeline, int(timeline.peak_bytes * SQUEEZE), 0, weights_only)
        if lower.peak_bytes > timeline.peak_bytes * (1 - MARGIN):
            return lower
        timeline = lower
    return timeline
