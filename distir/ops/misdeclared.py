"""Result shapes that Paddle declares wrongly, and their correction as a program is read.

Paddle's kernels work their shapes out again at run time, so its programs run despite these types.
"""

from collections.abc import Sequence

from distir.graph.nodes import Node, Value, leaves
from distir.layout import DYNAMIC, Shape
from distir.ops.analysis import call_of, infer, rule_of

_BROADCASTING = frozenset({"pd_op.matmul", "pd_op.einsum"})
"""Ops that may declare a size of 1 although it broadcasts against another."""
_RECKONING = frozenset(
    f"pd_op.{name}"
    for name in (
        "cumsum", "logcumsumexp", "conv2d_transpose", "conv3d_transpose", "depthwise_conv2d_transpose",
    )
)  # fmt: skip
"""Ops that reckon with a dynamic size as the number -1, so that a flattened `[-1, -1]` has the size 1."""


class Corrections:
    """Follows the nodes of a program in order, and retypes wrong results and what is computed from them."""

    def __init__(self) -> None:
        self._declared: dict[Value, Shape] = {}
        """The former shape of each value that was retyped."""

    def follow(self, node: Node) -> None:
        if self._declared and (changed := [v for v in leaves(node.operands) if v in self._declared]):
            self._propagate(node, changed)
        elif node.name in _BROADCASTING and any(1 in v.shape for v in leaves(node.results[:1])):
            for value, shape in _implied(node):
                self._retype(value, [new if old == 1 else old for old, new in zip(value.shape, shape)])
        elif node.name in _RECKONING and any(DYNAMIC in v.shape for v in leaves(node.operands[:1])):
            for value, shape in _implied(node):
                self._retype(value, [new if new == DYNAMIC else old for old, new in zip(value.shape, shape)])
        elif node.name == "pd_op.unique" and any(DYNAMIC in v.shape for v in leaves(node.operands)):
            for inverse in leaves(node.results[2:3]):
                self._retype(inverse, [DYNAMIC] * inverse.ndim)

    def _propagate(self, node: Node, changed: list[Value]) -> None:
        implied = dict(_implied(node))
        # With no rule to ask, a result that was declared like an operand stays like it.
        successors = {self._declared[value]: value.shape for value in changed}
        for value in leaves(node.results):
            shape = implied.get(value, successors.get(value.shape, value.shape))
            self._retype(value, [old if old == DYNAMIC else new for old, new in zip(value.shape, shape)])

    def _retype(self, value: Value, shape: Sequence[int]) -> None:
        if tuple(shape) != value.shape:
            self._declared[value] = value.shape
            value.tensor = value.tensor._replace(shape=tuple(shape))


def _implied(node: Node) -> list[tuple[Value, Shape]]:
    """The results with the shapes that the op's rule gives them. One of another rank is past correcting."""
    call = call_of(node)
    rule = rule_of(call)
    return [
        (value, tensor.shape)
        for slot, implied in zip(node.results, infer(call, rule) if rule else ())
        for value, tensor in zip(leaves([slot]), leaves([implied]))
        if value.ndim == tensor.ndim
    ]
