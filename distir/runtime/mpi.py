"""The MPI backend: one process a rank, with its requests answered as `mpi_wire.py` says."""

import ctypes
import json
import os
import signal
import sys
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NoReturn, TypeVar

import numpy as np
from mpi4py import MPI
from threadpoolctl import ThreadpoolController

from distir.dtypes import Array, dtype_named
from distir.errors import DistirError, Location, RunError
from distir.layout import DYNAMIC
from distir.runtime.collectives import NOTHING, Request, share_shapes
from distir.runtime.comm_ops import Asked
from distir.runtime.manifest import Port
from distir.runtime.memory import Need, require_memory
from distir.runtime.mpi_wire import FAILED, Blocking, Overlapping, spanned
from distir.runtime.packing import Spans, bytes_of, parted
from distir.runtime.rendezvous import on_rank
from distir.runtime.shards import assemble, first_replicas
from distir.runtime.verify import PAIRWISE, CommSite, verify_comm_sites

R = TypeVar("R")

_GRACE_SECONDS = 0.25
"""How long a failed rank listens for others that failed with it, and then lets its message drain."""
_STRAGGLER_SECONDS = 5.0
"""How long it waits for another rank to end the job before it does so itself."""
_MALLOC_OPTIONS = {"MALLOC_TRIM_THRESHOLD_": (-1, -1), "MALLOC_MMAP_THRESHOLD_": (-3, 32 << 20)}
"""By the variable that also sets it, the number of an option of glibc's `mallopt`, and its greatest value."""


@cache
def _keep_freed_memory() -> None:
    """Have glibc keep what a run frees for the next, which would otherwise fault every page in again."""
    is_tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or os.environ.keys() & _MALLOC_OPTIONS
    if not is_tuned and hasattr(library := ctypes.CDLL(None), "gnu_get_libc_version"):
        for option, value in _MALLOC_OPTIONS.values():
            library.mallopt(option, value)


def _explained(error: BaseException) -> DistirError:
    if isinstance(error, DistirError):
        return error
    if isinstance(error, OSError) and error.filename:
        return RunError(f"{error.filename}: {error.strerror}")
    return RunError("out of memory" if isinstance(error, MemoryError) else f"{type(error).__name__}: {error}")


def _location(fields: Any) -> Location | None:
    return Location(*fields) if fields else None


class Job:
    """This process's part in an MPI job. Process i hosts the program's i-th rank."""

    def __init__(self) -> None:
        self._world = MPI.COMM_WORLD.Dup()  # the caller's own messages cannot be taken for ours
        self._groups: dict[tuple[int, ...], MPI.Intracomm] = {}
        self._ranks: tuple[int, ...] = ()
        self._processes: dict[int, int] = {}
        self._transport: Blocking | Overlapping = Blocking(self._channel)
        self._faults = np.empty(2, np.int64)
        self._agreed: DistirError | None = None
        """The last error that every process raised."""
        self._rank, self._size = self._world.rank, self._world.size
        self.leads, self.ends_on_fault = self._world.rank == 0, self._size > 1
        _keep_freed_memory()
        machine = self._world.Split_type(MPI.COMM_TYPE_SHARED)
        assert isinstance(machine, MPI.Intracomm)
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
        rivals = machine.Split(min(cores))  # ranks that the launcher bound to other cores are no rivals
        self._neighbours, share = machine.size, max(1, len(cores) // rivals.size)
        rivals.Free()
        machine.Free()
        pools = ThreadpoolController()
        self._limits = pools.limit(limits={p["prefix"]: min(p["num_threads"], share) for p in pools.info()})

    @contextmanager
    def together(self) -> Iterator[None]:
        self._require_open()
        fault, world = None, self._world
        try:
            yield
        except Exception as error:
            fault = error
        except KeyboardInterrupt as interrupt:
            self.abandon(interrupt)
        self._faults[0] = world.size if fault is None else world.rank
        world.Allreduce(self._faults[:1], self._faults[1:], MPI.MIN)
        if (first := int(self._faults[1])) < world.size:
            told = _explained(fault) if fault else None
            cause, location = self._share(told and (told.cause, told.location), None)[first]
            self._agreed = told if first == world.rank else RunError(cause, _location(location))
            assert self._agreed
            raise self._agreed from (None if self._agreed is fault else fault)

    def _require_open(self) -> None:
        if self._world == MPI.COMM_NULL:
            raise RunError("the session is closed")

    def _share(self, document: Any, root: int | None) -> list[Any]:
        """Each process's document, as JSON, on `root` or else on all."""
        data, counts = json.dumps(document).encode(), np.empty(self._size, np.int64)
        self._world.Allgather(np.array(len(data), np.int64), counts)
        spans = Spans.consecutive(counts.tolist())
        if root not in (None, self._world.rank):
            self._world.Gatherv([data, MPI.BYTE], None, root or 0)
            return []
        buffer = np.empty(spans.size, np.uint8)
        if root is None:
            self._world.Allgatherv([data, MPI.BYTE], spanned(buffer, spans))
        else:
            self._world.Gatherv([data, MPI.BYTE], spanned(buffer, spans), root)
        return [json.loads(buffer[spans.of(process)].tobytes()) for process in range(len(counts))]

    def host(self, ranks: Sequence[int]) -> Sequence[int]:
        if len(ranks) != self._size:
            raise RunError(
                f"the program needs one process for each rank, {len(ranks)} in all, but the job has "
                f"{self._size}: start it with `mpiexec -n {len(ranks)}`"
            )
        self._ranks, self._rank = tuple(ranks), ranks[self._world.rank]
        self._processes = {rank: process for process, rank in enumerate(ranks)}
        return [self._rank]

    def connect(self, comm_sites: Mapping[int, Sequence[CommSite]]) -> None:
        own = comm_sites[self._rank]
        # A location is sent without the text of its line, which may be long.
        brief = [(group, terms, where and where[:3], *rest) for group, terms, where, *rest in own]
        documents = self._share(brief, root=0)
        with self.together():
            verify_comm_sites(
                {
                    rank: [
                        CommSite(tuple(group), terms, _location(where), *rest)
                        for group, terms, where, *rest in document
                    ]
                    for rank, document in zip(self._ranks, documents)
                }
            )
        # Making a group involves only its members. Since all go in sorted order, none can wait in a ring.
        everyone = self._world.Get_group()
        for group in sorted(
            {site.group for site in own if not site.terms.startswith(PAIRWISE)} - {self._ranks}
        ):
            members = everyone.Incl([self._processes[rank] for rank in group])
            self._groups[group] = self._world.Create_group(members)
            members.Free()
        everyone.Free()
        self._groups[self._ranks] = self._world
        overlaps = any(self._share(any(site.is_async for site in own), None))
        self._transport = (Overlapping if overlaps else Blocking)(self._channel)

    def _channel(self, request: Request) -> tuple[MPI.Intracomm, Sequence[int]]:
        """The communicator for a request, and the place of each member in it."""
        if request.kind == "send":
            return self._world, [self._processes[rank] for rank in request.group]
        return self._groups[request.group], range(len(request.group))

    def reserve(self, needs: Iterable[Need], shared: int) -> None:
        (need,) = needs
        require_memory(need.peak + need.inputs, self._neighbours)

    def run(self, ranks: Mapping[int, Generator[Asked, Any, R]]) -> dict[int, R]:
        return {self._rank: self._drive(ranks[self._rank])}

    def _drive(self, talk: Generator[Asked, Any, R]) -> R:
        try:
            return self._transport.drive(talk)
        except BaseException as error:
            self.abandon(error)
            raise

    def abandon(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._end(128 + signal.SIGINT)
        if self.ends_on_fault and error is not self._agreed and self._world != MPI.COMM_NULL:
            self._abort(on_rank(_explained(error), self._rank))

    def gather(self, name: str, port: Port, pieces: Mapping[int, Array], everywhere: bool) -> Array | None:
        self._require_open()
        takers = self._ranks if everywhere else self._ranks[:1]
        if port.layout.is_replicated and all(rank in port.layout.mesh for rank in takers):
            return pieces[self._rank] if self._rank in takers else None
        return self._drive(self._gathering(name, port, pieces.get(self._rank), takers))

    def _gathering(
        self, name: str, port: Port, piece: Array | None, takers: Sequence[int]
    ) -> Generator[Request, Array, Array | None]:
        (tensor, layout), ranks, me = port, self._ranks, self._rank
        givers, dtype = set(first_replicas(layout)), dtype_named(tensor.dtype)
        if DYNAMIC in tensor.shape:
            (shapes,) = yield from share_shapes(ranks, [tensor.shape if piece is None else piece.shape])
        else:
            shapes = {rank: layout.local_shape(tensor.shape, rank) for rank in givers}
        data = bytes_of(piece) if piece is not None and me in givers else NOTHING
        others = givers - {me} if me in takers else set()
        sent = Spans(
            tuple(data.size * (r in takers and r != me) for r in ranks), (0,) * len(ranks), data.size
        )
        sizes = [int(np.prod(shapes[rank])) * dtype.itemsize if rank in others else 0 for rank in ranks]
        reply = yield Request("all_to_all", ranks, data, None, sent, Spans.consecutive(sizes))
        if me not in takers:
            return None
        senders = [rank for rank in ranks if rank in others]
        pieces = dict(zip(senders, parted(reply, [shapes[rank] for rank in senders], [dtype] * len(senders))))
        if piece is not None and me in givers:
            pieces[me] = piece
        return assemble(pieces, layout, f"the output {name!r}")

    def _abort(self, error: DistirError) -> NoReturn:
        """End the job while the other ranks may be blocked. Of those that fail, just one says why."""
        world = self._world
        speaks = not self._failed_among(range(world.size))
        if speaks:
            others = [process for process in range(world.size) if process != world.rank]
            notices = [world.Isend([NOTHING, MPI.BYTE], process, FAILED) for process in others]
            speaks = not self._failed_among(range(world.rank), _GRACE_SECONDS)
            MPI.Request.Testall(notices)
        if not speaks:
            self._failed_among((), _STRAGGLER_SECONDS)
        print(f"distir: error: {error}", file=sys.stderr, flush=True)
        time.sleep(_GRACE_SECONDS)
        self._end(1)

    def _failed_among(self, processes: Sequence[int], seconds: float = 0.01) -> bool:
        """Listen for a while, which also moves our own notices along."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._world.Iprobe(MPI.ANY_SOURCE, FAILED)
            time.sleep(0.002)
        return any(self._world.Iprobe(process, FAILED) for process in processes)

    def _end(self, status: int) -> NoReturn:
        with suppress(OSError):
            sys.stdout.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # MPI would add a message of its own
        MPI.COMM_WORLD.Abort(status)

    def close(self) -> None:
        if self._world != MPI.COMM_NULL and not MPI.Is_finalized():
            self._limits.restore_original_limits()
            for comm in self._groups.values():
                comm.free()
            self._world.free()
