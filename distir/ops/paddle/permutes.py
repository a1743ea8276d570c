"""Ops that reorder or repeat the elements of one tensor."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from distir.dtypes import Array
from distir.layout import DYNAMIC, Shape
from distir.ops.domains import Domain
from distir.ops.kernel_helpers import ints, unbroadcast
from distir.ops.rearranging import (
    Rearrangement,
    Rows,
    expand_by_splices,
    spliced_along,
    spliced_gradient_rule,
)
from distir.ops.registry import amend, define
from distir.ops.rule import Call, Dim, Rule
from distir.ops.rule_helpers import (
    axes_of,
    axis_of,
    broadcast,
    declared_shape,
    dims_of,
    gradient_rule,
    known,
    local_shape,
    moving,
    shape_operand,
    summing,
)
from distir.planning.splice import Run


def _order(perm: Sequence[int], ndim: int) -> list[int]:
    order = [axis_of(axis, ndim) for axis in perm]
    if sorted(order) != list(range(ndim)):
        raise ValueError(f"{list(perm)} is no order of {ndim} dimensions")
    return order


def _inverse(perm: Sequence[int]) -> list[int]:
    return list(np.argsort(_order(perm, len(perm))).tolist())


def _permuting(call: Call, perm: Sequence[int]) -> Rule:
    x = call.tensor(0)
    dims = dims_of(x.shape)
    return Rule([dims], [tuple(dims[axis] for axis in _order(perm, x.ndim))], linear=moving(x))


define("transpose", lambda x, *, perm: x.transpose(perm), lambda call: _permuting(call, call.attrs["perm"]))
define(
    "transpose_grad",
    lambda dout, *, perm: dout.transpose(_inverse(perm)),
    lambda call: _permuting(call, _inverse(call.attrs["perm"])),
)


def _within(call: Call, whole: Collection[int]) -> Rule:
    """The rule of an op that moves elements along the dimensions `whole`."""
    x = call.tensor(0)
    dims = dims_of(x.shape, whole)
    return Rule([dims], [dims], linear=moving(x))


def _flipped(call: Call) -> dict[int, int]:
    """The size of each dimension that a flip reverses."""
    shape = call.tensor(0).shape
    return {dim: shape[dim] for dim in (axis_of(axis, len(shape)) for axis in call.attrs["axis"]) if shape}


def _flip_rule(call: Call) -> Rule:
    return spliced_along(_within(call, _flipped(call)), call.tensor(0).shape, _flipped(call))


def _flip_rows(call: Call) -> Rearrangement:
    return Rearrangement([Rows(dim, n, [Run(0, n - 1, 0, n, -1)]) for dim, n in _flipped(call).items()])


def _roll(x: Array, shifts: Array, *, axis: Sequence[int]) -> Array:
    return np.roll(x, ints(shifts), tuple(axis) or None)


def _roll_rule(call: Call) -> Rule:
    """With no axis it rolls the flattened tensor, which stays whole."""
    x, axes = call.tensor(0), call.attrs["axis"]
    dims = axes_of(axes, x.ndim)
    if len(known(call, 1) or ()) != (len(axes) or 1) or (x.ndim != 1 and not axes):
        return _within(call, dims)
    return spliced_along(_within(call, dims), x.shape, {dim: x.shape[dim] for dim in dims})


def _roll_rows(call: Call) -> Rearrangement:
    shape, shifts = call.tensor(0).shape, Counter[int]()
    for axis, shift in zip(call.attrs["axis"] or (0,), call.ints(1)):
        shifts[axis_of(axis, len(shape))] += shift
    steps = []
    for dim, shift in shifts.items():
        n, shift = shape[dim], shift % max(shape[dim], 1)
        steps.append(Rows(dim, n, [Run(0, n - shift, 0, shift), Run(0, 0, shift, n - shift)]))
    return Rearrangement(steps)


define("flip", lambda x, *, axis: np.flip(x, tuple(axis)) if x.ndim else x, _flip_rule)
define("roll", _roll, _roll_rule)
define(
    "roll_grad",
    lambda x, dout, shifts, *, axis: _roll(dout, -np.array(ints(shifts)), axis=axis),
    spliced_gradient_rule(_roll_rule, "x0 g0 x1"),
)
expand_by_splices("flip", _flip_rows, gradient=False)
expand_by_splices("roll", _roll_rows)


def _expanded_shape(shape: Shape, spec: Shape) -> Shape:
    """A -1 keeps the operand's size."""
    pairs = list(zip(_padded(shape, len(spec)), spec))
    if len(spec) < len(shape) or any(old not in (1, n, DYNAMIC) and n != DYNAMIC for old, n in pairs):
        raise ValueError(f"{list(shape)} cannot be expanded to {list(spec)}")
    return tuple(old if n == DYNAMIC else n for old, n in pairs)


def _padded(shape: Shape, ndim: int) -> Shape:
    return (1,) * (ndim - len(shape)) + shape


def _expand(x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, _expanded_shape(x.shape, ints(shape)))


def _is_stretched_at_run_time(call: Call) -> bool:
    """Whether an expand's shape operand must stay, since no type says what it does."""
    if known(call, 1) is not None:
        return False
    pairs = zip(_padded(call.tensor(0).shape, len(shape := declared_shape(call))), shape)
    return any(old in (1, DYNAMIC) and n == DYNAMIC for old, n in pairs)


def _expand_rule(call: Call) -> Rule:
    x, spec = call.tensor(0), shape_operand(call, 1)
    if _is_stretched_at_run_time(call):  # the operand's sizes are global, so only those that are -1 split
        sizes = call.tensors(1) if isinstance(call.operands[1], list) else []
        kept = [dim for dim, size in enumerate(sizes) if size.value == (DYNAMIC,) and len(sizes) == len(spec)]
        own = dims_of(_padded(x.shape, len(spec)), set(range(len(spec))) - {*kept})
        made = tuple(own[dim] if dim in kept else n for dim, n in enumerate(spec))
        return Rule([own[len(spec) - x.ndim :]], [made], linear=moving(x))
    (dims, _), result = broadcast(x.shape, _expanded_shape(x.shape, spec))
    return Rule([dims], [result], linear=moving(x))


def _expand_as(x: Array, y: Array | None, *, target_shape: Shape = ()) -> Array:
    return np.broadcast_to(x, _expanded_shape(x.shape, target_shape) if y is None else y.shape)


def _expand_as_rule(call: Call) -> Rule:
    x, y = call.tensor(0), call.operands[1]
    shape = _expanded_shape(x.shape, call.attrs["target_shape"]) if y is None else call.tensor(1).shape
    operands, result = broadcast(x.shape, shape)
    return Rule(operands, [result], linear=moving(x))


def _expand_grad_rule(call: Call) -> Rule:
    """The result of the forward op says all that its shape operand does."""
    x, dout = call.tensor(0), call.tensor(1)
    operands, _ = broadcast(x.shape, dout.shape)
    result = tuple((dim, n) if isinstance(dim, str) else n for dim, n in zip(operands[0], x.shape))
    return Rule(operands, [result], linear=summing(dout, {1}))


define(
    "expand",
    _expand,
    _expand_rule,
    localize=lambda call, local: (
        {} if _is_stretched_at_run_time(call) else {1: local_shape(shape_operand(call, 1), local)}
    ),
)
define(
    "expand_as",
    _expand_as,
    _expand_as_rule,
    localize=lambda _, local: {"target_shape": declared_shape(local)},
)
define(
    "expand_grad",
    lambda x, dout, _: unbroadcast(dout, x.shape),
    _expand_grad_rule,
    localize=lambda _, local: {2: local.tensor(1).shape},
)
define(
    "expand_as_grad",
    lambda x, dout: unbroadcast(dout, x.shape),
    _expand_grad_rule,
    localize=lambda _, local: {"target_shape": local.tensor(1).shape},
)


def _broadcast_rule(call: Call) -> Rule:
    tensors = call.tensors(0)
    operands, result = broadcast(*(tensor.shape for tensor in tensors))
    return Rule([operands], [[result] * len(tensors)], linear=moving(tensors[0]))


define("broadcast_tensors", lambda xs: list(np.broadcast_arrays(*xs)), _broadcast_rule, broadcasts=True)
define(
    "broadcast_tensors_grad",
    lambda xs, douts: [unbroadcast(dout, x.shape) for x, dout in zip(xs, douts)],
    gradient_rule(_broadcast_rule, "x0 g0", "x0"),
    shape_only=(0,),
)


def _aligned(shape: Shape, repeats: Shape) -> list[tuple[int, int]]:
    ndim = max(len(shape), len(repeats))
    return list(zip(_padded(shape, ndim), _padded(repeats, ndim)))


def _tile_rule(call: Call) -> Rule:
    """A repeated dimension is split between its copies; any other as the operand is."""
    x = call.tensor(0)
    if known(call, 1) is None:  # only the result's type can tell which dimensions are not repeated
        shape = declared_shape(call)
        pairs = enumerate(_aligned(x.shape, shape))
        dims = dims_of(shape, [dim for dim, (n, size) in pairs if n != size or n == DYNAMIC])
        return Rule([dims[len(dims) - x.ndim :]], [dims], linear=moving(x))
    before: list[Dim] = []
    after: list[Dim] = []
    units = {}
    for dim, (n, times) in enumerate(_aligned(x.shape, call.ints(1))):
        factor = f"d{dim}"
        before.append(factor if times == 1 else n)
        after.append((factor, n * times) if n > 0 or times == 1 else n)
        if 1 not in (n, times):
            units[factor] = times
    return Rule([tuple(before[len(before) - x.ndim :])], [tuple(after)], linear=moving(x), units=units)


def _local_repeats(call: Call, at: int, tiled: Shape) -> dict[str | int, Any]:
    """The repeats, which are operand `at`, that give a rank's part of the tiled tensor."""
    if known(call, at) is None:
        return {}
    pairs = zip(_aligned(call.tensor(0).shape, call.ints(at)), tiled)
    return {at: tuple(times if times == 1 or n <= 0 or size < 0 else size // n for (n, times), size in pairs)}


def _tile_grad(x: Array, dout: Array, repeats: Array) -> Array:
    pairs = _aligned(x.shape, ints(repeats))
    copies = dout.reshape([size for n, times in pairs for size in (times, n)])
    return np.reshape(copies.sum(tuple(range(0, copies.ndim, 2)), dout.dtype), x.shape)


define(
    "tile",
    lambda x, repeats: np.tile(x, ints(repeats)),
    _tile_rule,
    localize=lambda call, local: _local_repeats(call, 1, declared_shape(local)),
)
define(
    "tile_grad",
    _tile_grad,
    gradient_rule(_tile_rule, "x0 g0 x1", "x0"),
    localize=lambda call, local: _local_repeats(call, 2, local.tensor(1).shape),
)


def _interleave_rule(call: Call) -> Rule:
    x = call.tensor(0)
    axis, dims = axis_of(call.attrs["axis"], x.ndim), list(dims_of(x.shape))
    before, n, repeats = tuple(dims), x.shape[axis], call.attrs["repeats"]
    if n == DYNAMIC and repeats != 1:
        before, dims[axis] = dims_of(x.shape, {axis}), DYNAMIC
    else:
        dims[axis] = (f"d{axis}", n * repeats)
    return Rule([before], [tuple(dims)], linear=moving(x))


def _localize_interleave(call: Call, local: Call) -> dict[str | int, Any]:
    return {"output_size": -1} if "output_size" in call.attrs else {}


def _interleave_grad(x: Array, dout: Array, *, repeats: int, axis: int) -> Array:
    after = axis_of(axis, x.ndim) + 1
    return np.asarray(dout.reshape(*x.shape[:after], repeats, *x.shape[after:]).sum(after, dout.dtype))


define(
    "repeat_interleave",
    lambda x, *, repeats, axis: x.repeat(repeats, axis),
    _interleave_rule,
    localize=_localize_interleave,
)
define(
    "repeat_interleave_grad",
    _interleave_grad,
    gradient_rule(_interleave_rule, "x0 g0", "x0"),
    localize=_localize_interleave,
)

amend("expand_grad expand_as_grad tile_grad roll_grad repeat_interleave_grad", shape_only=(0,))
amend("expand", shape_operand=lambda _: 1)
amend("expand tile", repeats=1)
amend("flip transpose", moves_sizes=True)
amend("expand tile transpose", domain=Domain(passes_on=True))
