"""Spares the search two kinds of false dependence, so that neither costs a reshard or keeps a tensor alive.

An op that wants an operand only for its shape gets an empty tensor in its place. And each user of an op that
costs next to nothing, such as a fill, gets a copy of that op.
"""

from collections.abc import Mapping
from dataclasses import replace

from distir.graph.nodes import TO_LOCAL, Block, Node, Value, is_constant, leaves, regroup
from distir.layout import DYNAMIC
from distir.ops.analysis import call_of
from distir.ops.builder import NodeBuilder
from distir.ops.entry import OpDef
from distir.ops.registry import entries_of


def detach_operands(program: Block) -> None:
    """Change a program as this module describes."""
    names = program.op_names()
    entries = {
        name: entry for name, entry in entries_of(names).items() if entry.shape_only or entry.rematerialized
    }
    if entries and TO_LOCAL not in names:  # local shapes differ from rank to rank
        _Detacher(entries).visit(program)


class _Detacher:
    def __init__(self, entries: Mapping[str, OpDef]) -> None:
        self._entries = entries
        self._cheap: dict[Value, Node] = {}
        """The node that makes each value that may be made again."""
        self._taken: set[Value] = set()

    def visit(self, block: Block) -> None:
        builder = NodeBuilder()
        for node in block.nodes:
            for inner in node.blocks:
                self.visit(inner)
            entry = self._entries.get(node.name)
            if entry or not self._cheap.keys().isdisjoint(leaves(node.operands)):
                shape_only = entry.shape_operands(call_of(node)) if entry else ()
                node.operands = [
                    regroup(
                        [slot], [self._operand(value, at in shape_only, builder) for value in leaves([slot])]
                    )[0]
                    for at, slot in enumerate(node.operands)
                ]
            if entry and entry.is_rematerialized(call_of(node)) and not is_constant(node):
                self._cheap.update(dict.fromkeys(leaves(node.results), node))
            builder.nodes.append(node)
        block.nodes = builder.nodes

    def _operand(self, value: Value, shape_only: bool, builder: NodeBuilder) -> Value:
        if value in self._cheap:
            return self._own_copy(value, builder)
        if shape_only and value.shape and DYNAMIC not in value.shape:
            return builder.op("prim.empty", shape=value.shape, dtype=value.dtype)
        return value

    def _own_copy(self, value: Value, builder: NodeBuilder) -> Value:
        """The value itself for its first user, and a copy for each later one."""
        if value not in self._taken:
            self._taken.add(value)
            return value
        maker, copy = self._cheap[value], replace(value)
        operands = [self._own_copy(v, builder) if v in self._cheap else v for v in leaves(maker.operands)]
        builder.nodes.append(maker.on(operands, [copy], maker.mesh))
        return copy
