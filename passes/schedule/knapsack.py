"""Chooses the values to drop and make again, by the fewest seconds for each byte that is freed."""

import itertools
import math
from collections import Counter
from collections.abc import Container
from typing import NamedTuple

import numpy as np

from distir.graph.nodes import ASYNC, Node, Value, is_constant, leaves, uses

from ..timeline import Lane, Timeline
from ..timeline.memory import Buffer
from .gaps import Gap, Gaps
from .moving import can_repeat

Drops = dict[Value, Node]
"""Each value that is dropped, with the last node that may use it before it is made again."""

MOST_STEPS = 48
"""How many dead values may be looked at to make one value again."""
MOST_PRICES = 6
"""How often a drop is put back, to be weighed again at a higher price."""
SLACK = 1.5
"""By what factor a recipe may look past its price, since the ops on the way add up."""
HIDDEN_SHARE = 0.1
"""What traffic that can overlap work counts for."""
SEGMENTS = 4
"""Values that can only be made again together may take one such part of the room."""


class _Recipe(NamedTuple):
    """A way to make a value again: the dead values that are made on the way, and those kept for it."""

    seconds: float
    remade: list[Value]
    kept: list[Value]


class Knapsack:
    """The `drops` that bring one lane's memory down to `limit`, or to `shortfall` bytes above it."""

    def __init__(
        self, timeline: Timeline, lane: Lane, limit: int, weights: Container[Value], weights_only: bool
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
        self._freed = {each.value for each in self._holdings.buffers if self._is_freed_in_its_phase(each)}
        self._last |= {
            each.value: each.last for each in self._holdings.buffers if each.value not in self._freed
        }
        self._dropped_at: dict[Value, int] = {}
        self._repeated: set[Node] = set()
        self._segment: dict[Value, set[Value]] = {}
        """The dropped values that are made again together with each."""
        self._needed_by: dict[Value, list[Value]] = {}
        self._steps, self._next_price = 0, math.inf
        """How far the recipe at hand has looked, and the least price at which it would look further."""
        self._gaps = Gaps(self._holdings.length)
        self._choose()
        self.shortfall = int(self._excess.max())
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
                    for old, _ in self._meter.replacements(node):
                        self._overwritten_at[old] = at
                    for value in leaves(node.results):
                        self._maker[value], self._used_at[value] = node, [at]

    def _is_freed_in_its_phase(self, buffer: Buffer) -> bool:
        first, last = (self._place.get(at) for at in (buffer.first, buffer.last))
        return first is not None and last is not None and first[0] == last[0]

    def _owner(self, value: Value) -> Value:
        """The value whose memory a view shows."""
        while self._meter.usage(node := self._maker[value]).is_view and len(node.operands) == 1:
            if (value := leaves(node.operands)[0]) not in self._maker:
                break
        return value

    def _size(self, value: Value) -> int:
        return self._meter.size(value, self._rank)

    def _choose(self) -> None:
        """Drop the cheapest value that is idle at the peak, again and again.

        A price starts as that of the value's own op, and rises as more turns out to be needed.
        """
        gaps = self._gaps
        for value, places in self._used_at.items():
            for a, b in itertools.pairwise(places):
                if b - a > 1 and ASYNC not in self._nodes[b].attrs:
                    self._offer(value, a, b)
        room, tries = -int(self._excess[list(self._nodes)].min()), Counter[int]()
        while self._excess[peak := int(self._excess.argmax())] > 0:
            phase, task = self._place[peak]
            taken = gaps.take_cheapest(peak, phase, task, self._holdings.crests[phase][task].done)
            if taken is None:
                return
            index, price, (value, a, b) = taken
            self._steps, self._next_price = 0, math.inf
            if value in self._dropped_at or not (recipe := self._recipe(value, b, price * SLACK)):
                continue
            saved = self._size(value) - sum(map(self._size, set(recipe.kept)))
            if (needed := _rounded(recipe.seconds / saved) if saved > 0 else math.inf) <= price:
                if self._join(value, recipe, room // SEGMENTS):
                    self._drop(value, recipe, a, b)
            elif tries[index] < MOST_PRICES:
                tries[index] += 1
                gaps.put_back(index, min(needed, _rounded(max(self._next_price, price * SLACK))))

    def _offer(self, value: Value, a: int, b: int) -> None:
        if self._can_remake(value, b) and self._size(value) and self._owner(value) in self._freed:
            price = _rounded(self._seconds(self._maker[value]) / self._size(value))
            self._gaps.add(Gap(value, a, b), *self._place[a], self._place[b][1], price)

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
        seconds, remade, kept = 0.0 if node in self._repeated else self._seconds(node), [value], list[Value]()
        for operand in dict.fromkeys(leaves(node.operands)):
            if self._overwritten_at.get(operand, at) < at:
                return None
            if self._last[operand] >= at or operand in self._dropped_at or is_constant(self._maker[operand]):
                continue
            self._steps += 1
            size, deeper = self._size(operand), None
            if size and self._steps < MOST_STEPS and self._can_remake(operand, at):
                if (own := self._seconds(self._maker[operand]) / size) <= price:
                    deeper = self._recipe(operand, at, price)
                else:
                    self._next_price = min(self._next_price, own)
            if deeper and deeper.seconds + price * sum(map(self._size, set(deeper.kept))) <= price * size:
                seconds, remade, kept = seconds + deeper.seconds, remade + deeper.remade, kept + deeper.kept
            else:
                kept.append(operand)
        return _Recipe(seconds, remade, kept)

    def _join(self, value: Value, recipe: _Recipe, most: int) -> bool:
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
            self._offer(each, self._used_at[each][-1], b)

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

    def _hold(self, size: int, a: int, b: int) -> None:
        for start, stop, count in self._spans(a, b):
            self._excess[start:stop] += size * count


def _rounded(ratio: float) -> float:
    """Like values of different layers must tie, so that the longest gap goes first."""
    return float(f"{ratio:.2g}")
