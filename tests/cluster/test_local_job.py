"""The `local` preset under MPI."""

import sys
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
from runtime.programs import MPIEXEC, launch, numbers

import distir

pytestmark = pytest.mark.skipif(not (MPIEXEC and find_spec("mpi4py")), reason="needs mpi4py and mpiexec")

SCRIPT = """
import os, sys
from pathlib import Path
from distir.tools import model
from distir.tools.main import main

compile_model = model.compile_model

def noting(*args):
    plan = compile_model(*args)
    figures = plan.cost.rate(plan.manifest.inputs["x"].layout.mesh), plan.cost.op_seconds
    Path(sys.argv[1], os.environ["PMI_RANK"] + ".txt").write_text(" ".join(map(str, figures)))
    return plan

model.compile_model = noting
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.parametrize(
    ("options", "flops"), [([], None), (["--cluster", "local"], None), (["--flops", "7"], 7.0)]
)
def test_a_model_is_priced_by_the_job_unless_costs_are_given(tmp_path, options, flops):
    b, x, w = distir.Builder(), numbers(6, 4), numbers(4, 8, seed=1)
    b.fetch("y", b.op("matmul", b.input("x", x.shape), b.input("w", w.shape)))
    (tmp_path / "m.pir").write_text(distir.to_pir(b.module()))
    np.savez(tmp_path / "in.npz", x=x, w=w)
    files = ["--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz"]
    command = ["run", tmp_path / "m.pir", "--mesh", "2", "--auto", "--backend", "mpi", *files, *options]
    done = launch(2, sys.executable, "-c", SCRIPT, tmp_path, *command)
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["y"], x @ w, rtol=1e-5, atol=1e-5)
    first, second = (tuple(map(float, (tmp_path / f"{rank}.txt").read_text().split())) for rank in (0, 1))
    assert first == second
    assert first == (flops, 0) if flops else first[0] != distir.CostModel.flops and first[1] > 0


def test_outside_a_job_the_preset_is_measured_once_in_a_new_one():
    figures = distir.load_cluster("local").uniform
    assert None not in vars(figures).values() and not figures.overlap
    assert distir.load_cluster("local,devices=8").uniform == replace(figures, devices=8)
