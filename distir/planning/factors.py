"""The ways to split one op over a mesh."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from distir.layout import Layout, Mesh
from distir.layout.layout import shared_layout

Role = tuple[int, ...]
Split = tuple[Role, ...]
"""The mesh axes given to each factor, outermost first, and then to each reduction let through."""


class Compound(NamedTuple):
    """A dimension that is several factors, major to minor.

    A layout can say a split of one of them only where those before it are cut into single elements.
    """

    tensor: int
    """Counts the operands, and then the results."""
    dim: int
    factors: tuple[int, ...]
    sizes: tuple[int, ...]
    """The size of each factor but the last."""

    def allows(self, mesh: Mesh, split: Split) -> bool:
        return all(
            not split[minor] or mesh.parts(split[major]) == size
            for major, minor, size in zip(self.factors, self.factors[1:], self.sizes)
        )


class Factors(NamedTuple):
    """An op as the search sees it: for each dimension of each tensor its major factor's index, or -1."""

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
    compounds: tuple[Compound, ...] = ()

    def of_dim(self, tensor: int, dim: int) -> tuple[int, ...]:
        """The factors of a dimension, major to minor. `tensor` counts the operands, and then the results."""
        for compound in self.compounds:
            if compound.tensor == tensor and compound.dim == dim:
                return compound.factors
        major = (self.operands + self.results)[tensor][dim]
        return (major,) if major >= 0 else ()

    def of_tensor(self, tensor: int) -> tuple[int, ...]:
        """All factors of a tensor, among which may be -1."""
        count = len(self.operands)
        found = self.operands[tensor] if tensor < count else self.results[tensor - count]
        for compound in self.compounds:
            if compound.tensor == tensor:
                found += compound.factors[1:]
        return found

    @property
    def unsplit(self) -> Split:
        return ((),) * (len(self.sizes) + len(self.linear))

    def allows(self, mesh: Mesh, split: Split) -> bool:
        if any(unit % mesh.parts(axes) for unit, axes in zip(self.units, split) if unit and axes):
            return False
        if self.compounds and not all(compound.allows(mesh, split) for compound in self.compounds):
            return False
        # Reductions of different kinds do not commute, so no tensor gets two.
        kinds = {kind for (kind, _), axes in zip(self.linear, split[len(self.sizes) :]) if axes}
        for factor, kind in enumerate(self.reductions):
            if kind and split[factor] and any(factor not in dims for dims in self.computed()):
                kinds.add(kind)
        return len(kinds) < 2 and not (self.is_expanded(split) and any(split[len(self.sizes) :]))

    def computed(self) -> Iterator[tuple[int, ...]]:
        """The factors of each result that is no by-product."""
        first = len(self.operands)
        return (self.of_tensor(first + at) for at in range(len(self.results)) if at not in self.by_products)

    def is_expanded(self, split: Split) -> bool:
        return any(map(split.__getitem__, self.expanded))

    def splits(
        self, mesh: Mesh, base: Split, axes: Sequence[int], reorder: bool, roles: Sequence[int] | None = None
    ) -> list[Split]:
        """Every allowed split that differs from `base` only in the roles that it gives `axes`.

        Axes on one factor nest in mesh order where they can; `reorder` tries the other orders too. `roles`
        limits what an axis may be given to.
        """
        found = [tuple(tuple(axis for axis in role if axis not in axes) for role in base)]
        for axis in axes:
            for split in list(found):
                for at in range(len(split)) if roles is None else roles:
                    role = split[at]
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

        def reduced(kept: tuple[int, ...]) -> list[tuple[int, str]]:
            return [
                (axis, kind)
                for factor, kind in enumerate(self.reductions)
                if kind and factor not in kept
                for axis in split[factor]
            ]

        def layout(tensor: int, dims: tuple[int, ...], pending: list[tuple[int, str]]) -> Layout:
            cuts = [split[f] if f >= 0 else () for f in dims]
            for compound in self.compounds:
                if compound.tensor == tensor:
                    cuts[compound.dim] = tuple(axis for f in compound.factors for axis in split[f])
            return shared_layout(mesh, tuple(cuts), tuple(sorted(pending)))

        operands, first = [], len(self.operands)
        for at, dims in enumerate(self.operands):
            pending = [(axis, kind) for (kind, members), axes in passed if at in members for axis in axes]
            if at in self.addends:
                pending += reduced(self.of_tensor(at) + self.of_tensor(first))
            operands.append(layout(at, dims, pending))
        through = [(axis, kind) for (kind, _), axes in passed for axis in axes]
        results = [
            layout(at, dims, [] if at - first in self.by_products else through + reduced(self.of_tensor(at)))
            for at, dims in enumerate(self.results, first)
        ]
        return operands, results

    def widened(self, mesh: Mesh, split: Split, at: int, axes: Role) -> Split:
        """`split` with `axes` in the role `at`, if both are free and that is allowed; else `split` itself."""
        if split[at] or any(axis in role for role in split for axis in axes):
            return split
        wider = (*split[:at], axes, *split[at + 1 :])
        return wider if self.allows(mesh, wider) else split

    def shares(self, mesh: Mesh, tensor: int, dim: int, axes: Role) -> list[tuple[int, Role]]:
        """The factors that `axes` split when they split a dimension, each with its share of them."""
        found = []
        for compound in self.compounds:
            if compound.tensor == tensor and compound.dim == dim:
                for factor, size in zip(compound.factors, compound.sizes):
                    count = next((n for n in range(len(axes)) if mesh.parts(axes[:n]) == size), len(axes))
                    found.append((factor, axes[:count]))
                    axes = axes[count:]
        found += [(factor, axes) for factor in self.of_dim(tensor, dim)[-1:]]
        return [(factor, share) for factor, share in found if share]

    def follow(self, mesh: Mesh, given: Sequence[Layout | None]) -> Split:
        """The split that keeps as much of the operands' layouts as it can, earlier operands first."""
        split = self.unsplit
        here = [layout if layout and layout.mesh == mesh else None for layout in given]
        for tensor, (dims, layout) in enumerate(zip(self.operands + self.results, here)):
            for dim, axes in enumerate(layout.essential.dims[: len(dims)] if layout else ()):
                for factor, share in self.shares(mesh, tensor, dim, axes) if axes else ():
                    split = self.widened(mesh, split, factor, share)
        for at, (kind, members) in enumerate(self.linear, len(self.sizes)):
            pending = [layout.pending if (layout := here[member]) else () for member in members]
            shared = [axis for axis in range(mesh.ndim) if all((axis, kind) in each for each in pending)]
            split = self.widened(mesh, split, at, tuple(shared))
        return split
