"""The linear relaxation of a sum of pairwise cost tables, solved by passing messages.

The method is Kolmogorov's sequential tree-reweighted message passing (TRW-S). Variables whose surroundings
look alike are first tied together, so a repeated layer, with its gradient and its update, is solved once.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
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


def relax(
    own: Mapping[int, Costs], pairs: Pairs, constant: float, gap: float = GOOD_ENOUGH, known: float = math.inf
) -> Relaxed:
    """Rank the values of the variables in `own`. Equal tables must be one object.

    The work ends once the best solution is within `gap` of the bound, as a share of its cost. That may be one
    that the caller has, for which the tables add up to `known`.
    """
    classes = _classes(own, pairs)
    tied = _Tied(own, pairs, classes)
    sweeps = min(max(_BUDGET // max(tied.work, 1), _LEAST_SWEEPS), _MOST_SWEEPS)
    found: dict[tuple[int, ...], float] = {}

    def rounded(sweeps: int) -> tuple[tuple[int, ...], float]:
        """A solution after so many more sweeps, and the bound."""
        bound = [tied.sweep(turn % 2 == 0, bounds=turn == sweeps - 1) for turn in range(sweeps)][-1]
        choices = tied.rounded()
        found[choices] = tied.cost(choices)
        return choices, bound

    def is_closed(bound: float) -> bool:
        return (least := min(known, *found.values())) - bound <= gap * (least + constant)

    bounds: list[float] = []
    for _ in range(0, sweeps, _SWEEPS_PER_ROUNDING):
        choices, bound = rounded(_SWEEPS_PER_ROUNDING)
        bounds.append(bound)
        has_stalled = len(bounds) > _PATIENCE and bound - bounds[-1 - _PATIENCE] < gap / 4 * bound
        if is_closed(bound) or has_stalled:
            break
    beliefs = [each.terms.sum(axis=0).argsort(kind="stable").tolist() for each in tied.variables]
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
    """A table seen from one of its variables, whose values are its rows, and the message to the other."""

    other: int
    costs: Costs
    outgoing: Costs


class _Variable(NamedTuple):
    """A class of tied variables. `terms` has a row for the message along each arc, and then its own costs."""

    earlier: list[_Arc]
    later: list[_Arc]
    terms: Costs


class _Tied:
    """The problem in which each class of variables takes one value, and the messages passed so far."""

    def __init__(self, own: Mapping[int, Costs], pairs: Pairs, classes: Mapping[int, int]) -> None:
        tables = {id(costs): costs for costs in (*own.values(), *pairs.values())}
        # Messages are subtracted from sums, where FORBIDDEN would leave no digit of the other costs.
        largest = max(costs.max(where=costs < FORBIDDEN / 2, initial=1) for costs in tables.values())
        self.ceiling = largest * (len(own) + len(pairs))
        tables = {key: np.minimum(costs, self.ceiling) for key, costs in tables.items()}
        members = Counter((classes[variable], id(costs)) for variable, costs in own.items())
        costs_of = [count * tables[table] for (_, table), count in members.items()]
        merged: dict[tuple[int, int], Costs] = {}
        edges = Counter(
            (classes[first], classes[second], id(each)) for (first, second), each in pairs.items()
        )
        for (first, second, table), count in edges.items():
            costs = count * tables[table]
            if first == second:
                costs_of[first] += costs.diagonal()
            else:
                ends = min(first, second), max(first, second)
                merged[ends] = merged.get(ends, 0) + (costs if first < second else costs.T)
        degrees = Counter(chain.from_iterable(merged))
        self.variables = [
            _Variable([], [], np.vstack([np.zeros((degrees[at], len(costs))), costs]))
            for at, costs in enumerate(costs_of)
        ]
        # In this order each variable has all its earlier arcs before any of its later ones.
        for (first, second), costs in sorted(merged.items()):
            early, late = self.variables[first], self.variables[second]
            to_early, to_late = (each.terms[len(each.earlier) + len(each.later)] for each in (early, late))
            early.later.append(_Arc(second, np.ascontiguousarray(costs), to_late))
            late.earlier.append(_Arc(first, np.ascontiguousarray(costs.T), to_early))
        self.work = sum(costs.size + _OVERHEAD for costs in merged.values())

    def sweep(self, forward: bool, bounds: bool) -> float:
        """Pass messages from each variable to those ahead of it. If it `bounds`, gives a lower bound.

        A variable's belief is shared among the chains through it. Those that end there add to the bound.
        """
        bound, total, least = 0.0, np.add.reduce, np.minimum.reduce
        for earlier, later, terms in self.variables if forward else reversed(self.variables):
            chains = max(len(earlier), len(later), 1)
            ahead, first = (later, len(earlier)) if forward else (earlier, 0)
            share = total(terms) if chains == 1 else total(terms) / chains
            if bounds and len(ahead) < chains:
                bound += (chains - len(ahead)) * float(least(share))
            for row, (_, costs, outgoing) in enumerate(ahead, first):
                least(costs + (share - terms[row])[:, None], 0, out=outgoing)
        return bound

    def commit(self, variable: int, value: int) -> None:
        """Rule out a variable's other values."""
        own = self.variables[variable].terms[-1]
        own += self.ceiling * (np.arange(len(own)) != value)

    def rounded(self) -> tuple[int, ...]:
        """A solution: each variable's best value, given the earlier values and the later messages."""
        choices: list[int] = []
        for earlier, _, terms in self.variables:
            total = np.add.reduce(terms[len(earlier) :])
            for other, costs, _ in earlier:
                total += costs[:, choices[other]]
            choices.append(int(total.argmin()))
        return tuple(choices)

    def cost(self, choices: Sequence[int]) -> float:
        total = 0.0
        for (_, later, terms), choice in zip(self.variables, choices):
            total += terms.item(-1, choice)
            for other, costs, _ in later:
                total += costs.item(choice, choices[other])
        return total
