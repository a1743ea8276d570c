"""The edges of loops and branches: which operand, block argument, yield and result are one value."""

from typing import NamedTuple

from distir.graph.nodes import SCF_FOR, WHILE, Block, Node, Value, leaves


class LoopForm(NamedTuple):
    """How many of a loop's operands, block arguments and yields steer it. The rest are carried."""

    operands: int
    arguments: int
    yields: int


LOOPS = {WHILE: LoopForm(1, 0, 1), SCF_FOR: LoopForm(3, 1, 0)}
"""A `pd_op.while` takes a condition and yields the next. An `scf.for` takes bounds, and passes a counter."""


class Carried(NamedTuple):
    """One result of a loop or branch, with the other values that must lie as it does."""

    result: Value
    sources: list[Value]
    """What each block yields for it and, in a loop, its initial value."""
    arguments: list[Value]
    """In a loop, the block argument that holds it."""


class ControlFlow:
    """The values of a node with blocks, parted into those that steer it and those that it carries."""

    def __init__(self, node: Node) -> None:
        operands, self.results = leaves(node.operands), leaves(node.results)
        self.is_loop = node.name in LOOPS
        self._form = form = LOOPS.get(node.name, LoopForm(len(operands), 0, 0))
        self._blocks = node.blocks
        self.controls, self.initial = operands[: form.operands], operands[form.operands :]
        arguments = node.blocks[0].args if self.is_loop else []
        self.counters, self.arguments = arguments[: form.arguments], arguments[form.arguments :]
        self.conditions = node.blocks[0].yields[: form.yields]

    def yielded(self, block: Block) -> list[Value]:
        """What one of the node's blocks gives for each result."""
        return block.yields[self._form.yields :]

    def edges(self) -> list[Carried]:
        """An edge for each result, in order."""
        yielded = [self.yielded(block) for block in self._blocks]
        return [
            Carried(
                result,
                [values[at] for values in yielded] + self.initial[at : at + 1],
                self.arguments[at : at + 1],
            )
            for at, result in enumerate(self.results)
        ]
