"""Lists of tensors that grow at run time, and the stacks by which a loop or a branch hands values to its
gradient. These rules leave them whole; the search lays out an array's elements by `stores` and `loads`."""

from typing import Any

import numpy as np

from distir.dtypes import Array
from distir.graph.nodes import leaves
from distir.ops.entry import Load
from distir.ops.kernel_helpers import ints
from distir.ops.registry import amend, define
from distir.ops.rule import Call, NoRule, Rule

TensorArray = list[Array | None]
"""An element that was never written is None."""


def _whole(call: Call) -> Rule:
    if call.results is None:
        raise NoRule("the results are known only at run time")
    results = leaves(call.results)
    return Rule(
        [], [result.shape for result in results], dtypes=[result.dtype for result in results], flops=0
    )


def _write(array: TensorArray, x: Array, index: Array) -> TensorArray:
    (at,) = ints(index)
    if at < 0:
        raise ValueError(f"a tensor array has no element {at}")
    return [*array[:at], *[None] * (at - len(array)), x, *array[at + 1 :]]


def _element(array: TensorArray, at: int) -> Array:
    if not 0 <= at < len(array) or (element := array[at]) is None:
        raise ValueError(f"element {at} of the tensor array was never written")
    return element


def _elements(array: TensorArray) -> list[Array]:
    return [_element(array, at) for at in range(max(len(array), 1))]


def _from_either_end(array: TensorArray, at: int) -> int:
    return at + len(array) if at < 0 else at


def _pop(array: TensorArray, *, index: int) -> tuple[TensorArray, Array]:
    at = _from_either_end(array, index)
    return [*array[:at], *array[at + 1 :]], _element(array, at)


def _joined(array: TensorArray, *, axis: int, use_stack: bool) -> tuple[Array, Array]:
    """One tensor, and the size that each element has along `axis`."""
    parts = _elements(array)
    sizes = [part.shape[axis] if -part.ndim <= axis < part.ndim else 1 for part in parts]
    return np.stack(parts, axis) if use_stack else np.concatenate(parts, axis), np.array(sizes)


def _parted(array: TensorArray, dout: Array, *, axis: int, use_stack: bool) -> TensorArray:
    """The gradient of `_joined`."""
    if use_stack:
        return list(np.moveaxis(dout, axis, 0))
    return list(np.split(dout, np.cumsum([part.shape[axis] for part in _elements(array)])[:-1], axis))


def _filled(array: TensorArray, *, val: float) -> TensorArray:
    return [None if element is None else np.full_like(element, val) for element in array]


def _summed(arrays: list[TensorArray]) -> TensorArray:
    places = range(max(map(len, arrays)))
    terms = ([x for array in arrays for x in array[at : at + 1] if x is not None] for at in places)
    return [sum(each[1:], each[0]) if each else None for each in terms]


define("create_array", lambda: [], _whole)
define("create_array_like", _filled, _whole)
define("array_write_", _write, _whole, overwrites={0: 0}, stores=1)
define("array_read", lambda array, index: _element(array, *ints(index)), _whole, loads=lambda _: {0: Load()})
define("array_length", lambda array: np.array([len(array)], np.int64), _whole)
define("array_pop", _pop, _whole, loads=lambda _: {1: Load()})
define("array_to_tensor", _joined, _whole, loads=lambda attrs: {0: Load(attrs["axis"], attrs["use_stack"])})
define("tensor_to_array", _parted, _whole)
define("slice_array", lambda array, start, end: array[ints(start)[0] : ints(end)[0]], _whole)
define(
    "slice_array_dense",
    lambda array, at: _element(array, _from_either_end(array, ints(at)[0])),
    _whole,
    loads=lambda _: {0: Load()},
)
define("assign_array", lambda array: array, _whole)
define("add_n_array", _summed, _whole)


def _pop_saved(stack: list[tuple[Any, ...]]) -> tuple[Any, ...]:
    if not stack:
        raise ValueError("the stack is empty")
    return stack.pop()


def _push(stack: list[tuple[Any, ...]], *saved: Any) -> tuple[()]:
    stack.append(saved)
    return ()


# A stack has three names: one to ask whether it is empty, one to push and one to pop.
define("cf.stack_create", lambda: ([],) * 3, _whole, stateful=True)
define("cf.tuple_push", _push, _whole, stateful=True)
define("cf.tuple_pop", _pop_saved, _whole, stateful=True)
define("cf.has_elements", lambda stack: np.array([bool(stack)]), _whole, stateful=True)
amend("cf.tuple_push", gradient=True)  # it takes by-products on their way to the gradient ops


def _assert(condition: Array, shown: list[Array] | None = None) -> tuple[()]:
    if not condition.all():
        raise ValueError("the program's assertion does not hold")
    return ()


define("assert", _assert, _whole)
define("select_input", lambda mask, *choices: choices[ints(mask)[0]], _whole)
