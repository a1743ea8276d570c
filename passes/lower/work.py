"""Counts the work and the peak memory of one rank's program."""

from collections.abc import Mapping
from typing import Any

from distir.graph.liveness import footprints, last_uses
from distir.graph.nodes import INPUT_NAMES, OUTPUT_NAMES, Block, Node, is_constant, leaves, port
from distir.ops.analysis import call_of, flops_of, replacements, rule_of

from ..signatures import types_of


class Work:
    """The flops and the peak memory of one rank's program."""

    def __init__(self, program: Block, moves: Mapping[Node, object]) -> None:
        self.flops, self._moves = 0, moves
        self._known: dict[tuple[Any, ...], tuple[int, list[int]]] = {}
        self.peak_bytes = self._peak(program)

    def _measure(self, node: Node) -> tuple[int, list[int]]:
        """A node's flops, and the bytes of each result."""
        if node.name in INPUT_NAMES or node in self._moves or node.blocks:
            return 0, [value.tensor.nbytes for value in leaves(node.results)]
        if (key := (node.name, id(node.attrs), *types_of(node))) not in self._known:
            call = call_of(node)
            rule, is_free = rule_of(call), node.name in OUTPUT_NAMES or is_constant(node)
            computed = [entry is not None for entry in rule.results] if rule else [True] * len(node.results)
            sizes = [
                value.tensor.nbytes if made and not is_free else 0
                for slot, made in zip(node.results, computed + [False] * len(node.results))
                for value in leaves([slot])
            ]
            self._known[key] = 0 if is_free else flops_of(call, rule), sizes
        return self._known[key]

    def _sizes(self, node: Node) -> list[int]:
        flops, sizes = self._measure(node)
        self.flops += flops
        return sizes

    def _peak(self, block: Block) -> int:
        """Inputs and outputs stay for the whole run; anything else is freed after its last use."""
        ports = [node for node in block.nodes if node.name in INPUT_NAMES or node.name in OUTPUT_NAMES]
        last = last_uses(
            block, (value for node in ports for value in leaves([*node.operands, *node.results]))
        )
        resident = sum(port(node).tensor.nbytes for node in ports if node.name in INPUT_NAMES)
        nodes = (node for node in block.nodes if node.name not in INPUT_NAMES)
        peak = 0
        for node, during, _ in footprints(nodes, last, self._sizes, replacements):
            peak = max(peak, during + max(map(self._peak, node.blocks), default=0))
        return resident + peak
