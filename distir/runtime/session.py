"""`distir.run`, and `distir.Session` for a program that is run many times."""

import math
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from distir.errors import DistirError, RunError
from distir.graph.nodes import Block
from distir.runtime.collectives import Request
from distir.runtime.elements import Array
from distir.runtime.feeding import Source, checked, cut, dynamic_extent, listed
from distir.runtime.interpreter import Routine, Watch, quietly
from distir.runtime.manifest import Port
from distir.runtime.memory import Need, need_of, size_of
from distir.runtime.program import Program, Runnable, program_of
from distir.runtime.simulator import Simulator
from distir.runtime.verify import Meeting, meetings
from distir.support import paused_gc

R = TypeVar("R")
Shards = dict[int, dict[str, Array]]
"""For each rank that this process hosts, its pieces by name."""

BACKENDS = ("sim", "mpi")
KERNELS = ("numpy", "paddle")


class Backend(Protocol):
    """Hosts ranks, and answers their requests."""

    leads: bool
    """Whether this is the process that gets the outputs and reports errors."""

    def together(self) -> AbstractContextManager[None]:
        """Round work that does not communicate: if it fails in any process, all raise the same error."""

    def host(self, ranks: Sequence[int]) -> Sequence[int]:
        """Which of the program's ranks run in this process."""

    def connect(self, meetings: Mapping[int, Sequence[Meeting]]) -> None:
        """Verify the ranks' collectives against each other, and make their groups."""

    def reserve(self, needs: Iterable[Need], shared: int) -> None:
        """Refuse a run that cannot fit. `shared` is the size of the global inputs."""

    def run(self, ranks: Mapping[int, Generator[Request, Array, R]]) -> dict[int, R]: ...

    def gather(
        self, name: str, port: Port, pieces: Mapping[int, Array], everywhere: bool
    ) -> Array | None: ...

    def abandon(self, error: BaseException) -> None:
        """End the whole job, unless every process has this error: the others would wait for ever."""

    def close(self) -> None: ...


def open_backend(name: str) -> Backend:
    if name not in BACKENDS:
        raise RunError(f"unknown backend {name!r}: use one of {listed(BACKENDS)}")
    if name == "sim":
        return Simulator()
    try:
        from distir.runtime.mpi import Job
    except (ImportError, RuntimeError) as error:  # mpi4py raises the latter where it finds no MPI library
        cause = str(error).partition("\n")[0]
        raise RunError(
            f"the mpi backend needs distir[mpi] and an MPI library, such as mpich: {cause}"
        ) from None
    return Job()


def _on_kernels(block: Block, kernels: str, program: Program) -> Block:
    if kernels not in KERNELS:
        raise RunError(f"unknown kernels {kernels!r}: use one of {listed(KERNELS)}")
    if kernels == "numpy":
        return block
    from distir.runtime.paddle_kernels import with_paddle_kernels

    return with_paddle_kernels(block, program.kinds())


class Session:
    """A program whose steps, groups and weights are prepared once. Call it with the other inputs.

    Under MPI, every process makes the session and calls its methods in the same order.
    """

    def __init__(
        self,
        program: Runnable,
        weights: Mapping[str, Any] | None = None,
        *,
        backend: str | Backend = "sim",
        kernels: str = "numpy",
        watch: Watch | None = None,
    ) -> None:
        self._backend = open_backend(backend) if isinstance(backend, str) else backend
        self._reserved = -1
        try:
            with self._backend.together(), paused_gc():
                loaded = program_of(program)
                self.manifest = loaded.manifest
                self.ranks = tuple(self._backend.host(self.manifest.ranks))
                """The ranks that this process hosts."""
                graphs = {rank: loaded.graph(rank) for rank in self.ranks}
                self._routines = [
                    Routine(_on_kernels(graphs[rank], kernels, loaded), rank, watch) for rank in graphs
                ]
                waits = {rank: list(meetings(graph, rank)) for rank, graph in graphs.items()}
                self._holders = self._find_holders()
                self._bound = self._cut(self._check({**loaded.weights(), **(weights or {})}))
            self._backend.connect(waits)
        except DistirError:
            self.close()
            raise

    def __call__(
        self, inputs: Mapping[str, Any], *, state: bool = False, seed: int = 0, everywhere: bool = False
    ) -> dict[str, Array]:
        """The global outputs and, with `state`, the final values of the inputs that were overwritten.

        Under MPI only the first process gets them, and the others an empty dict, unless `everywhere`.
        """
        shards = self.run_shards(self.scatter(inputs), state=state, seed=seed)
        return self.gather(shards, state=state, everywhere=everywhere)

    def scatter(self, inputs: Mapping[str, Any]) -> Shards:
        """The hosted ranks' pieces of global inputs. Names that the program does not have are ignored."""
        with self._backend.together():
            sources = self._check(inputs)
            given = sources.keys() | self._bound.keys()
            if missing := [name for name in self.manifest.inputs if name not in given]:
                unknown = [name for name in inputs if name not in sources]
                raise RunError(
                    f"missing input{'s' * (len(missing) > 1)}: {listed(missing)}"
                    + (f"; the program has no input named {listed(unknown)}" if unknown else "")
                )
            pieces = self._cut(sources)
        return {
            rank: {name: each[rank] for name, each in pieces.items() if rank in each} for rank in self.ranks
        }

    def run_shards(
        self, shards: Mapping[int, Mapping[str, Array]], *, state: bool = False, seed: int = 0
    ) -> Shards:
        """From pieces of the inputs to pieces of the outputs, with no more traffic than the program's."""
        starts = {routine.rank: self._start(routine, shards, state, seed) for routine in self._routines}
        with quietly():
            return self._backend.run(starts)

    def gather(
        self, shards: Mapping[int, Mapping[str, Array]], *, state: bool = False, everywhere: bool = False
    ) -> dict[str, Array]:
        """Global arrays from the pieces that `run_shards` gave, with the same `state`."""
        outputs = {}
        with quietly():
            for name, port in (
                self.manifest.outputs | self.manifest.state if state else self.manifest.outputs
            ).items():
                pieces = {rank: own[name] for rank, own in shards.items() if rank in port.layout.mesh}
                if (whole := self._backend.gather(name, port, pieces, everywhere)) is not None:
                    # What is read-only is shared with an input, a constant or another rank.
                    outputs[name] = whole if whole.flags.carray else np.array(whole, order="C")
        return outputs

    def close(self) -> None:
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(
        self, routine: Routine, shards: Mapping[int, Mapping[str, Array]], state: bool, seed: int
    ) -> Generator[Request, Array, dict[str, Array]]:
        rank, own = routine.rank, shards.get(routine.rank, {})
        try:
            feeds = {
                name: own[name] if name in own else self._bound[name][rank] for name in routine.input_names
            }
        except KeyError as error:
            raise RunError(f"missing input: {error}") from None
        results = yield from routine.start(feeds, seed)
        return results.outputs | results.state if state else results.outputs

    def _find_holders(self) -> dict[str, list[int]]:
        """The hosted ranks that read each input. The programs must be those of the manifest."""
        holders: dict[str, list[int]] = {name: [] for name in self.manifest.inputs}
        for routine in self._routines:
            for name in routine.input_names:
                if name not in holders or routine.rank not in self.manifest.inputs[name].layout.mesh:
                    raise RunError(f"rank {routine.rank} reads {name!r}, which the manifest does not give it")
                holders[name].append(routine.rank)
            for ports, ends in (
                (self.manifest.outputs, routine.block.outputs()),
                (self.manifest.state, routine.block.state()),
            ):
                if lacking := [
                    n for n, port in ports.items() if routine.rank in port.layout.mesh and n not in ends
                ]:
                    raise RunError(f"rank {routine.rank} lacks the output {listed(lacking)} of the manifest")
        return holders

    def _check(self, inputs: Mapping[str, Any]) -> dict[str, Source]:
        ports = self.manifest.inputs
        sources = {name: checked(name, inputs[name], ports[name].tensor) for name in inputs if name in ports}
        self.reserve(dynamic_extent(sources, ports))
        return sources

    def reserve(self, extent: int) -> None:
        """Refuse a run that cannot fit in memory, with dynamic dimensions of this size."""
        if extent > self._reserved:
            local = math.ceil(extent / len(self.manifest.ranks))
            shared = sum(size_of(port.tensor, extent) for port in self.manifest.inputs.values())
            self._backend.reserve((need_of(routine, local) for routine in self._routines), shared)
            self._reserved = extent

    def _cut(self, sources: Mapping[str, Source]) -> dict[str, dict[int, Array]]:
        ports = self.manifest.inputs
        with quietly():
            return {
                name: cut(name, source, ports[name], self._holders[name]) for name, source in sources.items()
            }


def run(
    program: Runnable,
    inputs: Mapping[str, Any],
    *,
    state: bool = False,
    seed: int = 0,
    backend: str = "sim",
    kernels: str = "numpy",
    everywhere: bool = False,
) -> dict[str, Array]:
    """Run a plan or a partitioned folder on all its ranks, or a module on one device.

    Inputs and outputs are global arrays, by name. See `Session` for the options.
    """
    with Session(program, backend=backend, kernels=kernels) as session:
        return session(inputs, state=state, seed=seed, everywhere=everywhere)
