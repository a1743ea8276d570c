"""Corrects result shapes that were declared wrongly, and those of all that is computed from them."""

from collections.abc import Sequence

from distir.graph.nodes import Node, Value, leaves
from distir.layout import DYNAMIC, Shape
from distir.ops.analysis import call_of, implied_shapes
from distir.ops.registry import lookup


class Corrections:
    """Follows the nodes of a program in order, and retypes wrong results and what is computed from them."""

    def __init__(self) -> None:
        self._declared: dict[Value, Shape] = {}
        """The former shape of each value that was retyped."""

    def follow(self, node: Node) -> None:
        if self._declared and (changed := [v for v in leaves(node.operands) if v in self._declared]):
            self._propagate(node, changed)
        elif (entry := lookup(node.name)) and entry.corrected:
            for value, shape in zip(leaves(node.results), entry.corrected(call_of(node))):
                self._retype(value, shape or value.shape)

    def _propagate(self, node: Node, changed: list[Value]) -> None:
        implied = dict(zip(leaves(node.results), implied_shapes(call_of(node))))
        # With no rule to ask, a result that was declared like an operand stays like it.
        successors = {self._declared[value]: value.shape for value in changed}
        for value in leaves(node.results):
            shape = implied.get(value) or successors.get(value.shape, value.shape)
            self._retype(value, [old if old == DYNAMIC else new for old, new in zip(value.shape, shape)])

    def _retype(self, value: Value, shape: Sequence[int]) -> None:
        if tuple(shape) != value.shape:
            self._declared[value] = value.shape
            value.tensor = value.tensor._replace(shape=tuple(shape))
