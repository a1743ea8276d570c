"""An argument in a plain form works, and any other gets a `DistirError`."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from cluster_files import cluster_dict, write_cluster

import distir
from distir import Layout, Mesh, Replicate, Shard, Tensor
from distir.errors import CompileError

MESH = Mesh([[0, 1], [2, 3]])
LAYOUT = Layout(MESH, ((0,), ()))
MESHES = [MESH, "2x2", "dp=2,tp=2", {"dp": 2, "tp": 2}, [[0, 1], [2, 3]], np.arange(4).reshape(2, 2)]
LAYOUTS = [
    LAYOUT,
    "S[0], R",
    "S[0], R on 2x2",
    [Shard(0), Replicate()],
    ("S[0]", "R"),
    [Shard(np.int8(0)), "R"],
]


def built(method, *args, **attrs):
    """A module in which the method was called. `...` stands for its input."""
    b = distir.Builder()
    x = b.input("x", [4, 4])
    result = getattr(b, method)(*(x if arg is ... else arg for arg in args), **attrs)
    b.output("result", result or x)
    return b.module()


def layout_in(module):
    return distir.partition(module).manifest.inputs["x"].layout


MODULE = built("op", "relu", ...)
PLAN = distir.partition(distir.annotate(MODULE, MESH))


@pytest.mark.parametrize(("mesh", "layout"), [*zip(MESHES, LAYOUTS), ("2x2", "S[0], R")])
def test_meshes_and_layouts_in_plain_forms(mesh, layout):
    assert Mesh(mesh) == distir.parse_mesh(mesh) == MESH
    assert distir.parse_layout(layout, mesh, 2) == Layout.from_placements(mesh, layout, 2) == LAYOUT
    assert Layout(mesh, [[0], []]) == LAYOUT and Layout.replicated(mesh, 2).mesh == MESH
    assert layout_in(distir.annotate(MODULE, mesh, {"x": layout})) == LAYOUT
    assert layout_in(built("shard", ..., mesh, layout)) == LAYOUT
    assert distir.plan_reshard([4, 4], layout, Layout.replicated(mesh, 2)).steps[0].source == LAYOUT


def test_paddles_meshes_and_placements():
    dist = pytest.importorskip("paddle.distributed")
    mesh = dist.ProcessMesh([[0, 1], [2, 3]], dim_names=["dp", "tp"])
    layout = distir.parse_layout([dist.Shard(0), dist.Replicate()], mesh, 2)
    assert (layout, layout.mesh.names) == (LAYOUT, ("dp", "tp"))


@pytest.mark.parametrize(
    "tensor", [(4, 4), Tensor([4, 4]), Tensor((4, 4), np.dtype("f4")), np.eye(4, dtype="f4")]
)
def test_tensors_and_costs_in_plain_forms(tensor):
    wanted = distir.plan_reshard(Tensor((4, 4)), LAYOUT, Layout.replicated(MESH, 2), distir.CostModel(1.0))
    assert distir.plan_reshard(tensor, "S[0], R on 2x2", "R, R", {"latency": 1.0}) == wanted


def test_a_cluster_as_a_dict(tmp_path):
    cluster, module = cluster_dict([[0, 2], [1, 3]], sp_gflops=1), built("shard", ..., MESH, "S[0], R")
    wanted = distir.partition(module, cluster=write_cluster(tmp_path, cluster))
    cluster["machines"][0]["devices"][0]["global_id"] = np.int64(0)
    plan = distir.partition(module, cluster=cluster)
    assert (plan.report, plan.cost.topology.devices) == (wanted.report, wanted.cost.topology.devices)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: built("op", "matmul", ..., ..., transpose_x="False"),
        lambda: built("op", "softmax", ..., axis=0.5),
        lambda: built("op", "scale", ..., 2.0, bias="1"),
        lambda: built("op", "sum", ..., b"\0"),
        lambda: distir.partition(MODULE, auto="False"),
    ],
)
def test_a_value_of_another_type_is_not_taken_for_its_truth_or_its_items(mistake):
    with pytest.raises(CompileError, match=r"expected|an operand is"):
        mistake()


ODDITIES = [None, 0, -1, 10**30, 2.5, "", "zz", "a\0", "\ud800", b"x", [], [[]], [None], ["a"], {1}, {1: 2},
            {"x": None}, {"machines": 3}, np.ones(2), np.array(1), object(), len, Path("absent"), MESH,
            LAYOUT, Tensor((2,), None), distir.Value(3), distir.CostModel(topology=3),
            MODULE, PLAN]  # fmt: skip
CALLS = [
    (distir.parse, "{\n}", "name"),
    (distir.load, "absent"),
    (distir.to_pir, MODULE),
    (distir.read_arrays, "absent"),
    (distir.load_cluster, "absent"),
    (Mesh, [0, 1], ["dp"]),
    (Mesh.from_shape, [2], [0, 1], ["dp"]),
    (Layout, MESH, ((0,), ()), ((1, "sum"),)),
    (Layout.replicated, MESH, 2),
    (Layout.from_placements, MESH, LAYOUT.placements, 2),
    (Shard, 0),
    (distir.Partial, "sum"),
    (distir.parse_layout, "R, R", MESH, 2),
    (distir.annotate, MODULE, MESH, {"x": "R, R"}),
    (lambda m, c, a, s, k: distir.partition(m, c, auto=a, memory=s, cluster=k), MODULE, None, 0, None, None),
    (distir.plan_reshard, Tensor((4, 4)), LAYOUT, LAYOUT, None),
    (distir.explain, PLAN),
    (PLAN.text, 0),
    (lambda *args: built("input", *args), "z", [2], "float32"),
    (lambda *args: built("full", *args), [2], 1.0, "float32"),
    (lambda *args: built("positions", *args), ..., 0),
    (lambda *args: built("reshard", *args), ..., MESH, "R, R"),
    (lambda *args: built("fetch", *args), "y", ...),
    (lambda name, x, axis, other: built("op", name, x, axis=axis, other=other), "softmax", ..., 1, 1),
]


@pytest.mark.parametrize("call", CALLS, ids=[f"{at}-{call[0].__name__}" for at, call in enumerate(CALLS)])
def test_any_argument_works_or_is_refused(call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    function, *args = call
    for at in range(len(args)):
        for oddity in ODDITIES:
            with suppress(distir.DistirError, FileNotFoundError):
                str(function(*args[:at], oddity, *args[at + 1 :]))
