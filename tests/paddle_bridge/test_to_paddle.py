"""Rank programs for Paddle: it verifies them, its kernels and gloo run them, and they read back."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
from distir.passes.driver.check_op import compile_split, node_of
from distir.tools.main import main
from ops.harness import floats, integers
from random_programs import RandomProgram, assert_same

import distir
from distir.dtypes import widened
from distir.graph.nodes import leaves
from distir.ops.analysis import call_of, factors_of, rule_of

paddle = pytest.importorskip("paddle")

from paddle_bridge.on_paddle import on_paddle  # noqa: E402
from paddle_training import Oracle, normal, parameter  # noqa: E402

from distir.formats.paddle.rank_programs import RING_OPS  # noqa: E402
from distir.formats.paddle.schema import attributes_of  # noqa: E402
from distir.paddle.export import write_paddle_folder  # noqa: E402

SPLIT_EVERYTHING = distir.CostModel(latency=0.0, flops=1.0)
functional = paddle.nn.functional


def training_step():
    ids, labels = paddle.static.data("ids", [6, 3], "int64"), paddle.static.data("labels", [6, 3], "int64")
    x = functional.embedding(ids, parameter("table", normal(11, 4)))
    for name in "first", "second":
        x = functional.layer_norm(paddle.tanh(x @ parameter(name, normal(4, 4, seed=len(name)))), 4)
    loss = functional.cross_entropy(x @ parameter("head", normal(4, 11)), labels)
    paddle.optimizer.AdamW(0.05, grad_clip=paddle.nn.ClipGradByGlobalNorm(0.5)).minimize(loss)
    return {"loss": loss}


BATCH = {name: np.random.default_rng(len(name)).integers(0, 11, (6, 3)) for name in ("ids", "labels")}
LINE = {"ids": "S[0]", "table": "S[0]", "first": "S[1]", "second": "S[0]", "head": "S[1]"}


@pytest.fixture(scope="module")
def trained():
    """The module of a step, its inputs, and the loss and state that Paddle gives on one device."""
    oracle = Oracle(training_step)
    inputs = oracle.state() | BATCH
    return oracle.module, inputs, oracle.step(BATCH) | oracle.state()


def assert_close(got, want):
    assert len(got) > 10
    for name, array in got.items():
        np.testing.assert_allclose(array, want[name], rtol=2e-4, atol=2e-5, err_msg=name)


@pytest.mark.parametrize(
    ("mesh", "placements", "options"),
    [
        ([2, 0, 1], LINE, {}),
        ("2x2", {"ids": "S[0], R", "table": "S[0], S[0]", "first": "S[1], S[0]", "head": "R, S[1]"}, {}),
        ("pp=3", {}, {"stages": 3, "micro_batches": 3}),
    ],
)
def test_a_training_step_gives_paddles_results(trained, mesh, placements, options, tmp_path):
    module, inputs, want = trained
    plan = distir.partition(distir.annotate(module, mesh, placements), SPLIT_EVERYTHING, **options)
    write_paddle_folder(plan, tmp_path)
    assert_close(distir.run(tmp_path, inputs, state=True), want)
    assert_close(distir.run(on_paddle(plan), inputs, state=True), want)
    own = distir.to_paddle(plan, 0)
    ops = own.main.global_block().ops
    assert {op.name().partition(".")[0] for op in ops} == {"builtin", "pd_op"}
    assert all(0 in own.groups[op.attrs()["ring_id"]] for op in ops if op.name() in RING_OPS)
    held = {op.attrs()["parameter_name"] for op in ops if op.name() == "builtin.parameter"}
    assert held == {op.attrs().get("parameter_name") for op in own.startup.global_block().ops} - {None}


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_read_back_and_run_on_paddles_kernels(seed, tmp_path):
    program = RandomProgram(seed)
    want = distir.run(module := program.b.module(), program.inputs, state=True)
    write_paddle_folder(plan := distir.partition(module), tmp_path)
    assert_same(distir.run(tmp_path, program.inputs, state=True), want)
    if all(node.name != "pd_op.layer_norm" for node in plan.source.walk()):  # Paddle refuses their epsilon
        assert_same(distir.run(on_paddle(plan), program.inputs, state=True), want)


QKV = floats(2, 5, 4, 3), floats(2, 7, 2, 3), floats(2, 7, 2, 2)
WINDOW = {"strides": (2, 1), "paddings": (1, 0), "dilations": (1, 1), "groups": 1, "data_format": "NCHW"}
IMAGE, FILTER = floats(1, 1, 9, 2), floats(1, 1, 3, 1)


@pytest.mark.parametrize(
    ("name", "operands", "attrs"),
    [
        ("gather_nd", (floats(4, 2, 3), integers(5, 2, low=0, high=2)), {}),
        ("take_along_axis", (floats(2, 5), integers(2, 4, low=-5, high=5)), {"axis": 1}),
        ("scatter", (floats(5, 2), np.array([3, 0, 4]), floats(3, 2)), {"overwrite": True}),
        ("index_add", (floats(2, 5), np.array([3, 3, 1]), floats(2, 3)), {"axis": 1}),
        ("softmax", (floats(3, 2),), {"axis": 1}),
        ("cumsum", (floats(2, 5), 1), {"flatten": False, "exclusive": True, "reverse": True}),
        ("dropout", (floats(4, 5), None, 0.4), {"mode": "upscale_in_train"}),
        ("gaussian", ((4, 5),), {"dtype": "float32"}),
        ("conv2d_grad", (IMAGE, FILTER, floats(1, 1, 5, 2)), WINDOW | {"padding_algorithm": "EXPLICIT"}),
        ("flash_attn", (*QKV, None, None), {"causal": True, "dropout": 0.25}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_split_ops_run_on_paddles_kernels(name, operands, attrs):
    """Three ranks get uneven and empty shards, and a size of 5 is dynamic where the op allows it."""
    mesh = distir.Mesh([2, 0, 1])
    node, env = node_of(name, operands, attrs, [5] if name != "cumsum" else [])
    variables = [value for value in leaves(node.operands) if value.tensor.value is None]
    inputs, factors = (
        {f"x{at}": env[v] for at, v in enumerate(variables)},
        factors_of(call := call_of(node), rule_of(call)),
    )
    for split in factors.splits(mesh, factors.unsplit, [0], reorder=True):
        plan = compile_split(node, mesh, split)
        want = distir.run(plan, inputs)
        for key, array in distir.run(on_paddle(plan), inputs).items():
            np.testing.assert_allclose(widened(array), want[key], rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", ["cumsum", "cumsum_"])
@pytest.mark.parametrize(("flatten", "exclusive"), [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize("layout", ["R", "S[0]"])
def test_a_cumsum_is_right_where_paddle_would_run_it_in_place(name, flatten, exclusive, layout):
    """Split, even an inclusive scan has an exclusive one of the ranks' totals."""

    def build():
        x = paddle.sin(paddle.static.data("x", [7]))
        return {"y": paddle.tanh(getattr(paddle._C_ops, name)(x, 0, flatten, exclusive, False))}

    x = floats(7)
    want = np.tanh(np.sin(x).cumsum() - exclusive * np.sin(x))
    module = Oracle(build).module
    plan = distir.partition(distir.annotate(module, [0, 1, 2], {"x": layout, "y": layout}), SPLIT_EVERYTHING)
    for program, kernels in (module, "paddle"), (plan, "paddle"), (on_paddle(plan), "numpy"):
        np.testing.assert_allclose(distir.run(program, {"x": x}, kernels=kernels)["y"], want, atol=1e-6)


def test_kinds_and_defaults_come_from_paddles_headers():
    assert attributes_of("pd_op.layer_norm_grad")["epsilon"] == ("0.a_f32", 1e-5)
    assert attributes_of("pd_op.leaky_relu")["negative_slope"].kind == "0.a_f64"
    assert attributes_of("pd_op.transpose")["perm"] == ("0.a_array 0.a_i32", None)
    assert attributes_of("pd_op.full")["shape"].kind == "1.a_intarray"


def test_what_paddle_would_get_wrong_is_refused(trained, tmp_path, capsys):
    plan = distir.partition(
        distir.annotate(trained[0], "2x2", {"ids": "S[0], R", "head": "R, S[1]"}), SPLIT_EVERYTHING
    )
    with pytest.raises(distir.DistirError, match="wrong results for all but its first"):
        distir.to_paddle(plan, 0, device="cpu")
    model = tmp_path / "model.pir"
    model.write_text(
        '{\n(%0) = "pd_op.data" () {name:"x"} : () -> tensor<4xf32>\n'
        '(%1) = "my.op" (%0) {} : (tensor<4xf32>) -> tensor<4xf32>\n'
        '() = "builtin.shadow_output" (%1) {output_name:"y"} : (tensor<4xf32>) -> \n}\n'
    )
    assert (
        main(["partition", str(model), "--mesh", "2", "-o", str(tmp_path / "ranks"), "--format", "paddle"])
        == 1
    )
    assert "model.pir:3:1: my.op cannot be given to Paddle" in capsys.readouterr().err
    assert not (tmp_path / "ranks").exists()


def test_gloo_runs_a_folder_under_paddles_launcher(trained, tmp_path):
    module, inputs, want = trained
    write_paddle_folder(
        distir.partition(distir.annotate(module, [1, 0], LINE), SPLIT_EVERYTHING),
        tmp_path / "ranks",
        device="cpu",
    )
    assert json.loads((tmp_path / "ranks/groups.json").read_text())["rings"] == {"1000": [0, 1]}
    np.savez(tmp_path / "in.npz", **inputs)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    here = ["--host", "127.0.0.1", "--ips", "127.0.0.1", "--start_port", port, "--nproc_per_node", "2"]
    script = ["ranks/launch.py", "--inputs", "in.npz", "--outputs", "out.npz", "--state"]
    done = subprocess.run(
        [sys.executable, "-m", "paddle.distributed.launch", *here, *script],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    assert_close(dict(np.load(tmp_path / "out.npz")), want)
