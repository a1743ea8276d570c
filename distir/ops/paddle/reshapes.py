"""Ops that keep the elements in order and change only the shape."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from distir.dtypes import Array
from distir.layout import DYNAMIC, Shape
from distir.ops.domains import Domain
from distir.ops.entry import Changes
from distir.ops.kernel_helpers import ints
from distir.ops.registry import amend, define
from distir.ops.regrouping import Size, declared, regrouped, solved, symbolic, total
from distir.ops.rule import Call, Dims, Rule
from distir.ops.rule_helpers import (
    axis_of,
    declared_shape,
    dims_of,
    factors_in,
    fold_integers,
    gradient_rule,
    known,
    moving,
    reduced_dims,
    shape_operand,
)


def _view(call: Call, before: Dims, after: Dims) -> Rule:
    return Rule([before], [after], linear=moving(call.tensor(0)), flops=0)


def _target(source: Sequence[Size], spec: Shape, shard: Shape) -> list[Size]:
    """In Paddle a 0 copies the operand's size, unless the operand is empty. A shard can be so by chance.

    `shard` has the sizes that replace those of `spec` on this rank, and -1 for the others.
    """
    copies = shard or 0 not in source
    pairs = enumerate(zip(spec, shard or [DYNAMIC] * len(spec), strict=True))
    sizes = [own if own != DYNAMIC else source[dim] if n == 0 and copies else n for dim, (n, own) in pairs]
    return solved(source, sizes)


def _reshape(x: Array, shape: Array, *, shard: Shape = ()) -> Array:
    spec = ints(shape)
    if x.size and 0 not in spec and not shard:
        return x.reshape(spec)
    sizes = tuple(map(declared, _target(x.shape, spec, shard)))
    if shard and not x.size and 0 not in sizes:  # the whole operand is empty, so a 0 is meant as it stands
        sizes = tuple(size if n else 0 for n, size in zip(spec, sizes))
    return x.reshape(sizes)


def _reshape_rule(call: Call) -> Rule:
    x, spec = call.tensor(0), shape_operand(call, 1)
    if isinstance(sizes := call.operands[1], list) and len(sizes) == len(spec):  # some may be constants
        spec = tuple(0 if size.value == (0,) and n == DYNAMIC else n for size, n in zip(sizes, spec))
    source = symbolic(x.shape)
    target = _target(source, spec, call.attrs.get("shard", ()))
    if spec.count(DYNAMIC) > 1:
        if known(call, 1) is not None:
            raise ValueError(f"the shape {list(spec)} has more than one -1")
    elif DYNAMIC not in x.shape and (DYNAMIC in map(declared, target) or total(target) != x.size):
        raise ValueError(f"{x} cannot take the shape {list(spec)}")
    return _view(call, *regrouped(source, target))


def _localize_reshape(_: Call, local: Call) -> dict[str | int, Any]:
    """A constant can spell a rank's shape only if at most one size of it is dynamic."""
    shape = declared_shape(local)
    return {1: shape} if shape.count(DYNAMIC) < 2 else {"shard": shape}


def _fix_shape(call: Call, sizes: Sequence[int | None]) -> Changes | None:
    """A constant can spell the shape if at most one size is left to infer. Else a 0 still keeps a size."""
    shape = declared_shape(call)
    if 0 in shape:
        return None
    if shape.count(DYNAMIC) < 2:
        return {1: shape}
    spec = tuple(n if n != DYNAMIC else size or 0 for n, size in zip(shape, sizes))
    # `shard` makes a 0 copy the operand's size even when that is empty.
    shard = (DYNAMIC,) * len(spec)
    if spec.count(DYNAMIC) < 2:
        return {1: spec, "shard": shard}
    return {1: tuple(None if n == DYNAMIC else n for n in spec), "shard": shard} if 0 in spec else None


def _reshape_grad_rule(call: Call) -> Rule:
    """`origins` says, where that is known, which dimension of the operand each one of the view was."""
    source, dout = symbolic(call.tensor(0).shape), call.tensor(1)
    origins = call.attrs.get("origins", (-1,) * dout.ndim)
    sizes = [n if dim < 0 else source[dim] for n, dim in zip(dout.shape, origins, strict=True)]
    dims = regrouped(source, solved(source, sizes))
    return Rule(dims, [dims[0]], linear=moving(dout, {1}), flops=0)


def _flattened(shape: Sequence[Any], start_axis: int, stop_axis: int) -> list[Any]:
    start, stop = axis_of(start_axis, len(shape)), axis_of(stop_axis, len(shape)) + 1
    return [*shape[:start], math.prod(shape[start:stop]), *shape[stop:]]


def _flatten(x: Array, *, start_axis: int, stop_axis: int) -> Array:
    return x.reshape(_flattened(x.shape, start_axis, stop_axis))


def _flatten_rule(call: Call) -> Rule:
    source = symbolic(call.tensor(0).shape)
    return _view(
        call, *regrouped(source, _flattened(source, call.attrs["start_axis"], call.attrs["stop_axis"]))
    )


def _squeezed(shape: Shape, axes: Sequence[int]) -> tuple[int, ...]:
    """The dimensions that go. Paddle leaves one that is not 1, and trusts a dynamic one that is named."""
    named = {axis_of(axis, len(shape)) for axis in axes}
    return tuple(
        dim for dim, n in enumerate(shape) if (n in (1, DYNAMIC) and dim in named) or (n == 1 and not named)
    )


def _squeeze_rule(call: Call) -> Rule:
    shape = call.tensor(0).shape
    gone = _squeezed(shape, call.ints(1))
    dims = dims_of(shape, whole=gone)
    # No list of axes tells a rank to keep them all, although its shard may have a size of 1.
    return replace(
        _view(call, dims, reduced_dims(dims, gone, False)), expanded=() if gone else factors_in(dims)
    )


def _unsqueezed(dims: Sequence[Any], axes: Sequence[int]) -> tuple[Any, ...]:
    """Each axis counts in the shape that the earlier ones left, and pushes only earlier ones along."""
    added: list[int] = []
    for axis in axes:
        at = axis_of(axis, len(dims) + len(added) + 1)
        added = [other + (other >= at) for other in added] + [at]
    rest = iter(dims)
    return tuple(1 if at in added else next(rest) for at in range(len(dims) + len(added)))


def _unsqueeze_rule(call: Call) -> Rule:
    dims = dims_of(call.tensor(0).shape)
    return _view(call, dims, _unsqueezed(dims, call.ints(1)))


def _restored(x: Array, dout: Array, *_: Array) -> Array:
    return dout.reshape(x.shape)


define("reshape", _reshape, _reshape_rule, localize=_localize_reshape, fold=fold_integers)
define("flatten", _flatten, _flatten_rule)
define(
    "squeeze",
    lambda x, axes: x.squeeze(_squeezed(x.shape, ints(axes))),
    _squeeze_rule,
    expand=lambda b, x, axes: b.op("prim.copy", x),
    localize=lambda call, _: {1: _squeezed(call.tensor(0).shape, call.ints(1))},
    fold=fold_integers,
)
define(
    "unsqueeze",
    lambda x, axes: x.reshape(_unsqueezed(x.shape, ints(axes))),
    _unsqueeze_rule,
    fold=fold_integers,
)
define("reshape_grad", _restored, _reshape_grad_rule)
define("flatten_grad", _restored, _reshape_grad_rule)
define("squeeze_grad", _restored, gradient_rule(_squeeze_rule, "x0 g0 x1", "x0", expanded=()))
define("unsqueeze_grad", _restored, gradient_rule(_unsqueeze_rule, "x0 g0 x1", "x0"))

amend("reshape", shape_operand=lambda _: 1, fix_shape=_fix_shape)
amend("reshape flatten", reshapes=True)
amend("reshape_grad flatten_grad", unreshapes=True)

amend("reshape_grad flatten_grad squeeze_grad unsqueeze_grad", shape_only=(0,))
amend("flatten reshape squeeze unsqueeze", moves_sizes=True)
amend("flatten reshape squeeze unsqueeze", domain=Domain(passes_on=True))
