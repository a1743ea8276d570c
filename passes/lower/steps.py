"""What one rank does for a step of a reshard."""

from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

from distir.graph.nodes import Word
from distir.layout import DYNAMIC, Layout, Tensor
from distir.layout.placement import IDENTITIES
from distir.planning.exchange import Exchange
from distir.planning.moves import further_cuts
from distir.planning.step import GROUP_KINDS, Step


class LocalStep(NamedTuple):
    """An op of a per-rank program, and whether it takes the old shards and gives the new ones."""

    name: str
    attrs: dict[str, Any]
    takes: bool = True
    gives: bool = True


def local_step(steps: Sequence[Step], tensors: Sequence[Tensor], rank: int) -> LocalStep | None:
    """The op for one step, or for several with one `fusion_key`. None if the rank has nothing to do.

    Ranks that are on the same meshes get ops that differ only in the values of their attributes.
    """
    kind, source, target = steps[0]
    takes, gives = rank in source.mesh, rank in target.mesh
    if kind == "relabel" or not (takes or gives):
        return None
    if kind in GROUP_KINDS:
        return LocalStep(f"comm.{kind}", _collective(steps, rank))
    tensor, source, target = tensors[0], source.essential, target.essential
    if kind == "exchange":
        attrs = _exchange(source, target) | {"shape": tensor.shape, "dtype": Word(tensor.dtype)}
        return LocalStep("comm.exchange", attrs, takes, gives)
    if kind == "broadcast":
        return LocalStep("comm.broadcast", {"group": target.mesh.ids, "root": source.mesh.ids[0]}, takes)
    if kind == "send":
        here, there = (source.mesh, target.mesh) if takes else (target.mesh, source.mesh)
        peer = there.ids[here.ids.index(rank)]
        return LocalStep("comm.send" if takes else "comm.recv", {"peer": peer}, takes, gives)
    if not gives:
        return None
    if not takes:  # its shard is empty, or a term that adds nothing
        zero = -0.0 if tensor.is_float and target.pending else 0  # adding +0 would turn -0 into +0
        attrs = {"dtype": Word(tensor.dtype), "shape": target.local_shape(tensor.shape, rank), "value": zero}
        return LocalStep("prim.full", attrs, takes=False)
    return (_slice if kind == "slice" else _term)(source, target, tensor, rank)


@lru_cache(maxsize=256)
def _exchange(source: Layout, target: Layout) -> dict[str, Any]:
    return Exchange(source, target).attrs()


def _collective(steps: Sequence[Step], rank: int) -> dict[str, Any]:
    first = steps[0]
    mesh, axes = first.source.mesh, first.group_axes
    attrs: dict[str, Any] = {"group": mesh.group(rank, axes)}
    if reduced := first.reduced:
        attrs["reduce"] = reduced[axes[0]]
    if first.kind == "all_reduce":
        return attrs
    added, removed = [step.added for step in steps], [step.removed for step in steps]
    cuts = removed if first.kind == "all_gather" else added
    attrs["parts"] = tuple(mesh.shape[axis] for axis in cuts[0])
    attrs["dims"] = tuple(tuple(dims.values()) for dims in cuts)
    if first.kind == "all_to_all":
        attrs["gather_dims"] = tuple(tuple(dims.values()) for dims in removed)
    elif first.kind == "reduce_scatter":
        coordinate = mesh.coordinate(rank)
        attrs["picks"] = tuple(-1 if axis in axes else coordinate[axis] for axis in cuts[0])
    return attrs


def _window(source: Layout, target: Layout, tensor: Tensor, rank: int) -> dict[str, Any]:
    """Where a rank's new box lies, seen from its old one."""
    known = tuple(max(n, 0) for n in tensor.shape)
    starts = tuple(new[0] - old[0] for old, new in zip(source.box(known, rank), target.box(known, rank)))
    return {"starts": starts, "shape": target.local_shape(tensor.shape, rank)}


def _slice(source: Layout, target: Layout, tensor: Tensor, rank: int) -> LocalStep:
    further = [further_cuts(source.mesh, old, target.mesh, new) for old, new in zip(source.dims, target.dims)]
    nests = None not in further
    cuts = {
        axis: dim
        for dim, axes in enumerate(further)
        if nests or tensor.shape[dim] == DYNAMIC
        for axis in axes or ()
    }
    coordinate = target.mesh.coordinate(rank)
    attrs = {
        "parts": tuple(target.mesh.shape[axis] for axis in cuts),
        "dims": tuple(cuts.values()),
        "picks": tuple(coordinate[axis] for axis in cuts),
    }
    if nests:
        return LocalStep("prim.chunk", attrs)
    return LocalStep("prim.window", _window(source, target, tensor, rank) | (attrs if cuts else {}))


def _term(source: Layout, target: Layout, tensor: Tensor, rank: int) -> LocalStep:
    """Of the ranks that hold one part, the first keeps it and the others hold the identity."""
    coordinate = source.mesh.coordinate(rank)
    if source.mesh == target.mesh:
        old, new = dict(source.pending), dict(target.pending)
    else:  # the target is a sum over all its ranks
        old, new = {}, dict.fromkeys(source.idle_axes, "sum")
    # The last axis is reduced first, so its identity is the one that must be held.
    fills = [new[axis] for axis in source.idle_axes if coordinate[axis] and new.get(axis) in IDENTITIES]
    attrs: dict[str, Any] = {"keep": not fills, "identity": IDENTITIES[fills[-1]] if fills else 0}
    averaged = [source.mesh.parts(axis for axis in old if kinds[axis] == "avg") for kinds in (new, old)]
    if (scale := Fraction(*averaged)) != 1:
        attrs["scale"] = scale.as_integer_ratio()
    if source.dims != target.dims:
        attrs |= _window(source, target, tensor, rank)
    return LocalStep("prim.term", attrs)
