"""What each node of a boxed program costs a rank: work, traffic and memory."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from distir.graph.nodes import (
    ACCUMULATE,
    ASYNC,
    FROM_LOCAL,
    INPUT_NAMES,
    OUTPUT_NAMES,
    REINTERPRETING,
    RESHARD,
    STEP,
    TO_LOCAL,
    WAIT,
    Block,
    Node,
    Value,
    is_constant,
    leaves,
)
from distir.layout import DYNAMIC, Layout, Mesh, Tensor
from distir.ops.analysis import call_of, flops_of, replacements, rule_of
from distir.ops.registry import lookup
from distir.planning.cost import Channel, CostModel
from distir.planning.reshard import plan_between
from distir.planning.step import LOCAL_KINDS
from distir.planning.traffic import Route, step_channel, step_traffic

from ..box import layout_of, steps_of
from ..lower.rank import Lowering
from ..signatures import computed, touched
from ..splices import split_splice
from ..usual_sizes import as_priced
from ..verify import mesh_of

_SHOWING = {*REINTERPRETING, *OUTPUT_NAMES, TO_LOCAL, FROM_LOCAL, WAIT}
"""The ops whose results are their operands' memory."""


class Transfer(NamedTuple):
    """A rank's part in a collective. Those of one `group` take turns, and all on one `link` share it."""

    seconds: float
    link: Channel
    group: Hashable


class Usage(NamedTuple):
    """What a node takes of one rank."""

    flops: int
    seconds: float
    """The time of its work."""
    sizes: tuple[int, ...]
    """The bytes of each result."""
    transfer: Transfer | None = None
    is_view: bool = False
    """Whether each result is the memory of the operand in its place."""


@dataclass(eq=False, slots=True)
class Kind:
    """What nodes with one signature share. `usages` grows with each rank that is asked for."""

    meshes: tuple[Mesh, ...]
    usages: dict[int, Usage]
    is_pure: bool
    is_in_place: bool


class Meter:
    """Measures the nodes of a program, and those that passes derive from them, once for each signature.

    Dynamic sizes count as the usual ones that the program was planned for, and otherwise as assumed or, if
    `least`, as 0: a peak is then one that no input stays below.
    """

    def __init__(self, program: Block, cost: CostModel, least: bool = False) -> None:
        self.cost, self._least = cost, least
        self._usual: dict[Value, Tensor] = {}
        if (priced := as_priced(program)) is not program:
            for node, usual in zip(program.walk(), priced.walk()):
                made = zip(leaves(node.results), leaves(usual.results))
                self._usual.update((value, resized.tensor) for value, resized in made)
        self.originals: dict[Value, Value] = {}
        """For each copy, the value of the program that it stands for."""
        self._kinds: dict[Node, Kind] = {}
        self._alike: dict[tuple[Any, ...], Kind] = {}
        self._meshes: dict[Mesh | frozenset[int], Mesh] = {}
        self._bytes: dict[tuple[Tensor, Layout | None, int | None], int] = {}

    def copy(self, value: Value) -> Value:
        """A new value that is priced as `value` is."""
        made = Value(value.tensor, value.layout, value.opaque, value.source, None, value.is_scalar)
        self.originals[made] = self.originals.get(value, value)
        if value in self._usual:
            self._usual[made] = self._usual[value]
        return made

    def size(self, value: Value, rank: int | None = None) -> int:
        """The bytes of a rank's shard; by default, of the largest."""
        tensor, layout = self._usual.get(value, value.tensor), value.layout
        if (size := self._bytes.get(key := (tensor, layout, rank))) is None:
            if (self._least and DYNAMIC in tensor.shape) or not _is_on(layout, rank):
                size = 0
            else:
                size = Tensor(
                    layout.local_shape(tensor.shape, rank) if layout else tensor.shape, tensor.dtype
                ).nbytes
            self._bytes[key] = size
        return size

    def kind(self, node: Node) -> Kind:
        """One object for all nodes that take the same of every rank."""
        return self._kinds.get(node) or self._kind(node)

    def meshes(self, node: Node) -> tuple[Mesh, ...]:
        """The meshes that have a part in a node. That of its results is the last.

        One mesh stands for all that have the same ranks.
        """
        return self.kind(node).meshes

    def usage(self, node: Node, rank: int | None = None) -> Usage:
        """What a node takes of a rank; by default, of the first of its mesh, whose shards are the largest."""
        kind = self.kind(node)
        rank = kind.meshes[-1].ids[0] if rank is None else rank
        if rank not in kind.usages:
            kind.usages[rank] = self._measured(self.priced(node), rank)
        return kind.usages[rank]

    def seconds(self, node: Node) -> float:
        """The time of a node's work and traffic, if nothing overlaps them."""
        usage = self.usage(node)
        return usage.seconds + (usage.transfer.seconds if usage.transfer else 0.0)

    def is_pure(self, node: Node) -> bool:
        """Whether a node stays on one mesh, and gives the same results wherever and however often it runs."""
        return self.kind(node).is_pure

    def replacements(self, node: Node) -> Sequence[tuple[Value, Value]]:
        """Each tensor that a node overwrites, with the result that takes its place."""
        return replacements(node) if self.kind(node).is_in_place else ()

    def _kind(self, node: Node) -> Kind:
        name, usual = node.name, self._usual
        if name == STEP:
            attrs: Hashable = node.attrs["kind"], ASYNC in node.attrs
        else:
            attrs = None if name in _SHOWING or name in INPUT_NAMES or name == RESHARD else id(node.attrs)
        types = [(usual.get(v, v.tensor), v.layout) for v in leaves([*node.operands, *node.results])]
        key = (name, attrs, node.mesh, *[slot is None for slot in node.results], *types)
        if (kind := self._alike.get(key)) is None:
            meshes = tuple(dict.fromkeys(map(self._standing_for, _meshes_of(node)[::-1])))[::-1]
            is_pure = len(meshes) == 1 and _is_pure(node)
            kind = self._alike[key] = Kind(meshes, {}, is_pure, bool(replacements(node)))
        self._kinds[node] = kind
        return kind

    def _standing_for(self, mesh: Mesh) -> Mesh:
        if mesh not in self._meshes:
            self._meshes[mesh] = self._meshes.setdefault(frozenset(mesh.ids), mesh)
        return self._meshes[mesh]

    def priced(self, node: Node) -> Node:
        """A node at the usual sizes."""
        if not self._usual:
            return node
        operands, results = (
            [Value(self._usual.get(v, v.tensor), v.layout, v.opaque) for v in leaves(slots)]
            for slots in (node.operands, node.results)
        )
        made = node.on(operands, results, node.mesh)
        made.blocks = node.blocks
        return made

    def _measured(self, node: Node, rank: int) -> Usage:
        sizes = tuple(self.size(value, rank) for value in leaves(node.results))
        if node.name == STEP:
            return self._step(node, rank, sizes)
        if node.name == RESHARD:  # before boxing, which tells the links apart
            old, new = (layout_of(value, node) for value in leaves([*node.operands, *node.results]))
            return Usage(0, plan_between(leaves(node.results)[0].tensor, old, new, self.cost).seconds, sizes)
        if node.name in _SHOWING:
            return Usage(0, 0.0, sizes, is_view=True)
        if node.name in INPUT_NAMES or node.blocks:
            return Usage(0, 0.0, sizes)
        if is_constant(node):
            return Usage(0, 0.0, (0,))
        return self._compute(node, rank, sizes)

    def _compute(self, node: Node, rank: int, sizes: tuple[int, ...]) -> Usage:
        args = list(dict.fromkeys(leaves(node.operands)))
        local = Lowering(Block([node], args), rank).program.nodes[-1]
        call, values, spliced = call_of(local), leaves([*local.operands, *local.results]), split_splice(node)
        rule = None if spliced else rule_of(call)  # a splice copies its rows, wherever they come from
        moved = sum(value.tensor.nbytes for value in compress(values, touched(local, rule)))
        if node.name == ACCUMULATE and len(values) == 2:  # the total so far is read too
            moved += values[1].tensor.nbytes
        flops, transfer = flops_of(call, rule), None
        if spliced and spliced.communicates:
            traffic, link = spliced.traffic(), spliced.channel(self.cost)
            transfer = Transfer(float(link.seconds(1, traffic.received.max())), link, spliced.axes)
        made = tuple(size * is_made for size, is_made in zip(sizes, computed(local, rule)))
        return Usage(flops, self._work_seconds(node, flops, moved), made, transfer)

    def _step(self, node: Node, rank: int, sizes: tuple[int, ...]) -> Usage:
        pairs = steps_of(node)
        first = pairs[0][0]
        if first.kind in LOCAL_KINDS:
            seconds = self._work_seconds(node, 0, sum(sizes)) if first.kind == "partial" else 0.0
            return Usage(0, seconds, sizes, is_view=first.kind == "relabel")
        # A collective ends when its slowest member has all its data.
        traffic = [step_traffic(step, tensor) for step, tensor in pairs]
        received, link = np.sum([each.received for each in traffic], axis=0), step_channel(first, self.cost)
        route = Route.of(first)
        return Usage(0, 0.0, sizes, Transfer(float(link.seconds(1, received.max())), link, route))

    def _work_seconds(self, node: Node, flops: int, moved: int) -> float:
        return self.cost.work_seconds(self.cost.rate(_meshes_of(node)[-1]), flops, moved)


def _is_pure(node: Node) -> bool:
    if node.name == STEP:
        return ASYNC not in node.attrs
    entry, results = lookup(node.name), leaves(node.results)
    if (
        entry is None
        or node.name in INPUT_NAMES
        or node.blocks
        or entry.stateful
        or entry.is_random(node.attrs)
    ):
        return False
    return bool(results) and all(value.layout and not value.opaque for value in results)


def _is_on(layout: Layout | None, rank: int | None) -> bool:
    return layout is None or rank is None or rank in layout.mesh


def _meshes_of(node: Node) -> tuple[Mesh, ...]:
    if not node.name.startswith("dist_op."):
        return (mesh_of(node),)
    return tuple(value.layout.mesh for value in leaves([*node.operands, *node.results]) if value.layout)
