"""The ranks of a device mesh: their process groups, and how they come to agree."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from distir import errors
from distir.errors import CompileError, DistirError, LayoutError, Location
from distir.layout import Mesh
from distir.torch import internals

T = TypeVar("T")


class Team:
    """This rank among those of a mesh. All of them must call the same methods in the same order."""

    def __init__(self, device_mesh: DeviceMesh) -> None:
        if not isinstance(device_mesh, DeviceMesh):
            raise LayoutError(f"expected a torch DeviceMesh, not a {type(device_mesh).__name__}")
        with internals.without_modes():
            self.mesh = Mesh(device_mesh.mesh.tolist(), device_mesh.mesh_dim_names)
        self.device_mesh, self.rank, ids = device_mesh, dist.get_rank(), self.mesh.ids
        if list(ids) != sorted(ids):
            raise LayoutError(
                f"the mesh's ranks must ascend, or torch would permute a DTensor's shards: not {list(ids)}"
            )
        if self.rank not in self.mesh:
            raise LayoutError(f"rank {self.rank} is not on the mesh, whose ranks are {list(ids)}")
        kind = device_mesh.device_type
        self.device = torch.device(kind)
        if kind != "cpu":
            self.device = torch.device(kind, torch.get_device_module(kind).current_device())
        self._is_world = len(ids) == dist.get_world_size()
        self.is_alone = len(ids) == 1 or dist.get_backend() == "fake"
        """Whether no other rank answers: the fake process group plays one rank of many."""
        self._groups: dict[tuple[int, ...], Any] = {}
        for axis in range(self.mesh.ndim):
            self._groups |= dict.fromkeys(map(tuple, self.mesh.groups([axis]).tolist()))
            self._groups[self.mesh.group(self.rank, [axis])] = device_mesh.get_group(axis)
        self._groups[()] = dist.group.WORLD
        if self._is_world:
            self._groups.setdefault(ids, dist.group.WORLD)
        self._create([ids])

    @property
    def leads(self) -> bool:
        """Whether this is the rank that plans."""
        return self.is_alone or self.rank == self.mesh.ids[0]

    def group_name(self, ranks: Sequence[int]) -> str:
        """The name of a process group that has been made. That of no ranks is the default one."""
        return str(self._groups[tuple(ranks)].group_name)

    def make_groups(self, wanted: Iterable[tuple[int, ...]]) -> None:
        """Make the process groups that any rank wants."""
        each = self.gathered(json.dumps([group for group in wanted if group not in self._groups]))
        self._create({tuple(group) for text in each for group in json.loads(text)})

    def _create(self, groups: Iterable[tuple[int, ...]]) -> None:
        for group in sorted(set(groups) - self._groups.keys()):
            self._groups[group] = dist.new_group(list(group), use_local_synchronization=not self._is_world)

    def together(self, work: Callable[[], T], digest: Callable[[T], str] = lambda _: "") -> T:
        """The result of `work`. If it fails on any rank, or the ranks' digests differ, all raise an error."""
        failure: Exception | None = None
        try:
            said: dict[str, Any] = {"digest": digest(result := work())}
        except DistirError as error:
            kind = next(each.__name__ for each in type(error).__mro__ if each.__module__ == errors.__name__)
            failure, said = error, {"kind": kind, "cause": error.cause, "at": error.location}
        except Exception as error:
            failure = error
            said = {"kind": "RunError", "cause": f"{type(error).__name__}: {error}", "at": None}
        heard = dict(zip(self.mesh.ids, map(json.loads, self.gathered(json.dumps(said)))))
        if failure:
            raise failure
        for rank, each in heard.items():
            if "kind" in each:
                cause = each["cause"] if rank == self.mesh.ids[0] else f"rank {rank}: {each['cause']}"
                raise getattr(errors, each["kind"])(cause, each["at"] and Location(*each["at"]))
        first, *_ = heard.values()
        if others := [rank for rank, each in heard.items() if each != first]:
            raise CompileError(
                f"rank {others[0]} differs from rank {self.mesh.ids[0]} in its model, its mode or the "
                "shapes of its arguments. Pass whole tensors, the same on every rank, or DTensors"
            )
        return result

    def from_first(self, text: str) -> str:
        """The first rank's text."""
        if self.is_alone:
            return text
        with internals.without_modes():
            size = self.broadcast(torch.tensor(len(data := text.encode())))
            return _decoded(self.broadcast(_encoded(data if self.leads else b"", int(size))))

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """The first rank's tensor, on the mesh's device. It may overwrite this rank's."""
        tensor = tensor.to(self.device)
        if not self.is_alone:
            dist.broadcast(tensor, self.mesh.ids[0], self._groups[self.mesh.ids])
        return tensor

    def gathered(self, text: str) -> list[str]:
        """Every rank's JSON text, with spaces after it."""
        if self.is_alone:
            return [text]
        group, data = self._groups[self.mesh.ids], text.encode()
        with internals.without_modes():
            dist.all_reduce(size := torch.tensor(len(data), device=self.device), dist.ReduceOp.MAX, group)
            own = _encoded(data, int(size)).to(self.device)
            dist.all_gather(each := [torch.empty_like(own) for _ in self.mesh.ids], own, group)
            return list(map(_decoded, each))


def _encoded(data: bytes, size: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(data.ljust(size)), dtype=torch.uint8)


def _decoded(data: torch.Tensor) -> str:
    return data.cpu().numpy().tobytes().decode()
