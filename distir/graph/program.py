"""Makes modules from Python."""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp

from distir.errors import CompileError
from distir.graph.builder import NodeBuilder
from distir.graph.nodes import (
    DATA,
    FETCH,
    PARAMETER,
    RESHARD,
    SHADOW_OUTPUT,
    SHARD_TENSOR,
    Block,
    Node,
    Value,
    Word,
)
from distir.graph.writer import write
from distir.layout import Mesh, Tensor
from distir.layout.spelling import parse_layout
from distir.layout.tensor import ITEM_SIZES


class Builder(NodeBuilder):
    """Declare inputs, apply ops with `op` and `multi`, name the outputs, and take the `module`."""

    def input(self, name: str, shape: Sequence[int], dtype: str = "float32") -> Value:
        """An input; -1 in `shape` is a size known only at run time."""
        attrs = {
            "name": name,
            "shape": tuple(shape),
            "dtype": Word(dtype),
            "place": Word("Place(undefined:0)"),
        }
        return self._source(Node(DATA, [], [], attrs), shape, dtype)

    def parameter(self, name: str, shape: Sequence[int], dtype: str = "float32") -> Value:
        """A weight. It is fed and annotated by name, as an input is."""
        return self._source(Node(PARAMETER, [], [], {"parameter_name": name}), shape, dtype)

    def _source(self, node: Node, shape: Sequence[int], dtype: str) -> Value:
        if dtype not in ITEM_SIZES or min(shape, default=0) < -1:
            raise CompileError(f"{Tensor(tuple(shape), dtype)} is not a tensor type")
        node.results = [value := Value(Tensor(tuple(shape), dtype))]
        self.nodes.append(node)
        return value

    def shard(self, x: Value, mesh: Mesh, placements: str) -> Value:
        """`x` in the given layout, which also spreads to the unannotated inputs that it reaches."""
        return self._lay_out(SHARD_TENSOR, x, mesh, placements)

    def reshard(self, x: Value, mesh: Mesh, placements: str) -> Value:
        """`x` moved to the given layout."""
        return self._lay_out(RESHARD, x, mesh, placements)

    def _lay_out(self, name: str, x: Value, mesh: Mesh, placements: str) -> Value:
        result = Value(Tensor(x.shape, x.dtype), parse_layout(placements, mesh, x.ndim))
        self.nodes.append(Node(name, [x], [result], {}))
        return result

    def output(self, name: str, x: Value) -> None:
        """An output, left in the layout that it is annotated with or else in the cheapest."""
        self.nodes.append(Node(SHADOW_OUTPUT, [x], [], {"output_name": name}))

    def fetch(self, name: str, x: Value) -> None:
        """An output that every rank gets whole."""
        column = sum(node.name == FETCH for node in self.nodes)
        self.nodes.append(Node(FETCH, [x], [Value(Tensor(x.shape, x.dtype))], {"name": name, "col": column}))

    def module(self) -> ModuleOp:
        return write(Block(self.nodes))
