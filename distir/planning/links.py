"""A cluster's links as arrays. A node is a device's position among the cluster's devices."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from distir.planning.cluster import NANOSECOND, UNLISTED_BANDWIDTH, Cluster
from distir.planning.cost import Channel, CostModel

Ints = NDArray[np.int64]


class LinkTable:
    """Only listed links are stored, so work grows with them and not with the square of the devices."""

    def __init__(self, cluster: Cluster, unlisted: tuple[Channel, Channel]) -> None:
        self._ids = np.array(list(cluster.devices), np.int64)
        machine_ids = [device.machine_id for device in cluster.devices.values()]
        self.machines: Ints = np.unique(machine_ids, return_inverse=True)[1]
        self._unlisted = unlisted

        ends = self.nodes([end for pair in cluster.links for end in pair]).reshape(-1, 2)
        figures = np.array([(link.latency, link.bandwidth) for link in cluster.links.values()], float)
        order = np.argsort(ends[:, 0], kind="stable")
        self._sources, self._targets = ends[order].T
        latencies, bandwidths = figures.reshape(-1, 2)[order].T
        self._crosses = self.machines[self._sources] != self.machines[self._targets]
        unstated = np.take([channel.latency for channel in unlisted], self._crosses.astype(int))
        self._latencies = np.where(latencies > 0, latencies * NANOSECOND, unstated)
        self._bandwidths = np.where(bandwidths > 0, bandwidths, UNLISTED_BANDWIDTH)
        self._first_link = np.searchsorted(self._sources, np.arange(len(self._ids) + 1))

    @staticmethod
    @lru_cache(maxsize=4)
    def of(cluster: Cluster, flat: CostModel) -> "LinkTable":
        return LinkTable(cluster, cluster.unlisted(flat))

    def nodes(self, device_ids: Sequence[int]) -> Ints:
        return np.searchsorted(self._ids, device_ids)

    def slowest(self, senders: Ints, receivers: Ints) -> tuple[float, float] | None:
        """The worst latency and bandwidth from a node of a row of `senders` to another of that row of
        `receivers`; None if there is no such pair."""
        size = len(self._ids)
        # A key is a row and a node in one number.
        sending, receiving = (np.unique(np.arange(len(x))[:, None] * size + x) for x in (senders, receivers))
        rows, nodes = np.divmod(sending, size)
        counts = np.diff(self._first_link)[nodes]
        links = np.repeat(self._first_link[nodes] - np.cumsum(counts) + counts, counts) + np.arange(
            counts.sum()
        )
        links = links[np.isin(np.repeat(rows, counts) * size + self._targets[links], receiving)]

        def by_machine(keys: Ints) -> Ints:
            return np.sort(keys // size * size + self.machines[keys % size])

        local = _matches(by_machine(sending), by_machine(receiving))
        pairs = (local - _matches(sending, receiving), _matches(rows, receiving // size) - local)
        listed = np.bincount(self._crosses[links], minlength=2)
        unlisted = [channel for channel, n, known in zip(self._unlisted, pairs, listed) if n > known]
        if not unlisted and not links.size:
            return None
        return (
            float(self._latencies[links].max(initial=max((x.latency for x in unlisted), default=0.0))),
            float(self._bandwidths[links].min(initial=min((x.bandwidth for x in unlisted), default=np.inf))),
        )

    def bandwidths(self, nodes: Ints) -> NDArray[np.float64]:
        """From each of a few distinct nodes to each of them."""
        position = np.full(len(self._ids), -1)
        position[nodes] = np.arange(len(nodes))
        sources, targets = position[self._sources], position[self._targets]
        inside = (sources >= 0) & (targets >= 0)
        within, between = (channel.bandwidth for channel in self._unlisted)
        matrix = np.where(self.machines[nodes, None] == self.machines[nodes], float(within), between)
        matrix[sources[inside], targets[inside]] = self._bandwidths[inside]
        return matrix


def _matches(left: Ints, right: Ints) -> int:
    """How many pairs of equal elements there are. `right` is sorted."""
    return int((np.searchsorted(right, left, "right") - np.searchsorted(right, left, "left")).sum())
