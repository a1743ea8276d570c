"""What distir adds to xDSL's tools, through the `xdsl.universe` entry point.

Every run of `xdsl-opt` imports this, so it imports nothing that it names.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from xdsl.universe import Universe

from distir.dialects.catalog import DIALECTS


def _lazy(module: str, name: str) -> Callable[[], Any]:
    return lambda: getattr(import_module(f"distir.{module}"), name)


UNIVERSE = Universe(
    all_dialects=DIALECTS,
    all_passes={
        "dist-annotate": _lazy("passes.annotate", "AnnotatePass"),
        "dist-auto-shard": _lazy("passes.auto_shard", "AutoShardPass"),
        "dist-canonicalize": _lazy("passes.canonicalize", "CanonicalizePass"),
        "dist-print-rules": _lazy("passes.print_rules", "PrintRulesPass"),
        "dist-verify": _lazy("passes.verify", "VerifyPass"),
        "dist-legalize": _lazy("passes.legalize", "LegalizePass"),
        "dist-propagate": _lazy("passes.propagate", "PropagatePass"),
        "dist-box": _lazy("passes.box", "BoxPass"),
        "dist-fuse": _lazy("passes.fuse", "FusePass"),
        "comm-legalize": _lazy("passes.comm_legalize", "CommLegalizePass"),
        "dist-micro-batch": _lazy("passes.schedule.micro_batch", "MicroBatchPass"),
        "dist-pipeline": _lazy("passes.schedule", "PipelinePass"),
        "dist-reorder": _lazy("passes.schedule", "ReorderPass"),
        "dist-recompute": _lazy("passes.schedule", "RecomputePass"),
        "dist-overlap": _lazy("passes.schedule", "OverlapPass"),
        "dist-schedule": _lazy("passes.schedule", "SchedulePass"),
        "dist-lower": _lazy("passes.lower", "LowerPass"),
    },
    all_frontends={
        "pir": _lazy("formats.plugins", "PirFrontend"),
        "json": _lazy("formats.plugins", "JsonFrontend"),
    },
    all_targets={"pir": _lazy("formats.plugins", "PirTarget")},
)
