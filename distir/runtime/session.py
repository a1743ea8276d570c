"""`distir.run`, and `distir.Session` for a program that is run many times."""

import hashlib
import math
import os
from collections.abc import Collection, Generator, Iterable, Mapping
from difflib import get_close_matches
from numbers import Integral
from typing import Any, Self
from weakref import finalize

import numpy as np

from distir.arguments import as_flag
from distir.dtypes import Array, dtype_named
from distir.errors import RunError
from distir.graph.nodes import Block
from distir.runtime.backend import Backend
from distir.runtime.comm_ops import Asked
from distir.runtime.feeding import Source, checked, cut, dynamic_extent, listed
from distir.runtime.interpreter import Results, Routine, Watch, quietly
from distir.runtime.kernels import references
from distir.runtime.manifest import Port
from distir.runtime.memory import Need, all_bytes, need_of, size_of
from distir.runtime.program import Program, Runnable, program_of
from distir.runtime.simulator import Simulator
from distir.runtime.verify import comm_sites
from distir.support import paused_gc

Shards = dict[int, dict[str, Array]]
"""For each rank that this process hosts, its shards by name."""

BACKENDS = ("sim", "mpi")
KERNELS = ("numpy", "paddle")


def open_backend(name: str) -> Backend:
    """The backend of this name, ready to host ranks."""
    if not isinstance(name, str) or name not in BACKENDS:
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
    if not isinstance(kernels, str) or kernels not in KERNELS:
        raise RunError(f"unknown kernels {kernels!r}: use one of {listed(KERNELS)}")
    if kernels == "numpy":
        return block
    from distir.runtime.paddle.kernels import with_paddle_kernels

    return with_paddle_kernels(block, program.kinds())


class Session:
    """A program whose instructions, groups and weights are prepared once. Call it with the other inputs.

    It is a training loop's state: an input that a call overwrites stays on its ranks for the next call, and
    each call draws new random numbers. Under MPI, every process makes the session and calls its methods
    in the same order.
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
        self._backend = backend if isinstance(backend, Backend) else open_backend(backend)
        self._reserved, self._seed = -1, 0
        # Whoever opened a backend closes it. Ours is closed with the session, even one that is just dropped.
        self._close = finalize(self, self._backend.close if self._backend is not backend else lambda: None)
        try:
            with self._backend.together(), paused_gc():
                loaded = program_of(program)
                self.manifest = loaded.manifest
                self.ranks = tuple(self._backend.host(self.manifest.ranks))
                """The ranks that this process hosts."""
                self._routines = [
                    Routine(_on_kernels(loaded.graph(rank), kernels, loaded), rank, watch)
                    for rank in self.ranks
                ]
                sites = {each.rank: comm_sites(each.block, each.rank) for each in self._routines}
                self._holders = self._find_holders()
                given = {**self._known(loaded.weights()), **_by_name({} if weights is None else weights)}
                self._bound = self._cut(self._check(given))
            self._backend.connect(sites)
        except BaseException:
            self.close()
            raise

    def __call__(
        self,
        inputs: Mapping[str, Any],
        *,
        state: bool = False,
        seed: int | None = None,
        everywhere: bool = False,
    ) -> dict[str, Array]:
        """The global outputs and, with `state`, the final values of the inputs that were overwritten.

        Under MPI only the first process gets them, and the others an empty dict, unless `everywhere`.
        A `seed` starts the random numbers afresh; without one they go on from the last call.
        """
        everywhere = as_flag(everywhere, "everywhere")  # before the state moves on
        shards = self.run_shards(self.scatter(inputs), state=state, seed=seed)
        return self.gather(shards, state=state, everywhere=everywhere)

    def scatter(self, inputs: Mapping[str, Any]) -> Shards:
        """The hosted ranks' shards of global inputs."""
        with self._backend.together():
            sources = self._check(inputs)
            self._require_all(sources)
            pieces = self._cut(sources)
        return self._by_rank(pieces)

    def run_shards(
        self, shards: Mapping[int, Mapping[str, Array]], *, state: bool = False, seed: int | None = None
    ) -> Shards:
        """From shards of the inputs to shards of the outputs, with no more traffic than the program's."""
        if not self._close.alive:
            raise RunError("the session is closed")
        state, seed = as_flag(state, "state"), self._seed if seed is None else seed
        starts = {routine.rank: self._start(routine, shards, seed) for routine in self._routines}
        with quietly():
            results = self._backend.run(starts)
        self._seed = next_seed(seed)
        for name in self.manifest.state:
            self._bound.setdefault(name, {})  # also where another process holds all of it
        for rank, own in results.items():
            self._carry(rank, own)
        return {rank: own.outputs | own.state if state else own.outputs for rank, own in results.items()}

    def gather(
        self,
        shards: Mapping[int, Mapping[str, Array]],
        *,
        state: bool = False,
        everywhere: bool = False,
        copy: bool = True,
    ) -> dict[str, Array]:
        """Global arrays from the shards that `run_shards` gave, with the same `state`.

        Without `copy`, some may be read-only views of the inputs or the state.
        """
        ports = (
            self.manifest.outputs | self.manifest.state if as_flag(state, "state") else self.manifest.outputs
        )
        return self._gather(shards, ports, everywhere, as_flag(copy, "copy"))

    def _gather(
        self,
        shards: Mapping[int, Mapping[str, Array]],
        ports: Mapping[str, Port],
        everywhere: bool,
        copy: bool = True,
    ) -> dict[str, Array]:
        outputs, everywhere = {}, as_flag(everywhere, "everywhere")
        with quietly():
            for name, port in ports.items():
                try:
                    pieces = {rank: shards[rank][name] for rank in self.ranks if rank in port.layout.mesh}
                except (LookupError, TypeError):
                    self._backend.abandon(error := RunError(f"a shard of {name!r} is missing"))
                    raise error from None
                if (whole := self._backend.gather(name, port, pieces, everywhere)) is not None:
                    # What is read-only is shared with an input, a constant or another rank.
                    outputs[name] = whole if whole.flags.carray or not copy else np.array(whole, order="C")
        return outputs

    @property
    def held(self) -> Shards:
        """The hosted ranks' shards of the weights and the state, as the next call would find them."""
        return self._by_rank(self._bound)

    def hold(self, shards: Mapping[int, Mapping[str, Array]], names: Iterable[str]) -> None:
        """Make weights of some inputs, from shards that lie as the program takes them. None is copied."""
        self._require_known(names := list(names))
        for name in names:
            self._bound[name] = {rank: _read_only(shards[rank][name].view()) for rank in self._holders[name]}

    def weights(self, names: Iterable[str] | None = None, *, everywhere: bool = False) -> dict[str, Array]:
        """The weights and the state, or those named, as global arrays. They are gathered as outputs are."""
        ports = self._held_ports()
        names = list(ports if names is None else names)
        if missing := [name for name in names if name not in ports]:
            raise RunError(f"the session holds no {listed(missing)}")
        return self._gather(self.held, {name: ports[name] for name in names}, everywhere)

    def save(self, path: str | os.PathLike[str], notes: Any = None) -> None:
        """Write the weights, the state and the seed to a folder, each rank its own shards, with any JSON."""
        from distir.runtime.checkpoint import write_checkpoint

        write_checkpoint(path, self._held_ports(), self.held, self._backend, self._seed, notes)

    def load(self, path: str | os.PathLike[str]) -> Any:
        """Go on from a checkpoint, whatever mesh wrote it, and return its notes."""
        from distir.runtime.checkpoint import read_checkpoint

        with self._backend.together():
            arrays, seed, notes = read_checkpoint(path)
            if missing := [name for name in {**self._bound, **self.manifest.state} if name not in arrays]:
                raise RunError(f"the checkpoint {path} lacks {listed(missing)}")
            loaded = self._cut(self._check(self._known(arrays)))
        self._bound, self._seed = loaded, seed
        return notes

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(
        self, routine: Routine, shards: Mapping[int, Mapping[str, Array]], seed: int
    ) -> Generator[Asked, Any, Results]:
        """A rank's run. Its arguments are checked as part of it, so that a fault ends the other ranks too."""
        rank = routine.rank
        if rank == self.ranks[0]:  # once is enough, and the first rank runs first
            _require_arguments(shards, seed)
        own = _by_name(shards.get(rank, {}))
        self._require_known(own)
        for name, piece in own.items():
            dtype = self.manifest.inputs[name].tensor.dtype
            if not isinstance(piece, np.ndarray) or piece.dtype != dtype_named(dtype):
                raise RunError(f"a shard of {name!r} must be an array of {dtype}, as `scatter` gives")
        if self.manifest.state:  # so that `_carry` can tell a result that only views the caller's array
            own = {name: _read_only(piece.view()) for name, piece in own.items()}
        lent = {name for name in self.manifest.state if name not in own and self._lend(name, rank)}
        try:
            feeds = {
                name: own[name] if name in own else self._bound[name][rank] for name in routine.input_names
            }
        except KeyError as error:
            raise RunError(f"missing input: {error}") from None
        return (yield from routine.start(feeds, int(seed), lent))

    def _lend(self, name: str, rank: int) -> bool:
        """Let a run overwrite a shard of the state, if nothing else holds it and a failure ends the job."""
        shards = self._bound.get(name, {})
        if (
            not getattr(self._backend, "ends_on_fault", False)
            or rank not in shards
            or references(shards, rank)
        ):
            return False
        shards[rank].flags.writeable = is_own = shards[rank].flags.owndata
        return is_own

    def _carry(self, rank: int, results: Results) -> None:
        """Keep a rank's overwritten inputs for the next call, out of the caller's reach."""
        for name, piece in results.state.items():
            results.state[name] = _read_only(piece if piece.flags.writeable else piece.copy())
            self._bound[name][rank] = results.state[name]
        if results.state:  # an output may share its memory with the state
            results.outputs.update({name: piece.copy() for name, piece in results.outputs.items()})

    def _by_rank(self, pieces: Mapping[str, Mapping[int, Array]]) -> Shards:
        return {
            rank: {name: each[rank] for name, each in pieces.items() if rank in each} for rank in self.ranks
        }

    def _held_ports(self) -> dict[str, Port]:
        return {name: port for name, port in self.manifest.inputs.items() if name in self._bound}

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

    def _known(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return {name: inputs[name] for name in inputs if name in self.manifest.inputs}

    def _require_known(self, names: Iterable[str]) -> None:
        if unknown := [name for name in names if name not in self.manifest.inputs]:
            near = get_close_matches(str(unknown[0]), self.manifest.inputs, n=3, cutoff=0)
            raise RunError(
                f"the program has no input named {listed(unknown)}; the nearest are {listed(near)}"
            )

    def _require_all(self, names: Collection[str]) -> None:
        lacking = (name for name in self.manifest.inputs if name not in names)
        if missing := [name for name in lacking if name not in self._bound]:
            unknown = [name for name in names if name not in self.manifest.inputs]
            raise RunError(
                f"missing input{'s' if len(missing) > 1 else ''}: {listed(missing)}"
                + (f"; the program has no input named {listed(unknown)}" if unknown else "")
            )

    def select(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Those of many arrays, such as a checkpoint's, that the program takes. None may be missing."""
        with self._backend.together():
            self._require_all(_by_name(inputs))
            return self._known(inputs)

    def _check(self, inputs: Mapping[str, Any]) -> dict[str, Source]:
        self._require_known(_by_name(inputs))
        ports = self.manifest.inputs
        sources = {name: checked(name, inputs[name], ports[name].tensor) for name in inputs}
        self.reserve(dynamic_extent(sources, ports))
        return sources

    def reserve(self, extent: int) -> None:
        """Refuse a run that cannot fit in memory, with dynamic dimensions of this size."""
        if extent > self._reserved:
            local = math.ceil(extent / len(self.manifest.ranks))
            shared = sum(size_of(port.tensor, extent) for port in self.manifest.inputs.values())
            totals = [all_bytes(routine.block, local) for routine in self._routines]
            try:  # most runs would fit even if nothing were freed, and that is quick to count
                self._backend.reserve([Need(total, total, 0) for total in totals], shared)
            except RunError:
                self._backend.reserve([need_of(routine, local) for routine in self._routines], shared)
            self._reserved = extent

    def _cut(self, sources: Mapping[str, Source]) -> dict[str, dict[int, Array]]:
        ports = self.manifest.inputs
        with quietly():
            return {
                name: cut(name, source, ports[name], self._holders[name]) for name, source in sources.items()
            }


def _by_name(arrays: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(arrays, Mapping):
        raise RunError(f"expected a dict of arrays by name, not a {type(arrays).__name__}")
    return arrays


def _require_arguments(shards: object, seed: object) -> None:
    if not isinstance(seed, Integral):
        raise RunError(f"a seed is an integer, not {seed!r:.60}")
    if not isinstance(shards, Mapping) or not all(isinstance(key, Integral) for key in shards):
        raise RunError("expected the shards of each rank, as `scatter` gives them")


def _read_only(array: Array) -> Array:
    array.flags.writeable = False
    return array


def next_seed(seed: int) -> int:
    """The seed of the call after one with this seed. Not `seed + 1`, which another run may start from."""
    return int.from_bytes(hashlib.blake2b(str(seed).encode(), digest_size=8).digest())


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

    Inputs and outputs are global arrays, by name; names that the program lacks are ignored. See `Session`
    for the options.
    """
    with Session(program, backend=backend, kernels=kernels) as session:
        return session(session.select(inputs), state=state, seed=seed, everywhere=everywhere)
