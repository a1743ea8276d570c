"""Ops that address a tensor's memory, said on its elements. A rank's tensors have strides of their own.

Autograd uses them for the gradient of a write to a view, which is nearly always a box of the tensor.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from distir.errors import CompileError
from distir.graph.nodes import Value
from distir.layout import Shape


class Writer(Protocol):
    """What appends nodes."""

    def op(self, name: str, operands: Sequence[Value], shape: Sequence[int], /, **attrs: Any) -> Value: ...


class _Box(NamedTuple):
    """Rows of each dimension of a tensor, and the order in which a view has those that it keeps."""

    rows: list[range]
    order: list[int]


def _box(base: torch.Tensor, size: Shape, stride: Shape, offset: int) -> _Box | None:
    """The box that a view addresses, if it is one."""
    dims = sorted((dim for dim, n in enumerate(base.shape) if n != 1), key=base.stride, reverse=True)
    if 0 in size or not all(map(base.stride, dims)):
        return None
    rows, order = [range(1)] * base.ndim, list[int]()
    for dim in dims:
        start, offset = divmod(offset, base.stride(dim))
        rows[dim] = range(start, start + 1)
    for n, step in ((n, step) for n, step in zip(size, stride) if n != 1):
        dim = next((dim for dim in dims if base.stride(dim) <= step), -1)
        if dim < 0 or dim in order or step % base.stride(dim):
            return None
        every = step // base.stride(dim)
        rows[dim] = range(rows[dim].start, rows[dim].start + (n - 1) * every + 1, every)
        order.append(dim)
    fits = offset == 0 and all(each.start >= 0 and each.stop <= n for each, n in zip(rows, base.shape))
    return _Box(rows, order + [dim for dim in range(base.ndim) if dim not in order]) if fits else None


def _permuted(w: Writer, x: Value, order: Sequence[int]) -> Value:
    shape, moved = tuple(x.shape[dim] for dim in order), [dim for dim in order if x.shape[dim] != 1]
    if moved == sorted(moved):
        return _reshaped(w, x, shape)
    return w.op("aten.permute", [x], shape, dims=tuple(order))


def _unpermuted(w: Writer, x: Value, shape: Sequence[int], order: Sequence[int]) -> Value:
    """A tensor of `shape`, from one that has its elements with the dimensions in `order`."""
    x = _reshaped(w, x, tuple(shape[dim] for dim in order))
    return _permuted(w, x, sorted(range(len(order)), key=order.__getitem__))


def _reshaped(w: Writer, x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else w.op("aten.view", [x], shape, size=shape)


def _bounds(dim: int, rows: range) -> dict[str, int]:
    return {"dim": dim, "start": rows.start, "end": rows.stop, "step": rows.step}


def _sliced(w: Writer, x: Value, dim: int, rows: range) -> Value:
    shape = (*x.shape[:dim], len(rows), *x.shape[dim + 1 :])
    return x if shape == x.shape else w.op("aten.slice.Tensor", [x], shape, **_bounds(dim, rows))


def _written(w: Writer, x: Value, part: Value, rows: Sequence[range], dim: int = 0) -> Value:
    if x.shape == part.shape:
        return part
    inner = _written(w, outer := _sliced(w, x, dim, rows[dim]), part, rows, dim + 1)
    return inner if outer is x else w.op("aten.slice_scatter", [x, inner], x.shape, **_bounds(dim, rows[dim]))


def _memory_order(stride: Sequence[int]) -> list[int]:
    return sorted(range(len(stride)), key=lambda dim: -stride[dim])


def _is_dense(size: Sequence[int], stride: Sequence[int]) -> bool:
    """Whether a view has each element of a stretch of memory once."""
    dims = [dim for dim in _memory_order(stride) if size[dim] != 1]
    return all(
        stride[dim] == math.prod(size[inner] for inner in dims[at + 1 :]) for at, dim in enumerate(dims)
    )


def _is_all(base: torch.Tensor, size: Shape, stride: Shape, offset: int) -> bool:
    """Whether a view is all of `base`, in another shape. It must lie within `base`."""
    last = offset + sum((n - 1) * step for n, step in zip(size, stride))
    if not _is_dense(base.shape, base.stride()) or offset < 0 or last >= base.numel():
        raise CompileError("as_strided reaches memory that is not its operand's")
    return math.prod(size) == base.numel() and _is_dense(size, stride)


def _offset(base: torch.Tensor, storage_offset: int | None) -> int:
    return 0 if storage_offset is None else storage_offset - int(base.storage_offset())


def _as_strided(
    w: Writer, base: torch.Tensor, x: Value, *, size: Shape, stride: Shape, storage_offset: int | None = None
) -> Value:
    offset = _offset(base, storage_offset)
    if box := _box(base, size, stride, offset):
        for dim, rows in enumerate(box.rows):
            x = _sliced(w, x, dim, rows)
        return _reshaped(w, _permuted(w, x, box.order), size)
    x = _permuted(w, x, _memory_order(base.stride()))
    if _is_all(base, size, stride, offset):
        return _unpermuted(w, x, size, _memory_order(stride))
    return w.op("aten.as_strided", [x], size, size=size, stride=stride, storage_offset=offset)


def _as_strided_scatter(
    w: Writer, base: torch.Tensor, x: Value, part: Value,
    *, size: Shape, stride: Shape, storage_offset: int | None = None,
) -> Value:  # fmt: skip
    offset = _offset(base, storage_offset)
    if box := _box(base, size, stride, offset):
        return _written(w, x, _unpermuted(w, part, list(map(len, box.rows)), box.order), box.rows)
    order = _memory_order(base.stride())
    if _is_all(base, size, stride, offset):
        return _unpermuted(w, _permuted(w, part, _memory_order(stride)), x.shape, order)
    dense, view = _permuted(w, x, order), {"size": size, "stride": stride, "storage_offset": offset}
    return _unpermuted(w, w.op("aten.as_strided_scatter", [dense, part], dense.shape, **view), x.shape, order)


STRIDED: dict[str, Callable[..., Value]] = {
    "aten.as_strided": _as_strided,
    "aten.as_strided_scatter": _as_strided_scatter,
}
"""Each takes a writer, the first operand's fake tensor, the operands and the attributes."""
