"""From an annotated module to a plan."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from xdsl.dialects.builtin import ModuleOp

from distir.errors import CompileError
from distir.graph.nodes import STEP, Block
from distir.graph.reader import read
from distir.planning.cost import CostModel
from distir.planning.search import Search
from distir.support import paused_gc

from .annotate import annotate_graph
from .emitter import Policy
from .formulation import Formulation
from .options import parse_bytes
from .plan import Plan

if TYPE_CHECKING:
    from distir.planning.cluster import Cluster

FUSED_LATENCY_SHARE = 1 / 8
"""What a collective's latency counts for in the second search, which bets on fusion."""


def partition(
    module: ModuleOp,
    cost: CostModel | None = None,
    *,
    auto: bool = False,
    memory: int | float | str | None = None,
    strict: bool = False,
    keep: bool = False,
    cluster: "Cluster | None" = None,
) -> Plan:
    """Plan a module for all its ranks.

    `auto` chooses the layouts of unannotated inputs too. `memory` bounds every rank's peak, in bytes or as
    `"300MB"`. `strict` refuses communication that is not written as a reshard, and ops without a rule.
    `keep` takes every distributed type as given. `cluster` prices the plan on real links and devices.
    """
    limit = None if memory is None else parse_bytes(memory)
    if cluster is not None:
        from .devices import partition_on

        return partition_on(module, cluster, cost, auto=auto, memory=limit, strict=strict, keep=keep)
    with paused_gc():
        program = annotate_graph(read(module), None, {})
        return partition_graph(
            program, cost or CostModel(), auto=auto, memory=limit, strict=strict, keep=keep
        )


def partition_graph(
    program: Block, cost: CostModel, *, auto: bool, memory: int | None, strict: bool, keep: bool
) -> Plan:
    formulation = Formulation(program, cost, auto=auto, keep=keep)
    for name, node in formulation.fallbacks.items() if strict else ():
        raise CompileError(f"{name} has no sharding rule", node.location)
    search, policy = Search(formulation.problem, cost, strict), Policy(cost, strict)

    def planned(search: Search, seconds_per_byte: float = 0.0, frugal: bool = False) -> Plan:
        propagated = formulation.write(search.solve(seconds_per_byte), replace(policy, regather=frugal))
        return Plan(program, propagated, cost, formulation.fallbacks, *([0] if frugal else []), keep=keep)

    plan = planned(search)
    if _fusion_may_pay(plan):
        hopeful = replace(cost, latency=cost.latency * FUSED_LATENCY_SHARE)
        plan = min(
            plan, planned(Search(formulation.problem, hopeful, strict)), key=lambda p: p.report.seconds
        )
    if memory is None or plan.report.peak_bytes <= memory:
        return plan
    return _fit(lambda price, frugal: planned(search, price, frugal), plan, memory)


def _fusion_may_pay(plan: Plan) -> bool:
    """The search charges each collective its full latency. That misleads only where latency matters."""
    collectives = sum(node.name == STEP for node in plan.boxed.walk())
    if not plan.cost.latency or not collectives:
        return False
    return plan.report.collectives * plan.cost.latency > 0.02 * plan.report.seconds


def _fit(planned: Callable[[float, bool], Plan], unbounded: Plan, memory: int) -> Plan:
    """Raise the price of memory until a plan fits, then look for a quicker one at lower prices."""
    tried = [unbounded]

    def fits(price: float) -> bool:
        for frugal in (False, True):
            tried.append(planned(price, frugal))
            if tried[-1].report.peak_bytes <= memory:
                return True
        return False

    fair = max(unbounded.report.seconds, 1e-9) / unbounded.report.peak_bytes
    for power in range(-15, 19, 3):
        if fits(fair * 2.0**power):
            low, high = power - 3.0, float(power)
            for _ in range(3):
                middle = (low + high) / 2
                low, high = (low, middle) if fits(fair * 2**middle) else (middle, high)
            return min((p for p in tried if p.report.peak_bytes <= memory), key=lambda p: p.report.seconds)
    least = min(plan.report.peak_bytes for plan in tried)
    raise CompileError(
        f"no plan was found that fits in {memory:,} bytes a rank: "
        f"the least peak found is {least:,} bytes ({least / 1e6:.1f} MB)"
    )
