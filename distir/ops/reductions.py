"""Ops that remove dimensions by reducing over them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from distir.graph.builder import NodeBuilder
from distir.graph.nodes import Value
from distir.layout import DYNAMIC, Tensor
from distir.layout.tensor import ITEM_SIZES
from distir.ops import phrases
from distir.ops.patterns import (
    Array,
    RuleOf,
    axes_of,
    converted,
    dims_of,
    factors_in,
    gradient_rule,
    ints,
    limits_of,
    reduced_dims,
    summing,
    working_dtype,
)
from distir.ops.registry import define
from distir.ops.rule import Call, Rule
from distir.runtime.elements import NARROW, name_of

Axes = tuple[int, ...]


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
    expand: Callable[..., Value] | None = None,
    count: int = 1,
    **parts: Any,
) -> None:
    """`kernel` and `expand` take the first `count` operands and an `Over`; an axes operand may follow."""

    def spelled_kernel(*operands: Array, **attrs: Any) -> Any:
        axes = ints(operands[count]) if len(operands) > count else None
        return kernel(*operands[:count], _over(operands[0].ndim, axes, attrs))

    def spelled_expand(b: NodeBuilder, *operands: Value, **attrs: Any) -> Value:
        assert expand is not None
        axes = phrases.known_ints(operands[count]) if len(operands) > count else None
        return expand(b, *operands[:count], _over(operands[0].ndim, axes, attrs))

    define(name, spelled_kernel, rule, expand=spelled_expand if expand else None, extra_attrs=_ATTRS, **parts)


def _define_gradient(
    name: str,
    kernel: Callable[..., Any],
    forward: RuleOf,
    operands: str,
    expand: Callable[..., Value] | None = None,
    **fields: Any,
) -> None:
    """`kernel` and `expand` get the result and its gradient with the reduced dimensions put back."""

    def kept(x: Array, *rest: Any) -> Any:
        *results, over = rest
        shape = [1 if dim in over.axes else n for dim, n in enumerate(x.shape)]
        return np.broadcast_to(kernel(x, *(result.reshape(shape) for result in results), over), x.shape)

    def kept_expand(b: NodeBuilder, x: Value, *rest: Any) -> Value:
        assert expand is not None
        *results, over = rest
        return expand(
            b, x, *(phrases.unsqueeze(b, y, () if over.keepdim else over.axes) for y in results), over
        )

    def rule(call: Call) -> Rule:
        dims, over = dims_of(call.tensor(0).shape), _over_of(call, count)
        return replace(
            mirrored(call),
            expanded=factors_in(dims[axis] for axis in over.axes) if expand else (),
        )

    count = len(operands.removesuffix(" x1").split())
    mirrored = gradient_rule(forward, operands, "x0", **fields)
    _define(f"{name}_grad", kept, rule, kept_expand if expand else None, count)


def _reduce(ufunc: Any, x: Array, over: Over, **options: Any) -> Any:
    return ufunc.reduce(x, over.axes, keepdims=over.keepdim, **options)


def _total(x: Array, over: Over) -> Any:
    return _reduce(np.add, x, over, dtype=x.dtype)


def _count(x: Array, over: Over) -> int:
    return math.prod(x.shape[axis] for axis in over.axes)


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


def _mean(x: Array, over: Over) -> Any:
    if x.dtype.kind in "fc":
        return _total(x, over) / _count(x, over)
    total = _reduce(np.add, x, over, dtype=np.int64)
    return total != 0 if x.dtype == bool else np.sign(total) * (np.abs(total) // _count(x, over))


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


def _expand_mean(b: NodeBuilder, x: Value, over: Over) -> Value:
    if x.tensor.is_float:
        total = phrases.reduce(b, "sum", phrases.widen(b, x), over.axes, over.keepdim)
        return phrases.cast(b, phrases.per_element(b, total, x, over.axes), x.dtype)
    total = phrases.reduce(b, "sum", phrases.cast(b, x, "int64"), over.axes, over.keepdim)
    return phrases.cast(b, b.op("trunc_divide", total, phrases.count(b, x, over.axes)), x.dtype)


def _expand_mean_grad(b: NodeBuilder, x: Value, dout: Value, over: Over) -> Value:
    share = phrases.cast(b, phrases.per_element(b, phrases.widen(b, dout), x, over.axes), x.dtype)
    return b.op("sum_grad", x, share, over.axes, keepdim=True, reduce_all=False)


_define("sum", _sum, _sum_rule)
_define_gradient("sum", lambda x, dout, over: dout, _sum_rule, "x0 g0 x1")
for _name, _operands in (("mean", "x0 g0 x1"), ("mean_all", "x0 g0")):
    _define(_name, _mean, _mean_rule, _expand_mean)
    _define_gradient(
        _name, lambda x, dout, over: dout / _count(x, over), _mean_rule, _operands, _expand_mean_grad
    )


def _closed(kind: str, dtype: str | None = None) -> RuleOf:
    """The rule of a reduction that can be finished across ranks, and so lets its own kind through."""

    def rule(call: Call) -> Rule:
        passes = dtype in (None, call.tensor(0).dtype)
        return _reducing(call, kind, linear=[(kind, {0})] if passes else (), dtypes=[dtype])

    return rule


def _max(x: Array, over: Over) -> Any:
    return _reduce(np.maximum, x, over, initial=limits_of(x.dtype)[0])


def _min(x: Array, over: Over) -> Any:
    return _reduce(np.minimum, x, over, initial=limits_of(x.dtype)[1])


def _extremum_grad(x: Array, out: Array, dout: Array, over: Over) -> Any:
    """Ties share the gradient evenly."""
    hits = x == out
    return hits * (dout / hits.sum(over.axes, dout.dtype, keepdims=True))


def _same(b: NodeBuilder, x: Value, y: Value) -> Value:
    """Exact equality, also on Paddle's kernels, whose `equal` overlooks differences below 1e-15."""
    return b.op("logical_and", b.op("less_equal", x, y), b.op("greater_equal", x, y))


def _expand_extremum_grad(b: NodeBuilder, x: Value, out: Value, dout: Value, over: Over) -> Value:
    hits = phrases.cast(b, _same(b, x, out), working_dtype(x.dtype))
    share = b.op("divide", phrases.widen(b, dout), phrases.reduce(b, "sum", hits, over.axes, keepdim=True))
    return phrases.cast(b, b.op("multiply", hits, share), x.dtype)


for _name, _kernel in (("max", _max), ("min", _min)):
    for _prefix, _operands in (("", "x0 y0 g0 x1"), ("a", "x0 y0 g0")):
        _define(_prefix + _name, _kernel, _closed(_name))
        _define_gradient(_prefix + _name, _extremum_grad, _closed(_name), _operands, _expand_extremum_grad)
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


def _logsumexp(x: Array, over: Over) -> Any:
    peak = _max(x, over._replace(keepdim=True))
    total = _total(np.exp(x - peak), over)
    return np.log(total) + peak.reshape(total.shape)


def _expand_logsumexp(b: NodeBuilder, x: Value, over: Over) -> Value:
    wide = phrases.widen(b, x)
    peak = phrases.reduce(b, "max", wide, over.axes, over.keepdim)
    shifted = b.op("subtract", wide, phrases.unsqueeze(b, peak, () if over.keepdim else over.axes))
    total = phrases.reduce(b, "sum", b.op("exp", shifted), over.axes, over.keepdim)
    return phrases.cast(b, b.op("add", b.op("log", total), peak), x.dtype)


def _deviations(x: Array, over: Over) -> Any:
    return x - _mean(x, over._replace(keepdim=True))


def _freedom(x: Array, over: Over) -> Any:
    return max(_count(x, over) - over.attrs["correction"], 0)


def _var(x: Array, over: Over) -> Any:
    return _total(np.square(_deviations(x, over)), over) / _freedom(x, over)


def _var_grad(x: Array, dout: Array, over: Over) -> Any:
    return _deviations(x, over) * (2 * dout / _freedom(x, over))


def _var_rule(call: Call) -> Rule:
    return _reducing(call, _scaled_sum(call.tensor(0), _over_of(call).axes), expanded=True)


def _expand_deviations(b: NodeBuilder, x: Value, over: Over) -> Value:
    wide = phrases.widen(b, x)
    return b.op("subtract", wide, _expand_mean(b, wide, over._replace(keepdim=True)))


def _expand_var_grad(b: NodeBuilder, x: Value, dout: Value, over: Over) -> Value:
    twice = phrases.scale(b, phrases.widen(b, dout), 2)
    share = phrases.per_element(b, twice, x, over.axes, over.attrs["correction"])
    return phrases.cast(b, b.op("multiply", _expand_deviations(b, x, over), share), x.dtype)


def _expand_var(b: NodeBuilder, x: Value, over: Over) -> Value:
    total = phrases.reduce(b, "sum", b.op("square", _expand_deviations(b, x, over)), over.axes, over.keepdim)
    return phrases.cast(b, phrases.per_element(b, total, x, over.axes, over.attrs["correction"]), x.dtype)


_define("logsumexp", _logsumexp, _finished, _expand_logsumexp)
_define_gradient("logsumexp", lambda x, out, dout, over: dout * np.exp(x - out), _finished, "x0 y0 g0")
_define("var", _var, _var_rule, _expand_var)
_define_gradient("var", _var_grad, _var_rule, "x0 g0", _expand_var_grad)

_PLAIN_NORMS = {0: "sum", 1: "sum", math.inf: "max", -math.inf: "min"}
"""The orders whose norm takes no root, and so can stay pending."""


def _norm(x: Array, over: Over) -> Any:
    order, size = over.attrs.get("porder", 2), np.abs(x)
    if math.isinf(order):
        return _reduce(np.maximum, size, over, initial=0) if order > 0 else _min(size, over)
    if order == 0:
        return _total((size != 0).astype(size.dtype), over)
    return _total(size ** float(order), over) ** (1 / order)


def _norm_rule(call: Call) -> Rule:
    pending = _PLAIN_NORMS.get(call.attrs.get("porder", 2))
    return _reducing(call, pending, expanded=pending is None)


def _expand_norm(b: NodeBuilder, x: Value, over: Over) -> Value:
    order = float(over.attrs.get("porder", 2))
    powers = b.op("pow", b.op("abs", phrases.widen(b, x)), y=order)
    total = phrases.reduce(b, "sum", powers, over.axes, over.keepdim)
    return phrases.cast(b, b.op("pow", total, y=1 / order), x.dtype)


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


_define("p_norm", _norm, _norm_rule, _expand_norm)
_define_gradient("p_norm", _norm_grad, _norm_rule, "x0 y0 g0", linear=())
_define("frobenius_norm", _norm, _norm_rule, _expand_norm)
_define_gradient("frobenius_norm", _norm_grad, _norm_rule, "x0 y0 g0 x1", linear=())
define("squared_l2_norm", lambda x: np.vdot(x, x).reshape(1), _squared_norm_rule)
define(
    "squared_l2_norm_grad",
    lambda x, dout: x * (2 * dout.reshape(())),
    gradient_rule(_squared_norm_rule, "x0 g0", "x0"),
)


def _index_dtype(attrs: Mapping[str, Any]) -> str:
    return "int32" if attrs.get("dtype") == "int32" else "int64"


def _define_search(kind: str, skip_nan: np.ufunc, worse: str, worst: float) -> None:
    """argmax or argmin: the first of the best elements. Paddle passes over NaN."""

    def kernel(x: Array, over: Over) -> Array:
        values = skip_nan(x, worst) if x.dtype.kind == "f" else x
        axis = over.axes[0] if len(over.axes) == 1 else None
        return converted(getattr(values, f"arg{kind}")(axis, keepdims=over.keepdim), _index_dtype(over.attrs))

    def expand(b: NodeBuilder, x: Value, over: Over) -> Value:
        dtype = _index_dtype(over.attrs)
        if x.tensor.is_float:
            x = phrases.masked(b, x, b.op("isnan", x), worst)
        others = b.op(worse, x, phrases.reduce(b, kind, x, over.axes, keepdim=True))
        index = phrases.cast(b, _flat_positions(b, x, over.axes), dtype)
        return phrases.reduce(b, "min", phrases.masked(b, index, others, limits_of(dtype)[1]), *over[:2])

    _define(
        f"arg{kind}",
        kernel,
        lambda call: _reducing(call, "min", expanded=True, dtypes=[_index_dtype(call.attrs)]),
        expand,
    )


def _flat_positions(b: NodeBuilder, x: Value, axes: Sequence[int]) -> Value:
    index = phrases.positions(b, x, axes[0])
    for axis in axes[1:]:
        index = b.op("add", b.op("multiply", index, b.extent(x, axis)), phrases.positions(b, x, axis))
    return index


_define_search("max", np.fmax, "less_than", -math.inf)
_define_search("min", np.fmin, "greater_than", math.inf)
