"""Cuts the body of a loop over micro-batches into the tasks of its stages, and orders them as a pipeline."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from distir.graph.nodes import ASYNC, MICRO_BATCH, STEP, WAIT, Node, Value, Word, leaves, read_by, uses
from distir.graph.phases import Phase
from distir.layout import DYNAMIC, Mesh
from distir.ops.entry import OpDef
from distir.ops.registry import lookup

from ..options import ZERO_BUBBLE, Schedule
from ..timeline.meter import Meter
from .moving import can_repeat

WORTH_DEFERRING = 0.1
"""The share of a task that must be off the critical path for that part to become a task of its own."""


@dataclass(eq=False)
class _Task:
    """What a mesh does for a micro-batch at one `wave`: after so many hops from stage to stage."""

    wave: int
    mesh: Mesh
    nodes: list[Node] = field(default_factory=list)
    lag: int = 0
    """By how many micro-batches it is put off."""
    hand_overs: dict["_Task", list[Node]] = field(default_factory=dict)
    """The transfers that start when it ends, by the task that waits for them."""


def in_flight(step: Node, meter: Meter) -> tuple[Node, Node]:
    """A step as the two nodes that start it and wait for it."""
    results = leaves(step.results)
    flying = [meter.copy(value) for value in results]
    for value in flying:
        value.source = None  # it holds nothing yet
    start = replace(step, results=flying, attrs={**step.attrs, ASYNC: True})
    return start, Node(WAIT, flying, results, {}, meter.meshes(step)[-1], None, step.location)


def pipelined(phase: Phase, meter: Meter, schedule: Schedule) -> Phase:
    """A loop in which stages work on different micro-batches at once. All ranks keep to one order of the
    tasks, in which each follows those that it needs, so none can wait for another in a cycle."""
    meshes = list(dict.fromkeys(meter.meshes(node)[-1] for node in phase.nodes() if node.operands))
    if not phase.trips or phase.order or len(meshes) < 2:
        return phase
    tasks = _Cutter(list(phase.nodes()), meter).tasks()
    if schedule.name == ZERO_BUBBLE:
        tasks = _deferring(tasks, meter)
    # A stage starts a micro-batch in each slot, and one hop takes a slot. 1F1B makes it half a slot, and so
    # keeps half as many micro-batches in flight, but must wait for its transfers.
    hop = 0.5 if schedule.waits_for_transfers else 1.0
    slots = [trip + trip // len(meshes) * len(meshes) * (schedule.chunks - 1) for trip in range(phase.trips)]
    runs = sorted(
        (slot + task.wave * hop + task.lag, at, trip)
        for at, task in enumerate(tasks)
        for trip, slot in enumerate(slots)
    )
    bodies, numbers = list[list[Node]](), list[range]()
    for task in tasks:
        numbers.append(range(len(bodies), len(bodies) + 1 + len(task.hand_overs)))
        bodies += [task.nodes, *task.hand_overs.values()]
    order = _by_ending(tasks, [(at, trip) for _, at, trip in runs], meter)
    return Phase(bodies, phase.trips, [number for at in order for number in numbers[at]])


def _by_ending(tasks: Sequence[_Task], runs: Sequence[tuple[int, int]], meter: Meter) -> list[int]:
    """The runs in the order in which they would end. A stage then posts a receive before the task that it
    will be busy with while the data comes."""
    takes = [sum(map(meter.seconds, task.nodes)) for task in tasks]
    needs = defaultdict[_Task, list[tuple[int, float]]](list)
    maker = {
        value: at for at, task in enumerate(tasks) for node in task.nodes for value in leaves(node.results)
    }
    for at, task in enumerate(tasks):
        needs[task] += {(maker[v], 0.0) for n in task.nodes for v in uses(n) if maker.get(v, at) != at}
        for receiver, steps in task.hand_overs.items():
            needs[receiver].append((at, sum(map(meter.seconds, steps))))
    free, ends = defaultdict[Mesh, float](float), dict[tuple[int, int], float]()
    for at, trip in runs:
        task = tasks[at]
        start = max([free[task.mesh], *(ends[other, trip] + delay for other, delay in needs[task])])
        free[task.mesh] = ends[at, trip] = start + takes[at]
    return [at for at, _ in sorted(runs, key=ends.__getitem__)]


class _Cutter:
    """Each node joins the earliest task that its operands allow, but no mesh's nodes change their order."""

    def __init__(self, nodes: list[Node], meter: Meter) -> None:
        self._meter = meter
        self._tasks: dict[tuple[int, Mesh], _Task] = {}
        self._latest = defaultdict[Mesh, int](int)
        self._maker: dict[Value, _Task] = {}
        self._unplaced: dict[Value, Node] = {}
        """Values that need nothing of the micro-batch but its rows. Their first user's task makes them."""
        self._waiting = defaultdict[Mesh, list[Node]](list)
        """The nodes with which the program comes back to a mesh, such as reshards of saved values. They go
        with what follows them, and not with the task that the mesh last had."""
        varying, current = set[Value](), None
        for node in nodes:
            meshes, results = meter.meshes(node), leaves(node.results)
            is_free = varying.isdisjoint(uses(node)) and bool(results) and len(meshes) == 1
            if not is_free or node.name == MICRO_BATCH:
                varying.update(results)
            if is_free:
                self._unplaced.update(dict.fromkeys(results, node))
            elif meshes[-1] != current and can_repeat(node, meter):
                self._waiting[meshes[-1]].append(node)
            else:
                for mesh in meshes[:-1]:
                    self._resume(mesh)
                self._advance(current := meshes[-1], uses(node))
                self._resume(current)
                self._place(node)
        for mesh in self._waiting:
            self._resume(mesh)
        while self._unplaced:
            self._place(next(iter(self._unplaced.values())))

    def tasks(self) -> list[_Task]:
        return sorted(self._tasks.values(), key=lambda task: task.wave)

    def _resume(self, mesh: Mesh) -> None:
        for node in self._waiting[mesh]:
            self._place(node)
        self._waiting[mesh] = []

    def _place(self, node: Node) -> None:
        mesh, read = self._meter.meshes(node)[-1], uses(node)
        for value in leaves(node.results):
            self._unplaced.pop(value, None)
        self._advance(mesh, read)
        for value in read:
            if value in self._unplaced:
                self._place(self._unplaced[value])
        self._advance(mesh, read)
        task = self._tasks.setdefault((self._latest[mesh], mesh), _Task(self._latest[mesh], mesh))
        sender = self._maker.get(read[0]) if read else None
        if sender and node.name == STEP and sender.mesh != mesh and self._meter.usage(node).transfer:
            start, node = in_flight(node, self._meter)
            sender.hand_overs.setdefault(task, []).append(start)
        task.nodes.append(node)
        self._maker.update(dict.fromkeys(leaves(node.results), task))

    def _advance(self, mesh: Mesh, read: Sequence[Value]) -> None:
        for maker in filter(None, map(self._maker.get, read)):
            self._latest[mesh] = max(self._latest[mesh], maker.wave + (maker.mesh != mesh))


def _deferring(tasks: Sequence[_Task], meter: Meter) -> list[_Task]:
    """The tasks, with what no other task waits for put off: by one micro-batch more on each later stage."""
    stage = {mesh: at for at, mesh in enumerate(dict.fromkeys(task.mesh for task in tasks))}
    awaited: set[Value] = set()
    parted: list[_Task] = []
    for task in reversed(tasks):
        awaited.update(value for steps in task.hand_overs.values() for step in steps for value in uses(step))
        urgent, later = _parted(task.nodes, set(awaited))
        awaited.update(read_by(task.nodes))
        if task.hand_overs and sum(map(meter.seconds, later)) > WORTH_DEFERRING * sum(
            map(meter.seconds, task.nodes)
        ):
            task.nodes = urgent
            parted.append(_Task(task.wave, task.mesh, later, stage[task.mesh]))
        parted.append(task)
    return parted[::-1]


def _parted(nodes: Sequence[Node], awaited: set[Value]) -> tuple[list[Node], list[Node]]:
    """The nodes that lead to an awaited value, and the others. An op that does both may be parted."""
    urgent, later = list[Node](), list[Node]()
    for node in reversed(nodes):
        made = [at for at, slot in enumerate(node.results) if slot is not None]
        leading = [at for at in made if not awaited.isdisjoint(leaves([node.results[at]]))]
        if not leading and node.name != WAIT:
            later.append(node)
            continue
        parts = [node]
        if leading != made and (entry := lookup(node.name)) and entry.reads:
            later += reversed(_giving(node, [at for at in made if at not in leading], entry))
            parts = _giving(node, leading, entry)
        urgent += reversed(parts)
        awaited.update(uses(parts[-1]))
    return urgent[::-1], later[::-1]


def _giving(node: Node, results: Sequence[int], entry: OpDef) -> list[Node]:
    """An op that gives only some of its results, after the empty tensors for what it then does not read."""
    nodes, operands = [], list(node.operands)
    for at in sorted(entry.unread(len(operands), results)):
        value = operands[at]
        if (
            isinstance(value, Value)
            and DYNAMIC not in value.shape
            and value.layout
            and not value.layout.pending
        ):
            operands[at] = empty = Value(value.type, value.layout)
            attrs = {"shape": value.shape, "dtype": Word(value.dtype)}
            nodes.append(Node("prim.empty", [], [empty], attrs, node.mesh, None, node.location))
    kept = [slot if at in results else None for at, slot in enumerate(node.results)]
    return [*nodes, replace(node, operands=operands, results=kept)]
