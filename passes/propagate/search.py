"""Searches for a program's layouts, and keeps the quickest of the finished plans."""

from collections.abc import Sequence
from dataclasses import replace

from distir.errors import CompileError
from distir.graph.nodes import STEP, Block
from distir.planning.factors import Split
from distir.planning.search import Search
from distir.planning.step import LOCAL_KINDS

from ..options import BUCKET, MEMORY, Options
from ..plan import Plan
from .insert_reshards import Policy
from .memory_bound import fit
from .problem import ShardingProblem

FUSED_LATENCY_SHARE = 1 / 8
"""What a collective's latency counts for in the second search, which bets on fusion."""


def best_plan(program: Block, options: Options) -> Plan:
    """The quickest plan found for a canonical program, priced by `options.cost` alone."""
    cost, strict, memory = options.cost, options.strict, options.memory
    sharding = ShardingProblem(program, cost, auto=options.auto, keep=options.keep)
    if strict and sharding.fallbacks:
        name, node = next(iter(sharding.fallbacks.items()))
        raise CompileError(f"{name} has no sharding rule", node.location)
    search = Search(sharding.problem, cost, strict)

    def planned(splits: Sequence[Split], frugal: bool = False) -> Plan:
        propagated = sharding.write(splits, Policy(cost, strict, regather=frugal))
        settings = {MEMORY: memory, BUCKET: 0 if frugal else None}
        propagated.settings = {name: value for name, value in settings.items() if value is not None}
        return Plan(program, propagated, cost, sharding.fallbacks, keep=options.keep)

    plan = planned(search.solve())
    if _fusion_may_pay(plan, search.seconds):
        hopeful = Search(sharding.problem, replace(cost, latency=cost.latency * FUSED_LATENCY_SHARE), strict)
        plan = min(plan, planned(hopeful.solve()), key=lambda each: each.report.seconds)
    if memory is None or plan.report.peak_bytes <= memory:
        return plan
    return fit(search, planned, plan, memory)


def _fusion_may_pay(plan: Plan, seconds: float) -> bool:
    """The search charges each collective its full latency. That misleads only where latency matters."""
    steps = (
        node for node in plan.boxed.walk() if node.name == STEP and node.attrs["kind"] not in LOCAL_KINDS
    )
    return sum(len(node.results) for node in steps) * plan.cost.latency > 0.02 * seconds
