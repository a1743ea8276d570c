"""Leaves room for an optimizer's state, which is no part of the captured program."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from distir.arguments import parse_bytes
from distir.errors import CompileError
from distir.layout import Mesh
from distir.layout import Tensor as Type
from distir.passes import Plan
from distir.passes.options import MEMORY, stored_size  # type: ignore[import-not-found, unused-ignore]
from distir.passes.propagate.memory_bound import DoesNotFit  # type: ignore[import-not-found, unused-ignore]

MOST_TRIES = 6
_UNEVENNESS = 1.05
"""The first guess at a rank's state is this multiple of an even share, since small weights stay whole."""


class OptimizerState(NamedTuple):
    """For each of the `trained` parameters, `count` tensors that have its type and lie as it does."""

    trained: Mapping[str, Type]
    count: int

    def bytes_in(self, plan: Plan) -> int:
        """What the state takes of the first rank, whose shards are the largest."""
        layouts = {name: plan.manifest.inputs[name].layout for name in self.trained}
        return self.count * sum(
            Type(layouts[name].local_shape(x.shape, layouts[name].mesh.ids[0]), x.dtype).nbytes
            for name, x in self.trained.items()
        )

    def even_share(self, mesh: Mesh) -> int:
        """The least that it can take of the fullest rank."""
        return self.count * sum(x.nbytes for x in self.trained.values()) // mesh.size


def fitted(
    planned: Callable[[int | None], Plan], options: Mapping[str, Any], state: OptimizerState, mesh: Mesh
) -> Plan:
    """A plan whose peak, with the state, is within the options' bound. `planned` takes a bound without it.

    How much the state takes follows from the plan, so the bound is lowered until the two fit together.
    """
    memory, least = _memory_of(options), 0
    bound = None if memory is None else max(memory - int(_UNEVENNESS * state.even_share(mesh)), 1)
    held, cause = state.even_share(mesh), ""
    for attempt in range(MOST_TRIES):
        try:
            plan = planned(bound)
        except DoesNotFit as refusal:
            if not held or memory is None:
                raise
            peak, cause = refusal.least_peak, f". Without that state, {refusal.cause}"
            if peak <= least or peak + state.even_share(mesh) > memory:
                break
            bound = least = peak
            continue
        # A cluster of unlike devices has a bound only once the ranks are mapped to them.
        if (memory := memory or stored_size(plan.propagated, MEMORY)) is None:
            return plan
        peak, held = plan.report.peak_bytes, state.bytes_in(plan)
        if (excess := peak + held - memory) <= 0:
            return plan
        if (before := bound or memory) <= least:
            break
        # Weights that are split further shrink the state too, so half the excess may be enough.
        may_split = options.get("auto") and attempt == 0 and held > _UNEVENNESS * state.even_share(mesh)
        bound = max(min(before, peak) - (excess // 2 + 1 if may_split else excess), least, 1)
    raise CompileError(
        f"no plan fits in {memory:,} bytes a rank: the least peak found is {peak:,} bytes, and the "
        f"optimizer's state takes {held:,} more (optimizer_states={state.count}){cause}"
    )


def _memory_of(options: Mapping[str, Any]) -> int | None:
    memory, cluster = options.get("memory"), options.get("cluster")
    bounds = [] if memory is None else [parse_bytes(memory)]
    if cluster and cluster.uniform and cluster.uniform.memory:
        bounds.append(int(cluster.uniform.memory))
    return min(bounds, default=None)
