"""Measures this machine in an MPI job: the present one, or a new one that runs this file."""

import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np

from distir.dtypes import Array
from distir.errors import RunError
from distir.formats.cluster_line import parse_line, spell_line
from distir.graph.nodes import DATA, FETCH, Block, Node, Value
from distir.layout import Tensor
from distir.planning.machines import Machines
from distir.runtime.backend import Backend
from distir.runtime.interpreter import Routine
from distir.runtime.measuring import Trial, measure
from distir.runtime.memory import machine_memory
from distir.runtime.session import open_backend

_MPICH_HERE = ("-launcher", "fork", "-iface", "lo", "-hosts", "127.0.0.1")
_OPEN_MPI_HERE = ("--host", "localhost:2")
_CONFINED = {"UCX_TLS": "self,sm"} | {f"{pool}_NUM_THREADS": "1" for pool in ("OMP", "OPENBLAS", "MKL")}
"""With these options and variables, a job stays on this machine, and each rank on one thread."""
_PATIENCE_SECONDS = 60


def measure_job() -> Machines:
    """The figures of a rank of this job. Every process must call it at the same point."""
    with closing(open_backend("mpi")) as job:
        from mpi4py import MPI

        machine = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
        ranks, neighbours = MPI.COMM_WORLD.size, machine.size
        machine.Free()
        return measure(_Probes(job, ranks), ranks, neighbours)


def measure_in_new_job() -> Machines:
    """The figures of a rank on each core, for which two ranks of one thread each stand in."""
    mpiexec = shutil.which(
        "mpiexec", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    )
    if not (mpiexec and find_spec("mpi4py")):
        raise RunError("the cluster 'local' needs distir[mpi] and an MPI library, such as mpich")
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PMI", "OMPI_COMM"))}

    def output(*words: str) -> str:
        done = subprocess.run(
            [mpiexec, *words],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            env=env | _CONFINED,
            timeout=_PATIENCE_SECONDS,
        )
        if done.returncode:
            raise ChildProcessError(done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}")
        return done.stdout

    try:
        here = _MPICH_HERE if "HYDRA" in output("--version") else _OPEN_MPI_HERE
        line = output(*here, "-n", "2", sys.executable, "-P", "-m", __name__).strip().rpartition("\n")[2]
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(f"cannot measure the cluster 'local' with {mpiexec}: {error}") from None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return replace(parse_line(line), devices=cores, memory=machine_memory() // cores)


class _Probes:
    """Small programs, run by the interpreter in each process of a job."""

    def __init__(self, job: Backend, ranks: int) -> None:
        self._job, group = job, tuple(range(ranks))
        (self._rank,) = job.host(group)
        self._reduction = {"group": group, "reduce": "sum"}
        job.connect({self._rank: []})  # the group of all ranks is always there

    def products(self, side: int, count: int) -> Trial:
        return self._trial("prim.matmul", {}, [np.ones((side, side), np.float32) for _ in "xy"], count)

    def sums(self, elements: int, count: int) -> Trial:
        return self._trial("prim.add", {}, [np.ones(elements, np.float32) for _ in "xy"], count)

    def all_reduces(self, elements: int, count: int) -> Trial:
        return self._trial("comm.all_reduce", self._reduction, [np.ones(elements, np.float32)], count)

    def agreed(self, figures: list[float]) -> list[float]:
        own = np.array(figures) if self._job.leads else np.zeros(len(figures))
        return list(map(float, self._trial("comm.all_reduce", self._reduction, [own], 1)()))

    def _trial(
        self, name: str, attrs: Mapping[str, Any], arrays: Sequence[Array], count: int
    ) -> Callable[[], Array]:
        """A program that applies an op to the same arrays so many times, and gives the last result."""
        tensor = Tensor(arrays[0].shape, arrays[0].dtype.name)
        inputs = [Value(tensor) for _ in arrays]
        nodes = [Node(DATA, [], [value], {"name": f"in{at}"}) for at, value in enumerate(inputs)]
        nodes += [Node(name, inputs, [Value(tensor)], attrs) for _ in range(count)]
        routine = Routine(Block([*nodes, Node(FETCH, nodes[-1].results, [], {"name": "out"})]), self._rank)
        feeds = dict(zip(routine.input_names, arrays))
        return lambda: self._job.run({self._rank: routine.start(feeds)})[self._rank].outputs["out"]


if __name__ == "__main__":
    # One write, so that the processes' lines do not mix.
    os.write(sys.stdout.fileno(), f"{spell_line(measure_job())}\n".encode())
