"""Batch, group and instance norms, which have a weight for each channel."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from distir.layout import DYNAMIC
from distir.ops.domains import FRACTION, Domain
from distir.ops.paddle.in_place import OVERWRITES
from distir.ops.paddle.standardizing import (
    affine,
    inverse_deviation,
    norm_grad_rule,
    standardize,
    standardize_grad,
    statistics_rule,
    weight_grad,
)
from distir.ops.registry import amend
from distir.ops.rule import Call, Rule
from distir.ops.rule_helpers import channel_of, dims_of, factor_of, gradient_rule, reduced_dims
from distir.ops.tracing import Axes, Term, along, define_formula, dot


def _per_channel(vector: Term, channel: int, ndim: int) -> Term:
    return None if vector is None else along(vector, channel, ndim)


def _others(ndim: int, *kept: int) -> Axes:
    return tuple(dim for dim in range(ndim) if dim not in kept)


def _is_frozen(is_test: bool, use_global_stats: bool, trainable_statistics: bool) -> bool:
    """Whether a batch norm uses its running statistics, and leaves them as they are."""
    return use_global_stats or (is_test and not trainable_statistics)


def _frozen(attrs: Mapping[str, Any]) -> bool:
    return _is_frozen(
        *(attrs.get(key, False) for key in ("is_test", "use_global_stats", "trainable_statistics"))
    )


def _batch_norm(
    x: Term, running_mean: Term, running_variance: Term, scale: Term, bias: Term,
    *, momentum: float = 0.9, epsilon: float = 1e-5, data_format: str = "NCHW", is_test: bool = False,
    use_global_stats: bool = False, trainable_statistics: bool = False,
) -> tuple[Term, ...]:  # fmt: skip
    channel = channel_of(data_format, x.ndim)
    axes = _others(x.ndim, channel)
    if _is_frozen(is_test, use_global_stats, trainable_statistics):
        mean, inverse = running_mean, inverse_deviation(running_variance, epsilon)
        centred, gain = x - along(mean, channel, x.ndim), affine(inverse, scale)
    else:
        centred, mean, variance = standardize(x, axes, epsilon)
        mean, variance, gain = mean.squeeze(axes), variance.squeeze(axes), scale
        inverse = inverse_deviation(variance, epsilon)
        running_mean = running_mean * momentum + mean * (1 - momentum)
        running_variance = running_variance * momentum + variance * (1 - momentum)
    out = affine(centred, _per_channel(gain, channel, x.ndim), _per_channel(bias, channel, x.ndim))
    return out, running_mean, running_variance, mean, inverse, None


def _sync_batch_norm_grad(
    x: Term, scale: Term, bias: Term, mean: Term, inverse: Term, reserve: Term, grad: Term,
    *, data_format: str = "NCHW", is_test: bool = False, use_global_stats: bool = False,
    trainable_statistics: bool = False,
) -> tuple[Term, ...]:  # fmt: skip
    """The gradient from the saved statistics, which in a frozen norm are the running ones."""
    channel = channel_of(data_format, x.ndim)
    axes = _others(x.ndim, channel)
    standard = (x - along(mean, channel, x.ndim)) * along(inverse, channel, x.ndim)
    if _is_frozen(is_test, use_global_stats, trainable_statistics):
        through, slope, shift = grad, dot(grad, standard, axes), grad.sum(axes, keepdims=True)
    else:
        through, slope, shift = standardize_grad(standard, grad, axes)
    return through * along(affine(inverse, scale), channel, x.ndim), slope.squeeze(axes), shift.squeeze(axes)


def _batch_norm_grad(
    x: Term, scale: Term, bias: Term, running_mean: Term, running_variance: Term, mean: Term, inverse: Term,
    reserve: Term, grad: Term,
    *, epsilon: float = 1e-5, data_format: str = "NCHW", is_test: bool = False,
    use_global_stats: bool = False, trainable_statistics: bool = False,
) -> tuple[Term, ...]:  # fmt: skip
    if frozen := _is_frozen(is_test, use_global_stats, trainable_statistics):
        mean, inverse = running_mean, inverse_deviation(running_variance, epsilon)
    return _sync_batch_norm_grad(
        x, scale, bias, mean, inverse, reserve, grad, data_format=data_format, use_global_stats=frozen
    )


def _batch_norm_rule(call: Call) -> Rule:
    x = call.tensor(0)
    dims, channel = dims_of(x.shape), channel_of(call.attrs.get("data_format", "NCHW"), x.ndim)
    vector = (dims[channel],)
    rule = statistics_rule(
        x, [dims, *[vector] * 4], [dims, *[vector] * 4, None], reduced_dims(dims, {channel}, False)
    )
    return replace(rule, expanded=()) if _frozen(call.attrs) else rule


def _in_groups(x: Term, channel: int, groups: int) -> tuple[Term, Axes]:
    """`x` with its channels cut into groups, and the dimensions that a group spans."""
    grouped = x.reshape(
        (*x.shape[:channel], groups, x.shape[channel] // max(groups, 1), *x.shape[channel + 1 :])
    )
    return grouped, _others(grouped.ndim, 0, channel)


def _group_norm(
    x: Term, scale: Term, bias: Term, *, groups: int, epsilon: float = 1e-5, data_format: str = "NCHW"
) -> tuple[Term, ...]:
    channel = channel_of(data_format, x.ndim)
    grouped, axes = _in_groups(x, channel, groups)
    standard, mean, variance = standardize(grouped, axes, epsilon)
    out = affine(standard.reshape(x.shape), *(_per_channel(w, channel, x.ndim) for w in (scale, bias)))
    return out, mean.squeeze(axes), variance.squeeze(axes)


def _group_norm_grad(
    x: Term, scale: Term, bias: Term, out: Term, mean: Term, variance: Term, grad: Term,
    *, groups: int, epsilon: float = 1e-5, data_format: str = "NCHW",
) -> tuple[Term, ...]:  # fmt: skip
    channel = channel_of(data_format, x.ndim)
    grouped, axes = _in_groups(x, channel, groups)
    inverse = inverse_deviation(np.expand_dims(variance, axes), epsilon)
    standard = (grouped - np.expand_dims(mean, axes)) * inverse
    scaled, _ = _in_groups(affine(grad, _per_channel(scale, channel, x.ndim)), channel, groups)
    through, _, _ = standardize_grad(standard, scaled, axes)
    rest = _others(x.ndim, channel)
    scale_grad = weight_grad(scale, grad, rest, standard.reshape(x.shape))
    return (through * inverse).reshape(x.shape), scale_grad, weight_grad(bias, grad, rest)


def _group_norm_rule(call: Call) -> Rule:
    x, groups = call.tensor(0), call.attrs["groups"]
    channel = channel_of(call.attrs.get("data_format", "NCHW"), x.ndim)
    spatial = _others(x.ndim, 0, channel)
    if x.shape[channel] > 0 and (groups < 1 or x.shape[channel] % groups):
        raise ValueError(f"{x.shape[channel]} channels do not make {groups} groups")
    within = (*spatial, channel) if groups == 1 else spatial
    # The expansion's reshape cannot move a dynamic dimension.
    whole = {*within} if DYNAMIC in x.shape[channel:] else set()
    dims = dims_of(x.shape, whole | {channel} if x.shape[channel] == DYNAMIC else whole)
    factor = factor_of(dims[channel])
    vector, statistics = (dims[channel],), (dims[0], (factor, groups) if factor and groups != 1 else groups)
    reduced = tuple(dims[dim] for dim in within)
    return statistics_rule(x, [dims, vector, vector], [dims, statistics, statistics], reduced)


def _local_groups(whole: Call, local: Call) -> dict[str | int, Any]:
    channel = channel_of(whole.attrs.get("data_format", "NCHW"), whole.tensor(0).ndim)
    return {
        "groups": whole.attrs["groups"] * local.tensor(0).shape[channel] // whole.tensor(0).shape[channel]
    }


def _instance_norm(x: Term, scale: Term, bias: Term, *, epsilon: float = 1e-5) -> tuple[Term, ...]:
    standard, _, _ = standardize(x, _others(x.ndim, 0, 1), epsilon)
    return affine(standard, _per_channel(scale, 1, x.ndim), _per_channel(bias, 1, x.ndim)), None, None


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
    standard, _, variance = standardize(x, axes, epsilon)
    through, _, _ = standardize_grad(standard, grad, axes)
    gain = affine(inverse_deviation(variance, epsilon), _per_channel(scale, 1, x.ndim))
    return through * gain, weight_grad(scale, grad, rest, standard), weight_grad(bias, grad, rest)


def _instance_norm_rule(call: Call) -> Rule:
    """The saved statistics merge batch and channel, which would stop both from splitting freely. They are
    by-products, and the gradient works them out again."""
    dims = dims_of(call.tensor(0).shape)
    return statistics_rule(call.tensor(0), [dims, dims[1:2], dims[1:2]], [dims, None, None], dims[2:])


def _running_statistics(attrs: Mapping[str, Any]) -> Mapping[int, int]:
    return {} if _frozen(attrs) else OVERWRITES["pd_op.batch_norm_"]


define_formula("batch_norm", _batch_norm, _batch_norm_rule)
define_formula("batch_norm_", _batch_norm, _batch_norm_rule, overwrites=_running_statistics)
define_formula(
    "batch_norm_grad",
    _batch_norm_grad,
    norm_grad_rule(_batch_norm_rule, "x0 x3 x4 y1 y2 y3 y4 y5 g0", "x0 x3 x4"),
)
# Statistics are always those of the global batch. Paddle has no CPU kernel for the synchronised pair.
define_formula(
    "sync_batch_norm_", _batch_norm, _batch_norm_rule, overwrites=_running_statistics, own_kernel_only=True
)
define_formula(
    "sync_batch_norm_grad",
    _sync_batch_norm_grad,
    norm_grad_rule(_batch_norm_rule, "x0 x3 x4 y3 y4 y5 g0", "x0 x3 x4"),
    own_kernel_only=True,
)
define_formula("group_norm", _group_norm, _group_norm_rule, localize=_local_groups)
define_formula(
    "group_norm_grad",
    _group_norm_grad,
    gradient_rule(_group_norm_rule, "x0 x1 x2 y0 y1 y2 g0", "x0 x1 x2"),
    localize=_local_groups,
)
# Paddle's own gradient would read the saved statistics, so the pair must stay together.
define_formula("instance_norm", _instance_norm, _instance_norm_rule, own_kernel_only=True)
define_formula(
    "instance_norm_grad",
    _instance_norm_grad,
    gradient_rule(_instance_norm_rule, "x0 x1 x2 y1 y2 g0", "x0 x1 x2"),
    own_kernel_only=True,
)

amend("batch_norm batch_norm_ sync_batch_norm_", domain=Domain({2: FRACTION}))
