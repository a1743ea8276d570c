"""Ops that cut a tensor up, write into a slice of it, join tensors, or add a margin."""

from dataclasses import replace
from typing import Any

import numpy as np

from distir.layout import Shape
from distir.ops.aten.entries import (
    PASSES_ON,
    Cast,
    Filled,
    Like,
    borrowed,
    define_as,
    define_op,
    dtype_of,
    local_size,
)
from distir.ops.aten.promotion import common_dtype
from distir.ops.aten.views import as_view
from distir.ops.rule import Call, Dims, Rule
from distir.ops.rule_helpers import axis_of, dims_of, moving, reduced_dims
from distir.ops.tracing import Term

_OPEN_END = 2**63 - 1


def _sliced(
    name: str, *tensors: Any, dim: int, start: int, end: int, step: int = 1, drops: bool = False
) -> Like:
    axes = (axis_of(dim, len(tensors[0].shape)),)
    return Like(name, *tensors, (start,), (end,), (step,), axes=axes, decrease_axis=axes if drops else ())


def _slice(x: Term, *, dim: int = 0, start: int = 0, end: int = _OPEN_END, step: int = 1) -> Like:
    return _sliced("strided_slice", x, dim=dim, start=start, end=end, step=step)


def _slice_backward(grad: Term, *, input_sizes: Shape, dim: int, start: int, end: int, step: int) -> Like:
    x = Filled(input_sizes, dtype_of(grad))
    return _sliced("strided_slice_grad", x, grad, dim=dim, start=start, end=end, step=step)


def _select(x: Term, *, dim: int, index: int) -> Like:
    return _sliced("strided_slice", x, dim=dim, start=index, end=index + 1, drops=True)


def _select_backward(grad: Term, *, input_sizes: Shape, dim: int, index: int) -> Like:
    x = Filled(input_sizes, dtype_of(grad))
    return _sliced("strided_slice_grad", x, grad, dim=dim, start=index, end=index + 1, drops=True)


define_as("slice.Tensor", _slice, as_view, domain=PASSES_ON)
define_as("select.int", _select, as_view, domain=PASSES_ON)
define_as("slice_backward", _slice_backward, localize=local_size("input_sizes"), gradient=True)
define_as("select_backward", _select_backward, localize=local_size("input_sizes"), gradient=True)


def _written(x: Any, dim: int, where: int | slice, src: Any) -> Any:
    result = np.array(x)
    np.moveaxis(result, dim, 0)[where] = np.moveaxis(src, dim, 0) if isinstance(where, slice) else src
    return result


def _scatter_rule(call: Call) -> Rule:
    """The dimension that is written along stays whole, unless all of it is written."""
    x, src = call.tensor(0), call.tensor(1)
    dim = axis_of(call.attrs.get("dim", 0), x.ndim)
    whole = () if src.shape == x.shape else {dim}
    dims = dims_of(x.shape, whole)
    part = dims_of(src.shape, whole) if src.ndim == x.ndim else reduced_dims(dims, whole, False)
    return Rule([dims, part], [dims], linear=moving(x, {0, 1}) if src.dtype == x.dtype else ())


define_op(
    "slice_scatter",
    lambda x, src, *, dim=0, start=None, end=None, step=1: _written(x, dim, slice(start, end, step), src),
    _scatter_rule,
)
define_op("select_scatter", lambda x, src, *, dim, index: _written(x, dim, index, src), _scatter_rule)


def _split(x: Term, *, split_size: int, dim: int = 0) -> Like:
    n = x.shape[dim]
    return Like(
        "split", x, tuple(min(split_size, n - at) for at in range(0, n, split_size or 1)) or (0,), dim
    )


define_as("split.Tensor unsafe_split.Tensor", _split, as_view)
define_as(
    "split_with_sizes unsafe_split_with_sizes",
    lambda x, *, split_sizes, dim=0: Like("split", x, split_sizes, dim),
    as_view,
)
define_as("unbind.int", lambda x, *, dim=0: Like("unbind", x, axis=dim), as_view)
define_as(
    "stack", lambda parts, *, dim=0: Like("stack", Cast(parts, common_dtype(map(dtype_of, parts))), axis=dim)
)


def _is_skipped(part: Term, parts: list[Term]) -> bool:
    """torch leaves an empty vector out of a concatenation of tensors with more dimensions."""
    return part.shape == (0,) and any(other.ndim > 1 for other in parts)


def _concat(parts: list[Term], *, dim: int = 0) -> Like:
    return Like("concat", Cast(parts, common_dtype(map(dtype_of, parts))), dim)


def _cat(parts: list[Term], *, dim: int = 0) -> Term:
    return _concat([part for part in parts if not _is_skipped(part, parts)], dim=dim).result()


_concat_rule = borrowed(_concat)


def _cat_rule(call: Call) -> Rule:
    parts = call.tensors(0)
    rule = _concat_rule(replace(call, operands=[[part for part in parts if not _is_skipped(part, parts)]]))
    joined: Any = rule.operands[0]
    rest = iter(joined)
    entries: list[Dims] = [(0,) if _is_skipped(part, parts) else next(rest) for part in parts]
    return replace(rule, operands=[entries], dtypes=[common_dtype(map(dtype_of, parts))])


define_op("cat", _cat, _cat_rule, _cat)


def margins_of(pad: Shape) -> list[Shape]:
    """The margins of the last dimensions, in their order. torch lists the last dimension first."""
    return [pad[at : at + 2] for at in range(0, len(pad), 2)][::-1]


def _pad(x: Term, *, pad: Shape, value: Any = 0) -> Like:
    paddings = (0,) * (2 * x.ndim - len(pad)) + sum(margins_of(pad), ())
    return Like("pad", x, Filled((1,), dtype_of(x), value), paddings=paddings)


define_as("constant_pad_nd", _pad, domain=PASSES_ON)
