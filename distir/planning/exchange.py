"""The direct exchange: each rank receives just what it lacks, and replicas take turns to send."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distir.errors import LayoutError
from distir.layout import Box, Layout, Mesh, Shape
from distir.planning import cuts as bits
from distir.planning.moves import positions_in

Ints = NDArray[np.int64]
Transfers = list[tuple[int, Box]]

_BATCH = 1 << 18
"""Pairs of a block and a receiver that are compared at a time."""


def travel_axes(source: Layout, target: Layout) -> tuple[int, ...]:
    """The axes along which data moves between two layouts on one mesh."""
    old, new = (np.array(bits.cuts_of(layout), np.uint64)[:, None] for layout in (source, target))
    return bits.axes_of(bits.travel(old, new).item())


def _arrange(mesh: Mesh, *groups: list[int]) -> Ints:
    """Positions in a mesh, with a dimension for each group of axes and a last one for the other axes."""
    order = [axis for axes in groups for axis in axes]
    order += [axis for axis in range(mesh.ndim) if axis not in order]
    grid = np.arange(mesh.size).reshape(mesh.shape).transpose(order)
    return grid.reshape(*map(mesh.parts, groups), -1)


def _read_layout(attrs: Mapping[str, Any], end: str, pending: str) -> Layout:
    mesh = Mesh.from_shape(attrs[f"{end}_mesh"], attrs[f"{end}_ids"])
    axes = attrs.get(pending, attrs["pending"])
    return Layout(mesh, tuple(map(tuple, attrs[f"{end}_dims"])), tuple((axis, "sum") for axis in axes))


@dataclass(frozen=True)
class Exchange:
    """Ranks fall into lanes that exchange only among themselves: one for each term of what is pending
    and, on one mesh, for each coordinate along which nothing need move. The kind of a pending
    reduction plays no part.
    """

    source: Layout
    target: Layout

    def __post_init__(self) -> None:
        old, new = ([axis for axis, _ in end.pending] for end in (self.source, self.target))
        same_terms = self.source.mesh.parts(old) == self.target.mesh.parts(new)
        if len(self.source.dims) != len(self.target.dims) or not same_terms:
            raise LayoutError(f"no exchange leads from [{self.source}] to [{self.target}]")

    @classmethod
    def from_attrs(cls, attrs: Mapping[str, Any]) -> "Exchange":
        return cls(_read_layout(attrs, "source", "pending"), _read_layout(attrs, "target", "target_pending"))

    def attrs(self) -> dict[str, Any]:
        """The attributes of `comm.exchange`, but for the tensor's shape and dtype."""
        attrs: dict[str, Any] = {"group": self.group}
        for end, layout in (("source", self.source), ("target", self.target)):
            attrs |= {
                f"{end}_mesh": layout.mesh.shape,
                f"{end}_ids": layout.mesh.ids,
                f"{end}_dims": layout.dims,
            }
        old, new = (tuple(axis for axis, _ in end.pending) for end in (self.source, self.target))
        return attrs | {"pending": old} | ({"target_pending": new} if new != old else {})

    @cached_property
    def group(self) -> tuple[int, ...]:
        """The ranks of the source mesh, then those that only the target mesh has."""
        return tuple(dict.fromkeys(self.source.mesh.ids + self.target.mesh.ids))

    @cached_property
    def _lanes(self) -> tuple[Ints, Ints]:
        """Positions of senders, as [lane, block, replica], and of receivers, as [lane, receiver]."""
        source, target = self.source, self.target
        old, new = ([axis for axis, _ in end.pending] for end in (source, target))
        if source.mesh == target.mesh and old == new:
            moving = travel_axes(source, target)
            old = new = [axis for axis in range(source.mesh.ndim) if axis not in moving]
        split = [axis for axes in source.dims for axis in axes if axis not in old]
        return _arrange(source.mesh, old, split), _arrange(target.mesh, new)

    def _pieces(
        self, old: tuple[Ints, Ints], new: tuple[Ints, Ints], blocks: Ints
    ) -> tuple[Ints, Ints, Ints]:
        """For some blocks, numbered across lanes: each receiver, the elements it needs, and their sender."""
        senders, receivers = self._lanes
        replicas = senders.reshape(-1, senders.shape[2])[blocks]
        starts, stops = old[0][replicas[:, 0]], old[1][replicas[:, 0]]
        lanes, rows = np.unique(blocks // senders.shape[1], return_inverse=True)
        takers = receivers[lanes]
        for dim in range(starts.shape[1]):  # on a large mesh, most receivers are far from all these blocks
            near = (new[0][takers, dim] < stops[:, dim].max()) & (new[1][takers, dim] > starts[:, dim].min())
            takers = takers[:, near.any(axis=0)]
        takers = takers[rows]
        sizes = np.ones(takers.shape, np.int64)
        for dim in range(starts.shape[1]):
            start = np.maximum(starts[:, dim, None], new[0][:, dim][takers])
            sizes *= np.maximum(np.minimum(stops[:, dim, None], new[1][:, dim][takers]) - start, 0)
        places = positions_in(self.source.mesh, self.target.mesh)[takers]
        holds = (places >= 0) & (self._block_of[places] == blocks[:, None])
        turns = (np.cumsum((sizes > 0) & ~holds, axis=1) - 1) % replicas.shape[1]
        return takers, sizes, np.where(holds, places, np.take_along_axis(replicas, turns, axis=1))

    @cached_property
    def _block_of(self) -> Ints:
        senders = self._lanes[0]
        return senders.ravel().argsort() // int(senders.shape[2])

    def transfers(self, shape: Shape, rank: int) -> tuple[Transfers, Transfers]:
        """What `rank` sends and receives: peers with boxes in global coordinates, its own copy included."""
        old, new = self.source.boxes(shape), self.target.boxes(shape)
        old_ids, new_ids = self.source.mesh.ids, self.target.mesh.ids
        senders, receivers = self._lanes

        def box(sender: int, taker: int) -> Box:
            starts, stops = (
                np.maximum(old[0][sender], new[0][taker]),
                np.minimum(old[1][sender], new[1][taker]),
            )
            return tuple(zip(starts.tolist(), stops.tolist()))

        sends: Transfers = []
        receives: Transfers = []
        if rank in self.source.mesh:
            me = old_ids.index(rank)
            takers, sizes, givers = self._pieces(old, new, self._block_of[[me]])
            sends = [(new_ids[taker], box(me, taker)) for taker in takers[(sizes > 0) & (givers == me)]]
        if rank in self.target.mesh:
            me = new_ids.index(rank)
            lane = np.argwhere(receivers == me)[0, 0]
            firsts = senders[lane, :, 0]
            meets = np.maximum(old[0][firsts], new[0][me]) < np.minimum(old[1][firsts], new[1][me])
            if len(blocks := lane * len(firsts) + np.flatnonzero(meets.all(axis=1))):
                takers, _, givers = self._pieces(old, new, blocks)
                receives = [(old_ids[giver], box(giver, me)) for giver in givers[takers == me]]
        return sends, receives

    def _staying(self, shape: Shape) -> Ints:
        """The elements that each rank of the target mesh has already."""
        old, new = self.source.boxes(shape), self.target.boxes(shape)
        senders, receivers = self._lanes
        places = positions_in(self.source.mesh, self.target.mesh)
        lanes = receivers.ravel().argsort() // receivers.shape[1]
        in_lane = (places >= 0) & (self._block_of[places] // senders.shape[1] == lanes)
        overlap = np.minimum(old[1][places], new[1]) - np.maximum(old[0][places], new[0])
        staying: Ints = np.maximum(overlap, 0).prod(axis=1) * in_lane
        return staying

    def received(self, shape: Shape) -> Ints:
        """The elements that each rank of the target mesh receives from others."""
        return self.target.sizes(shape) - self._staying(shape)

    def sent(self, shape: Shape) -> Ints:
        """The elements that each rank of the source mesh sends to others."""
        source, target = self.source, self.target
        holders, takers = set(source.idle_axes), set(target.idle_axes)
        if source.mesh == target.mesh:
            holders, takers = holders - takers, takers - holders
        if source.mesh.parts(holders) == 1:  # an element's one holder in a lane serves all that need it
            sent = source.sizes(shape) * target.mesh.parts(takers)
        else:
            sent = np.zeros(source.mesh.size, np.int64)
            old, new, (senders, receivers) = source.boxes(shape), target.boxes(shape), self._lanes
            blocks, step = senders.size // senders.shape[2], max(32, _BATCH // receivers.shape[1])
            for first in range(0, blocks, step):
                _, sizes, givers = self._pieces(old, new, np.arange(first, min(first + step, blocks)))
                np.add.at(sent, givers.ravel(), sizes.ravel())
        np.subtract.at(sent, positions_in(source.mesh, target.mesh), self._staying(shape))
        return sent
