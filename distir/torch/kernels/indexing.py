"""The `prim` ops that read and write by index, on a shard of the indexed dimensions."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distir.layout import Shape
from distir.ops.prim.gather import ALONG, POINTS
from distir.torch.kernels.prim import aten, filled
from distir.torch.kernels.table import Site, kernel

_REDUCTIONS = {"add": "sum", "mul": "prod", "multiply": "prod"}


class _Rows(NamedTuple):
    """An index as row numbers in the tensor seen as `folded`: before, among and after the indexed dims."""

    folded: tuple[int, int, int]
    picked: Shape
    rows: Tensor
    away: Tensor
    """Where the index addresses nothing that is here. The row is then any that exists."""
    roomy: range
    """The dimensions of `picked` along which there may be more updates than are used."""

    def gathered(self, updates: Tensor) -> Tensor:
        """The updates, folded as the tensor is."""
        used = [slice(n if dim in self.roomy else None) for dim, n in enumerate(self.picked)]
        updates = updates[(..., *used[max(len(used) - updates.ndim, 0) :])]
        updates = updates.reshape(updates.shape[max(updates.ndim - len(self.picked), 0) :])
        return updates.expand(self.picked).reshape(self.folded[0], len(self.rows), self.folded[2])


def _rows(
    shape: Shape, index: Any, places: Sequence[Tensor], extents: Sequence[Tensor],
    mode: str, axis: int, ignored: Shape, from_end: bool, site: Site,
) -> _Rows:  # fmt: skip
    given = torch.broadcast_tensors(*index) if isinstance(index, list) else [index]
    given = index.unbind(-1) if mode == POINTS and not isinstance(index, list) else given
    start = 0 if mode == POINTS else axis % len(shape)
    stop, own = start + len(given), tuple(given[0].shape)
    coordinates, away = [], None
    for wanted, place, extent in zip(given, places, extents):
        wanted = wanted.long()
        skipped = [wanted == each for each in ignored]
        wanted = torch.where(wanted < 0, wanted + extent, wanted) if from_end else wanted
        is_valid = (wanted >= 0) & (wanted < extent)
        aten._assert_async.msg(_any([is_valid, *skipped]).all(), "an index is out of range")
        offsets = wanted - place[0]
        coordinates.append(offsets.clamp(0, len(place) - 1))
        away = _any([offsets != coordinates[-1], *skipped, *([] if away is None else [away])])
    if mode == ALONG:
        lines = [
            torch.arange(n, device=site.device).reshape(-1, *[1] * (len(own) - dim - 1))
            for dim, n in enumerate(own)
        ]
        coordinates, start, stop = [*lines[:start], *coordinates, *lines[stop:]], 0, len(shape)
    before, among, after = shape[:start], shape[start:stop], shape[stop:]
    rows = coordinates[0]
    for line, n in zip(coordinates[1:], among[1:]):
        rows = rows * n + line
    assert away is not None
    folded, count = (math.prod(before), math.prod(among), math.prod(after)), math.prod(own)
    roomy = range(0) if mode == POINTS else range(len(before), len(before) + len(own))
    return _Rows(folded, (*before, *own, *after), rows.reshape(count), away.reshape(count, 1), roomy)


def _any(masks: Sequence[Tensor]) -> Tensor:
    return masks[0] if len(masks) == 1 else masks[0] | _any(masks[1:])


@kernel("prim.take")
def _take(
    x: Tensor, index: Any, places: list[Tensor], extents: list[Tensor],
    *, mode: str, axis: int, ignored: Shape, from_end: bool = True, site: Site,
) -> Tensor:  # fmt: skip
    if not x.numel():
        return filled(0, site)
    where = _rows(x.shape, index, places, extents, mode, axis, ignored, from_end, site)
    found = x.reshape(where.folded).index_select(1, where.rows)
    return found.masked_fill(where.away, 0).reshape(where.picked)


@kernel("prim.put")
def _put(
    x: Tensor, index: Any, updates: Tensor, places: list[Tensor], extents: list[Tensor],
    *, mode: str, axis: int, ignored: Shape, reduce: str, include_self: bool, site: Site,
) -> Tensor:  # fmt: skip
    where = _rows(x.shape, index, places, extents, mode, axis, ignored, True, site)
    (before, among, after), updates = where.folded, where.gathered(updates.to(x.dtype))
    # What belongs to other ranks goes to a spare row.
    rows = where.rows.masked_fill(where.away.reshape(-1), among)
    spared = torch.cat([x.reshape(where.folded), x.new_zeros(before, 1, after)], 1)
    if reduce == "assign":
        spared = spared.index_copy(1, rows, updates)
    else:
        spread, reduce = rows.reshape(-1, 1).expand(updates.shape), _REDUCTIONS.get(reduce, reduce)
        spared = spared.scatter_reduce(1, spread, updates, reduce, include_self=include_self)
    return spared[:, :among].reshape(x.shape)


@kernel("prim.spread")
def _spread(
    like: Tensor, index: Any, updates: Tensor, places: list[Tensor], extents: list[Tensor],
    *, mode: str, axis: int, ignored: Shape, site: Site,
) -> Tensor:  # fmt: skip
    where = _rows(like.shape, index, places, extents, mode, axis, ignored, True, site)
    updates = where.gathered(updates).masked_fill(where.away, 0)
    zeros = torch.zeros(where.folded, dtype=updates.dtype, device=site.device)
    return zeros.index_add_(1, where.rows, updates).reshape(like.shape)
