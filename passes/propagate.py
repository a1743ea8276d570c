"""dist-propagate: gives every value a layout, at the least cost for the whole program."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from distir.graph.writer import rewrite

from .options import CostedPass
from .pipeline import partition


@dataclass(frozen=True)
class PropagatePass(CostedPass):
    """Needs a global module with some annotation. Leaves every global tensor with a distributed type,
    every op on a mesh, and a `dist_op.reshard` at every change of layout."""

    name = "dist-propagate"

    keep: bool = False
    strict: bool = False
    memory: str | int | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        plan = partition(op, self.cost(), memory=self.memory, strict=self.strict, keep=self.keep)
        rewrite(op, plan.propagated)
