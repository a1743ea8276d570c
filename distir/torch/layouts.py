"""Between distir's layouts and DTensor's placements, and the shards that they give a rank."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor

from distir.errors import LayoutError, RunError
from distir.layout import Layout, Mesh, Replicate, Shard
from distir.layout import Tensor as Type
from distir.torch import internals, schemas
from distir.torch.team import Team


def own_placements(given: Any) -> Any:
    """A layout in any of distir's forms. It may be given as torch's placements too."""
    if not isinstance(given, list | tuple) or not any(isinstance(each, dtensor.Placement) for each in given):
        return given
    if odd := [each for each in given if type(each) not in (dtensor.Shard, dtensor.Replicate)]:
        raise LayoutError(f"a placement must be Shard or Replicate, not {odd[0]!r}")
    return [Shard(each.dim) if each.is_shard() else Replicate() for each in given]


def home_of(layout: Layout, mesh: Mesh, shape: Sequence[int] = ()) -> Layout:
    """The nearest layout that a DTensor on `mesh` can have: in mesh order, and with nothing pending.

    A stage is a part of the mesh's first axis. A tensor of one stage, if its `shape` is given, is split along
    all of that axis, so that no stage holds much of another's weights.
    """
    dims = [tuple(sorted(axes)) for axes in layout.dims]
    if shape and layout.mesh != mesh and not any(0 in axes for axes in dims):
        roomiest = min(range(len(shape)), key=lambda dim: (bool(dims[dim]), -shape[dim]))
        dims[roomiest] = (0, *dims[roomiest])
    return Layout(mesh, tuple(dims))


class Home:
    """How a tensor of some type lies outside the rank's graphs, as a DTensor or whole."""

    def __init__(self, name: str, tensor: Type, layout: Layout, team: Team) -> None:
        self.name, self.layout, self._team = name, layout, team
        self.placements = tuple(
            dtensor.Shard(each.dim) if isinstance(each, Shard) else dtensor.Replicate()
            for each in layout.placements
        )
        with internals.without_modes():
            self._spec = internals.spec_of(team.device_mesh, self.placements, schemas.placeholder(tensor))
        self.box = tuple(slice(*span) for span in layout.box(tensor.shape, team.rank))
        self.shape = layout.local_shape(tensor.shape, team.rank)
        self._is_whole = layout.essential.is_replicated

    def shard(self, tensor: Tensor) -> Tensor:
        """This rank's part of a DTensor or of a whole tensor."""
        if not isinstance(tensor, DTensor):
            part = tensor if self._is_whole else tensor[self.box]
            return part if part.device == self._team.device or part.is_meta else part.to(self._team.device)
        if tensor.device_mesh is not self._team.device_mesh and tensor.device_mesh != self._team.device_mesh:
            raise RunError(f"{self.name} is a DTensor on another mesh than the model's")
        if tensor.placements != self.placements:
            tensor = tensor.redistribute(placements=self.placements)
        if (part := internals.local(tensor)).shape != self.shape:
            raise RunError(
                f"rank {self._team.rank} holds {list(part.shape)} of {self.name}, not {list(self.shape)}: "
                "give DTensor.from_local the shape and stride of an uneven tensor"
            )
        return part

    def distributed(self, shard: Tensor) -> DTensor:
        """The DTensor of which this is the rank's part."""
        return internals.distributed(shard, self._spec)

    def result(self, shard: Tensor) -> Tensor:
        """A plain tensor if the shard is all of it, and else a DTensor."""
        return shard if self._is_whole else self.distributed(shard)

    def like(self, shard: Tensor, placements: Sequence[dtensor.Placement] | None) -> Tensor:
        """A DTensor with these placements or, with none, the whole tensor."""
        if placements is None:
            return shard if self._is_whole else self.distributed(shard).full_tensor()
        tensor = self.distributed(shard)
        if placements == self.placements:
            return tensor
        return tensor.redistribute(
            placements=[dtensor.Replicate() if p.is_partial() else p for p in placements]
        )

    def scattered(self, whole: Tensor, is_meta: bool) -> DTensor:
        """The first rank's tensor as a DTensor with memory of its own, unless that rank's `is_meta`."""
        dense, whole = torch.contiguous_format, whole.detach()
        if isinstance(whole, DTensor):
            return self.distributed(self.shard(whole).clone(memory_format=dense))
        if is_meta:
            return self.distributed(whole.new_empty(self.shape, device="meta"))
        copy = whole.new_empty(whole.shape, device=self._team.device)
        self._team.broadcast((copy.copy_(whole) if self._team.leads else copy).view(-1).view(torch.uint8))
        return self.distributed(copy if self._is_whole else copy[self.box].clone(memory_format=dense))
