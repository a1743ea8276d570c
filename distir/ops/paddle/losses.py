"""Losses other than cross entropy."""

from dataclasses import replace

import numpy as np

from distir.ops.domains import FRACTION, Domain, indexing
from distir.ops.kernel_helpers import sigmoid
from distir.ops.prim.gather import ALONG, SELECT, spread, take
from distir.ops.registry import amend, define
from distir.ops.rule import Call, Dims, Rule
from distir.ops.rule_helpers import broadcast, common_shape, dims_of, elementwise, factors_in, gradient_rule
from distir.ops.tracing import Term, count, define_formula


def _all(x: Term) -> tuple[int, ...]:
    return tuple(range(x.ndim))


def _reducing(operands: list[Dims | None], each: Dims, reduction: str) -> Rule:
    """The rule of a loss that is `each`, or its sum or mean."""
    if reduction not in ("none", "sum", "mean", "batchmean"):
        raise ValueError(f"unknown reduction {reduction!r}")
    return Rule(
        operands,
        [each if reduction == "none" else ()],
        expanded=factors_in(each) if "mean" in reduction else (),
    )


def _class_weights(label: Term, weight: Term, ignore_index: int, like: Term) -> Term:
    if weight is None:
        return (label != ignore_index).astype(like.dtype)
    return take(weight, label, SELECT, ignore=ignore_index)


def _nll_loss(
    x: Term, label: Term, weight: Term, *, ignore_index: int = -100, reduction: str = "mean"
) -> tuple[Term, Term]:
    weights = _class_weights(label, weight, ignore_index, x)
    picked = take(x, np.expand_dims(label, (1,)), ALONG, 1, ignore_index, from_end=False)
    losses = picked.squeeze((1,)) * -weights
    if reduction == "none":
        return losses, 0.0
    loss, total = losses.sum(_all(label)), weights.sum(_all(label))
    return (loss if reduction == "sum" else loss / np.where(total == 0, 1, total)), total


def _nll_loss_grad(
    x: Term,
    label: Term,
    weight: Term,
    total: Term,
    grad: Term,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Term:
    shares = -_class_weights(label, weight, ignore_index, x) * (grad / total if reduction == "mean" else grad)
    return spread(x, np.expand_dims(label, (1,)), np.expand_dims(shares, (1,)), ALONG, 1, ignore_index)


def _nll_loss_rule(call: Call) -> Rule:
    dims, reduction = dims_of(call.tensor(0).shape), call.attrs.get("reduction", "mean")
    each = (dims[0], *dims[2:])
    rule = _reducing([dims, each], each, reduction)
    whole = factors_in(dims[1:2] if reduction == "sum" else dims)
    return replace(
        rule, results=[*rule.results, ()], reductions=dict.fromkeys(whole), expanded=[*rule.expanded, "d1"]
    )


define_formula("nll_loss", _nll_loss, _nll_loss_rule)
define_formula(
    "nll_loss_grad",
    _nll_loss_grad,
    gradient_rule(_nll_loss_rule, "x0 x1 x2 y1 g0", "x0", expanded=["d1"], linear=()),
)


def _divisor(x: Term, reduction: str) -> Term:
    return count(x, {"mean": _all(x), "batchmean": _all(x)[:1]}.get(reduction, ()))


def _kldiv_loss(x: Term, label: Term, *, reduction: str = "mean", log_target: bool = False) -> Term:
    if log_target:
        losses = np.exp(label) * (label - x)
    else:
        losses = np.where(label <= 0, 0, label * (np.log(label) - x))
    return losses if reduction == "none" else losses.sum(_all(x)) / _divisor(x, reduction)


def _kldiv_loss_grad(
    x: Term, label: Term, grad: Term, *, reduction: str = "mean", log_target: bool = False
) -> Term:
    return (np.exp(label) if log_target else np.maximum(label, 0)) * (-grad / _divisor(x, reduction))


def _kldiv_loss_rule(call: Call) -> Rule:
    dims = dims_of(call.tensor(0).shape)
    return _reducing([dims, dims], dims, call.attrs.get("reduction", "mean"))


define_formula("kldiv_loss", _kldiv_loss, _kldiv_loss_rule)
define_formula("kldiv_loss_grad", _kldiv_loss_grad, gradient_rule(_kldiv_loss_rule, "x0 x1 g0", "x0"))


def _bce_loss(x: Term, label: Term) -> Term:
    return (label - 1) * np.maximum(np.log1p(-x), -100) - label * np.maximum(np.log(x), -100)


def _bce_loss_grad(x: Term, label: Term, grad: Term) -> Term:
    return grad * (x - label) / np.maximum((1 - x) * x, 1e-12)


define("bce_loss", _bce_loss, elementwise())
define("bce_loss_grad", _bce_loss_grad, gradient_rule(elementwise(), "x0 x1 g0", "x0"))


def _huber_loss(x: Term, label: Term, *, delta: float) -> tuple[Term, Term]:
    residual = label - x
    size = np.abs(residual)
    inner = np.minimum(size, delta)
    return inner * (size - 0.5 * inner), residual


def _huber_loss_grad(residual: Term, grad: Term, *, delta: float) -> tuple[Term, Term]:
    slope = grad * np.clip(residual, -delta, delta)
    return -slope, slope


def _two_results(call: Call) -> Rule:
    operands, result = broadcast(call.tensor(0).shape, call.tensor(1).shape)
    return Rule(operands, [result, result])


define("huber_loss", _huber_loss, _two_results)
define("huber_loss_grad", _huber_loss_grad, _two_results)


def _counted(terms: Term, label: Term, normalize: bool, ignore_index: int) -> Term:
    """Paddle drops a term by the integer part of its label, and yet counts by the label itself."""
    terms = np.where(np.trunc(label) != ignore_index, terms, 0)
    if not normalize:
        return terms
    return terms / np.maximum((label != ignore_index).astype(terms.dtype).sum(_all(label)), 1e-5)


def _sigmoid_loss(
    x: Term, label: Term, weight: Term, *, normalize: bool = False, ignore_index: int = -100
) -> Term:
    excess = np.log1p(np.exp(-abs(x)))
    if weight is None:  # this order keeps the small loss of a very negative logit
        losses = np.maximum(x, 0) - x * label + excess
    else:
        losses = (1 - label) * x + (excess + np.maximum(-x, 0)) * weight
    return _counted(losses, label, normalize, ignore_index)


def _sigmoid_loss_grad(
    x: Term, label: Term, weight: Term, grad: Term, *, normalize: bool = False, ignore_index: int = -100
) -> Term:
    falling = sigmoid(-x)
    slope = 1 - label - (falling if weight is None else falling * weight)
    return _counted(grad * slope, label, normalize, ignore_index)


def _sigmoid_loss_rule(call: Call) -> Rule:
    rule = elementwise(3 if call.operands[2] else 2)(call)
    return (
        replace(rule, expanded=factors_in(dims_of(call.tensor(0).shape)))
        if call.attrs.get("normalize")
        else rule
    )


define_formula("sigmoid_cross_entropy_with_logits", _sigmoid_loss, _sigmoid_loss_rule)
define_formula(
    "sigmoid_cross_entropy_with_logits_grad",
    _sigmoid_loss_grad,
    gradient_rule(_sigmoid_loss_rule, "x0 x1 x2 g0", "x0"),
)


def _label_smooth(label: Term, prior: Term, *, epsilon: float = 0.0) -> Term:
    if prior is None:
        classes = 1 if 0 in label.shape else count(label, _all(label)[-1:])
        return label * (1 - epsilon) + epsilon / classes
    return label * (1 - epsilon) + epsilon * (prior.squeeze((0,)) if prior.ndim > label.ndim else prior)


def _label_smooth_grad(grad: Term, *, epsilon: float) -> Term:
    return grad * (1 - epsilon)


def _label_smooth_rule(call: Call) -> Rule:
    dims = dims_of(call.tensor(0).shape)
    if call.operands[1] is None:
        return Rule([dims], [dims], expanded=factors_in(dims[-1:]))
    label, prior = call.tensor(0).shape, call.tensor(1).shape
    common_shape([label[-1:], prior[-1:]])
    (_, prior_dims), _ = broadcast(label, prior[-len(label) :])
    return Rule([dims, (*prior[: -len(label)], *prior_dims)], [dims])


define_formula("label_smooth", _label_smooth, _label_smooth_rule)
define("label_smooth_grad", _label_smooth_grad, elementwise(linear=[(0,)]))

amend("bce_loss", domain=Domain({0: FRACTION, 1: FRACTION}))
amend("nll_loss nll_loss_grad", domain=indexing(1))
