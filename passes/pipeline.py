"""From an annotated module to a plan."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from xdsl.dialects.builtin import ModuleOp

from distir.arguments import as_flag
from distir.errors import CompileError
from distir.graph.nodes import STEP
from distir.graph.reader import read
from distir.planning.arguments import CostLike, as_cost
from distir.planning.factors import Split
from distir.planning.search import Search
from distir.planning.step import LOCAL_KINDS
from distir.support import paused_gc

from .annotate import annotate_graph
from .blanks import use_blanks
from .emitter import Policy
from .extents import fix_shapes
from .fitting import fit
from .formulation import Formulation
from .fuse import BUCKET_BYTES
from .options import parse_bytes
from .plan import Plan
from .unbundling import unbundle

if TYPE_CHECKING:
    from distir.formats.cluster import ClusterLike

FUSED_LATENCY_SHARE = 1 / 8
"""What a collective's latency counts for in the second search, which bets on fusion."""


@paused_gc()
def partition(
    module: ModuleOp,
    cost: CostLike = None,
    *,
    auto: bool = False,
    memory: int | float | str | None = None,
    strict: bool = False,
    keep: bool = False,
    cluster: "ClusterLike | None" = None,
) -> Plan:
    """Plan a module for all its ranks.

    `auto` chooses the layouts of unannotated inputs too. `memory` bounds every rank's peak, in bytes or as
    `"300MB"`. `strict` refuses communication that is not written as a reshard, and ops without a rule.
    `keep` takes every distributed type as given. `cluster` (or its dict or file) has real links and devices.
    """
    cost, limit = as_cost(cost), None if memory is None else parse_bytes(memory)
    auto, strict, keep = as_flag(auto, "auto"), as_flag(strict, "strict"), as_flag(keep, "keep")
    if cluster is not None:
        from distir.formats.cluster import load_cluster

        from .devices import partition_on

        cluster = load_cluster(cluster)
        return partition_on(module, cluster, cost, auto=auto, memory=limit, strict=strict, keep=keep)
    program = annotate_graph(read(module), None, {})
    if not program.nodes:
        raise CompileError("the program has no ops")
    unbundle(program)
    fix_shapes(program)
    use_blanks(program)
    formulation = Formulation(program, cost, auto=auto, keep=keep)
    for name, node in formulation.fallbacks.items() if strict else ():
        raise CompileError(f"{name} has no sharding rule", node.location)
    search = Search(formulation.problem, cost, strict)

    def planned(splits: Sequence[Split], frugal: bool = False) -> Plan:
        propagated = formulation.write(splits, Policy(cost, strict, regather=frugal))
        return Plan(
            program, propagated, cost, formulation.fallbacks, 0 if frugal else BUCKET_BYTES, keep=keep
        )

    plan = planned(search.solve())
    if _fusion_may_pay(plan, search.seconds):
        hopeful = Search(
            formulation.problem, replace(cost, latency=cost.latency * FUSED_LATENCY_SHARE), strict
        )
        plan = min(plan, planned(hopeful.solve()), key=lambda each: each.report.seconds)
    if limit is None or plan.report.peak_bytes <= limit:
        return plan
    return fit(search, planned, plan, limit)


def _fusion_may_pay(plan: Plan, seconds: float) -> bool:
    """The search charges each collective its full latency. That misleads only where latency matters."""
    steps = (
        node for node in plan.boxed.walk() if node.name == STEP and node.attrs["kind"] not in LOCAL_KINDS
    )
    return sum(len(node.results) for node in steps) * plan.cost.latency > 0.02 * seconds
