"""Sorting, and the ops whose result shape depends on the data."""

from typing import Any

import numpy as np

from distir.layout import DYNAMIC
from distir.ops.access import ALONG, spread
from distir.ops.patterns import Array, axis_of, dims_of, gradient_rule, unbroadcast
from distir.ops.registry import define
from distir.ops.rule import Call, Rule

_SHORT_ROW = 128
"""Up to this length, sorting a row is faster than partitioning it first."""


def _order(x: Array, axis: int, descending: bool) -> Any:
    """Equal elements keep their order, and NaN is the largest."""
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


def _argsort(x: Array, *, axis: int = -1, descending: bool = False) -> tuple[Any, Any]:
    if not x.ndim:
        return x, 0
    order = _order(x, axis, descending)
    return np.take_along_axis(x, order, axis), order


def _topk(x: Array, k: Array, *, axis: int = -1, largest: bool = True) -> tuple[Any, Any]:
    if not x.ndim:
        return x, 0
    rows, n, count = np.moveaxis(x, axis, -1), x.shape[axis], int(k.item())
    if n > _SHORT_ROW and 0 < count < n:
        parted = np.argpartition(rows, n - count if largest else count - 1)
        chosen = np.sort(parted[..., n - count :] if largest else parted[..., :count])
        order = np.take_along_axis(chosen, _order(np.take_along_axis(rows, chosen, -1), -1, largest), -1)
    else:
        order = _order(rows, -1, largest)[..., :count]
    return np.moveaxis(np.take_along_axis(rows, order, -1), -1, axis), np.moveaxis(order, -1, axis)


def _topk_grad(x: Array, order: Array, grad: Array, k: Array | None = None, *, axis: int = -1) -> Any:
    return spread(x, order, grad, ALONG, axis) if x.ndim else grad


def _argsort_grad(order: Array, x: Array, grad: Array, *, axis: int = -1) -> Any:
    return _topk_grad(x, order, grad, axis=axis)


def _sorted_rule(call: Call) -> Rule:
    """For argsort, and for topk with its operand k."""
    x = call.tensor(0)
    axis, shape = axis_of(call.attrs.get("axis", -1), x.ndim), list(x.shape)
    if call.operands[1:] and x.ndim:
        (shape[axis],) = call.tensor(1).value or (DYNAMIC,)
        if x.shape[axis] != DYNAMIC and shape[axis] > x.shape[axis]:
            raise ValueError(f"k is {shape[axis]}, but the dimension has {x.shape[axis]} elements")
    result = dims_of(tuple(map(int, shape)), {axis})
    return Rule([dims_of(x.shape, {axis})], [result, result], dtypes=[x.dtype, "int64"])


define("argsort", _argsort, _sorted_rule)
define("argsort_grad", _argsort_grad, gradient_rule(_sorted_rule, "y1 x0 g0", "x0"))
define("topk", _topk, _sorted_rule)
define("topk_grad", _topk_grad, gradient_rule(_sorted_rule, "x0 y1 g0 x1", "x0"))


def _masked_select(x: Array, mask: Array) -> Any:
    x, mask = np.broadcast_arrays(x, mask)
    return x[mask]


def _masked_select_grad(x: Array, mask: Array, grad: Array) -> Array:
    filled = np.zeros(np.broadcast_shapes(x.shape, mask.shape), grad.dtype)
    filled[np.broadcast_to(mask, filled.shape)] = grad
    return unbroadcast(filled, x.shape)


def _nonzero(x: Array) -> Array:
    return np.argwhere(x)


def _unique(x: Array, *, axis: tuple[int, ...] = ()) -> tuple[Array, ...]:
    values, first, inverse, counts = np.unique(
        x, True, True, True, axis[0] if axis else None, equal_nan=False
    )
    return values, first, inverse.ravel(), counts


define("masked_select", _masked_select, None)
define("masked_select_grad", _masked_select_grad, None)
define("nonzero", _nonzero, None)
define(
    "unique",
    _unique,
    None,
    dtypes=lambda call: [call.tensor(0).dtype, *[call.attrs.get("dtype", "int64")] * 3],
)
