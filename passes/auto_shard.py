"""dist-auto-shard: chooses the layouts of the inputs that have none."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from distir.graph.reader import read
from distir.graph.writer import rewrite
from distir.layout.spelling import parse_mesh

from .annotate import annotate, annotate_graph
from .options import CostedPass
from .pipeline import partition


@dataclass(frozen=True)
class AutoShardPass(CostedPass):
    """Needs a global module, and `mesh` unless it has one. Leaves every input with a distributed type."""

    name = "dist-auto-shard"

    mesh: str | int | None = None
    memory: str | int | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        module = op if self.mesh is None else annotate(op, parse_mesh(str(self.mesh)))
        inputs = partition(module, self.cost(), auto=True, memory=self.memory).manifest.inputs
        layouts = {name: port.layout for name, port in inputs.items()}
        mesh = next((layout.mesh for layout in layouts.values()), None)
        rewrite(op, annotate_graph(read(module), mesh, layouts))
