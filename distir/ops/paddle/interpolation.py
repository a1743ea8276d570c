"""Resizing an image, one dimension at a time. A new element is a weighted sum of a few old ones."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from distir.dtypes import Array
from distir.graph.nodes import leaves
from distir.layout import DYNAMIC, Shape
from distir.ops.paddle.windows import spatial_of
from distir.ops.registry import define
from distir.ops.rule import Call, Rule
from distir.ops.rule_helpers import dims_of, gradient_rule, known, moving, summing

Taps = list[tuple[Array, Array | None]]
"""Each term of the sums along one dimension: the old element for every new one, and its weight unless 1."""


class _Axis(NamedTuple):
    """One spatial dimension. `scale` is the factor that was asked for, or 0 if a size was."""

    dim: int
    old: int
    new: int
    scale: float

    def places(self, align_corners: bool, centred: bool, dtype: Any) -> Any:
        """Where each new element lies among the old ones."""
        real, steps = np.dtype(dtype).type, np.arange(self.new, dtype=dtype)
        if align_corners:
            return steps * (real(self.old - 1) / real(max(self.new - 1, 1)))
        ratio = real(1 / self.scale) if self.scale else real(self.old) / real(self.new)
        return ratio * (steps + real(0.5)) - real(0.5) if centred else ratio * steps


def _nearest(axis: _Axis, align_corners: bool, _: int, dtype: Any) -> Taps:
    places = axis.places(align_corners, False, np.float32).astype(np.float64)
    return [(np.floor(places + 0.5 if align_corners else places), None)]


def _linear(axis: _Axis, align_corners: bool, align_mode: int, dtype: Any) -> Taps:
    places = np.maximum(axis.places(align_corners, align_mode == 0, dtype), 0)
    first = np.floor(places)
    return [(first, 1 - (places - first)), (first + 1, places - first)]


def _cubic(axis: _Axis, align_corners: bool, _: int, dtype: Any) -> Taps:
    """Keys's cubic convolution, with a = -0.75."""
    places, a = axis.places(align_corners, True, dtype), -0.75
    taps: Taps = []
    for offset in range(-1, 3):
        t = np.abs(places - (at := np.floor(places) + offset))
        taps.append(
            (at, ((a + 2) * t - (a + 3)) * t * t + 1 if offset in (0, 1) else a * (t - 1) * (t - 2) ** 2)
        )
    return taps


def _axes(
    shape: Shape,
    given: Sequence[Sequence[Any] | None],
    data_format: str,
    fixed: Shape,
    scale: Sequence[float],
) -> list[_Axis]:
    """`given` has the elements of the three optional operands, which overrule the attributes."""
    out_size, size_list, scale_operand = given
    dims = spatial_of(len(shape), data_format)
    if not 1 <= len(dims) <= 3:
        raise ValueError(f"an image has 3 to 5 dimensions, not {len(shape)}")
    scales = list(scale if scale_operand is None else scale_operand)
    scales = [0] * len(dims) if size_list or not scales else (scales * len(dims))[: len(dims)]
    sizes = size_list or out_size or (None if any(scales) else fixed[-len(dims) :])
    if sizes is None:
        pairs = zip((shape[dim] for dim in dims), scales)
        sizes = [
            DYNAMIC if DYNAMIC in (n, factor) else int(np.float32(n) * np.float32(factor))
            for n, factor in pairs
        ]
    return [
        _Axis(dim, shape[dim], int(n), factor) for dim, n, factor in zip(dims, sizes, scales, strict=True)
    ]


def _rule(call: Call) -> Rule:
    """Nearest neighbours at a whole scale repeat each element, so that the image splits where it divides."""
    x, attrs = call.tensor(0), call.attrs
    given = [
        None if slot is None else known(call, at) or [DYNAMIC] * sum(t.size for t in leaves([slot]))
        for at, slot in enumerate(call.operands[1:4], 1)
    ]
    picks = attrs["interp_method"] == "nearest"
    before, after = list(dims_of(x.shape)), list(dims_of(x.shape))
    fixed = attrs["out_d"], attrs["out_h"], attrs["out_w"]
    for dim, old, new, scale in _axes(x.shape, given, attrs["data_format"], fixed, attrs["scale"]):
        # With other scales, the rounding of 1 / scale depends on where a shard starts.
        repeats = picks and not attrs["align_corners"] and not any(given) and scale in (1, 2, 4, 8, 16)
        before[dim], after[dim] = (before[dim], (f"d{dim}", new)) if repeats and old > 0 else (None, new)
    return Rule([tuple(before)], [tuple(after)], linear=moving(x) if picks else summing(x, {0}))


def _define(name: str, taps_of: Callable[[_Axis, bool, int, Any], Taps], planar: bool = False) -> None:
    """Paddle's `planar` kernels take a single new element from the start, and the others from the middle."""

    def steps(x: Array, operands: Sequence[Any], attrs: dict[str, Any]) -> Iterator[tuple[_Axis, Taps]]:
        given = [None if slot is None else np.hstack(leaves([slot])).tolist() for slot in operands]
        fixed = attrs["out_d"], attrs["out_h"], attrs["out_w"]
        axes = _axes(x.shape, given, attrs["data_format"], fixed, attrs["scale"])
        if any(axis.new < 1 and axis.old for axis in axes):
            raise ValueError(f"an image cannot take the size {[axis.new for axis in axes]}")
        for axis in axes if any(axis.old != axis.new for axis in axes) else ():
            axis = axis._replace(scale=np.inf) if planar and axis.new == 1 else axis
            taps = taps_of(axis, attrs["align_corners"], attrs["align_mode"], np.result_type(x, np.float32))
            column = (-1, *[1] * (x.ndim - axis.dim - 1))
            yield (
                axis,
                [
                    (
                        np.clip(at, 0, axis.old - 1).astype(np.intp),
                        None if weight is None else weight.reshape(column),
                    )
                    for at, weight in taps
                ],
            )

    def forward(x: Array, out_size: Any, sizes: Any, scale_operand: Any, **attrs: Any) -> Array:
        for axis, taps in steps(x, (out_size, sizes, scale_operand), attrs):
            first, *rest = (_weighted(x.take(at, axis.dim), weight) for at, weight in taps)
            x = sum(rest, first)
        return x

    def backward(x: Array, out_size: Any, sizes: Any, scale_operand: Any, dout: Array, **attrs: Any) -> Array:
        for axis, taps in steps(x, (out_size, sizes, scale_operand), attrs):
            total = np.zeros((*dout.shape[: axis.dim], axis.old, *dout.shape[axis.dim + 1 :]), dout.dtype)
            for at, weight in taps:
                np.add.at(total.swapaxes(0, axis.dim), at, _weighted(dout, weight).swapaxes(0, axis.dim))
            dout = total
        return dout

    attrs = ("data_format", "out_d", "out_h", "out_w", "scale", "align_corners", "align_mode")
    define(name, forward, _rule, extra_attrs=attrs)
    define(
        f"{name}_grad",
        backward,
        gradient_rule(_rule, "x0 x1 x2 x3 g0", "x0"),
        extra_attrs=attrs,
        shape_only=(0,),
    )


def _weighted(x: Array, weight: Array | None) -> Array:
    return x if weight is None else x * weight


_define("nearest_interp", _nearest)
_define("linear_interp", _linear)
_define("bilinear_interp", _linear, planar=True)
_define("trilinear_interp", _linear)
_define("bicubic_interp", _cubic, planar=True)
