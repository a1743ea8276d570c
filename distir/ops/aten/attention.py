"""Scaled dot-product attention and its backward op, on tensors of batch x heads x length x width.

The batch, the heads and the queries split, and the keys stay whole. The op stays fused in all but one case:

| Case | What the expansion does |
|---|---|
| Causal, with split queries | Runs the op with a mask that is made from the queries' positions |
| Heads split past those of the keys | Repeats the heads of keys and values, so that each rank has its own |
| Dropout | Works out the whole matrix of scores, to draw the mask as `native_dropout` does |
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from distir.graph.nodes import Value, leaves
from distir.layout import Tensor
from distir.ops.aten.entries import define_op
from distir.ops.aten.losses import safe_softmax
from distir.ops.aten.random import SEEDS, dropout_factors
from distir.ops.builder import NodeBuilder
from distir.ops.kernel_helpers import working_dtype
from distir.ops.paddle.attention import head_copies
from distir.ops.prim.splice import splice
from distir.ops.rule import Call, Dims, NoRule, Rule
from distir.ops.rule_helpers import broadcast
from distir.ops.tracing import Term, Traced, along, apply, positions
from distir.planning.splice import Run

_NAME = "scaled_dot_product_attention"
_SCORES = ("batch", "head", "query", None)
_SWAPPED = (0, 1, 3, 2)
_ATTRS = ("dropout_p", "is_causal", "scale", "enable_gqa", *SEEDS)


def _causal_mask(q: Term, k: Term) -> Term:
    """The query at p sees the keys up to p, however many there are."""
    return along(positions(q, 2), 0, 2) >= positions(k, 2)


@dataclass
class _Unfused:
    """Attention by its whole matrix of scores."""

    q: Term
    k: Term
    v: Term
    mask: Term
    attrs: dict[str, Any]

    def __post_init__(self) -> None:
        self.scale = self.attrs.get("scale", 1 / math.sqrt(self.q.shape[3] or 1))
        self.keys, self.values = self._repeated(self.k), self._repeated(self.v)
        scores = (self.q * self.scale) @ self.keys.transpose(_SWAPPED)
        if self.mask is not None:
            scores = np.where(self.mask, scores, -np.inf) if self.mask.dtype == bool else scores + self.mask
        if self.attrs.get("is_causal"):
            scores = np.where(_causal_mask(self.q, self.k), scores, -np.inf)
        self.scores, self.weights = scores, apply("aten._safe_softmax", scores, dim=3)
        rate = self.attrs.get("dropout_p", 0)
        self.factors = dropout_factors(scores, rate, self.attrs)[0] if rate else None

    def _repeated(self, x: Term) -> Term:
        return x if x.shape[1] == self.q.shape[1] else x.repeat(self.q.shape[1] // x.shape[1], 1)

    def _dropped(self, x: Term) -> Term:
        return x if self.factors is None else x * self.factors

    def _unrepeated(self, grad: Term, x: Term) -> Term:
        if grad.shape == x.shape:
            return grad
        return grad.reshape((*x.shape[:2], grad.shape[1] // x.shape[1], *x.shape[2:])).sum((2,))

    def forward(self) -> tuple[Term, Term]:
        return self._dropped(self.weights) @ self.values, safe_softmax(self.scores, (3,))[1].squeeze((3,))

    def backward(self, grad: Term) -> tuple[Term, ...]:
        through = self._dropped(grad @ self.values.transpose(_SWAPPED))
        slopes = apply(
            "aten._softmax_backward_data", through, self.weights, dim=3, input_dtype=through.dtype.name
        )
        mask_grad = None
        if self.mask is not None and self.mask.dtype != bool:
            added = 4 - self.mask.ndim
            axes = tuple(at for at, n in enumerate((1,) * added + self.mask.shape) if n == 1)
            mask_grad = slopes.sum(axes, keepdims=True).squeeze(tuple(range(added)))
        return (
            (slopes @ self.keys) * self.scale,
            self._unrepeated(slopes.transpose(_SWAPPED) @ self.q, self.k) * self.scale,
            self._unrepeated(self._dropped(self.weights).transpose(_SWAPPED) @ grad, self.v),
            mask_grad,
        )


def _forward(q: Term, k: Term, v: Term, mask: Term, **attrs: Any) -> tuple[Term, ...]:
    return _Unfused(q, k, v, mask, attrs).forward()


def _backward(
    grad: Term, q: Term, k: Term, v: Term, out: Term, log_sums: Term, mask: Term, **attrs: Any
) -> Any:
    return _Unfused(q, k, v, mask, attrs).backward(grad)


class _Fused:
    """The keys, values, mask and attributes with which each rank can run the op on its own shards."""

    def __init__(
        self, b: NodeBuilder, q: Value, k: Value, v: Value, mask: Value | None, attrs: dict[str, Any]
    ) -> None:
        self._builder, self._shared = b, k.shape[1]
        copies = head_copies(q.shape[1], self._shared, math.prod(b.cuts(q, 1)))
        self._runs = [Run(0, 0, at, self._shared, 1, copies) for at in range(copies)]
        self.k, self.v = (splice(b, [x], 1, self._shared * copies, self._runs) for x in (k, v))
        self.mask, self.attrs = mask, {key: value for key, value in attrs.items() if key not in SEEDS}
        if attrs.get("is_causal") and b.cuts(q, 2):
            self.mask, self.attrs["is_causal"] = _causal_mask(Traced(b, q), Traced(b, k)).value, False

    def unrepeated(self, grad: Value) -> Value:
        return splice(self._builder, [grad], 1, self._shared, [run.reversed() for run in self._runs])


def _fused_forward(q: Term, k: Term, v: Term, mask: Term, **attrs: Any) -> tuple[Term, ...]:
    if attrs.get("dropout_p"):
        return _forward(q, k, v, mask, **attrs)
    b = q.builder
    use = _Fused(b, q.value, k.value, v.value, mask and mask.value, attrs)
    results = b.multi(f"aten.{_NAME}", q.value, use.k, use.v, use.mask, **use.attrs)
    return tuple(Traced(b, value) for value in results)


def _fused_backward(
    grad: Term, q: Term, k: Term, v: Term, out: Term, log_sums: Term, mask: Term, **attrs: Any
) -> Any:
    if attrs.get("dropout_p"):
        return _backward(grad, q, k, v, out, log_sums, mask, **attrs)
    b = q.builder
    use = _Fused(b, q.value, k.value, v.value, mask and mask.value, attrs)
    operands = grad.value, q.value, use.k, use.v, out.value, log_sums.value, use.mask
    dq, dk, dv, dmask = b.multi(f"aten.{_NAME}_backward", *operands, **use.attrs)
    if 3 in b.unused:
        b.nodes[-1].results = [dq, dk, dv, dmask := None]
    return tuple(x and Traced(b, x) for x in (dq, use.unrepeated(dk), use.unrepeated(dv), dmask))


def _sized(factors: tuple[str | None, ...], x: Tensor) -> Dims:
    """A size of 1 is shared by all that the factor counts."""
    return tuple((name, n) if name and n != 1 else n for name, n in zip(factors, x.shape, strict=True))


def _rule(call: Call) -> Rule:
    is_backward = len(call.operands) > 4
    q, k, v = (call.tensor(at + is_backward) for at in range(3))
    mask = next(iter(leaves(call.operands[-1:])), None)
    if {q.ndim, k.ndim, v.ndim} != {4} or k.shape[:3] != v.shape[:3] or k.shape[0] != q.shape[0]:
        raise NoRule("the queries, keys and values are not of one batch, in heads")
    (batch, heads, queries, width), (_, shared, keys, _) = q.shape, k.shape
    if heads % shared if shared else heads:
        raise ValueError(f"queries {q} do not go with keys {k}")
    if mask:
        broadcast(mask.shape, (batch, heads, queries, keys))
    q_dims, k_dims, v_dims = _sized(_SCORES, q), *(_sized(("batch", "head", None, None), x) for x in (k, v))
    out, rows = (*q_dims[:3], v.shape[3]), q_dims[:3]
    mask_dims = mask and _sized(_SCORES[4 - mask.ndim :], mask)
    causal, seen = call.attrs.get("is_causal"), min(queries, keys)
    scores = batch * heads * (queries * keys - (seen * keys - seen * seen // 2 if causal else 0))
    ragged = {"head": shared} if 1 < shared < heads else {}
    expanded = [*ragged, *(["query"] if causal else [])]
    if call.attrs.get("dropout_p"):
        expanded, ragged = ["batch", "head", "query"], dict.fromkeys(ragged, 1)
    split: dict[str, Any] = {
        "expanded": expanded,
        "ragged": ragged,
        "units": {"query": 1} if causal and mask else {},
    }
    flops = 2 * scores * (width + v.shape[3])
    if not is_backward:
        dtypes = [q.dtype, working_dtype(q.dtype)]
        return Rule([q_dims, k_dims, v_dims, mask_dims], [out, rows], dtypes=dtypes, flops=flops, **split)
    return Rule(
        [out, q_dims, k_dims, v_dims, out, rows, mask_dims],
        [q_dims, k_dims, v_dims, mask_dims if mask and mask.is_float else None],
        dtypes=[q.dtype, k.dtype, v.dtype, mask and mask.dtype],
        flops=2 * flops,
        **split,
    )


_FACTS: dict[str, Any] = {
    "extra_attrs": _ATTRS,
    "always_expanded": lambda attrs: bool(attrs.get("dropout_p")),
}
define_op(_NAME, _forward, _rule, _fused_forward, **_FACTS)
define_op(f"{_NAME}_backward", _backward, _rule, _fused_backward, gradient=True, **_FACTS)
