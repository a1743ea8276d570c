"""One primitive change of layout, and what follows from its two ends."""

from collections.abc import Hashable
from typing import NamedTuple

from distir.layout import Layout, Tensor

LOCAL_KINDS = ("relabel", "slice", "partial")
GROUP_KINDS = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all")
KINDS = (*LOCAL_KINDS, *GROUP_KINDS, "broadcast", "send", "exchange")


def common_prefix(old: tuple[int, ...], new: tuple[int, ...]) -> int:
    """How many leading axes two lists share."""
    return next((at for at, (a, b) in enumerate(zip(old, new)) if a != b), min(len(old), len(new)))


def _extra(short: Layout, long: Layout) -> dict[int, int]:
    return {
        axis: dim
        for dim, (old, new) in enumerate(zip(short.essential.dims, long.essential.dims))
        for axis in new[common_prefix(old, new) :]
    }


class Step(NamedTuple):
    """`kind` is one of `KINDS`. The properties are for steps on one mesh, and leave out axes of size 1."""

    kind: str
    source: Layout
    target: Layout

    @property
    def added(self) -> dict[int, int]:
        """The axes that cut anew, outer ones first, and the dimension that each cuts."""
        return _extra(self.source, self.target)

    @property
    def removed(self) -> dict[int, int]:
        """The axes whose cuts are undone, likewise."""
        return _extra(self.target, self.source)

    @property
    def reduced(self) -> dict[int, str]:
        """The axes that stop being pending, and their reductions."""
        still = dict(self.target.pending)
        return {axis: kind for axis, kind in self.source.essential.pending if axis not in still}

    @property
    def group_axes(self) -> tuple[int, ...]:
        """For one of `GROUP_KINDS`, the axes that a group spans, the first outermost."""
        reduced = self.reduced
        if self.kind == "reduce_scatter":
            return tuple(axis for axis in self.added if axis in reduced)
        return tuple(reduced or self.removed)

    @property
    def moves_cuts(self) -> bool:
        """Whether the same axes, in the same order, leave some dimensions and cut others."""
        added, removed = self.added, self.removed
        return list(added) == list(removed) and not {*added.values()} & {*removed.values()}


def fusion_key(step: Step, tensor: Tensor) -> Hashable | None:
    """Steps with equal keys can travel as one collective."""
    if step.kind not in GROUP_KINDS:
        return None
    reductions = tuple(step.reduced.values())
    return step.kind, step.source.mesh, step.group_axes, tuple(step.added), reductions, tensor.dtype
