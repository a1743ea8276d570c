"""dist-canonicalize: puts a program in the form in which the search can split the most."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from distir.convert.from_xdsl import read
from distir.convert.to_xdsl import rewrite
from distir.graph.nodes import Block

from .batch_indices import gather_within_rows
from .computed_shapes import fold_computed_shapes
from .list_ops import split_list_ops
from .shape_operands import detach_operands


def canonicalize(program: Block) -> None:
    """Change a program in place. Doing so again changes nothing."""
    split_list_ops(program)
    fold_computed_shapes(program)
    gather_within_rows(program)
    detach_operands(program)


@dataclass(frozen=True)
class CanonicalizePass(ModulePass):
    """Needs a global module. Leaves no op on lists of weights, no computed shape that a constant can spell,
    and no use of a tensor for its shape alone. `dist-propagate` starts with this."""

    name = "dist-canonicalize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        canonicalize(program := read(op))
        rewrite(op, program)
