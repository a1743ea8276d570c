"""Layer and RMS norms, which normalise the trailing dimensions."""

from dataclasses import replace

import numpy as np

from distir.layout import DYNAMIC, Shape, Tensor
from distir.ops.paddle.standardizing import (
    affine,
    inverse_deviation,
    norm_grad_rule,
    standardize,
    standardize_grad,
    statistics_rule,
    weight_grad,
)
from distir.ops.rule import Call, Dims, Entry, Rule
from distir.ops.rule_helpers import dims_of
from distir.ops.tracing import Axes, Term, count, define_formula, dot, together


def _trailing(x: Term, begin: int) -> tuple[Axes, Axes]:
    """The dimensions before `begin`, and those from it on."""
    if not -x.ndim <= begin < x.ndim:
        raise ValueError(f"cannot normalise from dimension {begin} of {x.ndim}")
    return tuple(range(begin % x.ndim)), tuple(range(begin % x.ndim, x.ndim))


def _unflattened(weight: Term, x: Term, axes: Axes) -> Term:
    return weight if weight is None or weight.ndim == len(axes) else weight.reshape(x.shape[axes[0] :])


def _trailing_dims(call: Call, begin: int, *weights: int) -> tuple[Dims, Dims, Dims, list[Entry]]:
    """The dimensions of the input, its rows, its columns, and its weights, which are whole if flattened."""
    x = call.tensor(0)
    rows, axes = _trailing(x, begin)
    flattened = [isinstance(w := call.operands[at], Tensor) and w.ndim != len(axes) for at in weights]
    # An expansion could not spell the shape to which such a weight unfolds.
    dims = dims_of(x.shape, axes if any(flattened) and DYNAMIC in x.shape[len(rows) :] else ())
    columns = dims[len(rows) :]
    return dims, dims[: len(rows)], columns, [None if flat else columns for flat in flattened]


def _layer_norm(
    x: Term, scale: Term, bias: Term, *, epsilon: float = 1e-5, begin_norm_axis: int = 1
) -> tuple[Term, ...]:
    _, axes = _trailing(x, begin_norm_axis)
    standard, mean, variance = standardize(x, axes, epsilon)
    out = affine(standard, _unflattened(scale, x, axes), _unflattened(bias, x, axes))
    return out, mean.squeeze(axes), variance.squeeze(axes)


def _layer_norm_grad(
    x: Term, scale: Term, bias: Term, mean: Term, variance: Term, grad: Term,
    *, epsilon: float = 1e-5, begin_norm_axis: int = 1,
) -> tuple[Term, ...]:  # fmt: skip
    rows, axes = _trailing(x, begin_norm_axis)
    inverse = inverse_deviation(np.expand_dims(variance, axes), epsilon)
    standard = x - np.expand_dims(mean, axes)
    standard *= inverse
    through, _, _ = standardize_grad(standard, affine(grad, _unflattened(scale, x, axes)), axes)
    through *= inverse
    return through, weight_grad(scale, grad, rows, standard), weight_grad(bias, grad, rows)


def _layer_norm_rule(call: Call) -> Rule:
    dims, rows, columns, weights = _trailing_dims(call, call.attrs.get("begin_norm_axis", 1), 1, 2)
    return statistics_rule(call.tensor(0), [dims, *weights], [dims, rows, rows], columns)


def _rms(x: Term, scale: Term, begin: int, epsilon: float) -> tuple[Term, Term]:
    _, axes = _trailing(x, begin)
    inverse = inverse_deviation(dot(x, x, axes) / count(x, axes), epsilon)
    return affine(x * inverse, _unflattened(scale, x, axes)), inverse.squeeze(axes)


def _rms_grad(x: Term, scale: Term, grad: Term, begin: int, epsilon: float) -> tuple[Term, Term]:
    rows, axes = _trailing(x, begin)
    n, scaled = count(x, axes), affine(grad, _unflattened(scale, x, axes))
    squares, slope = together(dot(x, x, axes), dot(scaled, x, axes))
    inverse = inverse_deviation(squares / n, epsilon)
    standard = x * inverse
    return (scaled - standard * (slope * inverse / n)) * inverse, weight_grad(scale, grad, rows, standard)


def _rms_norm(
    x: Term, scale: Term, *, normalized_shape: Shape = (), epsilon: float = 1e-5
) -> tuple[Term, Term]:
    return _rms(x, scale, -max(len(normalized_shape), 1), epsilon)


def _rms_norm_grad(
    x: Term, scale: Term, inverse: Term, grad: Term, *, normalized_shape: Shape = (), epsilon: float = 1e-5
) -> tuple[Term, Term]:
    return _rms_grad(x, scale, grad, -max(len(normalized_shape), 1), epsilon)


def _rms_norm_rule(call: Call) -> Rule:
    """The inverse deviation is saved with its rows flattened, so as with instance norm it is a by-product."""
    dims, _, columns, weights = _trailing_dims(call, -max(len(call.attrs.get("normalized_shape", ())), 1), 1)
    return statistics_rule(call.tensor(0), [dims, *weights], [dims, None], columns)


def _with_residual(x: Term, bias: Term, residual: Term, axes: Axes) -> Term:
    return x if residual is None else affine(x + residual, None, _unflattened(bias, x, axes))


def _fused_rms_norm(
    x: Term, bias: Term, residual: Term, scale: Term, shift: Term,
    *, epsilon: float, begin_norm_axis: int, quant_scale: float = -1, quant_round_type: int = 0,
    quant_max_bound: float = 0, quant_min_bound: float = 0,
) -> tuple[Term, ...]:  # fmt: skip
    _, axes = _trailing(x, begin_norm_axis)
    x = _with_residual(x, bias, residual, axes)
    out, inverse = _rms(x, scale, begin_norm_axis, epsilon)
    out = affine(out, None, _unflattened(shift, x, axes))
    if quant_scale > 0:
        out = out * (quant_max_bound * quant_scale)
        if quant_max_bound == 127:  # round type 0 takes halves to even, 1 away from zero
            out = np.sign(out) * np.floor(abs(out) + 0.5) if quant_round_type else np.rint(out)
        out = np.minimum(np.maximum(out, quant_min_bound), quant_max_bound)
    return out, None if residual is None else x, inverse


def _fused_rms_norm_grad(
    x: Term, bias: Term, residual: Term, scale: Term, shift: Term, inverse: Term, grad: Term,
    *, epsilon: float, begin_norm_axis: int,
) -> tuple[Term, ...]:  # fmt: skip
    rows, axes = _trailing(x, begin_norm_axis)
    x = _with_residual(x, bias, residual, axes)
    return *_rms_grad(x, scale, grad, begin_norm_axis, epsilon), weight_grad(shift, grad, rows)


def _fused_rms_norm_rule(call: Call) -> Rule:
    dims, rows, columns, (bias, *weights) = _trailing_dims(call, call.attrs["begin_norm_axis"], 1, 3, 4)
    x, summed = call.tensor(0), dims if call.operands[2] else None
    out = x.dtype
    if call.attrs.get("quant_scale", -1) > 0:
        out = "int8" if call.attrs["quant_max_bound"] == 127 else "float8_e4m3fn"
    rule = statistics_rule(x, [dims, bias, dims, *weights], [dims, summed, rows], columns)
    return replace(rule, dtypes=[out, x.dtype, "float32"])


def _clip_by_norm(x: Term, *, max_norm: float) -> Term:
    norm = np.sqrt(np.square(x).sum(tuple(range(x.ndim))))
    return x * np.where(norm <= max_norm, 1, max_norm / norm)  # a norm of NaN spreads to every element


def _clip_by_norm_rule(call: Call) -> Rule:
    dims = dims_of(call.tensor(0).shape)
    return statistics_rule(call.tensor(0), [dims], [dims], dims)


define_formula("clip_by_norm", _clip_by_norm, _clip_by_norm_rule)
define_formula("layer_norm", _layer_norm, _layer_norm_rule)
define_formula(
    "layer_norm_grad",
    _layer_norm_grad,
    norm_grad_rule(_layer_norm_rule, "x0 x1 x2 y1 y2 g0", "x0 x1 x2"),
)
for _name in ("rms_norm", "fused_rms_norm_ext"):
    define_formula(_name, _rms_norm, _rms_norm_rule)
    define_formula(f"{_name}_grad", _rms_norm_grad, norm_grad_rule(_rms_norm_rule, "x0 x1 y1 g0", "x0 x1"))
define_formula("fused_rms_norm_quant", _fused_rms_norm, _fused_rms_norm_rule)
define_formula(
    "fused_rms_norm_quant_grad",
    _fused_rms_norm_grad,
    norm_grad_rule(_fused_rms_norm_rule, "x0 x1 x2 x3 x4 y2 g0", "x0 x3 x4"),
)
