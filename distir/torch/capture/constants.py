"""The values that depend on no input, and their elements."""

from collections.abc import Sequence
from typing import Any

import torch

from distir.graph.nodes import PARAMETER, Node, Value, leaves, regroup
from distir.torch import internals, schemas
from distir.torch.capture import attention

MOST_LITERAL = 64
"""A real tensor of more elements is an input of the program, and not written into it."""
_MOST_COMPARED = 1 << 22
_CPU = torch.device("cpu")


class Constants:
    """Follows a capture's nodes. `inputs` has the large real tensors that the model used, by name."""

    def __init__(self) -> None:
        self.inputs: dict[str, torch.Tensor] = {}
        self._makers: dict[Value, Node] = {}
        self._known: dict[Value, torch.Tensor] = {}

    def add(self, tensor: torch.Tensor, nodes: list[Node]) -> Value:
        """The value of a real tensor, whose node is appended."""
        value, dtype = Value(schemas.type_of(tensor)), schemas.dtype_name(tensor.dtype)
        with internals.without_modes():
            self._known[value] = tensor = tensor.detach().to(_CPU, copy=True)
            elements = tuple(tensor.flatten().tolist()) if 0 < tensor.numel() <= MOST_LITERAL else None
        if elements or not tensor.numel():
            attrs = {"shape": value.shape, "values": elements or (), "dtype": dtype}
            nodes.append(Node("prim.constant", [], [value], attrs))
        else:
            self.inputs[name := f"constant.{len(self.inputs)}"] = tensor
            nodes.append(Node(PARAMETER, [], [value], {"parameter_name": name}))
        return value

    def follow(self, node: Node) -> None:
        """Take note of a new node."""
        if all(value in self._makers or value in self._known for value in leaves(node.operands)):
            op = schemas.op_named(node.name) if node.name not in attention.NODE_NAMES.values() else None
            if op and torch.Tag.nondeterministic_seeded not in op.tags and "empty" not in node.name:
                self._makers.update(dict.fromkeys(leaves(node.results), node))

    def evaluate(self, value: Value) -> torch.Tensor | None:
        """A value's elements if they are known. Dimensions along which they repeat may take no memory."""
        stack = [value]
        with internals.without_modes(), internals.without_autocast():
            while stack and value not in self._known:
                if (node := self._makers.get(stack[-1])) is None:
                    return None
                if missing := [each for each in leaves(node.operands) if each not in self._known]:
                    stack.append(missing[0])
                else:
                    self._known.update(zip(leaves(node.results), self._run(node)))
                    stack.pop()
        return self._known[value]

    def _run(self, node: Node) -> Sequence[torch.Tensor]:
        """A mask is often the same for all of a batch, and would not fit if it were made for each row."""
        op, given = schemas.op_named(node.name), [self._known[each] for each in leaves(node.operands)]
        if torch.Tag.pointwise in op.tags:
            given = list(map(unbroadcast, given))
        elif not op.is_view or node.name == "aten.view":
            given = [each.contiguous() for each in given]
        args, kwargs = schemas.unbound(op, regroup(node.operands, given), node.attrs, _CPU)
        made: Any = op(*args, **kwargs)
        tensors = leaves(made if isinstance(made, tuple) else [made])
        return [_thinned(x).expand(value.shape) for x, value in zip(tensors, leaves(node.results))]


def unbroadcast(x: torch.Tensor) -> torch.Tensor:
    """A tensor with size 1 along the dimensions that take no memory."""
    return x[tuple(slice(None if step else 1) for step in x.stride())]


def _thinned(x: torch.Tensor) -> torch.Tensor:
    x = unbroadcast(x)
    for dim in range(x.ndim if 0 < x.numel() <= _MOST_COMPARED and not x.is_floating_point() else 0):
        if bool((x == (first := x.narrow(dim, 0, 1))).all()):
            x = first
    return x
