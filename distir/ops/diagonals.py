"""Ops that treat the elements of a matrix by where they lie against a diagonal."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distir.graph.builder import NodeBuilder
from distir.graph.nodes import Value
from distir.layout import DYNAMIC
from distir.ops import phrases
from distir.ops.patterns import (
    Array,
    axis_of,
    dims_of,
    factors_in,
    gradient_rule,
    limits_of,
    moving,
    reduced_dims,
    summing,
    working_dtype,
)
from distir.ops.registry import define
from distir.ops.rule import Call, Dims, Rule


def _off_diagonal(
    b: NodeBuilder, x: Value, test: str, offset: int, rows: int, columns: int, fill: float = 0
) -> Value:
    """`x` with `fill` wherever `test(column, row + offset)` holds of an element's global position."""
    diagonal = b.op("add", phrases.positions(b, x, rows), b.full((), offset, "int64"))
    return phrases.masked(b, x, b.op(test, phrases.positions(b, x, columns), diagonal), fill)


def _triangle_rule(call: Call) -> Rule:
    x = call.tensor(0)
    if x.ndim < 2:
        raise ValueError(f"{x} is no matrix")
    dims = dims_of(x.shape)
    return Rule([dims], [dims], linear=summing(x, {0}), expanded=factors_in(dims[-2:]))


def _define_triangle(name: str, outside: str) -> None:
    def kernel(x: Array, *, diagonal: int) -> Any:
        return getattr(np, name)(x, diagonal)

    def expand(b: NodeBuilder, x: Value, *, diagonal: int) -> Value:
        return _off_diagonal(b, x, outside, diagonal, -2, -1)

    define(name, kernel, _triangle_rule, expand=expand)
    define(f"{name}_grad", kernel, _triangle_rule, expand=expand)


_define_triangle("tril", "greater_than")
_define_triangle("triu", "less_than")


def _plane(call: Call) -> tuple[Dims, tuple[int, int]]:
    x = call.tensor(0)
    rows, columns = axis_of(call.attrs["axis1"], x.ndim), axis_of(call.attrs["axis2"], x.ndim)
    if rows == columns:
        raise ValueError("axis1 and axis2 are the same")
    return dims_of(x.shape), (rows, columns)


def _trace_rule(call: Call) -> Rule:
    dims, plane = _plane(call)
    expanded = factors_in(dims[axis] for axis in plane)
    return Rule(
        [dims], [reduced_dims(dims, plane, False)], linear=summing(call.tensor(0), {0}), expanded=expanded
    )


def _expand_trace(b: NodeBuilder, x: Value, *, offset: int, axis1: int, axis2: int) -> Value:
    kept = _off_diagonal(b, x, "not_equal", offset, axis1, axis2)
    return b.op("sum", kept, (axis1, axis2), dtype=x.dtype, keepdim=False)


def _diagonal_length(rows: int, columns: int, offset: int) -> int:
    return (
        DYNAMIC
        if DYNAMIC in (rows, columns)
        else max(0, min(rows + min(offset, 0), columns - max(offset, 0)))
    )


def _diagonal_rule(call: Call) -> Rule:
    """A diagonal that meets every row is split as the rows are, and is a maximum over split columns."""
    x, (dims, plane), offset = call.tensor(0), _plane(call), call.attrs["offset"]
    rows, columns = plane
    length = _diagonal_length(x.shape[rows], x.shape[columns], offset)
    if length != x.shape[rows] or length == DYNAMIC or x.dtype in ("bool", "complex64", "complex128"):
        dims = dims_of(x.shape, plane)
    last = dims[rows] if isinstance(dims[rows], tuple) else length
    expanded = factors_in(dims[axis] for axis in plane)
    result, pending = (*reduced_dims(dims, plane, False), last), dict.fromkeys(expanded, "max")
    return Rule([dims], [result], pending, linear=moving(x), expanded=expanded)


def _rows_last(ndim: int, rows: int, columns: int) -> tuple[int, ...]:
    """Once the columns are reduced, the order that puts the rows where a diagonal goes."""
    along = rows % ndim - (columns % ndim < rows % ndim)
    return (*(dim for dim in range(ndim - 1) if dim != along), along)


def _expand_diagonal(b: NodeBuilder, x: Value, *, offset: int, axis1: int, axis2: int) -> Value:
    """A maximum picks each row's one element. A sum would lose the sign of a zero."""
    kept = _off_diagonal(b, x, "not_equal", offset, axis1, axis2, limits_of(working_dtype(x.dtype))[0])
    return b.op("transpose", phrases.reduce(b, "max", kept, (axis2,)), perm=_rows_last(x.ndim, axis1, axis2))


define(
    "trace",
    lambda x, *, offset, axis1, axis2: np.trace(x, offset, axis1, axis2, x.dtype),
    _trace_rule,
    expand=_expand_trace,
)
define(
    "diagonal",
    lambda x, *, offset, axis1, axis2: x.diagonal(offset, axis1, axis2),
    _diagonal_rule,
    expand=_expand_diagonal,
)


def _diagonal_grad(x: Array, dout: Array, *, offset: int, axis1: int, axis2: int) -> Array:
    dx = np.zeros(x.shape, dout.dtype)
    diagonal = dx.diagonal(offset, axis1, axis2)
    diagonal.flags.writeable = True
    diagonal[...] = dout
    return dx


def _trace_grad(x: Array, dout: Array, *, offset: int, axis1: int, axis2: int) -> Array:
    return _diagonal_grad(x, dout[..., None], offset=offset, axis1=axis1, axis2=axis2)


def _spread(
    b: NodeBuilder, x: Value, dout: Value, offset: int, plane: Sequence[int], axes: Sequence[int]
) -> Value:
    """`dout` repeated along `axes`, and zero off the diagonal."""
    everywhere = b.op("sum_grad", x, dout, tuple(axes), keepdim=False, reduce_all=False)
    return _off_diagonal(b, everywhere, "not_equal", offset, *plane)


def _expand_trace_grad(
    b: NodeBuilder, x: Value, dout: Value, *, offset: int, axis1: int, axis2: int
) -> Value:
    return _spread(b, x, dout, offset, (axis1, axis2), (axis1, axis2))


def _expand_diagonal_grad(
    b: NodeBuilder, x: Value, dout: Value, *, offset: int, axis1: int, axis2: int
) -> Value:
    by_row = b.op("transpose_grad", dout, perm=_rows_last(x.ndim, axis1, axis2))
    return _spread(b, x, by_row, offset, (axis1, axis2), (axis2,))


define("trace_grad", _trace_grad, gradient_rule(_trace_rule, "x0 g0", "x0"), expand=_expand_trace_grad)
define(
    "diagonal_grad",
    _diagonal_grad,
    gradient_rule(_diagonal_rule, "x0 g0", "x0"),
    expand=_expand_diagonal_grad,
)
