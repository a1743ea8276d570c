"""Corrects result shapes that were declared wrongly, and those of all that is computed from them."""

from collections.abc import Sequence

from distir.graph.nodes import Node, Value, leaves
from distir.layout import DYNAMIC, Shape
from distir.ops.analysis import call_of, implied_shapes, infer, rule_of
from distir.ops.entry import OpDef


class Corrections:
    """Follows the nodes of a program in order, and retypes wrong results and what is computed from them."""

    def __init__(self) -> None:
        self._declared: dict[Value, Shape] = {}
        """The former shape of each value that was retyped."""
        self._ranks: dict[Value, int] = {}
        """How many dimensions the elements of each tensor array have."""

    def carry(self, sources: Sequence[Value], carried: Sequence[Value]) -> None:
        """Note the names under which some values enter or leave a block."""
        self._ranks.update(
            (new, self._ranks[old]) for old, new in zip(sources, carried) if old in self._ranks
        )

    def follow(self, node: Node, entry: OpDef | None) -> None:
        if entry and (self._ranks or entry.stores is not None):
            self._follow_arrays(node, entry)
        if self._declared and (changed := [v for v in leaves(node.operands) if v in self._declared]):
            self._propagate(node, changed)
        elif entry and entry.corrected:
            for value, shape in zip(leaves(node.results), entry.corrected(call_of(node))):
                self._retype(value, shape or value.shape)

    def _follow_arrays(self, node: Node, entry: OpDef) -> None:
        """Paddle may declare an element of a tensor array with another number of dimensions than it has."""
        operands, results = leaves(node.operands), leaves(node.results)
        known = (self._ranks[value] for value in operands if value in self._ranks)
        stored = [] if entry.stores is None else operands[entry.stores : entry.stores + 1]
        if (rank := stored[0].ndim if stored else next(known, None)) is not None:
            self._ranks.update((value, rank) for value in results if value.opaque)
            loads = entry.loads(node.attrs) if entry.loads else {}
            for at, value in enumerate(results):
                if at in loads and value.ndim != rank + loads[at].stacks and not value.layout:
                    self._retype(value, (DYNAMIC,) * (rank + loads[at].stacks))

    def _propagate(self, node: Node, changed: list[Value]) -> None:
        call = call_of(node)
        if any(value.ndim != len(self._declared[value]) for value in changed) and (rule := rule_of(call)):
            for slot, tensors in zip(node.results, infer(call, rule)):
                for value, tensor in zip(leaves([slot]), leaves([tensors])):
                    self._retype(value, tensor.shape)
            return
        implied = dict(zip(leaves(node.results), implied_shapes(call)))
        # With no rule to ask, a result that was declared like an operand stays like it.
        successors = {self._declared[value]: value.shape for value in changed}
        for value in leaves(node.results):
            shape = implied.get(value) or successors.get(value.shape, value.shape)
            self._retype(value, [old if old == DYNAMIC else new for old, new in zip(value.shape, shape)])

    def _retype(self, value: Value, shape: Sequence[int]) -> None:
        if tuple(shape) != value.shape:
            self._declared[value] = value.shape
            value.tensor = value.tensor._replace(shape=tuple(shape))
