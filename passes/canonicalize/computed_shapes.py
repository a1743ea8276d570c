"""Lets reshapes of dynamic tensors split, by following sizes through the ops that compute shapes.

A computed shape becomes a constant where one says the same, and the gradient of a reshape is told which
dimensions the reshape kept.
"""

from dataclasses import replace

from distir.graph.nodes import Block, Node, Value, leaves, pruned, regroup
from distir.layout import DYNAMIC, Shape
from distir.ops.analysis import call_of, dynamic_factors, fold
from distir.ops.builder import NodeBuilder
from distir.ops.entry import OpDef, changed_attrs
from distir.ops.registry import lookup

from ..dynamic_shapes import DynamicSizes, Size

Element = int | Size
"""An element of a shape tensor: a number, or a dynamic size."""


def fold_computed_shapes(program: Block) -> None:
    """Change a program as this module describes."""
    dynamic = (node for node in program.walk() if any(DYNAMIC in v.shape for v in leaves(node.operands)))
    if any((entry := lookup(node.name)) and entry.reshapes for node in dynamic):
        tracer = _ShapeTracer()
        tracer.visit(program)
        program.nodes = pruned(program.nodes, (), tracer.traced.__contains__)


def traced_sizes(program: Block) -> DynamicSizes:
    """The dynamic sizes of a canonical program, with those that computed shapes give."""
    tracer = _ShapeTracer()
    tracer.visit(program)
    return tracer.sizes


class _ShapeTracer:
    def __init__(self) -> None:
        self.traced: set[Node] = set()
        """The nodes that only compute shapes."""
        self.sizes = DynamicSizes()
        self._elements: dict[Value, tuple[Element, ...]] = {}
        self._origins: dict[tuple[Value, Shape], set[Shape]] = {}

    def visit(self, block: Block) -> None:
        builder = NodeBuilder()
        for node in block.nodes:
            for inner in node.blocks:
                self.visit(inner)
            self._node(node, lookup(node.name) or OpDef(node.name, None, None), builder)
            builder.nodes.append(node)
        block.nodes = builder.nodes

    def _node(self, node: Node, entry: OpDef, builder: NodeBuilder) -> None:
        spelled = self._result_shape(node, entry)
        if spelled and entry.fix_shape:
            own = dict(enumerate(self._shape(leaves(node.operands)[0])))
            sizes = [
                None if n == own.get(dim) and not isinstance(n, int) else n if isinstance(n, int) else DYNAMIC
                for dim, n in enumerate(spelled)
            ]
            if changes := entry.fix_shape(call_of(node), sizes):
                node.operands = builder.changed(node.operands, changes)
                node.attrs = changed_attrs(node.attrs, changes)
        if entry.reshapes or entry.unreshapes:
            self._pair(node, entry.reshapes)
        self.sizes.follow(node)
        if entry.unreshapes:
            spelled = self._shape(leaves(node.operands)[0])
        for dim, size in enumerate(spelled):
            if not isinstance(size, int):
                self.sizes.known.setdefault((leaves(node.results)[0], dim), size)
        if (elements := self._trace(node, entry)) is not None:
            self._elements.update(dict.fromkeys(leaves(node.results), elements))
            self.traced.add(node)

    def _shape(self, x: Value) -> tuple[Element, ...]:
        return tuple(self.sizes.size((x, dim)) if n == DYNAMIC else n for dim, n in enumerate(x.shape))

    def _held(self, value: Value) -> tuple[Element, ...] | None:
        """The elements of a value. An unknown scalar is -1, which it may well turn out to be."""
        unknown = (DYNAMIC,) if value.shape in ((), (1,)) else None
        return value.tensor.value or self._elements.get(value, unknown)

    def _trace(self, node: Node, entry: OpDef) -> tuple[Element, ...] | None:
        """The elements of a node's result, if it measures a tensor or moves such measurements."""
        if entry.gives_shape:
            return self._shape(leaves(node.operands)[0])
        moved = leaves(node.operands[:1])
        if not entry.moves_sizes or self._elements.keys().isdisjoint(moved):
            return None
        if any(value.dtype not in ("int32", "int64") for value in leaves(node.results)):
            return None
        # Folding the op on the elements' positions shows where each of them goes.
        pool: list[Element] = []
        numbered = []
        for value in moved:
            if (elements := self._held(value)) is None:
                return None
            numbered.append(value.tensor._replace(value=tuple(range(len(pool), len(pool) + len(elements)))))
            pool += elements
        call = call_of(node)
        order = fold(replace(call, operands=[*regroup(node.operands[:1], numbered), *call.operands[1:]]))
        return None if order is None else tuple(pool[at] for at in order)

    def _result_shape(self, node: Node, entry: OpDef) -> tuple[Element, ...]:
        """The sizes that an op is told to give, if any of them was measured."""
        at = entry.shape_operand(call_of(node)) if entry.shape_operand else None
        parts = [] if at is None else leaves(node.operands[at : at + 1])
        if self._elements.keys().isdisjoint(parts):
            return ()
        sizes = tuple(n for part in parts for n in self._held(part) or ())
        return sizes if [len(sizes)] == [result.ndim for result in leaves(node.results)] else ()

    def _pair(self, node: Node, is_forward: bool) -> None:
        """A reshape and its gradient are matched by the reshape's operand and the shape of its result."""
        x, reshaped = leaves([node.operands[0], *(node.results if is_forward else node.operands[1:])])[:2]
        if reshaped.shape.count(DYNAMIC) < 2:
            return
        seen = self._origins.setdefault((x, reshaped.shape), set())
        if is_forward:
            origins = {dim: given[0][1] for given, made in dynamic_factors(node) for _, dim in made}
            seen.add(tuple(origins.get(dim, -1) for dim in range(reshaped.ndim)))
        elif len(seen) == 1:
            node.attrs = {**node.attrs, "origins": min(seen)}
