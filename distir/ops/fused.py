"""Fused ops of transformers, each written out as its definition."""

from typing import Any

import numpy as np

from distir.layout import DYNAMIC
from distir.ops.patterns import Array, broadcast, dims_of, gradient_rule, sigmoid, unbroadcast
from distir.ops.registry import define
from distir.ops.rule import Call, Rule


def _gate_and_value(x: Array, y: Array | None) -> list[Array]:
    return np.split(x, 2, axis=-1) if y is None else [x, y]


def _swiglu(x: Array, y: Array | None) -> Any:
    gate, value = _gate_and_value(x, y)
    return gate * sigmoid(gate) * value


def _swiglu_grad(x: Array, y: Array | None, grad: Array) -> tuple[Array, Array | None]:
    gate, value = _gate_and_value(x, y)
    opened = sigmoid(gate)
    gate_grad, value_grad = grad * value * opened * (1 + gate * (1 - opened)), grad * gate * opened
    if y is None:
        return np.concatenate([gate_grad, value_grad], axis=-1), None
    return unbroadcast(gate_grad, x.shape), unbroadcast(value_grad, y.shape)


def _swiglu_rule(call: Call) -> Rule:
    x = call.tensor(0)
    if call.operands[1] is not None:
        operands, result = broadcast(x.shape, call.tensor(1).shape)
        return Rule(operands, [result])
    # The halves of the last dimension pair up, and would lie on different ranks.
    dims, width = dims_of(x.shape, {x.ndim - 1}), x.shape[-1]
    return Rule([dims], [(*dims[:-1], DYNAMIC if width == DYNAMIC else width // 2)])


define("swiglu", _swiglu, _swiglu_rule)
define("swiglu_grad", _swiglu_grad, gradient_rule(_swiglu_rule, "x0 x1 g0", "x0 x1"))
