"""Paddle's random ops. They draw from `prim.random`, so no layout changes their values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from distir.dtypes import Array
from distir.graph.nodes import leaves
from distir.ops.domains import FRACTION, Domain
from distir.ops.kernel_helpers import working_dtype
from distir.ops.prim.random import _random, key_for, random_key
from distir.ops.registry import amend, define
from distir.ops.rule import Call, NoRule, Rule
from distir.ops.rule_helpers import declared_shape, dims_of, factors_in, summing
from distir.ops.tracing import Term, apply, define_formula, iota, known_ints, positions


def _draw(key: Term, places: Sequence[Term], like: Term, distribution: str, dtype: Any) -> Term:
    return apply("prim.random", key, list(places) or None, like, distribution=distribution, dtype=str(dtype))


def draw_like(key: Term, like: Term, distribution: str = "uniform", dtype: Any = "float32") -> Term:
    """A random number for each element of `like`."""
    return _draw(key, [positions(like, dim) for dim in range(like.ndim)], like, distribution, dtype)


def _scalar(operand: Term, dtype: Any) -> Term:
    return operand.reshape(()).astype(dtype)


def _draw_shape(shape: Term, distribution: str, dtype: str, *seeds: int) -> Term:
    first = leaves([shape])[0]
    places = [iota(first, n) for n in known_ints(shape)]
    return _draw(key_for(first, None, *seeds), places, None, distribution, working_dtype(dtype))


def _uniform(
    shape: Term, low: Term, high: Term,
    *, dtype: str, seed: int = 0, salt: int = 0, run_seed: int = 0, call_index: int = 0,
) -> Term:  # fmt: skip
    share = _draw_shape(shape, "uniform", dtype, seed, salt, run_seed, call_index)
    low, high = _scalar(low, share.dtype), _scalar(high, share.dtype)
    return share * (high - low) + low


def _gaussian(
    shape: Term,
    *, dtype: str, mean: float = 0.0, std: float = 1.0, seed: int = 0, salt: int = 0, run_seed: int = 0,
    call_index: int = 0,
) -> Term:  # fmt: skip
    return _draw_shape(shape, "normal", dtype, seed, salt, run_seed, call_index) * float(std) + float(mean)


def _randint(
    shape: Term,
    *,
    low: int,
    high: int,
    dtype: str = "int64",
    salt: int = 0,
    run_seed: int = 0,
    call_index: int = 0,
) -> Term:
    share = _draw_shape(shape, "uniform", "float64", 0, salt, run_seed, call_index)
    return np.minimum((share * float(high - low)).astype(np.int64), high - low - 1) + low


def _shape_rule(call: Call) -> Rule:
    """A shape that is known only at run time is drawn whole."""
    try:
        dims = dims_of(call.ints(0))
    except NoRule:
        return Rule([], [declared_shape(call)])
    return Rule([], [dims], expanded=factors_in(dims))


define_formula("uniform", _uniform, _shape_rule)
define_formula("gaussian", _gaussian, _shape_rule)
define_formula("randint", _randint, _shape_rule)


def _bernoulli(x: Term, *, salt: int = 0, run_seed: int = 0, call_index: int = 0) -> Term:
    return (draw_like(key_for(x, None, 0, salt, run_seed, call_index), x, dtype=x.dtype) < x).astype(x.dtype)


def _poisson(x: Term, *, salt: int = 0, run_seed: int = 0, call_index: int = 0) -> Term:
    return draw_like(key_for(x, None, 0, salt, run_seed, call_index), x, "poisson", "float64")


def _like_rule(call: Call) -> Rule:
    dims = dims_of(call.tensor(0).shape)
    return Rule([dims], [dims], expanded=factors_in(dims))


define_formula("bernoulli", _bernoulli, _like_rule, bounded=True)
define_formula("poisson", _poisson, _like_rule)


def _seed(*, seed: int = 0, salt: int = 0, run_seed: int = 0, call_index: int = 0) -> Array:
    """A seed for other ops to share: the one given, or else a new one that is not 0."""
    drawn = random_key(None, salt=salt, run_seed=run_seed, call_index=call_index)[0] % (2**31 - 1) + 1
    return np.array([seed or drawn], np.int32)


def _randperm(*, n: int, salt: int = 0, run_seed: int = 0, call_index: int = 0) -> Array:
    key = random_key(None, salt=salt, run_seed=run_seed, call_index=call_index)
    return np.argsort(_random(key, [np.arange(n)], None, distribution="uniform", dtype="float64"))


define("seed", _seed, lambda call: Rule([], [(1,)], dtypes=["int32"]))
define(
    "randperm",
    _randperm,
    lambda call: Rule([], [(call.attrs["n"],)], dtypes=[call.attrs.get("dtype", "int64")]),
)


def _upscales(mode: str) -> bool:
    return mode == "upscale_in_train"


def dropped(x: Term, keep: Term, rate: Term, mode: str = "upscale_in_train") -> Term:
    """What dropout leaves of `x`, or of its gradient. With no mask, as at inference."""
    if keep is None:
        return x if _upscales(mode) else x * (1 - rate)
    return np.where(keep, x / (1 - rate + (rate == 1) * 1.0).astype(x.dtype) if _upscales(mode) else x, 0)


def kept(key: Term, like: Term, rate: Term) -> Term:
    """The mask of a dropout: which elements of `like` it keeps."""
    return draw_like(key, like) >= rate


def _dropout(
    x: Term, seed_tensor: Term, p: Term,
    *, is_test: bool = False, mode: str = "downgrade_in_infer", seed: int = 0, fix_seed: bool = False,
    salt: int = 0, run_seed: int = 0, call_index: int = 0,
) -> tuple[Term, Term]:  # fmt: skip
    rate = _scalar(p, x.dtype)
    if is_test:
        return dropped(x, None, rate, mode), np.broadcast_to(np.uint8(1), x.shape)
    keep = kept(key_for(x, seed_tensor, seed if fix_seed else 0, salt, run_seed, call_index), x, rate)
    return dropped(x, keep, rate, mode), keep


def _dropout_grad(
    mask: Array, grad: Array, p: Array, *, is_test: bool = False, mode: str = "downgrade_in_infer"
) -> Any:
    return dropped(grad, None if is_test else mask != 0, _scalar(p, grad.dtype), mode)


def _dropout_rule(call: Call) -> Rule:
    x = call.tensor(0)
    dims = dims_of(x.shape)
    expanded = () if call.attrs.get("is_test") else factors_in(dims)
    return Rule([dims], [dims, dims], expanded=expanded, dtypes=[x.dtype, "uint8"])


def _dropout_grad_rule(call: Call) -> Rule:
    grad = call.tensor(1)
    dims = dims_of(grad.shape)
    return Rule([dims, dims], [dims], linear=summing(grad, (1,)), dtypes=[grad.dtype])


define_formula("dropout", _dropout, _dropout_rule)
define("dropout_grad", _dropout_grad, _dropout_grad_rule)


def _dropout_add_grad(
    key: Term, grad: Term, *, p: float, is_test: bool = False, mode: str = "upscale_in_train"
) -> tuple[Term, Term]:
    rate = grad.dtype.type(p)
    return dropped(grad, None if is_test else kept(key, grad, rate), rate, mode), grad


def _dropout_add(
    x: Term, y: Term, seed_tensor: Term,
    *, p: float, is_test: bool = False, mode: str = "upscale_in_train", seed: int = 0,
    fix_seed: bool = False, salt: int = 0, run_seed: int = 0, call_index: int = 0,
) -> tuple[Term, Term]:  # fmt: skip
    """The second result is the key, from which the gradient draws the same mask."""
    key = key_for(x, seed_tensor, seed if fix_seed else 0, salt, run_seed, call_index)
    return _dropout_add_grad(key, x, p=p, is_test=is_test, mode=mode)[0] + y, key


def _dropout_add_rule(call: Call) -> Rule:
    rule, x = _dropout_rule(call), call.tensor(0)
    dims = dims_of(x.shape)
    whole = dict.fromkeys(factors_in(dims))
    return replace(
        rule, operands=[dims, dims], results=[dims, (2,)], reductions=whole, dtypes=[x.dtype, "int64"]
    )


def _dropout_add_grad_rule(call: Call) -> Rule:
    grad = call.tensor(1)
    dims = dims_of(grad.shape)
    expanded = () if call.attrs.get("is_test") else factors_in(dims)
    return Rule([None, dims], [dims, dims], expanded=expanded, dtypes=[grad.dtype] * 2)


define_formula("fused_dropout_add", _dropout_add, _dropout_add_rule)
define_formula("fused_dropout_add_grad", _dropout_add_grad, _dropout_add_grad_rule)


def _drops_out(attrs: Mapping[str, Any]) -> bool:
    """Whether a fused op applies dropout. These ops spell the rate in many ways, but all with that word."""
    rates = (value for name, value in attrs.items() if "drop" in name and isinstance(value, Real))
    return not attrs.get("is_test") and any(rate and not isinstance(rate, bool) for rate in rates)


_DRAWING = """
    binomial class_center_sample dirichlet dpsgd exponential_ gaussian_inplace graph_khop_sampler
    graph_sample_neighbors gumbel_softmax multinomial nce random shuffle_batch standard_gamma tdm_sampler
    top_p_sampling truncated_gaussian_random uniform_inplace uniform_random_batch_size_like
    weighted_sample_neighbors
"""
_DROPPING = """
    cudnn_lstm flash_attn_qkvpacked flash_attn_unpadded flash_attn_varlen_qkvpacked flashmask_attention
    fused_attention fused_bias_dropout_residual_layer_norm fused_dot_product_attention fused_feedforward
    fused_multi_transformer_ memory_efficient_attention pyramid_hash
"""
# Only Paddle has kernels for these. They draw from its generator, so one rank runs each for all.
for _name in _DRAWING.split():
    define(_name, None, None, random=True)
for _name in _DROPPING.split():
    define(_name, None, None, random=_drops_out)
define("rrelu", None, None, random=lambda attrs: not attrs.get("is_test"))
for _name in ("fractional_max_pool2d", "fractional_max_pool3d"):
    define(_name, None, None, random=lambda attrs: not attrs.get("random_u"))

amend("gaussian uniform", shape_operand=lambda _: 0)
amend("bernoulli", domain=Domain({0: FRACTION}))
