"""Dynamic loss scaling: unscaling gradients, finding those that overflowed, and moving the scale."""

from dataclasses import replace

import numpy as np

from distir.ops.paddle.multi_tensor import Terms, define_on_lists, lists_rule
from distir.ops.registry import define
from distir.ops.rule import Call, Rule
from distir.ops.rule_helpers import elementwise
from distir.ops.tracing import Term, apply


def _check_finite_and_unscale(grads: Terms, scale: Term) -> tuple[Term, ...]:
    """As in Paddle's CPU kernel, the gradients from the first that is not finite are multiplied by zero."""
    finite = [apply("pd_op.all", np.isfinite(grad), axis=(), keepdim=False) for grad in grads]
    # Stacked, the flags of all the gradients cross the ranks in one collective.
    faults = np.logical_not(apply("pd_op.stack", finite, axis=0))
    so_far = apply("pd_op.cumsum", faults.astype(np.int32), 0, flatten=False, exclusive=False, reverse=False)
    factors = apply("pd_op.unbind", np.where(so_far > 0, 0, 1 / scale.reshape((1,))), axis=0)
    found = apply("pd_op.any", faults, axis=(0,), keepdim=True)
    return [grad * factor for grad, factor in zip(grads, factors)], found


def _check_finite_rule(call: Call) -> Rule:
    rule = lists_rule(call, "check_finite_and_unscale_", {0})
    return replace(rule, results=[*rule.results, (1,)], dtypes=[*rule.dtypes, "bool"])


def _update_loss_scaling(
    grads: Terms, found: Term, scale: Term, good: Term, bad: Term, stop: Term,
    *, incr_every_n_steps: int, decr_every_n_nan_or_inf: int, incr_ratio: float, decr_ratio: float,
) -> tuple[Term, ...]:  # fmt: skip
    """`good` and `bad` count the latest steps in a row without and with an overflow."""
    found, stop = found.reshape(()), stop.reshape(()).astype(np.bool_)
    grads = [apply("pd_op.masked_fill", grad, found, 0.0) for grad in grads]
    goods, bads = np.where(found, 0, good + 1), np.where(found, bad + 1, 0)
    grows = np.logical_and(np.logical_not(found), goods == incr_every_n_steps)
    shrinks = np.logical_and(found, bads == decr_every_n_nan_or_inf)
    larger = scale * incr_ratio
    moved = np.where(np.logical_and(grows, np.isfinite(larger)), larger, scale)
    moved = np.where(shrinks, np.maximum(scale * decr_ratio, 1), moved)
    updates = (scale, moved), (good, np.where(grows, 0, goods)), (bad, np.where(shrinks, 0, bads))
    return grads, *(np.where(stop, old, new) for old, new in updates)


define_on_lists("check_finite_and_unscale_", _check_finite_and_unscale, _check_finite_rule)
define_on_lists(
    "update_loss_scaling_", _update_loss_scaling, lambda call: lists_rule(call, "update_loss_scaling_", {0})
)
# Paddle copies the overflow flag to the host for Adam.
define("memcpy", lambda x: x, elementwise(1))
