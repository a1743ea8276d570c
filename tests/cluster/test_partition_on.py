import json
from zipfile import ZipFile

import numpy as np
import pytest
from cluster_files import cluster_dict, write_cluster
from distir.tools.main import main

import distir
from distir.formats.proto import decode
from distir.layout.dist_attrs import OperatorDistAttr

INTERLEAVED = [[0, 2, 4, 6], [1, 3, 5, 7]]
TWO_MACHINES = [[0, 1, 2, 3], [4, 5, 6, 7]]
MEGATRON = ["--mesh", "dp=2,tp=4", "--shard", "x=S[0],R", "--shard", "up=R,S[1]", "--shard", "down=R,S[0]"]


def mlp(rows=4096, width=1024):
    x, up, down, h = (
        f"tensor<{m}x{n}xf32>"
        for m, n in ((rows, width), (width, 4 * width), (4 * width, width), (rows, 4 * width))
    )
    plain = "{transpose_x:false,transpose_y:false}"
    return f"""{{
    (%0) = "pd_op.data" () {{name:"x"}} : () -> {x}
    (%1) = "pd_op.data" () {{name:"up"}} : () -> {up}
    (%2) = "pd_op.data" () {{name:"down"}} : () -> {down}
    (%3) = "pd_op.matmul" (%0, %1) {plain} : ({x}, {up}) -> {h}
    (%4) = "pd_op.relu" (%3) {{}} : ({h}) -> {h}
    (%5) = "pd_op.matmul" (%4, %2) {plain} : ({h}, {down}) -> {x}
    () = "builtin.shadow_output" (%5) {{output_name:"y"}} : ({x}) ->
}}
"""


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mlp.pir").write_text(mlp())
    return "mlp.pir"


def partition_report(capsys, *words):
    assert main(["partition", *map(str, words), "-o", "ranks", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_tensor_parallel_groups_land_within_machines_and_the_mapper_says_so_again(model, tmp_path, capsys):
    cluster = write_cluster(tmp_path, cluster_dict(INTERLEAVED))
    report = partition_report(capsys, model, *MEGATRON, "--cluster", cluster)
    devices = [report["devices"][str(rank)] for rank in range(8)]
    assert sorted([sorted(devices[:4]), sorted(devices[4:])]) == INTERLEAVED
    assert partition_report(capsys, model, *MEGATRON, "--cluster", "ranks/mapper.bin") == report


def reduction(tmp_path, size, **links):
    tensor = f"tensor<{size}xf32>"
    module = distir.parse(
        f'{{\n(%0) = "pd_op.data" () {{name:"x"}} : () -> {tensor}\n'
        f'() = "builtin.shadow_output" (%0) {{output_name:"y"}} : ({tensor}) ->\n}}\n'
    )
    module = distir.annotate(module, distir.Mesh(range(8)), {"x": "P", "y": "R"})
    return distir.partition(
        module, cluster=distir.load_cluster(write_cluster(tmp_path, cluster_dict(INTERLEAVED, **links)))
    )


def test_a_reduction_across_machines_goes_in_stages_only_when_that_is_cheaper(tmp_path):
    def collectives(plan):
        return [
            (node.name, len(node.attrs["group"])) for node in plan.graph(0).nodes if "group" in node.attrs
        ]

    staged = reduction(tmp_path, 1 << 18)
    assert collectives(staged) == [("comm.reduce_scatter", 4), ("comm.all_reduce", 2), ("comm.all_gather", 4)]
    x = np.random.default_rng(0).standard_normal(1 << 18, "float32")
    np.testing.assert_allclose(distir.run(staged, {"x": x})["y"], x, atol=1e-5)
    assert collectives(reduction(tmp_path, 8)) == [("comm.all_reduce", 8)]
    assert collectives(reduction(tmp_path, 1 << 18, between=200)) == [("comm.all_reduce", 8)]


def test_devices_set_the_rate_and_bound_the_memory(model, tmp_path, capsys):
    slow = write_cluster(tmp_path, cluster_dict(TWO_MACHINES, sp_gflops=1, memory=1))
    report = partition_report(capsys, model, *MEGATRON, "--cluster", slow)
    assert report["seconds"] == pytest.approx(report["flops"] / 1e9, rel=0.01)
    small = write_cluster(tmp_path, cluster_dict(TWO_MACHINES, memory=0.001))
    assert main(["partition", model, *MEGATRON, "--cluster", str(small), "-o", "none"]) == 1
    assert "fits in 1,000,000 bytes" in capsys.readouterr().err
    assert not (tmp_path / "none").exists()


def test_a_mapper_must_place_every_rank(model, tmp_path, capsys):
    (tmp_path / "mapper.txt").write_text(
        'device_meshes { name: "m" shape: 1 device_ids: 0 }\n'
        'process_id_to_device_ids { process_id: 0 device_mesh_name: "m" device_ids: 0 }'
    )
    assert main(["partition", model, *MEGATRON, "--cluster", "mapper.txt", "-o", "ranks"]) == 1
    assert "gives rank 1 no device" in capsys.readouterr().err


@pytest.mark.parametrize("options", [[], ["--flat"], ["--text"]])
def test_export_writes_inputs_and_outputs(model, tmp_path, options):
    assert main(["export", model, *MEGATRON, "--shard", "y=S[0],R", "-o", "attrs", *options]) == 0
    written = tmp_path / "attrs"
    attr = decode(OperatorDistAttr, written.read_text() if "--text" in options else written.read_bytes())
    layouts = {name: str(tensor.layout) for name, tensor in {**attr.inputs, **attr.outputs}.items()}
    assert layouts == {"x": "S[0], R", "up": "R, S[1]", "down": "R, S[0]", "y": "S[0], R"}
    assert attr.mesh.names == ("dp", "tp")


def test_export_writes_chosen_ops(model):
    assert main(["export", model, *MEGATRON, "--ops", "*relu", "-o", "ops.zip"]) == 0
    with ZipFile("ops.zip") as archive:
        (name,) = archive.namelist()
        attr = decode(OperatorDistAttr, archive.read(name))
    assert name.endswith(".pd_op.relu.bin")
    assert str(attr.inputs["operand0"].layout) == str(attr.outputs["result0"].layout) == "S[0], S[1]"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (
            ["--ops", "*"],
            "mlp.pir:7:5: cannot export result0 of pd_op.matmul: the layout [S[0], P] is partial",
        ),
        (["--shard", "y=S[0],P"], "cannot export 'y'"),
        (["--shard", "y=S[0],S[0]", "--flat"], "two mesh axes on one dimension"),
        (["--ops", "conv*"], "matches no op"),
    ],
)
def test_export_drops_nothing(model, tmp_path, capsys, options, cause):
    assert main(["export", model, *MEGATRON, "-o", "attrs", *options]) == 1
    assert cause in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == [model]
