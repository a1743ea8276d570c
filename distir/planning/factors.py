"""The ways to split one op over a mesh."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from distir.layout import Layout, Mesh

Role = tuple[int, ...]
Split = tuple[Role, ...]
"""The mesh axes given to each factor, outermost first, and then to each reduction let through."""


class Factors(NamedTuple):
    """An op as the search sees it: for each dimension of each tensor its factor's index, or -1."""

    sizes: tuple[int, ...]
    units: tuple[int, ...]
    """What the number of parts of each factor must divide; 0 where it may be split unevenly."""
    reductions: tuple[str | None, ...]
    operands: tuple[tuple[int, ...], ...]
    results: tuple[tuple[int, ...], ...]
    linear: tuple[tuple[str, frozenset[int]], ...] = ()
    addends: frozenset[int] = frozenset()
    expanded: frozenset[int] = frozenset()
    by_products: frozenset[int] = frozenset()
    flops: int = 0

    @property
    def unsplit(self) -> Split:
        return ((),) * (len(self.sizes) + len(self.linear))

    def allows(self, mesh: Mesh, split: Split) -> bool:
        if any(unit % mesh.parts(axes) for unit, axes in zip(self.units, split)):
            return False
        # Reductions of different kinds do not commute, so no tensor gets two.
        kinds = {kind for (kind, _), axes in zip(self.linear, split[len(self.sizes) :]) if axes}
        for factor, kind in enumerate(self.reductions):
            if split[factor] and any(factor not in dims for dims in self._computed()):
                kinds.add(kind or "")
        if len(kinds - {""}) > 1:
            return False
        return not (self.is_expanded(split) and any(split[len(self.sizes) :]))

    def _computed(self) -> Iterator[tuple[int, ...]]:
        return (dims for at, dims in enumerate(self.results) if at not in self.by_products)

    def is_expanded(self, split: Split) -> bool:
        return any(split[factor] for factor in self.expanded)

    def splits(self, mesh: Mesh, base: Split, axes: Sequence[int], reorder: bool) -> list[Split]:
        """Every allowed split that differs from `base` only in what it does with `axes`.

        Axes on one factor nest in mesh order where they can; `reorder` tries the other orders too.
        """
        found = [tuple(tuple(axis for axis in role if axis not in axes) for role in base)]
        for axis in axes:
            for split in list(found):
                for at, role in enumerate(split):
                    natural = sum(other < axis for other in role)
                    places = range(len(role) + 1) if reorder and at < len(self.sizes) else [natural]
                    found += [
                        (*split[:at], (*role[:place], axis, *role[place:]), *split[at + 1 :])
                        for place in places
                    ]
        return [split for split in dict.fromkeys(itertools.chain(found, [base])) if self.allows(mesh, split)]

    def layouts(self, mesh: Mesh, split: Split) -> tuple[list[Layout], list[Layout]]:
        """The layouts that the op needs of its operands, and those that it gives its results."""
        passed = list(zip(self.linear, split[len(self.sizes) :]))

        def reduced(*tensors: tuple[int, ...]) -> list[tuple[int, str]]:
            return [
                (axis, kind)
                for factor, kind in enumerate(self.reductions)
                if kind and split[factor] and not any(factor in dims for dims in tensors)
                for axis in split[factor]
            ]

        def layout(dims: tuple[int, ...], pending: list[tuple[int, str]]) -> Layout:
            return Layout(mesh, tuple([split[f] if f >= 0 else () for f in dims]), tuple(pending))

        operands = []
        for at, dims in enumerate(self.operands):
            pending = [(axis, kind) for (kind, members), axes in passed if at in members for axis in axes]
            if at in self.addends:
                pending += reduced(dims, self.results[0])
            operands.append(layout(dims, pending))
        through = [(axis, kind) for (kind, _), axes in passed for axis in axes]
        results = [
            layout(dims, [] if at in self.by_products else through + reduced(dims))
            for at, dims in enumerate(self.results)
        ]
        return operands, results

    def widened(self, mesh: Mesh, split: Split, at: int, axes: Role) -> Split:
        """`split` with `axes` in the role `at`, if both are free and that is allowed; else `split` itself."""
        if split[at] or any(axis in role for role in split for axis in axes):
            return split
        wider = (*split[:at], axes, *split[at + 1 :])
        return wider if self.allows(mesh, wider) else split

    def follow(self, mesh: Mesh, given: Sequence[Layout | None]) -> Split:
        """The split that keeps as much of the operands' layouts as it can, earlier operands first."""
        split = self.unsplit
        here = [layout if layout and layout.mesh == mesh else None for layout in given]
        for dims, layout in zip(self.operands + self.results, here):
            for factor, axes in zip(dims, layout.dims if layout else ()):
                if factor >= 0 and axes:
                    split = self.widened(
                        mesh, split, factor, tuple(axis for axis in axes if mesh.shape[axis] > 1)
                    )
        for at, (kind, members) in enumerate(self.linear, len(self.sizes)):
            pending = [layout.pending if (layout := here[member]) else () for member in members]
            shared = [axis for axis in range(mesh.ndim) if all((axis, kind) in each for each in pending)]
            split = self.widened(mesh, split, at, tuple(shared))
        return split
