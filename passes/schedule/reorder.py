"""Orders nodes for memory: weights are gathered where they are used, and gradients reduced at once."""

import heapq
from collections.abc import Sequence
from dataclasses import replace

from distir.graph.nodes import ACCUMULATE, STEP, Node, Value, leaves, pruned, read_by, renamed, uses
from distir.graph.phases import Phase

from ..flow import Flow
from ..timeline.meter import Meter
from .moving import copied, predecessors, shared_values, successors

SMALL_SHARE = 1 / 256
"""A gather that is this small beside the largest is not worth repeating."""
CHAIN = 4
"""How many nodes may follow one another before they have freed what the first of them took."""


def gathers_of(phases: Sequence[Phase], meter: Meter) -> dict[Node, float]:
    """The gathers of weights before the loops over micro-batches, each with its link's bandwidth."""
    if len(phases) == 1:
        return {}
    weights = Flow([node for phase in phases for node in phase.nodes()]).weight_of
    steps = [n for n in phases[0].nodes() if n.name == STEP and leaves(n.results)[0] in weights]
    growth = {n: sum(meter.usage(n).sizes) - sum(map(meter.size, leaves(n.operands))) for n in steps}
    least = max(growth.values(), default=0) * SMALL_SHARE
    return {
        node: transfer.link.bandwidth
        for node, grown in growth.items()
        if grown > least and meter.is_pure(node) and (transfer := meter.usage(node).transfer)
    }


def sink_gathers(phases: Sequence[Phase], meter: Meter, bandwidth: float) -> list[Phase]:
    """The program with weights gathered for each micro-batch, on links of at least this bandwidth."""
    gathers, sunk = gathers_of(phases, meter), dict[Value, Node]()
    for node in phases[0].nodes() if gathers else ():
        taken = [value for value in leaves(node.operands) if value in sunk]
        follows = taken and meter.is_pure(node) and not meter.replacements(node)
        is_as_large = follows and 2 * sum(meter.usage(node).sizes) >= sum(map(meter.size, taken))
        if (node in gathers and gathers[node] >= bandwidth) or is_as_large:
            sunk.update(dict.fromkeys(leaves(node.results), node))
    if not sunk:
        return list(phases)

    def filled(task: list[Node]) -> list[Node]:
        nodes, own = list[Node](), dict[Value, Value]()

        def add(node: Node) -> None:
            for value in leaves(node.operands):
                if value in sunk and value not in own:
                    add(copy := copied(sunk[value], leaves(sunk[value].operands), meter))
                    own.update(zip(leaves(sunk[value].results), leaves(copy.results)))
            nodes.append(renamed(node, own))

        for node in task:
            add(node)
        return nodes

    rest = [replace(each, tasks=list(map(filled, each.tasks))) if each.trips else each for each in phases[1:]]
    wanted = read_by(node for phase in rest for node in phase.nodes())
    return [Phase([pruned(phases[0].tasks[0], wanted, set(sunk.values()).__contains__)]), *rest]


def hoist_reductions(phases: Sequence[Phase], meter: Meter) -> list[Phase]:
    """The program with each node that frees as much as it takes moved up to where it can first run."""
    shared = shared_values(phases)
    return [
        replace(each, tasks=[_Hoisting(task, shared, meter).nodes for task in each.tasks]) for each in phases
    ]


class _Hoisting:
    def __init__(self, task: list[Node], shared: set[Value], meter: Meter) -> None:
        self._task, self._shared, self._meter = task, shared, meter
        self._before = predecessors(task, meter)
        self._after = successors(self._before)
        self._read = [set(uses(node)) for node in task]
        self._readers: dict[Value, set[int]] = {}
        for at, read in enumerate(self._read):
            for value in read:
                self._readers.setdefault(value, set()).add(at)
        # A node without operands comes with its first user, and holds back none.
        self._is_leaf = [not read and meter.is_pure(node) for node, read in zip(task, self._read)]
        self._lacking = [len(each) - sum(map(self._is_leaf.__getitem__, each)) for each in self._before]
        self._done: set[int] = set()
        self.nodes: list[Node] = []
        for at in range(len(task)):
            ready = [(0.0, at)]  # the least work goes first, so no reduction waits behind the backward pass
            while ready:
                if (now := heapq.heappop(ready)[1]) not in self._done:
                    for woken in filter(self._pays, self._run(now)):
                        heapq.heappush(ready, (meter.usage(task[woken]).seconds, woken))

    def _run(self, at: int) -> set[int]:
        """Append a node. Gives those that may have become worth running."""
        for leaf in sorted(self._before[at] - self._done):
            self._run(leaf)
        self._done.add(at)
        self.nodes.append(self._task[at])
        if self._is_leaf[at]:
            return set()
        for later in self._after[at]:
            self._lacking[later] -= 1
        woken = set(self._after[at])
        for value in self._read[at]:
            (readers := self._readers[value]).discard(at)
            if len(readers) == 1:
                woken |= readers
        return woken

    def _pays(self, at: int) -> bool:
        if self._lacking[at] or not self._meter.is_pure(self._task[at]):
            return False
        last_read = (v for v in self._read[at] if len(self._readers[v]) == 1 and v not in self._shared)
        leaf_made = {v for b in self._before[at] if self._is_leaf[b] for v in leaves(self._task[b].results)}
        freed = sum(self._meter.size(value) for value in last_read if value not in leaf_made)
        for _ in range(CHAIN if freed else 0):
            node = self._task[at]
            in_place = sum(self._meter.size(new) for _, new in self._meter.replacements(node))
            if node.name == ACCUMULATE or sum(self._meter.usage(node).sizes) - in_place <= freed:
                return True
            if len(self._after[at]) != 1 or self._lacking[at := self._after[at][0]] != 1:
                break
        return False
