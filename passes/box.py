"""dist-box: turns each reshard into primitive steps."""

from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from distir.errors import CompileError, DistirError
from distir.graph.nodes import RESHARD, SHARD_TENSOR, STEP, Block, Node, Value, leaves, regroup
from distir.graph.reader import read
from distir.graph.writer import rewrite
from distir.layout import Layout, Tensor
from distir.planning.cost import CostModel
from distir.planning.reshard import Step, plan_reshard

from .options import CostedPass


def box(block: Block, cost: CostModel, same: dict[Value, Value] | None = None) -> Block:
    """`same` maps the result of each reshard that changes nothing to its operand."""
    same = {} if same is None else same
    nodes = []
    for node in block.nodes:
        if same and not same.keys().isdisjoint(operands := leaves(node.operands)):
            node = replace(node, operands=regroup(node.operands, [same.get(v, v) for v in operands]))
        if node.blocks:
            nodes.append(replace(node, blocks=[box(inner, cost, same) for inner in node.blocks]))
        elif node.name not in (RESHARD, SHARD_TENSOR):
            nodes.append(node)
        elif leaves(node.results):
            (value,), (result,) = leaves(node.operands), leaves(node.results)
            tensor = Tensor(result.shape, result.dtype)
            try:
                steps = plan_reshard(tensor, layout_of(value, node), layout_of(result, node), cost).steps
            except DistirError as error:
                raise CompileError(error.cause, node.location) from None
            if not steps:
                same[result] = value
            for at, step in enumerate(steps, 1):
                after = result if at == len(steps) else Value(tensor, step.target)
                nodes.append(
                    Node(STEP, [value], [after], {"kind": step.kind}, None, node.origin, node.location)
                )
                value = after
    return replace(block, nodes=nodes, yields=[same.get(value, value) for value in block.yields])


def layout_of(value: Value, node: Node) -> Layout:
    if value.layout is None:
        raise CompileError(
            f"{node.name} has a tensor with no layout: run dist-propagate first", node.location
        )
    return value.layout


def steps_of(node: Node) -> list[tuple[Step, Tensor]]:
    """What a `dist_op.step` does to each of its tensors."""
    return [
        (
            Step(node.attrs["kind"], layout_of(before, node), layout_of(after, node)),
            Tensor(after.shape, after.dtype),
        )
        for before, after in zip(leaves(node.operands), leaves(node.results))
    ]


@dataclass(frozen=True)
class BoxPass(CostedPass):
    """Needs every reshard between two distributed types. Leaves `dist_op.step` ops in their place."""

    name = "dist-box"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite(op, box(read(op), self.cost()))
