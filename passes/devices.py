"""Partitioning for a real cluster."""

from collections import Counter
from dataclasses import replace
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from distir.graph.nodes import STEP, Block
from distir.layout import Mesh
from distir.planning.cluster import Cluster
from distir.planning.cost import CostModel
from distir.planning.exchange import travel_axes
from distir.planning.mapping import Load, Route, map_ranks
from distir.planning.step import GROUP_KINDS, LOCAL_KINDS, Step
from distir.planning.topology import Topology
from distir.planning.traffic import step_traffic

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
        topology = map_ranks(cluster, draft.ranks, _loads(draft.boxed), draft.report.flops, flat)
    room = topology.memory(Mesh(list(topology.devices)))
    return partition(module, replace(flat, topology=topology), memory=_tighter(memory, room), **options)


def _tighter(*bounds: float | None) -> int | None:
    return min((int(bound) for bound in bounds if bound is not None), default=None)


def _route(step: Step) -> Route:
    kind, source, target = step
    if source.mesh != target.mesh:
        return Route(source.mesh, target=target.mesh)
    return Route(
        source.mesh, tuple(sorted(step.group_axes)) if kind in GROUP_KINDS else travel_axes(source, target)
    )


def _loads(boxed: Block) -> dict[Route, Load]:
    loads: dict[Route, Load] = {}
    for pairs, times in Counter(tuple(steps_of(node)) for node in boxed.walk() if node.name == STEP).items():
        if pairs[0][0].kind not in LOCAL_KINDS:
            route = _route(pairs[0][0])
            received = sum(int(step_traffic(*pair).received.max()) for pair in pairs)
            before = loads.get(route, Load(0, 0))
            loads[route] = Load(before.received_bytes + times * received, before.collectives + times)
    return loads
