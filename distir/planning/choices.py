"""What the search can choose for one op or one value, and at what cost."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from distir.layout import Layout, Mesh, Shape, Tensor
from distir.layout.tensor import nominal
from distir.planning.cost import CostModel
from distir.planning.factors import Factors, Split


@dataclass(frozen=True, eq=False)
class Side:
    """One tensor's layout under each option: option i has `layouts[index[i]]`. Equal sides are one object."""

    layouts: tuple[Layout, ...]
    index: NDArray[np.intp]

    def __getitem__(self, option: int) -> Layout:
        return self.layouts[int(self.index[option])]


@lru_cache(maxsize=1 << 14)
def _side(each: tuple[Layout, ...], names: object) -> Side:
    places = {layout: at for at, layout in enumerate(dict.fromkeys(each))}
    return Side(tuple(places), np.array([places[layout] for layout in each], np.intp))


def _sides(rows: Sequence[Sequence[Layout]]) -> list[Side]:
    return [_side(each, each[0].mesh.names) for each in zip(*rows)]


@dataclass(frozen=True, eq=False)
class SplitTable:
    """A set of options, apart from the sizes of the tensors."""

    splits: list[Split]
    operands: list[Side]
    results: list[Side]
    reordered: NDArray[np.bool_]
    """Which options nest axes against the mesh's order."""


@lru_cache(maxsize=1 << 16)
def _layouts(outline: Factors, mesh: Mesh, names: object, split: Split) -> tuple[list[Layout], list[Layout]]:
    return outline.layouts(mesh, split)


def _within(mesh: Mesh, split: Split, most: tuple[int, ...]) -> bool:
    return all(mesh.parts(role) <= limit for role, limit in zip(split, most))


def _in_mesh_order(split: Split) -> bool:
    return all(list(role) == sorted(role) for role in split)


_follow = lru_cache(maxsize=1 << 16)(Factors.follow)


@lru_cache(maxsize=1 << 12)
def _menu(
    outline: Factors, mesh: Mesh, names: object, base: Split, axes: tuple[int, ...], most: tuple[int, ...],
    roles: tuple[int, ...],
) -> SplitTable:  # fmt: skip
    # Trying every nesting order of three axes at once doubles each side of every table.
    splits = outline.splits(mesh, base, axes, reorder=len(axes) <= 2, roles=roles)
    splits = [split for split in splits if split == base or _within(mesh, split, most)]
    operands, results = zip(*(_layouts(outline, mesh, names, split) for split in splits))
    reordered = np.array([not _in_mesh_order(split) for split in splits])
    return SplitTable(splits, _sides(operands), _sides(results), reordered)


@dataclass(eq=False)
class Chooser:
    """The options of one kind of op on one mesh. All its uses in a program share this object."""

    factors: Factors
    mesh: Mesh
    tensors: Sequence[Tensor] = ()
    held: Sequence[float] = ()
    """The weight with which each operand and result counts as memory."""
    touched: Sequence[bool] = ()
    """Which operands and results are read or written."""
    expansion: Callable[[Split], tuple[float, float]] | None = None
    """The work and the communication, in seconds, of a split that expands the op."""
    usual: "Chooser | None" = None
    """For an op with dynamic sizes, the same op at its usual sizes, by which it is priced."""
    is_resident: bool = False
    """Whether its last tensor stays in memory throughout, as an input does."""

    def __post_init__(self) -> None:
        factors, mesh = self.factors, self.mesh
        self._extents = [max(n, 1) for n in nominal(factors.sizes)]
        # Many axes offer many ways to leave ranks empty, all slow to price; only one already taken is kept.
        self._most = tuple(min(n, mesh.size) for n in self._extents) if mesh.ndim > 3 else ()
        units = tuple(unit and math.gcd(unit, mesh.size) for unit in factors.units)
        self._outline = factors._replace(sizes=(0,) * len(factors.sizes), units=units, flops=0)
        self._laid_out: dict[Split, tuple[list[Layout], list[Layout]]] = {}

    @classmethod
    def carrying(
        cls, tensor: Tensor, mesh: Mesh, pending: bool, held: float = 0, usual: Tensor | None = None
    ) -> "Chooser":
        """A free choice of layout for one tensor, which is both operand and result."""
        sizes = [n for n in tensor.shape if n != 1]
        order = iter(range(len(sizes)))
        dims = tuple(-1 if n == 1 else next(order) for n in tensor.shape)
        linear = (("sum", frozenset({0})),) if pending else ()
        factors = Factors(tuple(sizes), (0,) * len(sizes), (None,) * len(sizes), (dims,), (dims,), linear)
        return cls(factors, mesh, [usual or tensor], [held])

    def layouts(self, split: Split) -> tuple[list[Layout], list[Layout]]:
        found = self._laid_out.get(split)
        if found is None:
            found = self._laid_out[split] = _layouts(self._outline, self.mesh, self.mesh.names, split)
        return found

    def follow(self, given: tuple[Layout | None, ...]) -> Split:
        return _follow(self._outline, self.mesh, given)

    @property
    def reductions(self) -> set[str]:
        """The reductions that the op can leave pending, or be given, other than by letting them through."""
        return {kind for kind in self.factors.reductions if kind}

    def roles(self, reductions: Collection[str]) -> tuple[int, ...]:
        """What a mesh axis can be given to, in a program that has no pending reductions but these."""
        count, passed = len(self.factors.sizes), enumerate(self.factors.linear, len(self.factors.sizes))
        return (*range(count), *(at for at, (kind, _) in passed if kind in reductions))

    def menu(self, base: Split, axes: Sequence[int], reductions: Collection[str]) -> SplitTable:
        """The options that differ from `base` only along `axes`."""
        axes = tuple(axis for axis in axes if axis < self.mesh.ndim and self.mesh.shape[axis] > 1)
        if (len(axes) <= 2 or _in_mesh_order(base)) and _within(self.mesh, base, self._most):
            base = tuple(tuple(axis for axis in role if axis not in axes) for role in base)
        return _menu(
            self._outline, self.mesh, self.mesh.names, base, axes, self._most, self.roles(reductions)
        )

    def seconds(self, split: Split, cost: CostModel) -> tuple[float, float]:
        """The busiest rank's work under a split, and its communication within the op."""
        if self.usual:
            needs, gives = self.layouts(split)
            return self.usual.seconds(self.usual.follow((*needs, *gives)), cost)
        if self.expansion and self.factors.is_expanded(split):
            return self.expansion(split)
        flops = float(self.factors.flops)
        for n, axes in zip(self._extents, split):
            flops *= -(-n // self.mesh.parts(axes)) / n if axes else 1
        touched = self.local_bytes(split, self.touched) if cost.memory_bandwidth else 0
        return cost.work_seconds(cost.rate(self.mesh), flops, touched), 0.0

    def local_bytes(self, split: Split, weights: Sequence[float]) -> float:
        """The largest shards' bytes, with a weight for each operand and result."""
        needs, gives = self.layouts(split)
        tensors = (self.usual or self).tensors
        return sum(
            weight * shard_bytes(tensor.shape, tensor.dtype, layout)
            for tensor, weight, layout in zip(tensors, weights, needs + gives)
            if weight
        )


@lru_cache(maxsize=1 << 16)
def shard_bytes(shape: Shape, dtype: str, layout: Layout) -> int:
    """The bytes of a tensor's largest shard."""
    return Tensor(layout.local_shape(nominal(shape)), dtype).nbytes


class Bound(Chooser):
    """No choice: the layouts are given."""

    def __init__(self, operands: Sequence[Layout], results: Sequence[Layout]) -> None:
        super().__init__(Factors((), (), (), (), ()), [*operands, *results][0].mesh)
        self._layouts = list(operands), list(results)
        self._menu = SplitTable([()], _sides([operands]), _sides([results]), np.zeros(1, bool))

    def layouts(self, split: Split) -> tuple[list[Layout], list[Layout]]:
        return self._layouts

    @property
    def reductions(self) -> set[str]:
        return {kind for layouts in self._layouts for layout in layouts for _, kind in layout.pending}

    def menu(self, base: Split, axes: Sequence[int], reductions: Collection[str]) -> SplitTable:
        return self._menu
