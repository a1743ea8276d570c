"""Finds what repeats from layer to layer, in time linear in the program."""

from array import array
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

_PERIODS_TRIED = 24
_LONGEST_PERIOD = 4096
_LEAST_SAVED = 8
"""A short repeat is easier to read written out."""


class Run(NamedTuple):
    """`period` items from `start` on, which are repeated `times` times."""

    start: int
    period: int
    times: int


def runs(keys: Sequence[Hashable]) -> Iterator[Run]:
    """Cut a sequence into repeats and the stretches between them.

    The periods that are tried at a place are the distances to the next occurrences of its key.
    """
    numbers: dict[Hashable, int] = {}
    tokens = memoryview(array("i", [numbers.setdefault(key, len(numbers)) for key in keys]))
    again, seen = [len(keys)] * len(keys), dict[int, int]()
    for at in reversed(range(len(keys))):
        again[at], seen[tokens[at]] = seen.get(tokens[at], len(keys)), at
    at = done = 0
    while at < len(keys):
        best, later = Run(at, 1, 1), at
        for _ in range(_PERIODS_TRIED):
            later = again[later]
            period, times = later - at, 1
            if period > min(_LONGEST_PERIOD, len(keys) - later):
                break
            while tokens[at:later] == tokens[at + times * period : later + times * period]:
                times += 1
            if period * (times - 1) > best.period * (best.times - 1):
                best = Run(at, period, times)
        if best.period * (best.times - 1) < _LEAST_SAVED:
            at += 1
            continue
        if done < at:
            yield Run(done, at - done, 1)
        yield best
        at = done = at + best.period * best.times
    if done < at:
        yield Run(done, at - done, 1)
