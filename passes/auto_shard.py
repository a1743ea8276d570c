"""dist-auto-shard: chooses the layouts of the inputs that have none."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from distir.convert.from_xdsl import read
from distir.convert.to_xdsl import rewrite
from distir.graph.nodes import port
from distir.layout.spelling import parse_mesh

from .annotate import annotate_graph
from .options import AUTO_INPUTS, MEMORY, SCHEDULING, SearchPass, cost_settings, size_settings
from .propagate import propagate
from .usual_sizes import usual_shapes


@dataclass(frozen=True)
class AutoShardPass(SearchPass):
    """Needs a global module, and `mesh` unless it has one. Leaves every input with a layout, and on the
    module the settings that they were chosen for."""

    name = "dist-auto-shard"

    mesh: str | int | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        mesh = None if self.mesh is None else parse_mesh(str(self.mesh))
        program = annotate_graph(read(op), mesh, {})
        options = self.options(program, auto=True)
        plan = propagate(annotate_graph(read(op), mesh, {}), options)
        free = [name for name, node in program.inputs().items() if port(node).layout is None]
        inputs = program.inputs()
        for name in free:
            port(inputs[name]).layout, inputs[name].mesh = plan.manifest.inputs[name].layout, None
        bound = {} if options.memory is None else {MEMORY: options.memory}
        program.settings = {
            AUTO_INPUTS: tuple(free),
            **bound,
            **{name: given for name in SCHEDULING if (given := getattr(self, name)) is not None},
            **cost_settings(plan.cost),
            **size_settings(usual_shapes(program, options.size)),
        }
        rewrite(op, program)
