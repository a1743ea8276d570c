"""dist-annotate: fixes the layouts of inputs and outputs by name."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from distir.arguments import unexpected
from distir.convert.from_xdsl import read
from distir.convert.to_xdsl import rewrite, write
from distir.errors import LayoutError
from distir.graph.nodes import (
    RESHARD,
    SHARD_TENSOR,
    VIEWING,
    Block,
    Node,
    Value,
    leaves,
    port,
)
from distir.layout import Layout, Mesh
from distir.layout.mesh import MeshLike, as_mesh
from distir.layout.spelling import LayoutLike, parse_layout, parse_mesh

from .names import match_names
from .options import AUTO_INPUTS

_EQUALS = re.compile(r"=(?!\s*[-+\d]|[^()]*\))")
"""An `=` that is neither in a placement, as in `Shard(dim=0)`, nor in a mesh, as in `dp=2`."""


def annotate(
    module: ModuleOp, mesh: MeshLike | None, placements: Mapping[str, LayoutLike] | None = None
) -> ModuleOp:
    """A copy of `module` in which the named inputs and outputs lie on `mesh` as given.

    A name matches exactly, or else as a glob. `mesh` is also where ops run that nothing else places.
    """
    placements = {} if placements is None else placements
    if not isinstance(placements, Mapping) or not all(isinstance(name, str) for name in placements):
        raise unexpected("placements by name, such as {'x': 'S[0], R'}", placements, LayoutError)
    return write(annotate_graph(read(module), None if mesh is None else as_mesh(mesh), placements))


def parse_shards(options: Iterable[str]) -> dict[str, LayoutLike]:
    """The placements by name that `NAME=PLACEMENTS` options give. A name may hold `=` too."""
    found: dict[str, LayoutLike] = {}
    for option in options:
        if not (cuts := list(_EQUALS.finditer(option))):
            raise LayoutError(f"{option!r} is not of the form NAME=PLACEMENTS, such as 'x=S[0],R'")
        found[option[: cuts[-1].start()]] = option[cuts[-1].end() :]
    return found


def annotate_graph(block: Block, mesh: Mesh | None, placements: Mapping[str, LayoutLike]) -> Block:
    """Change `block` as `annotate` says."""
    block.mesh = block.mesh or mesh
    if not placements:
        return block
    inputs, outputs = block.inputs(), block.outputs()
    chosen = match_names(placements, inputs | outputs, "input or output")
    if searched := block.settings.get(AUTO_INPUTS):  # those named here are the user's choice from now on
        block.settings = {
            **block.settings,
            AUTO_INPUTS: tuple(name for name in searched if name not in chosen),
        }
    before: dict[Node, Node] = {}
    after: dict[Node, Node] = {}
    exact_users = {value for node in block.walk() if node.name in VIEWING for value in leaves(node.operands)}
    for name, node in inputs.items():
        if name in chosen:
            value, layout = port(node), _layout(name, chosen[name], mesh, node)
            node.mesh = layout.mesh
            if value in exact_users:
                node.results = [Value(value.tensor, layout)]
                after[node] = Node(RESHARD, node.results, [value], {}, location=node.location)
            else:
                value.layout = layout
    for name, node in outputs.items():
        if name in chosen:
            layout = _layout(name, chosen[name], mesh, node)
            bound = Value(port(node).tensor, layout, name=port(node).name)
            before[node] = Node(SHARD_TENSOR, node.operands, [bound], {}, location=node.location)
            node.operands, node.mesh = [bound], layout.mesh
            for result in leaves(node.results):
                result.layout = layout
    block.nodes = [n for node in block.nodes for n in (before.get(node), node, after.get(node)) if n]
    return block


def _layout(name: str, spelling: LayoutLike, mesh: Mesh | None, node: Node) -> Layout:
    try:
        return parse_layout(spelling, mesh, port(node).ndim)
    except LayoutError as error:
        raise LayoutError(f"{name}: {error.cause}", node.location) from None


@dataclass(frozen=True)
class AnnotatePass(ModulePass):
    """Needs a global module. Leaves annotated inputs with distributed types, and a `shard_tensor` before
    each annotated output: `dist-annotate{mesh="dp=2,tp=4" shard="x=S[0],R","w*=R,S[1]"}`."""

    name = "dist-annotate"

    mesh: str | int | None = None
    shard: tuple[str, ...] = ()

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        mesh = None if self.mesh is None else parse_mesh(str(self.mesh))
        rewrite(op, annotate_graph(read(op), mesh, parse_shards(self.shard)))
