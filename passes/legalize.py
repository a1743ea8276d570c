"""dist-legalize: turns the `prim` ops of a rank's program into those of a target."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from distir.convert.from_xdsl import read
from distir.convert.legalize import default_target, legalize
from distir.convert.to_xdsl import rewrite
from distir.errors import CompileError
from distir.graph.nodes import Block, leaves


@dataclass(frozen=True)
class LegalizePass(ModulePass):
    """Needs one rank's program. Leaves the ops of `target` in place of `prim` ops. `dist-lower` ends with
    this."""

    name = "dist-legalize"

    target: str | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        program = require_lowered(read(op))
        rewrite(op, legalize(program, self.target or default_target(program)))


def require_lowered(program: Block) -> Block:
    """A program, once it is known to be one rank's."""
    for node in program.walk():
        if any(value.layout for value in leaves(node.results)):
            raise CompileError(f"{node.name} has a layout: run dist-lower first", node.location)
    return program
