"""The dist attributes of a propagated program, in the terms of Paddle's schema."""

from collections.abc import Iterator, Sequence

from distir.errors import LayoutError
from distir.graph.nodes import Block, Node, Slot, Value, leaves, port
from distir.layout import Mesh
from distir.layout.dist_attrs import OperatorDistAttr, TensorDistAttr


def program_attr(program: Block) -> OperatorDistAttr:
    """The whole program as one operator, with its inputs and outputs by name."""

    def named(ports: dict[str, Node]) -> dict[str, TensorDistAttr]:
        return {name: _tensor_attr(port(node), repr(name), node) for name, node in ports.items()}

    meshes = {v.layout.mesh: None for node in program.walk() for v in leaves(node.results) if v.layout}
    ranks = sorted({rank for mesh in meshes for rank in mesh.ids})
    whole = next((mesh for mesh in meshes if mesh.size == len(ranks)), None) or Mesh(ranks)
    return OperatorDistAttr(whole, named(program.inputs()), named(program.outputs()))


def op_attr(node: Node) -> OperatorDistAttr:
    """Tensors are named by position: `operand0`, `result0`, and `operand1.2` within a list."""

    def named(side: str, slots: Sequence[Slot]) -> Iterator[tuple[str, TensorDistAttr]]:
        for at, slot in enumerate(slots):
            for member, value in enumerate(leaves([slot])):
                name = f"{side}{at}.{member}" if isinstance(slot, list) else f"{side}{at}"
                yield name, _tensor_attr(value, f"{name} of {node.name}", node)

    return OperatorDistAttr(
        node.mesh,
        dict(named("operand", node.operands)),
        dict(named("result", node.results)),
        chunk_id=max(0, node.attrs.get("chunk_id", 0)),
    )


def _tensor_attr(value: Value, what: str, node: Node) -> TensorDistAttr:
    if value.layout is None:
        return TensorDistAttr(dims=((),) * value.ndim)
    try:
        return TensorDistAttr.of(value.layout, value.shape)
    except LayoutError as error:
        raise LayoutError(f"cannot export {what}: {error.cause}", node.location) from None
