"""What limits the moving and the copying of nodes: their effects, and what each must come after."""

from collections.abc import Sequence

from distir.graph.nodes import ACCUMULATE, COLLECT, INPUT_NAMES, Node, Value, leaves, made_by, read_by, uses
from distir.graph.phases import Phase

from ..timeline.meter import Meter


def can_repeat(node: Node, meter: Meter) -> bool:
    """Whether a copy of a node may run later. A random op's copy draws the same numbers."""
    return meter.is_pure(node) and node.name not in (ACCUMULATE, COLLECT) and not meter.replacements(node)


def predecessors(nodes: Sequence[Node], meter: Meter) -> list[set[int]]:
    """For each node, those that make its operands, and the other readers of what it overwrites."""
    maker: dict[Value, int] = {}
    readers: dict[Value, list[int]] = {}
    found = []
    for at, node in enumerate(nodes):
        read = uses(node)
        before = {maker[value] for value in read if value in maker}
        for old, _ in meter.replacements(node):
            before.update(readers.get(old, ()))
        found.append(before)
        for value in read:
            readers.setdefault(value, []).append(at)
        maker.update(dict.fromkeys(leaves(node.results), at))
    return found


def successors(before: Sequence[set[int]]) -> list[list[int]]:
    """The inverse of `predecessors`."""
    after: list[list[int]] = [[] for _ in before]
    for at, each in enumerate(before):
        for other in each:
            after[other].append(at)
    return after


def shared_values(phases: Sequence[Phase]) -> set[Value]:
    """The inputs, and the values that some other task uses than the one that makes them."""
    shared: set[Value] = set()
    for task in (task for phase in phases for task in phase.tasks):
        shared |= set(read_by(task)).difference(
            made_by(node for node in task if node.name not in INPUT_NAMES)
        )
    return shared


def copied(node: Node, operands: list[Value], meter: Meter) -> Node:
    """A node on other operands, with results of its own."""
    return node.on(operands, list(map(meter.copy, leaves(node.results))), node.mesh)
