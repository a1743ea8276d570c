"""The `prim` ops of arithmetic, shapes and rows, in ATen's terms."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distir.graph.nodes import ACCUMULATE, COLLECT, MICRO_BATCH
from distir.layout import Shape, chunk
from distir.planning.splice import Run
from distir.torch.kernels.table import KERNELS, Site, kernel
from distir.torch.schemas import torch_dtype

aten: Any = torch.ops.aten

_SAME_NAME = """
    add floor_divide remainder maximum minimum exp log log1p sqrt sin cos tanh floor trunc sign logical_and
    logical_not isnan isfinite matmul
"""
_RENAMED = """
    subtract=sub multiply=mul power=pow absolute=abs equal=eq not_equal=ne less=lt less_equal=le greater=gt
    greater_equal=ge select=where
"""
for _word in (_SAME_NAME + _RENAMED).split():
    KERNELS[f"prim.{_word.partition('=')[0]}"] = getattr(torch, _word.rpartition("=")[2])


def widened(x: Tensor) -> Tensor:
    """`x` in float32, unless its dtype is wider."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


@kernel("prim.divide")
def _divide(x: Tensor, y: Tensor, *, site: Site) -> Tensor:
    return (x / y).to(torch_dtype(site.result.dtype))


@kernel("prim.cast")
def _cast(x: Tensor, *, dtype: str) -> Tensor:
    return x.to(torch_dtype(dtype))


@kernel("prim.copy", "prim.whole_along")
def _same(x: Tensor) -> Tensor:
    return x


@kernel("prim.sum")
def _sum(x: Tensor, *, axes: Shape, keepdims: bool, site: Site) -> Tensor:
    return x.sum(axes, keepdims).to(torch_dtype(site.result.dtype))


def extreme(x: Tensor, largest: bool, site: Site) -> Tensor:
    """The result of a maximum or a minimum of no elements of `x`."""
    if x.is_floating_point():
        return filled(-math.inf if largest else math.inf, site)
    if x.dtype == torch.bool:
        return filled(not largest, site)
    return filled(torch.iinfo(x.dtype).min if largest else torch.iinfo(x.dtype).max, site)


@kernel("prim.max")
def _max(x: Tensor, *, axes: Shape, keepdims: bool, site: Site) -> Tensor:
    return x.amax(axes, keepdims) if x.numel() else extreme(x, True, site)


@kernel("prim.min")
def _min(x: Tensor, *, axes: Shape, keepdims: bool, site: Site) -> Tensor:
    return x.amin(axes, keepdims) if x.numel() else extreme(x, False, site)


@kernel("prim.top_k")
def _top_k(x: Tensor, *, k: int, axis: int, largest: bool) -> tuple[Tensor, ...]:
    """`torch.topk` does not say which of equal elements it takes."""
    return tuple(each.narrow(axis, 0, k) for each in x.sort(dim=axis, descending=largest, stable=True))


def filled(value: complex, site: Site) -> Tensor:
    """The first result, with one value everywhere."""
    return torch.full(site.result.shape, value, dtype=torch_dtype(site.result.dtype), device=site.device)


@kernel("prim.full", "prim.empty", "prim.zeros_like")
@kernel(
    "aten.empty.memory_format",
    "aten.empty_like",
    "aten.empty_strided",
    "aten.new_empty",
    "aten.new_empty_strided",
)
def _full(*_: Tensor, value: complex = 0, site: Site) -> Tensor:
    """Even an empty tensor is filled, so that replicas agree."""
    return filled(value, site)


@kernel("prim.constant")
def _constant(*, values: Sequence[complex], site: Site) -> Tensor:
    dtype = torch_dtype(site.result.dtype)
    return torch.tensor(values, dtype=dtype, device=site.device).reshape(site.result.shape)


@kernel("prim.iota")
def _iota(n: Tensor, *, site: Site) -> Tensor:
    return torch.arange(site.result.shape[0], device=site.device)


@kernel("prim.extent")
def _extent(x: Tensor, *, dim: int, site: Site) -> Tensor:
    return filled(x.shape[dim], site)


@kernel("prim.reshape", "prim.expand_dims", "prim.squeeze")
@kernel(
    "aten.view",
    "aten._unsafe_view",
    "aten.unsqueeze",
    "aten.squeeze",
    "aten.squeeze.dim",
    "aten.squeeze.dims",
)
def _reshape(x: Tensor, *, site: Site) -> Tensor:
    """A view needs the strides that it was traced with, and cannot infer a size of an empty shard."""
    return x.reshape(site.result.shape)


@kernel("aten.as_strided")
def _as_strided(x: Tensor, *, size: Shape, stride: Shape, storage_offset: int) -> Tensor:
    """The offset counts from the start of the memory, so `x` needs memory of its own."""
    return x.clone(memory_format=torch.contiguous_format).as_strided(size, stride, storage_offset)


@kernel("aten.as_strided_scatter")
def _as_strided_scatter(
    x: Tensor, part: Tensor, *, size: Shape, stride: Shape, storage_offset: int
) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format).as_strided_scatter(
        part, size, stride, storage_offset
    )


@kernel("prim.transpose")
def _transpose(x: Tensor, *, perm: Shape) -> Tensor:
    return x.permute(perm)


@kernel("prim.stack")
def _stack(parts: list[Tensor], *, axis: int) -> Tensor:
    return torch.stack(parts, axis)


@kernel("prim.concat")
def _concat(parts: list[Tensor], *, axis: int) -> Tensor:
    return torch.cat(parts, axis)


@kernel("prim.row")
def _row(x: Tensor, *, index: int) -> Tensor:
    return x[index]


@kernel("prim.repeat")
def _repeat(x: Tensor, *, repeats: int, axis: int, site: Site) -> Tensor:
    after = axis % x.ndim + 1
    return x.unsqueeze(after).expand(*x.shape[:after], repeats, *x.shape[after:]).reshape(site.result.shape)


@kernel("prim.broadcast_like")
def _broadcast_like(like: Tensor, x: Tensor) -> Tensor:
    return x.expand(like.shape)


@kernel("prim.lengthen")
def _lengthen(x: Tensor, like: Tensor, *, site: Site) -> Tensor:
    return _window(x, starts=(0,) * x.ndim, shape=site.result.shape)


@kernel("prim.power_sums")
def _power_sums(x: Tensor, *, axes: Shape, site: Site) -> Tensor:
    if not x.numel():
        return filled(0, site)
    n, x = math.prod(x.shape[dim] for dim in axes), widened(x)
    if site.device.type == "cpu":  # whose `var_mean` is not vectorized, and takes longer than these passes
        mean = x.mean(axes, keepdim=True)
        variance = (x - mean).pow_(2).mean(axes, keepdim=True)
    else:
        variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
    mean = mean.double()
    return torch.stack([mean, variance.double() + mean * mean]) * n


@kernel("prim.chunk")
def _chunk(x: Tensor, *, parts: Shape, dims: Shape, picks: Shape) -> Tensor:
    for count, dim, pick in zip(parts, dims, picks):
        x = _rows(x, dim, range(*chunk(0, x.shape[dim], count, pick)))
    return x


@kernel("prim.window")
def _window(
    x: Tensor, *, starts: Shape, shape: Shape, parts: Shape = (), dims: Shape = (), picks: Shape = ()
) -> Tensor:
    x, pads = _chunk(x, parts=parts, dims=dims, picks=picks), list[int]()
    for dim, (start, n) in enumerate(zip(starts, shape)):
        x = _rows(x, dim, range(x.shape[dim])[max(start, 0) : max(start + n, 0)])
        before = min(max(-start, 0), n)
        pads[:0] = before, n - before - x.shape[dim]
    if not any(pads):
        return x
    zero = -0.0 if x.is_floating_point() else 0
    return torch.constant_pad_nd(x, pads, zero) if x.numel() else x.new_full(shape, zero)


@kernel("prim.term")
def _term(
    x: Tensor,
    *,
    keep: bool,
    identity: int,
    scale: Shape = (1, 1),
    starts: Shape = (),
    shape: Shape = (),
    site: Site,
) -> Tensor:
    if not keep:
        return filled(identity or (-0.0 if x.is_floating_point() else 0), site)
    if scale[0] != scale[1]:
        x = (x * scale[0] / scale[1]).to(x.dtype)
    return _window(x, starts=starts, shape=shape) if shape else x


def _rows(x: Tensor, dim: int, rows: range) -> Tensor:
    if rows == range(x.shape[dim]):
        return x
    if len(rows) > 1 and rows.step < 0:
        return _rows(x, dim, rows[::-1]).flip(dim)
    sliced: Tensor = aten.slice.Tensor(x, dim, *((rows[0], rows[-1] + 1, abs(rows.step)) if rows else (0, 0)))
    return sliced


@kernel("prim.splice")
def _splice(
    operands: list[Tensor], *, dim: int, size: int, runs: Sequence[Shape], fill: float = 0.0, site: Site
) -> Tensor:
    each = sorted((Run(*fields) for fields in runs), key=lambda run: run.target)
    parts = [(run.targets, _rows(operands[run.operand], dim, run.sources)) for run in each if run.rows]
    pieces, end = list[Tensor](), 0
    for rows, part in [*parts, (range(size, size), None)]:
        if rows.start < end or (len(rows) > 1 and rows.step != 1):
            return _scattered(parts, dim, fill, site)
        if gap := rows.start - end:
            shape = site.result.shape
            pieces.append(operands[0].new_full((*shape[:dim], gap, *shape[dim + 1 :]), fill))
        pieces += [] if part is None else [part]
        end = rows.start + len(rows)
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)


def _scattered(parts: Sequence[tuple[range, Tensor]], dim: int, fill: float, site: Site) -> Tensor:
    """Parts that interleave or overlap."""
    rows = torch.tensor([row for rows, _ in parts for row in rows], device=site.device)
    start = filled(fill, site).index_fill(dim, rows, 0) if fill else filled(0, site)
    return start.index_add(dim, rows, torch.cat([part for _, part in parts], dim))


def _by_rows(x: Tensor, dim: int, rows: int) -> Tensor:
    return x.reshape(*x.shape[:dim], rows, x.shape[dim] // rows, *x.shape[dim + 1 :])


@kernel(MICRO_BATCH)
def _micro_batch(x: Tensor, *, dim: int, rows: int, of: int, first: int, site: Site) -> Tensor:
    return _rows(_by_rows(x, dim, rows), dim, range(first, rows, of)).reshape(site.result.shape)


@kernel(COLLECT)
def _collect(
    x: Tensor, so_far: Tensor | None = None,
    *, dim: int, rows: int, of: int, first: int, in_place: bool = False, site: Site,
) -> Tensor:  # fmt: skip
    whole = filled(0, site) if so_far is None else so_far if in_place else so_far.clone()
    own = torch.arange(first, rows, of, device=site.device)
    return _by_rows(whole, dim, rows).index_copy_(dim, own, _by_rows(x, dim, len(own))).reshape(whole.shape)


_REDUCERS: dict[str, Any] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum, "prod": torch.mul}


@kernel(ACCUMULATE)
def _accumulate(
    x: Tensor, so_far: Tensor | None = None, *, reduce: str, in_place: bool = False, site: Site
) -> Tensor:
    if so_far is None:  # a copy, since the next trip overwrites it
        return x.to(torch_dtype(site.result.dtype)).clone(memory_format=torch.contiguous_format)
    total: Tensor = so_far.add_(x) if in_place and reduce == "sum" else _REDUCERS[reduce](so_far, x)
    return total
