"""Partitioning for a real cluster."""

from dataclasses import replace
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from distir.graph.nodes import STEP
from distir.layout import Mesh
from distir.planning.cluster import Cluster
from distir.planning.cost import CostModel
from distir.planning.mapping import loads_of, map_ranks
from distir.planning.topology import Topology

from .box import steps_of
from .pipeline import partition
from .plan import Plan


def partition_on(
    module: ModuleOp,
    cluster: Cluster,
    cost: CostModel | None = None,
    *,
    memory: int | None = None,
    **options: Any,
) -> Plan:
    """A plan priced by a cluster's links and devices, and bounded by their memory.

    Without a mapper, a first plan on uniform links shows which ranks talk most. `cost` supplies the
    figures that the cluster lacks.
    """
    flat = replace(cost or CostModel(), topology=None)
    if cluster.mapping:
        topology = Topology(cluster, cluster.mapping, flat)
    else:
        sizes = [device.capability.memory_size_in_bytes for device in cluster.workers]
        draft = partition(
            module, flat, memory=_tighter(memory, max(sizes) if all(sizes) else None), **options
        )
        loads = loads_of(steps_of(node) for node in draft.boxed.walk() if node.name == STEP)
        topology = map_ranks(cluster, draft.ranks, loads, draft.report.flops, flat)
    room = topology.memory(Mesh(list(topology.devices)))
    return partition(module, replace(flat, topology=topology), memory=_tighter(memory, room), **options)


def _tighter(*bounds: float | None) -> int | None:
    return min((int(bound) for bound in bounds if bound is not None), default=None)
