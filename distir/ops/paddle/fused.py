"""Fused ops of transformers and of mixtures of experts, each written out as its definition."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np

from distir.dtypes import Array
from distir.errors import RunError
from distir.layout import DYNAMIC, Tensor
from distir.layout.tensor import nominal
from distir.ops.kernel_helpers import in_batches, sigmoid, unbroadcast, working_dtype
from distir.ops.prim.gather import SELECT, take
from distir.ops.registry import define
from distir.ops.rule import Call, Rule
from distir.ops.rule_helpers import broadcast, dims_of, gradient_rule, summing
from distir.ops.tracing import Term, apply, define_formula


def _gate_and_value(x: Array, y: Array | None) -> list[Array]:
    return np.split(x, 2, axis=-1) if y is None else [x, y]


@in_batches
def _swiglu(x: Array, y: Array | None) -> Any:
    gate, value = _gate_and_value(x, y)
    return gate * sigmoid(gate) * value


@in_batches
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


_ACTIVATIONS: dict[str, Callable[[Term], Term]] = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: (
        x * (0.5 + 0.5 * np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    ),  # cuBLASLt's is the tanh form
}


def _flipped(x: Term, flip: bool) -> Term:
    return x.transpose((1, 0)) if flip else x


def _as_matrix(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _gemm_epilogue(
    x: Term, y: Term, bias: Term, *, trans_x: bool = False, trans_y: bool = False, activation: str = "none"
) -> tuple[Term, None]:
    return _ACTIVATIONS[activation](_flipped(x, trans_x) @ _flipped(y, trans_y) + bias), None


def _gemm_epilogue_grad(
    x: Array, y: Array, reserve: Array | None, grad: Array,
    *, trans_x: bool = False, trans_y: bool = False, activation_grad: str = "none",
    unused: Collection[int] = (),
) -> tuple[Any, ...]:  # fmt: skip
    if activation_grad != "none":
        raise RunError(
            "the gradient of a fused activation needs cuBLASLt's reserve space, which distir lacks"
        )
    factors = apply("pd_op.matmul_grad", x, y, grad, transpose_x=trans_x, transpose_y=trans_y, unused=unused)
    return *factors, _as_matrix(grad).sum(0)


def _gemm_epilogue_rule(call: Call) -> Rule:
    x, y, activation = call.tensor(0), call.tensor(1), call.attrs.get("activation", "none")
    if activation not in _ACTIVATIONS:
        raise ValueError(f"unknown activation {activation!r}")
    left, right = (-1 if call.attrs.get(key) else 1 for key in ("trans_x", "trans_y"))
    rows = dims_of(x.shape[::left][:-1])
    return Rule(
        [(*rows, "k")[::left], ("k", "n")[::right], ("n",)],
        [(*rows, "n"), None],
        reductions={} if activation == "none" else {"k": None},
        addends={2} if activation == "none" else (),
        expanded=() if activation == "none" else ["k"],
        flops=2 * x.size * nominal(y.shape)[::right][1],
    )


def _gemm_epilogue_grad_rule(call: Call) -> Rule:
    """The bias is not among the operands, so a row of the gradient stands in for it."""
    x, y, _, grad = call.operands
    bias = Tensor(call.tensor(3).shape[-1:], call.tensor(3).dtype)
    rule = gradient_rule(_gemm_epilogue_rule, "x0 x1 y1 g0 x2", "x0 x1 x2")
    return rule(replace(call, operands=[x, y, None, grad, bias]))


def _param_grad_add(
    x: Array, grad: Array, weight_grad: Array | None, bias_grad: Array | None, *, has_bias: bool = True
) -> tuple[Array, Array | None]:
    def added(new: Array, old: Array | None) -> Array:
        return new if old is None else new + old

    rows = _as_matrix(grad)
    return added(_as_matrix(x).T @ rows, weight_grad), added(rows.sum(0), bias_grad) if has_bias else None


def _param_grad_add_rule(call: Call) -> Rule:
    x, grad = call.tensor(0), call.tensor(1)
    rows = dims_of(x.shape[:-1])
    dtype = working_dtype(grad.dtype) if call.attrs.get("multi_precision", True) else grad.dtype
    return Rule(
        [(*rows, "k"), (*rows, "n"), ("k", "n"), ("n",)],
        [("k", "n"), ("n",) if call.attrs.get("has_bias", True) else None],
        reductions={"k": None},
        addends={2, 3},
        dtypes=[dtype, dtype],
        flops=2 * x.size * nominal(grad.shape)[-1],
    )


define_formula("fused_gemm_epilogue", _gemm_epilogue, _gemm_epilogue_rule)
define("fused_gemm_epilogue_grad", _gemm_epilogue_grad, _gemm_epilogue_grad_rule)
define("fused_linear_param_grad_add", _param_grad_add, _param_grad_add_rule)


def _moe_gate_dispatch(
    x: Array, gates: Array, bias: Array | None, *, k: int, capacity: int, use_pad: bool
) -> tuple[Array, ...]:
    """Queue each token at its k best experts, first choices first. With padding, late ones are dropped."""
    experts = apply("pd_op.topk", gates if bias is None else gates + bias, np.array(k))[1]
    choices = experts.T.ravel()
    counts = np.bincount(choices, minlength=gates.shape[1])
    ends, rows = np.cumsum(counts), np.argsort(np.argsort(choices, kind="stable"))
    served = np.ones(len(rows), bool)
    if use_pad:
        places = rows - (ends - counts)[choices]
        served = places < capacity
        rows = np.where(served, choices * capacity + places, 0)
    y = np.zeros((len(counts) * capacity if use_pad else len(rows), x.shape[1]), x.dtype)
    y[rows[served]] = x[np.flatnonzero(served) % len(x)]
    weights = np.take_along_axis(gates, experts, 1) * served.reshape(k, -1).T
    return y, weights, rows.reshape(k, -1), ends, experts


def _moe_gate_dispatch_rule(call: Call) -> Rule:
    """A token's place in a queue depends on all the tokens before it, so only the features split."""
    x, (tokens, experts), k = call.tensor(0), call.tensor(1).shape, call.attrs["k"]
    rows = experts * call.attrs["capacity"] if call.attrs["use_pad"] else tokens * k
    return Rule(
        [(None, "feature")],
        [(max(rows, DYNAMIC), "feature"), (tokens, k), (k, tokens), (experts,), (tokens, k)],
        reductions={"feature": None},
        dtypes=[x.dtype, "float32", "int32", "int64", "int32"],
    )


def _moe_combine(x: Term, weights: Term, rows: Term) -> Term:
    return (take(x, rows, SELECT) * np.expand_dims(weights, (2,))).sum((1,))


def _moe_combine_rule(call: Call) -> Rule:
    x, choices = call.tensor(0), ("token", "choice")
    return Rule(
        [("row", "feature"), choices, choices],
        [("token", "feature")],
        linear=summing(x, (0,), (1,)),
        expanded=["row"],
        flops=2 * call.tensor(1).size * nominal(x.shape)[1],
    )


define("moe_gate_dispatch", _moe_gate_dispatch, _moe_gate_dispatch_rule)
define_formula("moe_combine", _moe_combine, _moe_combine_rule)
