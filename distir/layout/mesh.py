"""The process mesh. NumPy loads on first use: reading and printing a program need none."""

import math
import operator
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from distir.errors import LayoutError
from distir.limits import MAX_MESH_AXES, MAX_RANKS

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


def _check_shape(shape: Sequence[int]) -> None:
    if not 1 <= len(shape) <= MAX_MESH_AXES:
        raise LayoutError(f"a mesh has 1 to {MAX_MESH_AXES} axes, not {len(shape)}")
    if min(shape) < 1:
        raise LayoutError(f"mesh shape {list(shape)} has an axis with no ranks")
    if math.prod(shape) > MAX_RANKS:
        raise LayoutError(f"a mesh holds at most {MAX_RANKS} ranks, not {math.prod(shape)}")


def _not_ranks(ids: object) -> LayoutError:
    return LayoutError(f"a mesh is a rectangular nest of integer ranks, not {ids!r:.80}")


class Mesh:
    """Ranks arranged in a grid. Equality ignores the axis names; `key` does not."""

    def __init__(self, ids: Any, names: Sequence[str] | None = None) -> None:
        import numpy as np

        try:
            grid = np.asarray(ids)
        except (TypeError, ValueError):
            raise _not_ranks(ids) from None
        self._fill(grid.shape, grid.ravel().tolist(), names)

    def _fill(self, shape: Sequence[int], ids: Sequence[int], names: Sequence[str] | None) -> None:
        try:
            self.ids: tuple[int, ...] = tuple(map(operator.index, ids))
        except TypeError:
            raise _not_ranks(ids) from None
        self.shape: tuple[int, ...] = tuple(map(operator.index, shape))
        self.names = None if names is None else (names,) if isinstance(names, str) else tuple(names)
        _check_shape(self.shape)
        self._positions = {rank: position for position, rank in enumerate(self.ids)}
        if len(self._positions) != len(self.ids):
            twice = next(rank for at, rank in enumerate(self.ids) if self._positions[rank] != at)
            raise LayoutError(f"process id {twice} appears twice in the mesh")
        if min(self.ids) < 0 or max(self.ids) >= 1 << 31:
            raise LayoutError("process ids must be between 0 and 2**31 - 1")
        if self.names is not None and not len(set(self.names)) == len(self.names) == self.ndim:
            raise LayoutError(f"a mesh of {self.ndim} axes needs as many distinct names, not {self.names}")
        self._hash = hash((self.shape, self.ids))

    @classmethod
    def from_shape(
        cls, shape: Sequence[int], ids: Sequence[int] | None = None, names: Sequence[str] | None = None
    ) -> "Mesh":
        """A mesh from its shape and its ids in row-major order, by default 0, 1, 2..."""
        _check_shape(shape)
        size = math.prod(shape)
        if ids is not None and len(ids) != size:
            raise LayoutError(f"mesh shape {list(shape)} needs {size} process ids, not {len(ids)}")
        mesh = cls.__new__(cls)
        mesh._fill(shape, range(size) if ids is None else ids, names)
        return mesh

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return len(self.ids)

    @property
    def key(self) -> tuple["Mesh", tuple[str, ...] | None]:
        """A cache key under which names are not lost."""
        return self, self.names

    @cached_property
    def grid(self) -> "NDArray[np.int64]":
        import numpy as np

        return np.array(self.ids, np.int64).reshape(self.shape)

    @cached_property
    def coordinates(self) -> "NDArray[np.int64]":
        """Row `axis` holds every rank's coordinate on that axis, in the order of `ids`."""
        import numpy as np

        return np.indices(self.shape, np.int64).reshape(self.ndim, -1)

    def contains(self, rank: int) -> bool:
        return rank in self._positions

    __contains__ = contains

    def coordinate(self, rank: int) -> tuple[int, ...]:
        return tuple(self.coordinates[:, self._positions[rank]].tolist())

    def parts(self, axes: Iterable[int]) -> int:
        """How many ranks a group along `axes` has."""
        return math.prod(self.shape[axis] for axis in axes)

    def group(self, rank: int, axes: Sequence[int]) -> tuple[int, ...]:
        """The ranks that differ from `rank` only along `axes`, the first of them outermost."""
        others = [axis for axis in range(self.ndim) if axis not in axes]
        coordinate = self.coordinate(rank)
        members = self.grid.transpose([*others, *axes])[tuple(coordinate[axis] for axis in others)]
        return tuple(members.ravel().tolist())

    def groups(self, axes: Sequence[int]) -> "NDArray[np.int64]":
        """Every group along `axes`, a row for each."""
        others = [axis for axis in range(self.ndim) if axis not in axes]
        return self.grid.transpose([*others, *axes]).reshape(-1, self.parts(axes))

    def axis_name(self, axis: int) -> str:
        return self.names[axis] if self.names else f"d{axis}"

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Mesh) and self.shape == other.shape and self.ids == other.ids
        )

    def __hash__(self) -> int:
        return self._hash

    def _repr_html_(self) -> str:
        from distir.layout.drawing import mesh_svg

        return mesh_svg(self)

    def __repr__(self) -> str:
        return f"Mesh({self.grid.tolist()}{f', names={self.names}' if self.names else ''})"


def enclosing(meshes: Iterable[Mesh]) -> Mesh:
    """A mesh of every rank of `meshes`: one of them if possible."""
    distinct = list(dict.fromkeys(meshes))
    ranks = {rank for mesh in distinct for rank in mesh.ids}
    return next((mesh for mesh in distinct if mesh.size == len(ranks)), None) or Mesh(sorted(ranks))
