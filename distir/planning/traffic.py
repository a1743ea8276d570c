"""What each rank sends and receives in a step, counted without a loop over ranks."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from distir.layout import Layout, Mesh, Tensor
from distir.layout.tensor import ITEM_SIZES, nominal
from distir.planning.cost import Channel, CostModel, Network, ring_bytes
from distir.planning.exchange import Exchange, Ints, travel_axes
from distir.planning.moves import are_twins, positions_in
from distir.planning.step import GROUP_KINDS, LOCAL_KINDS, Step


class Traffic(NamedTuple):
    """Bytes and collectives for each of `ranks`. The arrays are shared: never change them in place."""

    ranks: Ints
    received: Ints
    sent: Ints
    collectives: Ints


def shard_bytes(layout: Layout, tensor: Tensor) -> Ints:
    """The size of each rank's shard, in the order of the mesh's ids."""
    return layout.sizes(nominal(tensor.shape)) * ITEM_SIZES[tensor.dtype]


def step_traffic(step: Step, tensor: Tensor) -> Traffic:
    """Over the ranks of the source mesh, then those that only the target mesh has."""
    return _traffic(step, Tensor(tensor.shape, tensor.dtype))


@lru_cache(maxsize=1024)
def _traffic(step: Step, tensor: Tensor) -> Traffic:
    kind, source, target = step
    places = positions_in(source.mesh, target.mesh)
    ranks = np.concatenate([source.mesh.grid.ravel(), target.mesh.grid.ravel()[places < 0]])
    received, sent = np.zeros((2, len(ranks)), np.int64)
    if kind in ("all_reduce", "reduce_scatter"):
        axes, shards = step.group_axes, shard_bytes(target, tensor)
        n = source.mesh.parts(axes)
        if kind == "all_reduce":
            received = sent = ring_bytes(n, shards)
        else:
            grid = shards.reshape(source.mesh.shape)
            received, sent = (n - 1) * shards, (grid.sum(axis=axes, keepdims=True) - grid).ravel()
    elif kind not in LOCAL_KINDS:
        # All other kinds deliver the very pieces that an exchange would.
        exchange, shape = Exchange(source.essential, target.essential), nominal(tensor.shape)
        seats = np.where(places < 0, source.mesh.size + np.cumsum(places < 0) - 1, places)
        received[seats] = exchange.received(shape) * ITEM_SIZES[tensor.dtype]
        given = source.sizes(shape) if kind == "broadcast" else exchange.sent(shape)
        sent[: len(given)] = given * ITEM_SIZES[tensor.dtype]
    return Traffic(ranks, received, sent, np.full(len(ranks), kind not in LOCAL_KINDS, np.int64))


def total_traffic(steps: Sequence[Step], tensor: Tensor) -> Traffic:
    """The sum over some steps, for ranks in ascending order."""
    each = np.concatenate(
        [np.zeros((4, 0), np.int64), *(step_traffic(step, tensor) for step in steps)], axis=1
    )
    ranks, seats = np.unique(each[0], return_inverse=True)
    totals = np.zeros((3, len(ranks)), np.int64)
    np.add.at(totals.T, seats, each[1:].T)
    return Traffic(ranks, *totals)


class Route(NamedTuple):
    """Where a step's data travels: in the groups of `mesh` along `axes`, or from `mesh` to `target`.

    If `paired`, each rank sends only to the one in its position.
    """

    mesh: Mesh
    axes: tuple[int, ...] = ()
    target: Mesh | None = None
    paired: bool = False

    @classmethod
    def of(cls, step: Step) -> "Route":
        kind, source, target = step
        if source.mesh != target.mesh:
            old, new = source.essential, target.essential
            is_alike = old.dims == new.dims and old.idle_axes == new.idle_axes
            paired = kind == "send" and is_alike and are_twins(source.mesh, target.mesh)
            return cls(source.mesh, target=target.mesh, paired=paired)
        return cls(
            source.mesh,
            tuple(sorted(step.group_axes)) if kind in GROUP_KINDS else travel_axes(source, target),
        )

    def groups(self) -> Ints:
        """The ranks that meet, a row for each group."""
        if self.target is None:
            return self.mesh.groups(self.axes)
        if self.paired:
            return np.stack([self.mesh.ids, self.target.ids], axis=1)
        return np.union1d(self.mesh.grid, self.target.grid)[None]

    def channel(self, network: CostModel | Network) -> Channel:
        if self.target is not None:
            return network.between(self.mesh, self.target, self.paired)
        return network.link(self.mesh, self.axes)


def step_channel(step: Step, cost: CostModel) -> Channel:
    """The latency and bandwidth at which a step is priced."""
    return Channel(cost.latency, cost.bandwidth) if step.kind in LOCAL_KINDS else Route.of(step).channel(cost)


def least_received(tensor: Tensor, source: Layout, target: Layout) -> int | None:
    """The bytes that the worst-placed rank lacks, which no plan can beat. None if anything is pending."""
    source, target = source.essential, target.essential
    if source.pending or target.pending:
        return None
    return int(Exchange(source, target).received(nominal(tensor.shape)).max()) * ITEM_SIZES[tensor.dtype]


def peak_bytes(tensor: Tensor, source: Layout, steps: Sequence[Step]) -> int:
    """The most that a rank holds at once: the input throughout, and each step's operand and result."""
    layouts = [source, *(step.target for step in steps if step.kind != "relabel")]
    ranks = np.unique(np.concatenate([layout.mesh.grid.ravel() for layout in layouts]))
    held = np.zeros((len(layouts) + 2, len(ranks)), np.int64)
    for row, layout in zip(held, layouts):
        row[np.searchsorted(ranks, layout.mesh.grid.ravel())] = shard_bytes(layout, tensor)
    return int((held[0] + held[1:-1] + held[2:]).max())
