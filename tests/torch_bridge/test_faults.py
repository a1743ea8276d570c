"""What cannot be done gets one clear error on every rank."""

import os
import subprocess
import sys
import warnings

import pytest

pytest.importorskip("torch")

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch_models import Function
from torch_ranks import assert_steps_alike, mesh, on_ranks, parallel, whole

import distir
from distir.errors import CompileError, LayoutError, RunError


def branching(x, w):
    return x if (x * w).sum() > 0 else -x


@on_ranks
def test_a_branch_on_data_names_the_module_and_the_line():
    model = nn.Sequential(nn.Identity(), Function(branching, (3,)))
    with pytest.raises(
        CompileError, match=r"cannot capture 1 \(Function\): .*reads a tensor's values"
    ) as caught:
        parallel(model, torch.ones(3))
    assert caught.value.location[:2] == (__file__, branching.__code__.co_firstlineno + 1)


@on_ranks
def test_what_fails_on_one_rank_fails_on_all():
    rank, x = dist.get_rank(), torch.ones(3)
    with pytest.raises(CompileError, match="reads a tensor's values"):
        parallel(Function(branching if rank == 2 else torch.mul, (3,)), x)
    with pytest.raises(CompileError, match="rank 3 differs from rank 0"):
        parallel(Function(torch.mul, (3,)), torch.ones(1 + rank // 3, 3))
    with pytest.raises(CompileError, match="fits in 10 bytes"):
        parallel(Function(torch.mul, (3,)), x, memory=10)


@on_ranks
def test_bad_arguments():
    model, x = Function(torch.mul, (4,)), torch.ones(4)
    with pytest.raises(LayoutError, match="must ascend"):
        distir.torch.parallelize(model, DeviceMesh("cpu", [[0, 2], [1, 3]]), (x,))
    with pytest.raises(LayoutError, match=r"matches 'w.1'; the nearest are w.0"):
        parallel(model, x, shard={"w.1": "S[0], R"})
    with pytest.raises(LayoutError, match="1 placements for a mesh of 2 axes"):
        parallel(model, x, shard={"x": [Shard(0)]})
    with pytest.raises(LayoutError, match="pending"):
        parallel(model, x, shard={"x": "P, R"})
    with pytest.raises(CompileError, match="no option 'memroy'"):
        parallel(model, x, memroy=1)
    with pytest.raises(CompileError, match="a tuple for args"):
        distir.torch.parallelize(model, mesh(), x)


@on_ranks
def test_misuse_of_a_parallel_module():
    many = parallel(Function(lambda x, w: (x * w).sum(), (4,)), x := torch.ones(4), shard={"x": "S[0], R"})
    with pytest.raises(RunError, match="another mesh"):
        many(DTensor.from_local(x, mesh(4), [Replicate()]))
    with pytest.raises(RunError, match="create_graph"):
        torch.autograd.grad(many(x), many.w[0], create_graph=True)
    loss = many(x)
    with torch.no_grad():
        many.w[0].mul_(2)
    with pytest.raises((RunError, RuntimeError), match=r"in.?place"):
        loss.backward()


@on_ranks
def test_an_op_without_a_rule_runs_on_replicas_and_is_reported():
    def model(x, w):
        return torch.linalg.matrix_exp(x @ w).sum() + 0 * torch.poisson(x.abs()).sum()

    one, x = nn.Sequential(Function(model, (3, 5))), torch.randn(5, 3) / 4
    with warnings.catch_warnings(record=True, action="always") as caught:
        many = parallel(one, x, shard={"input": "S[0], R"})
    assert "aten.linalg_matrix_exp" in many.plan.fallbacks
    assert ["aten.linalg_matrix_exp in 0 (Function)" in str(each.message) for each in caught] == [True] * (
        dist.get_rank() == 0
    )
    assert_steps_alike(many, one, x)


@on_ranks
def test_a_random_op_without_a_rule_draws_once_for_all():
    with warnings.catch_warnings(action="ignore"):
        many = parallel(
            Function(lambda x: torch.poisson(x)), x := torch.full((40,), 9.0), shard={"output": "R, R"}
        )
    torch.manual_seed(dist.get_rank())
    dist.broadcast(first := (drawn := whole(many(x))).clone(), 0)
    assert drawn.equal(first) and drawn.std() > 1


FAILING = """
import sys, torch, torch.distributed as dist, distir.torch
rank = int(sys.argv[1])
dist.init_process_group("gloo", store=dist.FileStore(sys.argv[2], 2), rank=rank, world_size=2)
mesh, ids = dist.device_mesh.init_device_mesh("cpu", (2,)), torch.tensor([0, 1, 2, 9])
shard = {"input": "S[0]", "output": "R", "weight": "R"}
distir.torch.parallelize(torch.nn.Embedding(4, 64), mesh, (ids,), shard=shard, cost={"flops": 1})(ids)
"""


def test_a_rank_that_fails_ends_the_job(tmp_path):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    commands = ([sys.executable, "-c", FAILING, rank, tmp_path / "store"] for rank in "01")
    ranks = [subprocess.Popen(each, env=env, stderr=subprocess.PIPE, text=True) for each in commands]
    try:
        errors = [rank.communicate(timeout=120)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert all(rank.returncode for rank in ranks)
    assert ["index out of range" in text for text in errors] == [False, True]
