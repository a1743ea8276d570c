"""Chooses every op's split so that the whole program costs least."""

import copy
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from distir.layout import Layout, Tensor
from distir.planning.choices import Chooser, Side, SplitTable
from distir.planning.cost import CostModel
from distir.planning.elimination import Solution, Table, minimize
from distir.planning.factors import Split
from distir.planning.pending import WIDE, has_wide_terms
from distir.planning.relaxation import FORBIDDEN, GOOD_ENOUGH, Costs
from distir.planning.reshard import reshard_seconds

SHUNNED = 256
"""It is finite so that, where such a change cannot be avoided, the rest of the plan still counts."""
MAX_ROUNDS = 6
ROUGH_GAP = 2e-3
EXACT_AXES = 3
"""On more mesh axes than this, the options are too many to weigh all at once."""
MOST_OPTIONS = 600
"""Nor are three axes weighed at once if an op would have more options than this."""


Changes = Callable[[Layout, Layout], bool]
"""Tells some changes of layout from the others."""


class Edge(NamedTuple):
    """A result of one variable is wanted as an operand of another. `written` marks a user's reshard.

    The changes that are `shunned` cost as much more as `SHUNNED` transfers of the whole tensor.
    """

    producer: int
    result: int
    consumer: int
    operand: int
    tensor: Tensor
    repeats: float = 1
    written: bool = False
    shunned: Changes | None = None


class MemoryPrice(NamedTuple):
    """Seconds charged for each byte that an op holds beyond its allowance, and for each that is resident."""

    seconds: float = 0.0
    allowance: float = 0.0
    resident: float = 0.0


_FREE = MemoryPrice()


@dataclass
class Problem:
    """Variables in program order, each with its options and how often it runs."""

    choosers: list[Chooser] = field(default_factory=list)
    repeats: list[float] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)

    def add(self, chooser: Chooser, repeats: float = 1) -> int:
        self.choosers.append(chooser)
        self.repeats.append(repeats)
        return len(self.choosers) - 1


class Search:
    """Weighs two mesh axes at once, or three where that is cheap. Otherwise it re-chooses pairs in turn.

    A `rough` search is for costs that are only a guide. It stops sooner.
    """

    def __init__(self, problem: Problem, cost: CostModel, strict: bool = False, rough: bool = False) -> None:
        self.problem, self.cost, self.strict, self.rough = problem, cost, strict, rough
        self._gap = ROUGH_GAP if rough else GOOD_ENOUGH
        # Whole numbers of ticks add exactly, so ties break alike in every layer and on every machine.
        self.tick = min(1 / cost.flops, 1 / cost.bandwidth, 1e-9) / 16
        self._own: dict[tuple[Chooser, SplitTable, float, MemoryPrice], Costs] = {}
        self._edges: dict[tuple[Side, Side, Tensor, float, bool, Changes | None, float], Costs | None] = {}
        self._seconds: dict[tuple[tuple[Layout, ...], tuple[Layout, ...], Tensor, float], Costs] = {}
        self._distinct = set(problem.choosers)
        self._reductions = frozenset().union(*(each.reductions for each in self._distinct))
        self._fused: Iterable[float] = itertools.repeat(1)
        self.seconds = 0.0
        """What the last solution costs."""

    def fusing(self, fused: Sequence[float]) -> "Search":
        """This search, if each edge's collectives were to share their latency among so many tensors."""
        hopeful = copy.copy(self)  # what is priced already serves both
        hopeful._fused = fused
        return hopeful

    def solve(self, memory: MemoryPrice = _FREE) -> list[Split]:
        """A split for each variable."""
        meshes = {chooser.mesh for chooser in self._distinct}
        axes = sorted({axis for mesh in meshes for axis, n in enumerate(mesh.shape) if n > 1})
        if len(axes) <= 2:
            unsplit = {chooser: chooser.factors.unsplit for chooser in self._distinct}
            splits, best = self._improve([unsplit[each] for each in self.problem.choosers], axes, memory)
            if best.is_settled:
                return splits
            moves = [(axis,) for axis in axes]
            return self._descend(splits, moves if self.rough else [*moves, tuple(axes)], memory, best.cost)
        pairs = list(itertools.combinations(axes, 2))
        splits = self._descend(self._follow(), pairs, memory)
        roles = max(len(chooser.roles(self._reductions)) for chooser in self._distinct)
        few = len(axes) <= EXACT_AXES and (roles + 1) ** len(axes) <= MOST_OPTIONS
        if few and not (memory.seconds or self.rough):  # a price is a rough guide, and is tried often
            better, _ = self._improve(splits, axes, memory)
            if better != splits:
                splits = self._descend(better, pairs, memory)
        return splits

    def _descend(
        self, splits: list[Split], moves: Sequence[Sequence[int]], memory: MemoryPrice, least: float = np.inf
    ) -> list[Split]:
        """Re-choose each of some sets of axes in turn, until none improves on a plan that costs `least`."""
        idle = 0 if least == np.inf else 1
        for turn in range(MAX_ROUNDS * len(moves)):
            found, solution = self._improve(splits, moves[turn % len(moves)], memory, turn // len(moves))
            idle = 1 if solution.cost < least * (1 - self._gap) else idle + 1
            if solution.cost < least:
                splits, least = found, solution.cost
            if idle >= len(moves):
                break
        return splits

    def _follow(self) -> list[Split]:
        """A first plan: each op keeps what it can of its operands' layouts."""
        arriving: list[list[Edge]] = [[] for _ in self.problem.choosers]
        for edge in self.problem.edges:
            arriving[edge.consumer].append(edge)
        choosers, splits = self.problem.choosers, list[Split | None]([None] * len(arriving))

        def settle(variable: int) -> Split:
            chooser = choosers[variable]
            given: list[Layout | None] = [None] * len(chooser.factors.operands)
            if given:
                for edge in arriving[variable]:
                    if (split := splits[edge.producer]) is not None:
                        given[edge.operand] = choosers[edge.producer].layouts(split)[1][edge.result]
            splits[variable] = found = chooser.follow(tuple(given))
            return found

        return [settle(variable) for variable in range(len(choosers))]

    def _improve(
        self, splits: list[Split], axes: Sequence[int], memory: MemoryPrice, turn: int = 0
    ) -> tuple[list[Split], Solution]:
        """The best plan among those that differ from `splits` only along `axes`."""
        offered: dict[tuple[Chooser, Split, float], tuple[SplitTable, int, Costs]] = {}
        for key in dict.fromkeys(keys := list(zip(self.problem.choosers, splits, self.problem.repeats))):
            chooser, split, repeats = key
            menu = chooser.menu(split, axes, self._reductions)
            offered[key] = menu, menu.splits.index(split), self._own_costs(chooser, menu, repeats, memory)
        offers = [offered[key] for key in keys]
        menus, incumbent = [offer[0] for offer in offers], [offer[1] for offer in offers]
        sizes = [len(menu.splits) for menu in menus]
        tables: list[Table] = [
            ((at,) * own.ndim, own) for at, (_, _, own) in enumerate(offers) if own.ndim or own
        ]
        for edge, fused in zip(self.problem.edges, self._fused):
            producer, result, consumer, operand, tensor, repeats, written, shunned = edge
            source, target = menus[producer].results[result], menus[consumer].operands[operand]
            try:
                costs = self._edges[kind := (source, target, tensor, repeats, written, shunned, fused)]
            except KeyError:
                costs = self._edges[kind] = self._edge_costs(*kind)
            if costs is not None and producer != consumer:
                scope = (producer,) * (sizes[producer] > 1) + (consumer,) * (sizes[consumer] > 1)
                tables.append((scope, costs))
        solution = minimize(sizes, tables, incumbent, turn, self._gap)
        self.seconds = solution.cost * self.tick
        return [menu.splits[choice] for menu, choice in zip(menus, solution.choices)], solution

    def _ticks(self, seconds: Costs) -> Costs:
        return np.minimum(np.rint(seconds / self.tick), FORBIDDEN).squeeze()

    def _own_costs(self, chooser: Chooser, menu: SplitTable, repeats: float, memory: MemoryPrice) -> Costs:
        key = chooser, menu, repeats, memory
        if key not in self._own:
            work, traffic = np.array([chooser.seconds(split, self.cost) for split in menu.splits]).T
            seconds = np.where((traffic > 0) & self.strict, np.inf, work + traffic) * repeats
            if memory.seconds:
                held = np.array([chooser.local_bytes(split, chooser.held) for split in menu.splits])
                seconds += memory.seconds * np.maximum(held - memory.allowance, 0)
            if memory.resident and chooser.is_resident:
                last = [0] * (len(chooser.tensors) - 1) + [1]
                seconds += memory.resident * np.array(
                    [chooser.local_bytes(each, last) for each in menu.splits]
                )
            # Mesh order wins ties, since every spelling of a layout can say it.
            self._own[key] = self._ticks(seconds + menu.reordered * self.tick)
        return self._own[key]

    def _edge_costs(
        self,
        source: Side,
        target: Side,
        tensor: Tensor,
        repeats: float,
        written: bool,
        shunned: Changes | None,
        fused: float,
    ) -> Costs | None:
        pairs = source.layouts, target.layouts, tensor, fused
        if pairs not in self._seconds:
            seconds = reshard_seconds(tensor, source.layouts, target.layouts, self.cost, fused)
            if wide := [at for at, old in enumerate(source.layouts) if has_wide_terms(tensor.dtype, old)]:
                sums, as_wide = [source.layouts[at] for at in wide], Tensor(tensor.shape, WIDE)
                seconds[wide] = reshard_seconds(as_wide, sums, target.layouts, self.cost, fused)
            places = {layout: at for at, layout in enumerate(target.layouts)}
            # A free step still costs a tick, so that none is taken for nothing.
            changed = np.arange(len(places)) != np.array([[places.get(s, -1)] for s in source.layouts])
            self._seconds[pairs] = np.maximum(seconds, changed * self.tick)
        seconds = self._seconds[pairs]
        if self.strict and not written:
            seconds = np.where(seconds > self.tick, np.inf, seconds)
        if shunned:
            barred = [[shunned(old, new) for new in target.layouts] for old in source.layouts]
            flat = self.cost.latency + tensor.nbytes / self.cost.bandwidth
            whole = seconds.max(where=np.isfinite(seconds), initial=flat)
            seconds = seconds + np.where(barred, SHUNNED * whole, 0)
        costs = self._ticks(seconds * repeats).reshape(seconds.shape)
        return costs[source.index][:, target.index].squeeze() if costs.any() else None
