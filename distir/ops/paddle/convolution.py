"""Convolutions as matrix products. A transposed one is the gradient of a plain one, and the reverse."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from distir.dtypes import Array
from distir.graph.nodes import Value
from distir.layout import DYNAMIC, Shape, Tensor
from distir.ops.analysis import tensors_of
from distir.ops.builder import Argument, NodeBuilder
from distir.ops.halos import Halos, cast, has_halo, transposed_blocks, window_blocks
from distir.ops.kernel_helpers import batches, ints
from distir.ops.paddle.misdeclared import computed_from_minus_one
from distir.ops.paddle.slicing import padded
from distir.ops.paddle.windows import Window, image_dims, spatial_of, windows_of
from distir.ops.prim.blockwise import blockwise
from distir.ops.rearranging import expand_as_kernel
from distir.ops.registry import amend, define
from distir.ops.rule import Call, Dim, Rule
from distir.ops.rule_helpers import channel_of, gradient_rule, summing
from distir.planning.pending import SHORT_RANGE, WIDE


class _Convolution(NamedTuple):
    """The three products between an image, a filter and an output, all with channels first."""

    windows: list[Window]
    groups: int

    def _columns(self, image: Array, counts: Shape) -> Array:
        """Every window's elements: batch x groups x (channels and taps) x windows."""
        padding = [
            (w.before, max((count - 1) * w.stride + w.reach - w.before - n, 0))
            for w, n, count in zip(self.windows, image.shape[2:], counts)
        ]
        image = padded(image, [(0, 0), (0, 0), *padding])
        spatial = tuple(range(2, image.ndim))
        view: Any = sliding_window_view(image, [w.reach for w in self.windows], spatial)
        steps = [slice(0, count * w.stride, w.stride) for w, count in zip(self.windows, counts)]
        view = view[(..., *steps, *(slice(None, None, w.dilation) for w in self.windows))]
        taps_first = view.transpose(0, 1, *range(image.ndim, view.ndim), *spatial)
        return np.reshape(taps_first, (len(image), self.groups, -1, math.prod(counts)))

    def _matrices(self, weight: Array) -> Array:
        return weight.reshape(self.groups, len(weight) // self.groups, -1)

    def _rows(self, output: Array) -> Array:
        return output.reshape(len(output), self.groups, -1, math.prod(output.shape[2:]))

    def output(self, image: Array, weight: Array, counts: Shape) -> Array:
        shape = (len(image), len(weight), *counts)
        if not (image.size and weight.size and math.prod(counts)):
            return np.zeros(shape, image.dtype)
        matrices, out = self._matrices(weight), np.empty(shape, image.dtype)
        for some in batches(len(image), image[0].size * weight[0, 0].size):
            np.matmul(matrices, self._columns(image[some], counts), out=self._rows(out[some]))
        return out

    def image(self, output: Array, weight: Array, sizes: Shape) -> Any:
        lead, counts = (len(output), weight.shape[1] * self.groups), output.shape[2:]
        if not (output.size and weight.size):
            return np.zeros((*lead, *sizes), output.dtype)
        room = [
            max(w.before + n, count * w.stride + w.reach) for w, n, count in zip(self.windows, sizes, counts)
        ]
        canvas: Any = np.zeros((*lead, *room), output.dtype)
        for some in batches(len(output), canvas[0].size * weight[0, 0].size):
            columns = self._matrices(weight).swapaxes(1, 2) @ self._rows(output[some])
            columns = columns.reshape(-1, lead[1], *weight.shape[2:], *counts)
            for tap in np.ndindex(weight.shape[2:]):
                touched = [
                    slice(at * w.dilation, at * w.dilation + count * w.stride, w.stride)
                    for at, w, count in zip(tap, self.windows, counts)
                ]
                canvas[(some, slice(None), *touched)] += columns[(slice(None), slice(None), *tap)]
        margins = [(-w.before, w.before + n - have) for w, n, have in zip(self.windows, sizes, room)]
        return padded(canvas, [(0, 0), (0, 0), *margins])

    def filter(self, image: Array, output: Array, shape: Shape) -> Array:
        total = np.zeros(shape, image.dtype)
        if image.size and output.size:
            for some in batches(len(image), image[0].size * total[0, 0].size):
                # One sample at a time, so that no product is larger than the filter.
                for rows, columns in zip(
                    self._rows(output[some]), self._columns(image[some], output.shape[2:])
                ):
                    total += (rows @ columns.swapaxes(1, 2)).reshape(shape)
        return total


def _transposed_sizes(windows: list[Window], sizes: Shape, extra: Shape, wanted: Shape) -> Shape:
    return wanted or tuple(
        DYNAMIC if n == DYNAMIC else max((n - 1) * w.stride + w.reach - w.before - w.after + more, 0)
        for w, n, more in zip(windows, sizes, extra or (0,) * len(sizes))
    )


def _kernel(transposed: bool, gradient: bool) -> Callable[..., Any]:
    def kernel(
        x: Array, weight: Array, *rest: Any, strides: Shape, paddings: Shape,
        padding_algorithm: str = "EXPLICIT", dilations: Shape = (), groups: int = 1,
        data_format: str = "NCHW", output_padding: Shape = (), output_size: Shape = (),
        unused: Collection[int] = (),
    ) -> Any:  # fmt: skip
        channel = channel_of(data_format, x.ndim)
        x = np.moveaxis(x, channel, 1)
        sizes = x.shape[2:]
        windows = windows_of(sizes, weight.shape[2:], strides, paddings, padding_algorithm, dilations)
        products = _Convolution(windows, groups)
        if gradient:
            grad = np.moveaxis(rest[0], channel, 1)
            x_grad = products.output if transposed else products.image
            image, output = (grad, x) if transposed else (x, grad)
            return (
                None if 0 in unused else np.moveaxis(x_grad(grad, weight, sizes), 1, channel),
                None if 1 in unused else products.filter(image, output, weight.shape),
            )
        if transposed:
            wanted = ints(rest[0]) if rest else output_size
            out = products.image(x, weight, _transposed_sizes(windows, sizes, output_padding, wanted))
        else:
            out = products.output(x, weight, tuple(w.count(n) for w, n in zip(windows, sizes)))
        return np.moveaxis(out, 1, channel)

    return kernel


class _Geometry(NamedTuple):
    """For each spatial dimension its window, the operand's and the result's size, and whether it is tiled."""

    spatial: range
    windows: list[Window]
    sizes: Shape
    counts: Shape
    tiled: list[bool]


def _geometry(call: Call) -> _Geometry:
    x, kernel, attrs = call.tensor(0), call.tensor(1).shape[2:], call.attrs
    spatial = spatial_of(x.ndim, attrs.get("data_format", "NCHW"))
    sizes, algorithm = x.shape[spatial.start : spatial.stop], attrs.get("padding_algorithm", "EXPLICIT")
    windows = windows_of(
        sizes, kernel, attrs["strides"], attrs["paddings"], algorithm, attrs.get("dilations", ())
    )
    if "transpose" in call.name:
        wanted = call.ints(2) if call.operands[2:] else attrs.get("output_size", ())
        counts = _transposed_sizes(windows, sizes, attrs.get("output_padding", ()), wanted)
        # SAME padding is worked out from the input's size, which differs on a rank.
        fixed = not wanted and not any(attrs.get("output_padding", ()))
        tiled = [fixed and w.tiles(w.size) and (algorithm != "SAME" or w.size == 1) for w in windows]
    else:
        counts = tuple(w.count(n) for w, n in zip(windows, sizes))
        tiled = [w.tiles(n) for w, n in zip(windows, sizes)]
    return _Geometry(spatial, windows, sizes, counts, tiled)


def _rule(call: Call) -> Rule:
    x, weight, attrs = call.tensor(0), call.tensor(1), call.attrs
    transposed, groups = "transpose" in call.name, attrs.get("groups", 1)
    layout, kernel = attrs.get("data_format", "NCHW"), weight.shape[2:]
    _, windows, sizes, counts, tiled = _geometry(call)
    taken, given = weight.shape[1] * groups, weight.shape[0]
    if transposed:
        taken, given = given, taken
    is_padding_known = attrs.get("padding_algorithm") != "SAME" or DYNAMIC not in sizes + kernel
    halos = {
        f"s{at}": math.gcd(n, count) if tiles else 1
        for at, (window, n, count, tiles) in enumerate(zip(windows, sizes, counts, tiled))
        if is_padding_known and has_halo(window, n, count) and not (tiles and n == count)
    }
    if (channels := x.shape[channel_of(layout, x.ndim)]) not in (taken, DYNAMIC) and taken >= 0:
        raise ValueError(f"the filter takes {taken} channels, not {channels}")

    def spatial(extents: Shape) -> list[Dim]:
        return [(f"s{at}", n) if tiled[at] or f"s{at}" in halos else n for at, n in enumerate(extents)]

    ins, outs = ("in", "out") if groups == 1 else ("group", "group")
    pair = ("group", None) if groups != 1 else ("in", "out") if transposed else ("out", "in")
    positions = Tensor((x.shape[0], *(sizes if transposed else counts))).size
    return Rule(
        [image_dims("n", ins, spatial(sizes), layout), (*pair, *kernel)],
        [image_dims("n", (outs, given), spatial(counts), layout)],
        linear=summing(x, (0,), (1,)),
        # A rank's count of groups follows from its share of the filters, so that must be known.
        units={} if taken == given == groups else {"group": 1 if weight.shape[0] == DYNAMIC else groups},
        flops=2 * positions * weight.size,
        expanded=list(halos),
        ragged=halos,
    )


def _in_blocks(
    name: str, builder: NodeBuilder, x: Value, weight: Value, rest: Sequence[Any], attrs: Mapping[str, Any]
) -> tuple[Halos, list[Argument], dict[str, Any]]:
    """A convolution's halos, and its operands after the filter and its attributes on a block."""
    call = Call(name, tensors_of([x, weight, *rest]), attrs)
    spatial, windows, sizes, counts, _ = _geometry(call)
    blocks_of = transposed_blocks if "transpose" in name else window_blocks
    blocks = {
        dim: blocks_of(window, n, count, cuts)
        for dim, window, n, count in zip(spatial, windows, sizes, counts)
        if (cuts := builder.cuts(x, dim))
    }
    halos = Halos(builder, blocks)
    own = {**attrs, **halos.paddings(spatial, windows), "padding_algorithm": "EXPLICIT"}
    own["dilations"] = tuple(window.dilation for window in windows)
    if extra := attrs.get("output_padding"):
        own["output_padding"] = tuple(0 if dim in blocks else n for dim, n in zip(spatial, extra))
    given = call.ints(2) if rest else attrs.get("output_size", ())
    wanted = tuple(blocks[dim].rows_out if dim in blocks else n for dim, n in zip(spatial, given))
    if "output_size" in attrs:
        own["output_size"] = wanted
    if rest and wanted:
        rest = [builder.op("prim.constant", shape=(len(wanted),), values=wanted, dtype="int64")]
    return halos, list(rest), own


def _expand(name: str, builder: NodeBuilder, x: Value, weight: Value, *rest: Any, **attrs: Any) -> Value:
    halos, others, own = _in_blocks(name, builder, x, weight, rest, attrs)
    operands = [halos.operand_blocks(x), weight, *others]
    return halos.result(
        blockwise(builder, name, operands, own, halos.counts, shared=(1, 2)[: len(operands) - 1])[0]
    )


def _expand_grad(
    name: str, builder: NodeBuilder, x: Value, weight: Value, dout: Value, *rest: Any, **attrs: Any
) -> tuple[Value, Value]:
    halos, others, own = _in_blocks(name, builder, x, weight, rest, attrs)
    seeds = halos.result_blocks(dout)

    def gradients(dtype: str, unused: Collection[int]) -> list[Value]:
        image = halos.operand_blocks(cast(builder, x, dtype), is_read=1 not in unused)
        operands = [image, cast(builder, weight, dtype), cast(builder, seeds, dtype), *others]
        shared = (1, 3) if others else (1,)
        return blockwise(
            builder, name, operands, own, halos.counts, shared=shared, summed=(1,), unused=unused
        )

    if x.dtype in SHORT_RANGE and halos.overlap:  # a row's terms from several blocks are rounded just once
        dx, dweight = gradients(WIDE, [1])[0], gradients(x.dtype, [0])[1]
    else:
        dx, dweight = gradients(x.dtype, builder.unused)
    return cast(builder, halos.operand_gradient(dx), x.dtype), dweight


def _local_groups(whole: Call, local: Call) -> dict[str | int, Any]:
    groups = whole.attrs.get("groups", 1)
    return {} if groups == 1 else {"groups": groups * local.tensor(1).shape[0] // whole.tensor(1).shape[0]}


for _name in (
    "conv2d",
    "conv3d",
    "depthwise_conv2d",
    "conv2d_transpose",
    "conv3d_transpose",
    "depthwise_conv2d_transpose",
):
    _transposed = "transpose" in _name
    _roles = "x0 x1 g0 x2" if "2d_transpose" in _name else "x0 x1 g0"
    define(_name, _kernel(_transposed, False), _rule, localize=_local_groups)
    define(
        f"{_name}_grad",
        _kernel(_transposed, True),
        gradient_rule(_rule, _roles, "x0 x1"),
        localize=_local_groups,
    )
    expand_as_kernel(_name, partial(_expand, _name))
    expand_as_kernel(f"{_name}_grad", partial(_expand_grad, f"{_name}_grad"))

amend("conv2d_transpose conv3d_transpose depthwise_conv2d_transpose", corrected=computed_from_minus_one)
