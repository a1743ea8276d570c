"""Assignment to a slice, as in `x[1:, 0] = value`. The dimensions that are sliced stay whole."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distir.dtypes import Array, name_of
from distir.ops.kernel_helpers import converted, ints
from distir.ops.registry import define
from distir.ops.rule import Call, Dim, Rule
from distir.ops.rule_helpers import axis_of, dims_of


def _target_dims(ndim: int, decrease_axes: Sequence[int], none_axes: Sequence[int]) -> list[int | None]:
    """For each dimension of the slice as it was indexed, that of the tensor, or None for a new one."""
    dims: list[int | None] = list(range(ndim))
    for at in none_axes:
        dims.insert(at, None)
    dropped = {axis_of(axis, ndim) for axis in decrease_axes}
    return [dim for dim in dims if dim not in dropped]


def _set_value_with_tensor(
    x: Array, value: Array, starts: Array, ends: Array, steps: Array,
    *, axes: Sequence[int], decrease_axes: Sequence[int] = (), none_axes: Sequence[int] = (),
) -> Array:  # fmt: skip
    index: list[Any] = [slice(None)] * x.ndim + [...]
    for axis, start, end, step in zip(axes, ints(starts), ints(ends), ints(steps), strict=True):
        index[axis_of(axis, x.ndim)] = slice(start, end, step)
    result = x.copy()
    part, dims = result[tuple(index)], _target_dims(x.ndim, decrease_axes, none_axes)
    if part.size:
        added = tuple(at for at, dim in enumerate(dims) if dim is None)
        np.expand_dims(part.squeeze(tuple(decrease_axes)), added)[...] = value
    return result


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


define("set_value", _set_value, _rule)
define("set_value_with_tensor", _set_value_with_tensor, _rule)
