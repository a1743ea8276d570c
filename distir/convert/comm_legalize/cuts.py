"""A cut list as reshapes: once its chunks are padded to one shape, each is a row of a matrix."""

import math
from collections.abc import Sequence

from distir.convert.comm_legalize.local import Local, static_size
from distir.graph.nodes import Value
from distir.layout import DYNAMIC, Shape
from distir.planning.splice import Run, shards


class Chunks:
    """The chunks that a cut list makes of a tensor of `shape`. No dynamic dimension may be cut.

    A *matrix* is [*dynamic, chunks, elements]: dynamic dimensions come first, where reshapes can keep them.
    """

    def __init__(self, shape: Shape, parts: Sequence[int] = (), dims: Sequence[int] = ()) -> None:
        self.shape, self.parts = shape, tuple(parts)
        self._cuts = [
            [at for at, dim in enumerate(dims) if dim == own and parts[at] > 1] for own in range(len(shape))
        ]
        self._spans = [shards(n, tuple(parts[at] for at in cuts)) for n, cuts in zip(shape, self._cuts)]
        self.padded = tuple(spans[0][1] for spans in self._spans)
        """The shape of the first chunk, which is the largest."""
        self._order = sorted(range(len(shape)), key=lambda dim: shape[dim] != DYNAMIC)
        self.lead = (DYNAMIC,) * shape.count(DYNAMIC)
        self.elements = static_size(self.padded)
        # Each static dimension is parted into its cuts, which have their numbers, and the rest of it.
        labels = [
            (at, n)
            for dim in self._order
            for at, n in [*((at, parts[at]) for at in self._cuts[dim]), (len(parts), self.padded[dim])]
        ]
        self._parted = tuple(n for _, n in labels)
        self._cuts_first = sorted(
            range(len(labels)), key=lambda at: -1 if at < len(self.lead) else labels[at][0]
        )

    def to_matrix(self, local: Local, whole: Value) -> Value:
        """Every chunk of `whole`, in the order of the grid over the cuts."""
        for dim, (spans, step) in enumerate(zip(self._spans, self.padded)):
            if len(spans) > 1:
                runs = (Run(0, start, at * step, stop - start) for at, (start, stop) in enumerate(spans))
                whole = local.splice([whole], dim, step * len(spans), runs)
        parted = local.reshape(local.transpose(whole, self._order), self._parted)
        rows = local.transpose(parted, self._cuts_first)
        return local.reshape(rows, (*self.lead, math.prod(self.parts), self.elements))

    def from_matrix(self, local: Local, matrix: Value) -> Value:
        """The inverse of `to_matrix`."""
        rows = local.reshape(matrix, tuple(self._parted[at] for at in self._cuts_first))
        parted = local.transpose(rows, _inverse(self._cuts_first))
        whole = self._restored(local, parted, [n * len(spans) for n, spans in zip(self.padded, self._spans)])
        for dim, (spans, step) in enumerate(zip(self._spans, self.padded)):
            if len(spans) > 1:
                runs = (Run(0, at * step, start, stop - start) for at, (start, stop) in enumerate(spans))
                whole = local.splice([whole], dim, self.shape[dim], runs)
        return whole

    def to_row(self, local: Local, chunk: Value) -> Value:
        """One chunk as a matrix."""
        moved = local.transpose(local.window(chunk, self.padded), self._order)
        return local.reshape(moved, (*self.lead, 1, self.elements))

    def from_row(self, local: Local, row: Value, shape: Shape) -> Value:
        """The inverse of `to_row`, for a chunk of this shape."""
        return local.window(self._restored(local, row, self.padded), shape)

    def _restored(self, local: Local, x: Value, shape: Sequence[int]) -> Value:
        return local.transpose(
            local.reshape(x, tuple(shape[dim] for dim in self._order)), _inverse(self._order)
        )


def _inverse(perm: Sequence[int]) -> list[int]:
    return sorted(range(len(perm)), key=perm.__getitem__)
