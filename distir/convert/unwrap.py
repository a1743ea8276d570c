"""Turns the merged ops of a rank's program back into the ops that they wrap, between local reshapes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from distir.graph.nodes import MERGED, TASK, Block, Node, Value, leaves, pruned
from distir.layout import DYNAMIC, Shape
from distir.ops.analysis import call_of
from distir.ops.builder import NodeBuilder
from distir.ops.merging import Merging, Word, mapped, merge, merging_of, paired, part, parted_sizes

Sizes = Sequence[int | Value]
"""A shape, with a scalar for each dynamic size."""


def unwrap(block: Block) -> Block:
    """A block without merged ops. Where one takes the result of another, no reshape stands between them."""
    if not any(name.startswith(MERGED) for name in block.op_names()):
        return block
    unwrapper, nodes = _Unwrapper(), list[Node]()
    for node in block.nodes:
        if node.name == TASK:
            unwrapper.forget()
        if node.name.startswith(MERGED):
            try:
                nodes += unwrapper.nodes(node)
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                raise call_of(node).fault(f"does not fit its operands or attributes: {error}") from error
        else:
            nodes.append(replace(node, blocks=list(map(unwrap, node.blocks))) if node.blocks else node)
    return replace(block, nodes=pruned(nodes, block.yields, unwrapper.added.__contains__))


class _Unwrapper:
    def __init__(self) -> None:
        self.added: set[Node] = set()
        """The reshapes and the measurements, of which those that nothing needs can go."""
        self._merged: dict[tuple[Value, Shape], Value] = {}
        self._sizes: dict[Value, Sizes] = {}
        self._attrs: dict[int, tuple[Mapping[str, Any], Mapping[str, Any]]] = {}

    def forget(self) -> None:
        """Share no more of what was made so far, which would make one task need another."""
        self._merged.clear()
        self._sizes.clear()

    def nodes(self, node: Node) -> list[Node]:
        merging, b = merging_of(node), NodeBuilder()
        given = [(self._measured(b, x), word) for x, word in paired(node.operands, merging.operands) if word]
        operands = mapped(partial(self._operand, b, merging), node.operands, merging.operands)
        results = mapped(
            lambda x, word: Value(merging.tensor(x.tensor, word)) if word else x,
            node.results,
            merging.results,
        )
        if id(node.attrs) not in self._attrs:
            self._attrs[id(node.attrs)] = node.attrs, merging.call(call_of(node)).attrs
        attrs, name = self._attrs[id(node.attrs)][1], node.name.removeprefix(MERGED)
        b.nodes.append(inner := replace(node, name=name, operands=operands, results=results, attrs=attrs))
        for made, (result, word) in zip(leaves(results), paired(node.results, merging.results)):
            if word:
                self._merged[result, merging.counts(word)] = made
                self._sizes[result] = parted_sizes(self._measured(b, made), word, merging.measured(given))
                part(b, made, result, partial(self._sizes.__getitem__, result))
        for each in b.nodes:
            if each is not inner:
                each.location = node.location
                self.added.add(each)
        return b.nodes

    def _operand(self, b: NodeBuilder, merging: Merging, x: Value, word: Word) -> Value:
        if not word:
            return x
        if (key := (x, merging.counts(word))) not in self._merged:
            self._merged[key] = Value(merging.tensor(x.tensor, word))
            merge(b, x, key[1], self._merged[key])
        return self._merged[key]

    def _measured(self, b: NodeBuilder, x: Value) -> Sizes:
        """A tensor is measured at once, so that it need not be kept for its shape."""
        if DYNAMIC not in x.shape:
            return x.shape
        if x not in self._sizes:
            shape = b.op("shape64", x)
            self._sizes[x] = [
                b.op("slice", shape, (dim,), (dim + 1,), axes=(0,), infer_flags=(1,), decrease_axis=(0,))
                if n == DYNAMIC
                else n
                for dim, n in enumerate(x.shape)
            ]
        return self._sizes[x]
