"""Turns a rank's `comm` ops into the few that a library such as NCCL has, with `prim` ops around them.

What is left is `all_reduce` of one tensor; `all_gather` and `reduce_scatter` of one tensor, by one even cut
along dimension 0; `all_to_all_v`; `broadcast`; `send` and `recv`; and `wait`.
"""

from dataclasses import replace

from distir.convert.comm_legalize.network import Network
from distir.convert.comm_legalize.rewrites import REWRITES
from distir.convert.comm_legalize.target import COMM_TARGETS, GLOO, NCCL, CommTarget
from distir.errors import CompileError
from distir.graph.nodes import ASYNC, WAIT, Block, Node, Value, leaves, pruned, renamed

__all__ = ["COMM_TARGETS", "GLOO", "NCCL", "CommTarget", "legalize_comm"]


def legalize_comm(program: Block, rank: int, target: CommTarget = NCCL) -> Block:
    """One rank's program with only the collectives that `target` has. `program` stays as it is."""
    return _Legalizer(rank, target).block(program)


class _Legalizer:
    def __init__(self, rank: int, target: CommTarget) -> None:
        self.rank, self.target = rank, target
        self._same: dict[Value, Value] = {}
        self._unpacking: dict[Value, list[Node]] = {}
        """For each result of an `async` op, what its wait becomes. One op's results share a list."""

    def block(self, block: Block) -> Block:
        nodes: list[Node] = []
        for old in block.nodes:
            node = renamed(old, self._same)
            if node.blocks:
                nodes.append(replace(node, blocks=list(map(self.block, node.blocks))))
            elif node.name == WAIT:
                nodes += self._wait(old, node)
            else:
                nodes += self._comm(node) if node.name in REWRITES else [node]
        return replace(block, nodes=nodes, yields=[self._same.get(value, value) for value in block.yields])

    def _comm(self, node: Node) -> list[Node]:
        group = node.attrs.get("group") or (self.rank, node.attrs["peer"])
        if self.rank not in group:
            raise CompileError(
                f"rank {self.rank} is not in the group {list(group)} of {node.name}", node.location
            )
        net, results = Network(self.target, group, self.rank, node.location), leaves(node.results)
        made = REWRITES[node.name](net, node)
        nodes = pruned(net.nodes, made, _is_local)
        self._same.update(zip(results, made))
        if not node.attrs.get(ASYNC):
            return nodes
        nodes, later = _started(nodes, made)
        for result, value in zip(results, made):
            self._unpacking[result] = later.nodes
            self._same[result] = later.yields[made.index(value)]
        return nodes if results else nodes + later.nodes

    def _wait(self, old: Node, node: Node) -> list[Node]:
        nodes: list[Node] = []
        for started, value, result in zip(*map(leaves, (old.operands, node.operands, node.results))):
            if started in self._unpacking:
                nodes += self._unpacking[started]
                self._unpacking[started].clear()
                self._same[result] = value
            else:
                nodes.append(replace(node, operands=[value], results=[result]))
        return nodes


def _is_local(node: Node) -> bool:
    return not node.name.startswith("comm.")


def _started(nodes: list[Node], made: list[Value]) -> tuple[list[Node], Block]:
    """The nodes that start an `async` op, and those that end it, which yield its results.

    A collective whose result another one needs is not left running, so that no wait starts anything.
    """
    last = max((at for at, node in enumerate(nodes) if not _is_local(node)), default=-1)
    needed = {value for node in pruned(nodes[: last + 1], (), _is_local) for value in leaves(node.operands)}
    now, later, waited = list[Node](), list[Node](), dict[Value, Value]()
    for node in nodes:
        results = leaves(node.results)
        if needed.intersection(results):
            now.append(node)
        elif _is_local(node):
            later.append(renamed(node, waited))
        else:
            now.append(replace(node, attrs={**node.attrs, ASYNC: True}))
            for value in results:
                waited[value] = replace(value)
                later.append(Node(WAIT, [value], [waited[value]], {}, location=node.location))
    return now, Block(later, yields=[waited.get(value, value) for value in made])
