"""Assignment to a slice, as in `x[1:, 0] = value`. The dimensions that are sliced stay whole."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distir.dtypes import Array, name_of
from distir.graph.nodes import leaves
from distir.ops.kernel_helpers import converted, ints, unbroadcast
from distir.ops.registry import define
from distir.ops.rule import Call, Dim, Rule
from distir.ops.rule_helpers import axis_of, dims_of, elementwise, summing


def _target_dims(ndim: int, decrease_axes: Sequence[int], none_axes: Sequence[int]) -> list[int | None]:
    """For each dimension of the slice as it was indexed, that of the tensor, or None for a new one."""
    dims: list[int | None] = list(range(ndim))
    for at in none_axes:
        dims.insert(at, None)
    dropped = {axis_of(axis, ndim) for axis in decrease_axes}
    return [dim for dim in dims if dim not in dropped]


def _slice_of(
    x: Array,
    bounds: Sequence[Array],
    axes: Sequence[int],
    decrease_axes: Sequence[int],
    none_axes: Sequence[int],
) -> Array | None:
    """A view of the slice, in the shape in which it was indexed. None if it is empty."""
    index: list[Any] = [slice(None)] * x.ndim + [...]
    for axis, start, end, step in zip(axes, *map(ints, bounds), strict=True):
        index[axis_of(axis, x.ndim)] = slice(start, end, step)
    part, dims = x[tuple(index)], _target_dims(x.ndim, decrease_axes, none_axes)
    added = tuple(at for at, dim in enumerate(dims) if dim is None)
    return np.expand_dims(part.squeeze(tuple(decrease_axes)), added) if part.size else None


def _set_value_with_tensor(
    x: Array, value: Array, starts: Array, ends: Array, steps: Array,
    *, axes: Sequence[int], decrease_axes: Sequence[int] = (), none_axes: Sequence[int] = (),
) -> Array:  # fmt: skip
    result = x.copy()
    if (part := _slice_of(result, (starts, ends, steps), axes, decrease_axes, none_axes)) is not None:
        part[...] = value
    return result


def _set_value_with_tensor_grad(
    value: Array, dout: Array, starts: Array, ends: Array, steps: Array,
    *, axes: Sequence[int], decrease_axes: Sequence[int] = (), none_axes: Sequence[int] = (),
) -> tuple[Array, Array]:  # fmt: skip
    dx = dout.copy()
    if (part := _slice_of(dx, (starts, ends, steps), axes, decrease_axes, none_axes)) is None:
        return dx, np.zeros(value.shape, dout.dtype)
    dvalue = unbroadcast(np.array(part, ndmin=value.ndim), value.shape)
    part[...] = 0
    return dx, dvalue


def _set_value(
    x: Array, starts: Array, ends: Array, steps: Array,
    *, axes: Sequence[int], shape: Sequence[int], values: Sequence[Any], decrease_axes: Sequence[int] = (),
    none_axes: Sequence[int] = (),
) -> Array:  # fmt: skip
    value = converted(values, name_of(x.dtype)).reshape(shape)
    return _set_value_with_tensor(
        x, value, starts, ends, steps, axes=axes, decrease_axes=decrease_axes, none_axes=none_axes
    )


def _rule(call: Call) -> Rule:
    """A value that is spelled out in the attributes cannot be split, nor can the dimensions that it spans."""
    x, attrs, is_tensor = call.tensor(0), call.attrs, "values" not in call.attrs
    shape = call.tensor(1).shape if is_tensor else attrs["shape"]
    target = _target_dims(x.ndim, attrs.get("decrease_axes", ()), attrs.get("none_axes", ()))
    spanned = ([None] * len(shape) + target)[len(target) :]
    whole = {axis_of(axis, x.ndim) for axis in attrs["axes"]}
    if not is_tensor:
        whole.update(dim for dim, n in zip(spanned, shape) if dim is not None and n != 1)
    dims = dims_of(x.shape, whole)
    value: list[Dim] = [
        None if dim is None or dim in whole or n == 1 else f"d{dim}" for dim, n in zip(spanned, shape)
    ]
    return Rule([dims, tuple(value)] if is_tensor else [dims], [dims], dtypes=[x.dtype])


def _grad_rule(call: Call) -> Rule:
    value, dout = call.tensor(0), call.tensor(1)
    dims, value_dims = leaves(_rule(Call(call.name, [dout, value], call.attrs)).operands)
    sized = tuple(dim or n for dim, n in zip(value_dims, value.shape))
    return Rule([value_dims, dims], [dims, sized], linear=summing(dout, {1}), dtypes=[dout.dtype] * 2)


define("set_value", _set_value, _rule)
define("set_value_with_tensor", _set_value_with_tensor, _rule)
define("set_value_with_tensor_grad", _set_value_with_tensor_grad, _grad_rule, shape_only=(0,))
# Paddle does not tell this gradient where the constant went, so it passes there too.
define("set_value_grad", lambda dout: dout, elementwise(linear=[{0}]))
