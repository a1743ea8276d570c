"""Liveness: how long each value of a block is needed, and how many bytes that keeps."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from distir.graph.nodes import Block, Node, Value, leaves, uses

LastUses = dict[Value, Node | None]
"""The last node to read each value that is read at all; None for one that must outlive the block."""


def last_uses(block: Block, kept: Iterable[Value] = ()) -> LastUses:
    """The last uses of a block's own values. What it yields outlives it, and so does all of `kept`."""
    own = {*block.args, *(value for node in block.nodes for value in leaves(node.results))}
    last: LastUses = {value: node for node in block.nodes for value in uses(node) if value in own}
    return last | dict.fromkeys([*block.yields, *kept])


def freed_by(node: Node, last: LastUses) -> list[Value]:
    """The values that a node is the last to read."""
    return [value for value in dict.fromkeys(uses(node)) if last.get(value) is node]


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
    takes.
    """
    held: dict[Value, int] = {}
    live = 0
    for node in nodes:
        made = dict(zip(leaves(node.results), sizes(node)))
        for old, new in reused(node):
            made[new] = held.pop(old, 0)
            live -= made[new]
        held |= made
        during = live = live + sum(made.values())
        for value in [*uses(node), *made]:
            if last.get(value, node) is node:
                live -= held.pop(value, 0)
        yield Footprint(node, during, live)
