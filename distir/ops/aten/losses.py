"""Softmaxes and losses. A mean over split rows is the op's own sum, divided once that is complete."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from distir.graph.nodes import leaves
from distir.ops.aten.entries import Cast, Like, borrowed, define_as, define_op, dtype_of
from distir.ops.aten.pointwise import kernel_of
from distir.ops.aten.reductions import exponentials
from distir.ops.domains import FRACTION, Domain, indexing
from distir.ops.rule import Call, NoRule, Rule
from distir.ops.rule_helpers import axes_of, broadcast, factors_in
from distir.ops.tracing import Axes, Term, Traced, apply
from distir.planning.pending import SHORT_RANGE

_NONE, _MEAN, _SUM = range(3)
_REDUCTIONS = ("none", "mean", "sum")


def _define_softmax(name: str, bounded: bool) -> None:
    def forward(x: Term, *, dim: int, half_to_float: bool = False) -> Like:
        return Like(name, Cast(x, "float32" if half_to_float else dtype_of(x)), axis=dim)

    def backward(grad: Term, out: Term, *, dim: int, input_dtype: str) -> Like:
        return Like(f"{name}_grad", out, grad, axis=dim)

    def kernel(grad: Term, out: Term, *, dim: int, input_dtype: str) -> Term:
        return backward(grad, out, dim=dim, input_dtype=input_dtype).result()

    def backward_rule(call: Call) -> Rule:
        """Terms of a short range are widened, which torch's kernel would take for another use."""
        rule, dtype = borrowed(backward)(call), call.attrs["input_dtype"]
        passes = dtype == call.tensor(0).dtype and dtype not in SHORT_RANGE
        return replace(rule, linear=rule.linear if passes else (), dtypes=[dtype])

    define_as(f"_{name}", forward, bounded=bounded)
    define_op(f"_{name}_backward_data", kernel, backward_rule, kernel, gradient=True)


_define_softmax("softmax", bounded=True)
_define_softmax("log_softmax", bounded=False)


def safe_softmax(x: Term, axes: Axes) -> tuple[Term, Term]:
    """A softmax and its log-sum-exp, whose dimensions are kept. Both are 0 for a wholly masked row."""
    powers, peaks = exponentials(x, axes)
    totals = powers.sum(axes, keepdims=True)
    totals = np.where(totals == 0, 1, totals)
    return powers / totals, peaks + np.log(totals)


def _safe_softmax(x: Term, *, dim: int, dtype: str | None = None) -> Term:
    return safe_softmax(x.astype(np.float64) if dtype == "float64" else x, axes_of([dim], x.ndim))[0]


define_op(
    "_safe_softmax",
    _safe_softmax,
    borrowed(lambda x, *, dim, dtype=None: Like("softmax", Cast(x, dtype or dtype_of(x)), axis=dim)),
    _safe_softmax,
    bounded=True,
)


def _widened(*terms: Term) -> list[Term]:
    """Narrow floats as float32, in which a sum keeps its digits and its range."""
    return [x.astype(x.dtype) if isinstance(x, Traced) else x for x in terms]


def _nll(name: str, x: Term, *rest: Term, reduction: int, ignore_index: int) -> Like:
    if x.ndim < 2:
        raise NoRule("the scores of a loss have no batch dimension")
    return Like(name, x, *rest, reduction=_REDUCTIONS[reduction], ignore_index=ignore_index)


def _nll_forward(x: Term, target: Term, weight: Term, *, reduction: int, ignore_index: int) -> Like:
    return _nll("nll_loss", x, target, weight, reduction=reduction, ignore_index=ignore_index)


def _nll_backward(
    grad: Term, x: Term, target: Term, weight: Term, total: Term, *, reduction: int, ignore_index: int
) -> Like:
    return _nll(
        "nll_loss_grad", x, target, weight, total, grad, reduction=reduction, ignore_index=ignore_index
    )


def _define_nll(name: str) -> None:
    def forward(x: Term, target: Term, weight: Term, *, reduction: int, ignore_index: int) -> Any:
        if reduction != _MEAN:
            return _nll_forward(x, target, weight, reduction=reduction, ignore_index=ignore_index).result()
        operands = _widened(x, target, weight)
        loss, _ = apply(f"aten.{name}_forward", *operands, reduction=_SUM, ignore_index=ignore_index)
        # From the targets alone, so that a micro-batch's backward pass need not wait for the others' scores.
        _, total = _nll_forward(*operands, reduction=_SUM, ignore_index=ignore_index).result()
        return loss / total, total

    define_op(f"{name}_forward", forward, borrowed(_nll_forward), forward, domain=indexing(1))
    define_as(f"{name}_backward", _nll_backward, shape_only=(1,), domain=indexing(1, table=1), gradient=True)


_define_nll("nll_loss")
_define_nll("nll_loss2d")


def _loss_rule(call: Call, is_backward: bool = False) -> Rule:
    dims, each = broadcast(*(x.shape for x in leaves(call.operands)))
    rest, reduction = iter(dims), call.attrs.get("reduction", _MEAN)
    return Rule(
        [None if slot is None else next(rest) for slot in call.operands],
        [each if is_backward or reduction == _NONE else ()],
        expanded=factors_in(each) if reduction == _MEAN else (),
    )


def _size(*terms: Term) -> float:
    return float(np.prod(np.broadcast_shapes(*(x.shape for x in terms if x is not None))))


def _define_loss(
    name: str, losses: Callable[..., Any], slopes: Callable[..., Any] | None, setting: str = "", **facts: Any
) -> None:
    """Enter a loss on each element, and its backward op. Both functions take the `setting` last."""

    def forward(*operands: Term, reduction: int = _MEAN, **attrs: Any) -> Term:
        if reduction == _MEAN:
            return apply(f"aten.{name}", *_widened(*operands), reduction=_SUM, **attrs) / _size(*operands)
        each = losses(*operands, *attrs.values())
        return each if reduction == _NONE else each.sum()

    def backward(grad: Term, *operands: Term, reduction: int = _MEAN, **attrs: Any) -> Term:
        assert slopes is not None
        if reduction == _MEAN:
            share = grad / _size(*operands)
            return apply(f"aten.{name}_backward", share, *_widened(*operands), reduction=_SUM, **attrs)
        return grad * slopes(*operands, *attrs.values())

    extra = tuple(setting.split())
    define_op(name, forward, _loss_rule, forward, extra_attrs=extra, **facts)
    if slopes:
        define_op(
            f"{name}_backward",
            backward,
            lambda call: _loss_rule(call, True),
            backward,
            extra_attrs=extra,
            gradient=True,
        )


def _huber(x: Any, target: Any, delta: float = 1.0) -> Any:
    return kernel_of("huber_loss")(x, target, delta=delta)[0]


def _huber_slopes(x: Any, target: Any, delta: float) -> Any:
    return np.clip(x - target, -delta, delta)


def _weighted(terms: Any, weight: Any) -> Any:
    return terms if weight is None else terms * weight


def _logistic(x: Any, target: Any, weight: Any, pos_weight: Any) -> Any:
    gain = None if pos_weight is None else (pos_weight - 1) * target + 1
    return _weighted(kernel_of("sigmoid_cross_entropy_with_logits")(x, target, gain), weight)


_define_loss("mse_loss", lambda x, target: np.square(x - target), lambda x, target: 2 * (x - target))
_define_loss("huber_loss", _huber, _huber_slopes, "delta")
_define_loss(
    "smooth_l1_loss",
    lambda x, target, beta=1.0: _huber(x, target, beta) / beta if beta else np.abs(x - target),
    lambda x, target, beta: _huber_slopes(x, target, beta) / beta if beta else np.sign(x - target),
    "beta",
)
_define_loss(
    "binary_cross_entropy",
    lambda x, target, weight: _weighted(kernel_of("bce_loss")(x, target), weight),
    lambda x, target, weight: _weighted(kernel_of("bce_loss_grad")(x, target, 1), weight),
    domain=Domain({0: FRACTION, 1: FRACTION}),
)
_define_loss("binary_cross_entropy_with_logits", _logistic, None)
