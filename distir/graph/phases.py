"""The loop over micro-batches, opened up so that passes can move nodes into it, out of it and within it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from distir.graph.nodes import MICRO_BATCHES, TASK, Block, Node, Value, leaves, renamed, uses
from distir.layout.mesh import enclosing


@dataclass(eq=False)
class Phase:
    """A stretch of a program: a loop over `trips` micro-batches, or straight code if `trips` is None.

    A loop's body is cut into `tasks`. Each mention of a task in `order` runs it on its next micro-batch.
    With no `order`, one trip ends before the next begins.
    """

    tasks: list[list[Node]]
    trips: int | None = None
    order: Sequence[int] = ()

    def nodes(self) -> Iterator[Node]:
        return (node for task in self.tasks for node in task)

    def runs(self) -> Iterator[tuple[int, int]]:
        """Each task with its trip, in the order in which they run."""
        done = [0] * len(self.tasks)
        for task in self.order or [*range(len(self.tasks))] * (self.trips or 1):
            yield task, done[task]
            done[task] += 1


def opened(block: Block) -> list[Phase]:
    """The phases of a program. In place of a loop's results, later nodes use what its body yields."""
    if not any(node.name == MICRO_BATCHES for node in block.nodes):
        return [Phase([list(block.nodes)])]
    phases, yielded = [Phase([[]])], dict[Value, Value]()
    for node in block.nodes:
        if node.name != MICRO_BATCHES:
            phases[-1].tasks[0].append(_using(node, yielded))
            continue
        (body,), tasks = node.blocks, list[list[Node]]()
        for inner in body.nodes:
            if inner.name == TASK or not tasks:
                tasks.append([])
            if inner.name != TASK:
                tasks[-1].append(_using(inner, yielded))
        yielded.update(zip(leaves(node.results), body.yields))
        phases += [Phase(tasks, node.attrs["trips"], node.attrs.get("order", ())), Phase([[]])]
    return phases


def closed(block: Block, phases: Sequence[Phase]) -> Block:
    """The inverse of `opened`: `block` with the nodes of these phases."""
    wanted: list[set[Value]] = [set()]
    for phase in reversed(phases[1:]):
        wanted.append(wanted[-1].union(*map(uses, phase.nodes())))
    nodes, results = list[Node](), dict[Value, Value]()
    for phase, later in zip(phases, reversed(wanted)):
        if phase.trips is None:
            nodes += [_using(node, results) for node in phase.nodes()]
            continue
        body = Block(yields=[v for node in phase.nodes() for v in leaves(node.results) if v in later])
        for task in phase.tasks:
            body.nodes += [Node(TASK, [], [], {})] if phase.order else []
            body.nodes += [_using(node, results) for node in task]
        made = [replace(value) for value in body.yields]
        results.update(zip(body.yields, made))
        meshes = {v.layout.mesh: None for node in phase.nodes() for v in leaves(node.results) if v.layout}
        attrs = {"trips": phase.trips} | ({"order": tuple(phase.order)} if phase.order else {})
        mesh = enclosing(list(meshes)) if meshes else None
        nodes.append(Node(MICRO_BATCHES, [], made, attrs, mesh, blocks=[body]))
    return replace(block, nodes=nodes)


def _using(node: Node, replacements: dict[Value, Value]) -> Node:
    """A node with its operands replaced, inside its blocks too. The node itself stays as it is."""
    if not (node.blocks and replacements):
        return renamed(node, replacements)
    blocks = [
        replace(
            block,
            nodes=[_using(inner, replacements) for inner in block.nodes],
            yields=[replacements.get(value, value) for value in block.yields],
        )
        for block in node.blocks
    ]
    return replace(renamed(node, replacements), blocks=blocks)
