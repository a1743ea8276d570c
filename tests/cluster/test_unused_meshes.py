"""A mesh that a plan does not use needs no devices."""

from dataclasses import replace

import numpy as np
import pytest
from cluster_files import cluster_dict

import distir
from distir.errors import CompileError
from distir.planning.cluster import Mapper


def detour(last="2:0,1"):
    b = distir.Builder()
    away = b.reshard(b.op("tanh", b.shard(b.input("x", [8, 8]), "2:0,1", "S[0]")), "2:2,3", "S[0]")
    b.output("y", b.reshard(away, last, "S[0]"))
    return b.module()


def with_mapper(cluster, ranks):
    meshes = cluster.mapper.meshes
    return replace(cluster, mapper=Mapper(meshes, {rank: (meshes[0].name, (rank,)) for rank in ranks}))


@pytest.mark.parametrize("has_mapper", [False, True])
@pytest.mark.parametrize("machines", [[[0, 1]], [[0, 1, 2, 3]], [[0], [1], [2], [3]]])
def test_a_mesh_that_the_plan_drops_gets_no_device(machines, has_mapper):
    cluster = distir.load_cluster(cluster_dict(machines))
    plan = distir.partition(detour(), cluster=with_mapper(cluster, [0, 1]) if has_mapper else cluster)
    assert plan.ranks == tuple(plan.cost.topology.devices) == (0, 1)
    np.testing.assert_allclose(distir.run(plan, {"x": np.eye(8)})["y"], np.tanh(np.eye(8)), 1e-6)
    assert "2 ranks" in str(distir.explain(plan))


def test_a_mesh_that_the_plan_needs_must_have_devices():
    cluster = distir.load_cluster(cluster_dict([[0, 1]]))
    with pytest.raises(CompileError, match="needs 4 devices, but the cluster has 2"):
        distir.partition(detour("2:2,3"), cluster=cluster)
    with pytest.raises(CompileError, match="gives rank 2 no device"):
        distir.partition(detour("2:2,3"), cluster=with_mapper(cluster, [0, 1]))
