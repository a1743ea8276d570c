"""The ops of the `tensor` dialect. Each has the attributes `shape` and `dtype` of its result, from the
reader.

In a list of static sizes or offsets, a negative number stands for the next of the op's dynamic operands.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from distir.dtypes import Array
from distir.graph.nodes import Value
from distir.layout import DYNAMIC, Shape
from distir.ops.builder import NodeBuilder
from distir.ops.entry import Changes
from distir.ops.kernel_helpers import ints, working_dtype
from distir.ops.registry import define
from distir.ops.regrouping import declared, factor_names, regrouped, symbolic, total
from distir.ops.rule import Call, Dim, Dims, Rule
from distir.ops.rule_helpers import RuleOf, declared_shape, dims_of, factors_in, moving
from distir.ops.upstream.structure import Body

_DYNAMIC_ENTRY = -(2**63)
"""How MLIR marks an entry of such a list as dynamic."""


def _define(name: str, kernel: Callable[..., Any], rule: RuleOf, *sizes: str, **parts: Any) -> None:
    """`sizes` names the attributes, besides `shape`, that list the sizes of the result."""

    def localize(whole: Call, local: Call) -> Changes:
        shape = declared_shape(local)
        changed: dict[str | int, Any] = {
            key: tuple(old if n == DYNAMIC else n for old, n in zip(whole.attrs[key], shape)) for key in sizes
        }
        return {"shape": shape, **changed}

    define(f"tensor.{name}", kernel, rule, **{"localize": localize, **parts}, predefined=True)


def _mixed(static: Sequence[int], dynamic: Iterator[Array]) -> list[int]:
    return [int(next(dynamic)) if n in (DYNAMIC, _DYNAMIC_ENTRY) else n for n in static]


def _static_dims(shape: Shape) -> Dims:
    """Factors for the static sizes. A dynamic one is computed, and no rank knows its share of that."""
    return dims_of(shape, [dim for dim, n in enumerate(shape) if n == DYNAMIC])


def _filled_rule(call: Call) -> Rule:
    return Rule([], [_static_dims(call.attrs["shape"])], flops=0)


def _empty(*sizes: Array, shape: Shape, dtype: str) -> Array:
    """Zeros, so that replicas agree."""
    return np.zeros(_mixed(shape, iter(sizes)), working_dtype(dtype))


def _splat(value: Array, *sizes: Array, shape: Shape) -> Array:
    return np.full(_mixed(shape, iter(sizes)), value)


def _cast_rule(call: Call) -> Rule:
    x, shape = call.tensor(0), call.attrs["shape"]
    whole = [dim for dim, (old, new) in enumerate(zip(x.shape, shape, strict=True)) if old != new]
    return Rule([dims_of(x.shape, whole)], [dims_of(shape, whole)], linear=moving(x), flops=0)


def _dim_rule(call: Call) -> Rule:
    dims = dims_of(call.tensor(0).shape)
    measured = factors_in([dims[call.ints(1)[0]]])
    return Rule([dims], [()], dict.fromkeys(factors_in(dims)), expanded=measured, flops=0)


def _expand_dim(b: NodeBuilder, x: Value, index: Value) -> Value:
    (dim,) = index.tensor.value or ()
    return b.op("prim.cast", b.extent(x, dim), dtype="index")


def _fold_dim(call: Call) -> list[int] | None:
    size = call.tensor(0).shape[call.ints(1)[0]]
    return None if size == DYNAMIC else [size]


def _grouped(expanded: Shape, groups: Sequence[Sequence[int]], splits_dynamic: bool) -> tuple[Dims, Dims]:
    """The dimensions of a tensor in which each group is one dimension, and those of one in which it is
    several."""
    sizes = symbolic(expanded)
    collapsed: list[Dim] = []
    several: list[Dim] = [] if groups else list(expanded)
    for at, group in enumerate(groups):
        members = [sizes[dim] for dim in group]
        whole = total(members)
        if splits_dynamic or declared(whole) != DYNAMIC:
            one, parts = regrouped([whole], members, prefix=f"g{at}_")
        else:
            one, parts = (DYNAMIC,), tuple(map(declared, members))
        collapsed += one
        several += parts
    return tuple(collapsed), tuple(several)


def _collapse(x: Array, *, reassociation: Sequence[Sequence[int]]) -> Array:
    return x.reshape([math.prod(x.shape[dim] for dim in group) for group in reassociation])


def _collapse_rule(call: Call) -> Rule:
    collapsed, expanded = _grouped(call.tensor(0).shape, call.attrs["reassociation"], splits_dynamic=True)
    return Rule([expanded], [collapsed], linear=moving(call.tensor(0)), flops=0)


def _expand(x: Array, *sizes: Array, static_output_shape: Shape) -> Array:
    return x.reshape(_mixed(static_output_shape, iter(sizes)))


def _expand_rule(call: Call) -> Rule:
    collapsed, expanded = _grouped(call.attrs["shape"], call.attrs["reassociation"], splits_dynamic=False)
    return Rule([collapsed], [expanded], linear=moving(call.tensor(0)), flops=0)


def _reshape_rule(call: Call) -> Rule:
    """The operand spells the global shape, so a split reshape is replaced by one that has none."""
    x, shape = call.tensor(0), call.attrs["shape"]
    if DYNAMIC in x.shape + shape:
        return Rule([], [shape], flops=0)
    before, after = regrouped(x.shape, shape)
    return Rule([before], [after], expanded=factor_names(before), flops=0)


def _box(lists: Sequence[Sequence[int]], dynamic: Sequence[Array], shape: Shape) -> tuple[Any, ...]:
    """The index for lists of offsets, sizes and strides."""
    rest = iter(dynamic)
    spans = list(zip(*[_mixed(static, rest) for static in lists]))
    for (start, size, stride), n in zip(spans, shape):
        if size and not (size > 0 and stride > 0 and start >= 0 and start + (size - 1) * stride < n):
            raise ValueError(
                f"{size} elements from {start}, in steps of {stride}, do not lie in a size of {n}"
            )
    return (*(slice(start, start + size * stride, stride or 1) for start, size, stride in spans), ...)


def _kept(sizes: Sequence[int], part: Shape) -> list[int]:
    """The dimensions of a slice that its type has. MLIR may leave out any of size 1."""
    kept: list[int] = []
    for dim, n in enumerate(sizes):
        if len(kept) < len(part) and (n != 1 or part[len(kept)] == 1):
            kept.append(dim)
    return kept


def _slice_dims(call: Call, whole: Shape, part: Shape) -> tuple[Dims, Dims]:
    """The dimensions of a tensor and of a slice of it. Those that the slice takes all of can be split."""
    offsets, sizes, strides = (call.attrs[f"static_{name}"] for name in ("offsets", "sizes", "strides"))
    cut = [
        dim for dim, n in enumerate(whole) if (offsets[dim], sizes[dim], strides[dim]) != (0, n, 1) or n == 1
    ]
    dims = dims_of(whole, cut)
    return dims, tuple(
        n if dim in cut else dims[dim] for dim, n in zip(_kept(sizes, part), part, strict=True)
    )


def _localize_slice(at: int) -> Callable[[Call, Call], Changes]:
    """For an op whose operand `at` is the tensor that is sliced."""

    def localize(whole: Call, local: Call) -> Changes:
        triples = zip(whole.attrs["static_sizes"], whole.tensor(at).shape, local.tensor(at).shape)
        return {
            "shape": declared_shape(local),
            "static_sizes": tuple(own if own != n else size for size, n, own in triples),
        }

    return localize


def _extract_slice(
    x: Array, *dynamic: Array, static_offsets: Shape, static_sizes: Shape, static_strides: Shape, shape: Shape
) -> Array:
    part: Array = x[_box((static_offsets, static_sizes, static_strides), dynamic, x.shape)]
    return part.reshape([part.shape[dim] for dim in _kept(static_sizes, shape)])


def _extract_slice_rule(call: Call) -> Rule:
    whole, part = _slice_dims(call, call.tensor(0).shape, call.attrs["shape"])
    return Rule([whole], [part], linear=moving(call.tensor(0)), flops=0)


def _insert_slice(
    part: Array, x: Array, *dynamic: Array, static_offsets: Shape, static_sizes: Shape, static_strides: Shape
) -> Array:
    result = np.array(x)
    target = result[_box((static_offsets, static_sizes, static_strides), dynamic, x.shape)]
    target[...] = part.reshape(target.shape)
    return result


def _insert_slice_rule(call: Call) -> Rule:
    whole, part = _slice_dims(call, call.tensor(1).shape, call.tensor(0).shape)
    return Rule([part, whole], [whole], linear=moving(call.tensor(0), (0, 1)))


def _element(x: Array, indices: Sequence[Array]) -> tuple[Any, ...]:
    """An index, refused where NumPy would count it from the end."""
    if any(np.any(index < 0) for index in indices):
        raise IndexError(f"a negative index is out of range for the shape {list(x.shape)}")
    return tuple(indices)


def _insert(value: Array, x: Array, *indices: Array) -> Array:
    result = np.array(x)
    result[_element(x, indices)] = value
    return result


def _whole_rule(call: Call) -> Rule:
    return Rule([], [call.attrs["shape"]], flops=0)


def _concat_rule(call: Call) -> Rule:
    every, along = range(len(call.operands)), {call.attrs["dim"]}
    operands = [dims_of(call.tensor(at).shape, along) for at in every]
    return Rule(operands, [dims_of(call.attrs["shape"], along)], linear=moving(call.tensor(0), every))


def _pad(x: Array, *rest: Array, static_low: Shape, static_high: Shape, body: Body) -> Array:
    """The dynamic margins come first in `rest`, and then the outer values that the body uses."""
    operands = iter(rest)
    low, high = (
        [int(next(operands)) if n == _DYNAMIC_ENTRY else n for n in each]
        for each in (static_low, static_high)
    )
    result = np.empty([sum(sizes) for sizes in zip(low, x.shape, high)], x.dtype)
    (result[...],) = body.evaluate(body.yields, [*np.indices(result.shape, sparse=True), *operands])
    result[tuple(slice(start, start + n) for start, n in zip(low, x.shape))] = x
    return result


def _pad_rule(call: Call) -> Rule:
    x, body = call.tensor(0), call.attrs["body"]
    margins, read = zip(call.attrs["static_low"], call.attrs["static_high"]), body.needed_by(body.yields)
    whole = [dim for dim, margin in enumerate(margins) if any(margin) or dim in read]
    return Rule([dims_of(x.shape, whole)], [dims_of(call.attrs["shape"], whole)])


_define("empty", _empty, _filled_rule, rematerialized=True)
_define("splat", _splat, _filled_rule, rematerialized=True)
_define("cast", lambda x: x, _cast_rule)
_define(
    "dim", lambda x, index: x.shape[int(index)], _dim_rule, expand=_expand_dim, fold=_fold_dim, localize=None
)
_define("collapse_shape", _collapse, _collapse_rule)
_define("expand_shape", _expand, _expand_rule, "static_output_shape")
_define(
    "reshape",
    lambda x, shape: x.reshape(ints(shape)),
    _reshape_rule,
    expand=lambda b, x, _, *, shape: b.op("prim.reshape", x, shape=shape),
)
_define("extract_slice", _extract_slice, _extract_slice_rule, localize=_localize_slice(0))
_define("insert_slice", _insert_slice, _insert_slice_rule, localize=_localize_slice(1))
_define("extract", lambda x, *indices: x[_element(x, indices)], _whole_rule)
_define("insert", _insert, _whole_rule)
_define("from_elements", lambda *elements, shape: np.reshape(elements, shape), _whole_rule)
_define("concat", lambda *parts, dim: np.concatenate(parts, dim), _concat_rule)
_define("pad", _pad, _pad_rule)
