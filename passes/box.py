"""dist-box: turns each reshard into primitive steps."""

from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from distir.convert.from_xdsl import read
from distir.convert.to_xdsl import rewrite
from distir.errors import CompileError, DistirError
from distir.graph.nodes import RESHARD, SHARD_TENSOR, STEP, Block, Node, Value, leaves, name_of_value, renamed
from distir.layout import Layout, Tensor
from distir.planning.cost import CostModel
from distir.planning.reshard import Step, plan_between

from .options import CostedPass


def box(program: Block, cost: CostModel) -> Block:
    """A program with each reshard replaced by the cheapest steps that make it."""
    return _boxed(program, cost, {})


def _boxed(block: Block, cost: CostModel, same: dict[Value, Value]) -> Block:
    """One block of `box`. `same` maps the result of each reshard that changes nothing to its operand."""
    nodes = []
    for node in block.nodes:
        node = renamed(node, same)
        if node.blocks:
            nodes.append(replace(node, blocks=[_boxed(inner, cost, same) for inner in node.blocks]))
        elif node.name not in (RESHARD, SHARD_TENSOR):
            nodes.append(node)
        elif leaves(node.results):
            (value,), (result,) = leaves(node.operands), leaves(node.results)
            tensor = result.type
            try:
                steps = plan_between(tensor, layout_of(value, node), layout_of(result, node), cost).steps
            except DistirError as error:
                raise CompileError(error.cause, node.location) from None
            if not steps:
                same[result] = value
            for at, step in enumerate(steps, 1):
                after = result if at == len(steps) else Value(tensor, step.target, name=name_of_value(result))
                nodes.append(
                    Node(STEP, [value], [after], {"kind": step.kind}, None, node.origin, node.location)
                )
                value = after
    return replace(block, nodes=nodes, yields=[same.get(value, value) for value in block.yields])


def layout_of(value: Value, node: Node) -> Layout:
    """The layout of a value of a node, which must have one by now."""
    if value.layout is None:
        raise CompileError(
            f"{node.name} has a tensor with no layout: run dist-propagate first", node.location
        )
    return value.layout


def steps_of(node: Node) -> list[tuple[Step, Tensor]]:
    """What a `dist_op.step` does to each of its tensors."""
    kind, pairs = node.attrs["kind"], zip(leaves(node.operands), leaves(node.results))
    return [(Step(kind, layout_of(old, node), layout_of(new, node)), new.type) for old, new in pairs]


@dataclass(frozen=True)
class BoxPass(CostedPass):
    """Needs every reshard between two distributed types. Leaves `dist_op.step` ops in their place."""

    name = "dist-box"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        program = read(op)
        rewrite(op, box(program, self.cost(program)))
