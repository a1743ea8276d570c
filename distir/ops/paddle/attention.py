"""Flash attention and rotary embedding, written out as their definitions."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from distir.layout import DYNAMIC, Tensor
from distir.ops.paddle.random import dropped, kept
from distir.ops.paddle.softmax import softmax_grad
from distir.ops.prim.gather import SELECT, take
from distir.ops.prim.random import key_for
from distir.ops.rule import Call, Dims, Entry, Rule
from distir.ops.rule_helpers import dims_of, gradient_rule, summing
from distir.ops.tracing import Term, along, apply, define_formula, extent, positions

_HEADS_FIRST, _LAST_TWO = (0, 2, 1, 3), (0, 1, 3, 2)


def _per_query_head(x: Term, q: Term) -> Term:
    """Keys or values as batch x heads x length x width, with shared heads repeated."""
    shared = x.shape[2] not in (1, q.shape[2])
    return (x.repeat(q.shape[2] // x.shape[2], 2) if shared else x).transpose(_HEADS_FIRST)


def _per_own_head(grad: Term, like: Term) -> Term:
    grad, heads = grad.transpose(_HEADS_FIRST), like.shape[2]
    if grad.shape[2] == heads:
        return grad
    if heads == 1:
        return grad.sum((2,), keepdims=True)
    return grad.reshape((*grad.shape[:2], heads, grad.shape[2] // heads, grad.shape[3])).sum((3,))


def _weights(q: Term, k: Term, mask: Term, causal: bool) -> Term:
    """How much each query attends to each key. A query that may see no key attends to none."""
    scores = q.transpose(_HEADS_FIRST) @ _per_query_head(k, q).transpose(_LAST_TWO)
    scores *= 1 / math.sqrt(q.shape[3])
    if mask is not None:
        scores = scores + mask
    if causal:  # the last query sees every key
        seen = along(positions(q, 1) + (extent(k, 1) - extent(q, 1)), 0, 2) >= positions(k, 1)
        scores = np.where(seen, scores, -np.inf)
    limits = np.finfo(scores.dtype)
    powers = np.exp(scores - np.maximum(scores.max((3,), keepdims=True, initial=-np.inf), limits.min))
    powers /= np.maximum(powers.sum((3,), keepdims=True), limits.tiny)
    return powers


def _thinned(x: Term, key: Term, dropout: float) -> Term:
    rate = x.dtype.type(dropout)
    return dropped(x, kept(key, x, rate), rate) if dropout else x


def _flash_attn(
    q: Term, k: Term, v: Term, fixed_key: Term, mask: Term,
    *, dropout: float = 0.0, causal: bool = False, is_test: bool = False, salt: int = 0, run_seed: int = 0,
    call_index: int = 0,
) -> tuple[Term, ...]:  # fmt: skip
    key = key_for(q, None, 0, salt, run_seed, call_index) if fixed_key is None else fixed_key
    weights = _thinned(_weights(q, k, mask, causal), key, 0 if is_test else dropout)
    return (weights @ _per_query_head(v, q)).transpose(_HEADS_FIRST), None, None, key


def _flash_attn_grad(
    q: Term, k: Term, v: Term, out: Term, log_sums: Term, key: Term, mask: Term, grad: Term,
    *, dropout: float = 0.0, causal: bool = False,
) -> tuple[Term, ...]:  # fmt: skip
    weights, grad = _weights(q, k, mask, causal), grad.transpose(_HEADS_FIRST)
    v_grad = _thinned(weights, key, dropout).transpose(_LAST_TWO) @ grad
    weights_grad = _thinned(grad @ _per_query_head(v, q).transpose(_LAST_TWO), key, dropout)
    scores_grad = softmax_grad(weights, weights_grad) * (1 / math.sqrt(q.shape[3]))
    q_grad = (scores_grad @ _per_query_head(k, q)).transpose(_HEADS_FIRST)
    k_grad = scores_grad.transpose(_LAST_TWO) @ q.transpose(_HEADS_FIRST)
    return q_grad, _per_own_head(k_grad, k), _per_own_head(v_grad, v)


def _flash_attn_rule(call: Call) -> Rule:
    q, k, v = map(call.tensor, range(3))
    (batch, queries, heads, width), (_, keys, shared, _) = q.shape, k.shape
    if width == DYNAMIC or (shared and heads % shared) or shared == DYNAMIC != heads:
        raise ValueError(f"queries {q} do not go with keys {k}")
    pair = ("batch", "key", 1 if shared == 1 else "head", None)
    mask: Entry = None
    if call.operands[4]:
        if not call.tensor(4).is_float:
            raise ValueError(f"the mask is added to the scores, so it cannot be {call.tensor(4)}")
        shape = call.tensor(4).shape
        mask = tuple(
            1 if n == 1 else dim for n, dim in zip(shape, ("batch", "head", "query", "key")[-len(shape) :])
        )
    expanded = ["key", "query"] if call.attrs.get("causal") else ["key"]
    if call.attrs.get("dropout") and not call.attrs.get("is_test"):
        expanded = ["batch", "head", "query", "key"]
    return Rule(
        [("batch", "query", "head", None), pair, pair, None, mask],
        [("batch", "query", "head", v.shape[3]), None, None, (2,)],
        reductions=dict.fromkeys(("batch", "head", "query", "key")),
        expanded=expanded,
        dtypes=[q.dtype, None, None, "int64"],
        flops=2 * Tensor((batch, heads, queries, keys)).size * (width + v.shape[3]),
    )


define_formula("flash_attn", _flash_attn, _flash_attn_rule)
define_formula(
    "flash_attn_grad",
    _flash_attn_grad,
    gradient_rule(_flash_attn_rule, "x0 x1 x2 y0 y2 y3 x4 g0", "x0 x1 x2"),
)


def _waves(
    x: Term, sin: Term, cos: Term, ids: Term, adjacent: bool, time_major: bool, base: float
) -> list[Term]:
    """The sines and cosines of each position, shaped to broadcast against `x`."""
    time = 0 if time_major else 1
    if sin is not None and ids is None and _table_length(sin) == x.shape[time] != DYNAMIC:
        return [np.expand_dims(_table(wave), (1 - time, 2)) for wave in (sin, cos)]
    steps = along(positions(x, time), 1, 2) if ids is None else ids
    steps = np.expand_dims(steps.transpose((1, 0)) if time_major else steps, (2,))
    if sin is not None:
        return [take(_table(wave), steps, SELECT) for wave in (sin, cos)]
    width = x.shape[3]
    pairs = (positions(x, 3) // 2 if adjacent else positions(x, 3) % (width // 2)).astype(x.dtype)
    angles = np.expand_dims(steps.astype(x.dtype), (3,)) * np.exp(pairs * (-2 * math.log(base) / width))
    return [np.sin(angles), np.cos(angles)]


def _table(wave: Term) -> Term:
    return wave.squeeze((0, 2)) if wave.ndim == 4 else wave


def _table_length(wave: Any) -> int:
    return int(wave.shape[wave.ndim // 4])


def _rotary(
    q: Term, k: Term, v: Term, sin: Term, cos: Term, ids: Term,
    *, use_neox_rotary_style: bool = True, time_major: bool = False, rotary_emb_base: float = 10000.0,
) -> tuple[Term, ...]:  # fmt: skip
    sin, cos = _waves(q, sin, cos, ids, use_neox_rotary_style, time_major, rotary_emb_base)
    return tuple(
        None if x is None else x * cos + apply("prim.quarter_turn", x, adjacent=use_neox_rotary_style) * sin
        for x in (q, k, v)
    )


def _rotary_grad(
    sin: Term, cos: Term, ids: Term, q: Term, k: Term, v: Term,
    *, use_neox_rotary_style: bool = True, time_major: bool = False, rotary_emb_base: float = 10000.0,
) -> tuple[Term, ...]:  # fmt: skip
    sin, cos = _waves(q, sin, cos, ids, use_neox_rotary_style, time_major, rotary_emb_base)
    return tuple(
        None if x is None else x * cos - apply("prim.quarter_turn", x * sin, adjacent=use_neox_rotary_style)
        for x in (q, k, v)
    )


def _rotary_rule(call: Call) -> Rule:
    q, (sin, _, ids) = call.tensor(0), call.operands[3:]
    time = 0 if call.attrs.get("time_major") else 1
    tensors: list[Entry] = [
        dims_of(x.shape, (2, 3) if x.shape[2] == 1 else (3,)) if isinstance(x, Tensor) else None
        for x in call.operands[:3]
    ]
    aligned = isinstance(sin, Tensor) and ids is None and _table_length(sin) == q.shape[time] != DYNAMIC
    table: Dims | None = None
    if aligned:
        table = (1, f"d{time}", 1, None) if call.tensor(3).ndim == 4 else (f"d{time}", None)
    steps = ids and (1 if call.tensor(5).shape[0] == 1 else f"d{1 - time}", f"d{time}")
    return Rule(
        [*tensors, table, table, steps or None],
        tensors,
        reductions={"d2": None},
        linear=summing(q, (0, 1, 2)),
        multipliers=(3, 4),
        expanded=() if aligned or ids else [f"d{time}"],
    )


def _rotary_grad_rule(call: Call) -> Rule:
    """The forward rule, with the tables and the tensors in each other's places."""
    rule = _rotary_rule(replace(call, operands=[*call.operands[3:], *call.operands[:3]]))
    q = call.tensor(3)
    operands = [*rule.operands[3:], *rule.operands[:3]]
    linear = summing(q, (3, 4, 5))
    return replace(rule, operands=operands, linear=linear, multipliers=(0, 1), dtypes=[q.dtype] * 3)


define_formula("fused_rotary_position_embedding", _rotary, _rotary_rule)
define_formula("fused_rotary_position_embedding_grad", _rotary_grad, _rotary_grad_rule)
