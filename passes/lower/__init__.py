"""dist-lower: one rank's program, with local shapes and `comm` ops."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from distir.convert.from_xdsl import read
from distir.convert.legalize import default_target, legalize
from distir.convert.to_xdsl import rewrite
from distir.errors import CompileError
from distir.graph.nodes import RESHARD, SHARD_TENSOR

from ..options import MEMORY, stored_cost, stored_size
from ..verify import verify_layouts
from .rank import Lowering, meshes_of, ranks_of


@dataclass(frozen=True)
class LowerPass(ModulePass):
    """Needs a boxed module, and schedules it if no pass has. Leaves one rank's program, with nothing of the
    dist dialect in it, and with the ops of `target` in place of `prim` ops."""

    name = "dist-lower"

    rank: int = 0
    target: str | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        from ..schedule import Scheduler  # late, as it measures nodes by lowering them

        boxed = read(op)
        verify_layouts(boxed)
        if node := next((each for each in boxed.walk() if each.name in (RESHARD, SHARD_TENSOR)), None):
            raise CompileError(f"{node.name} cannot be lowered: run dist-box first", node.location)
        if not (meshes := meshes_of(boxed)):
            raise CompileError("the program has no layouts: run dist-propagate and dist-box first")
        if self.rank not in ranks_of(meshes):
            raise CompileError(f"rank {self.rank} is on none of the program's meshes")
        scheduler, memory = Scheduler(boxed, stored_cost(boxed.settings, {})), stored_size(boxed, MEMORY)
        lowering = Lowering(scheduler.program, self.rank)
        if memory is not None and (peak := scheduler.least_timeline.peak_of(self.rank)) > memory:
            raise CompileError(
                f"rank {self.rank} would hold {peak:,} bytes, but the module was planned for {memory:,}: "
                "run dist-box and dist-fuse with no options of their own"
            )
        rewrite(op, legalize(lowering.program, self.target or default_target(boxed)))
