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
        """The variable's best value, given those of its neighbours."""
        if neighbours not in self.best:
            total: Any = 0
            for part in self.parts:
                total = total + part[:, *[n * (k > 1) for n, k in zip(neighbours, part.shape[1:])]]
            self.best[neighbours] = int(total.argmin())
        return self.best[neighbours]


_Trail = list[tuple[int, list[int], _Elimination]]
"""The eliminated variables in order, each with the neighbours that it had then."""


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
    chains, choices = _Chains(sizes, tables), list(incumbent)
    own, pairs = chains.core()
    remaining: list[Table] = [*(((v,), costs) for v, costs in own.items()), *pairs.items()]
    kept, bound = {variable: tuple(range(sizes[variable])) for variable in own}, None
    width = _width(sizes, {v: set(chains.pairs[v]) for v in own})
    if width < max(map(len, kept.values()), default=0):
        ranked, bound = relax(own, pairs, chains.constant, gap, _total(remaining, incumbent))
        kept = {
            v: tuple(dict.fromkeys((values[0], incumbent[v], *values[1:width])))[:width]
            for v, values in ranked.items()
        }
    core_tables = _restricted(remaining, kept)
    held = {v: values.index(incumbent[v]) for v, values in kept.items()}
    start = min(held, dict.fromkeys(kept, 0), key=lambda each: _total(core_tables, each))
    core = _Eliminator(_Graph({v: len(values) for v, values in kept.items()}, core_tables))
    exact = core.eliminate_all(start, turn) and bound is None
    _choose(core.trail, start)
    for variable, values in kept.items():
        choices[variable] = values[start[variable]]
    _choose(chains.trail, choices)
    cost = chains.constant + core.graph.constant
    return Solution(choices, cost, exact, cost if exact else bound or 0.0)


def _choose(trail: _Trail, choices: list[int] | dict[int, int]) -> None:
    """Fill in the best value of each eliminated variable, given those of the others."""
    for variable, around, step in reversed(trail):
        choices[variable] = step.choose(tuple(map(choices.__getitem__, around)))


def _total(tables: Sequence[Table], choices: Sequence[int] | Mapping[int, int]) -> float:
    return sum(costs.item(*[choices[v] for v in scope]) for scope, costs in tables)


def _restricted(tables: Sequence[Table], kept: Mapping[int, tuple[int, ...]]) -> list[Table]:
    """The tables on the kept values alone."""
    made: dict[object, Costs] = {}
    restricted = []
    for scope, costs in tables:
        if (key := (id(costs), *[kept[v] for v in scope])) not in made:
            made[key] = costs[np.ix_(*[kept[v] for v in scope])]
        restricted.append((scope, made[key]))
    return restricted


def _width(sizes: Sequence[int], around: dict[int, set[int]]) -> int:
    """How many values of each variable the tables have room for, by a dry run that uses up `around`."""
    queue = sorted((len(others), v) for v, others in around.items())
    bags: Counter[tuple[int, ...]] = Counter()
    while queue:
        degree, variable = heapq.heappop(queue)
        if variable not in around or degree != len(around[variable]):
            continue
        if 3 ** (degree + 1) > MAX_WIDE_WORK:
            return 2
        others = around.pop(variable)
        bags[tuple([sizes[v] for v in (variable, *others)])] += 1
        for other in others:
            around[other] |= others
            around[other] -= {variable, other}
            heapq.heappush(queue, (len(around[other]), other))

    def fits(width: int) -> bool:
        works = [math.prod([min(n, width) for n in bag]) for bag in bags]
        total = sum(work * count for work, count in zip(works, bags.values()))
        return total <= WIDE_BUDGET and max(works, default=0) <= MAX_WIDE_WORK

    return next(filter(fits, _WIDTHS), 2)


class _Chains:
    """Eliminates every variable that has, or comes to have, at most two neighbours, the cheapest first.

    That never makes a table on more than two variables, so each variable and each pair has just one. Sums and
    eliminations are remembered by the identity of their tables, and so a repeated layer is solved once.
    """

    def __init__(self, sizes: Sequence[int], tables: Sequence[Table]) -> None:
        self.sizes, self.constant = sizes, 0.0
        self.own: list[Costs | None] = [None] * len(sizes)
        self.pairs: list[dict[int, Costs]] = [{} for _ in sizes]
        """For each variable, its table with each neighbour. Its own values are the rows."""
        self.trail: _Trail = []
        self._sums: dict[tuple[int, int], tuple[Costs, object]] = {}
        self._transposes: dict[int, tuple[Costs, object]] = {}
        self._done: dict[tuple[int, ...], _Elimination] = {}
        self._distinct: dict[object, Costs] = {}
        for scope, costs in tables:
            self._add(scope, costs)
        works = [self._work(variable) if n > 1 else 0 for variable, n in enumerate(sizes)]
        queue = sorted((work, variable) for variable, work in enumerate(works) if work)
        while queue:
            work, variable = heapq.heappop(queue)
            if work == works[variable]:
                works[variable] = 0
                for other in self._eliminate(variable):
                    works[other] = work = self._work(other)
                    if work:
                        heapq.heappush(queue, (work, other))

    def core(self) -> tuple[dict[int, Costs], dict[tuple[int, int], Costs]]:
        """The table of each variable and of each pair that is left. Equal tables are one object."""
        own = {
            v: np.zeros(self.sizes[v]) if costs is None else costs
            for v, costs in enumerate(self.own)
            if self.pairs[v]
        }
        pairs = {(v, other): costs for v in own for other, costs in self.pairs[v].items() if v < other}
        distinct = {id(costs): costs for costs in (*own.values(), *pairs.values())}
        shared = {key: self._shared(np.ascontiguousarray(costs)) for key, costs in distinct.items()}
        return (
            {v: shared[id(costs)] for v, costs in own.items()},
            {ends: shared[id(costs)] for ends, costs in pairs.items()},
        )

    def _work(self, variable: int) -> int:
        """The size of the table that eliminating a variable sums; 0 if it has none, or must stay."""
        around, work = self.pairs[variable], self.sizes[variable]
        if len(around) > 2 or (not around and self.own[variable] is None):
            return 0
        for other in around:
            work *= self.sizes[other]
        return work if work <= MAX_CHAIN_WORK or len(around) < 2 else 0

    def _add(self, scope: Sequence[int], costs: Costs) -> None:
        if len(scope) == 2:
            first, second = scope
            if second in self.pairs[first]:
                costs = self._sum(self.pairs[first][second], costs)
            if id(costs) not in self._transposes:
                self._transposes[id(costs)] = (flipped := costs.T), costs
                self._transposes[id(flipped)] = costs, flipped
            self.pairs[first][second], self.pairs[second][first] = costs, self._transposes[id(costs)][0]
        elif scope:
            held = self.own[scope[0]]
            self.own[scope[0]] = costs if held is None else self._sum(held, costs)
        else:
            self.constant += float(costs)

    def _sum(self, first: Costs, second: Costs) -> Costs:
        known = self._sums.get(key := (id(first), id(second)))
        if known is None:
            total = first + second
            known = self._sums[key] = self._shared(total) if total.ndim == 1 else total, (first, second)
        return known[0]

    def _shared(self, costs: Costs) -> Costs:
        return self._distinct.setdefault((costs.shape, costs.tobytes()), costs)

    def _eliminate(self, variable: int) -> list[int]:
        """Gives the neighbours that the variable had."""
        own, pairs, around = self.own[variable], self.pairs[variable], sorted(self.pairs[variable])
        self.own[variable], self.pairs[variable] = None, {}
        for other in around:
            del self.pairs[other][variable]
        tables = list(map(pairs.__getitem__, around))
        step = self._done.get(key := (id(own), *map(id, tables)))
        if step is None:
            step = self._done[key] = self._step(self.sizes[variable], own, tables)
        self.constant += step.offset
        self._add(around, step.message)
        self.trail.append((variable, around, step))
        return around

    def _step(self, size: int, own: Costs | None, tables: list[Costs]) -> _Elimination:
        parts = [np.ascontiguousarray(costs) for costs in tables]
        if len(parts) == 2:
            parts = [parts[0][:, :, None], parts[1][:, None, :]]
        if own is not None:
            parts.append(own.reshape(size, *[1] * len(tables)))
        step = _Elimination(parts, (size, *(costs.shape[1] for costs in tables)), (own, tables))
        if len(tables) == 1:
            step.message = self._shared(step.message)
        return step


class _Eliminator:
    """Eliminates the variables of a core. Like `_Chains`, it does each distinct elimination once."""

    def __init__(self, graph: "_Graph") -> None:
        self.graph = graph
        self._done: dict[tuple[Any, ...], _Elimination] = {}
        self._vectors: dict[bytes, Costs] = {}
        self.trail: _Trail = []
        self._queue = sorted((graph.work(v), v) for v, held in graph.tables.items() if held)
        self._wide_work = 0

    def eliminate_all(self, values: Mapping[int, int], turn: int) -> bool:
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
        self.trail.append((variable, around, step))
        self._requeue(around)

    def _slice(self, costs: Costs, axis: int, index: int) -> Costs:
        return self._shared(np.take(costs, index, axis))

    def _shared(self, costs: Costs) -> Costs:
        return self._vectors.setdefault(costs.tobytes(), costs) if costs.ndim == 1 else costs

    def _step(self, order: list[int], tables: list[Table], sizes: Mapping[int, int]) -> _Elimination:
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

    def __init__(self, sizes: Mapping[int, int], tables: Sequence[Table]) -> None:
        self.sizes = sizes
        self.tables: dict[int, dict[int, Table]] = {variable: {} for variable in sizes}
        self.neighbours: dict[int, set[int]] = {variable: set() for variable in sizes}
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
