"""Running totals. Along a split dimension, ranks pass only the totals of their shards."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from distir.dtypes import Array
from distir.graph.nodes import Value
from distir.layout import DYNAMIC
from distir.ops.builder import NodeBuilder
from distir.ops.carries import LOGARITHMIC, PRODUCT, SUM, SplitScan
from distir.ops.kernel_helpers import conjugate, ints
from distir.ops.paddle.misdeclared import computed_from_minus_one
from distir.ops.registry import amend, define
from distir.ops.rule import Call, Rule
from distir.ops.rule_helpers import axis_of, dims_of, gradient_rule, summing
from distir.ops.tracing import Term, Traced


def _scan(ufunc: np.ufunc, x: Array, axis: int, exclusive: bool, reverse: bool, first: Any) -> Array:
    """`first` is what an exclusive scan starts with."""
    rows = np.moveaxis(np.atleast_1d(x), axis, 0)[:: -1 if reverse else 1]
    totals = ufunc.accumulate(rows, 0, x.dtype)
    if exclusive:
        totals = np.concatenate([np.full_like(totals[:1], first), totals[:-1]])
    return np.moveaxis(totals[:: -1 if reverse else 1], 0, axis).reshape(x.shape)


def _along(call: Call, axis: int, carries: bool = True) -> Rule:
    """If the op `carries` totals from shard to shard, a static dimension splits by its expansion."""
    x = call.tensor(0)
    if call.attrs.get("flatten") and x.ndim != 1:
        return Rule([None], [(DYNAMIC if DYNAMIC in x.shape else math.prod(x.shape),)])
    dim = 0 if call.attrs.get("flatten") else axis_of(axis, x.ndim)
    if carries and x.ndim and x.shape[dim] != DYNAMIC and x.dtype != "bool":
        return Rule([dims_of(x.shape)], [dims_of(x.shape)], expanded=[f"d{dim}"])
    dims = dims_of(x.shape, {dim})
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


def _cumprod_grad(
    x: Array, _: Array, dout: Array, *, dim: int, exclusive: bool = False, reverse: bool = False
) -> Any:
    """By a recurrence from the far end, since dividing the products by `x` fails at a 0."""
    factors, seeds = (np.moveaxis(np.atleast_1d(a), dim, 0) for a in (conjugate(x), dout))
    weights, later = np.empty_like(seeds), np.zeros(seeds.shape[1:], seeds.dtype)
    for at in range(len(seeds))[:: 1 if reverse else -1]:
        weights[at] = later if exclusive else later + seeds[at]
        later = seeds[at] + later * factors[at] if exclusive else weights[at] * factors[at]
    return np.moveaxis(weights, 0, dim).reshape(x.shape) * _scan(
        np.multiply, conjugate(x), dim, True, reverse, 1
    )


def _logarithmic_grad(x: Term, out: Term, dout: Term, scan_back: Callable[[Term], Term]) -> Term:
    def part(seeds: Term) -> Term:
        # A total of -inf has only masked terms, which get no gradient.
        logs = np.where(np.logical_and(seeds > 0, out != -np.inf), np.log(seeds) - out, -np.inf)
        return np.exp(x + scan_back(logs).reshape(x.shape))

    return part(dout) - part(-dout)


def _logcumsumexp_grad(
    x: Array, out: Array, dout: Array, *, axis: int, flatten: bool, exclusive: bool, reverse: bool
) -> Any:
    scan_back = partial(_logcumsumexp, axis=axis, flatten=flatten, exclusive=exclusive, reverse=not reverse)
    return _logarithmic_grad(x, out, dout, scan_back)


def _running_grad(x: Array, indices: Array, dout: Array, *, axis: int) -> Array:
    dx = np.zeros(x.shape or (1,), dout.dtype)
    places: list[Array] = list(np.indices(dx.shape, sparse=True))
    places[axis] = indices
    np.add.at(dx, tuple(places), dout)
    return dx.reshape(x.shape)


def _running(best: np.ufunc) -> Callable[..., Any]:
    """cummax or cummin, with the position of the latest best element. NaN beats everything."""

    def kernel(x: Array, *, axis: int) -> tuple[Array, Array]:
        values = _scan(best, x, axis, False, False, None)
        positions = np.indices(x.shape, sparse=True)[axis] if x.ndim else 0
        hits = np.where((x == values) | (x != x), positions, 0)
        return values, _scan(np.maximum, hits, axis, False, False, None)

    return kernel


def _scan_rule(call: Call, carries: bool = True) -> Rule:
    return _along(call, call.attrs["dim" if "dim" in call.attrs else "axis"], carries)


def _real_scan_rule(call: Call) -> Rule:
    return _scan_rule(call, not call.tensor(0).dtype.startswith("complex"))


def _running_rule(call: Call) -> Rule:
    rule = _scan_rule(call, carries=False)
    return replace(rule, results=[*rule.results] * 2, dtypes=[call.tensor(0).dtype, call.attrs["dtype"]])


def _dim(x: Value, axis: Value | int, flatten: bool) -> int:
    given = (axis.tensor.value or ())[0] if isinstance(axis, Value) else axis
    return 0 if flatten else axis_of(int(given), x.ndim)


def _expand_cumsum(
    builder: NodeBuilder, x: Value, axis: Value, *, flatten: bool, exclusive: bool, reverse: bool
) -> Value:
    scan = SplitScan(builder, x, _dim(x, axis, flatten), SUM, exclusive, reverse)
    return scan.of(Traced(builder, x)).cast(x.dtype)


def _expand_cumsum_grad(
    builder: NodeBuilder, x: Value, dout: Value, axis: Value, *, flatten: bool, exclusive: bool, reverse: bool
) -> Value:
    return _expand_cumsum(builder, dout, axis, flatten=flatten, exclusive=exclusive, reverse=not reverse)


def _expand_cumprod(
    builder: NodeBuilder, x: Value, *, dim: int, exclusive: bool = False, reverse: bool = False
) -> Value:
    scan = SplitScan(builder, x, axis_of(dim, x.ndim), PRODUCT, exclusive, reverse)
    return scan.of(Traced(builder, x)).cast(x.dtype)


def _expand_cumprod_grad(
    builder: NodeBuilder,
    x: Value,
    _: Value,
    dout: Value,
    *,
    dim: int,
    exclusive: bool = False,
    reverse: bool = False,
) -> Value:
    scan = SplitScan(builder, x, axis_of(dim, x.ndim), PRODUCT, exclusive, reverse)
    return scan.product_gradient(Traced(builder, x), Traced(builder, dout)).cast(x.dtype)


def _expand_logcumsumexp(
    builder: NodeBuilder, x: Value, *, axis: int, flatten: bool, exclusive: bool, reverse: bool
) -> Value:
    scan = SplitScan(builder, x, _dim(x, axis, flatten), LOGARITHMIC, exclusive, reverse)
    return scan.of(Traced(builder, x)).cast(x.dtype)


def _expand_logcumsumexp_grad(
    builder: NodeBuilder, x: Value, out: Value, dout: Value,
    *, axis: int, flatten: bool, exclusive: bool, reverse: bool,
) -> Value:  # fmt: skip
    scan = SplitScan(builder, x, _dim(x, axis, flatten), LOGARITHMIC, exclusive, not reverse)
    dx: Traced = _logarithmic_grad(Traced(builder, x), Traced(builder, out), Traced(builder, dout), scan.of)
    return dx.cast(x.dtype)


# Paddle's exclusive form is wrong on one element, and in place, which its Executor chooses by itself.
define("cumsum", _cumsum, _cumsum_rule, expand=_expand_cumsum, own_kernel_only=True)
define("cumsum_grad", _cumsum_grad, gradient_rule(_cumsum_rule, "x0 g0 x1", "x0"), expand=_expand_cumsum_grad)
define("cumprod", _cumprod, _scan_rule, expand=_expand_cumprod)
define(
    "cumprod_grad",
    _cumprod_grad,
    gradient_rule(_real_scan_rule, "x0 y0 g0", "x0", linear=()),
    expand=_expand_cumprod_grad,
)
define("logcumsumexp", _logcumsumexp, _scan_rule, expand=_expand_logcumsumexp)
define(
    "logcumsumexp_grad",
    _logcumsumexp_grad,
    gradient_rule(_scan_rule, "x0 y0 g0", "x0", linear=()),
    expand=_expand_logcumsumexp_grad,
)
for _name, _best in (("cummax", np.maximum), ("cummin", np.minimum)):
    define(_name, _running(_best), _running_rule)
    define(f"{_name}_grad", _running_grad, gradient_rule(_running_rule, "x0 y1 g0", "x0"))

amend("cumsum_grad", shape_only=(0,))
amend("cumsum logcumsumexp", corrected=computed_from_minus_one)
