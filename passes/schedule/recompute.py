"""Recomputation: values are dropped while nothing needs them, and made again where something does."""

import heapq
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from distir.graph.nodes import ACCUMULATE, ASYNC, COLLECT, Node, Value, is_constant, leaves, renamed, uses
from distir.graph.phases import Phase
from distir.ops.analysis import replacements

from ..flow import Flow
from ..timeline import Lane, Timeline
from ..timeline.meter import Meter
from .moving import copied, is_pure

Drops = dict[Value, Node]
"""Each value that is dropped, with the last node that may use it before it is made again."""

MOST_ROUNDS = 10
MOST_STEPS = 48
"""How many dead values may be looked at to make one value again."""
HIDDEN_SHARE = 0.1
"""What traffic that can overlap work counts for."""
SEGMENTS = 4
"""Values that can only be made again together may take one such part of the room."""
MARGIN = 0.004
"""By what share of the bound a round aims lower, for what it cannot foresee."""


def can_repeat(node: Node, meter: Meter) -> bool:
    """Whether a copy of a node may run later. A random op's copy draws the same numbers."""
    return is_pure(node, meter) and node.name not in (ACCUMULATE, COLLECT) and not replacements(node)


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
        for at, task in enumerate(phase.tasks):
            for node in task:
                self._add(node, at)
                self._gone.update(ending.get(node, ()))

    def _lacks(self, value: Value, task: int) -> bool:
        """A task can use another's copy only if it never runs before that task."""
        if value not in self._copies:
            return value in self._gone
        other = self._copies[value][1]
        return other != task and any(map(operator.gt, self._turns[other], self._turns[task]))

    def _add(self, node: Node, task: int) -> None:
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
    best, meter = timeline, timeline.meter
    for turn in range(MOST_ROUNDS):
        limit, drops, taken = bound - (0 if turn else reserve), Drops(), set[Node]()
        if timeline.peak_bytes <= limit:
            break
        weights = Flow([node for phase in timeline.phases for node in phase.nodes()]).weight_of
        for lane in sorted(timeline.lanes, key=lambda lane: -timeline.holdings(lane).peak):
            own = [n for tasks in lane.tasks for task in tasks for n, _ in task if len(meter.meshes(n)) == 1]
            if timeline.holdings(lane).peak > limit and taken.isdisjoint(own):
                taken.update(own)
                aim = limit - int(bound * MARGIN)
                drops |= _Knapsack(timeline, lane, aim, weights, weights_only).drops
        if not drops:
            break
        timeline = Timeline(with_drops(timeline.phases, drops, meter), meter)
        if timeline.peak_bytes < best.peak_bytes:
            best = timeline
        elif turn > 1:
            break
    return best


class _Recipe(NamedTuple):
    """A way to make a value again: the dead values that are made on the way, and those kept for it."""

    seconds: float
    remade: tuple[Value, ...]
    kept: tuple[Value, ...]


class _Knapsack:
    """Chooses the drops that bring one lane's memory down to `limit`, by the fewest seconds for each byte.

    A drop is a value with a *gap*: two positions between which nothing uses it.
    """

    def __init__(
        self, timeline: Timeline, lane: Lane, limit: int, weights: Mapping[Value, Value], weights_only: bool
    ) -> None:
        self._meter, self._holdings, self._rank = timeline.meter, timeline.holdings(lane), lane.ranks[0]
        self._weights, self._weights_only = weights, weights_only
        self._excess = np.full(self._holdings.length, -limit, np.int64)
        self._nodes: dict[int, Node] = {}
        self._place: dict[int, tuple[int, int]] = {}
        """The phase and the task of each position."""
        self._maker: dict[Value, Node] = {}
        self._used_at: dict[Value, list[int]] = {}
        self._overwritten_at: dict[Value, int] = {}
        self._pinned: set[Value] = set()
        self._read(lane)
        self._last = {value: places[-1] for value, places in self._used_at.items()}
        self._last |= {each.value: max(each.last, self._last[each.value]) for each in self._holdings.buffers}
        self._dropped_at: dict[Value, int] = {}
        self._repeated: set[Node] = set()
        self._segment: dict[Value, set[Value]] = {}
        """The dropped values that are made again together with each."""
        self._needed_by: dict[Value, list[Value]] = {}
        self._steps = 0
        self._choose()
        self.drops: Drops = {value: self._nodes[at] for value, at in self._dropped_at.items()}

    def _read(self, lane: Lane) -> None:
        for phase, tasks in enumerate(lane.tasks):
            for task, (metered, start) in enumerate(zip(tasks, self._holdings.starts[phase])):
                self._excess[start : start + len(metered)] += self._holdings.crests[phase][task].held
                for at, (node, _) in enumerate(metered, start):
                    self._nodes[at], self._place[at] = node, (phase, task)
                    read = uses(node)
                    for value in read:
                        self._used_at.setdefault(value, []).append(at)
                    if node.blocks:
                        self._pinned.update(read)
                    self._overwritten_at.update((old, at) for old, _ in replacements(node))
                    for value in leaves(node.results):
                        self._maker[value], self._used_at[value] = node, [at]

    def _size(self, value: Value) -> int:
        return self._meter.size(value, self._rank)

    def _choose(self) -> None:
        heap: list[tuple[float, int, int, int, int, Value]] = []
        held = {each.value for each in self._holdings.buffers if each.last < self._holdings.length - 1}
        for number, (value, places) in enumerate(self._used_at.items()):
            gaps = [
                (a, b)
                for a, b in itertools.pairwise(places)
                if b - a > 1 and ASYNC not in self._nodes[b].attrs
            ]
            if gaps and self._can_remake(value, places[-1]) and self._size(value):
                if value in held or self._meter.usage(self._maker[value]).is_view:
                    ratio = _rounded(self._seconds(self._maker[value]) / self._size(value))
                    heap += [(ratio, a - b, number, a, b, value) for a, b in gaps]
        heapq.heapify(heap)
        room = -int(self._excess[list(self._nodes)].min(initial=0))
        while heap and self._excess.max() > 0:
            ratio, length, number, a, b, value = heapq.heappop(heap)
            if value in self._dropped_at or not self._helps(a, b):
                continue
            self._steps = 0
            recipe = self._recipe(value, b, max(ratio, 1e-18) * 1.5)
            saved = self._size(value) - sum(map(self._size, set(recipe.kept))) if recipe else 0
            true_ratio = _rounded(recipe.seconds / saved) if recipe and saved > 0 else math.inf
            if recipe and true_ratio <= ratio:
                if self._join(value, recipe, b, room // SEGMENTS):
                    self._drop(value, recipe, a, b)
            elif recipe and ratio < _DEAREST:
                heapq.heappush(
                    heap, (min(true_ratio, max(ratio, _CHEAPEST) * 4), length, number, a, b, value)
                )

    def _can_remake(self, value: Value, at: int) -> bool:
        if (
            value not in self._maker
            or value in self._pinned
            or self._place[self._used_at[value][0]][0] != self._place[at][0]
        ):
            return False
        return can_repeat(self._maker[value], self._meter) and (
            value in self._weights or not self._weights_only
        )

    def _seconds(self, node: Node) -> float:
        usage = self._meter.usage(node, self._rank)
        is_hidden = self._meter.cost.overlap and leaves(node.results)[0] in self._weights
        traffic = usage.transfer.seconds * (HIDDEN_SHARE if is_hidden else 1) if usage.transfer else 0.0
        return usage.seconds + traffic

    def _recipe(self, value: Value, at: int, price: float) -> _Recipe | None:
        """The best way to make a value at a position, where a byte that is kept costs `price` seconds."""
        node = self._maker[value]
        seconds, remade, kept = 0.0 if node in self._repeated else self._seconds(node), (value,), ()
        for operand in dict.fromkeys(leaves(node.operands)):
            if self._overwritten_at.get(operand, at) < at:
                return None
            if self._last[operand] >= at or operand in self._dropped_at or is_constant(self._maker[operand]):
                continue
            self._steps += 1
            may_remake = self._steps < MOST_STEPS and self._can_remake(operand, at)
            worth = price * self._size(operand)
            deeper = (
                self._recipe(operand, at, price)
                if may_remake and self._seconds(self._maker[operand]) <= worth
                else None
            )
            if deeper and deeper.seconds + price * sum(map(self._size, set(deeper.kept))) <= worth:
                seconds, remade, kept = seconds + deeper.seconds, remade + deeper.remade, kept + deeper.kept
            else:
                kept += (operand,)
        return _Recipe(seconds, remade, kept)

    def _join(self, value: Value, recipe: _Recipe, at: int, most: int) -> bool:
        """Put a value in one segment with the dropped values next to it, unless that would be too large.

        A value that is made of weights alone ties nothing together.
        """
        if value in self._weights:
            return True
        read = [
            v for each in recipe.remade for v in leaves(self._maker[each].operands) if v not in self._weights
        ]
        near = [self._segment[v] for v in (*read, *self._needed_by.get(value, ())) if v in self._segment]
        segment = {value}.union(*near)
        if near and sum(self._size(v) for v in segment) > most:
            return False
        self._segment.update(dict.fromkeys((*segment, *recipe.remade), segment))
        for each in read:
            self._needed_by.setdefault(each, []).append(value)
        return True

    def _drop(self, value: Value, recipe: _Recipe, a: int, b: int) -> None:
        self._dropped_at |= {each: self._last[each] for each in recipe.remade} | {value: a}
        self._repeated.update(self._maker[each] for each in recipe.remade)
        self._hold(-self._size(value), a, b)
        for each in dict.fromkeys(recipe.kept):
            self._hold(self._size(each), self._last[each], b)
            self._last[each] = b

    def _spans(self, a: int, b: int) -> list[tuple[int, int, int]]:
        """Ranges of positions, each with the number of micro-batches that are in a gap there."""
        if a not in self._place or self._place[a] == self._place[b] or self._place[a][0] != self._place[b][0]:
            return [(a + 1, b, 1)]
        (phase, early), (_, late) = self._place[a], self._place[b]
        starts, spans = self._holdings.starts[phase], []
        for task, crest in self._holdings.filled[phase]:
            start, stop, count = starts[task], starts[task + 1], crest.done[early] - crest.done[late]
            if task == early:
                spans += [(start, a + 1, count), (a + 1, stop, count + 1)]
            elif task == late:
                spans += [(start, b, count), (b, stop, count - 1)]
            else:
                spans.append((start, stop, count))
        return [span for span in spans if span[2] and span[0] < span[1]]

    def _helps(self, a: int, b: int) -> bool:
        return any(self._excess[start:stop].max() > 0 for start, stop, _ in self._spans(a, b))

    def _hold(self, size: int, a: int, b: int) -> None:
        for start, stop, count in self._spans(a, b):
            self._excess[start:stop] += size * count


_CHEAPEST, _DEAREST = 1e-14, 1.0


def _rounded(ratio: float) -> float:
    """Like values of different layers must tie, so that the longest gap goes first."""
    return float(f"{ratio:.2g}")
