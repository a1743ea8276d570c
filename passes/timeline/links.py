"""Transfers in flight on a rank's links."""

import math
from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass

from distir.planning.cost import Channel

from .meter import Transfer


@dataclass(eq=False, slots=True)
class Flight:
    """A transfer that has started. `left` is the time that it still needs with the link to itself."""

    link: "Link"
    left: float
    end: float = math.inf

    def landing(self) -> float:
        """When it ends, for one who waits for it and so starts nothing more until then."""
        self.link.advance(math.inf, self)
        return self.end


class Link:
    """One link. The transfers of a group take turns, and the groups get equal shares of the bandwidth."""

    def __init__(self) -> None:
        self.now = 0.0
        self._queues: dict[Hashable, deque[Flight]] = {}

    def start(self, now: float, transfer: Transfer) -> Flight:
        self.advance(now)
        self._queues.setdefault(transfer.group, deque()).append(flight := Flight(self, transfer.seconds))
        return flight

    def next_landing(self) -> float:
        """When the next transfer ends, if no other starts."""
        least = min((queue[0].left for queue in self._queues.values()), default=math.inf)
        return self.now + least * max(len(self._queues), 1)

    def advance(self, until: float, awaited: Flight | None = None) -> None:
        """Let time pass up to `until`, or until `awaited` has ended."""
        while self._queues and self.now <= until and not (awaited and awaited.end < math.inf):
            least, landing = min(queue[0].left for queue in self._queues.values()), self.next_landing()
            served = least if landing <= until else (until - self.now) / len(self._queues)
            self.now = min(landing, until)
            for group, queue in list(self._queues.items()):
                queue[0].left -= served
                if queue[0].left <= 0:
                    queue.popleft().end = self.now
                    if not queue:
                        del self._queues[group]
            if landing > until:
                return
        if until < math.inf:
            self.now = max(self.now, until)


def idle_links() -> defaultdict[Channel, Link]:
    """A rank's links by their speed, with nothing in flight."""
    return defaultdict(Link)
