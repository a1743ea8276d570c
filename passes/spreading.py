"""Gives each unannotated input the sharding that reaches it along shared factors."""

from collections import deque
from collections.abc import Iterator, Mapping

from distir.graph.nodes import OUTPUT_NAMES, SHARD_TENSOR, WHILE, Block, Node, Value, leaves, port
from distir.layout import DYNAMIC, Layout, Mesh
from distir.ops.registry import lookup
from distir.planning.choices import Chooser
from distir.planning.factors import Factors

from .kinds import Kinds
from .placing import Placing

Axes = tuple[int, ...]


class _Link:
    """Tensors whose dimensions share factors, and the axes that have reached those factors so far."""

    def __init__(self, factors: Factors, values: list[Value], mesh: Mesh) -> None:
        self.factors, self.values, self.mesh = factors, values, mesh
        self.dims = factors.operands + factors.results
        self.split = factors.unsplit

    def accept(self, factor: int, axes: Axes) -> bool:
        before = self.split
        if factor >= 0:
            self.split = self.factors.widened(self.mesh, before, factor, axes)
        return self.split != before


def spread(
    program: Block, placing: Placing, kinds: Kinds, bound: Mapping[Value, Layout]
) -> dict[Value, Layout]:
    """A layout for every input. Shardings travel breadth first, so the nearest annotation wins."""
    inputs = [port(node) for node in program.inputs().values()]
    reached: dict[Value, list[Axes]] = {value: [()] * value.ndim for value in inputs if value not in bound}
    links: dict[Value, list[tuple[_Link, int]]] = {}
    for node in program.walk() if reached else ():
        for link in _links(node, placing, kinds):
            for at, value in enumerate(link.values):
                links.setdefault(value, []).append((link, at))
    queue = deque(
        (value, layout.mesh, dim, axes)
        for value, layout in bound.items()
        for dim, axes in enumerate(layout.dims)
        if axes
    )
    while queue:
        value, mesh, dim, axes = queue.popleft()
        for link, at in links.get(value, ()):
            if link.mesh != mesh or not link.accept(factor := link.dims[at][dim], axes):
                continue
            for other, dims in zip(link.values, link.dims):
                if factor in dims and other not in bound and placing.home.get(other) == mesh:
                    there, held = dims.index(factor), reached.setdefault(other, [()] * other.ndim)
                    fits = other.shape[there] == DYNAMIC or other.shape[there] >= mesh.parts(axes)
                    if fits and not held[there] and not any(a in taken for taken in held for a in axes):
                        held[there] = axes
                        queue.append((other, mesh, there, axes))
    layouts = {v: bound.get(v) or Layout(placing.home[v], tuple(reached[v])) for v in inputs}
    for weight, state in _optimizer_state(program) if reached else ():
        like = bound.get(weight) or layouts.get(weight)
        if like and state in reached and state.shape == weight.shape and placing.home[state] == like.mesh:
            layouts[state] = Layout(like.mesh, like.dims)
    return layouts


def _optimizer_state(program: Block) -> Iterator[tuple[Value, Value]]:
    """Each tensor of an optimizer's state, after its weight."""
    for node in program.walk():
        if (entry := lookup(node.name)) and entry.optimizer_state:
            for weight in leaves(node.operands[:1]):
                yield from ((weight, v) for v in leaves(node.operands[at] for at in entry.optimizer_state))


def _links(node: Node, placing: Placing, kinds: Kinds) -> list[_Link]:
    mesh, operands, results = placing.mesh.get(node), leaves(node.operands), leaves(node.results)
    if mesh is None or node in placing.local_nodes or not (operands or node.blocks):
        return []
    if node.blocks:
        skip = node.name == WHILE
        same = [pair for block in node.blocks for pair in zip(block.yields[skip:], results)]
        same += [*zip(operands[1:], results), *zip(node.blocks[0].args, results)] if skip else []
    elif node.name == SHARD_TENSOR or node.name in OUTPUT_NAMES:
        same = list(zip(operands, results))
    elif node.name.startswith("dist_op."):
        return []
    else:
        return [_Link(kinds.of(node, mesh).factors, operands + results, mesh)]
    return [
        _Link(Chooser.carrying(b.tensor, placing.home[b], False).factors, [a, b], placing.home[b])
        for a, b in same
        if a.ndim == b.ndim
    ]
