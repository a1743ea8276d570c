"""All ranks in one process, each seeing only its own shards."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from distir.dtypes import Array, combined
from distir.errors import Location
from distir.planning.cost import ring_bytes
from distir.runtime.collectives import Request
from distir.runtime.comm_ops import Asked
from distir.runtime.manifest import Port
from distir.runtime.memory import Need, require_memory
from distir.runtime.packing import bytes_of
from distir.runtime.rendezvous import mismatch, run_together
from distir.runtime.shards import assemble
from distir.runtime.verify import CommSite, verify_comm_sites

if TYPE_CHECKING:
    from distir.runtime.program import Runnable

R = TypeVar("R")
_manner = attrgetter("kind", "reduction", "dtype", "root")
"""What all members of a collective must ask for alike."""


@dataclass
class RankTraffic:
    """What one rank moved. The runtime's own exchanges of dynamic sizes are not counted."""

    collectives: int = 0
    received_bytes: int = 0
    sent_bytes: int = 0


class Simulation(NamedTuple):
    """A simulated run: the global outputs, each rank's shards of them, and what each rank moved."""

    outputs: dict[str, Array]
    shards: dict[int, dict[str, Array]]
    traffic: dict[int, RankTraffic]


def simulate(
    program: "Runnable", inputs: Mapping[str, Any], *, state: bool = False, seed: int = 0
) -> Simulation:
    """As `distir.run`, but also gives each rank's shards of the outputs, and its traffic."""
    from distir.runtime.session import Session

    simulator = Simulator()
    session = Session(program, backend=simulator)
    shards = session.run_shards(session.scatter(session.select(inputs)), state=state, seed=seed)
    return Simulation(
        session.gather(shards, state=state), shards, {rank: simulator.traffic[rank] for rank in session.ranks}
    )


class Simulator:
    """The backend that hosts every rank."""

    leads = True

    def __init__(self) -> None:
        self.traffic: dict[int, RankTraffic] = defaultdict(RankTraffic)

    def together(self) -> AbstractContextManager[None]:
        return nullcontext()

    def host(self, ranks: Sequence[int]) -> Sequence[int]:
        return ranks

    def connect(self, comm_sites: Mapping[int, Sequence[CommSite]]) -> None:
        verify_comm_sites(comm_sites)

    def reserve(self, needs: Iterable[Need], shared: int) -> None:
        # Ranks take turns: while one is at its peak, the others wait in a collective.
        peaks, waits, _ = zip(*needs)
        require_memory(shared + max(*peaks, sum(waits)))

    def run(self, ranks: Mapping[int, Generator[Asked, Any, R]]) -> dict[int, R]:
        return run_together(ranks, self._meet, _describe)

    def gather(self, name: str, port: Port, pieces: Mapping[int, Array], everywhere: bool) -> Array | None:
        return assemble(pieces, port.layout, f"the output {name!r}")

    def abandon(self, error: BaseException) -> None:
        """There is no other process to tell."""

    def close(self) -> None:
        """There is nothing to release."""

    def _meet(self, requests: list[Request]) -> Sequence[Array]:
        first = requests[0]
        for member, request in enumerate(requests):
            if (other := _disagreeing(requests, member)) is not None:
                ranks = first.group[other], first.group[member]
                raise mismatch(ranks, (_describe(requests[other]), _describe(request)))
            if request.node is not None:
                traffic, (received, sent) = self.traffic[first.group[member]], _moved(request, member)
                traffic.collectives += 1
                traffic.received_bytes += received
                traffic.sent_bytes += sent
        return _answer(requests)


def _describe(request: Request) -> tuple[str, Location | None]:
    if request.node is None:
        return f"an exchange of sizes over {list(request.group)}", None
    size = request.data.nbytes or sum(request.received.counts)
    return f"{request.node.name} of {size} bytes over {list(request.group)}", request.node.location


def _disagreeing(requests: list[Request], member: int) -> int | None:
    """A member whose request does not fit this one's."""
    own, first = requests[member], requests[0]
    if _manner(own) != _manner(first):
        return 0
    if own.kind != "all_to_all":
        same_size = not own.reduction or own.data.size == first.data.size
        return None if same_size and (own.sent, own.received) == (first.sent, first.received) else 0
    for peer, other in enumerate(requests):
        if other.kind != own.kind or other.sent.counts[member] != own.received.counts[peer]:
            return peer
    return None


def _moved(request: Request, member: int) -> tuple[int, int]:
    """The bytes that a member receives and sends, as the cost model counts them."""
    n, size = len(request.group), request.data.size
    if request.kind == "all_reduce":
        ring = sum(ring_bytes(n, each) for each in request.sizes)
        return ring, ring
    if request.kind == "reduce_scatter":
        own = request.sent.counts[member]
        return (n - 1) * own, sum(request.sent.counts) - own
    received = sum(request.received.counts) - request.received.counts[member]
    if request.kind == "all_to_all":
        return received, sum(request.sent.counts)
    return received, size * (n - 1 if request.kind == "all_gather" else min(1, n - 1))


def _answer(requests: list[Request]) -> Sequence[Array]:
    """Members that get the same bytes share one buffer, which is safe since nothing writes to it."""
    first, n = requests[0], len(requests)
    if first.kind == "all_to_all":
        replies = [np.empty(request.received.size, np.uint8) for request in requests]
        for member, (request, reply) in enumerate(zip(requests, replies)):
            for peer, other in enumerate(requests):
                if request.received.counts[peer]:
                    reply[request.received.of(peer)] = other.data[other.sent.of(member)]
        return replies
    if first.reduction:
        shared = bytes_of(combined([request.data.view(first.dtype) for request in requests], first.reduction))
    elif first.kind == "all_gather":
        shared = np.empty(first.received.size, np.uint8)
        for member, request in enumerate(requests):
            shared[first.received.of(member)] = request.data
    else:
        shared = requests[first.root].data.view()
    shared.flags.writeable = False
    return (
        [shared[first.sent.of(member)] for member in range(n)]
        if first.kind == "reduce_scatter"
        else [shared] * n
    )
