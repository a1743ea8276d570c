"""The search sees the loops over micro-batches as straight code, with a marker at each of their ends."""

from dataclasses import replace

from distir.graph.nodes import (
    ACCUMULATE,
    COLLECT,
    MICRO_BATCH,
    RESHARD,
    TASK,
    Block,
    Node,
    Value,
    ancestors,
    is_constant,
    leaves,
    read_by,
    uses,
)
from distir.graph.phases import Phase, closed, opened


def flattened(program: Block) -> Block:
    """A program in which a marker begins each phase but the first, and says how many `trips` it makes."""
    first, *others = opened(program)
    if not others:
        return program
    nodes = list(first.nodes())
    for phase in others:
        nodes += [Node(TASK, [], [], {"trips": phase.trips}), *phase.nodes()]
    return replace(program, nodes=nodes)


def nested(program: Block) -> Block:
    """The inverse of `flattened`. A reshard of a value from outside a loop is made once, before the loop."""
    if TASK not in program.op_names():
        return program
    phases = [Phase([[]])]
    for node in program.nodes:
        if node.name == TASK:
            phases.append(Phase([[]], node.attrs["trips"]))
        else:
            phases[-1].tasks[0].append(node)
    for at, phase in enumerate(phases):
        if phase.trips is not None:
            wanted = set(read_by(node for later in phases[at + 1 :] for node in later.nodes()))
            before, phase.tasks[0], after = _sorted(phase.tasks[0], wanted)
            phases[at - 1].tasks[0] += before
            phases[at + 1].tasks[0][:0] = after
    return closed(program, phases)


def _sorted(body: list[Node], wanted: set[Value]) -> tuple[list[Node], list[Node], list[Node]]:
    """The nodes that belong before a loop, in it and after it. Later phases read the `wanted` values, and so
    those must be the loop's totals or be made outside it."""
    varying: set[Value] = set()
    for node in body:
        if node.name in (MICRO_BATCH, ACCUMULATE, COLLECT) or not varying.isdisjoint(uses(node)):
            varying.update(leaves(node.results))
    shared = ancestors(body, wanted - varying)
    before, within, after = list[Node](), list[Node](), list[Node]()
    inside: set[Value] = set()
    totals: set[Value] = set()
    for node in body:
        if not totals.isdisjoint(uses(node)):
            after.append(node)
            totals.update(leaves(node.results))
        elif node in shared or (
            (node.name == RESHARD or is_constant(node)) and inside.isdisjoint(uses(node))
        ):
            before.append(node)
        else:
            within.append(node)
            (totals if node.name in (ACCUMULATE, COLLECT) else inside).update(leaves(node.results))
    return before, within, after
