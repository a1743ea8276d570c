"""The gaps between the uses of values, in which they could be dropped, each with a price."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distir.graph.nodes import Value

LEAST_PRICE = 1e-16
"""The seconds for a byte that even a free op, such as a view, starts from."""


class Gap(NamedTuple):
    """Two positions between which nothing uses a value."""

    value: Value
    start: int
    end: int


class Gaps:
    """Gaps in arrays, so that the cheapest of those that are open at a position is quickly found."""

    def __init__(self, positions: int) -> None:
        self._positions, self._gaps = positions, list[Gap]()
        self._ends = np.zeros((5, 64), np.int64)
        self._prices = np.full(64, math.inf)
        self._offers = self._prices
        """The prices of the gaps that are open at `_at`, and infinity for the others."""
        self._at: tuple[int, int, int, Sequence[int]] | None = None

    def add(self, gap: Gap, phase: int, early: int, late: int, price: float) -> None:
        """Add a gap that reaches from one task of a phase to another."""
        if (index := len(self._gaps)) == len(self._prices):
            self._ends = np.pad(self._ends, [(0, 0), (0, index)])
            self._prices, self._at = np.pad(self._prices, (0, index), constant_values=math.inf), None
        self._gaps.append(gap)
        self._ends[:, index] = gap.start, gap.end, phase, early, late
        self.put_back(index, price)

    def put_back(self, index: int, price: float) -> None:
        """Offer a gap at a price."""
        self._prices[index] = max(price, LEAST_PRICE)
        if self._at:
            self._offers[index : index + 1] = self._offered(slice(index, index + 1), *self._at)

    def take_cheapest(
        self, at: int, phase: int, task: int, done: Sequence[int]
    ) -> tuple[int, float, Gap] | None:
        """Take out the cheapest gap that some micro-batch is in at a position of a task, when each task has
        `done` so many trips. Of equal prices the longest gap goes first."""
        if self._at != (at, phase, task, done):
            self._at = at, phase, task, done
            self._offers = self._offered(slice(None), *self._at)
        if self._offers[index := int(self._offers.argmin())] == math.inf:
            return None
        price = float(self._prices[index])
        self._prices[index] = self._offers[index] = math.inf
        return index, price, self._gaps[index]

    def _offered(self, some: slice, at: int, phase: int, task: int, done: Sequence[int]) -> np.ndarray:
        start, end, phases, early, late = self._ends[:, some]
        ahead = np.take(done, early, mode="clip") - np.take(done, late, mode="clip")
        count = ahead + ((early == task) & (at > start)) - ((late == task) & (at >= end))
        ties = 1 - (end - start) / self._positions / 1000
        return np.where((phases == phase) & (count > 0), self._prices[some] * ties, math.inf)
