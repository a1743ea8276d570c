"""Ops that treat the elements of a matrix by where they lie against a diagonal."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distir.dtypes import Array
from distir.layout import DYNAMIC
from distir.ops.kernel_helpers import limits_of
from distir.ops.registry import amend
from distir.ops.rule import Call, Dims, Rule
from distir.ops.rule_helpers import axis_of, dims_of, factors_in, gradient_rule, moving, reduced_dims, summing
from distir.ops.tracing import Term, Traced, along, define_formula, positions, repeated


def _off_diagonal(x: Traced, test: np.ufunc, offset: int, rows: int, columns: int, fill: float = 0) -> Term:
    """`x` with `fill` wherever `test(column, row + offset)` holds of an element's global position."""
    row, column = (along(positions(x, dim), dim % x.ndim, x.ndim) for dim in (rows, columns))
    return x.then(
        "select", test(column, row + offset).value, x.builder.full((), fill, x.value.dtype), x.value
    )


def _triangle_rule(call: Call) -> Rule:
    x = call.tensor(0)
    if x.ndim < 2:
        raise ValueError(f"{x} is no matrix")
    dims = dims_of(x.shape)
    return Rule([dims], [dims], linear=summing(x, {0}), expanded=factors_in(dims[-2:]))


def _define_triangle(name: str, outside: np.ufunc) -> None:
    def kernel(x: Array, *, diagonal: int) -> Any:
        return getattr(np, name)(x, diagonal)

    def formula(x: Term, *, diagonal: int) -> Term:
        return _off_diagonal(x, outside, diagonal, -2, -1)

    for each in (name, f"{name}_grad"):
        define_formula(each, formula, _triangle_rule, kernel=kernel)


_define_triangle("tril", np.greater)
_define_triangle("triu", np.less)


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


def _expand_trace(x: Term, *, offset: int, axis1: int, axis2: int) -> Term:
    return _off_diagonal(x, np.not_equal, offset, axis1, axis2).sum((axis1, axis2))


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


def _expand_diagonal(x: Term, *, offset: int, axis1: int, axis2: int) -> Term:
    """A maximum picks each row's one element. A sum would lose the sign of a zero."""
    kept = _off_diagonal(x, np.not_equal, offset, axis1, axis2, limits_of(x.dtype)[0])
    return kept.max((axis2,)).transpose(_rows_last(x.ndim, axis1, axis2))


define_formula(
    "trace",
    _expand_trace,
    _trace_rule,
    kernel=lambda x, *, offset, axis1, axis2: np.trace(x, offset, axis1, axis2, x.dtype),
)
define_formula(
    "diagonal",
    _expand_diagonal,
    _diagonal_rule,
    kernel=lambda x, *, offset, axis1, axis2: x.diagonal(offset, axis1, axis2),
)


def _diagonal_grad(x: Array, dout: Array, *, offset: int, axis1: int, axis2: int) -> Array:
    dx = np.zeros(x.shape, dout.dtype)
    diagonal = dx.diagonal(offset, axis1, axis2)
    diagonal.flags.writeable = True
    diagonal[...] = dout
    return dx


def _trace_grad(x: Array, dout: Array, *, offset: int, axis1: int, axis2: int) -> Array:
    return _diagonal_grad(x, dout[..., None], offset=offset, axis1=axis1, axis2=axis2)


def _spread(x: Term, dout: Term, offset: int, plane: Sequence[int], axes: Sequence[int]) -> Term:
    """`dout` repeated along `axes`, and zero off the diagonal."""
    added = tuple(sorted(axis % x.ndim for axis in axes))
    return _off_diagonal(repeated(np.expand_dims(dout, added), x, added), np.not_equal, offset, *plane)


def _expand_trace_grad(x: Term, dout: Term, *, offset: int, axis1: int, axis2: int) -> Term:
    return _spread(x, dout, offset, (axis1, axis2), (axis1, axis2))


def _expand_diagonal_grad(x: Term, dout: Term, *, offset: int, axis1: int, axis2: int) -> Term:
    by_row = dout.transpose(tuple(np.argsort(_rows_last(x.ndim, axis1, axis2)).tolist()))
    return _spread(x, by_row, offset, (axis1, axis2), (axis2,))


define_formula(
    "trace_grad", _expand_trace_grad, gradient_rule(_trace_rule, "x0 g0", "x0"), kernel=_trace_grad
)
define_formula(
    "diagonal_grad",
    _expand_diagonal_grad,
    gradient_rule(_diagonal_rule, "x0 g0", "x0"),
    kernel=_diagonal_grad,
)

amend("trace_grad diagonal_grad", shape_only=(0,))
