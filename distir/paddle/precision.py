"""Mixed precision, on the graph: Paddle's CPU build refuses to trace most ops on narrow floats."""

from collections.abc import Collection
from dataclasses import replace

from distir.formats.paddle.library import import_paddle
from distir.graph.nodes import Block, Node, Slot, Value, Word, leaves, regroup
from distir.layout import Tensor
from distir.ops.analysis import call_of, ignores_by_products, rule_of


def in_mixed_precision(program: Block, dtype: str) -> Block:
    """The ops that `paddle.amp.auto_cast` always narrows, and their gradients, in `dtype`."""
    names = {f"pd_op.{name}" for name in import_paddle().amp.white_list()[dtype]["O1"]}
    return _narrowed(program, dtype, names | {f"{name}_grad" for name in names})


def _narrowed(block: Block, dtype: str, names: Collection[str]) -> Block:
    nodes, narrow = list[Node](), dict[Value, Value]()

    def cast(x: Value, result: Value, node: Node) -> None:
        nodes.append(Node("prim.cast", [x], [result], {"dtype": Word(result.dtype)}, location=node.location))

    def swapped(slot: Slot) -> Slot:
        return regroup([slot], [narrow.get(value, value) for value in leaves([slot])])[0]

    for node in block.nodes:
        if node.name not in names or not (rule := rule_of(call_of(node))):
            nodes.append(replace(node, blocks=[_narrowed(inner, dtype, names) for inner in node.blocks]))
            continue
        read = {at for at, dims in enumerate(rule.operands) if dims is not None}
        count = len(node.results) if ignores_by_products(node) else 1
        given = leaves(slot for at, slot in enumerate(node.operands) if at in read)
        made = leaves(node.results[:count])
        for value in (value for value in given + made if value.dtype == "float32" and value not in narrow):
            narrow[value] = Value(Tensor(value.shape, dtype))
            if value in given:
                cast(value, narrow[value], node)
        operands = [swapped(slot) if at in read else slot for at, slot in enumerate(node.operands)]
        nodes.append(
            replace(
                node, operands=operands, results=[*map(swapped, node.results[:count]), *node.results[count:]]
            )
        )
        for value in filter(narrow.__contains__, made):
            cast(narrow[value], value, node)
    return replace(block, nodes=nodes)
