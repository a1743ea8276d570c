"""Searches for a program's layouts, and keeps the quickest of the finished plans."""

from collections.abc import Iterator, Mapping, Sequence

from distir.errors import CompileError
from distir.graph.nodes import INPUT_NAMES, OUTPUT_NAMES, STEP, Block, Value, port
from distir.layout import Layout
from distir.planning.factors import Split
from distir.planning.search import Search
from distir.planning.step import LOCAL_KINDS

from ..flow import Flow
from ..fuse import BUCKET_BYTES
from ..options import AUTO, BUCKET, MEMORY, RECOMPUTE, SCHEDULE, Options, Schedule, size_settings
from ..plan import Plan
from ..usual_sizes import usual_shapes
from .insert_reshards import Policy
from .loops import nested
from .problem import ShardingProblem

LATENCIES_A_BUCKET = 32
FUSED = 8
"""Among how many tensors a collective's latency is shared, in a search that bets on fusion."""
SMALL_PROGRAM = 1500
"""A program of up to so many nodes is searched in every way."""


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

    def bets(self) -> Iterator[Search]:
        """The searches that bet on fusion.

        The first bet is on the tensors that nearly always fuse, as none waits for another: inputs, outputs,
        weights and their gradients. The second is on all, since parallel branches fuse too.
        """
        nodes, values = self.program.nodes, self.sharding.edge_values
        flow = Flow(nodes)
        ports = (port(node) for node in nodes if node.name in INPUT_NAMES or node.name in OUTPUT_NAMES)
        independent = {*ports, *flow.weight_of, *(flow.gradients if flow.is_training else ())}
        yield self.search.fusing([FUSED if value in independent else 1 for value in values])
        if len(nodes) <= SMALL_PROGRAM:
            yield self.search.fusing([FUSED] * len(values))

    def quickest(self) -> Plan:
        """The quickest plan found, whatever memory it takes."""
        plan = self.planned(plain := tuple(self.search.solve()))
        if not _fusion_may_pay(plan, self.search.seconds):
            return plan
        hopeful = dict.fromkeys(tuple(search.solve()) for search in self.bets())
        others = [self.planned(splits) for splits in hopeful if splits != plain]
        return min([plan, *others], key=lambda each: each.report.seconds) if others else plan


def _fusion_may_pay(plan: Plan, seconds: float) -> bool:
    """The search charges each collective its full latency. That misleads only where latency matters."""
    steps = (
        node for node in plan.boxed.walk() if node.name == STEP and node.attrs["kind"] not in LOCAL_KINDS
    )
    return sum(len(node.results) for node in steps) * plan.cost.latency > 0.02 * seconds
