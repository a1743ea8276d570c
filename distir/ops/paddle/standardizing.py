"""What the norms share. Split along a normalised dimension, a norm takes one sum across ranks."""

from dataclasses import replace

import numpy as np

from distir.layout import Tensor
from distir.ops.kernel_helpers import working_dtype
from distir.ops.rule import Dims, Entry, Rule
from distir.ops.rule_helpers import RuleOf, factors_in, gradient_rule
from distir.ops.tracing import Axes, Term, Traced, apply, count, dot, together


def standardize(x: Term, axes: Axes, epsilon: float) -> tuple[Term, Term, Term]:
    """`x` with zero mean and unit variance along `axes`; its mean; its variance."""
    n = count(x, axes)
    if isinstance(x, Traced) and x.dtype == np.float32:
        # Float64 has the digits to spare for E[x²] - E[x]², which takes one collective and not two.
        sums = apply("prim.power_sums", x, axes=axes)
        first, second = (apply("prim.row", sums, index=index) / n for index in (0, 1))
        mean, variance = first.astype(x.dtype), np.maximum(second - first * first, 0).astype(x.dtype)
        centred = x - mean
    else:
        mean = x.sum(axes, keepdims=True) / n
        centred = x - mean
        variance = dot(centred, centred, axes) / n
    centred *= inverse_deviation(variance, epsilon)
    return centred, mean, variance


def inverse_deviation(variance: Term, epsilon: float) -> Term:
    """The factor that brings centred values to unit variance."""
    return 1 / np.sqrt(variance + epsilon)


def standardize_grad(standard: Term, grad: Term, axes: Axes) -> tuple[Term, Term, Term]:
    """The gradient but for the factor 1 / deviation, and the sums of `grad * standard` and of `grad`."""
    n = count(standard, axes)
    slope, shift = together(dot(grad, standard, axes), grad.sum(axes, keepdims=True))
    through = grad - shift / n
    through -= standard * (slope / n)
    return through, slope, shift


def affine(x: Term, scale: Term, bias: Term = None) -> Term:
    """`x * scale + bias`, where either may be omitted."""
    if scale is None:
        return x if bias is None else x + bias
    x = x * scale
    if bias is not None:
        x += bias
    return x


def statistics_rule(x: Tensor, operands: list[Entry], results: list[Entry], reduced: Dims) -> Rule:
    """The rule of a norm whose first result is like `x` and whose others are statistics over `reduced`."""
    factors = factors_in(reduced)
    dtypes = [x.dtype] + [working_dtype(x.dtype)] * (len(results) - 1)
    return Rule(operands, results, reductions=dict.fromkeys(factors), expanded=factors, dtypes=dtypes)


def weight_grad(weight: Term, grad: Term, rows: Axes, scaled: Term = None) -> Term:
    """The gradient of a bias, or of a scale if given what that `scaled`."""
    if weight is None:
        return None
    total = grad.sum(rows) if scaled is None else dot(grad, scaled, rows).squeeze(rows)
    return total if total.ndim == weight.ndim else total.reshape(weight.shape)


def norm_grad_rule(forward: RuleOf, operands: str, results: str) -> RuleOf:
    """Along a normalised dimension no result is left pending: a weight's gradient either has that dimension,
    or is flattened and whole, or is a sum that the gradient of x needed complete."""
    derived = gradient_rule(forward, operands, results)
    return lambda call: replace(rule := derived(call), reductions=dict.fromkeys(rule.expanded))
