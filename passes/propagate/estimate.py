"""A closed formula for the time of a step under each way to use a cluster. It only ranks them."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from distir.graph.nodes import Block, Node, Value, is_constant, leaves, made_by, read_by, uses
from distir.layout import Shape
from distir.ops.registry import lookup
from distir.planning.cost import Channel, CostModel
from distir.planning.topology import Summary

from ..flow import Flow
from ..layers import all_layers, boundaries, forward_layers, narrowest
from ..options import ZERO_BUBBLE, Residency, Schedule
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
    """The time of a step, which is infinite if it does not fit, and how the weights are held for it."""

    seconds: float
    residency: Residency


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
        by_shape = Counter[Shape]()
        for weight in flow.weights:
            by_shape[weight.shape] += _bytes(weight)
        self.weight_shape = max(sorted(by_shape), key=by_shape.__getitem__, default=())
        """The shape that most of the weights' bytes have."""
        self.is_training = flow.is_training
        made = made_by(flow.forward)
        later = made_by(node for node in flow.later if node not in flow.update)
        self.largest = max((_bytes(v) for v in (*made, *later) if v not in flow.gradients), default=0)
        read_later = set(read_by(flow.later))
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
        if stages == 1 or not self.work or stages * chunks > self.layers:
            return 1 / stages, 1 / stages / chunks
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
        """The best over the ways to hold the weights. If none fits, the one that takes least memory."""
        each = [Estimate(self._seconds(residency), residency) for residency in Residency]
        best = min(each, key=lambda estimate: estimate.seconds)
        return best if best.seconds < math.inf else each[-1]

    @cached_property
    def _sharing(self) -> tuple[int, int]:
        """How many ranks need the same weights: on one machine, and in all."""
        division = self.division
        parting = 1 if division.along_sequence else division.width
        ranks = division.replicas * division.width // parting
        return max(1, min(ranks, self.cluster.devices // parting)), ranks

    @cached_property
    def _weights(self) -> float:
        """The bytes of the weights that a rank works with."""
        division = self.division
        return self.profile.weights / division.stages / (1 if division.along_sequence else division.width)

    @cached_property
    def _share(self) -> float:
        """What one rank has of an activation of the whole batch."""
        rows, division = self.profile.rows, self.division
        return math.ceil(rows / division.micro_batches / division.replicas) / rows / division.width

    @cached_property
    def _gathers(self) -> tuple[float, float]:
        """The time to gather a rank's weights: on the links within a machine, and on those between."""
        (within, ranks), count = self._sharing, self.profile.weight_count / self.division.stages
        shape = self.profile.weight_shape
        if ranks > within and math.prod(shape) % ranks:  # two levels need shards of one size
            return 0.0, _gathering(self.cluster.inter, self._weights, ranks, count)
        return (
            _gathering(self.cluster.intra, self._weights, within, count),
            _gathering(self.cluster.inter, self._weights / within, ranks / within, count),
        )

    def _seconds(self, residency: Residency) -> float:
        profile, (stages, replicas, width, _, trips, schedule) = self.profile, self.division
        level, devices = list(Residency).index(residency), stages * replicas * width
        # Gradients are added up in float32, and so take twice what their weights do.
        gradient = 0 if not profile.is_training else 2 if trips > 1 else 1
        gathered = self._weights / (1, *self._sharing)[level]
        held = gathered * (gradient + (residency is not Residency.USE)) + profile.state / devices
        work = self._work(self.memory * USABLE - held)
        if self.cost.memory_bandwidth and gradient > 1:
            work += 5 * gathered / self.cost.memory_bandwidth
        each_trip = [seconds * (3 if profile.is_training else 1) for seconds in self._gathers[:level]]
        once = sum(self._gathers[level:]) * (1 + gradient)
        if self.cost.overlap:
            # Nothing hides the first gather of a task, or its last reduction.
            tasks = 1 if stages == 1 else schedule.chunks * (3 if schedule.name == ZERO_BUBBLE else 2)
            exposed = min(1.0, 0.03 + tasks * stages / profile.layers / 6)
            trip = max(work + exposed * sum(each_trip), 1.1 * max(each_trip, default=0.0))
            once *= 0.5 if trips == 1 else 1
        else:
            trip = work + sum(each_trip)
        return self._all_trips(trip) + once + profile.update / devices

    @cached_property
    def _in_flight(self) -> float:
        """How many micro-batches' activations the first stage holds, as a share of all the layers'."""
        stages, trips, chunks = (
            self.division.stages,
            self.division.micro_batches,
            self.division.schedule.chunks,
        )
        most = stages * chunks + (0 if self.division.schedule.waits_for_transfers else stages)
        return min(trips * chunks, most) / (stages * chunks) if stages > 1 else 1

    def _work(self, room: float) -> float:
        """The time of one micro-batch on the busiest stage, with its activations' traffic."""
        profile, division, share = self.profile, self.division, self._share
        if (room := room - 3 * profile.largest * share) < 0:
            return math.inf
        again = profile.recomputing(room / share / self._in_flight) if profile.is_training else 0.0
        work = (profile.work + again) * share * profile.busiest(division.stages, division.schedule.chunks)[0]
        link = self.cluster.intra if self.cluster.devices % division.width == 0 else self.cluster.inter
        moved = (
            profile.sequence_traffic if division.along_sequence else profile.tensor_traffic * division.width
        )
        traffic = _gathering(link, moved * share, division.width, 2 * profile.layers) * (
            1 + profile.is_training
        )
        return work + (traffic + profile.ops * self.cost.op_seconds) / division.stages

    def _all_trips(self, trip: float) -> float:
        """The time of all micro-batches, with a pipeline's bubble and the hops between its stages."""
        stages, replicas, width, _, trips, schedule = self.division
        if stages == 1 or trip == math.inf:
            return trips * trip
        link = self.cluster.intra if stages * replicas * width <= self.cluster.devices else self.cluster.inter
        hops = float(link.seconds(1, self.profile.crossing * self._share)) * (1 + self.profile.is_training)
        hides = self.cost.overlap and not schedule.waits_for_transfers
        trip += max(0.0, hops * schedule.chunks - hides * trip)
        of_stage, of_chunk = self.profile.busiest(stages, schedule.chunks)
        idle = (0.5 if schedule.name == ZERO_BUBBLE else 1.0) * of_chunk / of_stage
        too_few = -trips % stages * (schedule.chunks - 1) / schedule.chunks
        return (trips + too_few) * trip + (stages - 1) * (idle * trip + hops)


def _gathering(link: Channel, size: float, members: float, count: float) -> float:
    """The time to gather so many bytes, in `count` pieces."""
    return float(link.seconds(count, size * (1 - 1 / members))) if members > 1 else 0.0
