"""Puts ranks on devices so that the heaviest traffic stays on the fastest links.

This is a quadratic assignment, so it is solved by proposals that the cost model then judges. Ranks that
talk most are lined up side by side, the line is packed into machines, and swaps improve a small job.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distir.errors import CompileError
from distir.layout import Mesh, Tensor
from distir.planning.cluster import Cluster, Device
from distir.planning.cost import CostModel
from distir.planning.links import LinkTable
from distir.planning.step import LOCAL_KINDS, Step
from distir.planning.topology import Topology
from distir.planning.traffic import Route, step_traffic

LEADING_FLOWS = 4
"""How many of the heaviest flows each get a proposal that favours them."""
SWAP_LIMIT = 128
"""The most devices among which swaps are tried; each swap costs their cube."""


class Volume(NamedTuple):
    """What a route carries in all, on its busiest rank."""

    received_bytes: float
    collectives: int


def volumes_of(journeys: Iterable[Sequence[tuple[Step, Tensor]]]) -> dict[Route, Volume]:
    """Each of `journeys` lists the steps that travel together, with their tensors."""
    volumes: dict[Route, Volume] = {}
    for pairs, times in Counter(map(tuple, journeys)).items():
        if pairs[0][0].kind not in LOCAL_KINDS:
            route = Route.of(pairs[0][0])
            received = sum(int(step_traffic(*pair).received.max()) for pair in pairs)
            before = volumes.get(route, Volume(0, 0))
            volumes[route] = Volume(before.received_bytes + times * received, before.collectives + times)
    return volumes


def traffic_seconds(topology: Topology, volumes: Mapping[Route, Volume]) -> float:
    """The time of all the traffic, one route after another."""
    return float(
        sum(
            route.channel(topology).seconds(volume.collectives, volume.received_bytes)
            for route, volume in volumes.items()
        )
    )


def map_ranks(
    cluster: Cluster, ranks: Sequence[int], volumes: Mapping[Route, Volume], flops: float, cost: CostModel
) -> Topology:
    """The best mapping found for ranks that each do up to `flops` of work."""
    if len(ranks) > len(cluster.workers):
        raise CompileError(
            f"the program needs {len(ranks)} devices, but the cluster has {len(cluster.workers)}"
        )
    ranks = sorted(ranks)
    everyone = Mesh(ranks)

    def seconds(topology: Topology) -> float:
        return flops / topology.flops(everyone) + traffic_seconds(topology, volumes)

    proposals = dict.fromkeys(_proposals(cluster, ranks, _flows(ranks, volumes), cost))
    return min((Topology(cluster, dict(zip(ranks, ids)), cost) for ids in proposals), key=seconds)


class _Flow(NamedTuple):
    bytes_a_pair: float
    labels: NDArray[np.int64]
    """For each rank, in order, the first rank of its group."""


def _flows(ranks: Sequence[int], volumes: Mapping[Route, Volume]) -> list[_Flow]:
    """Heaviest first."""
    flows = []
    for route, volume in volumes.items():
        groups = np.searchsorted(ranks, route.groups())
        if groups.shape[1] > 1:
            labels = np.arange(len(ranks))
            labels[groups] = groups.min(axis=1, keepdims=True)
            flows.append(_Flow(volume.received_bytes / (groups.shape[1] - 1), labels))
    return sorted(flows, key=lambda flow: -flow.bytes_a_pair)


def _proposals(
    cluster: Cluster, ranks: Sequence[int], flows: list[_Flow], cost: CostModel
) -> Iterator[tuple[int, ...]]:
    """Device ids in the order of the ranks. The first proposal wins a tie."""
    links = LinkTable.of(cluster, cost)
    for machines in _machine_orders(cluster):
        for lead in range(max(1, min(len(flows), LEADING_FLOWS))):
            levels = _nest(len(ranks), flows[lead : lead + 1] + flows[:lead] + flows[lead + 1 :])
            ids = _pack(levels, machines)
            yield tuple(ids)
            used = set(ids)
            spare = [device for machine in machines if used.intersection(machine) for device in machine]
            ids += [device for device in spare if device not in used]
            if cluster.uniform is None and len(ids) <= SWAP_LIMIT:
                order = _swapped(flows, 1 / links.bandwidths(links.nodes(ids)))
                yield tuple(ids[at] for at in order[: len(ranks)])


def _machine_orders(cluster: Cluster) -> list[list[list[int]]]:
    """The device ids of each machine: largest machines first and, if that differs, fastest first."""

    def power(device: Device) -> tuple[float, float]:
        return device.capability.single_precision_flops, device.capability.memory_size_in_bytes

    machines: dict[int, list[Device]] = {}
    for device in sorted(cluster.workers, key=power, reverse=True):
        machines.setdefault(device.machine_id, []).append(device)
    largest = sorted(machines.values(), key=len, reverse=True)
    fastest = sorted(largest, key=lambda devices: power(devices[-1]), reverse=True)
    orders = [largest] if largest == fastest else [largest, fastest]
    return [[[device.global_id for device in machine] for machine in order] for order in orders]


def _nest(size: int, flows: Sequence[_Flow]) -> list[NDArray[np.int64]]:
    """Ever coarser clusters of ranks, as labels: each flow joins the clusters that its groups touch."""
    levels = [np.arange(size)]
    for flow in flows:
        labels, before = levels[-1], np.array([])
        while not np.array_equal(labels, before):
            before = labels
            labels = _least_within(levels[-1], _least_within(flow.labels, labels))
        if not np.array_equal(labels, levels[-1]):
            levels.append(labels)
    return levels


def _least_within(groups: NDArray[np.int64], labels: NDArray[np.int64]) -> NDArray[np.int64]:
    least = np.full(len(labels), len(labels))
    np.minimum.at(least, groups, labels)
    return least[groups]


def _pack(levels: Sequence[NDArray[np.int64]], machines: Sequence[Sequence[int]]) -> list[int]:
    """Fill machines in order. While devices are spare, skip a machine's end rather than cut a cluster."""
    line = np.lexsort(levels)
    tightest = levels[min(1, len(levels) - 1)][line]
    cuts = [0, *(np.flatnonzero(np.diff(tightest)) + 1).tolist(), len(line)]
    devices = [device for machine in machines for device in machine]
    room = [len(machine) - at for machine in machines for at in range(len(machine))] + [0]
    ids, spare, cursor = [0] * len(line), len(devices) - len(line), 0
    for start, stop in pairwise(cuts):
        left = room[cursor]
        if left < stop - start <= room[cursor + left] and left <= spare:
            cursor, spare = cursor + left, spare - left
        for at in line[start:stop].tolist():
            ids[at], cursor = devices[cursor], cursor + 1
    return ids


def _swapped(flows: Sequence[_Flow], seconds_a_byte: NDArray[np.float64]) -> list[int]:
    """A better order of the devices: the best swap is made while it shortens the time summed over all pairs.

    The cost model heeds only a group's slowest pair, which one swap seldom changes; this sum has a slope.
    """
    size = len(seconds_a_byte)
    traffic = np.zeros((size, size))
    for weight, labels in flows:
        traffic[: len(labels), : len(labels)] += weight * (labels[:, None] == labels)
    distance = np.maximum(seconds_a_byte, seconds_a_byte.T)
    np.fill_diagonal(traffic, 0)
    np.fill_diagonal(distance, 0)
    order = np.arange(size)
    for _ in range(2 * size):
        apart = distance[np.ix_(order, order)]
        moved = traffic @ apart  # the time of rank i if it were where rank j is
        now = moved.diagonal()
        change = moved + moved.T - now - now[:, None] + 2 * traffic * apart
        i, j = np.unravel_index(change.argmin(), change.shape)
        if change[i, j] >= -1e-9 * now.sum():
            break
        order[[i, j]] = order[[j, i]]
    return [int(at) for at in order]
