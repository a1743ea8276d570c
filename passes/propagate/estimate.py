"""A closed formula for the time of a step under each way to use a cluster. It only ranks them for planning."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from distir.graph.nodes import Block, Node, Value, is_constant, leaves, uses
from distir.ops.registry import lookup
from distir.planning.cost import Channel, CostModel
from distir.planning.topology import Summary

from ..flow import Flow
from ..layers import all_layers, boundaries, forward_layers, narrowest
from ..options import ONE_F_ONE_B, ZERO_BUBBLE, Schedule
from ..schedule.rows import ONE_DEVICE
from ..signatures import Signatures
from .stages import even_parts

DEAR = 16
"""An op with more flops than this for each element is dear to recompute."""
USABLE = 0.92
"""The share of the memory that is not taken by transfers in flight."""


class Division(NamedTuple):
    """A way to use the devices: `stages` times `replicas`, which part the batch, times `width`.

    The last axis parts each op's weights or, if `along_sequence`, the dimension that follows the batch.
    """

    stages: int
    replicas: int
    width: int
    along_sequence: bool
    micro_batches: int
    schedule: Schedule


class Estimate(NamedTuple):
    """`per_machine` says that the replicas are best told apart by machine."""

    seconds: float
    per_machine: bool = False


def _bytes(value: Value) -> int:
    return value.tensor.nbytes


class Profile:
    """The totals of a program on one device, from which the formula works."""

    def __init__(self, program: Block, rows: int, cost: CostModel) -> None:
        self.rows, self._cost, self._signatures = rows, cost, Signatures()
        self._flow = flow = Flow(program.nodes)
        self._seconds = {node: self._timed(node) for node in (*flow.forward, *flow.later)}
        self.update = sum(self._seconds[node] for node in flow.update)
        self.work = sum(self._seconds.values()) - self.update
        self.ops = len(self._seconds) - len(flow.update)
        self.weights, self.weight_count = sum(map(_bytes, flow.weights)), len(flow.weights)
        self.state = sum(map(_bytes, flow.state | flow.weights))
        self.is_training = flow.is_training
        made = [value for node in flow.forward for value in leaves(node.results)]
        later = [v for node in flow.later if node not in flow.update for v in leaves(node.results)]
        self.largest = max((_bytes(v) for v in (*made, *later) if v not in flow.gradients), default=0)
        read_later = {value for node in flow.later for value in uses(node)}
        self.saved = sum(_bytes(value) for value in made if value in read_later)
        self._cuts = narrowest(boundaries(flow, _bytes))
        self.layers = len(self._cuts) + 1
        self.crossing = max((cut.width for cut in self._cuts), default=0)
        self._parts: dict[tuple[int, int], tuple[float, float]] = {}

    def _timed(self, node: Node) -> float:
        if node.blocks or is_constant(node) or lookup(node.name) is None:
            return 0.0
        chooser = self._signatures.of(node, ONE_DEVICE).chooser
        return chooser.seconds(chooser.factors.unsplit, self._cost)[0] - self._cost.op_seconds

    @cached_property
    def _dear(self) -> list[Node]:
        def is_dear(node: Node) -> bool:
            flops = self._signatures.of(node, ONE_DEVICE).factors.flops
            return flops > DEAR * max(value.tensor.size for value in leaves([*node.operands, *node.results]))

        return [node for node in self._flow.forward if self._seconds[node] > 0 and is_dear(node)]

    @cached_property
    def _curve(self) -> tuple[list[float], list[float]]:
        """The bytes kept for the backward pass, and the seconds of recomputation that they leave."""
        dear = sorted(
            (self._seconds[n] / max(size := _bytes(leaves(n.results)[0]), 1), size) for n in self._dear
        )
        cheap = sum(self._seconds[node] for node in self._flow.forward) - sum(
            self._seconds[n] for n in self._dear
        )
        kept = np.minimum(
            self.saved, sum(size for _, size in dear) - np.cumsum([0, *(size for _, size in dear)])
        )
        seconds = cheap + np.cumsum([0, *(ratio * size for ratio, size in dear)])
        return [*kept[::-1].tolist(), self.saved + 1], [*seconds[::-1].tolist(), 0.0]

    def recomputing(self, kept: float) -> float:
        """The seconds that it costs to keep no more than so many bytes."""
        if kept >= self.saved:
            return 0.0
        least = min(self.saved, math.sqrt(self.layers) * self.crossing + self.saved / self.layers)
        return float(np.interp(kept, *self._curve)) if kept >= least else math.inf

    @cached_property
    def tensor_traffic(self) -> float:
        """The bytes that are gathered or reduced in the forward pass if each op's weights are parted."""
        moved: set[Value] = set()
        for node in self._dear:
            if any(value in self._flow.weight_of for value in uses(node)):
                moved.add(
                    min(
                        (v for v in leaves([*node.operands, *node.results]) if v in self._flow.varying),
                        key=_bytes,
                    )
                )
        return sum(map(_bytes, moved))

    @cached_property
    def sequence(self) -> int:
        """The size of the data's dimension after the batch, where the activations have it too; else 1."""
        sizes = (v.shape[1] for v in self._flow.data if v.ndim > 1)
        later = [value.shape[:-1] for node in self._dear for value in leaves(node.results[:1])]
        return next((n for n in sizes if 2 * sum(n in shape for shape in later) > len(later)), 1)

    @cached_property
    def sequence_traffic(self) -> float:
        """The bytes that change hands in the forward pass if that dimension is parted: the operands and
        results of the dear ops that read no weight, as attention does not."""
        mixing = (node for node in self._dear if self._flow.weight_of.keys().isdisjoint(uses(node)))
        return sum(4 * min(_bytes(leaves(slots)[0]) for slots in (n.operands, n.results)) for n in mixing)

    @cached_property
    def _layer_seconds(self) -> list[float]:
        seconds, flow = [0.0] * self.layers, self._flow
        for node, layer in all_layers(flow, forward_layers(flow, self._cuts), _bytes).items():
            seconds[layer] += 0 if node in flow.update else self._seconds[node]
        return seconds

    def busiest(self, stages: int, chunks: int) -> tuple[float, float]:
        """The shares of the work that the busiest stage has, and the longest chunk."""
        if stages == 1 or not self.work:
            return 1 / stages, 1 / stages
        if (stages, chunks) not in self._parts:
            starts = [0, *even_parts(self._layer_seconds, stages * chunks)]
            shares = np.add.reduceat(self._layer_seconds, starts).reshape(chunks, stages) / self.work
            self._parts[stages, chunks] = float(shares.sum(axis=0).max()), float(shares.max())
        return self._parts[stages, chunks]


@dataclass(frozen=True)
class Formula:
    """The time of one division of a program on a cluster."""

    profile: Profile
    cluster: Summary
    cost: CostModel
    memory: float
    division: Division

    def estimate(self) -> Estimate:
        """The best over the ways to hold the weights. It is infinite if none fits."""
        return min(self._each_residency())

    def _each_residency(self) -> Iterator[Estimate]:
        """Weights are gathered and gradients reduced once a step, or for each micro-batch on the fast link or
        on both."""
        profile, (stages, replicas, width, along_sequence, trips, _) = self.profile, self.division
        sharing = replicas * width if along_sequence else replicas
        weights = profile.weights / stages / (1 if along_sequence else width)
        within = max(1, min(sharing, self.cluster.devices // (1 if along_sequence else width)))
        count = profile.weight_count / stages
        fast = _gathering(self.cluster.intra, weights, within, count)
        slow = _gathering(self.cluster.inter, weights / within, sharing / within, count)
        passes, gradient = (3, 2 if trips > 1 else 1) if profile.is_training else (1, 0)
        whole = 1 + gradient
        for held, each_trip, once in (
            (weights * whole, (0.0, 0.0), (fast + slow) * whole),
            (weights / within * whole, (fast * passes, 0.0), slow * whole),
            (weights / sharing * gradient, (fast * passes, slow * passes), 0.0),
        ):
            seconds = self._seconds(
                held, each_trip, once * (0.5 if trips == 1 and self.cost.overlap else 1), weights
            )
            yield Estimate(seconds, bool(slow and fast and once and each_trip[0]))

    def _seconds(self, held: float, each_trip: tuple[float, float], once: float, weights: float) -> float:
        profile, cost = self.profile, self.cost
        stages, replicas, width, along_sequence, trips, schedule = self.division
        share = (
            math.ceil(profile.rows / trips / replicas) / profile.rows / width
        )  # of a micro-batch on a device
        chunks = stages * schedule.chunks
        most = (
            stages
            if schedule.chunks == 1 and schedule.name in (ONE_F_ONE_B, ZERO_BUBBLE)
            else chunks + stages
        )
        in_flight = min(trips * schedule.chunks, most) / chunks if stages > 1 else 1
        room = (
            self.memory * USABLE
            - profile.state / (stages * replicas * width)
            - held
            - 3 * profile.largest * share
        )
        if room < 0:
            return math.inf
        again = profile.recomputing(room / share / in_flight) if profile.is_training else 0.0
        of_stage, of_chunk = profile.busiest(stages, schedule.chunks)
        passes = 2 if profile.is_training else 1
        work = (profile.work + again) * share * of_stage + profile.ops / stages * cost.op_seconds
        if cost.memory_bandwidth and trips > 1 and profile.is_training:  # the gradients are added up
            work += (
                5
                * (weights / (replicas * width if along_sequence else replicas) if each_trip[0] else weights)
                / cost.memory_bandwidth
            )
        link = self.cluster.intra if width <= self.cluster.devices else self.cluster.inter
        moved = profile.sequence_traffic if along_sequence else profile.tensor_traffic * width
        work += passes * _gathering(link, moved * share / stages, width, 2 * profile.layers / stages)
        trip = (
            max(work + 0.05 * sum(each_trip), 1.1 * max(each_trip)) if cost.overlap else work + sum(each_trip)
        )
        bubble = 0.0
        if stages > 1:
            link = (
                self.cluster.intra
                if stages * replicas * width <= self.cluster.devices
                else self.cluster.inter
            )
            hop = link.seconds(1, profile.crossing * share)
            is_exposed = not cost.overlap or most == stages
            trip = max(trip + is_exposed * passes * hop * schedule.chunks, hop * schedule.chunks)
            idle = 0.45 if schedule.name == ZERO_BUBBLE else 1.0
            bubble = (stages - 1) * (trip * of_chunk / of_stage * idle + passes * hop)
            bubble += max(0, stages - trips) * (schedule.chunks - 1) * trip / schedule.chunks
        return trips * trip + bubble + once + profile.update / (stages * replicas * width)


def _gathering(link: Channel, size: float, members: float, count: float) -> float:
    """The time to gather so many bytes, in `count` pieces."""
    return float(link.seconds(count, size * (1 - 1 / members))) if members > 1 else 0.0
