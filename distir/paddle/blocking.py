"""Makes every collective block, as Paddle's do, without making the ranks deadlock.

The ranks are stepped together, an op at a time. Where one starts a send, its receiver takes the message at
once, however late its own program has that op. So all ranks meet in the order of that run.
"""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import replace

from distir.graph.nodes import ASYNC, WAIT, Block, Node, Value, leaves, renamed
from distir.runtime.collectives import group_of


def blocking(programs: Mapping[int, Block]) -> dict[int, Block]:
    """Every rank's program, with no `async` op and no wait."""
    if not any(node.attrs.get(ASYNC) for program in programs.values() for node in program.walk()):
        return dict(programs)
    ordered = _Run(programs).finish()
    return {rank: _completed(replace(program, nodes=ordered[rank]), {}) for rank, program in programs.items()}


def _meets(node: Node) -> bool:
    return node.name.startswith("comm.") and node.name != WAIT


class _Run:
    def __init__(self, programs: Mapping[int, Block]) -> None:
        self._left = {rank: deque(program.nodes) for rank, program in programs.items()}
        self._done = {rank: list[Node]() for rank in programs}
        self._coming = defaultdict[tuple[int, tuple[int, ...]], deque[Node]](deque)
        """The ops that a rank has yet to run in a group."""
        self._early: set[tuple[int, Node]] = set()
        for rank, program in programs.items():
            for node in filter(_meets, program.nodes):
                self._coming[rank, group_of(node, rank)].append(node)

    def finish(self) -> dict[int, list[Node]]:
        """Ranks that are stuck keep the rest of their order, for the verifier to report."""
        while sum(map(self._step, self._left)):
            pass
        return {
            rank: self._done[rank] + [node for node in left if (rank, node) not in self._early]
            for rank, left in self._left.items()
        }

    def _step(self, rank: int) -> bool:
        if not (left := self._left[rank]):
            return False
        if (rank, left[0]) not in self._early:
            if not _meets(left[0]):
                self._done[rank].append(left[0])
            elif not self._meet(group_of(left[0], rank), bool(left[0].attrs.get(ASYNC) and left[0].operands)):
                return False
        left.popleft()
        return True

    def _meet(self, group: tuple[int, ...], is_pushed: bool) -> bool:
        """Run the group's next op, if each member has reached it or only receives what is pushed."""
        for member in group:
            coming = self._coming[member, group]
            if not coming or not (
                self._left[member][0] is coming[0] or (is_pushed and not coming[0].operands)
            ):
                return False
        for member in group:
            self._done[member].append(node := self._coming[member, group].popleft())
            self._early.add((member, node))
        return True


def _completed(block: Block, same: dict[Value, Value]) -> Block:
    nodes = []
    for old in block.nodes:
        node = renamed(old, same)
        if node.name == WAIT:
            same.update(zip(leaves(node.results), leaves(node.operands)))
        elif ASYNC in node.attrs:
            nodes.append(replace(node, attrs={key: each for key, each in node.attrs.items() if key != ASYNC}))
        else:
            nodes.append(replace(node, blocks=[_completed(inner, same) for inner in node.blocks]))
    return replace(block, nodes=nodes, yields=[same.get(value, value) for value in block.yields])
