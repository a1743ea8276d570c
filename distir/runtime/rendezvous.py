"""Runs ranks in turn, each until it waits for others. Shared by the simulator and the verifier."""

from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from distir.errors import DistirError, Location, RunError


class Waiting(Protocol):
    """What a rank waits for: anything that names the group which must all come."""

    @property
    def group(self) -> tuple[int, ...]: ...


W = TypeVar("W", bound=Waiting)
R = TypeVar("R")


def run_together(
    ranks: Mapping[int, Generator[W, Any, R]],
    meet: Callable[[list[W]], Sequence[Any]],
    describe: Callable[[W], tuple[str, Location | None]],
) -> dict[int, R]:
    """Every wait blocks. When a whole group waits for that group, `meet` gives each member its reply."""
    ready: deque[tuple[int, Any]] = deque((rank, None) for rank in ranks)
    arrived: dict[tuple[int, ...], dict[int, W]] = {}
    finished: dict[int, R] = {}
    while ready:
        rank, reply = ready.popleft()
        try:
            wait = ranks[rank].send(reply)
        except StopIteration as stop:
            finished[rank] = stop.value
            continue
        except RunError as error:
            raise on_rank(error, rank) if len(ranks) > 1 else error from error.__cause__
        members = arrived.setdefault(wait.group, {})
        members[rank] = wait
        if len(members) == len(wait.group):
            del arrived[wait.group]
            ready.extend(zip(wait.group, meet([members[member] for member in wait.group])))
    if arrived:
        waits = {rank: wait for members in arrived.values() for rank, wait in members.items()}
        rank = min(waits)
        absent = next(member for member in waits[rank].group if member not in arrived[waits[rank].group])
        if absent in waits:
            what, where = describe(waits[absent])
            reason = f"waits in {what}" + (f" at {where}" if where else "")
        else:
            reason = "has finished" if absent in ranks else "is not part of this run"
        what, where = describe(waits[rank])
        raise RunError(f"deadlock: rank {rank} waits in {what} for rank {absent}, which {reason}", where)
    return finished


def on_rank(error: DistirError, rank: int) -> RunError:
    """An error with the rank on which it arose."""
    return RunError(f"on rank {rank}, {error.cause}", error.location)


def mismatch(ranks: Sequence[int], described: Sequence[tuple[str, Location | None]]) -> RunError:
    """The error for two ranks that came to one group for different collectives."""
    (first, here), (second, there) = described
    return RunError(
        f"mismatched collectives: rank {ranks[0]} runs {first}, but rank {ranks[1]} runs {second}"
        + (f" at {there}" if there else ""),
        here,
    )
