import json

import pytest
from cluster_files import cluster_dict, write_cluster

import distir
from distir.formats.cluster import mapper_bytes
from distir.formats.proto import decode, encode, encode_text
from distir.planning.cluster import Mapper
from distir.planning.topology import Topology

PAIRS = cluster_dict([[0, 2], [1, 3]], sp_gflops=15700, memory=32)


def test_units(tmp_path):
    description = cluster_dict([[0, 1]], sp_gflops=15700, dp_gflops=7800, memory=32)
    description["machines"][0]["links"][0] |= {"type": "NVL", "latency": 0.002}
    cluster = distir.load_cluster(write_cluster(tmp_path, description))
    topology, mesh = Topology(cluster, {0: 0, 1: 1}, distir.CostModel(latency=1e-6)), distir.Mesh([0, 1])
    assert topology.link(mesh, [0]) == pytest.approx((2e-6, 200e9))
    assert (topology.flops(mesh), topology.memory(mesh)) == (15.7e12, 32e9)


def test_alpha_latency_prices_links_that_state_none(tmp_path):
    alpha = {"base": {"ring": "2"}, "intra": {"ring": "phb"}, "inter": {"ring": 20}, "switch": 5}
    for between in (10, None):
        description = cluster_dict([[0, 1], [2, 3]], between=between) | {"alpha_latency": alpha}
        topology = Topology(
            distir.load_cluster(write_cluster(tmp_path, description)), {n: n for n in range(4)}
        )
        mesh = distir.Mesh([[0, 1], [2, 3]])
        assert [topology.link(mesh, [axis])[0] for axis in (0, 1)] == pytest.approx([27e-6, 7.7e-6])


def test_json_as_people_type_it(tmp_path):
    def typed(item):
        if isinstance(item, dict):
            return {f"{key.upper()} ": typed(value) for key, value in item.items()}
        return list(map(typed, item)) if isinstance(item, list) else f" {item} ".lower()

    path = tmp_path / "typed.txt"
    path.write_bytes(("\n" + json.dumps(typed(PAIRS), indent="\t")).replace("\n", "\r\n").encode("utf-8-sig"))
    assert distir.load_cluster(path).mapper == distir.load_cluster(write_cluster(tmp_path, PAIRS)).mapper


def test_ranks_go_on_accelerators_or_else_processors(tmp_path):
    devices = [{"global_id": 0, "type": "CPU"}, {"global_id": 1, "local_id": "NIC", "type": "NIC"}]
    for extra, expected in ([], [0]), ([{"global_id": 2, "type": "XPU"}], [2]):
        cluster = distir.load_cluster(write_cluster(tmp_path, {"machines": [{"devices": devices + extra}]}))
        assert [device.global_id for device in cluster.workers] == expected


@pytest.mark.parametrize("write", [encode, lambda value: f"# ours\n{encode_text(value)}".encode()])
def test_device_meshes_and_mappers_in_protobuf(tmp_path, write):
    original = distir.load_cluster(write_cluster(tmp_path, PAIRS))
    mapper = decode(Mapper, mapper_bytes(Topology(original, {0: 3, 1: 1})))
    for value, mapping in (mapper.meshes[0], {}), (mapper, {0: 3, 1: 1}):
        (tmp_path / "hardware").write_bytes(write(value))
        cluster = distir.load_cluster(tmp_path / "hardware")
        assert (cluster.devices, cluster.links, cluster.mapping) == (
            original.devices,
            original.links,
            mapping,
        )


def one_machine(devices, links=()):
    return json.dumps({"machines": [{"devices": devices, "links": links}]})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not a valid DeviceMeshProto"),
        ("[]", "a cluster must be an object"),
        ("{}", 'needs "machines"'),
        ('{"machines": [\n{"devices": ', r":2:\d+: not valid JSON: it is cut short"),
        ("[" * 100_000, "nests too deeply"),
        ('{"machines": 3}', "machines must be a list"),
        (one_machine([{}]), r"machines\[0\].devices\[0\].global_id is missing"),
        (one_machine([{"global_id": 0.5}]), "whole number"),
        (one_machine([{"global_id": 0, "memory": "lots"}]), "memory must be a number"),
        (one_machine([{"global_id": 0, "sp_gflops": -1}]), "sp_gflops must be a number"),
        (one_machine([{"global_id": 0}, {"global_id": "0"}]), "global_id 0 appears twice"),
        (one_machine([{"global_id": 0, "type": "NIC"}]), "no device that can run"),
        (one_machine([{"global_id": 0}], [{"source_global_id": 0, "target_global_id": 5}]), "no device: 5"),
        ("\n\x05gpus\x10", "corrupt or cut short"),
        ('name: "gpus"\nshape: two', ":2:8: "),
    ],
    ids=lambda text: text[:30],
)
def test_bad_files_get_one_located_message(tmp_path, content, cause):
    path = tmp_path / "bad"
    path.write_text(content)
    with pytest.raises(distir.DistirError, match=cause) as caught:
        distir.load_cluster(path)
    assert str(caught.value).startswith(f"{path}:")
