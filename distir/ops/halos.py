"""Halos: each rank's block of an image, with the rows beyond its shard that its windows reach.

A convolution or a pooling along a split dimension is a splice into such blocks, the op itself on each block
with no padding, and a splice that drops any spare rows. Its gradient takes the same splices backwards.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from distir.graph.nodes import Value
from distir.layout import DYNAMIC
from distir.ops.builder import NodeBuilder
from distir.ops.paddle.windows import Window
from distir.ops.prim.splice import splice
from distir.planning.splice import Cuts, Run, is_cut, shards


class Blocks(NamedTuple):
    """Along one dimension, a block for each of `parts` ranks."""

    parts: int
    rows_in: int
    """The rows of one block of the operand, which has `size_in`."""
    size_in: int
    runs_in: tuple[Run, ...]
    """From the operand to its blocks."""
    rows_out: int
    size_out: int
    runs_out: tuple[Run, ...]
    """From the blocks of the result to the result."""
    overlap: bool
    """Whether a row of the operand may lie in several windows."""


def has_halo(window: Window, size_in: int, size_out: int) -> bool:
    """Whether a dimension can be split into blocks."""
    return is_cut(size_in) and is_cut(size_out) and window.size != DYNAMIC


def _reached(window: Window, count: int) -> Iterator[range]:
    """The rows that some consecutive windows read, counted from the first, and each just once."""
    size, stride, dilation = window[:3]
    if dilation == 1 and size >= stride:
        yield range((count - 1) * stride + size)
        return
    latest: dict[int, range] = {}
    for tap in range(0, window.reach, dilation):
        earlier = latest.get(tap % stride)
        if earlier and earlier.stop < tap:
            yield earlier
        start = earlier.start if earlier and earlier.stop >= tap else tap
        latest[tap % stride] = range(start, tap + count * stride, stride)
    yield from latest.values()


@lru_cache(maxsize=256)
def window_blocks(
    window: Window, size_in: int, size_out: int, cuts: Cuts, repeats_edge: bool = False
) -> Blocks:
    """The blocks for windows that each give a row. The padding is zeros, or else the nearest row."""
    parts = math.prod(cuts)
    rows_out = -(-size_out // parts)
    rows_in = (rows_out - 1) * window.stride + window.reach
    runs_in, runs_out = list[Run](), list[Run]()
    for block, (start, stop) in enumerate(shards(size_out, cuts)):
        if start == stop:
            continue
        first = start * window.stride - window.before
        shift = block * rows_in - first
        for offsets in _reached(window, stop - start):
            rows = range(first + offsets.start, first + offsets.stop, step := offsets.step)
            low, high = (len(range(rows.start, edge, step)) for edge in (0, size_in))
            if inside := rows[low:high]:
                runs_in.append(Run(0, inside.start, inside.start + shift, len(inside), step, step))
            for row in (*rows[:low], *rows[high:]) if repeats_edge else ():
                runs_in.append(Run(0, min(max(row, 0), size_in - 1), row + shift, 1))
        runs_out.append(Run(0, block * rows_out, start, stop - start))
    overlap = window.reach > window.stride
    return Blocks(parts, rows_in, size_in, tuple(runs_in), rows_out, size_out, tuple(runs_out), overlap)


@lru_cache(maxsize=256)
def transposed_blocks(window: Window, size_in: int, size_out: int, cuts: Cuts) -> Blocks:
    """The blocks for rows that each add to a window of the result."""
    spans, stride = shards(size_out, cuts), window.stride
    needed = [
        range(
            max((start + window.before - window.reach) // stride + 1, 0),
            min((stop - 1 + window.before) // stride + 1, size_in) if start < stop else 0,
        )
        for start, stop in spans
    ]
    rows_in = max(1, *map(len, needed))
    rows_out = (rows_in - 1) * stride + window.reach
    runs_in, runs_out = list[Run](), list[Run]()
    for block, ((start, stop), rows) in enumerate(zip(spans, needed)):
        if rows:
            first = rows.start * stride - window.before
            start, stop = max(start, first), min(stop, first + rows_out)
            runs_in.append(Run(0, rows.start, block * rows_in, len(rows)))
            runs_out.append(Run(0, block * rows_out + start - first, start, stop - start))
    overlap = any(earlier.sources.stop > run.source for earlier, run in pairwise(runs_in))
    return Blocks(len(spans), rows_in, size_in, tuple(runs_in), rows_out, size_out, tuple(runs_out), overlap)


@lru_cache(maxsize=256)
def _reversed(runs: tuple[Run, ...]) -> tuple[Run, ...]:
    return tuple(map(Run.reversed, runs))


class Halos(NamedTuple):
    """The blocks along each split dimension of an op, and the splices into and out of them."""

    builder: NodeBuilder
    blocks: Mapping[int, Blocks]

    @property
    def counts(self) -> dict[int, int]:
        return {dim: each.parts for dim, each in self.blocks.items()}

    @property
    def overlap(self) -> bool:
        return any(each.overlap for each in self.blocks.values())

    def operand_blocks(self, x: Value, is_read: bool = True) -> Value:
        """`x` in blocks. Unless it `is_read`, only the shape is right, and no row travels."""
        for dim, each in self.blocks.items():
            x = splice(self.builder, [x], dim, each.parts * each.rows_in, each.runs_in if is_read else ())
        return x

    def result(self, blocks: Value) -> Value:
        for dim, each in self.blocks.items():
            blocks = splice(self.builder, [blocks], dim, each.size_out, each.runs_out)
        return blocks

    def result_blocks(self, y: Value) -> Value:
        """The result, or its gradient, in blocks whose spare rows are zeros."""
        for dim, each in self.blocks.items():
            y = splice(self.builder, [y], dim, each.parts * each.rows_out, _reversed(each.runs_out))
        return y

    def operand_gradient(self, blocks: Value) -> Value:
        """For each row of the operand, the sum over the blocks that it lies in."""
        for dim, each in reversed(list(self.blocks.items())):
            blocks = splice(self.builder, [blocks], dim, each.size_in, _reversed(each.runs_in))
        return blocks

    def paddings(self, spatial: range, windows: Sequence[Window]) -> dict[str, Any]:
        """The attributes that leave the padding to the splices, along the dimensions that have blocks."""
        pairs = [(0, 0) if dim in self.blocks else (w.before, w.after) for dim, w in zip(spatial, windows)]
        is_even = all(before == after for before, after in pairs)
        return {"paddings": tuple(n for pair in pairs for n in (pair[:1] if is_even else pair))}


def cast(builder: NodeBuilder, x: Value, dtype: str) -> Value:
    """`x` in a dtype."""
    return x if x.dtype == dtype else builder.op("prim.cast", x, dtype=dtype)
