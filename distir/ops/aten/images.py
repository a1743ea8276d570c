"""Ops on each plane of an image: poolings, resizings and the pads that repeat rows. The planes stay whole.

Along each dimension, such an op is described by its *taps*: the rows that each row of the result reads.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from distir.dtypes import Array
from distir.layout import Shape
from distir.ops.aten.entries import define_op, local_size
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
    "output_size", "align_corners", "scales", "scales_d", "scales_h", "scales_w",
)  # fmt: skip


def _each(given: int | Shape, count: int) -> Shape:
    """A single number stands for every dimension."""
    return (given,) * count if isinstance(given, int) else given * count if len(given) == 1 else given


def _sliding(
    sizes: Shape, kernel_size: Shape, stride: Shape = (), padding: Shape = (0,), dilation: Shape = (1,),
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
) -> list[_Taps]:  # fmt: skip
    found = []
    settings = (_each(each, len(sizes)) for each in (kernel_size, stride or kernel_size, padding, dilation))
    for n, size, step, pad, gap in zip(sizes, *settings):
        room = n + 2 * pad - gap * (size - 1) - 1 + (step - 1 if ceil_mode else 0)
        starts = np.arange(room // step + 1) * step - pad
        rows = starts[starts < n] + gap * np.arange(size)[:, None]
        is_inside = (rows >= 0) & (rows < n)
        divisors = (rows < n + pad if count_include_pad else is_inside).sum(0)
        weights = divisor_override ** (-1 / len(sizes)) if divisor_override else 1 / np.maximum(divisors, 1)
        found.append(_Taps(np.where(is_inside, rows, _NONE), weights))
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


def _nearest(centre: float) -> Callable[..., _Taps]:
    def taps(n: int, count: int, step: Any, _: bool) -> _Taps:
        places = (np.arange(count, dtype=np.float32) + centre) * np.float32(step)
        return _Taps(np.minimum(places.astype(np.int64), n - 1)[None])

    return taps


def _places(n: int, count: int, step: float, align_corners: bool) -> Array:
    rows = np.arange(count)
    return np.asarray(rows * ((n - 1) / max(count - 1, 1)) if align_corners else (rows + 0.5) * step - 0.5)


def _linear(n: int, count: int, step: float, align_corners: bool) -> _Taps:
    places = np.maximum(_places(n, count, 1 if n == count else step, align_corners), 0)
    rows = np.floor(places).astype(np.int64) + np.arange(2)[:, None]
    return _Taps(np.minimum(rows, n - 1), 1 - np.abs(rows - places))


def _cubic(n: int, count: int, step: float, align_corners: bool) -> _Taps:
    """Keys's cubic convolution, with a = -0.75."""
    places = _places(n, count, step, align_corners)
    rows = np.floor(places).astype(np.int64) + np.arange(-1, 3)[:, None]
    gap = np.abs(rows - places)
    weights = np.where(
        gap <= 1, (1.25 * gap - 2.25) * gap * gap + 1, -0.75 * (((gap - 5) * gap + 8) * gap - 4)
    )
    return _Taps(np.clip(rows, 0, n - 1), weights)


def _resizing(taps: Callable[..., _Taps]) -> TapsOf:
    def taps_of(
        sizes: Shape, output_size: Shape, align_corners: bool = False, **scales: float
    ) -> list[_Taps]:
        names = ["scales"] if len(sizes) == 1 else ["scales_d", "scales_h", "scales_w"][-len(sizes) :]
        return [
            taps(n, count, 1 / scales[name] if scales.get(name, 0) > 0 else n / count, align_corners)
            for n, count, name in zip(sizes, output_size, names)
        ]

    return taps_of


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


def _to_maxima(grad: Any, x: Any, places: Any, rank: int) -> Any:
    def flat(array: Any) -> Any:
        return array.reshape(*array.shape[:-rank], math.prod(array.shape[-rank:]))

    return spread(flat(x), flat(places), flat(grad), ALONG, x.ndim - rank).reshape(x.shape)


def _planes(shape: Shape, rank: int) -> Any:
    return dims_of(shape, range(len(shape) - rank, len(shape)))


def _define(name: str, rank: int, taps_of: TapsOf, is_max: bool = False, keeps_input: bool = True) -> None:
    """Enter an op on the last `rank` dimensions, and its backward op, which may take its input or its size."""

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

    def backward(
        grad: Any, x: Any = None, places: Any = None, *, input_size: Shape = (), **attrs: Any
    ) -> Any:
        if is_max:
            return _to_maxima(grad, x, places, rank)
        shape = input_size or x.shape
        own = {"output_size": grad.shape[-rank:]} if taps_of is _adaptive else {}
        return _unmixed(grad, shape, every(shape, attrs | own))

    def backward_rule(call: Call) -> Rule:
        result = _planes(call.tensor(1).shape if keeps_input else call.attrs["input_size"], rank)
        operands = [_planes(call.tensor(at).shape, rank) for at in range(len(call.operands))]
        return Rule(operands, [result], linear=summing(call.tensor(0), {0}))

    facts: dict[str, Any] = {"shape_only": (1,)} if keeps_input else {"localize": local_size("input_size")}
    define_op(name, forward, rule, extra_attrs=_ATTRS, bounded={0} if is_max else False)
    define_op(f"{name}_backward", backward, backward_rule, extra_attrs=_ATTRS, gradient=True, **facts)


for _rank in (2, 3):
    _define(f"avg_pool{_rank}d", _rank, _sliding)
    _define(f"max_pool{_rank}d_with_indices", _rank, _sliding, is_max=True)
    _define(f"_adaptive_avg_pool{_rank}d", _rank, _adaptive)
    _define(f"adaptive_max_pool{_rank}d", _rank, _adaptive, is_max=True)
for _rank, _prefix in enumerate(("", "bi", "tri"), 1):
    _define(f"reflection_pad{_rank}d", _rank, _padding("reflect"))
    _define(f"replication_pad{_rank}d", _rank, _padding("replicate"))
    _define(f"upsample_nearest{_rank}d", _rank, _resizing(_nearest(0)), keeps_input=False)
    _define(f"_upsample_nearest_exact{_rank}d", _rank, _resizing(_nearest(0.5)), keeps_input=False)
    _define(f"upsample_{_prefix}linear{_rank}d", _rank, _resizing(_linear), keeps_input=False)
_define("upsample_bicubic2d", 2, _resizing(_cubic), keeps_input=False)
