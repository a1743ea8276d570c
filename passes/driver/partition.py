"""`partition`: the whole pipeline, from an annotated module to a plan."""

from dataclasses import replace
from typing import TYPE_CHECKING

from xdsl.dialects.builtin import ModuleOp

from distir.arguments import as_flag
from distir.convert.from_xdsl import read
from distir.planning.arguments import CostLike, as_cost
from distir.support import paused_gc

from ..options import Options, Progress, SizesLike, StagesLike, parse_bytes
from ..plan import Plan
from ..propagate import propagate

if TYPE_CHECKING:
    from distir.formats.cluster import ClusterLike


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
    size: SizesLike | None = None,
    stages: StagesLike | None = None,
    micro_batches: int | None = None,
    schedule: str | None = None,
    recompute: str | None = None,
    progress: Progress | None = None,
) -> Plan:
    """Plan a module for all its ranks.

    `auto` chooses the layouts of unannotated inputs too. `memory` bounds every rank's peak, in bytes or as
    `"300MB"`. `strict` refuses communication that is not written as a reshard, and ops without a rule.
    `keep` takes every distributed type as given. `cluster` (or its dict or file) has real links and devices.
    `size` has the usual shapes of dynamic inputs by name, such as `{"ids": (16, 1)}`, for pricing alone.

    With `auto` and a `cluster`, a module that has no mesh gets one, with stages and micro-batches. The next
    four fix what would be chosen. `stages` is their number, or the weight that begins each. `schedule` is
    "1f1b", "interleaved" or "zero-bubble", with ":N" for so many chunks a stage. `recompute` is "auto",
    "marked", "all" or "none". `progress` is given each choice that is tried, its number and their count.
    """
    options = Options(
        as_cost(cost),
        memory=None if memory is None else parse_bytes(memory),
        auto=as_flag(auto, "auto"),
        strict=as_flag(strict, "strict"),
        keep=as_flag(keep, "keep"),
        size={} if size is None else size,
    ).scheduling(stages, micro_batches, schedule, recompute)
    if progress is not None:
        options = replace(options, progress=progress)
    if cluster is not None:
        from distir.runtime.local import load_cluster

        options = replace(options, cluster=load_cluster(cluster))
    return propagate(read(module), options)
