"""Liveness: how long each value of a block is needed, and how many bytes that keeps."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from distir.graph.nodes import ASYNC, WAIT, Block, Node, Value, leaves, made_by, uses
from distir.graph.phases import tasks_of

LastUses = dict[Value, Node | None]
"""The last node to read each value that is read at all; None for one that must outlive the block."""


def last_uses(block: Block, kept: Iterable[Value] = ()) -> LastUses:
    """The last uses of a block's own values. What it yields outlives it, and so does all of `kept`."""
    own = {*block.args, *made_by(block.nodes)}
    last: LastUses = {value: node for node in block.nodes for value in uses(node) if value in own}
    return last | dict.fromkeys([*block.yields, *kept])


def freed_by(node: Node, last: LastUses) -> list[Value]:
    """The values that a node is the last to read."""
    return [value for value in dict.fromkeys(uses(node)) if last.get(value) is node]


def shared_by_tasks(block: Block) -> list[Value]:
    """The values of a loop's body that have no last use: tasks that read them may run in either order.

    A task that waits reads the operands of the op that it ends.
    """
    readers, flights = Counter[Value](), Flights()
    for task in tasks_of(block):
        own = set(made_by(task))
        readers.update({value for node in task for value in uses(node) + flights.follow(node)} - own)
    return [value for value, count in readers.items() if count > 1]


class Flights:
    """The operands of async ops in flight, whose memory must stay as it is. `follow` each node in order."""

    def __init__(self) -> None:
        self._starts: dict[Value, Node] = {}
        self._readers = Counter[Value]()

    def __contains__(self, value: Value) -> bool:
        return value in self._readers

    def follow(self, node: Node) -> list[Value]:
        """Take note of a node. For a wait, gives the operands of the ops that it ends."""
        released: list[Value] = []
        if node.name == WAIT:
            for start in dict.fromkeys(filter(None, map(self._starts.get, leaves(node.operands)))):
                released += leaves(start.operands)
                for value in leaves(start.results):
                    del self._starts[value]
            self._readers -= Counter(released)
        elif node.attrs.get(ASYNC):
            self._starts.update(dict.fromkeys(leaves(node.results), node))
            self._readers.update(leaves(node.operands))
        return released


class Footprint(NamedTuple):
    """The bytes that are live while a node runs, and once it has run."""

    node: Node
    during: int
    after: int


def footprints(
    nodes: Iterable[Node],
    last: LastUses,
    sizes: Callable[[Node], Iterable[int]],
    reused: Callable[[Node], Iterable[tuple[Value, Value]]] = lambda _: (),
) -> Iterator[Footprint]:
    """The footprint of each node in turn.

    `sizes` gives the bytes of each of a node's results, and `reused` each operand whose memory a result
    takes. An async op holds its operands until its wait; one with no wait is taken to be quick.
    """
    held: dict[Value, int] = {}
    live, flights, dead = 0, Flights(), set[Value]()
    for node in nodes:
        made = dict(zip(leaves(node.results), sizes(node)))
        for old, new in zip(leaves(node.operands), made) if node.name == WAIT else reused(node):
            made[new] = held.pop(old, 0)
            live -= made[new]
        held |= made
        during = live = live + sum(made.values())
        released = flights.follow(node) if made else []
        for value in [*uses(node), *made, *released]:
            if last.get(value, node) is node or value in dead:
                if value in flights:
                    dead.add(value)
                else:
                    live -= held.pop(value, 0)
        yield Footprint(node, during, live)
