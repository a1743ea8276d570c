"""Rotary embedding, written out as its definition."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from distir.layout import DYNAMIC, Tensor
from distir.ops.prim.gather import SELECT, take
from distir.ops.rule import Call, Dims, Entry, Rule
from distir.ops.rule_helpers import dims_of, summing
from distir.ops.tracing import Term, along, apply, define_formula, positions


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
