"""The planner that takes a tensor from any layout to any other."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from distir.errors import LayoutError
from distir.layout import DYNAMIC, Layout, Shape, Tensor
from distir.layout.spelling import LayoutLike, names_mesh, parse_layout
from distir.layout.tensor import as_tensor
from distir.planning import cuts as bits
from distir.planning.arguments import CostLike, as_cost
from distir.planning.cost import CostModel
from distir.planning.cuts import Bits, Floats
from distir.planning.moves import positions_in
from distir.planning.pending import refusal
from distir.planning.routes import Routes, cheapest, is_empty, priced_routes, spreads
from distir.planning.step import LOCAL_KINDS, Step
from distir.planning.step_rules import pair_off, same_boxes

__all__ = ["ReshardPlan", "Step", "plan_between", "plan_reshard", "reshard_seconds"]

_DEFAULT_COST = CostModel()
_TIE = 1 + 1e-12


class ReshardPlan(NamedTuple):
    """Steps that lead from one layout to another, and the sum of their times on their busiest ranks."""

    steps: tuple[Step, ...]
    seconds: float

    @property
    def collectives(self) -> int:
        return sum(step.kind not in LOCAL_KINDS for step in self.steps)


def plan_reshard(
    tensor: Tensor | Sequence[int], source: LayoutLike, target: LayoutLike, cost: CostLike = None
) -> ReshardPlan:
    """The cheapest plan found. With nothing pending, each rank receives just what it lacks, in one step,
    unless a cluster makes two levels quicker.

    A layout that names no mesh is on that of the other.
    """
    tensor, cost = as_tensor(tensor), as_cost(cost)
    if not (isinstance(source, Layout) and isinstance(target, Layout)):
        mesh = parse_layout(source if names_mesh(source) else target, None, tensor.ndim).mesh
        source, target = parse_layout(source, mesh, tensor.ndim), parse_layout(target, mesh, tensor.ndim)
    return plan_between(tensor, source, target, cost)


def plan_between(tensor: Tensor, source: Layout, target: Layout, cost: CostModel) -> ReshardPlan:
    """`plan_reshard` for arguments that need no checks."""
    # Meshes that differ only in their names are equal, but the steps must keep the names.
    return _plan(tensor.shape, tensor.dtype, source, target, cost, source.mesh.names, target.mesh.names)


def reshard_seconds(
    tensor: Tensor,
    sources: Sequence[Layout],
    targets: Sequence[Layout],
    cost: CostModel = _DEFAULT_COST,
    fused: float = 1,
) -> Floats:
    """`plan_reshard(...).seconds` for each pair, or infinity where it refuses. Each list is on one mesh.

    Where `fused` tensors travel together, each pays that share of the latency.
    """
    if not sources or not targets:
        return np.zeros((len(sources), len(targets)))
    seconds = cheapest(tensor, sources, targets, cost, fused)
    if cost.topology is not None and sources[0].mesh == targets[0].mesh:
        olds = {
            at: _refined(tensor.shape, old, cost) for at, old in enumerate(sources) if not old.is_replicated
        }
        news = {at: _refined(tensor.shape, new, cost) for at, new in enumerate(targets)}
        rows, columns = ({at: fine for at, fine in found.items() if fine} for found in (olds, news))
        if rows and columns:
            block = np.ix_(list(rows), list(columns))
            staged = cheapest(tensor, list(rows.values()), list(columns.values()), cost, fused)
            seconds[block] = np.minimum(seconds[block], staged)
    return seconds


@lru_cache(maxsize=1 << 14)
def _plan(
    shape: Shape, dtype: str, source: Layout, target: Layout, cost: CostModel, *_names: object
) -> ReshardPlan:
    tensor = Tensor(shape, dtype)
    if not len(shape) == len(source.dims) == len(target.dims):
        raise LayoutError(
            f"layouts of {len(source.dims)} and {len(target.dims)} dimensions do not fit {tensor}"
        )
    if reason := refusal(source.essential.pending, target.essential.pending, dtype):
        raise LayoutError(reason)
    if source == target:
        return ReshardPlan((), 0.0)
    if is_empty(tensor):
        return ReshardPlan((Step("slice", source, target),), 0.0)
    stops, seconds = _best(tensor, source.essential, target.essential, cost)
    if seconds and spreads(tensor, source, target):
        return ReshardPlan((Step("partial", source, target),), 0.0)
    if cost.topology is not None and not source.is_replicated and source.mesh == target.mesh:
        old, new = _refined(shape, source, cost), _refined(shape, target, cost)
        if old and new and (staged := _best(tensor, old.essential, new.essential, cost))[1] * _TIE < seconds:
            stops, seconds = [("relabel", old), *staged[0], ("relabel", target)], staged[1]
    kinds, layouts = zip(*stops) if stops else (("relabel",), ())
    return ReshardPlan(tuple(map(Step, kinds, (source, *layouts), (*layouts[:-1], target))), seconds)


@lru_cache(maxsize=1 << 14)
def _refined(shape: Shape, layout: Layout, cost: CostModel) -> Layout | None:
    """The same boxes on a mesh none of whose axes mixes fast and slow links, if there is one."""
    refinement = None if cost.topology is None else cost.topology.refine(layout.mesh)
    if refinement is None:
        return None
    mesh, finer = refinement
    dims = tuple(tuple(new for axis in axes for new in finer[axis]) for axes in layout.dims)
    if any(len(new) > len(old) and n % mesh.parts(new) for n, old, new in zip(shape, layout.dims, dims)):
        return None  # nested chunks equal flat ones only where they are even, which DYNAMIC never is
    return Layout(mesh, dims, tuple((new, kind) for axis, kind in layout.pending for new in finer[axis]))


_Stop = tuple[str, Layout]
"""A kind of step and the layout that it leaves."""


def _best(tensor: Tensor, source: Layout, target: Layout, cost: CostModel) -> tuple[list[_Stop], float]:
    routes, seconds = priced_routes(tensor, [source], [target], cost)
    least = float(seconds.min())
    path, row = divmod(int(np.argmax(seconds <= least * _TIE)), seconds.shape[1])
    stops, layout = [], source
    for kind, after in _stops(tensor, source, target, routes, path, row):
        if after != layout:
            stops.append((kind, after))
            layout = after
    return stops, least


def _dims(cuts: Bits) -> tuple[tuple[int, ...], ...]:
    return tuple(map(bits.decode, cuts.ravel().tolist()))


def _stops(
    tensor: Tensor, layout: Layout, target: Layout, routes: Routes, path: int, row: int
) -> Iterator[_Stop]:
    for scatters, axes, cuts in routes.stages:
        pending = tuple((axis, kind) for axis, kind in layout.pending if not axes.item(row) >> axis & 1)
        reduced = Layout(layout.mesh, _dims(cuts[:, row]), pending)
        yield "slice", _sliced_towards(layout, reduced)
        yield "reduce_scatter" if scatters.item(row) else "all_reduce", reduced
        layout = reduced
    kept = routes.landing.kept
    pending = _carried(layout, bits.axes_of(kept.item(row)))
    for cuts, travels in routes.paths[path]:
        landing = Layout(target.mesh, _dims(np.broadcast_to(cuts, (len(cuts), *kept.shape))[:, row]), pending)
        if travels.item(row):
            yield from _move(tensor.shape, layout, landing)
        elif landing != layout:
            yield "relabel" if same_boxes(tensor.shape, layout, landing) else "slice", landing
        layout = landing
    yield "partial", target


def _carried(layout: Layout, axes: tuple[int, ...]) -> tuple[tuple[int, str], ...]:
    """What is pending in `layout`, on the corresponding axes of the mesh that it moves to."""
    kinds = [kind for _, kind in layout.pending]
    return tuple(zip(axes, kinds * len(axes) if len(set(kinds)) == 1 else kinds))


def _sliced_towards(source: Layout, target: Layout) -> Layout:
    """`source` after the target's next cuts along axes on which it is replicated."""
    idle = np.array([bits.mask_of(source.idle_axes)], np.uint64)
    old, new = (np.array(bits.cuts_of(layout), np.uint64) for layout in (source, target))
    return Layout(source.mesh, _dims(bits.follow(old, new, idle)), source.pending)


def _move(shape: Shape, source: Layout, target: Layout) -> Iterator[_Stop]:
    """A standard collective where one moves no more than a direct exchange."""
    static = DYNAMIC not in shape
    if source.mesh != target.mesh:
        arriving = positions_in(source.mesh, target.mesh) < 0
        if static and source.mesh.size == 1 and not arriving.all() and target.is_replicated:
            yield "broadcast", target
        else:
            yield (
                "send" if static and arriving.all() and pair_off(shape, source, target) else "exchange",
                target,
            )
        return
    sliced = _sliced_towards(source, target)
    step = Step("exchange", sliced, target)
    added = step.added
    if not added or (static and step.moves_cuts):
        yield "slice", sliced
        yield "all_to_all" if added else "all_gather", target
    else:
        yield "exchange", target
