"""dist-annotate: fixes the layouts of inputs and outputs by name."""

import difflib
import fnmatch
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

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
    regroup,
    uses,
)
from distir.graph.reader import read
from distir.graph.writer import rewrite, write
from distir.layout import Layout, Mesh, Placement
from distir.layout.spelling import parse_layout, parse_mesh

Spelling = str | Sequence[Placement] | Layout


def annotate(module: ModuleOp, mesh: Mesh, placements: Mapping[str, Spelling] | None = None) -> ModuleOp:
    """A copy of `module` in which the named inputs and outputs lie on `mesh` as given.

    A name matches exactly, or else as a glob. `mesh` is also where ops run that nothing else places.
    """
    if not isinstance(mesh, Mesh):
        raise LayoutError(f"expected a distir.Mesh, as distir.parse_mesh gives, not {mesh!r:.60}")
    return write(annotate_graph(read(module), mesh, placements or {}))


def parse_shards(options: Iterable[str]) -> dict[str, Spelling]:
    """`NAME=PLACEMENTS` options. The name ends at the last `=` outside brackets."""
    found: dict[str, Spelling] = {}
    for option in options:
        cuts = [
            at for at, c in enumerate(option) if c == "=" and option.count("(", at) == option.count(")", at)
        ]
        if not cuts:
            raise LayoutError(f"{option!r} is not of the form NAME=PLACEMENTS, such as 'x=S[0],R'")
        found[option[: cuts[-1]].strip()] = option[cuts[-1] + 1 :]
    return found


def annotate_graph(block: Block, mesh: Mesh | None, placements: Mapping[str, Spelling]) -> Block:
    """Change `block` as `annotate` says, and move each input's own `shard_tensor` into its type."""
    _fold_shard_tensors(block)
    if mesh is None:
        if placements:
            raise LayoutError("placements need a mesh")
        return block
    block.mesh = block.mesh or mesh
    inputs, outputs = block.inputs(), block.outputs()
    chosen = _match(placements, inputs | outputs)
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
            bound = Value(port(node).tensor, layout := _layout(name, chosen[name], mesh, node))
            before[node] = Node(SHARD_TENSOR, node.operands, [bound], {}, location=node.location)
            node.operands, node.mesh = [bound], layout.mesh
            for result in leaves(node.results):
                result.layout = layout
    block.nodes = [n for node in block.nodes for n in (before.get(node), node, after.get(node)) if n]
    return block


def _match(placements: Mapping[str, Spelling], names: Collection[str]) -> dict[str, Spelling]:
    """Each name's placements. An exact name beats a glob, and a later glob an earlier one."""
    chosen: dict[str, Spelling] = {}
    for pattern, spelling in placements.items():
        if pattern not in names:
            matches = [name for name in names if fnmatch.fnmatchcase(name, pattern)]
            if not matches:
                near = difflib.get_close_matches(pattern, names, n=5, cutoff=0)
                raise LayoutError(
                    f"no input or output matches {pattern!r}; the nearest are {', '.join(near) or 'none'}"
                )
            chosen |= dict.fromkeys(matches, spelling)
    return chosen | {name: spelling for name, spelling in placements.items() if name in names}


def _layout(name: str, spelling: Spelling, mesh: Mesh, node: Node) -> Layout:
    ndim = port(node).ndim
    try:
        if isinstance(spelling, str):
            return parse_layout(spelling, mesh, ndim)
        if not isinstance(spelling, Layout):
            each = [spelling] if isinstance(spelling, Placement) else spelling
            return parse_layout(", ".join(map(str, each)), mesh, ndim)
        if len(spelling.dims) != ndim:
            raise LayoutError(f"the layout is for {len(spelling.dims)} dimensions, not {ndim}")
        return spelling
    except LayoutError as error:
        raise LayoutError(f"{name}: {error.cause}", node.location) from None


def _fold_shard_tensors(block: Block) -> None:
    """An input without a layout arrives as the first `shard_tensor` on it says."""
    plain = {port(node): node for node in block.inputs().values() if port(node).layout is None}
    renamed: dict[Value, Value] = {}
    kept = []
    for node in block.nodes:
        if node.name == SHARD_TENSOR and (source := plain.pop(value := leaves(node.operands)[0], None)):
            renamed[value] = leaves(node.results)[0]
            source.results = node.results
        else:
            kept.append(node)
    block.nodes = kept
    for node in kept if renamed else ():
        if not renamed.keys().isdisjoint(uses(node)):
            _rename(node, renamed)


def _rename(node: Node, renamed: Mapping[Value, Value]) -> None:
    node.operands = regroup(node.operands, [renamed.get(value, value) for value in leaves(node.operands)])
    for block in node.blocks:
        block.yields = [renamed.get(value, value) for value in block.yields]
        for inner in block.nodes:
            _rename(inner, renamed)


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
