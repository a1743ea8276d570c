"""Grids of coordinates, and the sampling of an image at them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from distir.dtypes import Array
from distir.graph.nodes import leaves
from distir.layout import DYNAMIC, Shape, Tensor
from distir.ops.kernel_helpers import converted, ints
from distir.ops.registry import define
from distir.ops.rule import Call, Dims, Rule
from distir.ops.rule_helpers import dims_of, gradient_rule, known, moving, summing


def _pixels(coordinate: Array, n: int, padding_mode: str, align_corners: bool) -> tuple[Array, Any]:
    """Coordinates from -1 to 1 as places among `n` pixels, and the slope of that mapping."""
    span, margin = (n - 1, 0.0) if align_corners else (n, 0.5)
    place, slope = (coordinate + 1) * (span / 2) - margin, span / 2
    if padding_mode == "reflection" and span:
        turned = np.abs(place + margin) % (2 * span)
        slope = slope * np.where((place + margin < 0) == (turned > span), 1, -1).astype(place.dtype)
        place = np.minimum(turned, 2 * span - turned) - margin
    if padding_mode != "zeros":
        slope, place = slope * ((place > 0) & (place < n - 1)).astype(place.dtype), np.clip(place, 0, n - 1)
    return place, slope


class _Corner(NamedTuple):
    """One neighbour of every point. Each array is batch x points."""

    pixel: Array
    inside: Array
    weights: list[Array]
    slopes: list[Any]
    """Of each coordinate's weight, by that coordinate."""

    def read(self, pixels: Array) -> Array:
        """From batch x pixels x channels."""
        return np.where(self.inside[..., None], pixels[np.arange(len(pixels))[:, None], self.pixel], 0)


def _corners(x: Array, grid: Array, mode: str, padding_mode: str, align_corners: bool) -> Iterator[_Corner]:
    if mode not in ("bilinear", "nearest") or padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(f"there is no mode {mode!r} with the padding {padding_mode!r}")
    points = grid.reshape(len(grid), math.prod(grid.shape[1:-1]), grid.shape[-1])
    sizes, sides = x.shape[:1:-1], list[list[tuple[Any, Any, Any]]]()  # a point lists the innermost first
    for coordinate, n in zip(np.moveaxis(points, -1, 0), sizes, strict=True):
        place, slope = _pixels(coordinate, n, padding_mode, align_corners)
        low = np.floor(place)
        linear = [(low, low + 1 - place, -slope), (low + 1, place - low, slope)]
        sides.append([(np.rint(place), np.ones_like(place), 0)] if mode == "nearest" else linear)
    for corner in itertools.product(*sides):
        places, weights, slopes = map(list, zip(*corner))
        inside = np.all([(place >= 0) & (place < n) for place, n in zip(places, sizes)], axis=0)
        held = [np.where(inside, place, 0).astype(np.intp) for place in places]
        yield _Corner(np.asarray(np.ravel_multi_index(held[::-1], x.shape[2:])), inside, weights, slopes)


def _channels_last(x: Array) -> Array:
    return x.reshape(*x.shape[:2], math.prod(x.shape[2:])).swapaxes(1, 2)


def _grid_sample(
    x: Array, grid: Array, *, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool = True
) -> Array:
    pixels = np.ascontiguousarray(_channels_last(x))
    corners = _corners(x, grid, mode, padding_mode, align_corners)
    mixed: Any = sum(corner.read(pixels) * np.prod(corner.weights, axis=0)[..., None] for corner in corners)
    return np.reshape(mixed.swapaxes(1, 2), (*x.shape[:2], *grid.shape[1:-1]))


def _grid_sample_grad(
    x: Array, grid: Array, dout: Array,
    *, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool = True,
) -> tuple[Array, Array]:  # fmt: skip
    pixels, dout = np.ascontiguousarray(_channels_last(x)), _channels_last(dout)
    dx, dgrid = np.zeros_like(pixels), np.zeros((*dout.shape[:2], grid.shape[-1]), grid.dtype)
    for corner in _corners(x, grid, mode, padding_mode, align_corners):
        shares = (dout * np.prod(corner.weights, axis=0)[..., None])[corner.inside]
        np.add.at(dx, (np.nonzero(corner.inside)[0], corner.pixel[corner.inside]), shares)
        pull = (corner.read(pixels) * dout).sum(-1)
        for at, slope in enumerate(corner.slopes):
            dgrid[..., at] += pull * slope * np.prod(corner.weights[:at] + corner.weights[at + 1 :], axis=0)
    return dx.swapaxes(1, 2).reshape(x.shape), dgrid.reshape(grid.shape)


def _grid_sample_rule(call: Call) -> Rule:
    x, grid = call.tensor(0), call.tensor(1)
    if x.ndim not in (4, 5) or grid.ndim != x.ndim or grid.shape[-1] not in (x.ndim - 2, DYNAMIC):
        raise ValueError(f"{grid} holds no points of {x}")
    points = dims_of(grid.shape[1:-1], prefix="p")
    return Rule(
        [("n", "c", *x.shape[2:]), ("n", *points, None)],
        [("n", "c", *points)],
        linear=summing(x, {0}),
        multipliers={1},
        flops=2**x.ndim * Tensor((*x.shape[:2], *grid.shape[1:-1])).size,
    )


define("grid_sample", _grid_sample, _grid_sample_rule)
define(
    "grid_sample_grad",
    _grid_sample_grad,
    gradient_rule(_grid_sample_rule, "x0 x1 g0", "x0 x1"),
)


def _base_grid(sizes: Sequence[int], align_corners: bool, dtype: Any) -> Array:
    """Each pixel's coordinates, the innermost first, and then a 1."""
    lines = [np.linspace(-1, 1, n) * (1 if align_corners else (n - 1) / n) for n in sizes]
    return np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(sizes)], -1).astype(dtype)


def _affine_grid(theta: Array, shape: Array, *, align_corners: bool = True) -> Any:
    return np.einsum("...j,nij->n...i", _base_grid(ints(shape)[2:], align_corners, theta.dtype), theta)


def _affine_grid_grad(theta: Array, dout: Array, _: Array, *, align_corners: bool = True) -> Any:
    base, spatial = _base_grid(dout.shape[1:-1], align_corners, dout.dtype), range(dout.ndim - 2)
    return np.tensordot(dout, base, ([dim + 1 for dim in spatial], list(spatial)))


def _affine_grid_rule(call: Call) -> Rule:
    theta, shape = call.tensor(0), known(call, 1)
    sizes = shape[2:] if shape else (DYNAMIC,) * (sum(each.size for each in leaves(call.operands[1:])) - 2)
    return Rule([("n", "i", None)], [("n", *sizes, "i")], linear=summing(theta, {0}))


def _planar(call: Call) -> list[Shape | None]:
    """Given a computed shape, Paddle declares a grid of three dimensions, whichever it is."""
    theta = leaves(call.operands)[0].shape
    is_planar = theta[1:] == (2, 3) and any(each.ndim == 5 for each in leaves(call.results or ()))
    return [(theta[0], DYNAMIC, DYNAMIC, 2)] if is_planar else []


define("affine_grid", _affine_grid, _affine_grid_rule, corrected=_planar, unread_sizes={1: 2})
define(
    "affine_grid_grad", _affine_grid_grad, gradient_rule(_affine_grid_rule, "x0 g0 x1", "x0"), shape_only=(0,)
)


def _meshgrid_rule(call: Call) -> Rule:
    lines = call.tensors(0)
    dims = dims_of(tuple(line.shape[0] if line.ndim else 1 for line in lines))
    given: list[Dims] = [(dim,)[: line.ndim] for dim, line in zip(dims, lines)]
    # Along another line's factor a result only repeats itself, which a rank's shard does too.
    return Rule([given], [[dims] * len(lines)], linear=moving(lines[0]))


def _meshgrid_grad(lines: list[Array], douts: list[Array]) -> list[Array]:
    sums = (np.moveaxis(dout, at, 0).sum(tuple(range(1, dout.ndim))) for at, dout in enumerate(douts))
    return [total.reshape(line.shape) for line, total in zip(lines, sums)]


define("meshgrid", lambda lines: list(np.meshgrid(*lines, indexing="ij")), _meshgrid_rule)
define("meshgrid_grad", _meshgrid_grad, gradient_rule(_meshgrid_rule, "x0 g0", "x0"), shape_only=(0,))


def _define_triangle(name: str, rows: str, columns: str, is_lower: bool) -> None:
    """The coordinates of the elements on one side of a diagonal."""

    def kernel(**attrs: Any) -> Array:
        indices = np.tril_indices if is_lower else np.triu_indices
        return converted(indices(attrs[rows], attrs["offset"], attrs[columns]), attrs["dtype"])

    def rule(call: Call) -> Rule:
        height, width, offset = call.attrs[rows], call.attrs[columns], call.attrs["offset"]

        def staircase(n: int) -> int:
            return max(n, 0) * (n + 1) // 2

        def lower(edge: int) -> int:
            """The first row has `edge` elements, each later one has one more, and none exceeds the width."""
            first, last = edge - 1, edge - 1 + height
            return staircase(last) - staircase(first) - staircase(last - width) + staircase(first - width)

        return Rule([], [(2, lower(offset + 1) if is_lower else height * width - lower(offset))])

    define(name, kernel, rule, extra_attrs=(rows, columns, "offset", "dtype"))


_define_triangle("tril_indices", "rows", "cols", is_lower=True)
_define_triangle("triu_indices", "row", "col", is_lower=False)
