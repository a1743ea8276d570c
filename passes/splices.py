"""A splice in a program with layouts: what it makes each rank send, and the op that a rank runs for it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from distir.graph.nodes import Node, leaves
from distir.layout import Layout, Tensor
from distir.layout.tensor import nominal
from distir.ops.registry import lookup
from distir.planning.cost import Channel, CostModel
from distir.planning.splice import Splice, routing
from distir.planning.traffic import Traffic, shard_bytes


class SplitSplice(NamedTuple):
    """A splice along a dimension that `axes` split. `row` is one of its rows, and lies as `layout` says."""

    splice: Splice
    dim: int
    axes: tuple[int, ...]
    row: Tensor
    layout: Layout

    @property
    def communicates(self) -> bool:
        """Whether any rank lacks a row."""
        return bool(routing(self.splice).received)

    def channel(self, cost: CostModel) -> Channel:
        return cost.link(self.layout.mesh, sorted(self.axes))

    def seconds(self, cost: CostModel) -> float:
        """The time of the exchange on the rank that receives most."""
        if not self.communicates:
            return 0.0
        row = Tensor(self.layout.local_shape(nominal(self.row.shape)), self.row.dtype)
        return float(self.channel(cost).seconds(1, max(routing(self.splice).received.values()) * row.nbytes))

    def traffic(self) -> Traffic:
        """Over the ranks of the mesh."""
        mesh, routes = self.layout.mesh, routing(self.splice)
        rows = np.zeros((2, math.prod(self.splice.cuts)), np.int64)
        for counts, by_member in zip(rows, (routes.received, routes.sent)):
            counts[list(by_member)] = list(by_member.values())
        members = np.ravel_multi_index([mesh.coordinates[axis] for axis in self.axes], self.splice.cuts)
        received, sent = rows[:, members] * shard_bytes(self.layout, self.row)
        return Traffic(mesh.grid.ravel(), received, sent, np.full(mesh.size, self.communicates, np.int64))

    def local_attrs(self, fill: float, rank: int) -> Mapping[str, Any]:
        """The attributes of a rank's `comm.splice` or, where no rank lacks a row, of its own splice."""
        splice, group = self.splice, self.layout.mesh.group(rank, self.axes)
        attrs = {"dim": self.dim, "size": splice.size, "runs": splice.runs, "fill": fill}
        if self.communicates:
            return attrs | {"group": group, "parts": splice.cuts, "sizes": splice.sizes}
        member = group.index(rank)
        runs = tuple(tuple(piece.run) for piece in routing(splice).arriving.get(member, ()))
        return attrs | {"size": splice.rows_held(splice.size, member), "runs": runs}


def split_splice(node: Node) -> SplitSplice | None:
    """A node as a splice along a split dimension, if it is one."""
    if "runs" not in node.attrs or not ((entry := lookup(node.name)) and entry.splices):
        return None
    operands, (result,), dim = leaves(node.operands), leaves(node.results), node.attrs["dim"]
    layouts = [value.layout.essential for value in (*operands, result) if value.layout]
    layout = next((layout for layout in layouts if layout.dims[dim]), None)
    if layout is None:
        return None
    mesh, axes = layout.mesh, layout.dims[dim]
    sizes, cuts = tuple(value.shape[dim] for value in operands), tuple(mesh.shape[axis] for axis in axes)
    others = [at for at in range(result.ndim) if at != dim]
    return SplitSplice(
        Splice(sizes, result.shape[dim], node.attrs["runs"], cuts),
        dim,
        axes,
        Tensor(tuple(result.shape[at] for at in others), result.dtype),
        Layout(mesh, tuple(layout.dims[at] for at in others)),
    )
