"""Starts collectives early and waits for them late, as far as the memory allows."""

import heapq
import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from distir.graph.nodes import ASYNC, INPUT_NAMES, OUTPUT_NAMES, STEP, Node, leaves, read_by
from distir.graph.phases import Phase
from distir.layout import Mesh

from ..timeline import Timeline
from ..timeline.links import Flight, idle_links
from ..timeline.meter import Meter, Transfer
from .moving import predecessors, successors
from .pipeline import in_flight

LOOKAHEAD = 128
"""How many nodes past one that must wait are searched for work."""
PREFETCH = 2.5
"""How many times the largest result of a collective may arrive ahead of its use."""


def overlapped(timeline: Timeline, bound: float) -> list[Phase]:
    """The program with asynchronous steps wherever there is work to hide them behind."""
    meter, room = timeline.meter, dict[Node, float]()
    for lane in timeline.lanes:
        for tasks, crests in zip(lane.tasks, timeline.holdings(lane).crests):
            for metered, crest in zip(tasks, crests):
                for (node, _), held in zip(metered, crest.held.tolist()):
                    room[node] = min(room.get(node, math.inf), bound - held)
    return [
        replace(
            phase,
            tasks=[
                [n for run in _runs(task, meter) for n in _hidden(run, room, meter)] for task in phase.tasks
            ],
        )
        for phase in timeline.phases
    ]


def _runs(task: Sequence[Node], meter: Meter) -> Iterator[list[Node]]:
    """A task in pieces that are each on one mesh. A node that joins meshes stands alone.

    The inputs go first and the outputs last, each in their order.
    """
    by_mesh: dict[Mesh, list[Node]] = {}
    outputs = []
    yield [node for node in task if node.name in INPUT_NAMES]
    read = set(read_by(task))
    for node in task:
        if node.name in OUTPUT_NAMES and read.isdisjoint(leaves(node.results)):
            outputs.append(node)
        elif len(meshes := meter.meshes(node)) > 1 or node.blocks:
            yield from (*by_mesh.values(), [node])
            by_mesh = {}
        elif node.name not in INPUT_NAMES:
            by_mesh.setdefault(meshes[0], []).append(node)
    yield from (*by_mesh.values(), outputs)


def _hidden(nodes: list[Node], room: Mapping[Node, float], meter: Meter) -> list[Node]:
    if len(nodes) < 2 or not any(
        node.name == STEP and ASYNC not in node.attrs and meter.usage(node).transfer for node in nodes
    ):
        return nodes
    events = _Scheduler(nodes, [room[node] for node in nodes], meter).events
    ordered, started, timed = list[Node](), dict[int, tuple[int, int]](), 0
    for at, starts in events:
        node = nodes[at]
        if at in started and started[at][1] != timed:  # else nothing would overlap it
            ordered[started[at][0]], wait = in_flight(node, meter)
            ordered.append(wait)
        elif at not in started:
            timed += meter.seconds(node) > 0
            if starts:
                started[at] = len(ordered), timed
            ordered.append(node)
    return ordered


class _Scheduler:
    """List scheduling of one mesh's nodes, which keeps to their order unless it would have to wait.

    A node may run before the `front`, the first that is not done, if all results that were made early fit
    in the room that the given order leaves. So the peak stays within the bound.
    """

    def __init__(self, nodes: list[Node], room: list[float], meter: Meter) -> None:
        self._room, self._usages = np.array(room), [meter.usage(node) for node in nodes]
        self._before = predecessors(nodes, meter)
        fixed = [at for at, node in enumerate(nodes) if not meter.is_pure(node)]
        for earlier, later in itertools.pairwise(fixed):
            self._before[later].add(earlier)
        self._after = successors(self._before)
        self._is_step = [node.name == STEP for node in nodes]
        self._is_leaf = [not leaves(node.operands) and not each for node, each in zip(nodes, self._before)]
        self._lacking = [sum(not self._is_leaf[b] for b in each) for each in self._before]
        self._unread = [len(each) for each in self._after]
        self._sizes = [0 if usage.is_view else sum(usage.sizes) for usage in self._usages]
        self._feeds, self._is_given = self._feeders()
        self._urgent = self._urgent_transfers()
        self._elapsed = list(itertools.accumulate(usage.seconds for usage in self._usages))
        arriving = [size * bool(usage.transfer) for size, usage in zip(self._sizes, self._usages)]
        self._arrived, self._largest = list(itertools.accumulate(arriving)), max(arriving)
        self._work: list[int] = []
        self._traffic: list[int] = []
        """Heaps of the nodes that are ready: those that wait their turn, and those that go at once."""
        self._flights: dict[int, Flight] = {}
        self._landed: set[int] = set()
        self._early: dict[int, int] = {}
        self._done = [False] * len(nodes)
        self._links, self._clock, self._front, self._latest = idle_links(), 0.0, 0, 0
        self.events: list[tuple[int, bool]] = []
        """Each node in its new order, and whether it starts a transfer. Such a node comes again, to wait."""
        for at, lacking in enumerate(self._lacking):
            if not lacking and not self._is_leaf[at]:
                self._offer(at)
        while self._advance_front():
            if not self._take(self._traffic, self._horizon()) and not self._take(
                self._work, self._front + LOOKAHEAD
            ):
                self._clock = max(self._clock, min(link.next_landing() for link in self._links.values()))
            self._land()

    def _feeders(self) -> tuple[list[bool], list[bool]]:
        """Which nodes are steps or only prepare one, as a weight's cast does; and which need no work."""
        feeds, is_given = [], list[bool]()
        for at, (before, after) in enumerate(zip(self._before, self._after)):
            feeds.append(
                self._is_step[at]
                or (bool(after) and all(self._is_step[a] for a in after) and all(is_given[b] for b in before))
            )
            is_given.append(self._is_leaf[at] or (feeds[at] and all(is_given[b] for b in before)))
        return feeds, is_given

    def _urgent_transfers(self) -> dict[Hashable, list[int]]:
        """For each group, the transfers that come of work, and that much more work is waiting for."""
        ahead, urgent = [0.0] * len(self._usages), dict[Hashable, list[int]]()
        longest = max(usage.transfer.seconds for usage in self._usages if usage.transfer)
        for at, usage in reversed(list(enumerate(self._usages))):
            ahead[at] = usage.seconds + max((ahead[after] for after in self._after[at]), default=0.0)
            if usage.transfer and not self._is_given[at] and ahead[at] > longest:
                urgent.setdefault(usage.transfer.group, []).append(at)
        return {group: places[::-1] for group, places in urgent.items()}

    def _would_delay(self, at: int, transfer: Transfer) -> bool:
        """Whether an early transfer would be in the way of an urgent one, and has a longer pause to come."""
        urgent, now = self._urgent.get(transfer.group, ()), max(self._latest, self._front - 1)
        between = [
            each
            for each in urgent[bisect_left(urgent, self._front) : bisect_left(urgent, at)]
            if not self._has_started(each)
        ]
        if not between or not self._is_given[at]:
            return False
        times = [self._elapsed[max(each, now)] for each in (now, *between, at)]
        pause, *later = (end - start for start, end in itertools.pairwise(times))
        backlog = sum(f.left for other, f in self._flights.items() if self._group(other) == transfer.group)
        return pause - backlog < min(transfer.seconds, max(later))

    def _has_started(self, at: int) -> bool:
        return at in self._flights or at in self._landed

    def _group(self, at: int) -> Hashable:
        transfer = self._usages[at].transfer
        return transfer and transfer.group

    def _offer(self, at: int) -> None:
        heapq.heappush(self._traffic if self._feeds[at] else self._work, at)

    def _advance_front(self) -> bool:
        while self._front < len(self._done) and (self._done[self._front] or self._is_leaf[self._front]):
            if not self._done[self._front] and (not self._sizes[self._front] or not self._after[self._front]):
                self._finish(self._front)
            self._early.pop(self._front, None)
            self._front += 1
        return self._front < len(self._done)

    def _horizon(self) -> int:
        """The last node whose traffic may start: those up to it bring no more than may arrive ahead."""
        now = max(self._latest, self._front)
        room = float(self._room[now : now + LOOKAHEAD].min())
        ahead = min(PREFETCH * self._largest, max(room / 2, min(room, self._largest)))
        return max(now, bisect_right(self._arrived, self._arrived[now] + ahead) - 1)

    def _take(self, ready: list[int], horizon: int) -> bool:
        """Run the first of some nodes, if it may run."""
        if not ready or (at := ready[0]) > horizon:
            return False
        if at not in self._landed:
            if (transfer := self._usages[at].transfer) and self._would_delay(at, transfer):
                return False
            taken = self._sizes[at] + sum(self._sizes[b] for b in self._before[at] if not self._done[b])
            if (
                at != self._front
                and sum(self._early.values()) + taken > self._room[self._front : at + 1].min()
            ):
                return False
            for leaf in sorted(b for b in self._before[at] if not self._done[b]):
                self._early[leaf] = self._sizes[leaf] * (leaf > self._front)
                self._finish(leaf)
            self._early[at] = self._sizes[at]
        heapq.heappop(ready)
        usage = self._usages[at]
        if usage.transfer and self._is_step[at] and at not in self._landed:
            self._flights[at] = self._links[usage.transfer.link].start(self._clock, usage.transfer)
            self.events.append((at, True))
            return True
        self._clock += usage.seconds
        if ready is self._work and usage.seconds:
            self._latest = max(self._latest, at)
        self._finish(at)
        return True

    def _finish(self, at: int) -> None:
        self._done[at] = True
        self.events.append((at, False))
        for before in self._before[at]:
            self._unread[before] -= 1
            if not self._unread[before]:
                early = self._early.pop(before, 0)
                if self._usages[at].is_view:
                    self._early[at] = self._early.get(at, 0) + early
        for after in () if self._is_leaf[at] else self._after[at]:
            self._lacking[after] -= 1
            if not self._lacking[after]:
                self._offer(after)

    def _land(self) -> None:
        """Offer the waits of the transfers that have ended. Each has its turn, unless traffic follows."""
        for link in self._links.values() if self._flights else ():
            link.advance(self._clock)
        for at in [at for at, flight in self._flights.items() if flight.end <= self._clock]:
            del self._flights[at]
            self._landed.add(at)
            heapq.heappush(self._traffic if self._leads_to_traffic(at) else self._work, at)

    def _leads_to_traffic(self, at: int) -> bool:
        return any(
            self._is_step[a] and (self._usages[a].transfer or self._leads_to_traffic(a))
            for a in self._after[at]
        )
