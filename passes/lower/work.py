"""Counts the work and the peak memory of one rank's program."""

from collections import Counter
from collections.abc import Mapping
from itertools import compress
from typing import Any, NamedTuple

from distir.graph.liveness import footprints, last_uses
from distir.graph.nodes import INPUT_NAMES, OUTPUT_NAMES, Block, Node, Value, is_constant, leaves, port
from distir.layout import DYNAMIC
from distir.ops.analysis import call_of, flops_of, replacements, rule_of
from distir.planning.cost import CostModel

from ..signatures import computed, touched, types_of


class _Measure(NamedTuple):
    flops: int
    touched: int
    """The bytes read and written."""
    sizes: list[int]
    """The bytes of each result."""


class Work:
    """The flops, the memory traffic and the peak memory of one rank's program.

    Dynamic sizes count as assumed or, if `least`, as 0: the peak is then one that no input stays below.
    """

    def __init__(self, program: Block, moves: Mapping[Node, object], least: bool = False) -> None:
        self._moves, self._least = moves, least
        self._known: dict[tuple[Any, ...], _Measure] = {}
        self._ops: Counter[tuple[int, int]] = Counter()
        self.peak_bytes = self._peak(program)
        self.flops = sum(flops * count for (flops, _), count in self._ops.items())

    def seconds(self, cost: CostModel, rate: float) -> float:
        """The time of the work on a device that does `rate` flops."""
        if cost.memory_bandwidth is None and not cost.op_seconds:
            return self.flops / rate
        return sum(cost.work_seconds(rate, *op) * count for op, count in self._ops.items())

    def _measure(self, node: Node) -> _Measure:
        if node in self._moves and "runs" in node.attrs:  # a splice copies its rows, wherever they come from
            call = call_of(node)
            sizes = [value.tensor.nbytes for value in leaves(node.results)]
            read = sum(value.tensor.nbytes for value in leaves(node.operands))
            return _Measure(flops_of(call, None), read + sum(sizes), sizes)
        if node.name in INPUT_NAMES or node in self._moves or node.blocks:
            sizes = [value.tensor.nbytes for value in leaves(node.results)]
            return _Measure(0, sum(sizes) if node.name == "prim.term" else 0, sizes)
        if (key := (node.name, id(node.attrs), *types_of(node))) not in self._known:
            call, values = call_of(node), leaves([*node.operands, *node.results])
            rule = rule_of(call)
            if node.name in OUTPUT_NAMES or is_constant(node):
                self._known[key] = _Measure(0, 0, [0] * len(leaves(node.results)))
            else:
                made = zip(leaves(node.results), computed(node, rule))
                sizes = [value.tensor.nbytes if is_made else 0 for value, is_made in made]
                moved = sum(value.tensor.nbytes for value in compress(values, touched(node, rule)))
                self._known[key] = _Measure(flops_of(call, rule), moved, sizes)
        return self._known[key]

    def _sizes(self, node: Node) -> list[int]:
        measure = self._measure(node)
        self._ops[measure.flops, measure.touched] += 1
        return list(map(self._counted, leaves(node.results), measure.sizes)) if self._least else measure.sizes

    def _counted(self, value: Value, size: int) -> int:
        return 0 if self._least and DYNAMIC in value.shape else size

    def _peak(self, block: Block) -> int:
        """Inputs and outputs stay for the whole run; anything else is freed after its last use."""
        ports = [node for node in block.nodes if node.name in INPUT_NAMES or node.name in OUTPUT_NAMES]
        last = last_uses(
            block, (value for node in ports for value in leaves([*node.operands, *node.results]))
        )
        inputs = [port(node) for node in ports if node.name in INPUT_NAMES]
        resident = sum(self._counted(value, value.tensor.nbytes) for value in inputs)
        nodes = (node for node in block.nodes if node.name not in INPUT_NAMES)
        peak = 0
        for node, during, _ in footprints(nodes, last, self._sizes, replacements):
            peak = max(peak, during + max(map(self._peak, node.blocks), default=0))
        return resident + peak
