"""The loop over micro-batches, opened up so that passes can move nodes into it, out of it and within it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from distir.errors import CompileError
from distir.graph.nodes import (
    ACCUMULATE,
    COLLECT,
    MICRO_BATCH,
    MICRO_BATCHES,
    TASK,
    Block,
    Node,
    Value,
    leaves,
    lineage,
    made_by,
    name_of_value,
    renamed,
    uses,
)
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
            phases[-1].tasks[0].append(with_operands(node, yielded))
            continue
        (body,) = node.blocks
        tasks = [[with_operands(inner, yielded) for inner in task] for task in tasks_of(body)]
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
            nodes += [with_operands(node, results) for node in phase.nodes()]
            continue
        body = Block(yields=[value for value in made_by(phase.nodes()) if value in later])
        for task in phase.tasks:
            body.nodes += [Node(TASK, [], [], {})] if phase.order else []
            body.nodes += [with_operands(node, results) for node in task]
        made = [replace(value) for value in body.yields]
        results.update(zip(body.yields, made))
        meshes = {v.layout.mesh: None for v in made_by(phase.nodes()) if v.layout}
        attrs = {"trips": phase.trips} | ({"order": tuple(phase.order)} if phase.order else {})
        mesh = enclosing(list(meshes)) if meshes else None
        nodes.append(Node(MICRO_BATCHES, [], made, attrs, mesh, blocks=[body]))
    return replace(block, nodes=nodes)


def with_operands(node: Node, replacements: dict[Value, Value]) -> Node:
    """A node with its operands replaced, inside its blocks too. The node itself stays as it is."""
    if not (node.blocks and replacements):
        return renamed(node, replacements)
    blocks = [
        replace(
            block,
            nodes=[with_operands(inner, replacements) for inner in block.nodes],
            yields=[replacements.get(value, value) for value in block.yields],
        )
        for block in node.blocks
    ]
    return replace(renamed(node, replacements), blocks=blocks)


def tasks_of(body: Block) -> list[list[Node]]:
    """The nodes of each task of a loop's body, without the markers."""
    tasks = list[list[Node]]()
    for node in body.nodes:
        if node.name == TASK or not tasks:
            tasks.append([])
        if node.name != TASK:
            tasks[-1].append(node)
    return tasks


def order_fault(order: Sequence[int], trips: int, needs: Sequence[set[int]]) -> str | None:
    """What is wrong with the order of a loop. `needs` has, for each task, those whose values it uses."""
    done = [0] * len(needs)
    for task in order:
        if not 0 <= task < len(needs):
            return f"the order names task {task}, but the body has {len(needs)}"
        done[task] += 1
        if late := [other for other in needs[task] if done[other] < done[task] <= trips]:
            return f"task {task} runs trip {done[task] - 1} before task {min(late)}, whose values it uses"
    wrong = (task for task, count in enumerate(done) if count != trips)
    return next((f"the order must name task {task} {trips} times, not {done[task]}" for task in wrong), None)


def unrolled(block: Block) -> Block:
    """A block with straight code in place of each loop over micro-batches, at any depth.

    Each trip has nodes of its own, so a random op draws on every trip what it would outside the loop.
    """
    if not any(node.name == MICRO_BATCHES for node in block.walk()):
        return block
    nodes = list[Node]()
    for node in block.nodes:
        if node.name == MICRO_BATCHES:
            nodes += _trips(node)
        else:
            nodes.append(replace(node, blocks=list(map(unrolled, node.blocks))) if node.blocks else node)
    return replace(block, nodes=nodes)


def _trips(loop: Node) -> Iterator[Node]:
    (body,), trips = loop.blocks, loop.attrs["trips"]
    phase = Phase(tasks_of(body), trips, loop.attrs.get("order", ()))
    _check(phase, loop)
    results = dict(zip(body.yields, leaves(loop.results)))
    copies = [dict[Value, Value]() for _ in range(trips)]
    for task, trip in phase.runs():
        for node in phase.tasks[task]:
            copy = _on_trip(node, trip, copies[trip])
            if node.name in (ACCUMULATE, COLLECT):
                (total,) = leaves(node.results)
                if trip:
                    copy.operands = [copy.operands[0], copies[trip - 1][total]]
                    copy.attrs = {**copy.attrs, "in_place": True}
                if trip == trips - 1 and total in results:
                    copy.results = [results[total]]
            yield copy


def _check(phase: Phase, loop: Node) -> None:
    """A graph that a pass made has been through no verifier."""
    task_of = {v: at for at, task in enumerate(phase.tasks) for node in task for v in leaves(node.results)}
    used = [{value for node in task for value in uses(node) if value in task_of} for task in phase.tasks]
    ends = (node for node in phase.nodes() if node.name in (ACCUMULATE, COLLECT))
    totals = set(made_by(ends))
    fault = None
    if not totals.issuperset(loop.blocks[0].yields) or not all(map(totals.isdisjoint, used)):
        fault = f"the results of {ACCUMULATE} and {COLLECT}, and no others, are yielded and not used"
    elif phase.order:
        fault = order_fault(phase.order, loop.attrs["trips"], [{task_of[v] for v in each} for each in used])
    if fault:
        raise CompileError(f"{loop.name}: {fault}", loop.location)


def _on_trip(node: Node, trip: int, copies: dict[Value, Value]) -> Node:
    """A node of a loop's body on one trip's values, to which `copies` gains its results."""

    def define(value: Value) -> Value:  # it is only a part of its source, and so has none
        is_scalar = any(each.is_scalar for each in lineage(value))
        copies[value] = Value(value.tensor, value.layout, value.opaque, None, name_of_value(value), is_scalar)
        return copies[value]

    operands = [copies.get(value, value) for value in leaves(node.operands)]
    copy = node.on(operands, list(map(define, leaves(node.results))), node.mesh)
    copy.blocks = [
        replace(
            block,
            args=list(map(define, block.args)),
            nodes=[_on_trip(inner, trip, copies) for inner in block.nodes],
            yields=[copies.get(value, value) for value in block.yields],
        )
        for block in node.blocks
    ]
    if trip and node.name in (MICRO_BATCH, COLLECT):
        copy.attrs = {**node.attrs, "first": node.attrs["first"] + trip}
    return copy
