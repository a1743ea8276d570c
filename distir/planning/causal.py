"""The work of causal attention, and how ranks share it evenly.

The last query sees every key, and each earlier one a key fewer. So with queries split in order, the last rank
does about twice the mean. Work here is the area that is seen of the matrix of scores.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from distir.planning.splice import Cuts, Run, shards

_LEAST_GAIN = 0.02
"""Queries stay in place unless trading them spares the busiest rank this much of its work."""


class Sharing(NamedTuple):
    """How the queries are dealt out, and the part of its scores that the busiest rank then works out."""

    runs: Sequence[Run]
    """A permutation of the queries that is its own inverse. With no runs, they stay in place."""
    share: float


def share_of(queries: int, keys: int, held: Iterable[Iterable[range]], first_keys: int) -> float:
    """The most that any of some sets of queries sees of the first keys, as a part of the largest's scores."""

    def area_before(query: int) -> float:
        seen = max(query + keys - queries, 0)
        return min(seen, first_keys) ** 2 / 2 + max(seen - first_keys, 0) * first_keys

    sets = [list(ranges) for ranges in held]
    most = max(sum(area_before(rows.stop) - area_before(rows.start) for rows in ranges) for ranges in sets)
    return most / max(max(sum(map(len, ranges)) for ranges in sets) * first_keys, 1)


def sharing(
    queries: int, keys: int, query_cuts: Cuts = (), key_cuts: Cuts = (), trade: bool = True
) -> Sharing:
    """The sharing of split attention. If `trade` allows and it pays, rank r of P trades the first half of its
    queries with rank P - 1 - r. That evens the work as a zigzag order does, but moves only half of them."""
    spans, first_keys = shards(queries, query_cuts), shards(keys, key_cuts)[0][1]
    in_place = Sharing((), share_of(queries, keys, ([range(*span)] for span in spans), first_keys))
    if not trade:
        return in_place
    held: list[list[Run]] = []
    for (start, stop), (other, end) in zip(spans, reversed(spans)):
        half = min(stop - start, end - other) // 2
        held.append([Run(0, other, start, half), Run(0, start + half, start + half, stop - start - half)])
    share = share_of(queries, keys, ([run.sources for run in runs] for runs in held), first_keys)
    if share >= in_place.share * (1 - _LEAST_GAIN):
        return in_place
    return Sharing([run for runs in held for run in runs], share)
