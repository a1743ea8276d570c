"""What each kind of step can do, so that one which does not lead from its source to its target is refused."""

from collections.abc import Callable
from functools import lru_cache
from itertools import groupby

import numpy as np

from distir.layout import DYNAMIC, Layout, Shape, Tensor
from distir.limits import CACHE_SIZE
from distir.planning import cuts as bits
from distir.planning.exchange import Exchange
from distir.planning.moves import further_cuts, positions_in
from distir.planning.pending import commute, refusal, terms
from distir.planning.routes import is_empty, spreads
from distir.planning.step import GROUP_KINDS, KINDS, Step


def _term_layout(layout: Layout) -> Layout:
    """A layout whose boxes number the terms of what is pending."""
    return Layout(layout.mesh, (tuple(axis for axis, _ in layout.pending),))


def _reductions(layout: Layout) -> list[tuple[str, int]]:
    """The pending reductions in order, each with its number of terms."""
    runs = groupby(layout.pending, lambda entry: entry[1])
    return [(kind, layout.mesh.parts(axis for axis, _ in run)) for kind, run in runs]


def pair_off(shape: Shape, source: Layout, target: Layout) -> bool:
    """Whether ranks at the same position in the two meshes hold the same data."""
    count = (source.mesh.size,)
    return np.array_equal(source.boxes(shape), target.boxes(shape)) and np.array_equal(
        _term_layout(source).boxes(count), _term_layout(target).boxes(count)
    )


def same_boxes(shape: Shape, source: Layout, target: Layout) -> bool:
    """Whether every rank of the target has just its box already, for any dynamic sizes."""
    places = positions_in(source.mesh, target.mesh)
    dynamic = [(old, new) for n, old, new in zip(shape, source.dims, target.dims) if n == DYNAMIC]
    if places.min() < 0 or any(
        further_cuts(source.mesh, old, target.mesh, new) != () for old, new in dynamic
    ):
        return False
    known = tuple(max(n, 0) for n in shape)
    return source.local_shape(known) == target.local_shape(known) and all(
        np.array_equal(old[places], new) for old, new in zip(source.boxes(known), target.boxes(known))
    )


def _keeps_pending(step: Step) -> bool:
    return _reductions(step.source) == _reductions(step.target)


def _needs_no_data(step: Step, tensor: Tensor) -> bool:
    """Whether every rank of the target holds all of its box already, in the right term."""
    _, source, target = step
    for n, old, new in zip(tensor.shape, source.dims, target.dims):
        if n == DYNAMIC and further_cuts(source.mesh, old, target.mesh, new) is None:
            return False
    # No rank may be left without an element of a dynamic dimension, which would hide what it lacks.
    roomy = tuple(
        target.mesh.parts(axes) if n == DYNAMIC else n for n, axes in zip(tensor.shape, target.dims)
    )
    return _keeps_pending(step) and not Exchange(source, target).received(roomy).any()


def _relabels(step: Step, tensor: Tensor) -> bool:
    return same_boxes(tensor.shape, step.source, step.target) and _needs_no_data(step, tensor)


def _slices(step: Step, tensor: Tensor) -> bool:
    return is_empty(tensor) or _needs_no_data(step, tensor)


def _makes_terms(step: Step, tensor: Tensor) -> bool:
    _, source, target = step
    if source.mesh != target.mesh:
        return spreads(tensor, source, target)
    shape, may_pad = source.mesh.shape, DYNAMIC not in tensor.shape
    change = terms(source.pending, target.pending, shape, shape, tensor.dtype, may_pad)
    is_padded = not bits.mask_of(step.removed) & ~change.padded
    return (
        not (change.reduced or step.added or refusal(source.pending, target.pending, tensor.dtype))
        and is_padded
    )


def _reduces(step: Step, tensor: Tensor) -> bool:
    """Whether one reduction is carried out, and in its turn: the last pending axis comes first."""
    reduced, pending = step.reduced, step.source.pending
    if len(set(reduced.values())) != 1 or step.removed:
        return False
    later = {kind for axis, kind in pending if axis >= min(reduced)}
    is_last = all(axis in reduced for axis, _ in pending if axis >= min(reduced))
    rest = tuple(entry for entry in pending if entry[0] not in reduced)
    return step.target.pending == rest and (is_last or commute(later, tensor.dtype))


def _all_reduces(step: Step, tensor: Tensor) -> bool:
    return _reduces(step, tensor) and not step.added


def _reduce_scatters(step: Step, tensor: Tensor) -> bool:
    return _reduces(step, tensor) and step.reduced.keys() <= step.added.keys()


def _all_gathers(step: Step, _: Tensor) -> bool:
    return step.source.pending == step.target.pending and bool(step.removed) and not step.added


def _transposes(step: Step, _: Tensor) -> bool:
    return step.source.pending == step.target.pending and bool(step.added) and step.moves_cuts


def _broadcasts(step: Step, tensor: Tensor) -> bool:
    _, source, target = step
    is_root = source.mesh.size == 1 and source.mesh.ids[0] in target.mesh
    return is_root and target.is_replicated and DYNAMIC not in tensor.shape


def _sends(step: Step, tensor: Tensor) -> bool:
    _, source, target = step
    is_apart = positions_in(source.mesh, target.mesh).max() < 0
    return (
        bool(is_apart)
        and DYNAMIC not in tensor.shape
        and _keeps_pending(step)
        and pair_off(tensor.shape, source, target)
    )


_RULES: dict[str, tuple[Callable[[Step, Tensor], bool], str]] = {
    "relabel": (_relabels, "leaves every rank with the data that it has"),
    "slice": (_slices, "leaves every rank with a part of what it has"),
    "partial": (_makes_terms, "only makes reductions pending"),
    "all_reduce": (_all_reduces, "carries out one pending reduction, and changes no split"),
    "reduce_scatter": (_reduce_scatters, "carries out one pending reduction, and splits along its axes"),
    "all_gather": (_all_gathers, "only undoes the innermost splits of dimensions"),
    "all_to_all": (_transposes, "only moves the innermost splits to other dimensions"),
    "broadcast": (_broadcasts, "replicates a static shape from one rank of the target mesh"),
    "send": (_sends, "moves each shard of a static shape, as it is, to a mesh of other ranks"),
    "exchange": (lambda step, _: _keeps_pending(step), "moves data, and leaves pending what was pending"),
}
"""For each kind, the test that its steps pass, and that test in words."""


@lru_cache(CACHE_SIZE)
def step_fault(step: Step, tensor: Tensor) -> str | None:
    """Why a step does not take a tensor from its source to its target, if it does not."""
    kind, source, target = step
    if kind not in KINDS:
        return f"the kind must be one of {', '.join(KINDS)}, not {kind!r:.40}"
    passes, meaning = _RULES[kind]
    if kind in GROUP_KINDS and source.mesh != target.mesh:
        return f"{kind} stays on one mesh"
    if not passes(Step(kind, source.essential, target.essential), tensor):
        return f"{kind} does not lead from [{source}] to [{target}]: it {meaning}"
    return None
