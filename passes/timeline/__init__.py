"""The timeline of a scheduled program: when each rank works, receives and waits, and what it holds."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from distir.graph.nodes import ASYNC, WAIT, Block, Node, Value, leaves, made_by
from distir.graph.phases import Phase
from distir.layout import Mesh
from distir.planning.cost import Channel

from .links import Flight, Link, idle_links
from .memory import Holdings, Metered
from .meter import Meter


@dataclass(eq=False)
class Lane:
    """Ranks that run the same ops on shards of the same sizes, and so share a time and a peak."""

    ranks: list[int]
    tasks: list[list[Metered]]
    """For each phase and each task, the nodes in which the ranks have a part."""
    flops: int = 0
    work_seconds: float = 0.0
    traffic_seconds: float = 0.0
    """How long they wait for the collectives within their tasks."""
    seconds: float = 0.0
    """When the ranks finish."""
    links: defaultdict[Channel, Link] = field(default_factory=idle_links)

    def wait_for(self, flight: Flight, times: int) -> None:
        """Move on to the end of a transfer, in a task that runs so many times."""
        end = max(self.seconds, flight.landing())
        self.traffic_seconds += (end - self.seconds) * times
        self.seconds = end


@dataclass
class Log:
    """What happens to one lane. Within a loop, `ends` and `flights` count from the start of their task."""

    ends: dict[Node, float] = field(default_factory=dict)
    """When the lane has passed each node: its work is done, and what it waits for has come."""
    flights: dict[Node, tuple[float, Flight]] = field(default_factory=dict)
    """When each transfer starts."""
    starts: dict[tuple[Phase, int, int], float] = field(default_factory=dict)
    """When each task of a loop starts on each trip."""
    arrivals: dict[tuple[Phase, int, int], tuple[float, float]] = field(default_factory=dict)
    """From when to when each hand-over to the lane travels on each trip."""


def traits_of(nodes: Iterable[Node], meshes: Sequence[Mesh]) -> dict[int, tuple[Hashable, ...]]:
    """What tells ranks apart: the meshes that they are on, and their uneven shards."""
    traits: dict[int, list[Hashable]] = {}
    for mesh in meshes:
        for rank in mesh.ids:
            traits.setdefault(rank, []).append(mesh)
    for shape, layout in {(v.tensor.shape, v.layout) for v in made_by(nodes)}:
        if layout and not layout.is_even(shape):
            starts, stops = layout.boxes(tuple(max(n, 0) for n in shape))
            for rank, local in zip(layout.mesh.ids, (stops - starts).tolist()):
                traits[rank].append(tuple(local))
    return {rank: tuple(each) for rank, each in traits.items()}


class Timeline:
    """Each rank's time and peak. A collective starts when all its members have reached it.

    A task of a loop is timed once, from idle links. The ops in branches and other loops count once each.
    If it `records`, timing also fills in `logs`.
    """

    def __init__(self, phases: Sequence[Phase], meter: Meter, *, records: bool = False) -> None:
        self.phases, self.meter = phases, meter
        walks = (Block(task).walk() for phase in phases for task in phase.tasks)
        samples = {meter.kind(node): node for walk in walks for node in walk}
        meshes = list(dict.fromkeys(mesh for kind in samples for mesh in kind.meshes))
        alike = defaultdict[Hashable, list[int]](list)
        for rank, traits in traits_of(map(meter.priced, samples.values()), meshes).items():
            alike[traits].append(rank)
        self.lanes = [
            Lane(ranks, [[[] for _ in phase.tasks] for phase in phases]) for ranks in alike.values()
        ]
        self.logs = {lane: Log() for lane in self.lanes if records}
        on = {mesh: [lane for lane in self.lanes if lane.ranks[0] in mesh] for mesh in meshes}
        self._usages = {
            kind: {lane: meter.usage(node, lane.ranks[0]) for mesh in kind.meshes for lane in on[mesh]}
            for kind, node in samples.items()
        }
        """What each kind of node takes of each lane that has a part in it."""
        self._holdings: dict[Lane, Holdings] = {}
        for at, phase in enumerate(phases):
            for index, task in enumerate(phase.tasks):
                for node in task:
                    for lane, usage in self._usages[meter.kind(node)].items():
                        lane.tasks[at][index].append((node, usage))

    def holdings(self, lane: Lane) -> Holdings:
        """What a lane holds in memory."""
        if lane not in self._holdings:
            self._holdings[lane] = Holdings(self.phases, lane.tasks, self.meter, lane.ranks[0])
        return self._holdings[lane]

    def peak_of(self, rank: int) -> int:
        """One rank's peak."""
        return next(self.holdings(lane).peak for lane in self.lanes if rank in lane.ranks)

    @property
    def resident_bytes(self) -> int:
        """The most that any rank holds throughout a phase, which no recomputation can lower."""
        return max(self.holdings(lane).resident for lane in self.lanes)

    @property
    def peak_bytes(self) -> int:
        """The highest peak of any rank."""
        return max(self.holdings(lane).peak for lane in self.lanes)

    @cached_property
    def timed_lanes(self) -> list[Lane]:
        """The lanes, with their work and their times filled in."""
        for phase in self.phases:
            if phase.trips is None:
                self._run(phase.tasks[0], 1)
            else:
                self._loop(phase)
        return self.lanes

    def _run(self, nodes: list[Node], times: int) -> None:
        """Advance the lanes through straight code, whose work counts `times` over."""
        meter, flights = self.meter, dict[tuple[Value, Lane], Flight]()
        for node in Block(nodes).walk():
            lanes, transfer = self._usages[meter.kind(node)], None
            for lane, usage in lanes.items():
                lane.seconds += usage.seconds
                lane.work_seconds += usage.seconds * times
                lane.flops += usage.flops * times
                transfer = usage.transfer
                if node.name == WAIT and (flight := flights.pop((leaves(node.operands)[0], lane), None)):
                    lane.wait_for(flight, times)
            if transfer:
                start = max(lane.seconds for lane in lanes)
                for lane in lanes:
                    flight = lane.links[transfer.link].start(start, transfer)
                    if self.logs:
                        self.logs[lane].flights[node] = start, flight
                    if node.attrs.get(ASYNC) and meter.cost.overlap:
                        flights[leaves(node.results)[0], lane] = flight
                    else:
                        lane.seconds = start
                        lane.wait_for(flight, times)
            if self.logs:
                for lane in lanes:
                    self.logs[lane].ends[node] = lane.seconds

    def _timed(self, task: list[Node], times: int) -> dict[Lane, float]:
        """How long a task takes each lane that has a part in it."""
        kinds = dict.fromkeys(map(self.meter.kind, task))
        lanes = {lane: (lane.seconds, lane.links) for kind in kinds for lane in self._usages[kind]}
        for lane in lanes:
            lane.seconds, lane.links = 0.0, idle_links()
        self._run([] if is_hand_over(task) else task, times)
        taken = {lane: lane.seconds for lane in lanes}
        for lane, before in lanes.items():
            lane.seconds, lane.links = before
        return taken

    def _receiving_link(self, step: Node) -> Hashable:
        transfer = self.meter.usage(step).transfer
        return self.meter.meshes(step)[-1], transfer and transfer.link

    def _loop(self, phase: Phase) -> None:
        """A task that only starts transfers to another stage takes no time, but its receiver may wait."""
        assert phase.trips is not None
        sends = {at: task for at, task in enumerate(phase.tasks) if is_hand_over(task)}
        sent_by = {leaves(node.results)[0]: at for at, task in sends.items() for node in task}
        awaited = [
            {sent_by[v] for node in task if node.name == WAIT for v in leaves(node.operands) if v in sent_by}
            for task in phase.tasks
        ]
        taken = [self._timed(task, phase.trips) for task in phase.tasks]
        posted: dict[tuple[int, int], float] = {}
        arrived = defaultdict[Hashable, float](float)
        travel = {at: sum(map(self.meter.seconds, task)) for at, task in sends.items()}
        links = {at: self._receiving_link(task[0]) for at, task in sends.items()}
        for task, trip in phase.runs():
            start = max((lane.seconds for lane in taken[task]), default=0.0)
            if task in sends:
                posted[task, trip] = start
                continue
            for send in sorted(awaited[task]):
                link = links[send]
                ready = max(posted.pop((send, trip)), arrived[link] if self.meter.cost.overlap else start)
                arrived[link] = ready + travel[send]
                start = max(start, arrived[link])
                for lane in taken[task] if self.logs else ():
                    self.logs[lane].arrivals[phase, send, trip] = ready, arrived[link]
            for lane, seconds in taken[task].items():
                lane.seconds = start + seconds
                if self.logs:
                    self.logs[lane].starts[phase, task, trip] = start


def is_hand_over(task: Sequence[Node]) -> bool:
    """Whether a task only starts transfers, for which other tasks wait."""
    return bool(task) and all(node.attrs.get(ASYNC) for node in task)
