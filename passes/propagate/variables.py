"""The variables of a search problem, and the values that join them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

from distir.graph.nodes import Value
from distir.layout import Layout, Mesh
from distir.layout.layout import shared_layout
from distir.planning.choices import Bound, Chooser
from distir.planning.search import Edge, Problem

from .pricing import Pricing

Source = tuple[int, int, float]
"""The variable that makes a value, which of its results that is, and how often it is made."""
Use = tuple[int, int, bool]
"""A variable that reads a value, which of its operands that is, and whether it is a reshard of the user's."""


class Variables:
    """Collects the variables of `problem`, with the values that each takes and gives. `connect` then makes
    the edges."""

    def __init__(self, pricing: Pricing) -> None:
        self.problem, self._pricing = Problem(), pricing
        self.repeats = 1
        """How often the next variable's op runs."""
        self.sources: dict[Value, Source] = {}
        self.hubs: dict[tuple[Value, Mesh], int] = {}
        """The variable for the one layout that a value's several users on a mesh share."""
        self.edge_values: list[Value] = []
        """The value that each edge carries."""
        self._uses: dict[Value, list[Use]] = {}
        self._bound, self._carrying = cache(_bound), cache(Chooser.carrying)

    def add(
        self, chooser: Chooser, operands: Sequence[Value], results: Sequence[Value], written: bool = False
    ) -> int:
        """A new variable. `written` marks a reshard of the user's."""
        variable = self.problem.add(chooser, self.repeats)
        for at, value in enumerate(operands):
            self._uses.setdefault(value, []).append((variable, at, written))
        for at, value in enumerate(results):
            self.sources[value] = variable, at, self.repeats
        return variable

    def feed(self, value: Value, variable: int) -> None:
        """Make a value one more operand of a variable that stands for a single tensor."""
        self._uses.setdefault(value, []).append((variable, 0, False))

    def give(self, variable: int, value: Value, result: int = 0) -> None:
        """Make a value one more result of a variable."""
        self.sources[value] = variable, result, self.repeats

    def count(self, value: Value, repeats: float) -> None:
        """Price the reshards of a value as if it were made so often."""
        self.sources[value] = *self.sources[value][:2], repeats

    def fixed(self, layout: Layout) -> Chooser:
        """The options of a tensor whose layout is given."""
        return self._bound(layout, layout.mesh.names)

    def whole(self, value: Value, mesh: Mesh) -> Chooser:
        """The options of a tensor that must be replicated."""
        return self.fixed(Layout.replicated(mesh, value.ndim))

    def free(self, value: Value, mesh: Mesh, pending: bool, held: float = 0) -> Chooser:
        """The options of a tensor that may lie in any way, and may be a `pending` sum."""
        return self._carrying(value.type, mesh, pending, held, self._pricing.tensor(value))

    def connect(self) -> None:
        """Join each value to its users."""
        edges, pricing = self.problem.edges, self._pricing
        for value, users in self._uses.items():
            if value not in self.sources:  # a constant, which is free in any layout
                continue
            producer, result, repeats = self.sources[value]
            tensor, repeats = pricing.tensor(value), repeats * pricing.weight(value)
            hubs = self._new_hubs(value, users) if len(users) > 1 else {}
            for hub in hubs.values():
                edges.append(Edge(producer, result, hub, 0, tensor, repeats))
                self.edge_values.append(value)
            for consumer, operand, written in users:
                start = producer, result
                if hubs and not written and (mesh := self.problem.choosers[consumer].mesh) in hubs:
                    start = hubs[mesh], 0
                edges.append(Edge(*start, consumer, operand, tensor, repeats, written))
                self.edge_values.append(value)

    def weighted(self, weights: Mapping[Value, float]) -> Problem:
        """The problem in which the moving of some values counts so many times over."""
        edges = [
            edge._replace(repeats=edge.repeats * weights[value]) if value in weights else edge
            for edge, value in zip(self.problem.edges, self.edge_values)
        ]
        return replace(self.problem, edges=edges)

    def _new_hubs(self, value: Value, users: Sequence[Use]) -> dict[Mesh, int]:
        """Users on one mesh go through a hub, whose reshard they share. A replica needs none."""
        choosers, (producer, result, _) = self.problem.choosers, self.sources[value]
        counts = Counter([choosers[use[0]].mesh for use in users])
        if isinstance(choosers[producer], Bound):
            layout = choosers[producer].layouts(())[1][result]
            if layout.is_replicated and counts.keys() == {layout.mesh}:
                return {}
        hubs = {}
        for mesh, count in counts.items():
            if count > 1:
                hubs[mesh] = self.hubs[value, mesh] = self.problem.add(self.free(value, mesh, True))
        return hubs


def _bound(layout: Layout, names: object) -> Chooser:
    shared = shared_layout(layout.mesh, layout.dims, layout.pending)
    return Bound([shared], [shared])
