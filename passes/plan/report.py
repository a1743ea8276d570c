"""What a plan costs, counted from its programs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from distir.errors import plural
from distir.graph.nodes import MICRO_BATCHES, STEP, Block
from distir.layout import Tensor
from distir.planning.cost import CostModel
from distir.planning.step import Step
from distir.planning.traffic import step_channel, step_traffic

from ..box import steps_of
from ..splices import SplitSplice, split_splice


@dataclass(frozen=True, order=True)
class Load:
    """One rank's share. The ops inside branches and loops count once each, and once for each micro-batch."""

    collectives: int
    received_bytes: int
    sent_bytes: int
    flops: int
    peak_bytes: int
    seconds: float


@dataclass(frozen=True)
class Report(Load):
    """The load of the busiest rank, but with the highest peak of any rank, and the time of the last."""

    fallbacks: tuple[str, ...]

    @classmethod
    def of(cls, loads: Mapping[int, Load], busiest: int, fallbacks: Sequence[str]) -> "Report":
        most = {
            name: max(getattr(load, name) for load in loads.values()) for name in ("peak_bytes", "seconds")
        }
        return cls(**asdict(loads[busiest]) | most, fallbacks=tuple(sorted(fallbacks)))

    def __str__(self) -> str:
        text = (
            f"busiest rank: {plural(self.collectives, 'collective')}, "
            f"{self.received_bytes:,} bytes received, "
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
    known, steps, splices = (
        np.array(ranks),
        Counter[tuple[tuple[Step, Tensor], ...]](),
        Counter[SplitSplice](),
    )
    for outer in boxed.nodes:
        trips = outer.attrs["trips"] if outer.name == MICRO_BATCHES else 1
        for node in Block([outer]).walk() if outer.blocks else (outer,):
            if node.name == STEP:
                steps[tuple(steps_of(node))] += trips
            elif spliced := split_splice(node):
                splices[spliced] += trips
    for pairs, times in steps.items():
        moved = np.zeros_like(counts)
        for step, tensor in pairs:
            traffic = step_traffic(step, tensor)
            at = np.searchsorted(known, traffic.ranks)
            moved[0, at] = np.maximum(moved[0, at], traffic.collectives)
            moved[1, at] += traffic.received
            moved[2, at] += traffic.sent
        counts += times * moved
        seconds += times * step_channel(pairs[0][0], cost).seconds(moved[0], moved[1])
    for spliced, times in splices.items():
        traffic = spliced.traffic()
        at = np.searchsorted(known, traffic.ranks)
        counts[:, at] += times * np.array([traffic.collectives, traffic.received, traffic.sent])
        seconds[at] += times * spliced.channel(cost).seconds(traffic.collectives, traffic.received)
    return list(zip(*counts.tolist(), seconds.tolist()))
