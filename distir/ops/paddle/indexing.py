"""Embeddings, gathers and scatters, each said in the ops of `access`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from distir.dtypes import Array
from distir.layout import DYNAMIC, Tensor
from distir.ops.domains import Domain, indexing
from distir.ops.kernel_helpers import unbroadcast
from distir.ops.prim.gather import ALONG, POINTS, SELECT, Access, access_of, put, spread, take
from distir.ops.registry import amend, define
from distir.ops.rule import Call, Dims, Rule
from distir.ops.rule_helpers import RuleOf, axis_of, dims_of, gradient_rule, known, summing
from distir.ops.tracing import Term, along, apply, define_formula, extent, iota, positions


def _define_read(name: str, mode: str, default_axis: int = 0, from_end: bool = True) -> None:
    """An op `(x, index)` and its gradient."""

    def read(x: Term, index: Term, *, axis: int = default_axis) -> Term:
        return take(x, index, mode, axis, from_end=from_end)

    def gradient(x: Term, index: Term, grad: Term, *, axis: int = default_axis) -> Term:
        return spread(x, index, grad, mode, axis)

    def rule(call: Call) -> Rule:
        return access_of(call, mode, call.attrs.get("axis", default_axis)).reading()

    define_formula(name, read, rule)
    define_formula(f"{name}_grad", gradient, gradient_rule(rule, "x0 x1 g0", "x0"))


_define_read("gather_nd", POINTS)
_define_read("take_along_axis", ALONG)
_define_read("index_sample", ALONG, 1, from_end=False)


def _padding(padding_idx: int) -> int | None:
    return None if padding_idx == -1 else padding_idx


def _embedding(ids: Term, table: Term, *, padding_idx: int = -1) -> Term:
    return take(table, ids, SELECT, ignore=_padding(padding_idx), from_end=False)


def _embedding_grad(ids: Term, table: Term, grad: Term, *, padding_idx: int = -1) -> Term:
    return spread(table, ids, grad, SELECT, ignore=_padding(padding_idx))


def _embedding_rule(call: Call) -> Rule:
    return access_of(call, SELECT, tensor=1, index=0).reading(1)


def _rows_from(table: Term, ids: Term, start: int) -> Term:
    """Row numbers in a table that holds the ids from `start` on; -1 for the ids that it lacks."""
    rows = ids - start
    return np.where(rows < extent(table, 0), np.maximum(rows, -1), -1)


def _c_embedding(table: Term, ids: Term, *, start_index: int = 0) -> Term:
    return take(table, _rows_from(table, ids, start_index), SELECT, ignore=-1)


def _c_embedding_grad(table: Term, ids: Term, grad: Term, *, start_index: int = 0) -> Term:
    return spread(table, _rows_from(table, ids, start_index), grad, SELECT, ignore=-1)


def _c_embedding_rule(call: Call) -> Rule:
    return access_of(call, SELECT).reading()


define_formula("embedding", _embedding, _embedding_rule)
define_formula("embedding_grad", _embedding_grad, gradient_rule(_embedding_rule, "x0 x1 g0", "x1"))
define_formula("c_embedding", _c_embedding, _c_embedding_rule)
define_formula("c_embedding_grad", _c_embedding_grad, gradient_rule(_c_embedding_rule, "x0 x1 g0", "x0"))


def _one_hot(ids: Term, classes: Term) -> Term:
    n = int(classes.item())
    every = iota(ids, n)
    ids = take(every, ids, SELECT, from_end=False)  # the same ids, unless one is out of range
    return (np.expand_dims(ids, (ids.ndim,)) == every).astype(np.float32)


def _one_hot_rule(call: Call) -> Rule:
    dims = dims_of(call.tensor(0).shape)
    return Rule([dims], [(*dims, ("class", call.ints(1)[0]))], expanded=["class"], dtypes=["float32"])


define_formula("one_hot", _one_hot, _one_hot_rule)


def _vector(index: Term) -> Term:
    """Gather, scatter and index_select also take their index as a column."""
    return index.squeeze((1,)) if index.ndim == 2 else index


def _rows_access(x: Tensor, index: Tensor, axis: int = 0) -> Access:
    if index.ndim != 2:
        return Access.of(x, index, SELECT, axis)
    if index.shape[1] != 1:
        raise ValueError(f"an index of two dimensions must be a column, not {index}")
    return Access.of(x, Tensor(index.shape[:1]), SELECT, axis)._replace(
        index_dims=(("i0", index.shape[0]), 1)
    )


def _gather(x: Term, index: Term, axis: Term) -> Term:
    return take(x, _vector(index), SELECT, int(axis.item()))


def _gather_grad(x: Term, index: Term, grad: Term, axis: Term) -> Term:
    return spread(x, _vector(index), grad, SELECT, int(axis.item()))


def _gather_rule(call: Call) -> Rule:
    return _rows_access(call.tensor(0), call.tensor(1), call.ints(2)[0]).reading()


def _index_select(x: Term, index: Term, *, axis: int = 0) -> Term:
    return take(x, _vector(index), SELECT, axis)


def _index_select_grad(x: Term, index: Term, grad: Term, *, axis: int = 0) -> Term:
    return spread(x, _vector(index), grad, SELECT, axis)


def _index_select_rule(call: Call) -> Rule:
    return _rows_access(call.tensor(0), call.tensor(1), call.attrs.get("axis", 0)).reading()


define_formula("index_select", _index_select, _index_select_rule)
define_formula("index_select_grad", _index_select_grad, gradient_rule(_index_select_rule, "x0 x1 g0", "x0"))
define_formula("gather", _gather, _gather_rule)
define_formula("gather_grad", _gather_grad, gradient_rule(_gather_rule, "x0 x1 g0 x2", "x0"))


def _write_grad_rule(forward: RuleOf, index: int) -> RuleOf:
    """For operands `(..., index, updates, ..., grad)`, of which the others are like the tensor written."""

    def rule(call: Call) -> Rule:
        grad, updates = call.tensor(-1), call.tensor(index + 1)
        ahead = forward(Call(call.name, [grad, call.operands[index], updates], call.attrs))
        dims, *rest = ahead.operands
        operands = [dims] * len(call.operands)
        operands[index : index + 2] = rest
        written: Any = rest[1]
        sized: Dims = tuple(dim or n for dim, n in zip(written, updates.shape))
        # Every rank has all of the tensor's gradient, whichever indices it holds. That leaves no way to
        # sum the gradient of an update that was broadcast along the index.
        own = [f"i{at}" for at in range(max(grad.ndim, updates.ndim) + 1)]
        broadcast = {factor: 1 for factor in own if factor not in dict(dim for dim in written if dim)}
        return Rule(
            operands,
            [dims, sized],
            reductions=dict.fromkeys(own),
            linear=summing(grad, [len(operands) - 1]) if "mul" not in call.attrs.get("reduce", "") else (),
            expanded=ahead.expanded,
            units={**ahead.units, **broadcast},
            dtypes=[grad.dtype, updates.dtype],
        )

    return rule


def _cleared(x: Term, index: Term, updates: Term, mode: str, axis: int = 0) -> Term:
    """`x` with zeros where `updates` would be written."""
    return put(x, index, np.zeros_like(updates), mode, axis, reduce="assign")


def _updates_grad(grad: Term, index: Term, updates: Term, mode: str, axis: int = 0) -> Term:
    """The gradient of the updates of a write. Slices beyond the end of the index go unused, and get zeros."""
    used, axis = take(grad, index, mode, axis), axis_of(axis, grad.ndim)
    if mode != SELECT or not index.ndim or used.shape[axis] == updates.shape[axis] != DYNAMIC:
        return used
    return apply("prim.lengthen", used, updates, axis=axis)


def _scatter(x: Term, index: Term, updates: Term, *, overwrite: bool = True) -> Term:
    return put(
        x, _vector(index), updates, SELECT, reduce="assign" if overwrite else "add", include_self=False
    )


def _scatter_grad(index: Term, updates: Term, grad: Term) -> tuple[Term, Term]:
    rows = _vector(index)
    return _cleared(grad, rows, updates, SELECT), _updates_grad(grad, rows, updates, SELECT)


def _scatter_rule(call: Call) -> Rule:
    return _rows_access(call.tensor(0), call.tensor(1)).writing(call.tensor(2), "assign")


define_formula("scatter", _scatter, _scatter_rule)
# Paddle's kernel leaves the gradient of spare updates uninitialised, as does that of index_add.
define_formula("scatter_grad", _scatter_grad, _write_grad_rule(_scatter_rule, 0), own_kernel_only=True)


def _define_addition(name: str, mode: str) -> None:
    """An op `(x, index, updates)` that adds, and its gradient."""

    def add(x: Term, index: Term, updates: Term, *, axis: int = 0) -> Term:
        return put(x, index, updates, mode, axis)

    def gradient(index: Term, updates: Term, grad: Term, *, axis: int = 0) -> tuple[Term, Term]:
        return grad, _updates_grad(grad, index, updates, mode, axis)

    def rule(call: Call) -> Rule:
        return access_of(call, mode, call.attrs.get("axis", 0)).writing(call.tensor(2), "add")

    define_formula(name, add, rule)
    define_formula(f"{name}_grad", gradient, _write_grad_rule(rule, 0), own_kernel_only=mode == SELECT)


_define_addition("index_add", SELECT)
_define_addition("scatter_nd_add", POINTS)


def _put_along_axis(
    x: Term, index: Term, values: Term, *, axis: int, reduce: str = "assign", include_self: bool = True
) -> Term:
    return put(x, index, values, ALONG, axis, reduce=reduce, include_self=include_self)


def _put_along_axis_grad(
    x: Term, index: Term, values: Term, out: Term, grad: Term,
    *, axis: int, reduce: str = "assign", include_self: bool = True,
) -> tuple[Term, Term]:  # fmt: skip
    def read(tensor: Term) -> Term:
        return take(tensor, index, ALONG, axis)

    def kept(tensor: Term) -> Term:
        return tensor if include_self and reduce != "assign" else _cleared(tensor, index, values, ALONG, axis)

    def per_term(own: Term, terms: Term) -> Term:
        """The gradient shared equally among the terms that made each element."""
        return grad / np.maximum(
            put(kept(own.astype(grad.dtype)), index, terms.astype(grad.dtype), ALONG, axis), 1
        )

    if reduce == "assign":  # only the last write to an element counts
        turn = np.zeros_like(index) + along(positions(index, axis), axis_of(axis, x.ndim), x.ndim)
        last = read(put(np.zeros_like(x, turn.dtype), index, turn, ALONG, axis, reduce="assign"))
        return kept(grad), np.where(last == turn, read(grad), 0)
    if reduce in ("amax", "amin"):
        won = values == read(out)
        share = per_term(x == out, won)
        return kept(np.where(x == out, share, 0)), np.where(won, read(share), 0)
    if reduce in ("mul", "multiply"):
        gain = put(np.zeros_like(x) + 1, index, values, ALONG, axis, reduce="mul")
        # A factor of 0 cannot be divided out of the product, so the zeros are counted apart.
        is_zero = (values == 0).astype(grad.dtype)
        factors, zeros = values + is_zero, put(np.zeros_like(x), index, is_zero, ALONG, axis)
        product = put(x, index, factors, ALONG, axis, reduce="mul", include_self=include_self)
        return kept(grad * gain), np.where(read(zeros) == is_zero, read(grad * product) / factors, 0)
    share = per_term(np.zeros_like(x) + 1, np.zeros_like(values) + 1) if reduce == "mean" else grad
    return kept(share), read(share)


def _put_along_axis_rule(call: Call) -> Rule:
    reduce, include_self = call.attrs.get("reduce", "assign"), call.attrs.get("include_self", True)
    return access_of(call, ALONG, call.attrs["axis"]).writing(call.tensor(2), reduce, include_self)


define_formula("put_along_axis", _put_along_axis, _put_along_axis_rule)
define_formula("put_along_axis_grad", _put_along_axis_grad, _write_grad_rule(_put_along_axis_rule, 1))


def _coordinates(indices: list[Term]) -> list[Term]:
    return [line for index in indices for line in (np.nonzero(index) if index.dtype == bool else [index])]


def _index_put(x: Term, indices: list[Term], value: Term, *, accumulate: bool = False) -> Term:
    return put(x, _coordinates(indices), value, POINTS, reduce="add" if accumulate else "assign")


def _index_put_grad(
    x: Array, indices: list[Array], value: Array, grad: Array, *, accumulate: bool = False
) -> tuple[Array, Array]:
    points = _coordinates(indices)
    x_grad = grad if accumulate else _cleared(grad, points, value, POINTS)
    return x_grad, unbroadcast(take(grad, points, POINTS), value.shape)


def _index_put_rule(call: Call) -> Rule:
    x, indices, value = call.tensor(0), call.tensors(1), call.tensor(2)
    reduce = "add" if call.attrs.get("accumulate") else "assign"
    if all(index.dtype != "bool" for index in indices):
        return access_of(call, POINTS).writing(value, reduce)
    # A mask picks an unknown number of points, so it splits only if all of them get the same value.
    depth = sum(index.ndim if index.dtype == "bool" else 1 for index in indices)
    rule = Access.of(x, [Tensor((-1,))] * depth, POINTS).writing(value, "assign")
    uniform = len(indices) == 1 and all(n == 1 for n in value.shape[: max(value.ndim + depth - x.ndim, 0)])
    dims = dims_of(x.shape, () if uniform else range(depth))
    masks = [dims[:depth]] if uniform else None
    return replace(rule, operands=[dims, masks, rule.operands[2]], results=[dims], expanded=())


def _without_expansion(rule: RuleOf) -> Callable[[Call], Rule]:
    return lambda call: replace(
        found := rule(call), expanded=(), units={**found.units, **dict.fromkeys(found.expanded, 1)}
    )


define_formula("index_put", _index_put, _index_put_rule)
define("index_put_grad", _index_put_grad, _without_expansion(_write_grad_rule(_index_put_rule, 1)))

amend("gather_grad gather_nd_grad index_select_grad take_along_axis_grad index_sample_grad", shape_only=(0,))
amend("gather index_select", moves_sizes=True)
amend("gather_nd", takes_points=True)
amend("c_embedding_grad", shape_only=(0,))
amend("embedding_grad", shape_only=(1,))
amend("embedding embedding_grad", domain=indexing(0, table=1))
amend("gather", domain=indexing(0, axis_operand=2))
amend("gather_grad", domain=indexing(0, axis_operand=3))
amend("index_select index_select_grad scatter take_along_axis take_along_axis_grad", domain=indexing(0))
amend("index_sample index_sample_grad", domain=indexing(-1))
amend(
    "gather_nd gather_nd_grad",
    domain=Domain(index_bound=lambda call, at: min(call.tensor(0).shape, default=None) if at else None),
)
amend("one_hot", domain=Domain(index_bound=lambda call, _: int((known(call, 1) or (1,))[0])))
