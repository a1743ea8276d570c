"""Layer, group, batch, RMS and weight norms. They save the inverse deviation, and not the variance."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from distir.graph.nodes import leaves
from distir.layout import Shape, Tensor
from distir.ops.aten.entries import Filled, Like, borrowed, define_op, dtype_of, kept, masked
from distir.ops.domains import FRACTION, Domain
from distir.ops.entry import Changes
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
from distir.ops.rule_helpers import axis_of, dims_of, gradient_rule, reduced_dims
from distir.ops.tracing import Axes, Term, along, count, dot

Mask = Sequence[bool]


def _trailing(x: Term, normalized_shape: Shape) -> tuple[Axes, Axes]:
    """The dimensions of the rows, and those that are normalised."""
    begin = x.ndim - len(normalized_shape)
    return tuple(range(begin)), tuple(range(begin, x.ndim))


def _layer_norm(
    x: Term, weight: Term, bias: Term, *, normalized_shape: Shape, eps: float
) -> tuple[Term, ...]:
    standard, mean, variance = standardize(x, _trailing(x, normalized_shape)[1], eps)
    return affine(standard, weight, bias), mean, inverse_deviation(variance, eps)


def _layer_norm_backward(
    grad: Term,
    x: Term,
    mean: Term,
    rstd: Term,
    weight: Term,
    bias: Term,
    *,
    normalized_shape: Shape,
    output_mask: Mask,
) -> tuple[Term, ...]:
    (rows, axes), standard = _trailing(x, normalized_shape), (x - mean) * rstd
    through, _, _ = standardize_grad(standard, affine(grad, weight), axes)
    return kept(
        (through * rstd, weight_grad(weight, grad, rows, standard), weight_grad(bias, grad, rows)),
        output_mask,
    )


def _rms_norm(
    x: Term, weight: Term, *, normalized_shape: Shape, eps: float | None = None
) -> tuple[Term, Term]:
    _, axes = _trailing(x, normalized_shape)
    rstd = inverse_deviation(
        dot(x, x, axes) / count(x, axes), float(np.finfo(x.dtype).eps) if eps is None else eps
    )
    return affine(x * rstd, weight), rstd


def _rms_norm_backward(
    grad: Term, x: Term, rstd: Term, weight: Term, *, normalized_shape: Shape, output_mask: Mask
) -> tuple[Term, ...]:
    (rows, axes), standard, scaled = _trailing(x, normalized_shape), x * rstd, affine(grad, weight)
    through = scaled - standard * (dot(scaled, standard, axes) / count(x, axes))
    return kept((through * rstd, weight_grad(weight, grad, rows, standard)), output_mask)


def _trailing_rule(call: Call) -> Rule:
    """A norm saves a statistic for each weight that it can take."""
    x, weights = call.tensor(0), len(call.operands) - 1
    dims, (rows, axes) = dims_of(x.shape), _trailing(x, call.attrs["normalized_shape"])
    columns, saved = dims[len(rows) :], reduced_dims(dims, axes, keepdim=True)
    return statistics_rule(x, [dims, *[columns] * weights], [dims, *[saved] * weights], columns)


define_op("native_layer_norm", _layer_norm, _trailing_rule, _layer_norm)
define_op(
    "native_layer_norm_backward",
    _layer_norm_backward,
    masked(norm_grad_rule(_trailing_rule, "g0 x0 y1 y2 x1 x2", "x0 x1 x2")),
    _layer_norm_backward,
    shape_only=(5,),
    gradient=True,
)
define_op("_fused_rms_norm", _rms_norm, _trailing_rule, _rms_norm)
define_op(
    "_fused_rms_norm_backward",
    _rms_norm_backward,
    masked(norm_grad_rule(_trailing_rule, "g0 x0 y1 x1", "x0 x1")),
    _rms_norm_backward,
    gradient=True,
)


def _like_group_norm(x: Term, weight: Term, bias: Term, *, group: int, eps: float) -> Like:
    return Like("group_norm", x, weight, bias, groups=group, epsilon=eps)


def _group_norm(x: Term, weight: Term, bias: Term, *, group: int, eps: float) -> tuple[Term, ...]:
    out, mean, variance = _like_group_norm(x, weight, bias, group=group, eps=eps).result()
    return out, mean, inverse_deviation(variance, eps)


def _like_group_norm_grad(
    grad: Term, x: Term, mean: Term, variance: Term, weight: Term, *, group: int
) -> Like:
    bias = Filled(x.shape[1:2], dtype_of(x if weight is None else weight))
    return Like("group_norm_grad", x, weight, bias, None, mean, variance, grad, groups=group, epsilon=0.0)


def _group_norm_backward(
    grad: Term, x: Term, mean: Term, rstd: Term, weight: Term, *, group: int, output_mask: Mask
) -> tuple[Term, ...]:
    return kept(
        _like_group_norm_grad(grad, x, mean, 1 / (rstd * rstd), weight, group=group).result(), output_mask
    )


def _local_groups(whole: Call, local: Call) -> Changes:
    (batch, channels, *image), attrs = local.tensor(0).shape, whole.attrs
    return {
        "N": batch,
        "C": channels,
        "HxW": math.prod(image),
        "group": attrs["group"] * channels // attrs["C"],
    }


define_op("native_group_norm", _group_norm, borrowed(_like_group_norm), _group_norm, localize=_local_groups)
define_op(
    "native_group_norm_backward",
    _group_norm_backward,
    masked(borrowed(_like_group_norm_grad)),
    _group_norm_backward,
    localize=_local_groups,
    gradient=True,
)


def _batch_norm(
    x: Term, weight: Term, bias: Term, mean: Term = None, variance: Term = None,
    *, training: bool = False, momentum: float, eps: float,
) -> tuple[Term, ...]:  # fmt: skip
    """The result, the statistics that are saved, and the running ones, whose variance is unbiased."""
    axes = (0, *range(2, x.ndim))
    if training:
        standard, *own = standardize(x, axes, eps)
        (centre, spread), n = (each.squeeze(axes) for each in own), count(x, axes)
        saved = centre, inverse_deviation(spread, eps)
        if mean is not None:
            mean = mean * (1 - momentum) + centre * momentum
            variance = variance * (1 - momentum) + spread * (momentum * n / max(n - 1, 1))
    else:
        standard = (x - along(mean, 1, x.ndim)) * along(inverse_deviation(variance, eps), 1, x.ndim)
        saved = mean[:0], mean[:0]
    gain, shift = (None if w is None else along(w, 1, x.ndim) for w in (weight, bias))
    return affine(standard, gain, shift), *saved, mean, variance


def _vectors(slots: Sequence[Any], channel: Dims) -> list[Entry]:
    """On CPUs, the statistics that a norm saves outside training are empty."""
    return [(0,) if isinstance(slot, Tensor) and slot.shape == (0,) else channel for slot in slots]


def _channel_rule(x: Tensor, operands: list[Entry], results: list[Entry], training: bool) -> Rule:
    others = reduced_dims(dims_of(x.shape), {1}, keepdim=False)
    return statistics_rule(x, operands, results, others if training else ())


def _batch_norm_rule(call: Call) -> Rule:
    x, training = call.tensor(0), call.attrs.get("training", False)
    dims, running = dims_of(x.shape), call.operands[3:] if "training" in call.attrs else ()
    saved = call.results[1:3] if call.results else [Tensor(x.shape[1:2] if training else (0,))] * 2
    operands, results = (_vectors(slots, dims[1:2]) for slots in (call.operands[1:], [*saved, *running]))
    rule = _channel_rule(x, [dims, *operands], [dims, *results], training)
    return replace(rule, dtypes=[*rule.dtypes[:3], *(each.dtype for each in leaves(running))])


def _batch_norm_backward(
    grad: Term, x: Term, weight: Term, running_mean: Term, running_var: Term, mean: Term, rstd: Term,
    *, train: bool, eps: float, output_mask: Mask,
) -> tuple[Term, ...]:  # fmt: skip
    if not train:
        mean, rstd = running_mean, inverse_deviation(running_var, eps)
    bias = mean if weight is None else weight  # only its type is read
    use = Like("sync_batch_norm_grad", x, weight, bias, mean, rstd, None, grad, use_global_stats=not train)
    return kept(use.result(), output_mask)


def _batch_norm_backward_rule(call: Call) -> Rule:
    x, weight = call.tensor(1), leaves(call.operands[2:3])
    dims = dims_of(x.shape)
    operands = [dims, dims, *_vectors(call.operands[2:], dims[1:2])]
    rule = _channel_rule(x, operands, [dims, dims[1:2], dims[1:2]], call.attrs["train"])
    return replace(rule, dtypes=[x.dtype, *[(weight or [x])[0].dtype] * 2])


_RUNNING = Domain({4: FRACTION})
define_op(
    " ".join(f"_native_batch_norm_legit{form}" for form in ("_functional", "_no_training", ".no_stats")),
    _batch_norm,
    _batch_norm_rule,
    _batch_norm,
    domain=_RUNNING,
)
define_op(
    "native_batch_norm_backward",
    _batch_norm_backward,
    masked(_batch_norm_backward_rule),
    _batch_norm_backward,
    domain=_RUNNING,
    gradient=True,
)


def _across(v: Term, dim: int) -> Axes:
    return tuple(at for at in range(v.ndim) if at != axis_of(dim, v.ndim))


def _weight_norm(v: Any, g: Any, *, dim: int = 0) -> tuple[Any, Any]:
    norms = np.sqrt(dot(v, v, _across(v, dim)))
    return v * (g / norms), norms


def _weight_norm_backward(grad: Any, v: Any, g: Any, norms: Any, *, dim: int) -> tuple[Any, Any]:
    slopes = dot(grad, v, _across(v, dim)) / norms
    return g / norms * (grad - v * (slopes / norms)), slopes


def _weight_norm_rule(call: Call) -> Rule:
    v = call.tensor(0)
    axes = _across(v, call.attrs.get("dim", 0))
    dims = dims_of(v.shape, axes)
    norms = reduced_dims(dims, axes, keepdim=True)
    return statistics_rule(v, [dims, norms], [dims, norms], ())


define_op("_weight_norm_interface", _weight_norm, _weight_norm_rule)
define_op(
    "_weight_norm_interface_backward",
    _weight_norm_backward,
    gradient_rule(_weight_norm_rule, "g0 x0 x1 y1", "x0 x1", linear=()),
    gradient=True,
)
