"""Embeddings, gathers and scatters. Where the dimension indexed is split, they become `prim.take` and kin."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from distir.layout import Shape, Tensor
from distir.ops.aten.entries import Filled, Like, define_as, define_op, dtype_of
from distir.ops.domains import Domain, indexing
from distir.ops.prim.gather import ALONG, POINTS, SELECT, Access, access_of, put, take
from distir.ops.registry import defined
from distir.ops.rule import Call, NoRule, Rule
from distir.ops.tracing import Term, Traced


def _embedding_backward(
    grad: Term, ids: Term, *, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Like:
    if scale_grad_by_freq:
        raise NoRule("the gradient of an embedding is scaled by the counts of all ids")
    table = Filled((num_weights, grad.shape[-1]), dtype_of(grad))
    return Like("embedding_grad", ids, table, grad, padding_idx=padding_idx)


# The padding row is read as any other, and only gets no gradient.
define_as("embedding", lambda table, ids: Like("embedding", ids, table), domain=indexing(0))
define_as(
    "embedding_dense_backward",
    _embedding_backward,
    domain=Domain(index_bound=lambda call, _: call.attrs["num_weights"]),
    gradient=True,
)

_ALONG_DIM = Domain(
    index_bound=lambda call, at: (call.tensor(0).shape or (1,))[call.attrs["dim"]] if at == 1 else None
)


def _with_dimensions(*terms: Term) -> None:
    if not all(term.ndim for term in terms):
        raise NoRule("torch takes a scalar for a vector of one element")


def _index_select(x: Term, index: Term, *, dim: int) -> Like:
    _with_dimensions(x, index)
    return Like("index_select", x, index, axis=dim)


def _gather(x: Term, index: Term, *, dim: int) -> Like:
    _with_dimensions(x, index)
    return Like("take_along_axis", x, index, axis=dim)


define_as("index_select", _index_select, domain=_ALONG_DIM)
define_as("gather", _gather, domain=_ALONG_DIM)

_COMBINING = {"sum": "add", "prod": "mul", "multiply": "mul"}
"""torch's names for the reductions of `prim.put`, where they differ."""


def _held_as(x: Term, updates: Any) -> Term:
    """A number or a term, in the dtype of `x`."""
    if not isinstance(x, Traced):
        return np.asarray(updates).astype(x.dtype)
    b, dtype = x.builder, dtype_of(x)
    return Traced(b, updates.cast(dtype) if isinstance(updates, Traced) else b.full((), updates, dtype))


def _define_write(names: str, mode: str, default: str = "assign") -> None:
    """Enter ops `(x, index, updates)`. In place of the updates, one may have a number `value`."""

    def write(
        x: Term, index: Term, updates: Term = None,
        *, dim: int, value: Any = 0, alpha: Any = 1, reduce: str = default, include_self: bool = True,
    ) -> Term:  # fmt: skip
        scaled = _held_as(x, value if updates is None else updates if alpha == 1 else updates * alpha)
        combine = _COMBINING.get(reduce, reduce)
        return put(x, index, scaled, mode, dim, reduce=combine, include_self=include_self)

    def rule(call: Call) -> Rule:
        _with_dimensions(call.tensor(0), call.tensor(1))
        reduce, has_updates = call.attrs.get("reduce", default), len(call.operands) > 2
        found = access_of(call, mode, call.attrs["dim"]).writing(
            call.tensor(2) if has_updates else Tensor(()),
            _COMBINING.get(reduce, reduce),
            call.attrs.get("include_self", True),
        )
        return found if has_updates else replace(found, linear=())

    define_op(names, write, rule, write, domain=_ALONG_DIM)


_define_write("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two", ALONG)
_define_write("scatter_add", ALONG, "add")
_define_write("index_copy index_fill.int_Scalar index_fill.int_Tensor", SELECT)
_define_write("index_add", SELECT, "add")


class _Indexing(NamedTuple):
    """Indexing with tensors on any dimensions, as indexing on the leading ones between two transposes."""

    order: Shape
    """The dimensions of the tensor, with the indexed ones first."""
    picked_order: Shape
    """Likewise those of the elements addressed. The indices' own stay in place only if they are adjacent."""

    @classmethod
    def of(cls, ndim: int, indices: Sequence[Term], present: Sequence[bool]) -> "_Indexing":
        spans = iter(index.ndim if _is_mask(index) else 1 for index in indices)
        flags = [flag for flag in present or [True] * len(indices) for _ in range(next(spans) if flag else 1)]
        indexed = [dim for dim, flag in enumerate(flags) if flag]
        others = [dim for dim in range(ndim) if dim not in indexed]
        own = max(1 if _is_mask(index) else index.ndim for index in indices)
        start = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0
        picked = (*range(start, start + own), *range(start), *range(start + own, own + len(others)))
        return cls((*indexed, *others), picked)


def _is_mask(index: Term) -> bool:
    return dtype_of(index) in ("bool", "uint8")


def _inverse(order: Shape) -> Shape:
    return tuple(map(order.index, range(len(order))))


def _permuted(items: Any, order: Shape) -> tuple[Any, ...]:
    return tuple(items[at] for at in order)


def _transposed(x: Term, order: Shape) -> Term:
    return x if order == tuple(sorted(order)) else x.transpose(order)


def _points(indices: list[Term]) -> list[Term]:
    return [line for index in indices for line in (np.nonzero(index) if _is_mask(index) else [index])]


def _index(x: Term, indices: list[Term], *, indices_present: Sequence[bool] = ()) -> Term:
    order, picked = _Indexing.of(x.ndim, indices, indices_present)
    return _transposed(take(_transposed(x, order), _points(indices), POINTS), _inverse(picked))


def _index_put(
    x: Term,
    indices: list[Term],
    values: Term,
    *,
    indices_present: Sequence[bool] = (),
    accumulate: bool = False,
) -> Term:
    order, picked = _Indexing.of(x.ndim, indices, indices_present)
    spare = values.ndim - len(picked)
    values = (
        values.squeeze(tuple(range(spare))) if spare > 0 else np.expand_dims(values, tuple(range(-spare)))
    )
    reduce = "add" if accumulate else "assign"
    written = put(_transposed(x, order), _points(indices), _transposed(values, picked), POINTS, reduce=reduce)
    return _transposed(written, _inverse(order))


def _leading(call: Call) -> tuple[Tensor, _Indexing]:
    x = call.tensor(0)
    found = _Indexing.of(x.ndim, call.tensors(1), call.attrs.get("indices_present", ()))
    return Tensor(_permuted(x.shape, found.order), x.dtype), found


def _index_rule(call: Call) -> Rule:
    if any(map(_is_mask, call.tensors(1))):
        raise NoRule("a mask picks a number of elements that is known only at run time")
    x, (order, picked) = _leading(call)
    rule = Access.of(x, call.tensors(1), POINTS).reading()
    dims, index_dims = rule.operands
    return replace(
        rule,
        operands=[_permuted(dims, _inverse(order)), index_dims],
        results=[_permuted(rule.results[0], _inverse(picked))],
    )


def _index_put_rule(call: Call) -> Rule:
    (x, (order, picked)), values = _leading(call), call.tensor(2)
    if values.ndim > len(picked) or any(index.dtype == "uint8" for index in call.tensors(1)):
        raise NoRule("the values have spare dimensions, or a mask is of bytes")
    added = len(picked) - values.ndim
    aligned = Tensor(_permuted((1,) * added + values.shape, picked), values.dtype)
    leading: Callable[[Call], Any] | None = defined("index_put").rule
    assert leading is not None
    rule: Rule = leading(replace(call, operands=[x, call.operands[1], aligned]))
    dims, index_dims, value_dims = rule.operands
    dims = _permuted(dims, _inverse(order))
    return replace(
        rule, operands=[dims, index_dims, _permuted(value_dims, _inverse(picked))[added:]], results=[dims]
    )


_BY_TENSORS = Domain(index_bound=lambda call, at: min(call.tensor(0).shape) if at == 1 else None)
define_op("index.Tensor _unsafe_index.Tensor", _index, _index_rule, _index, domain=_BY_TENSORS)
define_op("index_put _unsafe_index_put", _index_put, _index_put_rule, _index_put, domain=_BY_TENSORS)
