"""Random training steps compute what Paddle's Executor computes, step after step."""

import pytest
from runtime.programs import MPIEXEC

pytest.importorskip("paddle")
from paddle_bridge.training_steps import OPTIMIZERS, check_on_mpi, check_simulated


@pytest.mark.parametrize("seed", range(len(OPTIMIZERS), 3 * len(OPTIMIZERS)))
def test_in_the_simulator(seed, tmp_path):
    check_simulated(seed, tmp_path)


@pytest.mark.skipif(not MPIEXEC, reason="needs mpiexec")
def test_on_mpi(tmp_path):
    for seed in range(len(OPTIMIZERS)):
        check_simulated(seed, tmp_path)
    check_on_mpi(tmp_path)
