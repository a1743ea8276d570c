"""Pooling, one dimension after another, and the pooling of regions of interest."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from distir.dtypes import Array
from distir.layout import DYNAMIC, Shape
from distir.ops.kernel_helpers import ints
from distir.ops.paddle.pool_halos import (
    expand_pool,
    expand_pool_grad,
    expand_with_index,
    expand_with_index_grad,
    halo_dims,
    is_global,
)
from distir.ops.paddle.windows import Window, spatial_of, windows_of
from distir.ops.prim.gather import ALONG, SELECT, spread, take
from distir.ops.rearranging import expand_as_kernel
from distir.ops.registry import amend, define
from distir.ops.rule import Call, Dims, Rule
from distir.ops.rule_helpers import dims_of, gradient_rule, summing
from distir.ops.tracing import along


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


def _halo_rule(call: Call, always: bool = False) -> Rule:
    """Any other dimension that has halos splits too. Windows of one row need none, unless `always`."""
    rule, shape = _windowed_rule(call), call.tensor(0).shape
    halos = {
        f"d{dim}": aligned for dim, aligned in halo_dims(call).items() if always or aligned != shape[dim]
    }

    def split(dims: Any) -> Dims:
        return tuple(
            (f"d{at}", dim) if f"d{at}" in halos and type(dim) is int else dim for at, dim in enumerate(dims)
        )

    return Rule([split(rule.operands[0])], [split(rule.results[0])], expanded=list(halos), ragged=halos)


def _pool_grad_rule(call: Call) -> Rule:
    """Under the average of a whole image, each element's gradient is the same."""
    rule, x = _halo_rule(call), call.tensor(0)
    if not is_global(call) or call.attrs.get("pooling_type") != "avg":
        return rule
    spatial = spatial_of(x.ndim, call.attrs.get("data_format", "NCHW"))
    return replace(rule, operands=[dims_of(x.shape)], expanded=[f"d{dim}" for dim in spatial])


def _pool_rule(call: Call) -> Rule:
    """A dimension that is pooled whole splits too, and leaves the maximum or the average pending.

    Its shards must be even, unless the whole image is pooled: the expansion of that is a reduction.
    """
    rule, x, kind = _halo_rule(call), call.tensor(0), call.attrs.get("pooling_type", "max")
    dims: Any = rule.operands[0]
    result: Any = rule.results[0]
    adapts = call.attrs.get("global_pooling") or call.attrs.get("adaptive")
    pooled = {f"d{dim}": n for dim, n in enumerate(x.shape) if adapts and result[dim] == 1 and n != DYNAMIC}
    rule = replace(
        rule,
        operands=[tuple(f"d{at}" if f"d{at}" in pooled else dim for at, dim in enumerate(dims))],
        reductions=dict.fromkeys(pooled, kind),
        linear=summing(x, (0,)) if kind == "avg" else (),
    )
    if not is_global(call) or 0 in x.shape:
        return replace(rule, units=pooled)
    return replace(rule, expanded=list(pooled), ragged=pooled)


def _with_index_rule(call: Call) -> Rule:
    """The indices count from the start of the image, so it stays whole unless it has halos all round."""
    x, rule = call.tensor(0), _halo_rule(call, always=True)
    image = {f"d{dim}": 1 for dim in range(2, x.ndim)}
    rule = replace(rule, results=[rule.results[0]] * 2, dtypes=[x.dtype, "int32"])
    if len(rule.expanded) < len(image) or call.attrs.get("adaptive"):
        return replace(rule, units=image, expanded=(), ragged={})
    return replace(rule, ragged=image)


define("pool2d", _kernel(_pool, 1), _pool_rule)
define("pool2d_grad", _kernel(_pool_grad, 3), gradient_rule(_pool_grad_rule, "x0 y0 g0 x1", "x0"))
define("pool3d", _kernel(_pool), _pool_rule)
define("pool3d_grad", _kernel(_pool_grad), gradient_rule(_pool_grad_rule, "x0 y0 g0", "x0"))
for _name in ("pool2d", "pool3d"):
    expand_as_kernel(_name, partial(expand_pool, _name))
    expand_as_kernel(f"{_name}_grad", partial(expand_pool_grad, f"{_name}_grad"))
define("max_pool2d_with_index", _kernel(_pool_with_index), _with_index_rule)
define("max_pool2d_with_index_grad", _pool_with_index_grad, gradient_rule(_with_index_rule, "x0 y1 g0", "x0"))
expand_as_kernel("max_pool2d_with_index", expand_with_index)
amend("max_pool2d_with_index_grad", expand=expand_with_index_grad)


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
