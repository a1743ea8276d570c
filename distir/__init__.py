"""distir: one annotated tensor program in, one program per rank out.

Names load on first use, so that a command pays only for what it needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distir.convert.builder import Builder as Builder
    from distir.errors import DistirError as DistirError
    from distir.formats.arrays import read_arrays as read_arrays
    from distir.formats.loading import load as load
    from distir.formats.mlir import to_mlir as to_mlir
    from distir.formats.paddle.live import from_paddle as from_paddle
    from distir.formats.pir import parse as parse
    from distir.formats.pir import to_pir as to_pir
    from distir.graph.nodes import Value as Value
    from distir.layout import Layout as Layout
    from distir.layout import Mesh as Mesh
    from distir.layout import Partial as Partial
    from distir.layout import Replicate as Replicate
    from distir.layout import Shard as Shard
    from distir.layout import Tensor as Tensor
    from distir.layout.spelling import parse_layout as parse_layout
    from distir.layout.spelling import parse_mesh as parse_mesh
    from distir.ops.registry import register_op as register_op
    from distir.ops.rule import Call as Call
    from distir.ops.rule import Rule as Rule
    from distir.paddle.export import to_paddle as to_paddle
    from distir.passes import Plan as Plan
    from distir.passes import annotate as annotate
    from distir.passes import partition as partition
    from distir.passes.driver.check_op import check_op as check_op  # type: ignore[import-not-found, unused-ignore]
    from distir.passes.explain import explain as explain  # type: ignore[import-not-found, unused-ignore]
    from distir.planning.cost import CostModel as CostModel
    from distir.planning.reshard import plan_reshard as plan_reshard
    from distir.runtime.checkpoint import read_checkpoint as read_checkpoint
    from distir.runtime.local import load_cluster as load_cluster
    from distir.runtime.session import Session as Session
    from distir.runtime.session import run as run

_HOMES = {
    "Call": "ops.rule",
    "Rule": "ops.rule",
    "register_op": "ops.registry",
    "check_op": "passes.driver.check_op",
    "from_paddle": "formats.paddle.live",
    "to_paddle": "paddle.export",
    "load_cluster": "runtime.local",
    "load": "formats.loading",
    "parse": "formats.pir",
    "to_mlir": "formats.mlir",
    "to_pir": "formats.pir",
    "read_arrays": "formats.arrays",
    "Value": "graph.nodes",
    "Builder": "convert.builder",
    "Plan": "passes.plan",
    "annotate": "passes.annotate",
    "partition": "passes.driver.partition",
    "DistirError": "errors",
    "Layout": "layout",
    "Mesh": "layout",
    "Partial": "layout",
    "Replicate": "layout",
    "Shard": "layout",
    "Tensor": "layout",
    "parse_layout": "layout.spelling",
    "parse_mesh": "layout.spelling",
    "CostModel": "planning.cost",
    "plan_reshard": "planning.reshard",
    "read_checkpoint": "runtime.checkpoint",
    "Session": "runtime.session",
    "run": "runtime.session",
    "explain": "passes.explain",
}
__all__ = sorted(_HOMES)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})


if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'distir' has no attribute {name!r}")
        return getattr(import_module(f"distir.{_HOMES[name]}"), name)
