"""Running totals. The dimension that one runs along stays whole."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from distir.layout import DYNAMIC
from distir.ops.patterns import Array, axis_of, dims_of, gradient_rule, ints, summing
from distir.ops.registry import define
from distir.ops.rule import Call, Rule


def _scan(ufunc: np.ufunc, x: Array, axis: int, exclusive: bool, reverse: bool, first: Any) -> Array:
    """`first` is what an exclusive scan starts with."""
    rows = np.moveaxis(np.atleast_1d(x), axis, 0)[:: -1 if reverse else 1]
    totals = ufunc.accumulate(rows, 0, x.dtype)
    if exclusive:
        totals = np.concatenate([np.full_like(totals[:1], first), totals[:-1]])
    return np.moveaxis(totals[:: -1 if reverse else 1], 0, axis).reshape(x.shape)


def _along(call: Call, axis: int) -> Rule:
    x = call.tensor(0)
    if call.attrs.get("flatten"):
        return Rule([None], [(DYNAMIC if DYNAMIC in x.shape else math.prod(x.shape),)])
    dims = dims_of(x.shape, {axis_of(axis, x.ndim)})
    return Rule([dims], [dims])


def _cumsum(x: Array, axis: Array, *, flatten: bool, exclusive: bool, reverse: bool) -> Array:
    return _scan(np.add, x.ravel() if flatten else x, 0 if flatten else ints(axis)[0], exclusive, reverse, 0)


def _cumsum_grad(
    x: Array, dout: Array, axis: Array, *, flatten: bool, exclusive: bool, reverse: bool
) -> Array:
    return _cumsum(dout, axis, flatten=flatten, exclusive=exclusive, reverse=not reverse).reshape(x.shape)


def _cumsum_rule(call: Call) -> Rule:
    return replace(_along(call, call.ints(1)[0]), linear=summing(call.tensor(0), {0}))


def _cumprod(x: Array, *, dim: int, exclusive: bool = False, reverse: bool = False) -> Array:
    return _scan(np.multiply, x, dim, exclusive, reverse, 1)


def _logcumsumexp(x: Array, *, axis: int, flatten: bool, exclusive: bool, reverse: bool) -> Array:
    lowest = np.finfo(x.dtype).min
    return _scan(
        np.logaddexp, x.ravel() if flatten else x, 0 if flatten else axis, exclusive, reverse, lowest
    )


def _running(best: np.ufunc) -> Callable[..., Any]:
    """cummax or cummin, with the position of the latest best element. NaN beats everything."""

    def kernel(x: Array, *, axis: int) -> tuple[Array, Array]:
        values = _scan(best, x, axis, False, False, None)
        positions = np.indices(x.shape, sparse=True)[axis] if x.ndim else 0
        hits = np.where((x == values) | (x != x), positions, 0)
        return values, _scan(np.maximum, hits, axis, False, False, None)

    return kernel


def _running_rule(call: Call) -> Rule:
    rule = _along(call, call.attrs["axis"])
    return replace(rule, results=[*rule.results] * 2, dtypes=[call.tensor(0).dtype, call.attrs["dtype"]])


define("cumsum", _cumsum, _cumsum_rule)
define("cumsum_grad", _cumsum_grad, gradient_rule(_cumsum_rule, "x0 g0 x1", "x0"))
define("cumprod", _cumprod, lambda call: _along(call, call.attrs["dim"]))
define("logcumsumexp", _logcumsumexp, lambda call: _along(call, call.attrs["axis"]))
define("cummax", _running(np.maximum), _running_rule)
define("cummin", _running(np.minimum), _running_rule)
