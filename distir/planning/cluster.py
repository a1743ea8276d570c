"""Hardware as Paddle's schema describes it. In a capability, zero means unknown."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from distir.errors import LayoutError
from distir.layout import Mesh
from distir.planning.cost import Channel, CostModel
from distir.planning.machines import Machines

UNLISTED_BANDWIDTH = 24e9
"""What Paddle assumes between two devices that no link joins."""
NANOSECOND = 1e-9


def require_distinct(what: str, items: Iterable[Hashable]) -> None:
    """Refuse items of which one is there twice. `what` names them in the message."""
    for item, count in Counter(items).items():
        if count > 1:
            raise LayoutError(f"{what} {item!r} appears twice")


class _Amounts:
    def __post_init__(self) -> None:
        for name, amount in vars(self).items():
            if not 0 <= amount < math.inf:
                raise LayoutError(f"{name} must be finite and not negative, not {amount}")


@dataclass(frozen=True)
class DeviceCapability(_Amounts):
    """How fast a device computes, and how much it holds."""

    single_precision_flops: float = 0.0
    double_precision_flops: float = 0.0
    memory_size_in_bytes: float = 0.0
    clock_rate_in_ghz: float = 0.0


@dataclass(frozen=True)
class Device:
    """One processor, accelerator or network card of a cluster."""

    global_id: int
    local_id: int = 0
    machine_id: int = 0
    type: str = ""
    capability: DeviceCapability = DeviceCapability()

    def __post_init__(self) -> None:
        if self.global_id < 0:
            raise LayoutError(f"device id {self.global_id} is negative")


@dataclass(frozen=True)
class LinkCapability(_Amounts):
    """Bytes a second, and nanoseconds."""

    bandwidth: int = 0
    latency: int = 0


@dataclass(frozen=True)
class Link:
    """A connection from one device to another."""

    source_id: int
    target_id: int
    type: str = ""
    capability: LinkCapability = LinkCapability()


@dataclass(frozen=True)
class DeviceMesh:
    """A named grid of device ids. Not every member need be described in `devices`."""

    name: str
    grid: Mesh
    devices: tuple[Device, ...] = ()
    links: tuple[Link, ...] = ()

    def __post_init__(self) -> None:
        require_distinct("device", (device.global_id for device in self.devices))
        for device in self.devices:
            if device.global_id not in self.grid:
                raise LayoutError(f"device {device.global_id} is not in the device mesh {self.name!r}")
        for link in self.links:
            if link.source_id not in self.grid or link.target_id not in self.grid:
                raise LayoutError(
                    f"the link from {link.source_id} to {link.target_id} leaves the device mesh {self.name!r}"
                )


@dataclass(frozen=True)
class Mapper:
    """For each process, the name of a device mesh and its devices there. Processes may share devices."""

    meshes: tuple[DeviceMesh, ...]
    processes: Mapping[int, tuple[str, tuple[int, ...]]]

    def __post_init__(self) -> None:
        require_distinct("device mesh", (mesh.name for mesh in self.meshes))
        grids = {mesh.name: mesh.grid for mesh in self.meshes}
        for process, (name, ids) in self.processes.items():
            if process < 0:
                raise LayoutError(f"process id {process} is negative")
            if name not in grids:
                raise LayoutError(f"process {process} is mapped to {name!r}, which is not a device mesh")
            if not ids or len(set(ids)) != len(ids) or not all(device in grids[name] for device in ids):
                raise LayoutError(f"process {process} needs distinct devices of {name!r}, not {list(ids)}")


@dataclass(frozen=True, eq=False)
class Cluster:
    """Device meshes and, if it says where processes run, a mapper's `processes`.

    `latencies` are the seconds, within a machine and between machines, where no link states them.
    `uniform` has the figures of a cluster that was given in one line. Such a cluster lists no links.
    """

    mapper: Mapper
    latencies: tuple[float, float] = (0.0, 0.0)
    uniform: Machines | None = None

    def __post_init__(self) -> None:
        if not self.workers:
            raise LayoutError("the cluster has no device that can run a rank")

    @staticmethod
    @lru_cache(maxsize=4)
    def of(figures: Machines) -> "Cluster":
        """Like machines, whose devices are numbered machine by machine."""
        capability = DeviceCapability(figures.flops or 0.0, memory_size_in_bytes=figures.memory or 0.0)
        places = (divmod(n, figures.devices) for n in range(figures.size))
        devices = tuple(Device(n, at, machine, "", capability) for n, (machine, at) in enumerate(places))
        grid = Mesh.from_shape([figures.machines, figures.devices], names=["machine", "device"])
        return Cluster(Mapper((DeviceMesh("cluster", grid, devices),), {}), uniform=figures)

    def cost(self, flat: CostModel) -> CostModel:
        """`flat` with the cluster's memory bandwidth, time for an op and overlap, unless it has its own."""
        if self.uniform is None:
            return flat
        return replace(
            flat,
            memory_bandwidth=flat.memory_bandwidth or self.uniform.memory_bandwidth,
            op_seconds=flat.op_seconds or self.uniform.op_seconds or 0.0,
            overlap=flat.overlap or self.uniform.overlap,
        )

    def unlisted(self, flat: CostModel) -> tuple[Channel, Channel]:
        """What joins two devices that no link does: within a machine, and between two."""
        if (given := self.uniform) is None:
            within, between = (Channel(time or flat.latency, UNLISTED_BANDWIDTH) for time in self.latencies)
        else:
            within, between = (
                Channel(flat.latency if latency is None else latency, bandwidth or flat.bandwidth)
                for latency, bandwidth in (
                    (given.intra_latency, given.intra),
                    (given.inter_latency, given.inter),
                )
            )
        return within, between

    @cached_property
    def devices(self) -> dict[int, Device]:
        """By global id, in order."""
        described: dict[int, Device] = {}
        for mesh in self.mapper.meshes:
            for device in mesh.devices:
                if described.setdefault(device.global_id, device) != device:
                    raise LayoutError(f"two device meshes describe device {device.global_id} differently")
        members = sorted({member for mesh in self.mapper.meshes for member in mesh.grid.ids})
        return {member: described.get(member) or Device(member) for member in members}

    @cached_property
    def links(self) -> dict[tuple[int, int], LinkCapability]:
        """By source and target. A later link replaces an earlier one; one with no opposite goes both ways."""
        listed = {
            (link.source_id, link.target_id): link.capability
            for mesh in self.mapper.meshes
            for link in mesh.links
            if link.source_id != link.target_id
        }
        return {(target, source): link for (source, target), link in listed.items()} | listed

    @cached_property
    def workers(self) -> list[Device]:
        """The devices that ranks may be put on: the accelerators or, with none, the processors."""
        able = [device for device in self.devices.values() if device.type.upper() != "NIC"]
        return [device for device in able if device.type.upper() not in ("CPU", "UNKNOWN", "")] or able

    @property
    def mapping(self) -> dict[int, int]:
        """The device of each mapped process: its first, if it has several."""
        return {process: ids[0] for process, (_, ids) in self.mapper.processes.items()}
