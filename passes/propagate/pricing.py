"""At which sizes the search prices a program whose sizes are dynamic."""

from collections.abc import Mapping

from distir.graph.nodes import Block, Node, Value, leaves, port, uses
from distir.layout import DYNAMIC, Layout, Shape, Tensor

from ..usual_sizes import at_usual_sizes


class Pricing:
    """Ops and tensors at the usual `shapes` of the inputs. Any other dynamic size is assumed to be large.

    A plan for large sizes would rather move weights than activations, which is ruinous at small sizes. So
    where a size is assumed, moving a weight that `annotations` split counts as it would at a size of 1.
    """

    def __init__(
        self, program: Block, shapes: Mapping[str, Shape], annotations: Mapping[Value, Layout]
    ) -> None:
        self.nodes: dict[Node, Node] = {}
        """Each op that has dynamic sizes, at its usual ones."""
        self._usual: dict[Value, Value] = {}
        for node, usual in zip(program.walk(), at_usual_sizes(program, shapes).walk()) if shapes else ():
            values, resized = _values(node), _values(usual)
            if any(old.shape != new.shape for old, new in zip(values, resized)):
                self.nodes[node] = usual
                self._usual.update(zip(values, resized))
        inputs = [port(node) for node in program.inputs().values()]
        assumed = [tensor for tensor in map(self.tensor, inputs) if DYNAMIC in tensor.shape]
        self._scale = max(
            (Tensor((DYNAMIC,) * each.shape.count(DYNAMIC)).size for each in assumed), default=1
        )
        self._weights = _weights(program, inputs, annotations) if assumed else set()

    def tensor(self, value: Value) -> Tensor:
        """The type at which a value is priced."""
        return self._usual.get(value, value).type

    def weight(self, value: Value) -> int:
        """How many times over the moving of a value counts."""
        return self._scale if value in self._weights else 1


def _values(node: Node) -> list[Value]:
    return leaves([*node.operands, *node.results, *(block.args for block in node.blocks)])


def _weights(program: Block, inputs: list[Value], annotations: Mapping[Value, Layout]) -> set[Value]:
    """The static values that are annotated as split, and all that is made of them and of nothing dynamic."""
    varying = {value for value in inputs if DYNAMIC in value.shape}
    weights: set[Value] = set()
    for node in program.walk():
        read, made = uses(node), leaves(node.results)
        if not varying.isdisjoint(read):
            varying.update(made, *(block.args for block in node.blocks))
        elif not weights.isdisjoint(read):
            weights.update(made)
        else:
            split = (value for value in made if value in annotations and any(annotations[value].dims))
            weights.update(value for value in split if value not in varying)
    return weights
