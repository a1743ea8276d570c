"""Lets a gather split along the batch where each row only reads its own: `x[arange(len(x)), index]`.

As it is written, any row might be read, so every rank would need them all.
"""

from distir.graph.nodes import Block, Node, Value, leaves, pruned
from distir.layout import DYNAMIC
from distir.ops.analysis import call_of, free_factors, rule_of
from distir.ops.builder import NodeBuilder
from distir.ops.registry import entries_of
from distir.ops.rule import Rule

from .symbolic_sizes import SizeTracer, entry_of


def gather_within_rows(program: Block) -> None:
    """Change a program as this module describes."""
    entries = entries_of(program.op_names()).values()
    if any(entry.counts for entry in entries) and any(entry.takes_points for entry in entries):
        finder = _Finder()
        finder.visit(program)
        if finder.found:
            program.nodes = pruned(program.nodes, (), finder.only_numbers_rows)


class _Finder:
    def __init__(self) -> None:
        self.found = False
        self._tracer = SizeTracer()
        self._positions: dict[Value, int] = {}
        """Tensors of which each element is its own position along this dimension."""
        self._points: dict[Value, list[Value]] = {}
        """Tensors of points whose first coordinate is their row, with their other coordinates."""
        self._unchanged: dict[Value, Value] = {}
        """Results of a broadcast that equal their operand."""

    def only_numbers_rows(self, node: Node) -> bool:
        tables = self._positions, self._points, self._unchanged, self._tracer.elements
        results = leaves(node.results)
        is_traced = all(any(value in table for table in tables) for value in results)
        return bool(results) and is_traced and not entry_of(node).overwrites

    def visit(self, block: Block) -> None:
        nodes: list[Node] = []
        for node in block.nodes:
            for inner in node.blocks:
                self.visit(inner)
            made = self._within_rows(node) or [node]
            for each in made:
                self._tracer.follow(each)
                self._follow(each)
            nodes += made
        block.nodes = nodes

    def _follow(self, node: Node) -> None:
        entry, operands, results = entry_of(node), leaves(node.operands), leaves(node.results)
        if not results or any(value.dtype not in ("int32", "int64") or value.layout for value in results):
            return
        if entry.counts and entry.counts(call_of(node)):
            self._positions[results[0]] = 0
        elif entry.broadcasts:
            self._follow_broadcast(operands, results)
        elif len(results) == 1 and operands and operands[0] in self._positions:
            self._follow_positions(node, operands, results[0])

    def _follow_positions(self, node: Node, operands: list[Value], result: Value) -> None:
        """Positions stay so where an op only moves elements, and treats all rows alike."""
        entry, along, parts = entry_of(node), self._positions[operands[0]], leaves(node.operands[:1])
        rule = rule_of(call := call_of(node)) or Rule((), ())
        free = (spots for name, spots in free_factors(call, rule).items() if name not in rule.expanded)
        dim = next((dict(spots).get(len(operands)) for spots in free if (0, along) in spots), None)
        if dim is None:
            return
        is_kept = self._tracer.shape(result)[dim] == self._tracer.shape(operands[0])[along]
        if entry.joins and entry.joins(call) % result.ndim == result.ndim - 1:
            if dim == 0 and 1 < len(parts) == result.shape[-1]:
                self._points[result] = [self._unchanged.get(part, part) for part in parts[1:]]
        elif len(parts) == 1 and is_kept and (entry.moves_sizes or set(rule.moved or ()) == {0}):
            self._positions[result] = dim

    def _follow_broadcast(self, operands: list[Value], results: list[Value]) -> None:
        """Paddle broadcasts a column of row numbers against the other coordinates, and keeps those."""
        (rows, *others), shape = operands, self._tracer.shape
        if self._positions.get(rows) != 0 or set(rows.shape[1:]) - {1} or rows.ndim != results[0].ndim:
            return
        if shape(rows)[0] == shape(results[0])[0] and all(shape(x) == shape(results[0]) for x in others):
            self._positions[results[0]] = 0
            self._unchanged.update(zip(results[1:], others))

    def _within_rows(self, node: Node) -> list[Node]:
        if not entry_of(node).takes_points:
            return []
        (x, points), b = leaves(node.operands), NodeBuilder()
        if points not in self._points or not x.ndim or x.shape[0] != points.shape[0]:
            return []
        size = self._tracer.sizes.size
        if x.shape[0] == DYNAMIC and size((x, 0)).isdisjoint(size((points, 0))):
            return []
        last = (points.ndim - 1,)
        others = [
            b.op("prim.squeeze", c, axes=last) if c.ndim == points.ndim else c for c in self._points[points]
        ]
        b.op("prim.take_in_rows", x, others)
        b.nodes[-1].results, self.found = node.results, True
        for made in b.nodes:
            made.mesh, made.location = node.mesh, node.location
        return b.nodes
