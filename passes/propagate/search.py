"""Searches for a program's layouts, and keeps the quickest of the finished plans."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from distir.errors import CompileError
from distir.graph.nodes import STEP, Block, Value
from distir.layout import Layout
from distir.planning.factors import Split
from distir.planning.search import Search
from distir.planning.step import LOCAL_KINDS

from ..fuse import BUCKET_BYTES
from ..options import AUTO, BUCKET, MEMORY, RECOMPUTE, SCHEDULE, Options, Schedule, size_settings
from ..plan import Plan
from ..usual_sizes import usual_shapes
from .insert_reshards import Policy
from .loops import nested
from .problem import ShardingProblem

LATENCIES_A_BUCKET = 32
FUSED_LATENCY_SHARE = 1 / 8
"""What a collective's latency counts for in the second search, which bets on fusion."""


class Planner:
    """Turns solutions of a canonical program's search into plans. `inputs` count as annotations."""

    def __init__(self, program: Block, options: Options, inputs: Mapping[Value, Layout] = {}) -> None:
        self.program, self.options = program, options
        self.sharding = ShardingProblem(program, options, inputs)
        if options.strict and self.sharding.fallbacks:
            name, node = next(iter(self.sharding.fallbacks.items()))
            raise CompileError(f"{name} has no sharding rule", node.location)
        self.search = Search(self.sharding.problem, options.cost, options.strict)

    def planned(self, splits: Sequence[Split]) -> Plan:
        """The plan of a solution."""
        options = self.options
        propagated = self.sharding.write(splits, Policy(options.cost, options.strict))
        if options.pipeline:
            from .stages import in_stages

            propagated = in_stages(propagated, options.pipeline, options.cost)
        propagated = nested(propagated)
        settings = {
            MEMORY: options.memory,
            BUCKET: self._bucket(),
            SCHEDULE: None if options.schedule in (None, Schedule()) else str(options.schedule),
            RECOMPUTE: None if options.recompute == AUTO else options.recompute,
        }
        propagated.settings = {name: value for name, value in settings.items() if value is not None}
        propagated.settings |= size_settings(usual_shapes(self.program, options.size))
        plan = Plan(self.program, propagated, options.cost, self.sharding.fallbacks, keep=options.keep)
        plan.options = options
        return plan

    def _bucket(self) -> int | None:
        """The most bytes to fuse where traffic overlaps work. More would start too late to hide."""
        if not self.options.cost.overlap:
            return None
        mesh = self.sharding.assignment.default
        link = self.options.cost.link(mesh, range(mesh.ndim))
        return min(BUCKET_BYTES, int(LATENCIES_A_BUCKET * link.latency * link.bandwidth))

    def quickest(self) -> Plan:
        """The quickest plan found, whatever memory it takes."""
        plan, cost = self.planned(self.search.solve()), self.options.cost
        if not _fusion_may_pay(plan, self.search.seconds):
            return plan
        fused = replace(cost, latency=cost.latency * FUSED_LATENCY_SHARE)
        hopeful = Search(self.sharding.problem, fused, self.options.strict)
        return min(plan, self.planned(hopeful.solve()), key=lambda each: each.report.seconds)


def _fusion_may_pay(plan: Plan, seconds: float) -> bool:
    """The search charges each collective its full latency. That misleads only where latency matters."""
    steps = (
        node for node in plan.boxed.walk() if node.name == STEP and node.attrs["kind"] not in LOCAL_KINDS
    )
    return sum(len(node.results) for node in steps) * plan.cost.latency > 0.02 * seconds
