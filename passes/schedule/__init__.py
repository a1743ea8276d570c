"""The passes that schedule a boxed program. Each reads the module's settings, and notes that it has run."""

import math
from abc import ABC
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from distir.convert.from_xdsl import read
from distir.convert.to_xdsl import rewrite
from distir.errors import FormatError
from distir.graph.nodes import ASYNC, MICRO_BATCHES, RECOMPUTE_MARK, STEP, Block, made_by
from distir.graph.phases import Phase, closed, opened
from distir.layout import DYNAMIC
from distir.planning.cost import CostModel

from ..options import (
    ALL,
    AUTO,
    MEMORY,
    NONE,
    ONE_F_ONE_B,
    RECOMPUTE,
    REGATHER,
    SCHEDULE,
    SCHEDULED,
    SQUEEZE,
    CostedPass,
    as_recomputing,
    as_schedule,
    parse_bytes,
    stored_size,
)
from ..timeline import Timeline
from ..timeline.meter import Meter

STEPS = PIPELINE, REORDER, RECOMPUTING, OVERLAP = "pipeline", "reorder", "recompute", "overlap"
RESERVE_SHARE, RESERVED_TRANSFERS = 0.06, 3
"""Recomputation leaves room for so many large transfers to overlap, but no more than this share."""


class Scheduler:
    """Takes a boxed program through those of `steps` that have not run, in the order of `STEPS`."""

    def __init__(self, boxed: Block, cost: CostModel, steps: Collection[str] = STEPS) -> None:
        self._boxed, self._cost, self._settings = boxed, cost, boxed.settings
        self._bound = stored_size(boxed, MEMORY)
        self._mode = as_recomputing(self._settings.get(RECOMPUTE, AUTO))
        self._known: Timeline | None = None
        self.program, self.has_recomputed = boxed, False
        if not isinstance(done := self._settings.get(SCHEDULED, ()), tuple):
            raise FormatError(f"the module's pd_dist.{SCHEDULED} must be a list of steps, not {done!r:.40}")
        if due := [step for step in self._useful_steps() if step in steps and step not in done]:
            actions = dict(zip(STEPS, (self._pipeline, self._reorder, self._recompute, self._overlap)))
            for step in due:
                actions[step]()
            self.program = replace(
                closed(boxed, self._phases), settings={**self._settings, SCHEDULED: (*done, *due)}
            )

    def _useful_steps(self) -> list[str]:
        nodes = self._boxed.nodes
        has_loop = MICRO_BATCHES in self._boxed.op_names()
        is_marked = self._mode != NONE and any(RECOMPUTE_MARK in node.attrs for node in self._boxed.walk())
        recomputes = self._bound is not None or self._mode == ALL or is_marked
        scatters = any(node.name == STEP and node.attrs["kind"] == "reduce_scatter" for node in nodes)
        reorders = (
            has_loop
            or self._bound is not None
            or self._cost.overlap
            or (scatters and bool(self._boxed.state()))
        )
        if any(node.attrs.get(ASYNC) for node in nodes):  # what is in flight must not move
            return []
        return [
            step for step, helps in zip(STEPS, (has_loop, reorders, recomputes, self._cost.overlap)) if helps
        ]

    @cached_property
    def _meter(self) -> Meter:
        return Meter(self._boxed, self._cost)

    @cached_property
    def _phases(self) -> Sequence[Phase]:
        return opened(self._boxed)

    @property
    def timeline(self) -> Timeline:
        """The timeline of the program as it stands."""
        if self._known is None or self._known.phases is not self._phases:
            self._known = Timeline(self._phases, self._meter)
        return self._known

    @cached_property
    def least_timeline(self) -> Timeline:
        """The same if every size that is only assumed were 0."""
        if not any(DYNAMIC in value.shape for value in made_by(self.program.walk())):
            return self.timeline
        return Timeline(opened(self.program), Meter(self.program, self._cost, least=True))

    def _adopt(self, timeline: Timeline) -> None:
        self._known, self._phases = timeline, timeline.phases

    def _pipeline(self) -> None:
        from .pipeline import pipelined

        schedule = as_schedule(self._settings.get(SCHEDULE, ONE_F_ONE_B))
        self._phases = [pipelined(phase, self._meter, schedule) for phase in self._phases]

    def _reorder(self) -> None:
        from .reorder import hoist_reductions, sink_gathers

        if REGATHER in self._settings:
            self._phases = sink_gathers(self._phases, self._meter, parse_bytes(self._settings[REGATHER]))
        self._phases = hoist_reductions(self._phases, self._meter)

    def _recompute(self) -> None:
        from .marks import marked_drops
        from .recompute import fit, squeezed, with_drops

        if self._mode != NONE and (drops := marked_drops(self._phases, self._meter, self._mode == ALL)):
            self._phases = with_drops(self._phases, drops, self._meter)
        if self._bound is None:
            return
        first, bound, weights_only = self.timeline, self._bound, self._mode != AUTO
        if self._settings.get(SQUEEZE):
            best = squeezed(first, bound, weights_only)
        elif first.resident_bytes <= bound:
            best = fit(first, bound, self._reserve(bound), weights_only)
        else:
            return
        self.has_recomputed = best is not first
        self._adopt(best)

    def _reserve(self, bound: int) -> int:
        if not self._cost.overlap:
            return 0
        usages = (self._meter.usage(n) for phase in self._phases for n in phase.nodes() if n.name == STEP)
        sizes = sorted(sum(usage.sizes) for usage in usages if usage.transfer) or [0]
        return min(RESERVED_TRANSFERS * sizes[len(sizes) * 19 // 20], int(bound * RESERVE_SHARE))

    def _overlap(self) -> None:
        from .overlap import overlapped

        before, bound = self.timeline, math.inf if self._bound is None else self._bound
        if before.peak_bytes > bound:
            return
        for limit in bound, (bound + before.peak_bytes) / 2, before.peak_bytes:
            # The room is exact unless meshes share ranks.
            if (after := Timeline(overlapped(before, limit), self._meter)).peak_bytes <= bound:
                self._adopt(after)
                return


@dataclass(frozen=True)
class _SchedulingPass(CostedPass, ABC):
    steps: ClassVar[Collection[str]]

    def given(self) -> dict[str, object]:
        """The settings that the pass's own options override."""
        return {}

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        program = read(op)
        program.settings = {**program.settings, **{k: v for k, v in self.given().items() if v is not None}}
        rewrite(op, Scheduler(program, self.cost(program), self.steps).program)


@dataclass(frozen=True)
class PipelinePass(_SchedulingPass):
    """Needs a boxed module. Leaves each loop over micro-batches that spans stages cut into tasks, in the
    order of `schedule`."""

    name = "dist-pipeline"
    steps = (PIPELINE,)

    schedule: str | None = None

    def given(self) -> dict[str, object]:
        return {SCHEDULE: self.schedule}


@dataclass(frozen=True)
class ReorderPass(_SchedulingPass):
    """Needs a boxed module. Leaves gradients reduced as they are made and, on links of at least `regather`
    bytes a second, weights gathered for each micro-batch."""

    name = "dist-reorder"
    steps = (REORDER,)

    regather: str | int | None = None

    def given(self) -> dict[str, object]:
        return {REGATHER: self.regather}


@dataclass(frozen=True)
class RecomputePass(_SchedulingPass):
    """Needs a boxed module. Leaves copies of ops and gathers before their late users, as `memory` and the
    user's marks ask."""

    name = "dist-recompute"
    steps = (RECOMPUTING,)

    memory: str | int | None = None
    recompute: str | None = None

    def given(self) -> dict[str, object]:
        return {MEMORY: self.memory and parse_bytes(self.memory), RECOMPUTE: self.recompute}


@dataclass(frozen=True)
class OverlapPass(_SchedulingPass):
    """Needs a boxed module. Leaves asynchronous steps, started early and waited for late."""

    name = "dist-overlap"
    steps = (OVERLAP,)

    def cost(self, program: Block) -> CostModel:
        return replace(super().cost(program), overlap=True)


@dataclass(frozen=True)
class SchedulePass(_SchedulingPass):
    """Needs a boxed module. Runs those of the four passes above that have not run. So does `dist-lower`."""

    name = "dist-schedule"
    steps = STEPS
