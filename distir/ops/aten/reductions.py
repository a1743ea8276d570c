"""Reductions."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from distir.layout import Shape
from distir.ops.aten.entries import Cast, Like, borrowed, define_as, define_op, dtype_of
from distir.ops.aten.promotion import accumulated, fractional
from distir.ops.rule import Call, NoRule, Rule
from distir.ops.rule_helpers import axes_of, dims_of
from distir.ops.tracing import Axes, Term, apply

Over = int | Shape
"""One dimension or several. None at all stands for every one."""


def _axes(dim: Over) -> Shape:
    return (dim,) if isinstance(dim, int) else dim


def accumulating(x: Term, dtype: str | None) -> Cast:
    """The operand of a sum or a product, in the dtype of the result."""
    return Cast(x, dtype or accumulated(dtype_of(x)))


def _totalling(name: str) -> Callable[..., Like]:
    def bind(x: Term, *, dim: Over = (), keepdim: bool = False, dtype: str | None = None) -> Like:
        terms = accumulating(x, dtype)
        return Like(name, terms, _axes(dim), keepdim=keepdim, dtype=terms.dtype)

    return bind


def _plain(name: str) -> Callable[..., Like]:
    return lambda x, *, dim=(), keepdim=False: Like(name, x, _axes(dim), keepdim=keepdim)


define_as("sum sum.dim_IntList", _totalling("sum"))
define_as("mean mean.dim", _totalling("mean"))
define_as("prod prod.dim_int", _totalling("prod"))
define_as("any any.dim any.dims", _plain("any"))
define_as("all all.dim all.dims", _plain("all"))


def exponentials(x: Term, axes: Axes) -> tuple[Term, Term]:
    """The exponentials of `x` less its peaks along `axes`, and those peaks, which are 0 if infinite."""
    peaks = x.max(axes, keepdims=True, initial=-np.inf)
    peaks = np.where(np.isfinite(peaks), peaks, 0)
    return np.exp(x - peaks), peaks


def _logsumexp(x: Term, *, dim: Over, keepdim: bool = False) -> Term:
    axes = axes_of(_axes(dim), x.ndim)
    powers, peaks = exponentials(x.astype(fractional(x.dtype.name)), axes)
    totals = np.log(powers.sum(axes, keepdims=True)) + peaks
    return totals if keepdim else totals.squeeze(axes)


def _logsumexp_rule(call: Call) -> Rule:
    return replace(borrowed(_plain("logsumexp"))(call), dtypes=[fractional(call.tensor(0).dtype)])


define_op("logsumexp", _logsumexp, _logsumexp_rule, _logsumexp)


def _expanding(rule: Rule) -> Rule:
    """torch finds no extremum of an empty shard, where the `prim` ops give the identity."""
    return replace(rule, expanded=list(rule.reductions))


def _extremum(kind: str, x: Term, dim: Over, keepdim: bool) -> Term:
    return apply(f"prim.{kind}", x, axes=axes_of(_axes(dim), x.ndim), keepdims=keepdim)


def _define_extrema(kind: str) -> None:
    def best(x: Term, *, dim: Over = (), keepdim: bool = False) -> Term:
        return _extremum(kind, x, dim, keepdim)

    search = _plain(f"arg{kind}")
    search_rule = borrowed(search)

    def both(x: Term, *, dim: int, keepdim: bool = False) -> tuple[Term, Term]:
        return best(x, dim=dim, keepdim=keepdim), search(x, dim=dim, keepdim=keepdim).result()

    def both_rule(call: Call) -> Rule:
        rule = search_rule(call)
        whole, dtypes = dict.fromkeys(rule.expanded), [call.tensor(0).dtype, "int64"]
        return replace(rule, results=[*rule.results] * 2, reductions=whole, dtypes=dtypes)

    define_as(f"{kind} a{kind}", _plain(kind), _expanding, best, bounded={0})
    define_as(f"arg{kind}", search)
    define_op(f"{kind}.dim", both, both_rule, both, bounded={0})


_define_extrema("max")
_define_extrema("min")


def _norm(
    x: Term, *, ord: float = 2, dim: Over = (), keepdim: bool = False, dtype: str | None = None
) -> Like:
    return Like("p_norm", Cast(x, dtype or dtype_of(x)), _axes(dim), keepdim=keepdim, porder=ord)


def _variance(x: Term, *, dim: Over = (), correction: float = 1, keepdim: bool = False) -> Like:
    return Like("var", x, _axes(dim), keepdim=keepdim, correction=correction)


def _std(x: Term, *, dim: Over = (), correction: float = 1, keepdim: bool = False) -> Term:
    return np.sqrt(_variance(x, dim=dim, correction=correction, keepdim=keepdim).result())


def _var_mean(x: Term, *, dim: Over = (), correction: float = 1, keepdim: bool = False) -> tuple[Term, Term]:
    variance = _variance(x, dim=dim, correction=correction, keepdim=keepdim).result()
    return variance, Like("mean", x, _axes(dim), keepdim=keepdim).result()


def _std_mean(x: Term, *, dim: Over = (), correction: float = 1, keepdim: bool = False) -> tuple[Term, Term]:
    variance, mean = _var_mean(x, dim=dim, correction=correction, keepdim=keepdim)
    return np.sqrt(variance), mean


def _moments_rule(results: int, call: Call) -> Rule:
    rule = borrowed(_variance)(call)
    return replace(rule, results=[*rule.results] * results, reductions=dict.fromkeys(rule.expanded))


define_as("linalg_vector_norm", _norm, _expanding)
define_as("var.correction", _variance)
define_op("std.correction", _std, partial(_moments_rule, 1), _std)
define_op("var_mean.correction", _var_mean, partial(_moments_rule, 2), _var_mean)
define_op("std_mean.correction", _std_mean, partial(_moments_rule, 2), _std_mean)


def _histc(x: Any, *, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    return np.histogram(x, bins, None if min == max else (min, max))[0]


def _histc_rule(call: Call) -> Rule:
    if call.attrs.get("min", 0) == call.attrs.get("max", 0):
        raise NoRule("the bins span the data")
    return Rule([dims_of(call.tensor(0).shape)], [(call.attrs.get("bins", 100),)])


define_op("histc", _histc, _histc_rule, bounded=True)
