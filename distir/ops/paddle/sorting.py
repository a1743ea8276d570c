"""Sorting, and the ops whose result shape depends on the data."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from distir.dtypes import Array
from distir.layout import DYNAMIC
from distir.ops.kernel_helpers import unbroadcast
from distir.ops.paddle.misdeclared import dynamic_inverse
from distir.ops.prim.gather import ALONG, spread, take
from distir.ops.registry import amend, define
from distir.ops.rule import Call, Rule
from distir.ops.rule_helpers import axis_of, dims_of, gradient_rule
from distir.ops.tracing import Term, along, apply, define_formula, positions

_SHORT_ROW = 128
"""Up to this length, sorting a row is faster than partitioning it first."""

_MOST_BLOCKS = 48
"""The row of a top-k splits over a number of ranks that divides this."""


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


def _candidates(rows: Array, count: int, largest: bool) -> Array | None:
    """The positions of each row's `count` best, in order; None if partitioning would have to break a tie."""
    edge = rows.shape[-1] - count if largest else count - 1
    parted = np.argpartition(rows, edge)
    bar = np.take_along_axis(rows, parted[..., edge : edge + 1], -1)
    if np.any(np.count_nonzero(rows >= bar if largest else rows <= bar, -1) != count) or np.isnan(rows).any():
        return None
    return np.sort(parted[..., edge:] if largest else parted[..., :count])


def _check_count(k: int, n: int) -> None:
    if k < 0 or k > n != DYNAMIC:
        raise ValueError(f"k is {k}, but the dimension has {n} elements")


def _topk(x: Array, k: Array, *, axis: int = -1, largest: bool = True) -> tuple[Any, Any]:
    if not x.ndim:
        return x, 0
    rows, n, count = np.moveaxis(x, axis, -1), x.shape[axis], int(k.item())
    _check_count(count, n)
    chosen = _candidates(rows, count, largest) if n > _SHORT_ROW and 0 < count < n else None
    if chosen is None:
        order = _order(rows, -1, largest)[..., :count]
    else:
        order = np.take_along_axis(chosen, _order(np.take_along_axis(rows, chosen, -1), -1, largest), -1)
    return np.moveaxis(np.take_along_axis(rows, order, -1), -1, axis), np.moveaxis(order, -1, axis)


def _blocks(n: int, k: int) -> int:
    """Into how many equal blocks, of at least k elements, a row is cut so that ranks can share them."""
    most = math.gcd(n, _MOST_BLOCKS)
    return max(
        (blocks for blocks in range(2, most + 1) if not most % blocks and n >= blocks * k > 0), default=1
    )


def _expand_topk(x: Term, k: Term, *, axis: int = -1, largest: bool = True) -> tuple[Term, Term]:
    """Take the best of each block, and then the best of those. Only these candidates are gathered."""
    axis, count = axis_of(axis, x.ndim), int(k.item())
    before, n, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    blocks = _blocks(n, count)

    def best(term: Term, dim: int) -> Any:
        return apply("prim.top_k", term, k=count, axis=dim, largest=largest)

    def merged(term: Term) -> Term:
        return apply("prim.whole_along", term, dim=axis).reshape((*before, blocks * count, *after))

    blocked = x.reshape((*before, blocks, n // blocks, *after))
    values, within = best(blocked, axis + 1)
    places = within + along(positions(blocked, axis) * (n // blocks), axis, blocked.ndim)
    values, order = best(merged(values), axis)
    return values, take(merged(places), order, ALONG, axis)


def _topk_grad(x: Term, order: Term, grad: Term, k: Term = None, *, axis: int = -1) -> Any:
    return spread(x, order, grad, ALONG, axis) if x.ndim else grad


def _argsort_grad(order: Array, x: Array, grad: Array, *, axis: int = -1) -> Any:
    return _topk_grad(x, order, grad, axis=axis)


def _sorted_rule(call: Call) -> Rule:
    """For argsort, and for topk with its operand k."""
    x = call.tensor(0)
    axis, shape = axis_of(call.attrs.get("axis", -1), x.ndim), list(x.shape)
    if call.operands[1:] and x.ndim:
        (shape[axis],) = call.tensor(1).value or (DYNAMIC,)
        if shape[axis] != DYNAMIC:
            _check_count(shape[axis], x.shape[axis])
    result = dims_of(tuple(map(int, shape)), {axis})
    return Rule([dims_of(x.shape, {axis})], [result, result], dtypes=[x.dtype, "int64"])


def _topk_rule(call: Call) -> Rule:
    rule, x = _sorted_rule(call), call.tensor(0)
    axis, k = axis_of(call.attrs.get("axis", -1), x.ndim), call.tensor(1).value
    # The expansion's reshape cannot move a dynamic dimension.
    if not x.ndim or k is None or DYNAMIC in x.shape[axis:]:
        return rule
    row = f"d{axis}"
    units = {row: _blocks(x.shape[axis], int(k[0]))}
    return replace(rule, operands=[dims_of(x.shape)], reductions={row: None}, expanded=[row], units=units)


define("argsort", _argsort, _sorted_rule)
define("argsort_grad", _argsort_grad, gradient_rule(_sorted_rule, "y1 x0 g0", "x0"))
define_formula("topk", _expand_topk, _topk_rule, kernel=_topk)
define_formula("topk_grad", _topk_grad, gradient_rule(_topk_rule, "x0 y1 g0 x1", "x0"))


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

amend("topk_grad", shape_only=(0,))
amend("unique", corrected=dynamic_inverse)
