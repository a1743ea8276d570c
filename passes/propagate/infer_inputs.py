"""Gives each unannotated input the sharding that reaches it along shared factors."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from distir.graph.control_flow import ControlFlow
from distir.graph.nodes import OUTPUT_NAMES, SHARD_TENSOR, Block, Node, Value, leaves, port
from distir.layout import DYNAMIC, Layout
from distir.layout.layout import shared_layout
from distir.ops.registry import lookup
from distir.planning.choices import Chooser
from distir.planning.factors import Split

from ..signatures import Signatures
from .assign_meshes import MeshAssignment

Axes = tuple[int, ...]


_Changed = list[tuple[int, int, Axes]]
"""Dimensions, each as its tensor, its place in that, and the axes that now split it."""


class _Spreader:
    """How splits spread among the tensors of one kind of op. Repeated layers ask the same again and again."""

    def __init__(self, chooser: Chooser) -> None:
        self._factors, self.mesh, self.unsplit = chooser.factors, chooser.mesh, chooser.factors.unsplit
        self.spread = cache(self._spread)

    def _spread(self, before: Split, tensor: int, dim: int, axes: Axes) -> tuple[Split, _Changed]:
        """The op's split once `axes` have reached a dimension, and the dimensions that it changes."""
        factors, split, changed = self._factors, before, []
        for factor, share in factors.shares(self.mesh, tensor, dim, axes):
            split = factors.widened(self.mesh, split, factor, share)
        for at, dims in enumerate(factors.operands + factors.results):
            for there in range(len(dims)):
                members = factors.of_dim(at, there)
                if any(split[factor] != before[factor] for factor in members):
                    changed.append((at, there, tuple(axis for factor in members for axis in split[factor])))
        return split, changed


@dataclass(slots=True)
class _Tie:
    """Tensors whose dimensions share factors, and the axes that have reached those factors so far."""

    spreader: _Spreader
    values: list[Value]
    split: Split


def infer_inputs(
    program: Block, assignment: MeshAssignment, signatures: Signatures, bound: Mapping[Value, Layout]
) -> dict[Value, Layout]:
    """A layout for every input. Shardings travel breadth first, so the nearest annotation wins."""
    inputs = [port(node) for node in program.inputs().values()]
    reached: dict[Value, list[Axes]] = {value: [()] * value.ndim for value in inputs if value not in bound}
    ties: dict[Value, list[tuple[_Tie, int]]] = {}
    if not reached:
        return {value: bound[value] for value in inputs}
    spreader_of = cache(_Spreader)
    for node in program.walk():
        for chooser, values in _ties(node, assignment, signatures):
            tie = _Tie(spreader := spreader_of(chooser), values, spreader.unsplit)
            for at, value in enumerate(values):
                ties.setdefault(value, []).append((tie, at))
    queue = deque(
        (value, layout.mesh, dim, axes)
        for value, layout in bound.items()
        for dim, axes in enumerate(layout.dims)
        if axes
    )
    while queue:
        value, mesh, dim, axes = queue.popleft()
        for tie, at in ties.get(value, ()):
            if tie.spreader.mesh != mesh:
                continue
            tie.split, changed = tie.spreader.spread(tie.split, at, dim, axes)
            for tensor, there, cuts in changed:
                if (other := tie.values[tensor]) not in bound and assignment.home.get(other) == mesh:
                    held = reached.setdefault(other, [()] * other.ndim)
                    if _deepens(held, there, cuts) and _fits(other.shape[there], mesh.parts(cuts)):
                        held[there] = cuts
                        queue.append((other, mesh, there, cuts))
    layouts = {v: bound.get(v) or shared_layout(assignment.home[v], tuple(reached[v])) for v in inputs}
    for weight, state in _optimizer_state(program):
        like = bound.get(weight) or layouts.get(weight)
        if like and state in reached and state.shape == weight.shape and assignment.home[state] == like.mesh:
            layouts[state] = Layout(like.mesh, like.dims)
    return layouts


def _fits(size: int, parts: int) -> bool:
    return size == DYNAMIC or size >= parts


def _deepens(held: list[Axes], dim: int, axes: Axes) -> bool:
    """Whether `axes` are those that split a dimension so far, followed by some that are free."""
    count = len(held[dim])
    added = axes[count:]
    return axes[:count] == held[dim] and bool(added) and not any(a in taken for taken in held for a in added)


def _optimizer_state(program: Block) -> Iterator[tuple[Value, Value]]:
    """Each tensor of an optimizer's state, after its weight."""
    for node in program.walk():
        if (entry := lookup(node.name)) and entry.optimizer_state:
            for weight in leaves(node.operands[:1]):
                yield from ((weight, v) for v in leaves(node.operands[at] for at in entry.optimizer_state))


def _ties(
    node: Node, assignment: MeshAssignment, signatures: Signatures
) -> list[tuple[Chooser, list[Value]]]:
    """The groups of tensors that a node ties together, each with the factors that they share."""
    mesh, operands, results = assignment.mesh.get(node), leaves(node.operands), leaves(node.results)
    if mesh is None or node in assignment.local_nodes or not (operands or node.blocks):
        return []
    if node.blocks:
        edges = ControlFlow(node).edges()
        same = [(value, edge.result) for edge in edges for value in edge.sources + edge.arguments]
    elif node.name == SHARD_TENSOR or node.name in OUTPUT_NAMES:
        same = list(zip(operands, results))
    elif node.name.startswith("dist_op."):
        return []
    else:
        return [(signatures.of(node, mesh).chooser, operands + results)]
    return [
        (Chooser.carrying(b.tensor, assignment.home[b], False), [a, b]) for a, b in same if a.ndim == b.ndim
    ]
