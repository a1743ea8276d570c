"""What each rank does and holds over time, read from the timeline's own log."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distir.graph.nodes import WAIT, Block, Node, leaves
from distir.graph.phases import Phase

from ..timeline import Lane, Timeline, is_hand_over
from ..timeline.memory import Metered
from .roles import Part

Floats = NDArray[np.float64]
PARTS = list(Part)


@dataclass(eq=False)
class Course:
    """What one task does on one set of like ranks: a row for each node, in seconds from the task's start.

    A node works from `begins` to `worked`. It is then idle until the other members have `joined` its
    collective, and waits for the transfer until it `ends`.
    """

    nodes: list[Node]
    parts: NDArray[np.intp]
    begins: Floats
    worked: Floats
    joined: Floats
    ends: Floats
    held: NDArray[np.int64]
    """The bytes held during each node, in the micro-batch in which the task holds most."""
    transfers: list[Node]
    flights: Floats
    """A row for each of the `transfers`: when it starts, and when it lands."""

    @cached_property
    def subjects(self) -> list[Node]:
        """For each node, what it spends its time on: the transfer that it waits for, or else itself."""
        started = {value: node for node in self.transfers for value in leaves(node.results)}
        return [
            started.get(leaves(node.operands)[0], node) if node.name == WAIT else node for node in self.nodes
        ]


class Run(NamedTuple):
    """One run of a task, at the time `start`, on the micro-batch `trip`, which is None outside a loop.

    The ranks hold `extra` bytes more than the course says, since other micro-batches come and go.
    """

    course: Course
    start: float
    trip: int | None
    extra: int

    @property
    def end(self) -> float:
        return self.start + float(self.course.ends[-1])


class Arrival(NamedTuple):
    """The steps that bring the micro-batch `trip` from another stage, and when they travel."""

    nodes: list[Node]
    start: float
    end: float
    trip: int


class Track:
    """The history of one lane of the timeline, which is a set of ranks that do the same."""

    def __init__(self, timeline: Timeline, lane: Lane, parts: Mapping[Node, Part]) -> None:
        self.ranks, self.lane = lane.ranks, lane
        self._log, self._holdings, self._parts = timeline.logs[lane], timeline.holdings(lane), parts
        self._meter, self._phases = timeline.meter, timeline.phases
        self.peak = self._holdings.peak

    @cached_property
    def runs(self) -> list[Run]:
        """The lane's tasks in the order of time."""
        runs: list[Run] = []
        for at, phase in enumerate(self._phases):
            runs += self._runs(at, phase, runs[-1].end if runs else 0.0)
        return runs

    @cached_property
    def arrivals(self) -> list[Arrival]:
        """The transfers that the lane receives from other stages."""
        return [
            Arrival(phase.tasks[task], *span, trip)
            for (phase, task, trip), span in self._log.arrivals.items()
        ]

    @cached_property
    def waits(self) -> Mapping[Node, float]:
        """How long the lane waits for each collective, leaving out the transfers between stages."""
        found = defaultdict[Node, float](float)
        for course, times in Counter(run.course for run in self.runs).items():
            for node, seconds in zip(course.subjects, (course.ends - course.joined).tolist()):
                found[node] += seconds * times
        return found

    def _runs(self, at: int, phase: Phase, now: float) -> Iterator[Run]:
        crests, origin = self._holdings.crests[at], 0.0 if phase.trips else now
        courses = {
            task: self._course(metered, crests[task].held, origin)
            for task, metered in enumerate(self.lane.tasks[at])
            if metered and not (phase.trips and is_hand_over(phase.tasks[task]))
        }
        growth = [self._holdings.growth(at, task) for task in range(len(phase.tasks))]
        crest_levels = {task: int(np.dot(crests[task].done, growth)) for task in courses}
        level = 0
        for task, trip in phase.runs():
            if task in courses:
                start = self._log.starts[phase, task, trip] if phase.trips else now
                yield Run(courses[task], start, trip if phase.trips else None, level - crest_levels[task])
            level += growth[task]

    def _course(self, metered: Metered, held: NDArray[np.int64], origin: float) -> Course:
        log, rows = self._log, []
        for (outer, _), size in zip(metered, held.tolist()):
            inner = [node for node in Block([outer]).walk() if node in log.ends]
            rows += [(node, size) for node in inner]
        nodes = [node for node, _ in rows]
        ends = np.array([log.ends[node] for node in nodes])
        begins = np.concatenate([[origin], ends[:-1]])
        worked = begins + [self._meter.usage(node, self.ranks[0]).seconds for node in nodes]
        joined = np.clip([log.flights[node][0] if node in log.flights else 0 for node in nodes], worked, ends)
        transfers = [node for node in nodes if node in log.flights]
        spans = [(start, flight.landing()) for start, flight in map(log.flights.__getitem__, transfers)]
        return Course(
            nodes,
            np.array([PARTS.index(self._parts[node]) for node in nodes]),
            begins - origin,
            worked - origin,
            joined - origin,
            ends - origin,
            np.array([size for _, size in rows]),
            transfers,
            np.array(spans).reshape(-1, 2) - origin,
        )


class History:
    """A track for each set of like ranks, in the order of the ranks."""

    def __init__(self, timeline: Timeline, parts: Mapping[Node, Part]) -> None:
        recorded = Timeline(timeline.phases, timeline.meter, records=True)
        lanes = sorted(recorded.timed_lanes, key=lambda lane: min(lane.ranks))
        self.tracks = [Track(recorded, lane, parts) for lane in lanes]

    def of(self, rank: int) -> Track:
        """One rank's track."""
        return next(track for track in self.tracks if rank in track.ranks)
