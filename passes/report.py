"""What a plan costs, counted from its programs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from distir.graph.nodes import INPUT_NAMES, OUTPUT_NAMES, STEP, Block, Node, Value, leaves, uses
from distir.ops.analysis import call_of, flops_of, replacements, rule_of
from distir.planning.cost import CostModel
from distir.planning.traffic import step_link, step_traffic

from .box import steps_of
from .kinds import types_of
from .placing import is_constant


@dataclass(frozen=True, order=True)
class Load:
    """One rank's share. The ops inside branches and loops count once each."""

    collectives: int
    received_bytes: int
    sent_bytes: int
    flops: int
    peak_bytes: int
    seconds: float


def busiest_rank(loads: Mapping[int, Load]) -> int:
    return max(loads, key=lambda rank: (loads[rank].seconds, loads[rank]))


@dataclass(frozen=True)
class Report(Load):
    """The load of the rank that takes longest, but with the highest peak of any rank."""

    fallbacks: tuple[str, ...]

    @classmethod
    def of(cls, loads: Mapping[int, Load], fallbacks: Sequence[str]) -> "Report":
        busiest = loads[busiest_rank(loads)]
        peak = max(load.peak_bytes for load in loads.values())
        return cls(**asdict(busiest) | {"peak_bytes": peak}, fallbacks=tuple(sorted(fallbacks)))

    def __str__(self) -> str:
        text = (
            f"busiest rank: {self.collectives} collectives, {self.received_bytes:,} bytes received, "
            f"{self.flops:,} flops, {self.seconds:.3g} s modelled; peak {self.peak_bytes:,} bytes"
        )
        return (
            f"{text}\nrun on replicas, for want of a rule: {', '.join(self.fallbacks)}"
            if self.fallbacks
            else text
        )

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)


def traffic_of(boxed: Block, ranks: Sequence[int], cost: CostModel) -> list[tuple[int, int, int, float]]:
    """Each rank's collectives, bytes received, bytes sent, and the seconds that they take."""
    counts, seconds = np.zeros((3, len(ranks)), np.int64), np.zeros(len(ranks))
    known = np.array(ranks)
    for pairs, times in Counter(tuple(steps_of(n)) for n in boxed.walk() if n.name == STEP).items():
        moved = np.zeros_like(counts)
        for step, tensor in pairs:
            traffic = step_traffic(step, tensor)
            at = np.searchsorted(known, traffic.ranks)
            moved[0, at] = np.maximum(moved[0, at], traffic.collectives)
            moved[1, at] += traffic.received
            moved[2, at] += traffic.sent
        latency, bandwidth = step_link(pairs[0][0], cost)
        counts += times * moved
        seconds += times * (moved[0] * latency + moved[1] / bandwidth)
    return list(zip(*counts.tolist(), seconds.tolist()))


class Work:
    """The flops and the peak memory of one rank's program."""

    def __init__(self, program: Block, moves: Mapping[Node, object]) -> None:
        self.flops, self._moves = 0, moves
        self._known: dict[tuple[Any, ...], tuple[int, list[int]]] = {}
        self.peak_bytes = self._block(program)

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

    def _block(self, block: Block) -> int:
        """Inputs and outputs stay for the whole run; anything else is freed after its last use."""
        last: dict[Value, Node | None] = {value: node for node in block.nodes for value in uses(node)}
        last |= dict.fromkeys(block.yields)
        ports = [node for node in block.nodes if node.name in INPUT_NAMES or node.name in OUTPUT_NAMES]
        last |= dict.fromkeys(value for node in ports for value in leaves([*node.operands, *node.results]))
        held: dict[Value, int] = {}
        live = peak = sum(v.tensor.nbytes for n in ports if n.name in INPUT_NAMES for v in leaves(n.results))
        for node in block.nodes:
            if node.name in INPUT_NAMES:
                continue
            flops, sizes = self._measure(node)
            self.flops += flops
            results = leaves(node.results)
            made = dict(zip(results, sizes))
            for old, new in replacements(node):
                made[new] = held.pop(old, 0)
                live -= made[new]
            held |= made
            live += sum(made.values())
            peak = max(peak, live + max(map(self._block, node.blocks), default=0))
            for value in uses(node) + results:
                if last.get(value, node) is node:
                    live -= held.pop(value, 0)
        return peak
