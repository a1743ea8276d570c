"""The search sees the loops over micro-batches as straight code, with a marker at each of their ends."""

from dataclasses import replace

from distir.graph.nodes import (
    ACCUMULATE,
    COLLECT,
    RESHARD,
    TASK,
    Block,
    Node,
    Value,
    is_constant,
    leaves,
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
    if not any(node.name == TASK for node in program.nodes):
        return program
    phases, after = [Phase([[]])], list[Node]()
    inside: set[Value] = set()
    totals: set[Value] = set()
    for node in program.nodes:
        if node.name == TASK:
            phases.append(Phase([after], node.attrs["trips"]))
            after, inside, totals = [], set(), set()
        elif phases[-1].trips is None:
            phases[-1].tasks[0].append(node)
        elif not totals.isdisjoint(uses(node)):
            after.append(node)
            totals.update(leaves(node.results))
        elif (node.name == RESHARD or is_constant(node)) and inside.isdisjoint(uses(node)):
            phases[-2].tasks[0].append(node)
        else:
            phases[-1].tasks[0].append(node)
            (totals if node.name in (ACCUMULATE, COLLECT) else inside).update(leaves(node.results))
    return closed(program, phases)
