"""The `comm` ops that `comm-legalize` leaves, as functional collectives. Each only starts; `wait` ends it."""

from typing import Any

import torch
from torch import Tensor

from distir.graph.nodes import WAIT
from distir.layout import Shape
from distir.torch.internals import collectives
from distir.torch.kernels.prim import aten
from distir.torch.kernels.table import Site, kernel
from distir.torch.schemas import torch_dtype

_REDUCTIONS = {"prod": "product"}


@kernel(WAIT)
def wait(*started: Tensor) -> Any:
    """The results of collectives, once they are there."""
    return tuple(map(collectives.wait_tensor, started))


def _buffer(site: Site) -> Tensor:
    return torch.empty(site.result.shape, dtype=torch_dtype(site.result.dtype), device=site.device)


@kernel("comm.all_reduce")
def _all_reduce(x: Tensor, *, group: Shape, reduce: str, site: Site) -> Any:
    return collectives.all_reduce(x, _REDUCTIONS.get(reduce, reduce), site.group_name(group))


@kernel("comm.all_gather")
def _all_gather(x: Tensor, *, group: Shape, site: Site) -> Any:
    return collectives.all_gather_into_tensor(aten.contiguous(x), len(group), site.group_name(group))


@kernel("comm.reduce_scatter")
def _reduce_scatter(x: Tensor, *, group: Shape, reduce: str, site: Site) -> Any:
    reduce = _REDUCTIONS.get(reduce, reduce)
    return collectives.reduce_scatter_tensor(aten.contiguous(x), reduce, len(group), site.group_name(group))


@kernel("comm.all_to_all_v")
def _all_to_all(x: Tensor, *, group: Shape, sent: Shape, received: Shape, site: Site) -> Any:
    return collectives.all_to_all_single(aten.contiguous(x), [*received], [*sent], site.group_name(group))


@kernel("comm.broadcast")
def _broadcast(x: Tensor | None = None, *, group: Shape, root: int, site: Site) -> Any:
    return collectives.broadcast(_buffer(site) if x is None else x, group.index(root), site.group_name(group))


@kernel("comm.send")
def _send(x: Tensor, *, peer: int, site: Site) -> Any:
    return collectives.isend(aten.contiguous(x), peer, 0, site.group_name(()))


@kernel("comm.recv")
def _recv(*, peer: int, site: Site) -> Any:
    return collectives.irecv(_buffer(site), peer, 0, site.group_name(()))
