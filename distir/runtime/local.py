"""The `local` preset: this machine, as distir's own runtime finds it."""

import os
import sys
from functools import cache

from distir.formats import cluster as files
from distir.planning.cluster import Cluster
from distir.planning.machines import Machines

_JOB_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
"""Where MPICH's and Open MPI's launchers say how many processes they started."""


def load_cluster(path: files.ClusterLike) -> Cluster:
    """The cluster in a file, in a dict of what Paddle's JSON would hold, or in a line: `h100,machines=4`.

    The preset `local` is measured. In an MPI job, every process must ask for it at the same point.
    """
    return files.load_cluster(path, this_machine)


@cache
def this_machine() -> Machines:
    """The figures of a rank of this MPI job or, outside a job, of a rank on each core."""
    from distir.runtime.local_job import measure_in_new_job, measure_job  # they load the whole runtime

    return measure_job() if is_in_job() else measure_in_new_job()


def is_in_job() -> bool:
    """Whether this is one of several processes of an MPI job."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized():
        return not mpi.Is_finalized() and bool(mpi.COMM_WORLD.size > 1)
    return any(os.environ.get(name, "1") != "1" for name in _JOB_SIZES)
