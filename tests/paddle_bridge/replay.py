"""Runs recorded training steps in a session. Under `mpiexec -n 4`, `replay.py FOLDER` runs a folder."""

import sys
from pathlib import Path

import numpy as np

import distir

STEPS = 3


def replay(program, arrays, backend):
    """`arrays` has `start/NAME` for the first state, and `feedN/NAME` and `wantN/NAME` for step N."""

    def under(prefix):
        return {key.partition("/")[2]: arrays[key] for key in arrays if key.startswith(f"{prefix}/")}

    with distir.Session(program, start := under("start"), backend=backend) as session:
        for turn in range(STEPS):
            got = start | session(under(f"feed{turn}"), state=True, everywhere=True)
            for name, want in under(f"want{turn}").items():
                where = f"{name} after step {turn}"
                assert (got[name].shape, got[name].dtype) == (want.shape, want.dtype), where
                if want.dtype.kind == "f":
                    np.testing.assert_allclose(got[name], want, rtol=2e-4, atol=2e-5, err_msg=where)
                else:
                    np.testing.assert_array_equal(got[name], want, where)


if __name__ == "__main__":
    from mpi4py import MPI

    for path in sorted(Path(sys.argv[1]).glob("*.npz"), key=lambda path: path.stem):
        if MPI.COMM_WORLD.rank == 0:
            print(path.stem, flush=True)
        replay(path.with_suffix(""), np.load(path), "mpi")
