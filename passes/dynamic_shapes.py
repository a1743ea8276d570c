"""Which dynamic sizes of a program are provably equal."""

from distir.graph.nodes import RESHARD, SHARD_TENSOR, STEP, WAIT, Node, Value, leaves
from distir.layout import DYNAMIC
from distir.ops.analysis import dynamic_factors

Place = tuple[Value, int]
"""A tensor and one of its dimensions."""
Size = frozenset[Place]
"""The size that these dimensions broadcast to."""


class DynamicSizes:
    """The sizes of a program's dynamic dimensions, in terms of each other. `follow` each node in order."""

    def __init__(self) -> None:
        self.known: dict[Place, Size] = {}

    def size(self, place: Place) -> Size:
        return self.known.get(place) or frozenset([place])

    def follow(self, node: Node) -> list[list[Place]]:
        """Note the results' sizes. Gives the operands' dimensions that are split alike, yet may differ."""
        operands, results = leaves(node.operands), leaves(node.results)
        if not any(DYNAMIC in value.shape for value in operands):
            return []
        if node.name in (STEP, WAIT, RESHARD, SHARD_TENSOR):
            for old, new in zip(operands, results):
                self.known.update(((new, dim), self.size((old, dim))) for dim in range(old.ndim))
            return []
        doubtful = []
        for given, made in dynamic_factors(node):
            distinct = {self.size(place): place for place in given}
            self.known.update(dict.fromkeys(made, frozenset[Place]().union(*distinct)))
            if len(distinct) > 1:
                doubtful.append(list(distinct.values()))
        return doubtful
