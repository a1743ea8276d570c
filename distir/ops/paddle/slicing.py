"""Ops that join tensors, cut them up, or add a margin. Along a split dimension they are splices."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from distir.dtypes import Array
from distir.graph.nodes import Value, leaves
from distir.layout import DYNAMIC, Shape
from distir.ops.analysis import tensors_of
from distir.ops.builder import NodeBuilder
from distir.ops.domains import Domain
from distir.ops.kernel_helpers import converted, ints
from distir.ops.paddle.windows import spatial_of
from distir.ops.prim.splice import ragged_dim, splice
from distir.ops.rearranging import (
    Rearrangement,
    Rows,
    expand_by_splices,
    spliced,
    spliced_along,
    spliced_gradient_rule,
)
from distir.ops.registry import amend, define
from distir.ops.rule import Call, Dims, Rule
from distir.ops.rule_helpers import (
    axis_of,
    common_shape,
    dims_of,
    fold_integers,
    gradient_rule,
    known,
    moving,
    reduced_dims,
    summing,
)
from distir.planning.splice import Run, is_cut


def _with(items: Sequence[Any], axis: int, item: Any) -> tuple[Any, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def _cut(x: Array, sizes: Sequence[int], axis: int) -> list[Array]:
    return np.split(x, list(accumulate(sizes[:-1])), axis)


def _concat_rule(call: Call) -> Rule:
    parts = call.tensors(0)
    axis = axis_of(call.ints(1)[0], parts[0].ndim)
    sizes = [part.shape[axis] for part in parts]
    dims = dims_of(common_shape([_with(part.shape, axis, DYNAMIC) for part in parts]))
    if DYNAMIC in sizes or not any(map(is_cut, sizes)):
        result = _with(dims, axis, DYNAMIC if DYNAMIC in sizes else sum(sizes))
        return Rule([[_with(dims, axis, n) for n in sizes]], [result], linear=moving(parts[0]))
    *operands, result = (_with(dims, axis, ragged_dim(axis, n)) for n in (*sizes, sum(sizes)))
    return spliced(Rule([operands], [result], linear=moving(parts[0])), {f"d{axis}": 1})


def _axis(operand: Value, x: Value) -> int:
    return axis_of(int((operand.tensor.value or ())[0]), x.ndim)


def _joined(builder: NodeBuilder, parts: list[Value], axis: Value) -> Value:
    dim = _axis(axis, parts[0])
    sizes = [part.shape[dim] for part in parts]
    runs = (Run(at, 0, *place) for at, place in enumerate(zip(accumulate(sizes, initial=0), sizes)))
    return splice(builder, parts, dim, sum(sizes), runs)


def _parted(builder: NodeBuilder, x: Value, dim: int, sizes: Sequence[int]) -> tuple[list[Value]]:
    places = zip(accumulate(sizes, initial=0), sizes)
    return ([splice(builder, [x], dim, n, [Run(0, start, 0, n)]) for start, n in places],)


def _expand_concat_grad(builder: NodeBuilder, parts: list[Value], dout: Value, axis: Value) -> Any:
    dim = _axis(axis, dout)
    return _parted(builder, dout, dim, [part.shape[dim] for part in parts])


def _concat_grad(parts: list[Array], dout: Array, axis: Array) -> list[Array]:
    (along,) = ints(axis)
    return _cut(dout, [part.shape[along] for part in parts], along)


def _stack_rule(call: Call) -> Rule:
    parts = call.tensors(0)
    dims = dims_of(common_shape([part.shape for part in parts]))
    axis = axis_of(call.attrs["axis"], len(dims) + 1)
    return Rule([dims], [(*dims[:axis], len(parts), *dims[axis:])], linear=moving(parts[0]))


def _unstack(x: Array, *, axis: int) -> list[Array]:
    return list(np.moveaxis(x, axis, 0))


def _unstack_rule(call: Call) -> Rule:
    x = call.tensor(0)
    axis = axis_of(call.attrs["axis"], x.ndim)
    dims = dims_of(x.shape, {axis})
    count = call.attrs["num"] if x.shape[axis] == DYNAMIC else x.shape[axis]
    return Rule([dims], [[reduced_dims(dims, {axis}, False)] * count], linear=moving(x))


def _sections(size: int, sections: Sequence[int]) -> list[int]:
    """A section of -1 takes what the others leave."""
    if size == DYNAMIC:
        return list(sections)
    rest = size - sum(n for n in sections if n != DYNAMIC)
    if rest < 0 or sections.count(DYNAMIC) > 1 or (rest and DYNAMIC not in sections):
        raise ValueError(f"the sections {list(sections)} do not make up {size}")
    return [rest if n == DYNAMIC else n for n in sections]


def _split(x: Array, sections: Array, axis: Array) -> list[Array]:
    (along,) = ints(axis)
    return _cut(x, _sections(x.shape[along], ints(sections)), along)


def _split_sizes(call: Call) -> tuple[int, list[int]]:
    """The dimension that a split cuts, and the size of each result along it."""
    x = call.tensor(0)
    axis = axis_of(call.ints(len(call.operands) - 1)[0], x.ndim)
    size = x.shape[axis]
    if "num" in call.attrs:
        sizes = _sections(size, [size // call.attrs["num"]] * call.attrs["num"])
    elif known(call, 1) is None:
        sizes = [DYNAMIC] * sum(tensor.size for tensor in leaves(call.operands[1:2]))
    else:
        sizes = _sections(size, call.ints(1))
    return axis, sizes


def _split_rule(call: Call) -> Rule:
    x, (axis, sizes) = call.tensor(0), _split_sizes(call)
    dims = dims_of(x.shape, {axis})
    if DYNAMIC in sizes or not is_cut(x.shape[axis]):
        return Rule([dims], [[_with(dims, axis, n) for n in sizes]], linear=moving(x))
    results = [_with(dims, axis, ragged_dim(axis, n)) for n in sizes]
    return spliced(Rule([dims_of(x.shape)], [results], linear=moving(x)), {f"d{axis}": 1})


def _expand_split(builder: NodeBuilder, x: Value, *rest: Any, num: int | None = None) -> Any:
    call = Call("pd_op.split", tensors_of([x, *rest]), {} if num is None else {"num": num})
    return _parted(builder, x, *_split_sizes(call))


define(
    "concat",
    lambda parts, axis: np.concatenate(parts, ints(axis)[0]),
    _concat_rule,
    fold=fold_integers,
    expand=_joined,
)
define(
    "concat_grad", _concat_grad, spliced_gradient_rule(_concat_rule, "x0 g0 x1"), expand=_expand_concat_grad
)
define("stack", lambda parts, *, axis: np.stack(parts, axis), _stack_rule, fold=fold_integers)
define(
    "stack_grad",
    lambda _, dout, *, axis: _unstack(dout, axis=axis),
    gradient_rule(_stack_rule, "x0 g0", "x0"),
)
define("unbind", _unstack, _unstack_rule)
define("unstack", _unstack, _unstack_rule)
define("unstack_grad", lambda parts, *, axis: np.stack(parts, axis), _stack_rule)
define("split", _split, _split_rule, expand=_expand_split)
define(
    "split_with_num",
    lambda x, axis, *, num: np.split(x, num, ints(axis)[0]),
    _split_rule,
    expand=_expand_split,
)

_OPEN_END = 2**31 - 1
"""What Paddle writes for the end of `x[1:]`."""


def _slices(ndim: int, bounds: Sequence[Shape], axes: Sequence[int], gone: Sequence[int]) -> dict[int, slice]:
    """The slice along each axis, from the starts, the ends and perhaps the strides."""
    slices = {}
    for axis, start, end, *stride in zip(axes, *bounds, strict=True):
        last = axis in gone and (start, end) == (-1, 0)  # x[i] is i:i+1, whatever i turns out to be
        slices[axis_of(axis, ndim)] = slice(start, None if last else end, *stride)
    return slices


def _index(x: Array, bounds: Sequence[Array], axes: Sequence[int], gone: Sequence[int]) -> tuple[Any, ...]:
    slices = _slices(x.ndim, list(map(ints, bounds)), axes, gone)
    return (*(slices.get(dim, slice(None)) for dim in range(x.ndim)), ...)


def _slice(x: Array, *bounds: Array, axes: Sequence[int], decrease_axis: Sequence[int] = ()) -> Any:
    return x[_index(x, bounds, axes, decrease_axis)].squeeze(tuple(decrease_axis))


def _slice_grad(
    x: Array, dout: Array, *bounds: Array, axes: Sequence[int], decrease_axis: Sequence[int] = ()
) -> Array:
    dx = np.zeros(x.shape, dout.dtype)
    _slice(dx, *bounds, axes=axes, decrease_axis=decrease_axis)[...] = dout
    return dx


def _sliced(n: int, cut: slice) -> tuple[int, bool]:
    """The length of a slice, and whether the same bounds, applied to every shard, give its shards."""
    step = cut.step or 1
    if n == DYNAMIC:
        return DYNAMIC, (cut.start, step) == (0, 1) and cut.stop >= _OPEN_END
    taken = range(*cut.indices(n))
    periodic = 0 <= cut.start < step and n % step == 0 and cut.stop >= n
    return len(taken), periodic or (taken == range(n) and step == 1)


def _slice_rule(call: Call) -> Rule:
    x, axes, gone = call.tensor(0), call.attrs["axes"], call.attrs.get("decrease_axis", ())
    before, after = list(dims_of(x.shape)), list(dims_of(x.shape))
    bounds = range(1, len(call.operands))
    if any(known(call, at) is None for at in bounds):
        lengths = {axis_of(axis, x.ndim): (DYNAMIC, False) for axis in axes}
    else:
        slices = _slices(x.ndim, list(map(call.ints, bounds)), axes, gone)
        lengths = {dim: _sliced(x.shape[dim], cut) for dim, cut in slices.items()}
    dropped = [axis_of(axis, x.ndim) for axis in gone]
    for dim, (length, splits) in lengths.items():
        if dim in dropped and length not in (1, DYNAMIC):
            raise ValueError(f"the dimension to drop has {length} elements, not 1")
        before[dim], after[dim] = (
            (before[dim], (f"d{dim}", length)) if splits and dim not in dropped else (None, length)
        )
    result = reduced_dims(tuple(after), dropped, False)
    rule = Rule([tuple(before)], [result], linear=moving(x))
    sizes = {
        dim: n for dim, (n, splits) in lengths.items() if not splits or n != x.shape[dim] or dim in dropped
    }
    aligned = {dim: math.gcd(n, x.shape[dim]) for dim, (n, splits) in lengths.items() if splits}
    return spliced_along(rule, x.shape, sizes, aligned, tuple(dropped))


def _slice_rows(call: Call) -> Rearrangement:
    x, gone = call.tensor(0), call.attrs.get("decrease_axis", ())
    bounds = [call.ints(at) for at in range(1, len(call.operands))]
    steps = []
    for dim, cut in _slices(x.ndim, bounds, call.attrs["axes"], gone).items():
        if x.shape[dim] != DYNAMIC:  # or else it is taken whole
            rows = range(*cut.indices(x.shape[dim]))
            steps.append(Rows(dim, len(rows), [Run(0, rows.start, 0, len(rows), rows.step)]))
    return Rearrangement(steps, dropped=tuple(sorted(axis_of(axis, x.ndim) for axis in gone)))


for _name, _bounds in (("slice", "x1 x2"), ("strided_slice", "x1 x2 x3")):
    define(_name, _slice, _slice_rule, fold=fold_integers)
    define(f"{_name}_grad", _slice_grad, spliced_gradient_rule(_slice_rule, f"x0 g0 {_bounds}"))
    expand_by_splices(_name, _slice_rows)

Margins = Sequence[tuple[int, int]]
_PAD_MODES: Mapping[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _pairs(paddings: Sequence[int]) -> Margins:
    return list(zip(paddings[::2], paddings[1::2], strict=True))


def _margins_3d(paddings: Sequence[int], data_format: str) -> Margins:
    """Paddle lists the innermost dimension first."""
    spatial = _pairs(paddings)[::-1]
    return [(0, 0), (0, 0), *spatial] if data_format == "NCDHW" else [(0, 0), *spatial, (0, 0)]


def _check_margins(shape: Shape, margins: Margins, mode: str) -> None:
    for n, pair in zip(shape, margins, strict=True):
        if n != DYNAMIC and (n + sum(pair) < 0 or (mode == "reflect" and max(pair) >= max(n, 1))):
            raise ValueError(f"a dimension of {n} is too short for the {mode} padding {list(pair)}")


def padded(x: Array, margins: Margins, value: Any = 0, mode: str = "constant") -> Array:
    """`x` with a margin before and after each dimension. Negative ones crop, once the others are added."""
    _check_margins(x.shape, margins, mode)
    added = [(max(before, 0), max(after, 0)) for before, after in margins]
    if any(map(any, added)):
        if mode == "constant":
            x = np.pad(x, added, constant_values=np.asarray(value).astype(x.dtype))
        else:
            x = np.pad(x, added, _PAD_MODES[mode])
    kept = (slice(max(-before, 0), n + min(after, 0)) for n, (before, after) in zip(x.shape, margins))
    return x[tuple(kept)] if x.ndim else x


def _padding(call: Call, margins: Margins, fill: Any, mode: str = "constant") -> Rule:
    """`fill` is None where it is not known. A pending sum would multiply any but 0."""
    x = call.tensor(0)
    _check_margins(x.shape, margins, mode)
    dims = dims_of(x.shape, [dim for dim, pair in enumerate(margins) if any(pair)])
    result: Dims = tuple(
        dim if not any(pair) or n == DYNAMIC else n + sum(pair)
        for dim, n, pair in zip(dims, x.shape, margins, strict=True)
    )
    rule = Rule([dims], [result], linear=summing(x, {0}) if fill == 0 else ())
    sizes = {dim: n + sum(pair) for dim, (n, pair) in enumerate(zip(x.shape, margins)) if any(pair)}
    is_float = isinstance(fill, float) or (isinstance(fill, int) and float(fill) == fill)
    return spliced_along(rule, x.shape, sizes) if is_float else rule


def _margin_rows(shape: Shape, margins: Margins, fill: float, mode: str = "constant") -> Rearrangement:
    steps = []
    for dim, (n, (before, after)) in enumerate(zip(shape, margins)):
        if before or after:
            size, start, stop = n + before + after, max(before, 0), n + before + min(after, 0)
            runs = [Run(0, start - before, start, stop - start)]
            if mode != "constant":
                sources = padded(np.arange(n), [(before, after)], mode=mode)
                edges = (*range(min(start, size)), *range(max(stop, start), size))
                runs += [Run(0, int(sources[row]), row, 1) for row in edges]
            steps.append(Rows(dim, size, runs))
    return Rearrangement(steps, fill)


def _pad_fill(call: Call) -> Any:
    if len(call.operands) < 2 or call.operands[1] is None:
        return 0
    value = known(call, 1)
    return converted(value, call.tensor(1).dtype).item() if value and len(value) == 1 else None


def _pad_rule(call: Call) -> Rule:
    return _padding(call, _pairs(call.attrs["paddings"]), _pad_fill(call))


def _pad_rows(call: Call) -> Rearrangement:
    return _margin_rows(call.tensor(0).shape, _pairs(call.attrs["paddings"]), _pad_fill(call))


def _pad_grad(x: Array, dout: Array, *_: Array, paddings: Sequence[int]) -> Array:
    return padded(dout, _pairs([-n for n in paddings]))


def _pad3d(x: Array, paddings: Array, *, mode: str, pad_value: float, data_format: str) -> Array:
    return padded(x, _margins_3d(ints(paddings), data_format), pad_value, mode)


def _pad3d_grad(x: Array, dout: Array, paddings: Array, *, mode: str, data_format: str) -> Array:
    for axis, (n, pair) in enumerate(zip(x.shape, _margins_3d(ints(paddings), data_format))):
        if any(pair):
            # Each element goes back to where it came from; those of a constant margin to a spare row.
            sources, rows = padded(np.arange(n), [pair], n, mode), np.moveaxis(dout, axis, 0)
            total = np.zeros((n + 1, *rows.shape[1:]), dout.dtype)
            np.add.at(total, sources, rows)
            dout = np.moveaxis(total[:n], 0, axis)
    return dout


def _pad3d_rule(call: Call) -> Rule:
    if known(call, 1) is None:
        shape, spatial = call.tensor(0).shape, spatial_of(5, call.attrs["data_format"])
        padded_shape = tuple(DYNAMIC if dim in spatial else n for dim, n in enumerate(shape))
        return Rule([dims_of(shape, spatial)], [dims_of(padded_shape, spatial)])
    fill = call.attrs["pad_value"] if call.attrs["mode"] == "constant" else 0
    return _padding(call, _margins_3d(call.ints(1), call.attrs["data_format"]), fill, call.attrs["mode"])


def _pad3d_rows(call: Call) -> Rearrangement:
    margins = _margins_3d(call.ints(1), call.attrs["data_format"])
    return _margin_rows(call.tensor(0).shape, margins, call.attrs.get("pad_value", 0), call.attrs["mode"])


define("pad", lambda x, value, *, paddings: padded(x, _pairs(paddings), value.item()), _pad_rule)
define("pad_grad", _pad_grad, spliced_gradient_rule(_pad_rule, "x0 g0 x1"))
define("pad3d", _pad3d, _pad3d_rule)
define("pad3d_grad", _pad3d_grad, spliced_gradient_rule(_pad3d_rule, "x0 g0 x1"))
expand_by_splices("pad", _pad_rows)
expand_by_splices("pad3d", _pad3d_rows)

amend("concat_grad stack_grad slice_grad strided_slice_grad pad_grad", shape_only=(0,))
amend("concat slice split split_with_num stack strided_slice unbind unstack", moves_sizes=True)
amend("concat", joins=lambda call: call.ints(1)[0])
amend("stack", joins=lambda call: call.attrs["axis"])
amend("slice", domain=Domain(passes_on=True))
