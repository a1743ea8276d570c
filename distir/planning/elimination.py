"""Minimises a sum of cost tables by eliminating variables in min-plus arithmetic."""

import heapq
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Costs = NDArray[np.float64]
Table = tuple[tuple[int, ...], Costs]
"""Distinct variables, and a cost for each combination of their values."""

MAX_CHAIN_WORK = 1 << 28
"""The largest table summed for a variable with two neighbours: one min-plus matrix product."""
MAX_WIDE_WORK = 1 << 20
"""The same for more neighbours, whose results go on growing."""
WIDE_BUDGET = 1 << 29
"""Once this much has gone into new wide tables, only small ones are made, so that time stays linear."""
SMALL_WIDE_WORK = 1 << 16
_IN_CACHE = 1 << 17
_MOST_NEIGHBOURS = 32


class Solution(NamedTuple):
    """A value for each variable, their total cost, and whether that is known to be the least."""

    choices: list[int]
    cost: float
    exact: bool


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


class Eliminator:
    """Remembers each elimination by the identity of its tables, so a repeated layer is solved once.

    Costs should be whole numbers: sums are then exact, and what each layer passes to the next soon repeats.
    """

    def __init__(self) -> None:
        self._done: dict[tuple[Any, ...], _Elimination] = {}
        self._vectors: dict[bytes, Costs] = {}
        self._wide_work = 0

    def minimize(
        self, sizes: Sequence[int], tables: Sequence[Table], incumbent: Sequence[int], turn: int = 0
    ) -> Solution:
        """Where a table would grow too large a variable keeps its `incumbent` value; `turn` varies which."""
        graph = _Graph(sizes, tables)
        choices, exact = list(incumbent), True
        trail: list[tuple[int, list[int], _Elimination]] = []
        queue = [(graph.work(v), v) for v, held in enumerate(graph.tables) if held]
        heapq.heapify(queue)
        while queue:
            work, variable = heapq.heappop(queue)
            if not graph.tables[variable] or work != graph.work(variable):
                continue
            around = sorted(graph.neighbours[variable])
            wide = MAX_WIDE_WORK if self._wide_work < WIDE_BUDGET else SMALL_WIDE_WORK
            if len(around) > 1 and work > (MAX_CHAIN_WORK if len(around) == 2 else wide):
                busiest = sorted([variable, *around], key=lambda v: -len(graph.neighbours[v]))
                held = busiest[turn % 3]
                around, exact = [variable, *graph.neighbours[held]], False
                for scope, costs in graph.remove(held):
                    rest = tuple(v for v in scope if v != held)
                    graph.add(rest, self._slice(costs, scope.index(held), choices[held]))
            else:
                step = self._eliminate([variable, *around], graph.remove(variable), sizes)
                graph.constant += step.offset
                graph.add(tuple(around), step.message)
                trail.append((variable, around, step))
            for other in around:
                heapq.heappush(queue, (graph.work(other), other))
        for variable, around, step in reversed(trail):
            choices[variable] = step.choose(tuple([choices[v] for v in around]))
        return Solution(choices, graph.constant, exact)

    def _slice(self, costs: Costs, axis: int, index: int) -> Costs:
        return self._shared(np.take(costs, index, axis))

    def _shared(self, costs: Costs) -> Costs:
        return self._vectors.setdefault(costs.tobytes(), costs) if costs.ndim == 1 else costs

    def _eliminate(self, order: list[int], tables: list[Table], sizes: Sequence[int]) -> _Elimination:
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
