"""A partitioned program: every rank's part, and what it costs."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from xdsl.dialects.builtin import ModuleOp

from distir.arguments import as_integer
from distir.convert.legalize import default_target, legalize
from distir.convert.to_xdsl import write
from distir.errors import CompileError
from distir.graph.nodes import UPSTREAM_DIALECTS, Block, Node, port
from distir.planning.cost import CostModel
from distir.runtime.manifest import Manifest, Port
from distir.support import paused_gc

from ..box import box, layout_of
from ..fuse import fuse
from ..lower.rank import meshes_of, ranks_of
from ..options import BUCKET, Choice, Options
from ..schedule import Scheduler
from ..timeline import Timeline
from ..usual_sizes import as_priced
from .report import Load, Report, traffic_of
from .templates import Templates


class Plan:
    """A partitioned program. `source` is its canonical form, and `propagated`, `boxed` and `scheduled` its
    later forms. `searched` is the source as the search saw it, and `choice` what was settled before."""

    def __init__(
        self,
        source: Block,
        propagated: Block,
        cost: CostModel,
        fallbacks: Mapping[str, Node],
        *,
        keep: bool = False,
    ) -> None:
        self.source, self.propagated, self.cost, self.fallbacks = source, propagated, cost, fallbacks
        self.keep, self.searched = keep, source
        self.choice: Choice | None = None
        self.options: Options | None = None
        """What the search was given, if the plan comes of one."""

    def with_settings(self, settings: Mapping[str, object]) -> "Plan":
        """The same layouts under other settings for the later passes. None removes a setting."""
        merged = {k: v for k, v in {**self.propagated.settings, **settings}.items() if v is not None}
        propagated = replace(self.propagated, settings=merged)
        plan = Plan(self.source, propagated, self.cost, self.fallbacks, keep=self.keep)
        plan.options = self.options
        if BUCKET not in settings:
            plan.boxed = replace(self.boxed, settings=merged)
        return plan

    @cached_property
    def boxed(self) -> Block:
        with paused_gc():
            return fuse(box(self.propagated, self.cost))

    @cached_property
    def _scheduler(self) -> Scheduler:
        with paused_gc():
            return Scheduler(self.boxed, self.cost)

    @property
    def scheduled(self) -> Block:
        return self._scheduler.program

    @property
    def has_recomputed(self) -> bool:
        """Whether anything is made twice for the sake of memory."""
        return self._scheduler.has_recomputed

    @property
    def timeline(self) -> Timeline:
        """Each rank's time and memory."""
        return self._scheduler.timeline

    @cached_property
    def _templates(self) -> Templates:
        return Templates(self.scheduled)

    @cached_property
    def priced(self) -> Block:
        """`scheduled`, node for node, at the usual sizes that it was planned for."""
        return as_priced(self.scheduled)

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        return ranks_of(meshes_of(self.boxed))

    @cached_property
    def _target(self) -> str:
        return default_target(self.boxed)

    @cached_property
    def syntax(self) -> str:
        """The syntax of `text`: "mlir" for a function of upstream ops, which pir cannot hold, or else
        "pir"."""
        is_upstream = any(name.startswith(UPSTREAM_DIALECTS) for name in self.source.op_names())
        return "mlir" if self.source.function and is_upstream else "pir"

    def graph(self, rank: int, target: str | None = None) -> Block:
        """One rank's program, as the runtime takes it."""
        rank = as_integer(rank, "a rank", CompileError)
        with paused_gc():
            return legalize(self._templates.of(rank).graph(rank), self._target if target is None else target)

    def program(self, rank: int, target: str | None = None) -> ModuleOp:
        """A new module that holds one rank's program. `target` is as for `dist-lower`."""
        return write(self.graph(rank, target))

    def text(self, rank: int) -> str:
        """One rank's program as text."""
        rank = as_integer(rank, "a rank", CompileError)
        with paused_gc():
            template = self._templates.of(rank)
            return (
                template.mlir_text(rank, self._target) if self.syntax == "mlir" else template.pir_text(rank)
            )

    @cached_property
    def loads(self) -> dict[int, Load]:
        """Each rank's work, traffic, peak memory, and the time at which it finishes."""
        with paused_gc():
            timeline, traffic = self.timeline, self._traffic
            lanes = {rank: lane for lane in timeline.timed_lanes for rank in lane.ranks}
            return {
                rank: Load(
                    *moved[:3], lanes[rank].flops, timeline.holdings(lanes[rank]).peak, lanes[rank].seconds
                )
                for rank, moved in zip(self.ranks, traffic)
            }

    @cached_property
    def busiest_rank(self) -> int:
        """The rank whose own work and traffic take longest."""
        busy = {rank: lane.work_seconds for lane in self.timeline.timed_lanes for rank in lane.ranks}
        for rank, (*_, seconds) in zip(self.ranks, self._traffic):
            busy[rank] += seconds
        return max(self.ranks, key=lambda rank: (busy[rank], self.loads[rank]))

    @cached_property
    def _traffic(self) -> list[tuple[int, int, int, float]]:
        return traffic_of(self.priced, self.ranks, self.cost)

    @property
    def least_timeline(self) -> Timeline:
        """The timeline if every size that is only assumed were 0."""
        return self._scheduler.least_timeline

    @property
    def least_peak_bytes(self) -> int:
        """A peak that no input stays below."""
        return self.least_timeline.peak_bytes

    @cached_property
    def report(self) -> Report:
        return Report.of(self.loads, self.busiest_rank, list(self.fallbacks))

    @cached_property
    def manifest(self) -> Manifest:
        def ports(nodes: Mapping[str, Node]) -> dict[str, Port]:
            values = {name: (port(node), node) for name, node in nodes.items()}
            return {name: Port(v.type, layout_of(v, node)) for name, (v, node) in values.items()}

        program = self.propagated
        return Manifest(self.ranks, ports(program.inputs()), ports(program.outputs()), ports(program.state()))
