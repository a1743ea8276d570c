"""dist-verify: holds each op to its layouts, so that every rank can run it on its own shards alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from distir.convert.from_xdsl import read
from distir.errors import CompileError
from distir.graph.control_flow import ControlFlow
from distir.graph.nodes import (
    FETCH,
    INPUT_NAMES,
    OUTPUT_NAMES,
    WAIT,
    Block,
    Node,
    Value,
    leaves,
    operand_mesh,
    typed_mesh,
)
from distir.layout import Layout, Mesh

from .signatures import Signatures
from .tensor_arrays import Elements, split_arrays


def mesh_of(node: Node) -> Mesh:
    """Where a node runs. Paddle leaves some ops without a mesh, and their types then say."""
    mesh = node.mesh or typed_mesh(node) or operand_mesh(node)
    if mesh is None:
        raise _fault(node, "is on no mesh")
    return mesh


def verify_layouts(program: Block) -> None:
    """Refuse an op whose types hide a collective, as those that dist-propagate did not derive may."""
    signatures, arrays = Signatures(), split_arrays(program)
    for node in program.walk():
        if node.blocks:
            _verify_control_flow(node)
        elif node in arrays:
            _verify_elements(node, arrays[node])
        elif node.name == WAIT:
            for pair in zip(leaves(node.operands), leaves(node.results)):
                _require_alike(node, pair, "an operand and its result")
        elif node.name == FETCH and node.results:
            _require_alike(node, leaves([*node.operands, *node.results]), "its operand and its result")
        elif node.name not in INPUT_NAMES | OUTPUT_NAMES and not node.name.startswith("dist_op."):
            _verify_rule(node, signatures)


def _fault(node: Node, cause: str) -> CompileError:
    return CompileError(f"{node.name} {cause}: run dist-propagate first", node.location)


def _spelled(layouts: Sequence[Layout | None]) -> str:
    return (
        " and ".join("a plain tensor" if layout is None else f"[{layout}]" for layout in layouts) or "nothing"
    )


def _essential(values: Sequence[Value]) -> list[Layout | None]:
    return [value.layout and value.layout.essential for value in values]


def _require_alike(node: Node, values: Sequence[Value], what: str) -> None:
    if len(set(layouts := _essential(values)) - {None}) > 1:
        raise _fault(node, f"needs one layout for {what}, not {_spelled(layouts)}")


def _verify_control_flow(node: Node) -> None:
    flow = ControlFlow(node)
    for value in flow.controls + flow.conditions:
        if value.layout and not value.layout.is_replicated:
            raise _fault(node, f"is steered by a value that is [{value.layout}], not replicated")
    for at, edge in enumerate(flow.edges()):
        _require_alike(node, [edge.result, *edge.sources, *edge.arguments], f"result {at}")


def _verify_elements(node: Node, elements: Elements) -> None:
    if any(layouts := _essential(elements.stored + elements.loaded)):
        factors, mesh = elements.factors, mesh_of(node)
        needs, gives = factors.layouts(mesh, factors.follow(mesh, layouts))
        if layouts != [*needs, *gives]:
            raise _fault(node, f"needs the elements of its array to lie alike, not {_spelled(layouts)}")


def _verify_rule(node: Node, signatures: Signatures) -> None:
    operands, results = _essential(leaves(node.operands)), _essential(leaves(node.results))
    if not any(operands + results):
        return
    signature = signatures.of(node, mesh := mesh_of(node))
    if any(layout and layout.mesh != mesh for layout in operands):
        raise _fault(node, "has an operand on another mesh")
    if all(layout is None or layout.is_replicated for layout in operands + results):
        return
    if signature.rule is None:
        raise _fault(
            node, f"has no sharding rule, so it cannot take {_spelled(operands)} to {_spelled(results)}"
        )
    factors = signature.with_bounded(signature.unbounded).factors  # whoever chose the layouts may know more
    split = factors.follow(mesh, operands + results)
    needs, gives = factors.layouts(mesh, split)
    if signature.is_expanded(split):
        raise _fault(
            node, f"cannot run on each rank alone with {_spelled(operands)}, as it needs an expansion"
        )
    if operands != needs:
        raise _fault(
            node, f"cannot run on each rank alone with {_spelled(operands)}, but can with {_spelled(needs)}"
        )
    if results != gives:
        raise _fault(node, f"gives {_spelled(gives)} for {_spelled(operands)}, not {_spelled(results)}")


@dataclass(frozen=True)
class VerifyPass(ModulePass):
    """Needs a module with layouts. Changes nothing. `dist-lower` starts with this."""

    name = "dist-verify"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        verify_layouts(read(op))
