"""A cluster's links as arrays. A node is a device's position among the cluster's devices."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from distir.planning.cluster import NANOSECOND, UNLISTED_BANDWIDTH, Cluster

Ints = NDArray[np.int64]


class LinkTable:
    """Only listed links are stored, so work grows with them and not with the square of the devices."""

    def __init__(self, cluster: Cluster, default_latency: float) -> None:
        self._ids = np.array(list(cluster.devices), np.int64)
        machine_ids = [device.machine_id for device in cluster.devices.values()]
        self.machines: Ints = np.unique(machine_ids, return_inverse=True)[1]
        self._unlisted_latencies = [latency or default_latency for latency in cluster.latencies]

        ends = self.nodes([end for pair in cluster.links for end in pair]).reshape(-1, 2)
        figures = np.array([(link.latency, link.bandwidth) for link in cluster.links.values()], float)
        order = np.argsort(ends[:, 0], kind="stable")
        self._sources, self._targets = ends[order].T
        latencies, bandwidths = figures.reshape(-1, 2)[order].T
        self._crosses = self.machines[self._sources] != self.machines[self._targets]
        unstated = np.take(self._unlisted_latencies, self._crosses.astype(int))
        self._latencies = np.where(latencies > 0, latencies * NANOSECOND, unstated)
        self._bandwidths = np.where(bandwidths > 0, bandwidths, UNLISTED_BANDWIDTH)
        self._first_link = np.searchsorted(self._sources, np.arange(len(self._ids) + 1))

    @staticmethod
    @lru_cache(maxsize=4)
    def of(cluster: Cluster, default_latency: float) -> "LinkTable":
        return LinkTable(cluster, default_latency)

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
        unlisted = [
            latency for latency, n, known in zip(self._unlisted_latencies, pairs, listed) if n > known
        ]
        if not unlisted and not links.size:
            return None
        return (
            float(self._latencies[links].max(initial=max(unlisted, default=0.0))),
            float(self._bandwidths[links].min(initial=UNLISTED_BANDWIDTH if unlisted else np.inf)),
        )

    def bandwidths(self, nodes: Ints) -> NDArray[np.float64]:
        """From each of a few distinct nodes to each of them."""
        position = np.full(len(self._ids), -1)
        position[nodes] = np.arange(len(nodes))
        sources, targets = position[self._sources], position[self._targets]
        inside = (sources >= 0) & (targets >= 0)
        matrix = np.full((len(nodes), len(nodes)), UNLISTED_BANDWIDTH)
        matrix[sources[inside], targets[inside]] = self._bandwidths[inside]
        return matrix


def _matches(left: Ints, right: Ints) -> int:
    """How many pairs of equal elements there are. `right` is sorted."""
    return int((np.searchsorted(right, left, "right") - np.searchsorted(right, left, "left")).sum())
