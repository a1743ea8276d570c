"""comm-legalize: leaves a rank's program with only the collectives that a library has."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from distir.arguments import unexpected
from distir.convert.comm_legalize import COMM_TARGETS, legalize_comm
from distir.convert.from_xdsl import read
from distir.convert.to_xdsl import rewrite
from distir.errors import CompileError

from .legalize import require_lowered


@dataclass(frozen=True)
class CommLegalizePass(ModulePass):
    """Needs the program of `rank`. Leaves the collectives of `target`, with `prim` ops around them."""

    name = "comm-legalize"

    rank: int = 0
    target: str = "nccl"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.target not in COMM_TARGETS:
            raise unexpected(f"one of {', '.join(COMM_TARGETS)} for the target", self.target, CompileError)
        rewrite(op, legalize_comm(require_lowered(read(op)), self.rank, COMM_TARGETS[self.target]))
