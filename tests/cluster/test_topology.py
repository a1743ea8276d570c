import json
from itertools import product

import numpy as np
import pytest
from cluster_files import cluster_dict
from hypothesis import given, settings
from hypothesis import strategies as st

from distir import CostModel, DistirError, Mesh
from distir.formats.cluster_json import parse_cluster
from distir.planning.cluster import Cluster, Device, DeviceMesh, Link, LinkCapability, Mapper
from distir.planning.mapping import Volume, map_ranks
from distir.planning.topology import Topology
from distir.planning.traffic import Route

DP_TP = Mesh.from_shape([2, 4], names=("dp", "tp"))
INTERLEAVED = [[0, 2, 4, 6], [1, 3, 5, 7]]


def cluster_of(*args, **kwargs):
    return parse_cluster(json.dumps(cluster_dict(*args, **kwargs)), "cluster.json")


def in_order(cluster):
    return Topology(cluster, {n: n for n in cluster.devices})


def machines_of(topology, ranks):
    return {topology.cluster.devices[topology.devices[rank]].machine_id for rank in ranks}


DEVICE_IDS = st.integers(0, 5)


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.integers(0, 2), min_size=6, max_size=6),
    st.dictionaries(st.tuples(DEVICE_IDS, DEVICE_IDS), st.tuples(st.integers(0, 60), st.integers(0, 9000))),
    st.lists(DEVICE_IDS, min_size=6, max_size=6),
    st.sampled_from([(0,), (1,), (1, 0)]),
)
def test_links_agree_with_a_look_at_every_pair(machines, figures, placed, axes):
    devices = tuple(Device(n, machine_id=machine) for n, machine in enumerate(machines))
    links = tuple(Link(*ends, "", LinkCapability(gb * 10**9, ns)) for ends, (gb, ns) in figures.items())
    cluster = Cluster(Mapper((DeviceMesh("m", Mesh(range(6)), devices, links),), {}), (2e-6, 7e-6))
    topology, mesh = Topology(cluster, dict(enumerate(placed))), Mesh([[4, 0, 2], [1, 5, 3]])

    def slowest(pairs):
        found = []
        for a, b in ((placed[i], placed[j]) for i, j in pairs if placed[i] != placed[j]):
            gb, ns = figures.get((a, b)) or figures.get((b, a)) or (0, 0)
            found.append((ns * 1e-9 or (2e-6 if machines[a] == machines[b] else 7e-6), (gb or 24) * 1e9))
        latencies, bandwidths = zip(*found or [(CostModel().latency, CostModel().bandwidth)])
        return pytest.approx((max(latencies), min(bandwidths)))

    assert topology.link(mesh, axes) == slowest((i, j) for i in mesh.ids for j in mesh.group(i, axes))
    assert topology.between(Mesh([0, 1]), Mesh([1, 4, 5])) == slowest(product([0, 1], [1, 4, 5]))


def test_ranks_that_share_a_device_divide_it():
    topology = Topology(cluster_of([[0, 1]], sp_gflops=8, memory=2), {0: 0, 1: 0, 2: 1})
    assert (topology.flops(Mesh([0, 2])), topology.memory(Mesh([0, 2]))) == (4e9, 1e9)
    assert (topology.flops(Mesh([2])), topology.memory(Mesh([2]))) == (8e9, 2e9)
    with pytest.raises(DistirError, match="gives rank 3 no device"):
        topology.link(Mesh([2, 3]), [0])


def test_what_the_cluster_leaves_out_comes_from_the_cost_model():
    topology = Topology(cluster_of([[0, 1]]), {0: 0, 1: 1}, CostModel(latency=1e-3, flops=7.0))
    mesh = Mesh([0, 1])
    assert (topology.link(mesh, [0]), topology.flops(mesh), topology.memory(mesh)) == (
        (1e-3, 200e9),
        7.0,
        None,
    )


@pytest.mark.parametrize(
    ("machines", "shape", "expected"),
    [
        ([[0, 1, 2, 3], [4, 5, 6, 7]], [8], ((2, 4), ((0, 1),))),
        ([[0, 1], [2, 3], [4, 5], [6, 7]], [2, 4], ((2, 2, 2), ((0,), (1, 2)))),
        (INTERLEAVED, [8], ((4, 2), ((0, 1),))),
        ([[0, 1, 2, 3], [4, 5, 6, 7]], [2, 4], None),
        ([[0, 1, 2], [3, 4, 5, 6, 7]], [8], None),
    ],
)
def test_refine(machines, shape, expected):
    refined = in_order(cluster_of(machines)).refine(Mesh.from_shape(shape))
    assert refined == (expected and (Mesh.from_shape(expected[0]), expected[1]))


@pytest.mark.parametrize("heavy", [0, 1])
@pytest.mark.parametrize("links", [{}, {"between": None}, {"within": None, "between": None}])
def test_the_heavier_axis_stays_within_machines(heavy, links):
    mesh = Mesh.from_shape([4, 4])
    cluster = cluster_of([list(range(first, 16, 4)) for first in range(4)], **links)
    loads = {Route(mesh, (axis,)): Volume(1e9 if axis == heavy else 1e6, 1) for axis in (0, 1)}
    topology = map_ranks(cluster, mesh.ids, loads, 0, CostModel())
    assert sorted(topology.devices.values()) == list(range(16))
    assert all(len(machines_of(topology, group)) == 1 for group in mesh.groups([heavy]).tolist())


def test_spare_devices_are_skipped_rather_than_cutting_a_group():
    cluster = cluster_of([list(range(6)), list(range(6, 12))])
    topology = map_ranks(cluster, DP_TP.ids, {Route(DP_TP, (1,)): Volume(1e9, 1)}, 0, CostModel())
    assert topology.link(DP_TP, [1])[1] == 200e9


def test_fast_islands_inside_one_machine_are_found():
    description = cluster_dict([list(range(8))], within=16)
    for link in description["machines"][0]["links"]:
        if (link["source_global_id"] in (0, 3, 5, 6)) == (link["target_global_id"] in (0, 3, 5, 6)):
            link["bandwidth"] = 300
    cluster = parse_cluster(json.dumps(description), "cluster.json")
    topology = map_ranks(cluster, DP_TP.ids, {Route(DP_TP, (1,)): Volume(1e9, 1)}, 0, CostModel())
    assert topology.link(DP_TP, [1])[1] == 300e9


def test_pipeline_stages_that_talk_most_share_a_machine():
    stages = [Mesh([first, first + 1]) for first in range(0, 8, 2)]
    loads = {Route(stage, (0,)): Volume(1e9, 1) for stage in stages}
    loads |= {
        Route(stages[0], target=stages[2]): Volume(1e8, 1),
        Route(stages[2], target=stages[1]): Volume(1e3, 1),
    }
    topology = map_ranks(cluster_of(INTERLEAVED), range(8), loads, 0, CostModel())
    assert len(machines_of(topology, [0, 1, 4, 5])) == 1


def test_heavy_work_goes_to_the_faster_machine():
    description = cluster_dict([[0, 1, 2], [3, 4]], sp_gflops=10)
    for device in description["machines"][1]["devices"]:
        device["sp_gflops"] = 1000
    topology = map_ranks(
        parse_cluster(json.dumps(description), "cluster.json"), [0, 1], {}, 1e12, CostModel()
    )
    assert dict(topology.devices) == {0: 3, 1: 4}


def test_a_large_job_is_mapped_without_swaps():
    mesh = Mesh.from_shape([4, 64, 4])
    cluster = cluster_of(np.arange(1024).reshape(4, 256).T.tolist(), between=None)
    loads = {Route(mesh, (axis,)): Volume(weight, 1) for axis, weight in enumerate([1e9, 1e6, 1e3])}
    topology = map_ranks(cluster, mesh.ids, loads, 0, CostModel())
    assert [topology.link(mesh, [axis])[1] for axis in range(3)] == [200e9, 24e9, 24e9]


def test_too_few_devices():
    with pytest.raises(DistirError, match="needs 8 devices, but the cluster has 4"):
        map_ranks(cluster_of([[0, 1, 2, 3]]), DP_TP.ids, {}, 0, CostModel())
