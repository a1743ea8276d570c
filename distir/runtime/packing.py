"""Where the boxes that a rank sends or receives lie in one flat buffer of bytes."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from distir.dtypes import Array
from distir.layout import Box, Shape
from distir.runtime.shards import extents, index_of


class Spans(NamedTuple):
    """For each member of a group a range of bytes, in a buffer of `size` bytes."""

    counts: tuple[int, ...]
    starts: tuple[int, ...]
    size: int

    @classmethod
    def consecutive(cls, counts: Sequence[int]) -> "Spans":
        *starts, size = itertools.accumulate(counts, initial=0)
        return cls(tuple(counts), tuple(starts), size)

    def of(self, member: int) -> slice:
        return slice(self.starts[member], self.starts[member] + self.counts[member])


def bytes_of(array: Array) -> Array:
    """An array's elements as flat bytes; a view where it is contiguous."""
    return array.ravel().view(np.uint8)


def joined(arrays: Sequence[Array]) -> Array:
    """The bytes of some arrays, one after another."""
    return bytes_of(arrays[0]) if len(arrays) == 1 else np.concatenate([bytes_of(array) for array in arrays])


def parted(buffer: Array, shapes: Sequence[Shape], dtypes: Sequence[np.dtype[Any]]) -> list[Array]:
    """The inverse of `joined`, as views."""
    arrays: list[Array] = []
    start = 0
    for shape, dtype in zip(shapes, dtypes):
        arrays.append(np.ndarray(shape, dtype, buffer, start))
        start += arrays[-1].nbytes
    return arrays


def _first_element(box: Box, shape: Shape) -> int | None:
    """Where a box starts in a row-major array, if its elements are consecutive there."""
    first = last = 0
    for (start, stop), n in zip(box, shape):
        first, last = first * n + start, last * n + stop - 1
    size = math.prod(extents(box))
    return 0 if size == 0 else first if last - first + 1 == size else None


class Packing:
    """Copies boxes of some arrays into one buffer of bytes, or out of it.

    `boxes[member][i]` is the box of array i that is for, or from, a member; None is nothing.
    Where one array's boxes are each contiguous, the array is its own buffer and nothing is copied.
    `gapless` asks besides that they follow each other from the buffer's start.
    """

    def __init__(
        self,
        shapes: Sequence[Shape],
        dtypes: Sequence[np.dtype[Any]],
        boxes: Sequence[Sequence[Box | None]],
        gapless: bool = False,
    ) -> None:
        self._shapes, self._dtypes = shapes, dtypes
        self._copies: list[tuple[int, tuple[Any, ...], Shape, int]] = []
        counts, at = [], 0
        for row in boxes:
            start = at
            for which, box in enumerate(row):
                if box is not None and (size := math.prod(extents(box))):
                    self._copies.append((which, index_of(box), extents(box), at))
                    at += size * dtypes[which].itemsize
            counts.append(at - start)
        self.spans, self._direct = Spans.consecutive(counts), False
        if len(shapes) == 1:
            firsts = [0 if box is None else _first_element(box, shapes[0]) for (box,) in boxes]
            starts = tuple(first * dtypes[0].itemsize for first in firsts if first is not None)
            in_turn = all(a == b or not n for a, b, n in zip(starts, self.spans.starts, counts))
            if len(starts) == len(boxes) and (in_turn or not gapless):
                self.spans = Spans(tuple(counts), starts, math.prod(shapes[0]) * dtypes[0].itemsize)
                self._direct = True

    def pack(self, arrays: Sequence[Array]) -> Array:
        if self._direct:
            return bytes_of(arrays[0])
        buffer = np.empty(self.spans.size, np.uint8)
        for which, index, shape, start in self._copies:
            np.ndarray(shape, self._dtypes[which], buffer, start)[...] = arrays[which][index]
        return buffer

    def unpack(self, buffer: Array) -> list[Array]:
        """Arrays that hold the boxes; what lies outside them is left unset."""
        if self._direct:
            return parted(buffer, self._shapes, self._dtypes)
        arrays = [np.empty(shape, dtype) for shape, dtype in zip(self._shapes, self._dtypes)]
        for which, index, shape, start in self._copies:
            arrays[which][index] = np.ndarray(shape, self._dtypes[which], buffer, start)
        return arrays
