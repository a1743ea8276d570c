"""Views and copies: ops that keep, reorder or repeat the elements of one tensor."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from distir.layout import Shape
from distir.ops.aten.entries import (
    PASSES_ON,
    Filled,
    Like,
    define_as,
    define_op,
    dtype_of,
    local_size,
    on_call,
)
from distir.ops.aten.pointwise import define_pointwise, first, kernel_of
from distir.ops.aten.promotion import common_dtype
from distir.ops.entry import Changes
from distir.ops.kernel_helpers import real_dtype
from distir.ops.prim.gather import SELECT, spread
from distir.ops.registry import defined
from distir.ops.rule import Call, Dims, NoRule, Rule
from distir.ops.rule_helpers import axis_of, declared_shape, dims_of, moving, reduced_dims, summing
from distir.ops.tracing import Term


def as_view(rule: Rule) -> Rule:
    """The rule of an op that shares its operand's memory, and so does no work."""
    return replace(rule, flops=0)


def _transpose(x: Term, *, dim0: int, dim1: int) -> Like:
    one, other = axis_of(dim0, x.ndim), axis_of(dim1, x.ndim)
    return Like("transpose", x, perm=tuple({one: other, other: one}.get(dim, dim) for dim in range(x.ndim)))


define_as(
    "view _unsafe_view",
    lambda x, *, size: Like("reshape", x, size),
    localize=local_size("size"),
    reshapes=True,
    domain=PASSES_ON,
)
define_as("alias detach lift_fresh", lambda x: Like("assign", x), domain=PASSES_ON)
define_as(
    "clone lift_fresh_copy",
    lambda x: Like("assign", x),
    lambda rule: replace(rule, flops=None),
    domain=PASSES_ON,
)
define_as("unsqueeze", lambda x, *, dim: Like("unsqueeze", x, (dim,)), domain=PASSES_ON)
define_as("permute", lambda x, *, dims: Like("transpose", x, perm=dims), as_view, domain=PASSES_ON)
define_as("transpose.int", _transpose, as_view, domain=PASSES_ON)
define_as("t", lambda x: _transpose(x, dim0=0, dim1=-1), as_view, domain=PASSES_ON)
define_as(
    "expand",
    lambda x, *, size: Like("expand", x, size),
    as_view,
    localize=local_size("size"),
    domain=PASSES_ON,
)
define_as("flip", lambda x, *, dims: Like("flip", x, axis=dims))
define_as("roll", lambda x, *, shifts, dims=(): Like("roll", x, shifts, axis=dims))
define_as("tril", lambda x, *, diagonal=0: Like("tril", x, diagonal=diagonal))
define_as("triu", lambda x, *, diagonal=0: Like("triu", x, diagonal=diagonal))
define_as(
    "diagonal",
    lambda x, *, offset=0, dim1=0, dim2=1: Like("diagonal", x, offset=offset, axis1=dim1, axis2=dim2),
    as_view,
)
define_as(
    "diagonal_backward",
    lambda grad, *, input_sizes, offset, dim1, dim2: Like(
        "diagonal_grad", Filled(input_sizes, dtype_of(grad)), grad, offset=offset, axis1=dim1, axis2=dim2
    ),
    localize=local_size("input_sizes"),
    gradient=True,
)


def _squeezed(x: Term, *, dim: int | Shape | None = None) -> Shape:
    """The dimensions that go: those named, or else all, whose size is 1."""
    named = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    return tuple(at for at, n in enumerate(x.shape) if n == 1 and at in [axis_of(d, x.ndim) for d in named])


def _squeeze_rule(call: Call) -> Rule:
    x, gone = call.tensor(0), on_call(_squeezed)(call)
    dims = dims_of(x.shape, gone)
    return Rule([dims], [reduced_dims(dims, gone, False)], linear=moving(x), flops=0)


def _local_squeeze(call: Call) -> tuple[str, dict[str, Any]] | None:
    """A shard may have a size of 1 that must stay."""
    size = declared_shape(call)
    is_right = call.tensor(0).ndim - len(on_call(_squeezed)(call)) == len(size)
    return None if is_right else ("aten.view", {"size": size})


define_op(
    "squeeze squeeze.dim squeeze.dims",
    lambda x, *, dim=None: x.squeeze(_squeezed(x, dim=dim)),
    _squeeze_rule,
    local_op=_local_squeeze,
    domain=PASSES_ON,
)


def _local_repeats(whole: Call, local: Call) -> Changes:
    repeats, shape = whole.attrs["repeats"], whole.tensor(0).shape
    sizes = zip(repeats, (1,) * (len(repeats) - len(shape)) + shape, declared_shape(local))
    return {"repeats": tuple(times if times == 1 or not n else own // n for times, n, own in sizes)}


define_as("repeat", lambda x, *, repeats: Like("tile", x, repeats), localize=_local_repeats, domain=PASSES_ON)


def _cast_bounded(call: Call) -> Any:
    bounded: Any = defined("cast").bounded
    return bounded(replace(call, attrs={"dtype": first(call)}))


define_as(
    "_to_copy",
    lambda x, *, dtype=None: Like("cast", x, dtype=dtype or dtype_of(x)),
    bounded=_cast_bounded,
    domain=PASSES_ON,
)
define_pointwise("copy", lambda self, src: src, "self src", first, linear="src", shape_only=(0,))


def _paired_rule(call: Call) -> Rule:
    """A complex number is a last dimension of two reals."""
    x = call.tensor(0)
    is_real = real_dtype(x.dtype) == x.dtype
    dims = dims_of(x.shape[:-1] if is_real else x.shape)
    before, after = ((*dims, 2), dims) if is_real else (dims, (*dims, 2))
    dtype = common_dtype([x.dtype, "complex64"]) if is_real else real_dtype(x.dtype)
    return Rule([before], [after], dtypes=[dtype], flops=0)


define_op("view_as_complex", lambda x: kernel_of("complex")(x[..., 0], x[..., 1]), _paired_rule)
define_op("view_as_real", lambda x: np.stack([x.real, x.imag], -1), _paired_rule)


def _window_rows(n: int, size: int, step: int) -> Any:
    return np.arange(0, n - size + 1, step)[:, None] + np.arange(size)


def _unfold(x: Any, *, dimension: int, size: int, step: int) -> Any:
    dim = axis_of(dimension, x.ndim)
    return np.moveaxis(x.take(_window_rows(x.shape[dim], size, step), dim), dim + 1, -1)


def _unfold_backward(grad: Any, *, input_sizes: Shape, dim: int, size: int, step: int) -> Any:
    dim, like = axis_of(dim, len(input_sizes)), np.broadcast_to(0, input_sizes)
    return spread(
        like, _window_rows(input_sizes[dim], size, step), np.moveaxis(grad, -1, dim + 1), SELECT, dim
    )


def _unfolded(shape: Shape, dim: int, attrs: Mapping[str, Any]) -> tuple[Dims, Dims]:
    """The dimensions of a tensor and of its windows along `dim`, which stays whole."""
    if not shape:
        raise NoRule("a scalar has no dimension to take windows along")
    dim, size = axis_of(dim, len(shape)), attrs["size"]
    dims = dims_of(shape, {dim})
    return dims, (*dims[:dim], (shape[dim] - size) // attrs["step"] + 1, *dims[dim + 1 :], size)


def _unfold_rule(call: Call) -> Rule:
    dims, windows = _unfolded(call.tensor(0).shape, call.attrs["dimension"], call.attrs)
    return Rule([dims], [windows], linear=moving(call.tensor(0)), flops=0)


def _unfold_backward_rule(call: Call) -> Rule:
    dims, windows = _unfolded(call.attrs["input_sizes"], call.attrs["dim"], call.attrs)
    return Rule([windows], [dims], linear=summing(call.tensor(0), {0}))


define_op("unfold", _unfold, _unfold_rule)
define_op(
    "unfold_backward",
    _unfold_backward,
    _unfold_backward_rule,
    localize=local_size("input_sizes"),
    gradient=True,
)


def _addressed(size: Shape, stride: Shape, storage_offset: int) -> Any:
    """The place in memory of each element of a strided view."""
    lines = np.indices(size, sparse=True)
    return sum((line * step for line, step in zip(lines, stride)), np.array(storage_offset))


def _as_strided_scatter(x: Any, src: Any, *, size: Shape, stride: Shape, storage_offset: int = 0) -> Any:
    memory = x.flatten()
    memory[_addressed(size, stride, storage_offset)] = src
    return memory.reshape(x.shape)


def _strided_rule(call: Call) -> Rule:
    """Strides count the elements of the whole operand, in row-major order."""
    is_view = len(call.operands) == 1
    return Rule([], [call.attrs["size"] if is_view else call.tensor(0).shape])


define_op(
    "as_strided",
    lambda x, *, size, stride, storage_offset=0: x.ravel()[_addressed(size, stride, storage_offset)],
    _strided_rule,
)
define_op("as_strided_scatter", _as_strided_scatter, _strided_rule)
