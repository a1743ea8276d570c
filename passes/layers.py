"""Cuts a program into layers where little data passes, and puts each gradient with its layer."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from distir.graph.nodes import Node, Value, leaves, uses

from .flow import Flow

NARROW = 1.5
"""Cuts count as equally narrow if the bytes that cross them are within this factor."""


class Boundary(NamedTuple):
    """A place between two layers: the bytes that cross it, and the weights that are first read after it."""

    width: int
    weights: frozenset[Value]
    positions: list[int]
    """Its index into `Flow.forward`, once for each loop over micro-batches."""


def boundaries(flow: Flow, size: Callable[[Value], int]) -> list[Boundary]:
    """The narrowest place between each two nodes that are the first to read a weight."""
    born = {value: at for at, node in enumerate(flow.forward) for value in leaves(node.results)}
    last = {value: at for at, node in enumerate(flow.forward) for value in uses(node) if value in born}
    changes = [0] * (len(flow.forward) + 1)
    for value, at in last.items():
        changes[born[value] + 1] += size(value)
        changes[at + 1] -= size(value)
    widths, found = list(accumulate(changes)), dict[frozenset[Value], Boundary]()
    for start, stop in pairwise([*flow.starts, len(flow.forward)]):
        met, previous = set[Value](), start - 1
        for at in range(start, stop):
            read = (flow.weight_of[value] for value in uses(flow.forward[at]) if value in flow.weight_of)
            if weights := frozenset(read) - met:
                best = min(range(previous + 1, at + 1), key=widths.__getitem__) if met else start
                found.setdefault(weights, Boundary(widths[best], weights, [])).positions.append(best)
                met.update(weights)
                previous = at
    return list(found.values())


def narrowest(places: Sequence[Boundary], least: int = 1) -> list[Boundary]:
    """The boundaries after the first that are about as narrow as the `least` narrowest, or a tenth of all."""
    widths = sorted(place.width for place in places[1:])
    limit = widths[min(max(least, len(widths) // 10 + 1), len(widths)) - 1] * NARROW if widths else 0
    return [place for place in places[1:] if place.width <= limit]


def forward_layers(flow: Flow, cuts: Sequence[Boundary]) -> dict[Node, int]:
    """The layer of each node of the forward pass."""
    steps = {at: layer for layer, cut in enumerate(cuts, 1) for at in cut.positions}
    steps, layer, layers = dict.fromkeys(flow.starts, 0) | steps, 0, {}
    for at, node in enumerate(flow.forward):
        layers[node] = layer = steps.get(at, layer)
    return layers


def all_layers(flow: Flow, forward: Mapping[Node, int], size: Callable[[Value], int]) -> dict[Node, int]:
    """The layer of every node that depends on the data, given those of the forward pass."""
    return _Placing(flow, forward, size).layer


class _Placing:
    """The backward pass stays with a layer until it needs what only an earlier one holds. A gradient is
    made by its weight's layer, and updates the weight there."""

    def __init__(self, flow: Flow, forward: Mapping[Node, int], size: Callable[[Value], int]) -> None:
        self._flow, self._size, self.layer = flow, size, dict(forward)
        self._holders: dict[Value, set[int]] = {}
        """The layers that have each weight, and each value of the forward pass."""
        for node, layer in forward.items():
            for value in (*uses(node), *leaves(node.results)):
                if value in flow.varying or value in flow.weight_of:
                    self._holders.setdefault(flow.weight_of.get(value, value), set()).add(layer)
        self._maker = {value: node for node in flow.later for value in leaves(node.results)}
        self._last = max(forward.values(), default=0)
        backward = [node for node in flow.later if node not in flow.update]
        floors = self._floors(backward)
        for node in flow.later:
            self.layer[node] = (
                self._of_update(node) if node in flow.update else self._of_backward(node, floors[node])
            )
        self._narrow(backward)
        for node in filter(flow.update.__contains__, flow.later):
            self.layer[node] = self._of_update(node)

    def _held(self, node: Node) -> dict[Value, set[int]]:
        """A node's operands that layers hold from the forward pass, with those layers."""
        roots = {value: self._flow.weight_of.get(value, value) for value in uses(node)}
        return {value: self._holders[root] for value, root in roots.items() if root in self._holders}

    def _floors(self, backward: Sequence[Node]) -> dict[Node, int]:
        """For each node, the latest layer whose weights its results have still to meet."""
        floors, ahead = dict[Node, int](), dict[Value, int]()
        for node in reversed(backward):
            own = (min(layers) for value, layers in self._held(node).items() if value in self._flow.weight_of)
            floors[node] = max([0, *own, *(ahead.get(value, 0) for value in leaves(node.results))])
            for value in uses(node):
                ahead[value] = max(ahead.get(value, 0), floors[node])
        return floors

    def _of_backward(self, node: Node, floor: int) -> int:
        arriving = (self.layer[self._maker[value]] for value in uses(node) if value in self._maker)
        ceiling, held = max(floor, min(arriving, default=self._last)), self._held(node)
        if not self._flow.is_training:
            return ceiling
        options = {
            ceiling,
            *(layer for layers in held.values() for layer in layers if floor <= layer <= ceiling),
        }
        chosen = min(options, key=lambda layer: (self._lacking(held, layer), -layer))
        for layers in held.values():
            layers.add(chosen)
        return chosen

    def _lacking(self, held: Mapping[Value, set[int]], layer: int) -> int:
        return sum(self._size(value) for value, layers in held.items() if layer not in layers)

    def _of_update(self, node: Node) -> int:
        weights = [min(layers) for value, layers in self._held(node).items() if value in self._flow.weight_of]
        arriving = [(-self._size(v), self.layer[self._maker[v]]) for v in uses(node) if v in self._maker]
        return weights[0] if weights else min(arriving, default=(0, self._last))[1]

    def _narrow(self, backward: Sequence[Node]) -> None:
        """Hand a node to the earlier layer that uses all its results, if no more bytes then cross."""
        users: dict[Value, set[int]] = {}
        for node in reversed(backward):
            used = [value for value in leaves(node.results) if value in users]
            layers = set[int]().union(*(users[value] for value in used))
            if len(layers) == 1 and (layer := min(layers)) < self.layer[node]:
                arriving = [v for v in uses(node) if v in self._maker and layer not in users.get(v, ())]
                crossing = sum(map(self._size, arriving)) + self._lacking(self._held(node), layer)
                if crossing <= sum(map(self._size, used)):
                    self.layer[node] = layer
            for value in uses(node):
                users.setdefault(value, set()).add(self.layer[node])
