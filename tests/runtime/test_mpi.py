import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from runtime.programs import MPIEXEC, SCRIPTS, launch, numbers

import distir
from distir.runtime.folder.files import write_folder

pytestmark = pytest.mark.skipif(not (MPIEXEC and find_spec("mpi4py")), reason="needs mpi4py and mpiexec")
TABLE, IDS = numbers(7, 3), np.array([6, 0, 3, 1, 5])


def case(*words, ranks=4):
    return launch(ranks, sys.executable, "-m", "mpi4py", Path(__file__).with_name("mpi_cases.py"), *words)


@pytest.fixture
def job(tmp_path):
    """Two ranks each look up their own ids, and then gather the rows."""
    b, mesh = distir.Builder(), distir.Mesh([0, 1])
    ids, table = b.shard(b.input("ids", (5,), "int64"), mesh, "S[0]"), b.parameter("table", (7, 3))
    b.fetch("y", b.reshard(b.op("gather", table, ids, 0), mesh, "S[0]"))
    write_folder(distir.partition(b.module(), distir.CostModel(latency=0.0, flops=1.0)), tmp_path / "ranks")
    (tmp_path / "out").mkdir()

    def run(processes, *options, **inputs):
        np.savez(tmp_path / "in.npz", **inputs)
        files = ["--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out/y.npz"]
        done = launch(
            processes, SCRIPTS / "distir", "run", tmp_path / "ranks", "--backend", "mpi", *files, *options
        )
        return done, {path.name: np.load(path)["y"] for path in sorted((tmp_path / "out").iterdir())}

    return run


@pytest.mark.parametrize("name", ["right_results", "schedules", "updates_in_place"])
def test_collectives_and_sessions_match_the_simulator(name):
    done = case(name)
    assert (done.returncode, done.stdout.count("done")) == (0, 4), done.stderr


@pytest.mark.parametrize(("ranks", "seeds"), [(2, range(1, 5)), (4, range(1, 4))])
def test_random_schedules_train_as_one_device_does(ranks, seeds):
    done = case("random_schedules", *seeds, ranks=ranks)
    assert (done.returncode, done.stdout.count("done")) == (0, ranks), done.stderr


def test_a_killed_rank_ends_the_job():
    done = case("killed_rank")
    assert done.returncode != 0 and "done" not in done.stdout and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("options", "files"), [([], ["y.npz"]), (["--shards"], ["y.rank0.npz", "y.rank1.npz"])]
)
def test_the_command_writes_outputs(job, options, files):
    done, outputs = job(2, *options, table=TABLE, ids=IDS)
    assert (done.returncode, done.stderr, list(outputs)) == (0, "", files)
    for y in outputs.values():
        np.testing.assert_array_equal(y, TABLE[IDS])


@pytest.mark.parametrize(
    ("processes", "inputs", "message"),
    [
        (3, {"ids": IDS}, "start it with `mpiexec -n 2`"),
        (2, {}, "missing input: 'ids'"),
        (2, {"ids": IDS[:4]}, "'ids' has shape [4], but must have [5]"),
        (2, {"ids": [0, 1, 2, 3, 99]}, "on rank 1, pd_op.gather"),
        (2, {"ids": [99] * 5}, "pd_op.gather"),
    ],
)
def test_a_fault_ends_the_job_with_one_message_and_no_output(job, processes, inputs, message):
    done, outputs = job(processes, table=TABLE, **inputs)
    assert done.returncode == 1 and not outputs and not done.stdout
    (line,) = [line for line in done.stderr.splitlines() if not line.startswith("  ")]
    assert line.startswith("distir: error: ") and message in line
