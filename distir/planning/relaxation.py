"""The linear relaxation of a sum of pairwise cost tables, solved by passing messages.

The method is Kolmogorov's sequential tree-reweighted message passing (TRW-S). Variables whose surroundings
look alike are first tied together, so a repeated layer, with its gradient and its update, is solved once.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Costs = NDArray[np.float64]
Pairs = Mapping[tuple[int, int], Costs]

FORBIDDEN = 1e40
"""The cost of what must not be chosen."""
GOOD_ENOUGH = 1e-4
"""The gap between a solution and the bound, as a share of the solution's cost, at which the search ends."""

_CLASSES = 400
"""Variables are told apart by ever wider surroundings until there are this many kinds of them."""
_LEAST_RADIUS = 2
_MOST_SWEEPS, _LEAST_SWEEPS, _SWEEPS_PER_ROUNDING = 300, 12, 4
_BUDGET = 1 << 30
"""The table entries that all sweeps may read, where each table counts for `_OVERHEAD` more."""
_OVERHEAD = 4096
_PATIENCE = 8
"""For how many roundings the bound may stay nearly as it was."""
_STAGES = 24
"""In how many parts the variables are committed to their values."""


class Relaxed(NamedTuple):
    """For each variable its values, the most promising first, and the bound that the relaxation gives.

    The first values together are the best solution met. Where only some of the surroundings of tied
    variables are alike, the bound is one on the solutions that keep them tied.
    """

    ranked: dict[int, tuple[int, ...]]
    bound: float


def relax(own: Mapping[int, Costs], pairs: Pairs, constant: float, gap: float = GOOD_ENOUGH) -> Relaxed:
    """Rank the values of the variables in `own`. Equal tables must be one object.

    The work ends once the best solution is within `gap` of the bound, as a share of its cost.
    """
    classes = _classes(own, pairs)
    tied = _Tied(own, pairs, classes)
    sweeps = min(max(_BUDGET // max(tied.work, 1), _LEAST_SWEEPS), _MOST_SWEEPS)
    found: dict[tuple[int, ...], float] = {}

    def rounded(sweeps: int) -> tuple[tuple[int, ...], float]:
        """A solution after so many more sweeps, and the bound."""
        bound = [tied.sweep(forward=turn % 2 == 0) for turn in range(sweeps)][-1]
        choices = tied.rounded()
        found[choices] = tied.cost(choices)
        return choices, bound

    def is_closed(bound: float) -> bool:
        return (least := min(found.values())) - bound <= gap * (least + constant)

    bounds: list[float] = []
    for _ in range(0, sweeps, _SWEEPS_PER_ROUNDING):
        choices, bound = rounded(_SWEEPS_PER_ROUNDING)
        bounds.append(bound)
        has_stalled = len(bounds) > _PATIENCE and bound - bounds[-1 - _PATIENCE] < gap / 4 * bound
        if is_closed(bound) or has_stalled:
            break
    beliefs = [tied.belief(at).argsort(kind="stable").tolist() for at in range(len(tied.own))]
    # Where several solutions are equally good, rounding may mix them. Committing to one bit by bit does not.
    stages = min(_STAGES, sweeps // _SWEEPS_PER_ROUNDING)
    for stage in range(stages):
        if is_closed(bound):
            break
        for at in range(len(choices) * stage // stages, len(choices) * (stage + 1) // stages):
            tied.commit(at, choices[at])
        choices, _ = rounded(_SWEEPS_PER_ROUNDING)
    best = sorted(found, key=found.__getitem__)[:2]
    ranked = [tuple(dict.fromkeys([*(each[at] for each in best), *rest])) for at, rest in enumerate(beliefs)]
    return Relaxed({variable: ranked[at] for variable, at in classes.items()}, bound + constant)


def _classes(own: Mapping[int, Costs], pairs: Pairs) -> dict[int, int]:
    """A number for each variable, in order of first use, by colour refinement."""
    around: dict[int, list[tuple[int, int, int]]] = {variable: [] for variable in own}
    for (first, second), costs in pairs.items():
        around[first].append((id(costs), 0, second))
        around[second].append((id(costs), 1, first))
    classes, count = {variable: id(costs) for variable, costs in own.items()}, 0
    for radius in range(len(own)):
        numbers: dict[object, int] = {}
        finer = {
            variable: numbers.setdefault(
                (classes[variable], *sorted([(table, end, classes[other]) for table, end, other in edges])),
                len(numbers),
            )
            for variable, edges in around.items()
        }
        if len(numbers) == count or (len(numbers) > _CLASSES and radius >= _LEAST_RADIUS):
            break
        classes, count = finer, len(numbers)
    return classes


class _Arc(NamedTuple):
    """A table seen from one of its variables, whose values are its rows, and the messages to each end."""

    other: int
    costs: Costs
    incoming: Costs
    outgoing: Costs


class _Tied:
    """The problem in which each class of variables takes one value, and the messages passed so far."""

    def __init__(self, own: Mapping[int, Costs], pairs: Pairs, classes: Mapping[int, int]) -> None:
        tables = {id(costs): costs for costs in (*own.values(), *pairs.values())}
        # Messages are subtracted from sums, where FORBIDDEN would leave no digit of the other costs.
        largest = max(costs.max(where=costs < FORBIDDEN / 2, initial=1) for costs in tables.values())
        self.ceiling = largest * (len(own) + len(pairs))
        tables = {key: np.minimum(costs, self.ceiling) for key, costs in tables.items()}
        members = Counter((classes[variable], id(costs)) for variable, costs in own.items())
        self.own = [count * tables[table] for (_, table), count in members.items()]
        merged: dict[tuple[int, int], Costs] = {}
        edges = Counter(
            (classes[first], classes[second], id(each)) for (first, second), each in pairs.items()
        )
        for (first, second, table), count in edges.items():
            costs = count * tables[table]
            if first == second:
                self.own[first] += costs.diagonal()
            else:
                ends = min(first, second), max(first, second)
                merged[ends] = merged.get(ends, 0) + (costs if first < second else costs.T)
        self.earlier: list[list[_Arc]] = [[] for _ in self.own]
        self.later: list[list[_Arc]] = [[] for _ in self.own]
        for (first, second), costs in merged.items():
            to_first, to_second = map(np.zeros, costs.shape)
            self.later[first].append(_Arc(second, np.ascontiguousarray(costs), to_first, to_second))
            self.earlier[second].append(_Arc(first, np.ascontiguousarray(costs.T), to_second, to_first))
        self.work = sum(costs.size + _OVERHEAD for costs in merged.values())

    def belief(self, variable: int) -> Costs:
        """What each value of a variable costs the whole problem, up to a constant."""
        return sum(
            (arc.incoming for arc in self.earlier[variable] + self.later[variable]), self.own[variable]
        )

    def sweep(self, forward: bool) -> float:
        """Pass messages from each variable to those ahead of it. Gives a lower bound."""
        ahead, behind = (self.later, self.earlier) if forward else (self.earlier, self.later)
        bound = 0.0
        for variable in range(len(self.own))[:: 1 if forward else -1]:
            belief = self.belief(variable)
            bound += (least := belief.min())
            share = (belief - least) / max(len(ahead[variable]), len(behind[variable]), 1)
            for _, costs, incoming, outgoing in ahead[variable]:
                (costs + (share - incoming)[:, None]).min(axis=0, out=outgoing)
                bound += (least := outgoing.min())
                outgoing -= least
        return float(bound)

    def commit(self, variable: int, value: int) -> None:
        """Rule out a variable's other values."""
        self.own[variable] += self.ceiling * (np.arange(len(self.own[variable])) != value)

    def rounded(self) -> tuple[int, ...]:
        """A solution: each variable's best value, given the earlier values and the later messages."""
        choices: list[int] = []
        for own, earlier, later in zip(self.own, self.earlier, self.later):
            terms = [*(arc.costs[:, choices[arc.other]] for arc in earlier), *(arc.incoming for arc in later)]
            choices.append(int(sum(terms, own).argmin()))
        return tuple(choices)

    def cost(self, choices: Sequence[int]) -> float:
        return float(
            sum(
                own[choice] + sum(arc.costs[choice, choices[arc.other]] for arc in later)
                for own, choice, later in zip(self.own, choices, self.later)
            )
        )
