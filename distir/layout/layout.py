"""How a tensor lies on a mesh."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING

from distir.arguments import as_integer, as_integers, as_tuple, unexpected
from distir.errors import LayoutError
from distir.layout.mesh import Mesh, MeshLike, as_mesh
from distir.layout.placement import REDUCTIONS, Partial, Placement, Replicate, Shard
from distir.layout.tensor import DYNAMIC, Shape, as_ndim
from distir.limits import CACHE_SIZE, MAX_MESH_AXES

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Box = tuple[tuple[int, int], ...]
"""A start and a stop for each dimension."""
_PENDING = [(axis, reduction) for reduction in REDUCTIONS for axis in range(MAX_MESH_AXES)]


def chunk(start: int, stop: int, parts: int, index: int) -> tuple[int, int]:
    """Chunk `index` of a range cut into pieces of ceil(n / parts). Late chunks may be short or empty."""
    step = -((start - stop) // parts)
    return min(start + index * step, stop), min(start + (index + 1) * step, stop)


@dataclass(frozen=True, slots=True)
class Layout:
    """For each dimension the mesh axes that split it, outermost first, and the pending reductions.

    `pending` pairs a mesh axis with its reduction, in axis order. The tensor's value is had by
    reducing along the last pending axis first.
    """

    mesh: Mesh
    dims: tuple[tuple[int, ...], ...]
    pending: tuple[tuple[int, str], ...] = ()
    _hash: int = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not self._is_exact():
            self._convert()
        used = [axis for axes in self.dims for axis in axes]
        if self.pending:
            used += [axis for axis, _ in self.pending]
            object.__setattr__(self, "pending", tuple(sorted(self.pending)))
        if used and (min(used) < 0 or max(used) >= self.mesh.ndim):
            raise LayoutError(f"mesh axes {used} are not all on a mesh of {self.mesh.ndim} axes")
        if len(set(used)) != len(used):
            raise LayoutError(f"a mesh axis is used twice among {used}")
        object.__setattr__(self, "_hash", hash((self.mesh, self.dims, self.pending)))

    def _is_exact(self) -> bool:
        """Whether the fields have just their declared types, as those of the passes' many layouts do."""
        if not isinstance(self.mesh, Mesh) or type(self.dims) is not tuple or type(self.pending) is not tuple:
            return False
        for axes in self.dims:
            if type(axes) is not tuple or (axes and set(map(type, axes)) != {int}):
                return False
        return all(type(entry) is tuple and entry in _PENDING for entry in self.pending)

    def _convert(self) -> None:
        wanted = "the mesh axes of each dimension, such as [[0], []]; distir.parse_layout takes placements"
        dims = [as_integers(axes, wanted, LayoutError) for axes in as_tuple(self.dims, wanted, LayoutError)]
        wanted, pending = "pairs of a mesh axis and its reduction", []
        for entry in as_tuple(self.pending, wanted, LayoutError):
            if len(pair := as_tuple(entry, wanted, LayoutError)) != 2:
                raise unexpected(wanted, entry, LayoutError)
            pending.append((as_integer(pair[0], wanted, LayoutError), Partial(pair[1]).reduction))
        for name, value in ("mesh", as_mesh(self.mesh)), ("dims", tuple(dims)), ("pending", tuple(pending)):
            object.__setattr__(self, name, value)

    def __hash__(self) -> int:
        return self._hash

    @classmethod
    def replicated(cls, mesh: Mesh, ndim: int) -> "Layout":
        return shared_layout(as_mesh(mesh), ((),) * as_ndim(ndim))

    @classmethod
    def from_placements(cls, mesh: MeshLike, placements: Sequence[Placement], ndim: int) -> "Layout":
        """The layout with a placement on each mesh axis. Axes that split one dimension nest in mesh order."""
        mesh, ndim = as_mesh(mesh), as_ndim(ndim)
        if not isinstance(placements, list | tuple) or not all(isinstance(p, Placement) for p in placements):
            from distir.layout.spelling import parse_layout

            return parse_layout(placements, mesh, ndim)
        if len(placements) != mesh.ndim:
            raise LayoutError(
                f"{len(placements)} placements for a mesh of {mesh.ndim} axes: give one an axis"
            )
        dims: list[tuple[int, ...]] = [()] * ndim
        for axis, placement in enumerate(placements):
            if isinstance(placement, Shard):
                if not -ndim <= placement.dim < ndim:
                    raise LayoutError(f"cannot split dimension {placement.dim} of a tensor that has {ndim}")
                dims[placement.dim] += (axis,)
        pending = tuple((axis, p.reduction) for axis, p in enumerate(placements) if isinstance(p, Partial))
        return cls(mesh, tuple(dims), pending)

    @property
    def placements(self) -> tuple[Placement, ...]:
        placed: dict[int, Placement] = {axis: Partial(reduction) for axis, reduction in self.pending}
        placed |= {axis: Shard(dim) for dim, axes in enumerate(self.dims) for axis in axes}
        return tuple(placed.get(axis, Replicate()) for axis in range(self.mesh.ndim))

    @property
    def in_mesh_order(self) -> bool:
        """Whether `placements` says everything."""
        return all(list(axes) == sorted(axes) for axes in self.dims)

    @property
    def is_replicated(self) -> bool:
        return not self.pending and not any(self.dims)

    @property
    def idle_axes(self) -> tuple[int, ...]:
        """The mesh axes along which ranks hold replicas."""
        busy = {axis for axes in self.dims for axis in axes}.union(axis for axis, _ in self.pending)
        return tuple(axis for axis in range(self.mesh.ndim) if axis not in busy)

    @property
    def essential(self) -> "Layout":
        """The same data on every rank, said without the mesh axes of size 1."""
        sizes = self.mesh.shape
        if 1 not in sizes:
            return self
        dims = tuple(tuple(axis for axis in axes if sizes[axis] > 1) for axes in self.dims)
        return Layout(self.mesh, dims, tuple(entry for entry in self.pending if sizes[entry[0]] > 1))

    def is_even(self, shape: Shape) -> bool:
        """Whether every rank's static local shape is the same."""
        return all(n == DYNAMIC or n % self.mesh.parts(axes) == 0 for n, axes in zip(shape, self.dims))

    def box(self, shape: Shape, rank: int) -> Box:
        """The part of a tensor of known shape that `rank` holds."""
        coordinate, box = self.mesh.coordinate(rank), []
        for n, axes in zip(shape, self.dims):
            span = (0, n)
            for axis in axes:
                span = chunk(*span, self.mesh.shape[axis], coordinate[axis])
            box.append(span)
        return tuple(box)

    def boxes(self, shape: Shape) -> "tuple[NDArray[np.int64], NDArray[np.int64]]":
        """Every rank's starts and stops: a row for each of `mesh.ids`, a column for each dimension."""
        import numpy as np

        starts = np.zeros((self.mesh.size, len(shape)), np.int64)
        stops = starts + np.array(shape, np.int64)
        for dim, axes in enumerate(self.dims):
            start, stop = starts[:, dim], stops[:, dim]
            for axis in axes:
                step = -((start - stop) // self.mesh.shape[axis])
                start[:] = np.minimum(start + self.mesh.coordinates[axis] * step, stop)
                stop[:] = np.minimum(start + step, stop)
        return starts, stops

    def sizes(self, shape: Shape) -> "NDArray[np.int64]":
        """How many elements each of `mesh.ids` holds."""
        starts, stops = self.boxes(shape)
        sizes: NDArray[np.int64] = (stops - starts).prod(axis=1)
        return sizes

    def local_shape(self, shape: Shape, rank: int | None = None) -> Shape:
        """The shape that `rank` holds; by default the first rank's, which is the largest."""
        if rank is None:
            extents = [-(-n // self.mesh.parts(axes)) for n, axes in zip(shape, self.dims)]
        else:
            extents = [stop - start for start, stop in self.box(shape, rank)]
        return tuple(DYNAMIC if n == DYNAMIC else extent for n, extent in zip(shape, extents))

    def _repr_html_(self) -> str:
        from distir.layout.drawing import layout_svg

        return layout_svg(self)

    def __str__(self) -> str:
        """TVM's spelling. `S[0]@1` marks the axis that cuts second, where that is not mesh order."""
        words = [str(placement) for placement in self.placements]
        for axes in self.dims:
            if list(axes) != sorted(axes):
                for turn, axis in enumerate(axes):
                    words[axis] += f"@{turn}"
        return ", ".join(words)


def shared_layout(
    mesh: Mesh, dims: tuple[tuple[int, ...], ...], pending: tuple[tuple[int, str], ...] = ()
) -> Layout:
    """A layout that is one object with its equals, and so is quick to make and to compare."""
    return _shared_layout(mesh, dims, pending, mesh.names)


@lru_cache(CACHE_SIZE)
def _shared_layout(
    mesh: Mesh, dims: tuple[tuple[int, ...], ...], pending: tuple[tuple[int, str], ...], names: object
) -> Layout:
    return Layout(mesh, dims, pending)
