"""Pooling, one dimension after another, and the pooling of regions of interest."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from distir.dtypes import Array
from distir.graph.nodes import Value
from distir.layout import DYNAMIC, Shape
from distir.ops.analysis import tensors_of
from distir.ops.builder import NodeBuilder
from distir.ops.halos import Halos, cast, has_halo, window_blocks
from distir.ops.kernel_helpers import ints, working_dtype
from distir.ops.paddle.windows import Window, spatial_of, windows_of
from distir.ops.prim.blockwise import blockwise
from distir.ops.prim.gather import ALONG, SELECT, spread, take
from distir.ops.rearranging import expand_as_kernel
from distir.ops.registry import define
from distir.ops.rule import Call, Dims, Rule
from distir.ops.rule_helpers import dims_of, gradient_rule, summing
from distir.ops.tracing import Traced, along, count, positions, repeated
from distir.planning.pending import SHORT_RANGE, WIDE


class _Bins(NamedTuple):
    """Along one dimension, where each window starts and stops, and what its sum is divided by."""

    dim: int
    starts: Array
    stops: Array
    divisors: Array

    @classmethod
    def adaptive(cls, dim: int, n: int, count: int) -> "_Bins":
        starts, stops = np.arange(count) * n // count, -(-np.arange(1, count + 1) * n // count)
        return cls(dim, starts, stops, stops - starts)

    @classmethod
    def sliding(cls, dim: int, n: int, window: Window, ceil: bool, exclusive: bool) -> "_Bins":
        first = np.arange(window.count(n, ceil)) * window.stride - window.before
        last = np.minimum(first + window.size, n + window.before)
        # As in Paddle, this is negative for a window beyond the edge, whose average is then 0.
        inside = np.minimum(last, n) - np.maximum(first, 0)
        return cls(dim, np.clip(first, 0, n), np.clip(last, 0, n), inside if exclusive else last - first)

    def taps(self, beyond: Any) -> Array:
        """The index of each tap (a row) of each window, with `beyond` where a window is short."""
        taps = self.starts + np.arange(np.max(self.stops - self.starts, initial=1))[:, None]
        return np.where(taps < self.stops, taps, beyond)

    def weights(self, like: Array) -> Any:
        return along((1 / self.divisors).astype(like.dtype), self.dim, like.ndim)

    def unless_empty(self, pooled: Array, blank: Any) -> Array:
        """Rounding the count up can give a window that lies wholly in the padding."""
        empty = self.starts >= self.stops
        return np.where(along(empty, self.dim, pooled.ndim), blank, pooled) if empty.any() else pooled


def _average(x: Array, bins: list[_Bins]) -> Array:
    for each in bins:
        x = take(x, each.taps(-1), SELECT, each.dim, ignore=-1).sum(each.dim) * each.weights(x)
    return x


def _average_grad(x: Array, grad: Array, bins: list[_Bins]) -> Array:
    for each in bins:
        like = np.broadcast_to(0, (*grad.shape[: each.dim], x.shape[each.dim], *grad.shape[each.dim + 1 :]))
        shares = np.expand_dims(grad * each.weights(grad), each.dim)
        grad = spread(like, each.taps(-1), shares, SELECT, each.dim, ignore=-1)
    return grad


def _maximum(x: Array, bins: list[_Bins]) -> Array:
    for each in bins:
        x = each.unless_empty(
            x.take(each.taps(each.stops - 1), each.dim).max(each.dim), np.finfo(np.float32).min
        )
    return x


def _winners(x: Array, bins: list[_Bins]) -> Array:
    """The first maximum of each window, as an index into the flattened spatial dimensions."""
    sizes = [n if any(each.dim == dim for each in bins) else 1 for dim, n in enumerate(x.shape)]
    places = np.broadcast_to(np.arange(math.prod(sizes), dtype=np.int32).reshape(sizes), x.shape)
    for each in reversed(bins):
        first, *others = each.taps(each.stops - 1)
        best, where = x.take(first, each.dim), places.take(first, each.dim)
        for tap in others:
            rival = x.take(tap, each.dim)
            best, where = np.maximum(best, rival), np.where(rival > best, places.take(tap, each.dim), where)
        x, places = best, each.unless_empty(where, -1)
    return places


def _to_winners(x: Array, winners: Array, grad: Array, spatial: range) -> Any:
    def flat(array: Array) -> Array:
        shape = array.shape
        return array.reshape(
            *shape[: spatial.start], math.prod(shape[spatial.start : spatial.stop]), *shape[spatial.stop :]
        )

    return spread(flat(x), flat(winners), flat(grad), ALONG, spatial.start, ignore=-1).reshape(x.shape)


def _kernel(compute: Callable[..., Any], size_at: int | None = None) -> Callable[..., Any]:
    """`compute(bins, is_max, *operands)` as a kernel whose window size is an attribute or an operand."""

    def kernel(
        *operands: Any, strides: Shape, paddings: Shape, kernel_size: Shape = (), ceil_mode: bool = False,
        exclusive: bool = True, data_format: str = "NCHW", pooling_type: str = "max",
        global_pooling: bool = False, adaptive: bool = False, padding_algorithm: str = "EXPLICIT",
    ) -> Any:  # fmt: skip
        if pooling_type not in ("max", "avg"):
            raise ValueError(f"unknown pooling type {pooling_type!r}")
        spatial = spatial_of(operands[0].ndim, data_format)
        sizes = operands[0].shape[spatial.start : spatial.stop]
        window = kernel_size if size_at is None else ints(operands[size_at])
        if global_pooling or adaptive:
            bins = list(map(_Bins.adaptive, spatial, sizes, (1,) * len(sizes) if global_pooling else window))
        else:
            windows = windows_of(sizes, window, strides, paddings, padding_algorithm)
            bins = [_Bins.sliding(*each, ceil_mode, exclusive) for each in zip(spatial, sizes, windows)]
        return compute(bins, pooling_type == "max", *operands[:size_at])

    return kernel


def _pool(bins: list[_Bins], is_max: bool, x: Array) -> Array:
    return _maximum(x, bins) if is_max else _average(x, bins)


def _pool_grad(bins: list[_Bins], is_max: bool, x: Array, out: Array, grad: Array) -> Any:
    spatial = range(bins[0].dim, bins[-1].dim + 1)
    return _to_winners(x, _winners(x, bins), grad, spatial) if is_max else _average_grad(x, grad, bins)


def _pool_with_index(bins: list[_Bins], is_max: bool, x: Array) -> tuple[Array, Array]:
    return _maximum(x, bins), _winners(x, bins)


def _pool_with_index_grad(x: Array, winners: Array, grad: Array) -> Any:
    return _to_winners(x, winners, grad, range(2, x.ndim))


def _windowed_rule(call: Call) -> Rule:
    """Batch and channels split, and so does a dimension that the windows tile."""
    x, attrs = call.tensor(0), call.attrs
    spatial, shape = spatial_of(x.ndim, attrs.get("data_format", "NCHW")), list(x.shape)
    sizes, whole = x.shape[spatial.start : spatial.stop], set(spatial)
    window = call.ints(1) if call.operands[1:] else attrs["kernel_size"]
    if attrs.get("global_pooling") or attrs.get("adaptive"):
        shape[spatial.start : spatial.stop] = (1,) * len(sizes) if attrs.get("global_pooling") else window
    else:
        algorithm = attrs.get("padding_algorithm", "EXPLICIT")
        for dim, each in zip(
            spatial, windows_of(sizes, window, attrs["strides"], attrs["paddings"], algorithm)
        ):
            shape[dim] = each.count(x.shape[dim], attrs.get("ceil_mode", False))
            whole -= {dim} if each.tiles(x.shape[dim]) else set()
    return Rule([dims_of(x.shape, whole)], [dims_of(tuple(shape), whole)])


def _sliding(call: Call) -> list[tuple[int, Window, int, int]]:
    """Each spatial dimension with its window, and the operand's and the result's size, unless they adapt."""
    x, attrs = call.tensor(0), call.attrs
    if attrs.get("global_pooling") or attrs.get("adaptive"):
        return []
    spatial = spatial_of(x.ndim, attrs.get("data_format", "NCHW"))
    sizes, algorithm = x.shape[spatial.start : spatial.stop], attrs.get("padding_algorithm", "EXPLICIT")
    window = call.ints(1) if call.operands[1:] else attrs["kernel_size"]
    windows = windows_of(sizes, window, attrs["strides"], attrs["paddings"], algorithm)
    return [
        (dim, w, n, w.count(n, attrs.get("ceil_mode", False))) for dim, w, n in zip(spatial, windows, sizes)
    ]


def _halo_rule(call: Call) -> Rule:
    """Any other dimension splits too, by halos, unless a window lies wholly in the padding."""
    rule, sliding = _windowed_rule(call), _sliding(call)
    if call.attrs.get("padding_algorithm") == "SAME" and any(n == DYNAMIC for _, _, n, _ in sliding):
        return rule
    halos = {
        f"d{dim}": rows if w.tiles(n) else 1
        for dim, w, n, rows in sliding
        if has_halo(w, n, rows)
        and w.before < w.size
        and (rows - 1) * w.stride - w.before < n
        and not (w.tiles(n) and n == rows)
    }

    def split(dims: Any) -> Dims:
        return tuple(
            (f"d{at}", dim) if f"d{at}" in halos and type(dim) is int else dim for at, dim in enumerate(dims)
        )

    return Rule([split(rule.operands[0])], [split(rule.results[0])], expanded=list(halos), ragged=halos)


def _pool_grad_rule(call: Call) -> Rule:
    """Under the average of a whole image, each element's gradient is the same."""
    rule, x = _halo_rule(call), call.tensor(0)
    result: Any = rule.results[0]
    spatial = spatial_of(x.ndim, call.attrs.get("data_format", "NCHW"))
    if _sliding(call) or call.attrs.get("pooling_type") != "avg" or any(result[dim] != 1 for dim in spatial):
        return rule
    return replace(rule, operands=[dims_of(x.shape)], expanded=[f"d{dim}" for dim in spatial])


def _pool_rule(call: Call) -> Rule:
    """A dimension that is pooled whole splits too, evenly, and leaves the maximum or the average pending."""
    rule, x, kind = _halo_rule(call), call.tensor(0), call.attrs.get("pooling_type", "max")
    dims: Any = rule.operands[0]
    result: Any = rule.results[0]
    adapts = call.attrs.get("global_pooling") or call.attrs.get("adaptive")
    pooled = {f"d{dim}": n for dim, n in enumerate(x.shape) if adapts and result[dim] == 1 and n != DYNAMIC}
    return replace(
        rule,
        operands=[tuple(f"d{at}" if f"d{at}" in pooled else dim for at, dim in enumerate(dims))],
        reductions=dict.fromkeys(pooled, kind),
        units=pooled,
        linear=summing(x, (0,)) if kind == "avg" else (),
    )


def _with_index_rule(call: Call) -> Rule:
    """The indices count from the start of the image, so it stays whole."""
    x = call.tensor(0)
    rule = _windowed_rule(call)
    whole = {f"d{dim}": 1 for dim in range(2, x.ndim)}
    return replace(rule, results=[rule.results[0]] * 2, units=whole, dtypes=[x.dtype, "int32"])


def _in_blocks(
    builder: NodeBuilder, x: Value, rest: Sequence[Any], attrs: Mapping[str, Any]
) -> tuple[Halos, Any, Any]:
    """A pooling's halos, its attributes on a block, and the dimensions along which averages need scaling.

    The padding of a maximum repeats the nearest row, which wins a window only where that row itself would.
    """
    sliding = _sliding(Call("", tensors_of([x, *rest]), attrs))
    is_max, exclusive = attrs.get("pooling_type", "max") == "max", attrs.get("exclusive", True)
    blocks, short = {}, []
    for dim, window, n, rows in sliding:
        if cuts := builder.cuts(x, dim):
            blocks[dim] = window_blocks(window, n, rows, cuts, is_max)
            low, high = (0, n) if exclusive else (-window.before, n + window.before)
            last = (rows - 1) * window.stride - window.before + window.size
            short += (
                [(dim, window, low, high)] if not is_max and (low > -window.before or high < last) else []
            )
    halos, spatial = Halos(builder, blocks), spatial_of(x.ndim, attrs.get("data_format", "NCHW"))
    paddings = halos.paddings(spatial, [window for _, window, _, _ in sliding]) if sliding else {}
    return halos, {**attrs, **paddings, "padding_algorithm": "EXPLICIT"}, short


def _rescaled(builder: NodeBuilder, y: Value, short: Sequence[tuple[int, Window, int, int]]) -> Value:
    """Averages over whole windows, as averages over the rows of each that lie from `low` up to `high`."""
    term: Any = Traced(builder, y)
    for dim, window, low, high in short:
        first = positions(term, dim) * window.stride - window.before
        rows = np.minimum(first + window.size, high) - np.maximum(first, low)
        term = term * along(window.size / rows.astype(term.dtype), dim, y.ndim)
    value: Value = term.value
    return value


def _expand(name: str, builder: NodeBuilder, x: Value, *rest: Any, **attrs: Any) -> Value:
    halos, own, short = _in_blocks(builder, x, rest, attrs)
    image = cast(builder, halos.operand_blocks(x), working_dtype(x.dtype) if short else x.dtype)
    (pooled,) = blockwise(builder, name, [image, *rest], own, halos.counts, shared=(1,) * len(rest))
    return cast(builder, _rescaled(builder, halos.result(pooled), short), x.dtype)


def _expand_grad(
    name: str, builder: NodeBuilder, x: Value, out: Value, dout: Value, *rest: Any, **attrs: Any
) -> Value:
    if attrs.get("global_pooling") or attrs.get("adaptive"):
        axes, image = tuple(spatial_of(x.ndim, attrs.get("data_format", "NCHW"))), Traced(builder, x)
        shares: Traced = repeated(Traced(builder, dout) / count(image, axes), image, axes)
        return shares.cast(x.dtype)
    halos, own, short = _in_blocks(builder, x, rest, attrs)
    seeds = halos.result_blocks(_rescaled(builder, dout, short))
    dtype = WIDE if x.dtype in SHORT_RANGE and halos.overlap else seeds.dtype
    is_max = attrs.get("pooling_type", "max") == "max"
    operands = [halos.operand_blocks(x, is_max), halos.result_blocks(out) if is_max else seeds, seeds]
    operands = [*(cast(builder, operand, dtype) for operand in operands), *rest]
    (dx,) = blockwise(builder, name, operands, own, halos.counts, shared=(3,) * len(rest))
    return cast(builder, halos.operand_gradient(dx), x.dtype)


define("pool2d", _kernel(_pool, 1), _pool_rule)
define("pool2d_grad", _kernel(_pool_grad, 3), gradient_rule(_pool_grad_rule, "x0 y0 g0 x1", "x0"))
define("pool3d", _kernel(_pool), _pool_rule)
define("pool3d_grad", _kernel(_pool_grad), gradient_rule(_pool_grad_rule, "x0 y0 g0", "x0"))
for _name in ("pool2d", "pool3d"):
    expand_as_kernel(_name, partial(_expand, _name))
    expand_as_kernel(f"{_name}_grad", partial(_expand_grad, f"{_name}_grad"))
define("max_pool2d_with_index", _kernel(_pool_with_index), _with_index_rule)
define("max_pool2d_with_index_grad", _pool_with_index_grad, gradient_rule(_with_index_rule, "x0 y1 g0", "x0"))


def _interpolation(low: Array, high: Array, bins: int, n: int, ratio: int, aligned: bool) -> Array:
    """Along one dimension, the weight of each of `n` pixels in each bin of each region."""
    step = ((high - low) if aligned else np.maximum(high - low, 1))[:, None, None] / bins
    samples = np.full_like(step, ratio) if ratio > 0 else np.ceil(step)
    turn = np.arange(int(samples.max(initial=1)), dtype=step.dtype)
    share = 1 / np.maximum(samples, 1)
    at = low[:, None, None] + step * (np.arange(bins, dtype=step.dtype)[:, None] + (turn + 0.5) * share)
    counted = (turn < samples) & (at >= -1) & (at <= n)
    nearness = np.maximum(1 - np.abs(np.clip(at, 0, n - 1)[..., None] - np.arange(n, dtype=step.dtype)), 0)
    return np.asarray((nearness * (counted * share)[..., None]).sum(2))


def _roi_align(
    x: Array, boxes: Array, counts: Array | None, grad: Array | None = None,
    *, pooled_height: int = 1, pooled_width: int = 1, spatial_scale: float = 1.0, sampling_ratio: int = -1,
    aligned: bool = False,
) -> Array:  # fmt: skip
    """Bilinear sampling is a matrix product on each side of an image. Given `grad`, the gradient."""
    left, top, right, bottom = (boxes * spatial_scale - (0.5 if aligned else 0.0)).T
    down = _interpolation(top, bottom, pooled_height, x.shape[2], sampling_ratio, aligned)[:, None]
    across = _interpolation(left, right, pooled_width, x.shape[3], sampling_ratio, aligned)[:, None]
    stops = [len(boxes)] if counts is None or len(x) == 1 else np.cumsum(counts).tolist()
    if len(x) > 1 and (counts is None or len(stops) != len(x) or stops[-1] != len(boxes)):
        raise ValueError(f"the counts must share the {len(boxes)} boxes among the {len(x)} images")
    shape = (len(boxes), x.shape[1], pooled_height, pooled_width) if grad is None else x.shape
    result = np.zeros(shape, x.dtype)
    for image, own in enumerate(map(slice, [0, *stops], stops)):
        if grad is None:
            result[own] = down[own] @ x[image] @ across[own].swapaxes(2, 3)
        else:
            result[image] = np.tensordot(grad[own] @ across[own], down[own, 0], ((0, 2), (0, 1))).swapaxes(
                1, 2
            )
    return result


def _roi_align_rule(call: Call) -> Rule:
    """With several images, which one a box belongs to depends on its place in the list."""
    x, boxes, attrs = call.tensor(0), call.tensor(1), call.attrs
    regions = ("box", boxes.shape[0]) if x.shape[0] == 1 else boxes.shape[0]
    result = (regions, "channel", attrs.get("pooled_height", 1), attrs.get("pooled_width", 1))
    return Rule([(None, "channel", None, None), (regions, 4)], [result], linear=summing(x, (0,)))


define("roi_align", _roi_align, _roi_align_rule)
define("roi_align_grad", _roi_align, gradient_rule(_roi_align_rule, "x0 x1 x2 g0", "x0"))
