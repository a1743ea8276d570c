"""The search on a real cluster: where each rank runs, and the plan for those links."""

from dataclasses import replace

from distir.graph.nodes import STEP, Block
from distir.layout import Mesh
from distir.planning.cluster import Cluster
from distir.planning.cost import CostModel
from distir.planning.mapping import Volume, map_ranks, traffic_seconds, volumes_of
from distir.planning.topology import PartialTopology, Topology
from distir.planning.traffic import Route

from ..box import steps_of
from ..lower.rank import ranks_of
from ..options import Options
from ..plan import Plan
from .memory_bound import best_plan
from .stages import meshes_in

_WORTH_MOVING = 0.95
"""The share of the traffic's time below which another mapping is worth a second search."""


def best_plan_on(program: Block, cluster: Cluster, options: Options) -> Plan:
    """A plan priced by a cluster's links and devices, and bounded by their memory.

    Without a mapper, a first plan on uniform links shows which ranks are needed, and which talk most.
    Like machines are first filled in the order of the ranks, and that plan stays unless it shows better.
    `options.cost` supplies the figures that the cluster lacks.
    """
    flat = cluster.cost(replace(options.cost, topology=None))

    def planned(cost: CostModel, room: float | None) -> Plan:
        return best_plan(program, replace(options, cost=cost, memory=_tighter(options.memory, room)))

    def planned_on(topology: Topology) -> Plan:
        return planned(replace(flat, topology=topology), topology.memory(Mesh(list(topology.devices))))

    if cluster.mapping:
        plan = planned_on(topology := PartialTopology(cluster, cluster.mapping, flat))
        topology.device_ids(plan.ranks)  # refuses a rank that the mapper leaves out
        return plan
    if cluster.uniform and 0 < len(named := _named_ranks(program, options)) <= len(cluster.workers):
        in_order = PartialTopology(cluster, dict(zip(named, cluster.devices)), flat)
        plan = planned_on(in_order)
        volumes = _volumes(plan)
        mapped = map_ranks(cluster, named, volumes, plan.report.flops, flat)
        if traffic_seconds(mapped, volumes) >= _WORTH_MOVING * traffic_seconds(in_order, volumes):
            return plan
        return planned_on(PartialTopology(cluster, mapped.devices, flat))
    sizes = [device.capability.memory_size_in_bytes for device in cluster.workers]
    plan = planned(flat, max(sizes) if all(sizes) else None)
    ranks: set[int] = set()
    while not ranks.issuperset(plan.ranks):  # a tighter bound on memory can bring in another mesh
        ranks.update(plan.ranks)
        devices = map_ranks(cluster, sorted(ranks), _volumes(plan), plan.report.flops, flat).devices
        plan = planned_on(PartialTopology(cluster, devices, flat))
    return plan


def _named_ranks(program: Block, options: Options) -> list[int]:
    """The ranks of every mesh in a program, in order."""
    return list(ranks_of(options.pipeline.meshes if options.pipeline else meshes_in(program)))


def _volumes(plan: Plan) -> dict[Route, Volume]:
    return volumes_of(steps_of(node) for node in plan.boxed.walk() if node.name == STEP)


def _tighter(*bounds: float | None) -> int | None:
    return min((int(bound) for bound in bounds if bound is not None), default=None)
