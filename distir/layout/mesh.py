"""The process mesh. NumPy loads on first use: reading and printing a program need none."""

import json
import math
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from distir.arguments import as_integers, as_name, as_tuple, unexpected
from distir.errors import LayoutError
from distir.limits import MAX_MESH_AXES, MAX_RANKS

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_AXIS = re.compile(r"\s*(?:([^\W\d]\w*)\s*=\s*)?([0-9]{1,9})\s*")
_IDS = re.compile(r"\s*([0-9]{1,10})\s*(?:-\s*([0-9]{1,10})\s*)?")


def _check_shape(shape: Sequence[int]) -> None:
    if not 1 <= len(shape) <= MAX_MESH_AXES:
        raise LayoutError(f"a mesh has 1 to {MAX_MESH_AXES} axes, not {len(shape)}")
    if min(shape) < 1:
        raise LayoutError(f"mesh shape {list(shape)} has an axis with no ranks")
    if math.prod(shape) > MAX_RANKS:
        raise LayoutError(f"a mesh holds at most {MAX_RANKS} ranks, not {math.prod(shape)}")


def _not_ranks(ids: object) -> LayoutError:
    return LayoutError(f"a mesh is text like 'dp=2' or a rectangular nest of integer ranks, not {ids!r:.80}")


def _names(given: Sequence[str]) -> tuple[str, ...]:
    wanted = "a string to name each axis of the mesh"
    names = [given] if isinstance(given, str) else as_tuple(given, wanted, LayoutError)
    return tuple(as_name(name, wanted, LayoutError) for name in names)


class Mesh:
    """Ranks arranged in a grid. Equality ignores the axis names; `key` does not."""

    def __init__(self, ids: Any, names: Sequence[str] | None = None) -> None:
        """`ids` is a nest of ranks, text such as "dp=2,tp=4", sizes by name, or a mesh, Paddle's too."""
        if isinstance(ids, str):
            ids = _parse(ids)
        elif isinstance(ids, Mapping):
            ids = Mesh.from_shape(list(ids.values()), None, list(ids))
        elif hasattr(ids, "process_ids"):
            ids = Mesh.from_shape(ids.shape, ids.process_ids, ids.dim_names)
        if isinstance(ids, Mesh):
            self._fill(ids.shape, ids.ids, ids.names if names is None else names)
            return
        import numpy as np

        try:
            grid = np.asarray(ids)
        except (TypeError, ValueError):
            raise _not_ranks(ids) from None
        if not grid.ndim:
            raise _not_ranks(ids)
        self._fill(grid.shape, grid.ravel().tolist(), names)

    def _fill(self, shape: Sequence[int], ids: Sequence[int], names: Sequence[str] | None) -> None:
        try:
            self.ids: tuple[int, ...] = tuple(map(operator.index, ids))
        except TypeError:
            raise _not_ranks(ids) from None
        self.shape: tuple[int, ...] = tuple(map(operator.index, shape))
        self.names = None if names is None else _names(names)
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
        _check_shape(shape := as_integers(shape, "the sizes of a mesh's axes", LayoutError))
        size, ids = math.prod(shape), None if ids is None else as_tuple(ids, "a list of ranks", LayoutError)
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
        try:
            position = self._positions[rank]
        except (KeyError, TypeError):
            raise unexpected("one of the mesh's ranks", rank, LayoutError) from None
        return tuple(self.coordinates[:, position].tolist())

    def parts(self, axes: Iterable[int]) -> int:
        """How many ranks a group along `axes` has."""
        return math.prod(map(self.shape.__getitem__, axes))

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


MeshLike = Mesh | str | Sequence[Any] | Mapping[str, int]


def as_mesh(given: MeshLike) -> Mesh:
    """A mesh from any of the forms that `Mesh` takes."""
    return given if isinstance(given, Mesh) else Mesh(given)


def enclosing(meshes: Iterable[Mesh]) -> Mesh:
    """A mesh of every rank of `meshes`: one of them if possible."""
    distinct = list(dict.fromkeys(meshes))
    ranks = {rank for mesh in distinct for rank in mesh.ids}
    return next((mesh for mesh in distinct if mesh.size == len(ranks)), None) or Mesh(sorted(ranks))


def _parse(text: str) -> Mesh:
    """Axes, as `dp=2,tp=4` or `2x4`; ids as a nest, `[[0,1],[2,3]]`; or both, `dp=2,tp=2:4-7`."""
    axes_text, colon, ids_text = text.partition(":")
    if not colon and text.lstrip().startswith("["):
        return Mesh(_nest(text))
    axes = [_AXIS.fullmatch(word) for word in re.split(r"," if "=" in axes_text else r"[,xX]", axes_text)]
    if not all(axes):
        raise LayoutError(
            f"cannot read the mesh {text!r:.80}: write dp=2,tp=4 or 2x4, and for other ids "
            "than 0, 1, 2... dp=2,tp=2:4-7 or [[4,5],[6,7]]"
        )
    names, shape = [axis[1] for axis in axes if axis and axis[1]], [int(axis[2]) for axis in axes if axis]
    mesh = Mesh.from_shape(shape, None, names or None)
    return Mesh.from_shape(shape, _ids(ids_text, mesh.size), mesh.names) if colon else mesh


def _nest(text: str) -> object:
    try:
        if re.fullmatch(r"[\[\]0-9,\s-]*", text):
            return json.loads(text)
    except (ValueError, RecursionError):
        pass
    raise LayoutError(f"cannot read the process ids {text!r:.80}: write them as [[0,1],[2,3]]")


def _ids(text: str, count: int) -> list[int]:
    """Ids and inclusive ranges between commas, or a nest."""
    if text.lstrip().startswith("["):
        return list(Mesh(_nest(text)).ids)
    ids: list[int] = []
    for word in text.split(","):
        match = _IDS.fullmatch(word)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise LayoutError(f"cannot read the process ids {word!r:.80}: write them as 0,2,4-7")
        if len(ids) + len(span) > count:
            raise LayoutError(f"the mesh has {count} ranks, but {text!r:.80} names more")
        ids += span
    return ids
