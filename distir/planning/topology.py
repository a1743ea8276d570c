"""Ranks on devices: what their links, processors and memories can do."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from distir.errors import CompileError
from distir.layout import Mesh
from distir.limits import MAX_MESH_AXES
from distir.planning.cluster import Cluster
from distir.planning.cost import Channel, CostModel
from distir.planning.links import LinkTable

T = TypeVar("T")


class Topology:
    """A cluster, and the global device id of each rank. `defaults` supplies what the cluster omits."""

    def __init__(
        self, cluster: Cluster, devices: Mapping[int, int], defaults: CostModel | None = None
    ) -> None:
        self.cluster = cluster
        self.devices: Mapping[int, int] = MappingProxyType(dict(sorted(devices.items())))
        self._defaults = defaults or CostModel()
        self._tenants = Counter(self.devices.values())
        if missing := self._tenants.keys() - cluster.devices.keys():
            raise CompileError(f"the cluster has no device {min(missing)}")
        self._links = LinkTable.of(cluster, self._defaults)
        self._key = (type(self), cluster, np.array(list(self.devices.items())).tobytes(), self._defaults)
        self._hash = hash(self._key)
        self._answers: dict[Hashable, Any] = {}

    def link(self, mesh: Mesh, axes: Sequence[int]) -> Channel:
        """The worst latency (seconds) and bandwidth (bytes a second) within any group along `axes`."""

        def slowest() -> Channel:
            groups = self._nodes(mesh.groups(axes))
            return self._slowest(groups, groups)

        return self._cached(("link", mesh, frozenset(axes)), slowest)

    def between(self, source: Mesh, target: Mesh, paired: bool = False) -> Channel:
        """The worst latency and bandwidth from a rank of one mesh to any rank of another or, if `paired`,
        to the one in its position."""
        rows = (-1, 1) if paired else (1, -1)
        return self._cached(
            ("between", source, target, paired),
            lambda: self._slowest(*(self._nodes(mesh.grid.reshape(rows)) for mesh in (source, target))),
        )

    def flops(self, mesh: Mesh) -> float:
        """The single-precision rate of the slowest rank."""
        default = self._defaults.flops
        return self._cached(
            ("flops", mesh), lambda: min(self._shares(mesh, "single_precision_flops", default))
        )

    def memory(self, mesh: Mesh) -> float | None:
        """The bytes that the smallest rank can hold, where the cluster says."""
        return self._cached(
            ("memory", mesh),
            lambda: min(filter(None, self._shares(mesh, "memory_size_in_bytes", 0.0)), default=None),
        )

    def refine(self, mesh: Mesh) -> tuple[Mesh, tuple[tuple[int, ...], ...]] | None:
        """The mesh with each axis that spans machines in regular blocks split into one axis across machines
        and one within them, and for each old axis its new ones. None if no axis is like that."""
        return self._cached(("refine", mesh.key), lambda: self._refined(mesh))

    def _refined(self, mesh: Mesh) -> tuple[Mesh, tuple[tuple[int, ...], ...]] | None:
        shape: list[int] = []
        new_axes = []
        for axis, extent in enumerate(mesh.shape):
            has_room = len(shape) + mesh.ndim - axis < MAX_MESH_AXES
            machines = self._links.machines[self._nodes(mesh.groups([axis]))]
            parts = _by_machine(machines) if has_room else (extent,)
            new_axes.append(tuple(range(len(shape), len(shape) + len(parts))))
            shape += parts
        if len(shape) == mesh.ndim:
            return None
        return Mesh.from_shape(shape, mesh.ids), tuple(new_axes)

    def _cached(self, question: Hashable, answer: Callable[[], T]) -> T:
        if question not in self._answers:
            self._answers[question] = answer()
        found: T = self._answers[question]
        return found

    def _slowest(self, senders: NDArray[np.int64], receivers: NDArray[np.int64]) -> Channel:
        slowest = self._links.slowest(senders, receivers)
        return Channel(*slowest or (self._defaults.latency, self._defaults.bandwidth))

    def device_ids(self, ranks: Iterable[int]) -> list[int]:
        """The device of each rank."""
        try:
            return [self.devices[rank] for rank in ranks]
        except KeyError as error:
            raise CompileError(f"the cluster's mapper gives rank {error} no device") from None

    def _nodes(self, ranks: NDArray[np.int64]) -> NDArray[np.int64]:
        return self._links.nodes(self.device_ids(ranks.ravel().tolist())).reshape(ranks.shape)

    def _shares(self, mesh: Mesh, capability: str, default: float) -> list[float]:
        """Ranks that share a device divide it evenly."""
        return [
            (getattr(self.cluster.devices[device].capability, capability) or default) / self._tenants[device]
            for device in self.device_ids(mesh.ids)
        ]

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Topology) and self._key == other._key)

    def __hash__(self) -> int:
        return self._hash


class Summary(NamedTuple):
    """A cluster in a few figures: those of its least machine, device and links."""

    machines: int
    devices: int
    """In each machine."""
    flops: float
    memory: float | None
    intra: Channel
    inter: Channel
    """The same as `intra` if there is one machine."""


@lru_cache(maxsize=4)
def summarize(cluster: Cluster, flat: CostModel) -> Summary:
    """The figures of any cluster. `flat` supplies those that it omits."""
    machines: dict[int, list[int]] = {}
    for device in cluster.workers:
        machines.setdefault(device.machine_id, []).append(device.global_id)
    each = min(map(len, machines.values()))
    grid = Mesh([ids[:each] for ids in machines.values()])
    topology = Topology(cluster, dict(zip(grid.ids, grid.ids)), flat)
    intra = topology.link(grid, [1] if each > 1 else [0])
    inter = topology.link(grid, [0]) if len(machines) > 1 else intra
    return Summary(len(machines), each, topology.flops(grid), topology.memory(grid), intra, inter)


def _by_machine(rows: NDArray[np.int64]) -> tuple[int, ...]:
    """Two factors of the rows' length, along one of which no row changes machine; else the length alone."""
    extent = rows.shape[1]
    if (rows != rows[:, :1]).any():
        for together in (n for n in range(extent // 2, 1, -1) if extent % n == 0):
            apart = extent // together
            if not np.ptp(rows.reshape(-1, apart, together), axis=2).any():
                return apart, together
            if not np.ptp(rows.reshape(-1, together, apart), axis=1).any():  # ranks dealt out in turn
                return together, apart
    return (extent,)


_UNMAPPED_SLOWDOWN = 1000
"""How much slower than the slowest of the cluster a rank without a device is taken to be."""


class PartialTopology(Topology):
    """A topology that may lack some of the program's meshes. They are priced so that plans avoid them."""

    @cached_property
    def _mapped(self) -> Mesh:
        return Mesh(list(self.devices))

    @cached_property
    def _worst(self) -> Channel:
        latency, bandwidth = super().link(self._mapped, [0])
        return Channel(latency * _UNMAPPED_SLOWDOWN, bandwidth / _UNMAPPED_SLOWDOWN)

    def _has(self, mesh: Mesh) -> bool:
        return self._cached(("has", mesh), lambda: self.devices.keys() >= set(mesh.ids))

    def link(self, mesh: Mesh, axes: Sequence[int]) -> Channel:
        return super().link(mesh, axes) if self._has(mesh) else self._worst

    def between(self, source: Mesh, target: Mesh, paired: bool = False) -> Channel:
        is_mapped = self._has(source) and self._has(target)
        return super().between(source, target, paired) if is_mapped else self._worst

    def flops(self, mesh: Mesh) -> float:
        return super().flops(mesh) if self._has(mesh) else super().flops(self._mapped) / _UNMAPPED_SLOWDOWN

    def memory(self, mesh: Mesh) -> float | None:
        return super().memory(mesh if self._has(mesh) else self._mapped)

    def refine(self, mesh: Mesh) -> tuple[Mesh, tuple[tuple[int, ...], ...]] | None:
        return super().refine(mesh) if self._has(mesh) else None
