"""The expansions of poolings and their gradients, for an image that is split."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from distir.graph.nodes import Value
from distir.layout import DYNAMIC, Shape
from distir.ops.analysis import tensors_of
from distir.ops.builder import NodeBuilder
from distir.ops.halos import Halos, cast, has_halo, window_blocks
from distir.ops.kernel_helpers import working_dtype
from distir.ops.paddle.windows import Window, spatial_of, windows_of
from distir.ops.prim.blockwise import blockwise
from distir.ops.rule import Call
from distir.ops.tracing import Term, Traced, along, count, positions, repeated
from distir.planning.pending import SHORT_RANGE, WIDE


class _Slide(NamedTuple):
    """A spatial dimension, its window, and the operand's and the result's size."""

    dim: int
    window: Window
    size_in: int
    size_out: int

    def firsts(self, y: Term) -> Term:
        """For each row of the result `y`, the row of the operand at which its window starts."""
        return along(positions(y, self.dim) * self.window.stride - self.window.before, self.dim, y.ndim)


def _spatial(call: Call) -> range:
    return spatial_of(call.tensor(0).ndim, call.attrs.get("data_format", "NCHW"))


def _kernel_size(call: Call) -> Shape:
    """The size of the window or, where that adapts, of the result."""
    return call.ints(1) if call.operands[1:] else tuple(call.attrs["kernel_size"])


def is_global(call: Call) -> bool:
    """Whether one window takes in the whole image."""
    attrs = call.attrs
    return bool(attrs.get("global_pooling") or (attrs.get("adaptive") and set(_kernel_size(call)) == {1}))


def _slides(call: Call) -> list[_Slide]:
    """A slide for each spatial dimension, unless the windows adapt to other sizes than one alike for all."""
    attrs, spatial, kernel = call.attrs, _spatial(call), _kernel_size(call)
    sizes = call.tensor(0).shape[spatial.start : spatial.stop]
    if attrs.get("global_pooling"):
        return []
    if attrs.get("adaptive"):
        if min(*sizes, *kernel) < 2 or any(n % rows for n, rows in zip(sizes, kernel)):
            return []
        windows = [Window(n // rows, n // rows, 1, 0, 0) for n, rows in zip(sizes, kernel)]
    else:
        algorithm = attrs.get("padding_algorithm", "EXPLICIT")
        if algorithm == "SAME" and DYNAMIC in sizes:
            return []
        windows = windows_of(sizes, kernel, attrs["strides"], attrs["paddings"], algorithm)
    ceil = attrs.get("ceil_mode", False)
    return [_Slide(dim, window, n, window.count(n, ceil)) for dim, window, n in zip(spatial, windows, sizes)]


def halo_dims(call: Call) -> dict[int, int]:
    """The dimensions that split by halos, each with what its parts must divide for the op to need none.

    One with a window that lies wholly in the padding is not among them.
    """
    return {
        dim: rows if window.tiles(n) and not call.attrs.get("adaptive") else 1
        for dim, window, n, rows in _slides(call)
        if has_halo(window, n, rows)
        and window.before < window.size
        and (rows - 1) * window.stride - window.before < n
    }


class _Pooling:
    """A pooling's halos, and its other operands and its attributes on a block.

    The padding of a maximum repeats the nearest row, which wins a window only where that row itself would.
    """

    def __init__(self, builder: NodeBuilder, x: Value, rest: Sequence[Any], attrs: Mapping[str, Any]) -> None:
        call = Call("", tensors_of([x, *rest]), attrs)
        self.is_max, self.is_global = attrs.get("pooling_type", "max") == "max", is_global(call)
        self.spatial, self.slides, self._builder = _spatial(call), _slides(call), builder
        blocks = {
            slide.dim: window_blocks(*slide[1:], cuts, self.is_max)
            for slide in self.slides
            if (cuts := builder.cuts(x, slide.dim))
        }
        self.halos, self.rest, self.attrs = Halos(builder, blocks), list(rest), dict(attrs)
        if not self.slides:
            return
        windows = [slide.window for slide in self.slides]
        self.attrs |= self.halos.paddings(self.spatial, windows)
        if "padding_algorithm" in attrs:
            self.attrs["padding_algorithm"] = "EXPLICIT"
        if attrs.get("adaptive"):
            sizes = tuple(window.size for window in windows)
            self.attrs |= {"adaptive": False, "strides": sizes} | ({} if rest else {"kernel_size": sizes})
            self.rest = [
                builder.op("prim.constant", shape=(len(sizes),), values=sizes, dtype="int64") for _ in rest
            ]

    def _counted_rows(self, slide: _Slide) -> tuple[int, int]:
        """The start and the stop of the rows that count towards an average's divisor."""
        margin = 0 if self.attrs.get("exclusive", True) else slide.window.before
        return -margin, slide.size_in + margin

    @property
    def short(self) -> list[_Slide]:
        """The split dimensions along which some average is over less than a whole window."""
        found = []
        for slide in () if self.is_max else self.slides:
            (size, stride, _, before, _), (low, high) = slide.window, self._counted_rows(slide)
            if slide.dim in self.halos.blocks and (
                low > -before or high < (slide.size_out - 1) * stride - before + size
            ):
                found.append(slide)
        return found

    def rescaled(self, y: Value) -> Value:
        """Averages over whole windows, as averages over the rows of each that count."""
        term: Term = Traced(self._builder, y)
        for slide in self.short:
            first, size, (low, high) = slide.firsts(term), slide.window.size, self._counted_rows(slide)
            rows: Term = np.minimum(first + size, high) - np.maximum(first, low)
            term = term * (size / rows.astype(term.dtype))
        value: Value = term.value
        return value

    def block_firsts(self, slide: _Slide, blocks: Term) -> Term:
        """For each row of the result's blocks, the row of its own block at which its window starts."""
        rows = positions(blocks, slide.dim) % self.halos.blocks[slide.dim].rows_out
        return along(rows * slide.window.stride, slide.dim, blocks.ndim)

    @property
    def block_width(self) -> int:
        """The last dimension of one block of the operand."""
        last = self.slides[-1]
        return self.halos.blocks[last.dim].rows_in if last.dim in self.halos.blocks else last.size_in


def expand_pool(name: str, builder: NodeBuilder, x: Value, *rest: Any, **attrs: Any) -> Value:
    """The expansion of the pooling of this name."""
    pooling = _Pooling(builder, x, rest, attrs)
    if pooling.is_global:
        whole, axes = Traced(builder, x), tuple(pooling.spatial)
        reduced: Traced = (
            whole.max(axes, True) if pooling.is_max else whole.sum(axes, True) / count(whole, axes)
        )
        return reduced.cast(x.dtype)
    halos = pooling.halos
    image = cast(builder, halos.operand_blocks(x), working_dtype(x.dtype) if pooling.short else x.dtype)
    operands, shared = [image, *pooling.rest], (1,) * len(rest)
    (pooled,) = blockwise(builder, name, operands, pooling.attrs, halos.counts, shared=shared)
    return cast(builder, pooling.rescaled(halos.result(pooled)), x.dtype)


def expand_pool_grad(
    name: str, builder: NodeBuilder, x: Value, out: Value, dout: Value, *rest: Any, **attrs: Any
) -> Value:
    """The expansion of the gradient of this name. That of an average reads neither `x` nor `out`."""
    pooling = _Pooling(builder, x, rest, attrs)
    if pooling.is_global:
        whole, axes = Traced(builder, x), tuple(pooling.spatial)
        shares: Traced = repeated(Traced(builder, dout) / count(whole, axes), whole, axes)
        return shares.cast(x.dtype)
    halos, is_max = pooling.halos, pooling.is_max
    seeds = halos.result_blocks(pooling.rescaled(dout))
    dtype = WIDE if x.dtype in SHORT_RANGE and halos.overlap else seeds.dtype
    operands = [halos.operand_blocks(x, is_max), halos.result_blocks(out) if is_max else seeds, seeds]
    operands = [*(cast(builder, operand, dtype) for operand in operands), *pooling.rest]
    (dx,) = blockwise(builder, name, operands, pooling.attrs, halos.counts, shared=(3,) * len(rest))
    return cast(builder, halos.operand_gradient(dx), x.dtype)


def expand_with_index(builder: NodeBuilder, x: Value, **attrs: Any) -> tuple[Value, Value]:
    """An index into a block becomes a place within its window, and that an index into the image."""
    pooling = _Pooling(builder, x, (), attrs)
    halos, name = pooling.halos, "max_pool2d_with_index"
    pooled, found = blockwise(builder, name, [halos.operand_blocks(x)], pooling.attrs, halos.counts)
    index: Term = Traced(builder, found).astype("int64")
    places = [index // pooling.block_width, index % pooling.block_width]
    for at, slide in enumerate(pooling.slides):
        is_split = slide.dim in halos.blocks
        tap = places[at] - pooling.block_firsts(slide, index) if is_split else places[at]
        tap = Traced(builder, halos.result(tap.value))
        places[at] = (
            np.minimum(np.maximum(tap + slide.firsts(tap), 0), slide.size_in - 1) if is_split else tap
        )
    return halos.result(pooled), (places[0] * x.shape[-1] + places[1]).cast("int32")


def expand_with_index_grad(
    builder: NodeBuilder, x: Value, winners: Value, dout: Value,
    *, kernel_size: Shape, strides: Shape, paddings: Shape, ceil_mode: bool = False,
) -> Value:  # fmt: skip
    """The indices take the way of `expand_with_index` backwards."""
    attrs = {"kernel_size": kernel_size, "strides": strides, "paddings": paddings, "ceil_mode": ceil_mode}
    pooling = _Pooling(builder, x, (), attrs | {"global_pooling": False, "adaptive": False})
    halos = pooling.halos
    index: Term = Traced(builder, winners).astype("int64")
    places = [index // x.shape[-1], index % x.shape[-1]]
    for at, slide in enumerate(pooling.slides):
        is_split = slide.dim in halos.blocks
        tap = places[at] - slide.firsts(index) if is_split else places[at]
        tap = Traced(builder, halos.result_blocks(tap.value))
        places[at] = tap + pooling.block_firsts(slide, tap) if is_split else tap
    dtype = WIDE if x.dtype in SHORT_RANGE and halos.overlap else x.dtype
    operands = [
        cast(builder, halos.operand_blocks(x, is_read=False), dtype),
        (places[0] * pooling.block_width + places[1]).cast("int32"),
        cast(builder, halos.result_blocks(dout), dtype),
    ]
    (dx,) = blockwise(builder, "max_pool2d_with_index_grad", operands, pooling.attrs, halos.counts)
    return cast(builder, halos.operand_gradient(dx), x.dtype)
