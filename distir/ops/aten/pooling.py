"""Ops on each plane of an image: poolings, and the pads that repeat rows. The planes stay whole.

Along each dimension, such an op is described by its *taps*: the rows that each row of the result reads.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from distir.dtypes import Array
from distir.layout import Shape
from distir.ops.aten.entries import define_op
from distir.ops.aten.slicing import margins_of
from distir.ops.paddle.slicing import padded
from distir.ops.prim.gather import ALONG, SELECT, spread, take
from distir.ops.rule import Call, Rule
from distir.ops.rule_helpers import dims_of, summing

_NONE = -1


class _Taps(NamedTuple):
    """For each tap and each row of the result, the row that it reads, or `_NONE`, and its weight."""

    rows: Array
    weights: Any = 1.0


TapsOf = Callable[..., list[_Taps]]
"""From the sizes of a plane and an op's attributes, the taps along each of its dimensions."""
_ATTRS = (
    "kernel_size", "stride", "padding", "dilation", "ceil_mode", "count_include_pad", "divisor_override",
    "output_size",
)  # fmt: skip


def _each(given: int | Shape, count: int) -> Shape:
    """A single number stands for every dimension."""
    return (given,) * count if isinstance(given, int) else given * count if len(given) == 1 else given


def _sliding(
    sizes: Shape, kernel_size: Shape, stride: Shape = (), padding: Shape = (0,), dilation: Shape = (1,),
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
) -> list[_Taps]:  # fmt: skip
    found: list[_Taps] = []
    settings = (_each(each, len(sizes)) for each in (kernel_size, stride or kernel_size, padding, dilation))
    for n, size, step, pad, gap in zip(sizes, *settings):
        room = n + 2 * pad - gap * (size - 1) - 1 + (step - 1 if ceil_mode else 0)
        starts = np.arange(room // step + 1) * step - pad
        rows = starts[(starts < n) | (not ceil_mode)] + gap * np.arange(size)[:, None]
        is_inside = (rows >= 0) & (rows < n)
        divisors = np.maximum((rows < n + pad if count_include_pad else is_inside).sum(0), 1)
        if divisor_override:  # which divides just once
            divisors = 1 if found else divisor_override
        found.append(_Taps(np.where(is_inside, rows, _NONE), 1 / divisors))
    return found


def _adaptive(sizes: Shape, output_size: Shape) -> list[_Taps]:
    found = []
    for n, count in zip(sizes, _each(output_size, len(sizes))):
        starts, stops = np.arange(count) * n // count, -(-np.arange(1, count + 1) * n // count)
        rows = starts + np.arange(np.max(stops - starts, initial=1))[:, None]
        found.append(_Taps(np.where(rows < stops, rows, _NONE), 1 / (stops - starts)))
    return found


def _padding(mode: str) -> TapsOf:
    return lambda sizes, padding: [
        _Taps(padded(np.arange(n), [(before, after)], mode=mode)[None])
        for n, (before, after) in zip(sizes, margins_of(padding))
    ]


def _weights(taps: _Taps, dim: int, like: Array) -> Any:
    """The weights, to broadcast against a tensor that has the taps and the result's rows from `dim` on."""
    weights = np.broadcast_to(taps.weights, taps.rows.shape)
    return weights.astype(like.dtype).reshape(weights.shape + (1,) * (like.ndim - dim - 1))


def _mixed(x: Any, every: Sequence[_Taps]) -> Any:
    for dim, taps in enumerate(every, x.ndim - len(every)):
        x = (take(x, taps.rows, SELECT, dim, ignore=_NONE) * _weights(taps, dim, x)).sum(dim)
    return x


def _unmixed(grad: Any, shape: Shape, every: Sequence[_Taps]) -> Any:
    for dim, taps in enumerate(every, grad.ndim - len(every)):
        like = np.broadcast_to(0, (*grad.shape[:dim], shape[dim], *grad.shape[dim + 1 :]))
        grad = spread(
            like, taps.rows, np.expand_dims(grad, dim) * _weights(taps, dim, grad), SELECT, dim, _NONE
        )
    return grad


def _maxima(x: Any, every: Sequence[_Taps]) -> tuple[Any, Any]:
    """The first maximum of each window, and its place in the flattened plane."""
    plane = x.shape[x.ndim - len(every) :]
    places = np.broadcast_to(np.arange(math.prod(plane)).reshape(plane), x.shape)
    for dim, taps in reversed(list(enumerate(every, x.ndim - len(every)))):
        rows = np.where(taps.rows == _NONE, taps.rows.max(0), taps.rows)
        rows = np.sort(rows, 0)  # a tap outside repeats the last one inside
        best = x.take(rows, dim).argmax(dim, keepdims=True)
        x, places = (np.take_along_axis(each.take(rows, dim), best, dim).squeeze(dim) for each in (x, places))
    return x, places


def _flat(x: Any, rank: int) -> Any:
    return x.reshape(*x.shape[:-rank], math.prod(x.shape[-rank:]))


def _to_maxima(grad: Any, x: Any, places: Any, rank: int) -> Any:
    return spread(_flat(x, rank), _flat(places, rank), _flat(grad, rank), ALONG, x.ndim - rank).reshape(
        x.shape
    )


def _planes(shape: Shape, rank: int) -> Any:
    return dims_of(shape, range(len(shape) - rank, len(shape)))


def _define(name: str, rank: int, taps_of: TapsOf, is_max: bool = False) -> None:
    """Enter an op on the last `rank` dimensions, and its backward op."""

    def every(shape: Shape, attrs: Any) -> list[_Taps]:
        return taps_of(shape[-rank:], **{key: attrs[key] for key in _ATTRS if key in attrs})

    def forward(x: Any, **attrs: Any) -> Any:
        return (_maxima if is_max else _mixed)(x, every(x.shape, attrs))

    def rule(call: Call) -> Rule:
        x = call.tensor(0)
        result = _planes(
            (*x.shape[:-rank], *(taps.rows.shape[1] for taps in every(x.shape, call.attrs))), rank
        )
        if is_max:
            return Rule([_planes(x.shape, rank)], [result, result], dtypes=[x.dtype, "int64"])
        return Rule([_planes(x.shape, rank)], [result], linear=summing(x, {0}) if x.is_float else ())

    def backward(grad: Any, x: Any, places: Any = None, **attrs: Any) -> Any:
        if is_max:
            return _to_maxima(grad, x, places, rank)
        own = {"output_size": grad.shape[-rank:]} if taps_of is _adaptive else {}
        return _unmixed(grad, x.shape, every(x.shape, attrs | own))

    def backward_rule(call: Call) -> Rule:
        operands = [_planes(call.tensor(at).shape, rank) for at in range(len(call.operands))]
        return Rule(operands, [operands[1]], linear=summing(call.tensor(0), {0}))

    define_op(name, forward, rule, extra_attrs=_ATTRS, bounded={0} if is_max else False)
    define_op(f"{name}_backward", backward, backward_rule, extra_attrs=_ATTRS, shape_only=(1,), gradient=True)


for _rank in (2, 3):
    _define(f"avg_pool{_rank}d", _rank, _sliding)
    _define(f"max_pool{_rank}d_with_indices", _rank, _sliding, is_max=True)
    _define(f"_adaptive_avg_pool{_rank}d", _rank, _adaptive)
    _define(f"adaptive_max_pool{_rank}d", _rank, _adaptive, is_max=True)
for _rank in (1, 2, 3):
    _define(f"reflection_pad{_rank}d", _rank, _padding("reflect"))
    _define(f"replication_pad{_rank}d", _rank, _padding("replicate"))


def _patches(plane: Shape, attrs: Any) -> Any:
    """For each tap and each window, its place in the flattened plane, or `_NONE`."""
    settings = {key: attrs[key] for key in ("kernel_size", "stride", "padding", "dilation")}
    down, across = (taps.rows for taps in _sliding(plane, **settings))
    rows, columns = down[:, None, :, None], across[None, :, None, :]
    places = np.where((rows == _NONE) | (columns == _NONE), _NONE, rows * plane[1] + columns)
    return places.reshape(len(down) * len(across), -1)


def _im2col(x: Any, **attrs: Any) -> Any:
    places = _patches(x.shape[-2:], attrs)
    columns = take(_flat(x, 2), places, SELECT, x.ndim - 2, ignore=_NONE)
    return columns.reshape(*x.shape[:-3], x.shape[-3] * len(places), places.shape[1])


def _col2im(x: Any, *, output_size: Shape, **attrs: Any) -> Any:
    places = _patches(plane := _each(output_size, 2), attrs)
    lead = (*x.shape[:-2], x.shape[-2] // len(places))
    like = np.broadcast_to(0, (*lead, math.prod(plane)))
    return spread(like, places, x.reshape(*lead, *places.shape), SELECT, len(lead), _NONE).reshape(
        *lead, *plane
    )


def _columns_rule(call: Call) -> Rule:
    """The columns have a row for each tap of each channel, so channels split only evenly."""
    x, folds = call.tensor(0), "output_size" in call.attrs
    plane = _each(call.attrs["output_size"], 2) if folds else x.shape[-2:]
    taps, windows = _patches(plane, call.attrs).shape
    *batch, channels = (*x.shape[:-2], x.shape[-2] // taps) if folds else x.shape[:-2]
    image, columns = _planes((*batch, channels, *plane), 2), _planes((*batch, channels * taps, windows), 1)
    return Rule([columns if folds else image], [image if folds else columns], linear=summing(x, {0}))


define_op("im2col", _im2col, _columns_rule, extra_attrs=_ATTRS)
define_op("col2im", _col2im, _columns_rule, extra_attrs=_ATTRS)
