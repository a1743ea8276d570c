"""Gives a blank tensor to ops that want an operand only for its shape."""

from distir.graph.builder import CPU, NodeBuilder
from distir.graph.nodes import TO_LOCAL, Block, Node, Value, Word, leaves, regroup
from distir.layout import DYNAMIC
from distir.ops.shape_only import SHAPE_ONLY


def use_blanks(program: Block) -> None:
    """A blank can be made in any layout, so the true operand is neither moved nor kept for such an op."""
    names = {node.name for node in program.walk()}
    if TO_LOCAL not in names and not names.isdisjoint(SHAPE_ONLY):  # local shapes differ from rank to rank
        _fill(program)


def blank_like(value: Value) -> Node:
    """An op that makes zeros in place of a value. A dynamic size becomes 0."""
    attrs = {
        "shape": tuple(max(n, 0) for n in value.shape),
        "value": 0,
        "dtype": Word(value.dtype),
        "place": CPU,
    }
    return Node("pd_op.full", [], [value], attrs)


def _fill(block: Block) -> None:
    builder = NodeBuilder()

    def blank(value: Value) -> Value:
        if DYNAMIC in value.shape or not value.shape:
            return value
        return builder.op("empty", value.shape, dtype=value.dtype, place=CPU)

    for node in block.nodes:
        for inner in node.blocks:
            _fill(inner)
        if wanted := SHAPE_ONLY.get(node.name):
            node.operands = [
                regroup([slot], list(map(blank, leaves([slot]))))[0] if at in wanted else slot
                for at, slot in enumerate(node.operands)
            ]
        builder.nodes.append(node)
    block.nodes = builder.nodes
