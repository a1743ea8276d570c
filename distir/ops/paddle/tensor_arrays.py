"""Lists of tensors that grow at run time. Every rank holds all of one."""

import numpy as np

from distir.dtypes import Array
from distir.graph.nodes import leaves
from distir.ops.kernel_helpers import ints
from distir.ops.registry import define
from distir.ops.rule import Call, Rule
from distir.ops.rule_helpers import declared_shape


def _whole(call: Call) -> Rule:
    return Rule([], [declared_shape(call)], dtypes=[leaves(call.results or ())[0].dtype], flops=0)


def _write(array: list[Array | None], x: Array, index: Array) -> list[Array | None]:
    (at,) = ints(index)
    if at < 0:
        raise ValueError(f"a tensor array has no element {at}")
    return [*array[:at], *[None] * (at - len(array)), x, *array[at + 1 :]]


def _read(array: list[Array | None], index: Array) -> Array:
    (at,) = ints(index)
    if not 0 <= at < len(array) or (element := array[at]) is None:
        raise ValueError(f"element {at} of the tensor array was never written")
    return element


define("create_array", lambda: [], _whole)
define("array_write_", _write, _whole, overwrites={0: 0})
define("array_read", _read, _whole)
define("array_length", lambda array: np.array([len(array)], np.int64), _whole)
