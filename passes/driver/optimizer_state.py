"""Plans a training program so that an optimizer's state, which is no part of it, fits in memory too."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from distir.arguments import parse_bytes
from distir.errors import CompileError
from distir.planning.choices import shard_bytes

from ..options import MEMORY, stored_size
from ..plan import Plan
from ..propagate.memory_bound import DoesNotFit

MOST_TRIES = 6
_UNEVENNESS = 1.05
"""The first guess at a rank's state is this multiple of an even share, since small weights stay whole."""


class OptimizerState(NamedTuple):
    """The bytes of state that the fullest rank holds: at `least`, and `beside` a given plan."""

    least: int
    beside: Callable[[Plan], int]
    note: str = ""
    """What an error says after the state's size."""


def held_bytes(plan: Plan, names: Iterable[str]) -> int:
    """The bytes that some inputs take of the rank that holds most of them."""
    totals: dict[int, int] = {}
    for tensor, layout in (plan.manifest.inputs[name] for name in names):
        first = layout.mesh.ids[0]  # no shard is larger than the first
        totals[first] = totals.get(first, 0) + shard_bytes(tensor.shape, tensor.dtype, layout)
    return max(totals.values(), default=0)


def with_room_for(
    state: OptimizerState, planned: Callable[[int | None], Plan], options: Mapping[str, Any]
) -> Plan:
    """A plan whose peak and state together are within the memory that the options of `partition` give.

    `planned` gives the plan under another bound. How much the state takes follows from the plan, so the
    bound is lowered until the two fit.
    """
    memory, floor = _memory_of(options), 0
    bound = None if memory is None else max(memory - int(_UNEVENNESS * state.least), 1)
    held, cause = state.least, ""
    for attempt in range(MOST_TRIES):
        try:
            plan = planned(bound)
        except DoesNotFit as refusal:
            if not held or memory is None:
                raise
            peak, cause = refusal.least_peak, f". Without that state, {refusal.cause}"
            if peak <= floor or peak + state.least > memory:
                break
            bound = floor = peak
            continue
        # A cluster of unlike devices gives a bound only once the ranks are mapped to them.
        if (memory := memory or stored_size(plan.propagated, MEMORY)) is None:
            return plan
        peak, held, bound = plan.report.peak_bytes, state.beside(plan), bound or memory
        if (excess := peak + held - memory) <= 0:
            return plan
        if bound <= floor:
            break
        # Weights that are split further shrink the state too, so half the excess may be enough.
        may_split = options.get("auto") and attempt == 0 and held > _UNEVENNESS * state.least
        bound = max(min(bound, peak) - (excess // 2 + 1 if may_split else excess), floor, 1)
    raise CompileError(
        f"no plan fits in {memory:,} bytes a rank: the least peak found is {peak:,} bytes, and the "
        f"optimizer's state takes {held:,} more{state.note}{cause}"
    )


def _memory_of(options: Mapping[str, Any]) -> int | None:
    bounds = [] if options.get("memory") is None else [parse_bytes(options["memory"])]
    if options.get("cluster") is not None:
        from distir.runtime.local import load_cluster

        machines = load_cluster(options["cluster"]).uniform
        bounds += [int(machines.memory)] if machines and machines.memory else []
    return min(bounds, default=None)
