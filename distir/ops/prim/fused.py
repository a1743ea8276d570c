"""The `prim` ops that do in one pass over a tensor what would take several simpler ones."""

import math

import numpy as np

from distir.dtypes import Array
from distir.ops.registry import define
from distir.ops.rule import Call, Rule
from distir.ops.rule_helpers import dims_of, reduced_dims, summing
from distir.ops.tracing import Axes, dot


def _power_sums(x: Array, *, axes: Axes) -> Array:
    """The sums of x and of its square, in float64. Centring first keeps the large arrays narrow."""
    n = math.prod(x.shape[dim] for dim in axes)
    centre = x.sum(axes, keepdims=True) / max(n, 1)
    offsets = x - centre
    rest, squares = offsets.sum(axes, keepdims=True), dot(offsets, offsets, axes)
    wide = centre.astype(np.float64)
    return np.stack([n * wide + rest, squares + wide * (2 * rest + n * wide)])


def _power_sums_rule(call: Call) -> Rule:
    dims = dims_of(call.tensor(0).shape)
    return Rule([dims], [(2, *reduced_dims(dims, call.attrs["axes"], keepdim=True))], dtypes=["float64"])


def _quarter_turn(x: Array, *, adjacent: bool) -> Array:
    """Turn each pair (a, b) into (-b, a). Pairs are neighbours, or else half the last dimension apart."""
    half = x.shape[-1] // 2
    first, second = (slice(0, None, 2), slice(1, None, 2)) if adjacent else (slice(half), slice(half, None))
    turned = np.empty_like(x)
    turned[..., first], turned[..., second] = -x[..., second], x[..., first]
    return turned


def _quarter_turn_rule(call: Call) -> Rule:
    x = call.tensor(0)
    dims = dims_of(x.shape, {x.ndim - 1})
    return Rule([dims], [dims], linear=summing(x, (0,)))


define("prim.power_sums", _power_sums, _power_sums_rule)
define("prim.quarter_turn", _quarter_turn, _quarter_turn_rule)
