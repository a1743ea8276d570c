"""Partitioning for a real cluster."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from distir.graph.nodes import STEP
from distir.layout import Mesh
from distir.planning.cluster import Cluster
from distir.planning.cost import CostModel, Link
from distir.planning.mapping import loads_of, map_ranks
from distir.planning.topology import Topology

from .box import steps_of
from .pipeline import partition
from .plan import Plan

_DETERRENT = 1000
"""How much slower than the slowest of the cluster a rank without a device is taken to be."""


class _Incomplete(Topology):
    """A topology that may lack some of the program's meshes. They are priced so that plans avoid them."""

    @cached_property
    def _mapped(self) -> Mesh:
        return Mesh(list(self.devices))

    @cached_property
    def _worst(self) -> Link:
        latency, bandwidth = super().link(self._mapped, [0])
        return latency * _DETERRENT, bandwidth / _DETERRENT

    def _has(self, mesh: Mesh) -> bool:
        return self._cached(("has", mesh), lambda: self.devices.keys() >= set(mesh.ids))

    def link(self, mesh: Mesh, axes: Sequence[int]) -> Link:
        return super().link(mesh, axes) if self._has(mesh) else self._worst

    def between(self, source: Mesh, target: Mesh) -> Link:
        return super().between(source, target) if self._has(source) and self._has(target) else self._worst

    def flops(self, mesh: Mesh) -> float:
        return super().flops(mesh) if self._has(mesh) else super().flops(self._mapped) / _DETERRENT

    def memory(self, mesh: Mesh) -> float | None:
        return super().memory(mesh if self._has(mesh) else self._mapped)

    def refine(self, mesh: Mesh) -> tuple[Mesh, tuple[tuple[int, ...], ...]] | None:
        return super().refine(mesh) if self._has(mesh) else None


def partition_on(
    module: ModuleOp,
    cluster: Cluster,
    cost: CostModel | None = None,
    *,
    memory: int | None = None,
    **options: Any,
) -> Plan:
    """A plan priced by a cluster's links and devices, and bounded by their memory.

    Without a mapper, a first plan on uniform links shows which ranks are needed, and which talk most.
    `cost` supplies the figures that the cluster lacks.
    """
    flat = replace(cost or CostModel(), topology=None)

    def planned(devices: Mapping[int, int]) -> tuple[Plan, Topology]:
        topology = _Incomplete(cluster, devices, flat)
        room = _tighter(memory, topology.memory(Mesh(list(devices))))
        return partition(module, replace(flat, topology=topology), memory=room, **options), topology

    if cluster.mapping:
        plan, topology = planned(cluster.mapping)
        topology.device_ids(plan.ranks)  # refuses a rank that the mapper leaves out
        return plan
    sizes = [device.capability.memory_size_in_bytes for device in cluster.workers]
    plan = partition(module, flat, memory=_tighter(memory, max(sizes) if all(sizes) else None), **options)
    ranks: set[int] = set()
    while not ranks.issuperset(plan.ranks):  # a tighter bound on memory can bring in another mesh
        ranks.update(plan.ranks)
        loads = loads_of(steps_of(node) for node in plan.boxed.walk() if node.name == STEP)
        plan, _ = planned(map_ranks(cluster, sorted(ranks), loads, plan.report.flops, flat).devices)
    return plan


def _tighter(*bounds: float | None) -> int | None:
    return min((int(bound) for bound in bounds if bound is not None), default=None)
