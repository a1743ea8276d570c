"""The `prim` ops that measure, pick or pad along one dimension, in ways that keep the others split."""

from dataclasses import replace
from typing import Any

import numpy as np

from distir.dtypes import Array
from distir.graph.nodes import Value
from distir.ops.builder import NodeBuilder
from distir.ops.registry import define
from distir.ops.rule import Call, Rule
from distir.ops.rule_helpers import axis_of, dims_of, factors_in, summing


def _extent(x: Array, *, dim: int) -> Array:
    return np.array(x.shape[dim], np.int64)


def _extent_rule(call: Call) -> Rule:
    dims = dims_of(call.tensor(0).shape)
    along = axis_of(call.attrs["dim"], len(dims))
    others = factors_in(dim for at, dim in enumerate(dims) if at != along)
    return Rule([dims], [()], dict.fromkeys(others), dtypes=["int64"], flops=0)


def _ruler(x: Array, *, dim: int) -> Array:
    return np.zeros(x.shape[dim], np.int64)


def _ruler_rule(call: Call) -> Rule:
    measuring = _extent_rule(call)
    along = dims_of(call.tensor(0).shape)[call.attrs["dim"]]
    return replace(measuring, results=[(along,)])


def _expand_ruler(b: NodeBuilder, x: Value, *, dim: int) -> Value:
    return b.op("prim.zeros_like", b.positions(x, dim), dtype="int64")


def _row(stacked: Array, *, index: int) -> Any:
    return stacked[index]


def _row_rule(call: Call) -> Rule:
    """Lets nothing pending through, so that the rows share one reduction of the stack."""
    dims = dims_of(call.tensor(0).shape, whole={0})
    return Rule([dims], [dims[1:]])


def _whole_along_rule(call: Call) -> Rule:
    """An identity that has one dimension gathered."""
    dims = dims_of(call.tensor(0).shape, {call.attrs["dim"]})
    return Rule([dims], [dims])


def _lengthen(x: Array, like: Array, *, axis: int) -> Array:
    """`x` followed by zeros along `axis`, up to the size of `like`."""
    if like.shape[axis] < x.shape[axis]:
        raise ValueError(f"{x.shape[axis]} indices have only {like.shape[axis]} updates")
    return np.pad(x, [(0, like.shape[dim] - n if dim == axis else 0) for dim, n in enumerate(x.shape)])


def _lengthen_rule(call: Call) -> Rule:
    x, like = (dims_of(call.tensor(at).shape, {call.attrs["axis"]}) for at in (0, 1))
    return Rule([x, like], [like], linear=summing(call.tensor(0), {0}))


define("prim.extent", _extent, _extent_rule, gives_extent=True)
define("prim.ruler", _ruler, _ruler_rule, expand=_expand_ruler, own_kernel_only=True, shape_only=(0,))
define("prim.row", _row, _row_rule)
define("prim.whole_along", lambda x: x, _whole_along_rule)
define("prim.lengthen", _lengthen, _lengthen_rule)
