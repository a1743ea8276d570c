"""Finds a quick plan whose peak memory is within a bound."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import replace

from distir.errors import CompileError
from distir.graph.nodes import STEP, TASK, Block, Value, leaves, port
from distir.layout import DYNAMIC, Layout, Mesh
from distir.planning.choices import shard_bytes
from distir.planning.factors import Split
from distir.planning.search import MemoryPrice

from ..flow import may_train
from ..options import BUCKET, MEMORY, SQUEEZE, Options
from ..plan import Plan
from ..plan.shortage import what_takes_memory
from .search import SMALL_PROGRAM, Planner
from .weights import weigh_weights

HALVINGS = 3
NEAREST = 4
"""How many of the plans that come nearest to the bound are squeezed, if none fits."""
WORTH_UNFUSING = 0.1
"""Fusion is kept if what it holds back is far below this share of the memory."""
MOST_ANNOTATIONS = 200
ANNOTATION_BUDGET = 100_000
"""How many ops may be planned, over all the plain annotations that are tried."""
SPARE_EFFORT = 1 / 5
"""The share of both limits that is spent when a plan fits, or none is within `NEAR` times the bound."""
NEAR = 1.5

_Spread = tuple[int | None, ...]
"""For each mesh axis, the dimension that it splits."""


class DoesNotFit(CompileError):
    """No plan was found within the bound on memory."""

    least_peak: int
    is_hopeless: bool
    """Whether what stays in memory throughout is already too much, in the plan that came nearest."""


def best_plan(program: Block, options: Options) -> Plan:
    """The quickest plan found for a canonical program, priced by `options.cost` alone."""
    planner = Planner(program, options)
    if options.memory is None and not options.cost.overlap:
        return planner.quickest()
    has_loop = TASK in program.op_names()
    is_small = len(program.nodes) <= SMALL_PROGRAM
    found = _Found(options.memory, NEAREST if is_small else 1)
    is_weighed = has_loop or options.cost.overlap or may_train(program.nodes)
    plain = planner.quickest() if is_small or not (has_loop or options.cost.overlap) else None
    if (
        plain
        and found.offer(plain)
        and found.fitting is plain
        and not (plain.has_recomputed or options.cost.overlap)
    ):
        return plain
    if is_weighed:
        weigh_weights(planner, found.offer, lambda: found.fitting)
    is_tight = found.fitting is None or (is_small and found.fitting.has_recomputed and not options.cluster)
    if is_tight and options.memory is not None and (is_small or not may_train(program.nodes)):
        unbounded = (plain or planner.quickest()).with_settings({MEMORY: None})
        _raise_prices(planner, found, unbounded)
        if options.auto and not (has_loop or options.pipeline):
            _try_annotations(planner, found, unbounded.report.seconds)
    if is_small and not found.fitting:
        found.squeeze()
    if best := found.fitting or found.possible:
        return best
    raise found.refusal()


class _Found:
    """The best of the plans offered. Keeping them all would take many times the program's memory."""

    def __init__(self, memory: int | None, kept: int) -> None:
        self.memory, self._kept = math.inf if memory is None else memory, kept
        self.fitting: Plan | None = None
        self.possible: Plan | None = None
        """The quickest plan that fits if the dynamic sizes are smaller than assumed."""
        self._nearest: list[Plan] = []
        """While none fits, the `kept` plans with the least peaks."""

    def offer(self, plan: Plan) -> bool:
        """Says whether the plan fits. Where memory is short, it is also tried without fusion."""
        if (fits := self._fits(plan)) and not plan.has_recomputed:
            return True
        fused = (node for node in plan.boxed.walk() if node.name == STEP and len(node.results) > 1)
        held = sum(
            plan.timeline.meter.size(value)
            for node in fused
            for value in leaves([*node.operands, *node.results])
        )
        if held > max(plan.report.peak_bytes - self.memory, WORTH_UNFUSING * self.memory) / 4:
            return self._fits(plan.with_settings({BUCKET: 0})) or fits
        return fits

    def _fits(self, plan: Plan) -> bool:
        if plan.report.peak_bytes <= self.memory:
            self.fitting, self.possible, self._nearest = _quicker(self.fitting, plan), None, []
            return True
        if self.fitting is None:
            if plan.least_peak_bytes <= self.memory:
                self.possible = _quicker(self.possible, plan)
            self._nearest = sorted([*self._nearest, plan], key=lambda each: each.least_peak_bytes)[
                : self._kept
            ]
        return False

    @property
    def is_near(self) -> bool:
        """Whether no plan fits, but some plan almost does."""
        return any(plan.least_peak_bytes <= NEAR * self.memory for plan in self._nearest)

    def squeeze(self) -> None:
        """Offer the plans that came nearest again, with as much recomputation as it takes."""
        plans, self._nearest = self._nearest, []
        for plan in plans:
            self.offer(plan.with_settings({SQUEEZE: True}))

    def refusal(self) -> DoesNotFit:
        plan = self._nearest[0]
        peak = plan.least_peak_bytes
        error = DoesNotFit(
            f"no plan was found that fits in {self.memory:,} bytes a rank: the least peak found is "
            f"{peak:,} bytes ({peak / 1e6:.1f} MB), with {what_takes_memory(plan.least_timeline)}"
        )
        error.least_peak, error.is_hopeless = peak, plan.least_timeline.resident_bytes > self.memory
        return error


def _quicker(old: Plan | None, new: Plan) -> Plan:
    return old if old and old.report.seconds <= new.report.seconds else new


def _raise_prices(planner: Planner, found: _Found, unbounded: Plan) -> None:
    """The search cannot see the peak, so two things that it can see are tightened until the peak fits.

    A price on every byte suits programs that hold much at once, and a limit on each op's bytes those
    whose peak is at one op.
    """
    tried: dict[tuple[Split, ...], bool] = {}

    def fits(price: MemoryPrice) -> bool:
        if (splits := tuple(planner.search.solve(price))) not in tried:
            tried[splits] = found.offer(planner.planned(splits))
        return tried[splits]

    peak = unbounded.report.peak_bytes
    fair = max(unbounded.report.seconds, 1e-9) / peak
    _tighten(lambda level: fits(MemoryPrice(fair * 2 ** (32 * level - 16))))
    _tighten(lambda level: fits(MemoryPrice(fair * 2**16, peak * 2 ** (-8 * level))))


def _tighten(fits: Callable[[float], bool]) -> None:
    """Look between 0 and 1 for the lowest level that fits. The first levels tried are always the same."""
    high = next((level / 8 for level in range(1, 9) if fits(level / 8)), None)
    if high is not None:
        low = high - 1 / 8
        for _ in range(HALVINGS):
            middle = (low + high) / 2
            low, high = (low, middle) if fits(middle) else (middle, high)


def _try_annotations(planner: Planner, found: _Found, floor: float) -> None:
    """Plan the program as a user might annotate it. `floor` is its time with no bound."""
    program, options = planner.program, replace(planner.options, auto=False)
    most = min(MOST_ANNOTATIONS, ANNOTATION_BUDGET // len(planner.sharding.problem.choosers) + 1)
    for count, inputs in enumerate(itertools.islice(_plain_annotations(planner, found.memory), most), 1):
        if found.fitting and found.fitting.report.seconds <= 1.01 * floor:
            return
        if count > most * SPARE_EFFORT and not found.is_near:
            return
        with suppress(CompileError):  # `strict` may refuse what the annotation needs
            found.offer(Planner(program, options, inputs).quickest())


def _plain_annotations(planner: Planner, memory: float) -> Iterator[dict[Value, Layout]]:
    """Layouts for the free inputs: one for the data and one for the weights, and then one for each shape.

    Those under which the inputs take least come first, and none under which they alone are too large.
    """
    free = {port(node): node.name for node in planner.program.inputs().values() if port(node).layout is None}
    homes, seen = planner.sharding.assignment.home, set()
    axes = max((homes[value].ndim for value in free), default=0)
    groupings: list[Callable[[Value], Hashable]] = [free.get, lambda value: (free[value], value.shape)]
    for key in groupings:
        groups: dict[Hashable, list[Value]] = {}
        for value in free:
            groups.setdefault(key(value), []).append(value)
        options = []
        for values in groups.values():
            spreads = itertools.product([*range(max(value.ndim for value in values)), None], repeat=axes)
            each = [
                {value: _laid_out(value, homes[value], spread) for value in values}
                for spread in itertools.islice(spreads, MOST_ANNOTATIONS)
            ]
            options.append(sorted(((_resident(layouts), layouts) for layouts in each), key=lambda o: o[0]))
        combined = itertools.islice(itertools.product(*options), 64 * MOST_ANNOTATIONS)
        for chosen in sorted(combined, key=lambda chosen: sum(size for size, _ in chosen)):
            inputs = {value: layout for _, layouts in chosen for value, layout in layouts.items()}
            if _resident(inputs) > memory:
                break
            if (identity := frozenset(inputs.items())) not in seen:
                seen.add(identity)
                yield inputs


def _laid_out(value: Value, mesh: Mesh, spread: _Spread) -> Layout:
    dims = [tuple(axis for axis in range(mesh.ndim) if spread[axis] == dim) for dim in range(value.ndim)]
    return Layout(mesh, tuple(dims))


def _resident(inputs: dict[Value, Layout]) -> int:
    """The bytes of the static inputs on the mesh where they take most."""
    totals: dict[Mesh, int] = {}
    for value, layout in inputs.items():
        size = 0 if DYNAMIC in value.shape else shard_bytes(value.shape, value.dtype, layout)
        totals[layout.mesh] = totals.get(layout.mesh, 0) + size
    return max(totals.values(), default=0)
