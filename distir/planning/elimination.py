"""Minimises a sum of cost tables by eliminating variables in min-plus arithmetic.

Chains go first, exactly. Where the core that they leave is too wide for its tables, the relaxation says
which values of each variable are worth keeping, and the core is solved on those.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from distir.planning.relaxation import GOOD_ENOUGH, Costs, relax

Table = tuple[tuple[int, ...], Costs]
"""Distinct variables, and a cost for each combination of their values."""

MAX_CHAIN_WORK = 1 << 28
"""The largest table summed for a variable with two neighbours: one min-plus matrix product."""
MAX_WIDE_WORK = 1 << 20
"""The same for more neighbours, whose results go on growing."""
WIDE_BUDGET = 1 << 26
"""The sum of all such tables, unless two values for each variable already take more."""
SMALL_WIDE_WORK = 1 << 10
"""The largest such table once that sum is spent, so that time and memory stay linear."""
_WIDTHS = (1 << 30, 64, 32, 24, 16, 12, 8, 6, 5, 4, 3)
"""How many values of each variable to keep: the first of these that fits, or else two."""
_IN_CACHE = 1 << 17
_MOST_NEIGHBOURS = 32


class Solution(NamedTuple):
    """A value for each variable, their total cost, and whether that is known to be the least."""

    choices: list[int]
    cost: float
    exact: bool
    bound: float
    """The cost itself if it is exact, and otherwise the relaxation's bound."""

    @property
    def is_settled(self) -> bool:
        """Whether there is too little left to gain to search on."""
        return self.cost - self.bound <= 10 * GOOD_ENOUGH * self.cost


class _Elimination:
    """One variable minimised out. Axis 0 of each part is that variable; the rest are its neighbours."""

    def __init__(self, parts: list[Costs], shape: tuple[int, ...], inputs: object) -> None:
        self.inputs = inputs  # keeps alive the arrays whose ids are this object's key
        merged: dict[tuple[int, ...], Costs] = {}
        for part in sorted(parts, key=np.size, reverse=True):
            wider = next((key for key in merged if np.broadcast_shapes(key, part.shape) == key), None)
            merged[wider or part.shape] = part if wider is None else merged[wider] + part
        self.parts = list(merged.values())[::-1]
        step = max(1, _IN_CACHE * shape[0] // math.prod(shape))
        least = self._least(slice(0, step))
        for start in range(step, shape[0], step):
            np.minimum(least, self._least(slice(start, start + step)), out=least)
        self.offset = float(least.min())
        self.message: Costs = least - self.offset
        self.best: dict[tuple[int, ...], int] = {}

    def _least(self, rows: slice) -> Costs:
        total = self.parts[0][rows]
        for part in self.parts[1:]:
            total = total + part[rows]
        return np.asarray(total.min(axis=0) if len(total) > 1 else total[0].copy())

    def choose(self, neighbours: tuple[int, ...]) -> int:
        if neighbours not in self.best:
            total: Any = 0
            for part in self.parts:
                total = (
                    total + part[(slice(None), *[n * (k > 1) for n, k in zip(neighbours, part.shape[1:])])]
                )
            self.best[neighbours] = int(total.argmin())
        return self.best[neighbours]


def minimize(
    sizes: Sequence[int],
    tables: Sequence[Table],
    incumbent: Sequence[int],
    turn: int = 0,
    gap: float = GOOD_ENOUGH,
) -> Solution:
    """Values no dearer than `incumbent`, for tables on one or two variables. `turn` varies an inexact result.

    Costs should be whole numbers: sums are then exact, and what each layer passes to the next soon repeats.
    """
    graph, choices = _Graph(sizes, tables), list(incumbent)
    chains = _Eliminator(graph)
    chains.eliminate_chains()
    own, pairs = _merged(graph)
    kept, bound = {variable: tuple(range(sizes[variable])) for variable in own}, None
    width = _width(graph)
    if width < max(map(len, kept.values()), default=0):
        ranked, bound = relax(own, pairs, graph.constant, gap)
        kept = {
            v: tuple(dict.fromkeys((values[0], incumbent[v], *values[1:width])))[:width]
            for v, values in ranked.items()
        }
    core_tables = _restricted([*(((v,), costs) for v, costs in own.items()), *pairs.items()], kept)
    held = [kept[v].index(choice) if v in kept else 0 for v, choice in enumerate(incumbent)]
    start = min(held, [0] * len(sizes), key=lambda each: _total(core_tables, each))
    core = _Eliminator(_Graph([len(kept.get(v, ())) for v in range(len(sizes))], core_tables))
    exact = core.eliminate_all(start, turn) and bound is None
    core.choose(start)
    for variable, values in kept.items():
        choices[variable] = values[start[variable]]
    chains.choose(choices)
    cost = graph.constant + core.graph.constant
    return Solution(choices, cost, exact, cost if exact else bound or 0.0)


def _total(tables: Sequence[Table], choices: Sequence[int]) -> float:
    return sum(costs.item(*[choices[v] for v in scope]) for scope, costs in tables)


def _merged(graph: "_Graph") -> tuple[dict[int, Costs], dict[tuple[int, int], Costs]]:
    """One table for each variable and each pair, of a graph with no wider ones. Equal tables are shared."""
    parts: dict[tuple[int, ...], list[Table]] = {}
    for variable, held in enumerate(graph.tables):
        if held:
            parts[variable,] = []
        for scope, costs in held.values():
            if variable == min(scope):
                parts.setdefault(tuple(sorted(scope)), []).append((scope, costs))
    sums: dict[object, Costs] = {}
    distinct: dict[object, Costs] = {}
    merged: dict[Any, Costs] = {}
    for ends, tables in parts.items():
        shape = tuple([graph.sizes[v] for v in ends])
        if (key := (shape, *[(id(costs), scope == ends) for scope, costs in tables])) not in sums:
            total = sum((costs if scope == ends else costs.T for scope, costs in tables), np.zeros(shape))
            sums[key] = distinct.setdefault((shape, total.tobytes()), total)
        merged[ends] = sums[key]
    own = {ends[0]: costs for ends, costs in merged.items() if len(ends) == 1}
    return own, {ends: costs for ends, costs in merged.items() if len(ends) == 2}


def _restricted(tables: Sequence[Table], kept: Mapping[int, tuple[int, ...]]) -> list[Table]:
    """The tables on the kept values alone."""
    made: dict[object, Costs] = {}
    restricted = []
    for scope, costs in tables:
        if (key := (id(costs), *[kept[v] for v in scope])) not in made:
            made[key] = costs[np.ix_(*[kept[v] for v in scope])]
        restricted.append((scope, made[key]))
    return restricted


def _width(graph: "_Graph") -> int:
    """How many values of each variable the tables have room for, from a dry run of the elimination."""
    around = {v: set(others) for v, others in enumerate(graph.neighbours) if graph.tables[v]}
    queue = sorted((len(others), v) for v, others in around.items())
    bags: Counter[tuple[int, ...]] = Counter()
    while queue:
        degree, variable = heapq.heappop(queue)
        if variable not in around or degree != len(around[variable]):
            continue
        if 3 ** (degree + 1) > MAX_WIDE_WORK:
            return 2
        others = around.pop(variable)
        bags[tuple([graph.sizes[v] for v in (variable, *others)])] += 1
        for other in others:
            around[other] |= others
            around[other] -= {variable, other}
            heapq.heappush(queue, (len(around[other]), other))

    def fits(width: int) -> bool:
        works = [math.prod([min(n, width) for n in bag]) for bag in bags]
        total = sum(work * count for work, count in zip(works, bags.values()))
        return total <= WIDE_BUDGET and max(works, default=0) <= MAX_WIDE_WORK

    return next(filter(fits, _WIDTHS), 2)


class _Eliminator:
    """Remembers each elimination by the identity of its tables, so a repeated layer is solved once."""

    def __init__(self, graph: "_Graph") -> None:
        self.graph = graph
        self._done: dict[tuple[Any, ...], _Elimination] = {}
        self._vectors: dict[bytes, Costs] = {}
        self._trail: list[tuple[int, list[int], _Elimination]] = []
        self._queue = sorted((graph.work(v), v) for v, held in enumerate(graph.tables) if held)
        self._wide_work = 0

    def eliminate_chains(self) -> None:
        """Eliminate every variable that has, or comes to have, at most two neighbours."""
        for work, variable, around in self._cheapest_first():
            if len(around) < 2 or (len(around) == 2 and work <= MAX_CHAIN_WORK):
                self._eliminate(variable, around)

    def eliminate_all(self, values: Sequence[int], turn: int) -> bool:
        """Where a table would grow too large, a variable is held at its value. Says whether none was."""
        graph, exact = self.graph, True
        for work, variable, around in self._cheapest_first():
            if len(around) < 2 or work <= (
                MAX_WIDE_WORK if self._wide_work < WIDE_BUDGET else SMALL_WIDE_WORK
            ):
                self._eliminate(variable, around)
                continue
            held = sorted([variable, *around], key=lambda v: -len(graph.neighbours[v]))[turn % 3]
            changed, exact = [variable, *graph.neighbours[held]], False
            for scope, costs in graph.remove(held):
                rest = tuple(v for v in scope if v != held)
                graph.add(rest, self._slice(costs, scope.index(held), values[held]))
            self._requeue(changed)
        return exact

    def choose(self, choices: list[int]) -> None:
        """Fill in the best value of each eliminated variable, given those of the others."""
        for variable, around, step in reversed(self._trail):
            choices[variable] = step.choose(tuple([choices[v] for v in around]))

    def _cheapest_first(self) -> Iterator[tuple[int, int, list[int]]]:
        """The variable with the smallest table, its work and its neighbours, until none is left."""
        graph = self.graph
        while self._queue:
            work, variable = heapq.heappop(self._queue)
            if graph.tables[variable] and work == graph.work(variable):
                yield work, variable, sorted(graph.neighbours[variable])

    def _requeue(self, variables: Sequence[int]) -> None:
        for variable in variables:
            heapq.heappush(self._queue, (self.graph.work(variable), variable))

    def _eliminate(self, variable: int, around: list[int]) -> None:
        step = self._step([variable, *around], self.graph.remove(variable), self.graph.sizes)
        self.graph.constant += step.offset
        self.graph.add(tuple(around), step.message)
        self._trail.append((variable, around, step))
        self._requeue(around)

    def _slice(self, costs: Costs, axis: int, index: int) -> Costs:
        return self._shared(np.take(costs, index, axis))

    def _shared(self, costs: Costs) -> Costs:
        return self._vectors.setdefault(costs.tobytes(), costs) if costs.ndim == 1 else costs

    def _step(self, order: list[int], tables: list[Table], sizes: Sequence[int]) -> _Elimination:
        key = tuple([(id(costs), *map(order.index, scope)) for scope, costs in tables])
        step = self._done.get(key)
        if step is None:
            parts = []
            for (_, costs), (_, *axes) in zip(tables, key):
                spread = [sizes[v] if at in axes else 1 for at, v in enumerate(order)]
                parts.append(np.ascontiguousarray(costs.transpose(np.argsort(axes))).reshape(spread))
            step = self._done[key] = _Elimination(parts, tuple(sizes[v] for v in order), tables)
            self._wide_work += step.message.size * sizes[order[0]] * (len(order) > 3)
            step.message = self._shared(step.message)
        return step


class _Graph:
    """Which tables hold each variable."""

    def __init__(self, sizes: Sequence[int], tables: Sequence[Table]) -> None:
        self.sizes = sizes
        self.tables: list[dict[int, Table]] = [{} for _ in sizes]
        self.neighbours: list[set[int]] = [set() for _ in sizes]
        self.constant = 0.0
        self.count = 0
        for scope, costs in tables:
            self.add(scope, costs)

    def add(self, scope: tuple[int, ...], costs: Costs) -> None:
        if not scope:
            self.constant += float(costs)
        self.count += 1
        for variable in scope:
            self.tables[variable][self.count] = scope, costs
            if len(scope) > 1:
                self.neighbours[variable].update(scope)
                self.neighbours[variable].discard(variable)

    def remove(self, variable: int) -> list[Table]:
        held, self.tables[variable] = self.tables[variable], {}
        for other in self.neighbours[variable]:
            self.neighbours[other].discard(variable)
            for number in held:
                self.tables[other].pop(number, None)
        return list(held.values())

    def work(self, variable: int) -> int:
        # Counting would make a value with many users quadratic.
        if len(self.neighbours[variable]) > _MOST_NEIGHBOURS:
            return MAX_CHAIN_WORK << 64
        work = self.sizes[variable]
        for other in self.neighbours[variable]:
            work *= self.sizes[other]
        return work
