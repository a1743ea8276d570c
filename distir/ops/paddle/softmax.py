"""Softmax and cross entropy. On a split class dimension each takes a maximum and a sum across ranks."""

from dataclasses import replace
from typing import Any

import numpy as np

from distir.ops.domains import indexing
from distir.ops.prim.gather import ALONG, put, spread, take
from distir.ops.registry import amend
from distir.ops.rule import Call, Rule
from distir.ops.rule_helpers import axes_of, axis_of, dims_of, factors_in, gradient_rule, reduced_dims
from distir.ops.tracing import Axes, Term, define_formula, dot, together


def _shifted(x: Term, axes: Axes) -> Term:
    return x - x.max(axes, keepdims=True, initial=-np.inf)


def _softmax(x: Term, *, axis: int = -1) -> Term:
    axes = axes_of([axis], x.ndim)
    powers = np.exp(_shifted(x, axes))
    powers /= powers.sum(axes, keepdims=True)
    return powers


def softmax_grad(out: Term, grad: Term, *, axis: int = -1) -> Term:
    """The gradient of a softmax, from its result and that result's gradient."""
    centred = grad - dot(out, grad, axes_of([axis], out.ndim))
    centred *= out
    return centred


def _log_softmax(x: Term, *, axis: int = -1) -> Term:
    axes = axes_of([axis], x.ndim)
    shifted = _shifted(x, axes)
    shifted -= np.log(np.exp(shifted).sum(axes, keepdims=True))
    return shifted


def _log_softmax_grad(out: Term, grad: Term, *, axis: int = -1) -> Term:
    return grad - np.exp(out) * grad.sum(axes_of([axis], out.ndim), keepdims=True)


def _softmax_rule(call: Call) -> Rule:
    dims = dims_of(call.tensor(0).shape)
    axis = axis_of(call.attrs.get("axis", -1), len(dims))
    return Rule([dims], [dims], expanded=factors_in(dims[axis : axis + 1]))


def _weighted(weight: Term, x: Term) -> Term:
    """`weight * x`, in which a weight of zero also cancels a masked logit."""
    return weight * np.where(weight == 0, 0, x)


def _wide(label: Term) -> Term:
    """Class numbers in a type that can hold any `ignore_index`."""
    return label.astype(np.int32) if label.dtype.kind in "iu" and label.dtype.itemsize < 4 else label


def _labelled(x: Term, label: Term, axis: int, ignore_index: int) -> Term:
    """The score of each labelled class, and 0 for an ignored label."""
    return take(x, label, ALONG, axis, ignore_index, from_end=False)


def _cross_entropy(
    x: Term,
    label: Term,
    *,
    soft_label: bool = False,
    use_softmax: bool = True,
    ignore_index: int = -100,
    axis: int = -1,
) -> tuple[Term, Term]:
    axes, label = axes_of([axis], x.ndim), _wide(label)
    if not use_softmax:
        chances = (
            x if soft_label else np.where(label == ignore_index, 1, _labelled(x, label, axis, ignore_index))
        )
        surprise = np.minimum(-np.log(chances), 1e20)  # Paddle's stand-in for infinity
        return x, (label * surprise).sum(axes, keepdims=True) if soft_label else surprise
    shifted = _shifted(x, axes)
    powers = np.exp(shifted)
    total = powers.sum(axes, keepdims=True)
    if soft_label:
        sums = _weighted(label, shifted).sum(axes, keepdims=True), label.sum(axes, keepdims=True)
        total, picked, weight = together(total, *sums)
    else:
        total, picked = together(total, _labelled(shifted, label, axis, ignore_index))
        weight = (label != ignore_index).astype(x.dtype)
    powers /= total
    return powers, _weighted(weight, np.log(total)) - picked


def _cross_entropy_grad(
    label: Term, softmax: Term, grad: Term,
    *, soft_label: bool = False, use_softmax: bool = True, ignore_index: int = -100, axis: int = -1,
) -> Term:  # fmt: skip
    if soft_label:
        return grad * (softmax - label if use_softmax else -label / softmax)
    if not use_softmax:
        hits = spread(softmax, label, -grad, ALONG, axis, ignore_index)
        return hits / np.where(hits == 0, 1, softmax)
    # The softmax of a row that is wholly masked is NaN, so an ignored row cannot just be multiplied by zero.
    terms = np.where(_wide(label) == ignore_index, 0, softmax * grad)
    return put(terms, label, -grad, ALONG, axis, ignore_index)


def _cross_entropy_rule(call: Call) -> Rule:
    dims = dims_of(call.tensor(0).shape)
    axis = axis_of(call.attrs.get("axis", -1), len(dims))
    rows, classes = reduced_dims(dims, {axis}, keepdim=True), factors_in(dims[axis : axis + 1])
    label = dims if call.attrs.get("soft_label") else rows
    return Rule([dims, label], [dims, rows], reductions=dict.fromkeys(classes), expanded=classes)


def _cross_entropy_grad_rule(call: Call) -> Rule:
    rule = gradient_rule(_cross_entropy_rule, "x1 x0 g1", "x0")(call)
    return rule if call.attrs.get("use_softmax", True) else replace(rule, linear=())  # it divides by x


def _multi_label(
    x: Term, labels: Term, weights: Term, *, ignore_index: int = -100, sum_multi_label_loss: bool = True
) -> tuple[Term, Term]:
    last = (x.ndim - 1,)
    shifted = _shifted(x, last)
    powers = np.exp(shifted)
    total = powers.sum(last, keepdims=True)
    losses = (np.log(total) - _labelled(shifted, labels, -1, ignore_index)) * weights
    losses = np.where(labels == ignore_index, 0, losses)
    return powers / total, losses.sum(last, keepdims=True) if sum_multi_label_loss else losses


def _multi_label_grad(
    softmax: Term,
    labels: Term,
    weights: Term,
    grad: Term,
    *,
    ignore_index: int = -100,
    sum_multi_label_loss: bool = True,
) -> Term:
    shares = np.where(labels == ignore_index, 0, weights * grad)
    total = shares.sum((shares.ndim - 1,), keepdims=True)
    return put(_weighted(total, softmax), labels, -shares, ALONG, -1, ignore_index)


def _multi_label_rule(call: Call) -> Rule:
    rule = _cross_entropy_rule(call)
    dims = dims_of(call.tensor(0).shape)
    labels = (*dims[:-1], call.tensor(1).shape[-1])
    loss: Any = rule.results[1] if call.attrs.get("sum_multi_label_loss", True) else labels
    return replace(rule, operands=[dims, labels, labels], results=[dims, loss])


def _vocabulary_parallel_grad(softmax: Term, label: Term, grad: Term, *, ignore_index: int = -100) -> Term:
    return _cross_entropy_grad(label, softmax, grad, ignore_index=ignore_index)


# Each softmax has the shape of its input, so it stands for "x0" in the rule of the gradient.
define_formula("softmax", _softmax, _softmax_rule, bounded=True)
define_formula("softmax_grad", softmax_grad, gradient_rule(_softmax_rule, "x0 g0", "x0"))
define_formula("log_softmax", _log_softmax, _softmax_rule)
define_formula("log_softmax_grad", _log_softmax_grad, gradient_rule(_softmax_rule, "x0 g0", "x0"))
define_formula(
    "cross_entropy_with_softmax",
    _cross_entropy,
    _cross_entropy_rule,
    bounded=lambda call: call.attrs.get("use_softmax", True),
)
define_formula(
    "cross_entropy_with_softmax_grad",
    _cross_entropy_grad,
    _cross_entropy_grad_rule,
)
# In a global program these see all the classes, so their ring, rank and nranks say nothing.
define_formula("c_softmax_with_cross_entropy", _cross_entropy, _cross_entropy_rule)
define_formula(
    "c_softmax_with_cross_entropy_grad",
    _vocabulary_parallel_grad,
    gradient_rule(_cross_entropy_rule, "x0 x1 g1", "x0"),
)
define_formula("c_softmax_with_multi_label_cross_entropy", _multi_label, _multi_label_rule)
define_formula(
    "c_softmax_with_multi_label_cross_entropy_grad",
    _multi_label_grad,
    gradient_rule(_multi_label_rule, "x0 x1 x2 g1", "x0"),
)

amend(
    "cross_entropy_with_softmax c_softmax_with_cross_entropy c_softmax_with_cross_entropy_grad",
    domain=indexing(-1),
)
