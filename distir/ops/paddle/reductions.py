"""Ops that remove dimensions by reducing over them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from distir.dtypes import NARROW, Array, name_of
from distir.layout import DYNAMIC, Tensor
from distir.layout.tensor import ITEM_SIZES
from distir.ops.kernel_helpers import converted, limits_of
from distir.ops.registry import amend, define, full_name
from distir.ops.rule import Call, Rule
from distir.ops.rule_helpers import RuleOf, axes_of, dims_of, factors_in, gradient_rule, reduced_dims, summing
from distir.ops.tracing import (
    Axes,
    Term,
    Traced,
    along,
    count,
    expansion_of,
    extent,
    integer_count,
    known_ints,
    positions,
    repeated,
)


class Over(NamedTuple):
    """What a reduction removes, however its op spells that, and the op's other attributes."""

    axes: Axes
    keepdim: bool
    attrs: Mapping[str, Any]


_SPELLINGS = ("axis", "keepdim", "keep_dim", "keepdims", "reduce_all", "asvector", "flatten")
_ATTRS = (*_SPELLINGS, "dtype", "porder", "epsilon", "correction")


def _over(ndim: int, operand: Axes | None, attrs: Mapping[str, Any]) -> Over:
    axes = np.ravel(attrs.get("axis", ())).tolist() if operand is None else operand
    every = attrs.get("reduce_all") or attrs.get("asvector") or attrs.get("flatten")
    keepdim = attrs.get("keepdim") or attrs.get("keep_dim") or attrs.get("keepdims")
    return Over(axes_of(() if every else axes, ndim), bool(keepdim), attrs)


def _over_of(call: Call, count: int = 1) -> Over:
    return _over(call.tensor(0).ndim, call.ints(count) if len(call.operands) > count else None, call.attrs)


def _reducing(call: Call, pending: str | None, *, expanded: bool = False, **fields: Any) -> Rule:
    """A reduction's rule. `pending` is what is left to do once a reduced dimension is split."""
    dims, over = dims_of(call.tensor(0).shape), _over_of(call)
    gone = factors_in(dims[axis] for axis in over.axes)
    result = reduced_dims(dims, over.axes, over.keepdim)
    return Rule([dims], [result], dict.fromkeys(gone, pending), expanded=gone if expanded else (), **fields)


def _define(
    name: str,
    kernel: Callable[..., Any],
    rule: RuleOf,
    formula: Callable[..., Any] | None = None,
    tensors: int = 1,
    **parts: Any,
) -> None:
    """Enter a reduction. The `formula`, often the kernel itself, is its expansion.

    Both take the first `tensors` operands and an `Over`. In the op, an axes operand may follow those.
    """

    def spelled(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*operands: Term, **attrs: Any) -> Any:
            axes = known_ints(operands[tensors]) if len(operands) > tensors else None
            return function(*operands[:tensors], _over(operands[0].ndim, axes, attrs))

        return call

    expand = formula and expansion_of(full_name(name), spelled(formula), rule)
    define(name, spelled(kernel), rule, expand=expand, extra_attrs=_ATTRS, **parts)


def _define_gradient(
    name: str,
    kernel: Callable[..., Any],
    forward: RuleOf,
    operands: str,
    expands: bool = False,
    **fields: Any,
) -> None:
    """Enter a reduction's gradient, whose kernel gets its operands with the reduced dimensions put back.

    If it `expands`, the kernel needs those dimensions whole, and is a formula.
    """

    def restored(result: Term, x: Term, over: Over) -> Term:
        if not isinstance(x, Traced):  # Paddle may give a scalar the shape [1]
            return result.reshape([1 if dim in over.axes else n for dim, n in enumerate(x.shape)])
        return np.expand_dims(result, () if over.keepdim else over.axes)

    def formula(x: Term, *rest: Any) -> Any:
        *results, over = rest
        return repeated(kernel(x, *(restored(result, x, over) for result in results), over), x, over.axes)

    def rule(call: Call) -> Rule:
        dims, over = dims_of(call.tensor(0).shape), _over_of(call, tensors)
        return replace(
            mirrored(call), expanded=factors_in(dims[axis] for axis in over.axes) if expands else ()
        )

    tensors = len(operands.removesuffix(" x1").split())
    mirrored = gradient_rule(forward, operands, "x0", **fields)
    _define(f"{name}_grad", formula, rule, formula if expands else None, tensors)


def _reduce(ufunc: Any, x: Term, over: Over, **options: Any) -> Any:
    return ufunc.reduce(x, over.axes, keepdims=over.keepdim, **options)


def _total(x: Term, over: Over) -> Any:
    return _reduce(np.add, x, over, dtype=x.dtype)


def _sum_dtype(dtype: str, attrs: Mapping[str, Any]) -> str:
    if ITEM_SIZES.get(attrs.get("dtype", "")):
        return str(attrs["dtype"])
    return "int64" if dtype in ("bool", "int32") else dtype


def _sum(x: Array, over: Over) -> Any:
    return _total(converted(x, _sum_dtype(name_of(x.dtype), over.attrs)), over)


def _sum_rule(call: Call) -> Rule:
    x = call.tensor(0)
    dtype = _sum_dtype(x.dtype, call.attrs)
    linear = summing(x, {0}) if dtype == x.dtype else ()
    return _reducing(call, "any" if dtype == "bool" else "sum", linear=linear, dtypes=[dtype])


def _mean(x: Term, over: Over) -> Any:
    if x.dtype.kind in "fc":
        return _total(x, over) / count(x, over.axes)
    total = _total(x.astype(np.int64), over)
    return total != 0 if x.dtype == bool else np.sign(total) * (np.abs(total) // integer_count(x, over.axes))


def _scaled_sum(x: Tensor, axes: Axes) -> str | None:
    """A sum stays pending through the division only if the count is known and nothing rounds after."""
    known = all(x.shape[axis] != DYNAMIC for axis in axes)
    return "sum" if known and x.is_float and x.dtype not in NARROW else None


def _mean_rule(call: Call) -> Rule:
    x = call.tensor(0)
    if x.dtype == "bool":
        return _reducing(call, "any")
    linear = summing(x, {0}) if x.is_float else ()
    return _reducing(call, _scaled_sum(x, _over_of(call).axes), expanded=True, linear=linear)


_define("sum", _sum, _sum_rule)
_define_gradient("sum", lambda x, dout, over: dout, _sum_rule, "x0 g0 x1")
for _name, _operands in (("mean", "x0 g0 x1"), ("mean_all", "x0 g0")):
    _define(_name, _mean, _mean_rule, _mean)
    _define_gradient(
        _name, lambda x, dout, over: dout / count(x, over.axes), _mean_rule, _operands, expands=True
    )


def _closed(kind: str, dtype: str | None = None) -> RuleOf:
    """The rule of a reduction that can be finished across ranks, and so lets its own kind through."""

    def rule(call: Call) -> Rule:
        passes = dtype in (None, call.tensor(0).dtype)
        return _reducing(call, kind, linear=[(kind, {0})] if passes else (), dtypes=[dtype])

    return rule


def _max(x: Term, over: Over) -> Any:
    return _reduce(np.maximum, x, over, initial=limits_of(x.dtype)[0])


def _min(x: Term, over: Over) -> Any:
    return _reduce(np.minimum, x, over, initial=limits_of(x.dtype)[1])


def _extremum_grad(x: Term, out: Term, dout: Term, over: Over) -> Any:
    """Ties share the gradient evenly."""
    # Paddle's `equal` would overlook differences below 1e-15.
    hits = np.logical_and(x <= out, x >= out).astype(dout.dtype)
    return hits * (dout / hits.sum(over.axes, keepdims=True))


for _name, _kernel in (("max", _max), ("min", _min)):
    for _prefix, _operands in (("", "x0 y0 g0 x1"), ("a", "x0 y0 g0")):
        _define(_prefix + _name, _kernel, _closed(_name))
        _define_gradient(_prefix + _name, _extremum_grad, _closed(_name), _operands, expands=True)
_define("prod", lambda x, over: _reduce(np.multiply, x, over, dtype=x.dtype), _closed("prod"))
_define_gradient(
    "prod", lambda x, out, dout, over: dout * np.conj(out / x), _closed("prod"), "x0 y0 g0 x1", linear=()
)
for _name, _ufunc in (("all", np.logical_and), ("any", np.logical_or)):
    # Paddle declares the operand's type, and gives bool.
    _define(_name, partial(_reduce, _ufunc), _closed(_name, "bool"), dtypes=lambda _: ["bool"])


def _finished(call: Call) -> Rule:
    """The rule of a reduction that ends in a function of the total, which is reduced first."""
    return _reducing(call, None, expanded=True)


def _logsumexp(x: Term, over: Over) -> Any:
    peak = _max(x, over._replace(keepdim=True))
    total = _total(np.exp(x - peak), over)
    return np.log(total) + (peak if over.keepdim else peak.squeeze(over.axes))


def _deviations(x: Term, over: Over) -> Any:
    return x - _mean(x, over._replace(keepdim=True))


def _freedom(x: Term, over: Over) -> Any:
    rest = count(x, over.axes) - over.attrs["correction"]
    return max(rest, 0) if isinstance(rest, int | float) else np.maximum(rest, 0)


def _var(x: Term, over: Over) -> Any:
    return _total(np.square(_deviations(x, over)), over) / _freedom(x, over)


def _var_grad(x: Term, dout: Term, over: Over) -> Any:
    return _deviations(x, over) * (2 * dout / _freedom(x, over))


def _var_rule(call: Call) -> Rule:
    return _reducing(call, _scaled_sum(call.tensor(0), _over_of(call).axes), expanded=True)


_define("logsumexp", _logsumexp, _finished, _logsumexp)
_define_gradient("logsumexp", lambda x, out, dout, over: dout * np.exp(x - out), _finished, "x0 y0 g0")
_define("var", _var, _var_rule, _var)
_define_gradient("var", _var_grad, _var_rule, "x0 g0", expands=True)

_PLAIN_NORMS = {0: "sum", 1: "sum", math.inf: "max", -math.inf: "min"}
"""The orders whose norm takes no root, and so can stay pending."""


def _norm(x: Term, over: Over) -> Any:
    order, size = over.attrs.get("porder", 2), np.abs(x)
    if math.isinf(order):
        return _reduce(np.maximum, size, over, initial=0) if order > 0 else _min(size, over)
    if order == 0:
        return _total((size != 0).astype(size.dtype), over)
    return _total(size ** float(order), over) ** (1 / order)


def _norm_rule(call: Call) -> Rule:
    pending = _PLAIN_NORMS.get(call.attrs.get("porder", 2))
    return _reducing(call, pending, expanded=pending is None)


def _norm_grad(x: Array, out: Array, dout: Array, over: Over) -> Any:
    order = over.attrs.get("porder", 2)
    if math.isinf(order):
        return dout * np.sign(x) * (np.abs(x) == out)
    if order == 0:
        return np.zeros_like(dout)
    # The Frobenius norm has no such attribute, and Paddle adds the same constant.
    share = dout / (out ** (order - 1) + over.attrs.get("epsilon", 1e-12))
    return share * (x if order == 2 else np.sign(x) * np.abs(x) ** (order - 1))


def _squared_norm_rule(call: Call) -> Rule:
    return Rule([dims_of(call.tensor(0).shape)], [(1,)])


_define("p_norm", _norm, _norm_rule, _norm)
_define_gradient("p_norm", _norm_grad, _norm_rule, "x0 y0 g0", linear=())
_define("frobenius_norm", _norm, _norm_rule, _norm)
_define_gradient("frobenius_norm", _norm_grad, _norm_rule, "x0 y0 g0 x1", linear=())
define("squared_l2_norm", lambda x: np.vdot(x, x).reshape(1), _squared_norm_rule)
define(
    "squared_l2_norm_grad",
    lambda x, dout: x * (2 * dout.reshape(())),
    gradient_rule(_squared_norm_rule, "x0 g0", "x0"),
)


def _index_dtype(attrs: Mapping[str, Any]) -> str:
    return "int32" if attrs.get("dtype") == "int32" else "int64"


def _define_search(
    kind: str, best: Callable[..., Any], skip_nan: np.ufunc, worse: np.ufunc, worst: float
) -> None:
    """argmax or argmin: the first of the best elements. Paddle passes over NaN."""

    def kernel(x: Array, over: Over) -> Array:
        values = skip_nan(x, worst) if x.dtype.kind == "f" else x
        axis = over.axes[0] if len(over.axes) == 1 else None
        return converted(getattr(values, f"arg{kind}")(axis, keepdims=over.keepdim), _index_dtype(over.attrs))

    def expand(x: Term, over: Over) -> Term:
        """The least position at which the best element stands."""
        dtype = _index_dtype(over.attrs)
        if x.dtype.kind == "f":
            x = np.where(np.isnan(x), worst, x)
        index = along(positions(x, over.axes[0]), over.axes[0], x.ndim)
        for axis in over.axes[1:]:
            index = index * extent(x, axis) + along(positions(x, axis), axis, x.ndim)
        others = worse(x, best(x, over._replace(keepdim=True)))
        return _min(np.where(others, limits_of(dtype)[1], index.astype(dtype)), over)

    _define(
        f"arg{kind}",
        kernel,
        lambda call: _reducing(call, "min", expanded=True, dtypes=[_index_dtype(call.attrs)]),
        expand,
    )


_define_search("max", _max, np.fmax, np.less, -math.inf)
_define_search("min", _min, np.fmin, np.greater, math.inf)

amend("sum_grad mean_grad mean_all_grad", shape_only=(0,))
amend("prod", multiplies_sizes=True)
