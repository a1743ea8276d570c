"""Runs ranks in turn, each until it waits for others. Shared by the simulator and the verifier."""

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from distir.errors import DistirError, Location, RunError


class Waiting(Protocol):
    """What a rank asks for: anything that names the group which must all come."""

    @property
    def group(self) -> tuple[int, ...]: ...


W = TypeVar("W", bound=Waiting)
R = TypeVar("R")


class Flight(Generic[W]):
    """An async op on one rank. Its requests, all to one group, are answered while the rank goes on.

    A rank starts it by yielding it, and is sent None or a function to call between its ops, which moves the
    transport along. `request` is the one that is due, or None once there is a `result`.
    """

    def __init__(self, talk: Generator[W, Any, Any]) -> None:
        self._talk = talk
        self.request: W | None = None
        self.result: Any = None
        self.answer(None)

    def answer(self, reply: Any) -> None:
        try:
            self.request = self._talk.send(reply)
        except StopIteration as stop:
            self.request, self.result = None, stop.value


@dataclass(frozen=True, slots=True)
class Wait(Generic[W]):
    """What a rank yields in order to go on only when a flight has its result."""

    flight: Flight[W]


def single(request: W) -> Generator[W, Any, Any]:
    """A generator that makes one request, and returns the reply."""
    return (yield request)


def run_together(
    ranks: Mapping[int, Generator[W | Flight[W] | Wait[W], Any, R]],
    meet: Callable[[list[W]], Sequence[Any]],
    describe: Callable[[W], tuple[str, Location | None]],
) -> dict[int, R]:
    """Each rank's result. A plain request blocks, as a flight does that is waited for at once.

    A group takes its members' requests in order. When it has one from each, `meet` gives their replies.
    """
    ready: deque[tuple[int, Any]] = deque((rank, None) for rank in ranks)
    queues: dict[tuple[int, ...], dict[int, deque[Flight[W]]]] = defaultdict(dict)
    blocked: dict[int, Flight[W]] = {}
    finished: dict[int, R] = {}

    def advance(rank: int, step: Callable[[Any], Any], reply: Any) -> Any:
        try:
            return step(reply)
        except RunError as error:
            raise on_rank(error, rank) if len(ranks) > 1 else error from error.__cause__

    def start(rank: int, flight: Flight[W]) -> None:
        group = _due(flight).group
        (members := queues[group]).setdefault(rank, deque()).append(flight)
        while len(members) == len(group):
            flights = [members[member][0] for member in group]
            for member, each, reply in zip(group, flights, meet(list(map(_due, flights)))):
                advance(member, each.answer, reply)
                if each.request is None:
                    members[member].popleft()
                    if not members[member]:
                        del members[member]
                    if blocked.get(member) is each:
                        ready.append((member, blocked.pop(member).result))

    def take_turn(rank: int, reply: Any) -> None:
        try:
            asked = advance(rank, ranks[rank].send, reply)
        except StopIteration as stop:
            finished[rank] = stop.value
            return
        if isinstance(asked, Flight):
            start(rank, asked)
            ready.append((rank, None))
        elif not isinstance(asked, Wait):
            blocked[rank] = Flight(single(asked))
            start(rank, blocked[rank])
        elif asked.flight.request is None:
            ready.append((rank, asked.flight.result))
        else:
            blocked[rank] = asked.flight

    while ready:
        take_turn(*ready.popleft())
    # A rank that has finished still waits for what it has started.
    left = {rank: queue[0] for members in queues.values() for rank, queue in members.items()}
    if waits := blocked or left:
        rank = min(waits)
        group = _due(waits[rank]).group
        absent = next(member for member in group if member not in queues[group])
        if absent in blocked:
            what, where = describe(_due(blocked[absent]))
            reason = f"waits in {what}" + (f" at {where}" if where else "")
        else:
            reason = "has finished" if absent in ranks else "is not part of this run"
        what, where = describe(_due(waits[rank]))
        raise RunError(f"deadlock: rank {rank} waits in {what} for rank {absent}, which {reason}", where)
    return finished


def _due(flight: Flight[W]) -> W:
    assert flight.request is not None
    return flight.request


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
