"""Ops that make a tensor from nothing, from the shape of another, or as a copy."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from distir.dtypes import Array, dtype_named, name_of
from distir.graph.nodes import Value
from distir.layout import DYNAMIC, Shape
from distir.layout.tensor import ITEM_SIZES
from distir.ops.builder import NodeBuilder
from distir.ops.domains import Domain
from distir.ops.kernel_helpers import converted, ints
from distir.ops.registry import amend, define
from distir.ops.rule import Call, Rule
from distir.ops.rule_helpers import (
    FOLD_LIMIT,
    HUGE,
    RuleOf,
    declared_shape,
    dims_of,
    factors_in,
    fold_integers,
    known,
    local_shape,
    moving,
    shape_operand,
)
from distir.ops.tracing import Traced, define_formula, integer_count


def _held(values: Sequence[Any], dtype: str) -> list[Any]:
    """Numbers as a tensor of this type holds them."""
    with np.errstate(all="ignore"):
        array = converted(values, dtype).astype(dtype_named(dtype))
    return list(converted(array, dtype).tolist())


def _made(call: Call, shape: Shape, split: bool) -> Rule:
    """The rule of an op that makes a tensor, in place of its operand if it has one."""
    dims = dims_of(shape) if split else shape
    return Rule([dims] if call.operands and call.tensor(0).shape == shape else [], [dims])


def _full(*_: Array, shape: Shape, value: Any, dtype: str) -> Array:
    return np.full(shape, converted(value, dtype))


def _fold_full(call: Call) -> list[Any] | None:
    shape = call.attrs["shape"]
    if min(shape, default=0) < 0:
        raise ValueError(f"the shape {list(shape)} has a negative size")
    size = math.prod(shape)
    return _held([call.attrs["value"]], call.attrs["dtype"]) * size if size <= FOLD_LIMIT else None


def _int_array(*, value: tuple[int, ...], dtype: str = "int64") -> Array:
    return converted(value, dtype)


def _values(*_: Array, shape: Shape, values: tuple[Any, ...], dtype: str) -> Array:
    return converted(values, dtype).reshape(shape)


def _values_rule(call: Call) -> Rule:
    return _made(call, call.attrs["shape"], split=False)


def _fold_values(call: Call) -> list[Any] | None:
    shape, values = call.attrs["shape"], call.attrs["values"]
    if math.prod(shape) != len(values):
        raise ValueError(f"{len(values)} values do not fill the shape {list(shape)}")
    return _held(values, call.attrs["dtype"]) if len(values) <= FOLD_LIMIT else None


for _suffix, _overwrites in (("", None), ("_", {0: 0})):
    define(
        f"full{_suffix}",
        _full,
        lambda call: _made(call, call.attrs["shape"], split=True),
        localize=lambda _, local: {"shape": declared_shape(local)},
        fold=_fold_full,
        bounded=lambda call: abs(_held([call.attrs["value"]], call.attrs["dtype"])[0]) < HUGE,
        overwrites=_overwrites,
    )
    define(f"assign_value{_suffix}", _values, _values_rule, fold=_fold_values, overwrites=_overwrites)
define(
    "full_int_array",
    _int_array,
    lambda call: Rule([], [(len(call.attrs["value"]),)]),
    fold=lambda call: call.attrs["value"],
)


def _define_shaped(name: str, kernel: Any, at: int, flops: int | None = None) -> None:
    """An op that fills the shape in its operand `at`. No rank knows its share of a size that is computed."""

    def rule(call: Call) -> Rule:
        shape = shape_operand(call, at)
        return Rule([], [shape if DYNAMIC in shape else dims_of(shape)], flops=flops)

    define(
        name,
        kernel,
        rule,
        localize=lambda call, local: {at: local_shape(shape_operand(call, at), local)},
        shape_operand=lambda _: at,
        repeats=at,
    )


def _full_with_tensor(value: Array, shape: Array, *, dtype: str) -> Array:
    return _full(shape=ints(shape), value=value.reshape(()), dtype=dtype)


def _empty(shape: Array, *, dtype: str) -> Array:
    """One zero in every place, so that replicas agree and no memory is taken."""
    return np.broadcast_to(_full(shape=(), value=0, dtype=dtype), ints(shape))


_define_shaped("full_with_tensor", _full_with_tensor, 1)
_define_shaped("empty", _empty, 0, flops=0)


def _like_rule(call: Call) -> Rule:
    dims = dims_of(call.tensor(0).shape)
    return Rule([dims], [dims])


def _full_like(x: Array, value: Array | None = None, *, dtype: str = "") -> Array:
    element = 0 if value is None else value.reshape(())
    return _full(shape=x.shape, value=element, dtype=dtype if ITEM_SIZES.get(dtype) else name_of(x.dtype))


for _name in ("full_like", "empty_like", "fill"):
    define(_name, _full_like, _like_rule)
define("fill_grad", lambda dout, _: np.zeros_like(dout), _like_rule)


def _range_bounds(bounds: Sequence[Any], dtype: str) -> tuple[Any, Any, int]:
    """The start, the step and the length. Paddle reckons them in the result's type."""
    first, last, stride = (converted(bound, dtype).reshape(()) for bound in bounds)
    start, end, step = first.item(), last.item(), stride.item()
    if step == 0:
        raise ValueError("the step is 0")
    length = -((start - end) // step) if isinstance(step, int) else math.ceil((last - first) / stride)
    return start, step, max(length, 0)


def _arange(*bounds: Array, dtype: str) -> Array:
    start, step, length = _range_bounds(bounds, dtype)
    return converted(start + step * np.arange(length), dtype)


def _arange_rule(call: Call) -> Rule:
    bounds = [known(call, at) for at in range(3)]
    return Rule([], [(DYNAMIC if None in bounds else _range_bounds(bounds, call.attrs["dtype"])[2],)])


def _arange_length(call: Call) -> int | None:
    """From 0 in steps of 1, the end is the length."""
    return 1 if (known(call, 0), known(call, 2)) == ((0,), (1,)) else None


def _linspace(start: Array, stop: Array, number: Array, *, dtype: str) -> Array:
    first, last = converted(start, dtype).item(), converted(stop, dtype).item()
    return converted(np.linspace(first, last, int(number.item())), dtype)


def _eye(rows: Array, columns: Array, *, dtype: str) -> Array:
    n, m = ints([rows, columns])
    return converted(np.eye(n, n if m == -1 else m, dtype=bool), dtype)


def _size_in(call: Call, index: int) -> int:
    return int((known(call, index) or (DYNAMIC,))[0])


def _eye_rule(call: Call) -> Rule:
    return Rule([], [(_size_in(call, 0), _size_in(call, 0 if known(call, 1) == (-1,) else 1))])


# Their elements depend on position, so they are made whole, and a rank then takes its part for free.
define(
    "arange",
    _arange,
    _arange_rule,
    shape_operand=_arange_length,
    counts=lambda call: _arange_length(call) is not None,
)
define("linspace", _linspace, lambda call: Rule([], [(_size_in(call, 2),)]))
define("eye", _eye, _eye_rule, bounded=True)


def _copy_rule(call: Call) -> Rule:
    x = call.tensor(0)
    operands = [
        dims_of(x.shape) if call.tensor(at).shape == x.shape else None for at in range(len(call.operands))
    ]
    return Rule(operands, [dims_of(x.shape)], linear=moving(x), flops=0)


def _increment(x: Array, *, value: float) -> Array:
    return np.asarray(x + x.dtype.type(value))


define("assign", lambda x: x, _copy_rule, fold=fold_integers)
define("share_data", lambda x: x, _copy_rule)
define("assign_out_", lambda x, _: x, _copy_rule, overwrites={0: 1})
define("increment", _increment, _like_rule)


def _measuring(dtype: str, each_dim: bool) -> RuleOf:
    """The rule of an op that gives global sizes, which every rank then knows."""

    def rule(call: Call) -> Rule:
        dims = dims_of(call.tensor(0).shape)
        factors = factors_in(dims)
        result = (len(dims),) if each_dim else ()
        return Rule([dims], [result], dict.fromkeys(factors), expanded=factors, dtypes=[dtype], flops=0)

    return rule


def _define_shape(name: str, dtype: str) -> None:
    def expand(b: NodeBuilder, x: Value) -> Value:
        if DYNAMIC not in x.shape:
            return b.op("prim.constant", shape=(x.ndim,), values=x.shape, dtype=dtype)
        return Traced(b, b.op("prim.stack", [b.extent(x, dim) for dim in range(x.ndim)], axis=0)).cast(dtype)

    define(
        name,
        lambda x: np.array(x.shape, dtype),
        _measuring(dtype, each_dim=True),
        expand=expand,
        gives_shape=True,
        fold=lambda call: None if DYNAMIC in call.tensor(0).shape else call.tensor(0).shape,
    )


_define_shape("shape", "int32")
_define_shape("shape64", "int64")
define_formula(
    "numel",
    lambda x: integer_count(x, range(x.ndim)),
    _measuring("int64", each_dim=False),
    kernel=lambda x: np.array(x.size, np.int64),
    fold=lambda call: None if DYNAMIC in call.tensor(0).shape else [call.tensor(0).size],
)

amend("full_like empty_like", shape_only=(0,))
amend("assign", moves_sizes=True)
amend("assign share_data", domain=Domain(passes_on=True))
