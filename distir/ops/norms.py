"""Layer, batch, group, instance and RMS norms. Split along a normalised dimension, each takes one sum."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from distir.layout import DYNAMIC, Shape, Tensor
from distir.ops.formulas import Axes, Term, Traced, along, apply, count, define_formula, together
from distir.ops.patterns import (
    Array,
    RuleOf,
    channel_of,
    dims_of,
    factors_in,
    gradient_rule,
    reduced_dims,
    working_dtype,
)
from distir.ops.registry import define
from distir.ops.rule import Call, Dims, Entry, Rule


def _power_sums(x: Array, *, axes: Axes) -> Array:
    """The sums of x and of its square, in float64. Centring first keeps the large arrays narrow."""
    n = math.prod(x.shape[dim] for dim in axes)
    centre = x.sum(axes, keepdims=True) / max(n, 1)
    offsets = x - centre
    rest, squares = offsets.sum(axes, keepdims=True), np.square(offsets).sum(axes, keepdims=True)
    wide = centre.astype(np.float64)
    return np.stack([n * wide + rest, squares + wide * (2 * rest + n * wide)])


def _power_sums_rule(call: Call) -> Rule:
    dims = dims_of(call.tensor(0).shape)
    return Rule([dims], [(2, *reduced_dims(dims, call.attrs["axes"], keepdim=True))], dtypes=["float64"])


def _standardize(x: Term, axes: Axes, epsilon: float) -> tuple[Term, Term, Term]:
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
        variance = np.square(centred).sum(axes, keepdims=True) / n
    centred *= _inverse_deviation(variance, epsilon)
    return centred, mean, variance


def _inverse_deviation(variance: Term, epsilon: float) -> Term:
    return 1 / np.sqrt(variance + epsilon)


def _standardize_grad(standard: Term, grad: Term, axes: Axes) -> tuple[Term, Term, Term]:
    """The gradient but for the factor 1 / deviation, and the sums of `grad * standard` and of `grad`."""
    n = count(standard, axes)
    slope, shift = together((grad * standard).sum(axes, keepdims=True), grad.sum(axes, keepdims=True))
    return grad - shift / n - standard * (slope / n), slope, shift


def _affine(x: Term, scale: Term, bias: Term = None) -> Term:
    x = x if scale is None else x * scale
    return x if bias is None else x + bias


def _per_channel(vector: Term, channel: int, ndim: int) -> Term:
    return None if vector is None else along(vector, channel, ndim)


def _others(ndim: int, *kept: int) -> Axes:
    return tuple(dim for dim in range(ndim) if dim not in kept)


def _statistics_rule(x: Tensor, operands: list[Entry], results: list[Entry], reduced: Dims) -> Rule:
    """The rule of a norm whose first result is like `x` and whose others are statistics over `reduced`."""
    factors = factors_in(reduced)
    dtypes = [x.dtype] + [working_dtype(x.dtype)] * (len(results) - 1)
    return Rule(operands, results, reductions=dict.fromkeys(factors), expanded=factors, dtypes=dtypes)


def _trailing(x: Term, begin: int) -> tuple[Axes, Axes]:
    """The dimensions before `begin`, and those from it on."""
    if not -x.ndim <= begin < x.ndim:
        raise ValueError(f"cannot normalise from dimension {begin} of {x.ndim}")
    return tuple(range(begin % x.ndim)), tuple(range(begin % x.ndim, x.ndim))


def _unflattened(weight: Term, x: Term, axes: Axes) -> Term:
    return weight if weight is None or weight.ndim == len(axes) else weight.reshape(x.shape[axes[0] :])


def _weight_grad(weight: Term, terms: Term, rows: Axes) -> Term:
    if weight is None:
        return None
    total = terms.sum(rows)
    return total if total.ndim == weight.ndim else total.reshape(weight.shape)


def _trailing_dims(call: Call, begin: int, *weights: int) -> tuple[Dims, Dims, Dims, list[Entry]]:
    """The dimensions of the input, its rows, its columns, and its weights, which are whole if flattened."""
    dims = dims_of(call.tensor(0).shape)
    begin = _trailing(call.tensor(0), begin)[1][0]
    columns = dims[begin:]
    fits = [isinstance(w := call.operands[at], Tensor) and w.ndim == len(columns) for at in weights]
    return dims, dims[:begin], columns, [columns if fit else None for fit in fits]


def _norm_grad_rule(forward: RuleOf, operands: str, results: str) -> RuleOf:
    """Along a normalised dimension no result is left pending: a weight's gradient either has that dimension,
    or is flattened and whole, or is a sum that the gradient of x needed complete."""
    derived = gradient_rule(forward, operands, results)
    return lambda call: replace(rule := derived(call), reductions=dict.fromkeys(rule.expanded))


def _layer_norm(
    x: Term, scale: Term, bias: Term, *, epsilon: float = 1e-5, begin_norm_axis: int = 1
) -> tuple[Term, ...]:
    _, axes = _trailing(x, begin_norm_axis)
    standard, mean, variance = _standardize(x, axes, epsilon)
    out = _affine(standard, _unflattened(scale, x, axes), _unflattened(bias, x, axes))
    return out, mean.squeeze(axes), variance.squeeze(axes)


def _layer_norm_grad(
    x: Term, scale: Term, bias: Term, mean: Term, variance: Term, grad: Term,
    *, epsilon: float = 1e-5, begin_norm_axis: int = 1,
) -> tuple[Term, ...]:  # fmt: skip
    rows, axes = _trailing(x, begin_norm_axis)
    inverse = _inverse_deviation(np.expand_dims(variance, axes), epsilon)
    standard = (x - np.expand_dims(mean, axes)) * inverse
    through, _, _ = _standardize_grad(standard, _affine(grad, _unflattened(scale, x, axes)), axes)
    return through * inverse, _weight_grad(scale, grad * standard, rows), _weight_grad(bias, grad, rows)


def _layer_norm_rule(call: Call) -> Rule:
    dims, rows, columns, weights = _trailing_dims(call, call.attrs.get("begin_norm_axis", 1), 1, 2)
    return _statistics_rule(call.tensor(0), [dims, *weights], [dims, rows, rows], columns)


def _rms(x: Term, scale: Term, begin: int, epsilon: float) -> tuple[Term, Term]:
    _, axes = _trailing(x, begin)
    inverse = _inverse_deviation(np.square(x).sum(axes, keepdims=True) / count(x, axes), epsilon)
    return _affine(x * inverse, _unflattened(scale, x, axes)), inverse.squeeze(axes)


def _rms_grad(x: Term, scale: Term, grad: Term, begin: int, epsilon: float) -> tuple[Term, Term]:
    rows, axes = _trailing(x, begin)
    n, scaled = count(x, axes), _affine(grad, _unflattened(scale, x, axes))
    squares, slope = together(np.square(x).sum(axes, keepdims=True), (scaled * x).sum(axes, keepdims=True))
    inverse = _inverse_deviation(squares / n, epsilon)
    standard = x * inverse
    return (scaled - standard * (slope * inverse / n)) * inverse, _weight_grad(scale, grad * standard, rows)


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
    return _statistics_rule(call.tensor(0), [dims, *weights], [dims, None], columns)


def _with_residual(x: Term, bias: Term, residual: Term, axes: Axes) -> Term:
    return x if residual is None else _affine(x + residual, None, _unflattened(bias, x, axes))


def _fused_rms_norm(
    x: Term, bias: Term, residual: Term, scale: Term, shift: Term,
    *, epsilon: float, begin_norm_axis: int, quant_scale: float = -1, quant_round_type: int = 0,
    quant_max_bound: float = 0, quant_min_bound: float = 0,
) -> tuple[Term, ...]:  # fmt: skip
    _, axes = _trailing(x, begin_norm_axis)
    x = _with_residual(x, bias, residual, axes)
    out, inverse = _rms(x, scale, begin_norm_axis, epsilon)
    out = _affine(out, None, _unflattened(shift, x, axes))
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
    return *_rms_grad(x, scale, grad, begin_norm_axis, epsilon), _weight_grad(shift, grad, rows)


def _fused_rms_norm_rule(call: Call) -> Rule:
    dims, rows, columns, (bias, *weights) = _trailing_dims(call, call.attrs["begin_norm_axis"], 1, 3, 4)
    x, summed = call.tensor(0), dims if call.operands[2] else None
    out = x.dtype
    if call.attrs.get("quant_scale", -1) > 0:
        out = "int8" if call.attrs["quant_max_bound"] == 127 else "float8_e4m3fn"
    rule = _statistics_rule(x, [dims, bias, dims, *weights], [dims, summed, rows], columns)
    return replace(rule, dtypes=[out, x.dtype, "float32"])


def _is_frozen(is_test: bool, use_global_stats: bool, trainable_statistics: bool) -> bool:
    """Whether a batch norm uses its running statistics, and leaves them as they are."""
    return use_global_stats or (is_test and not trainable_statistics)


def _frozen(attrs: Mapping[str, Any]) -> bool:
    return _is_frozen(
        *(attrs.get(key, False) for key in ("is_test", "use_global_stats", "trainable_statistics"))
    )


def _batch_norm(
    x: Term, running_mean: Term, running_variance: Term, scale: Term, bias: Term,
    *, momentum: float = 0.9, epsilon: float = 1e-5, data_format: str = "NCHW",
    is_test: bool = False, use_global_stats: bool = False, trainable_statistics: bool = False,
) -> tuple[Term, ...]:  # fmt: skip
    channel = channel_of(data_format, x.ndim)
    axes = _others(x.ndim, channel)
    if _is_frozen(is_test, use_global_stats, trainable_statistics):
        mean, inverse = running_mean, _inverse_deviation(running_variance, epsilon)
        centred, gain = x - along(mean, channel, x.ndim), _affine(inverse, scale)
    else:
        centred, mean, variance = _standardize(x, axes, epsilon)
        mean, variance, gain = mean.squeeze(axes), variance.squeeze(axes), scale
        inverse = _inverse_deviation(variance, epsilon)
        running_mean = running_mean * momentum + mean * (1 - momentum)
        running_variance = running_variance * momentum + variance * (1 - momentum)
    out = _affine(centred, _per_channel(gain, channel, x.ndim), _per_channel(bias, channel, x.ndim))
    return out, running_mean, running_variance, mean, inverse, None


def _batch_norm_grad(
    x: Term, scale: Term, bias: Term, running_mean: Term, running_variance: Term, mean: Term, inverse: Term,
    reserve: Term, grad: Term,
    *, epsilon: float = 1e-5, data_format: str = "NCHW",
    is_test: bool = False, use_global_stats: bool = False, trainable_statistics: bool = False,
) -> tuple[Term, ...]:  # fmt: skip
    channel = channel_of(data_format, x.ndim)
    axes = _others(x.ndim, channel)
    frozen = _is_frozen(is_test, use_global_stats, trainable_statistics)
    if frozen:
        mean, inverse = running_mean, _inverse_deviation(running_variance, epsilon)
    standard = (x - along(mean, channel, x.ndim)) * along(inverse, channel, x.ndim)
    if frozen:
        through, slope, shift = (
            grad,
            (grad * standard).sum(axes, keepdims=True),
            grad.sum(axes, keepdims=True),
        )
    else:
        through, slope, shift = _standardize_grad(standard, grad, axes)
    return through * along(_affine(inverse, scale), channel, x.ndim), slope.squeeze(axes), shift.squeeze(axes)


def _batch_norm_rule(call: Call) -> Rule:
    x = call.tensor(0)
    dims, channel = dims_of(x.shape), channel_of(call.attrs.get("data_format", "NCHW"), x.ndim)
    vector = (dims[channel],)
    rule = _statistics_rule(
        x, [dims, *[vector] * 4], [dims, *[vector] * 4, None], reduced_dims(dims, {channel}, False)
    )
    return replace(rule, expanded=()) if _frozen(call.attrs) else rule


def _in_groups(x: Term, channel: int, groups: int) -> tuple[Term, Axes]:
    """`x` with its channels cut into groups, and the dimensions that a group spans."""
    grouped = x.reshape((*x.shape[:channel], groups, x.shape[channel] // groups, *x.shape[channel + 1 :]))
    return grouped, _others(grouped.ndim, 0, channel)


def _group_norm(
    x: Term, scale: Term, bias: Term, *, groups: int, epsilon: float = 1e-5, data_format: str = "NCHW"
) -> tuple[Term, ...]:
    channel = channel_of(data_format, x.ndim)
    grouped, axes = _in_groups(x, channel, groups)
    standard, mean, variance = _standardize(grouped, axes, epsilon)
    out = _affine(standard.reshape(x.shape), *(_per_channel(w, channel, x.ndim) for w in (scale, bias)))
    return out, mean.squeeze(axes), variance.squeeze(axes)


def _group_norm_grad(
    x: Term, scale: Term, bias: Term, out: Term, mean: Term, variance: Term, grad: Term,
    *, groups: int, epsilon: float = 1e-5, data_format: str = "NCHW",
) -> tuple[Term, ...]:  # fmt: skip
    channel = channel_of(data_format, x.ndim)
    grouped, axes = _in_groups(x, channel, groups)
    inverse = _inverse_deviation(np.expand_dims(variance, axes), epsilon)
    standard = (grouped - np.expand_dims(mean, axes)) * inverse
    scaled, _ = _in_groups(_affine(grad, _per_channel(scale, channel, x.ndim)), channel, groups)
    through, _, _ = _standardize_grad(standard, scaled, axes)
    rest = _others(x.ndim, channel)
    scale_grad = _weight_grad(scale, grad * standard.reshape(x.shape), rest)
    return (through * inverse).reshape(x.shape), scale_grad, _weight_grad(bias, grad, rest)


def _group_norm_rule(call: Call) -> Rule:
    x, groups = call.tensor(0), call.attrs["groups"]
    channel = channel_of(call.attrs.get("data_format", "NCHW"), x.ndim)
    spatial = _others(x.ndim, 0, channel)
    if groups < 1 or (x.shape[channel] != DYNAMIC and x.shape[channel] % groups):
        raise ValueError(f"{x.shape[channel]} channels do not make {groups} groups")
    within = (*spatial, channel) if groups == 1 else spatial
    # The expansion's reshape cannot move a dynamic dimension.
    dims = dims_of(x.shape, within if DYNAMIC in x.shape[channel:] else ())
    vector, statistics = (dims[channel],), (dims[0], (f"d{channel}", groups) if groups > 1 else 1)
    reduced = tuple(dims[dim] for dim in within)
    return _statistics_rule(x, [dims, vector, vector], [dims, statistics, statistics], reduced)


def _local_groups(whole: Call, local: Call) -> dict[str | int, Any]:
    channel = channel_of(whole.attrs.get("data_format", "NCHW"), whole.tensor(0).ndim)
    return {
        "groups": whole.attrs["groups"] * local.tensor(0).shape[channel] // whole.tensor(0).shape[channel]
    }


def _instance_norm(x: Term, scale: Term, bias: Term, *, epsilon: float = 1e-5) -> tuple[Term, ...]:
    standard, _, _ = _standardize(x, _others(x.ndim, 0, 1), epsilon)
    return _affine(standard, _per_channel(scale, 1, x.ndim), _per_channel(bias, 1, x.ndim)), None, None


def _instance_norm_grad(
    x: Term,
    scale: Term,
    bias: Term,
    saved_mean: Term,
    saved_variance: Term,
    grad: Term,
    *,
    epsilon: float = 1e-5,
) -> tuple[Term, ...]:
    axes, rest = _others(x.ndim, 0, 1), _others(x.ndim, 1)
    standard, _, variance = _standardize(x, axes, epsilon)
    through, _, _ = _standardize_grad(standard, grad, axes)
    gain = _affine(_inverse_deviation(variance, epsilon), _per_channel(scale, 1, x.ndim))
    return through * gain, _weight_grad(scale, grad * standard, rest), _weight_grad(bias, grad, rest)


def _instance_norm_rule(call: Call) -> Rule:
    """The saved statistics merge batch and channel, which would stop both from splitting freely. They are
    by-products, and the gradient works them out again."""
    dims = dims_of(call.tensor(0).shape)
    return _statistics_rule(call.tensor(0), [dims, dims[1:2], dims[1:2]], [dims, None, None], dims[2:])


define("prim.power_sums", _power_sums, _power_sums_rule)
define_formula("layer_norm", _layer_norm, _layer_norm_rule)
define_formula(
    "layer_norm_grad",
    _layer_norm_grad,
    _norm_grad_rule(_layer_norm_rule, "x0 x1 x2 y1 y2 g0", "x0 x1 x2"),
)
for _name in ("rms_norm", "fused_rms_norm_ext"):
    define_formula(_name, _rms_norm, _rms_norm_rule)
    define_formula(f"{_name}_grad", _rms_norm_grad, _norm_grad_rule(_rms_norm_rule, "x0 x1 y1 g0", "x0 x1"))
define_formula("fused_rms_norm_quant", _fused_rms_norm, _fused_rms_norm_rule)
define_formula(
    "fused_rms_norm_quant_grad",
    _fused_rms_norm_grad,
    _norm_grad_rule(_fused_rms_norm_rule, "x0 x1 x2 x3 x4 y2 g0", "x0 x3 x4"),
)
define_formula("batch_norm", _batch_norm, _batch_norm_rule)
define_formula(
    "batch_norm_",
    _batch_norm,
    _batch_norm_rule,
    overwrites=lambda attrs: {} if _frozen(attrs) else {1: 1, 2: 2},
)
define_formula(
    "batch_norm_grad",
    _batch_norm_grad,
    _norm_grad_rule(_batch_norm_rule, "x0 x3 x4 y1 y2 y3 y4 y5 g0", "x0 x3 x4"),
)
define_formula("group_norm", _group_norm, _group_norm_rule, localize=_local_groups)
define_formula(
    "group_norm_grad",
    _group_norm_grad,
    gradient_rule(_group_norm_rule, "x0 x1 x2 y0 y1 y2 g0", "x0 x1 x2"),
    localize=_local_groups,
)
define_formula("instance_norm", _instance_norm, _instance_norm_rule)
define_formula(
    "instance_norm_grad",
    _instance_norm_grad,
    gradient_rule(_instance_norm_rule, "x0 x1 x2 y1 y2 g0", "x0 x1 x2"),
)
