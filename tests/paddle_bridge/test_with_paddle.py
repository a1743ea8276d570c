"""Against Paddle itself: saved models, live programs, and its kernels."""

from contextlib import contextmanager

import numpy as np
import pytest
from distir.tools.main import main
from runtime.programs import MPIEXEC, SCRIPTS, launch

import distir
from distir.convert.from_xdsl import read
from distir.formats.paddle.pdiparams import read_parameters
from distir.runtime.paddle.kernels import SEGMENT, with_paddle_kernels

paddle = pytest.importorskip("paddle")
nn, dist, functional = paddle.nn, paddle.distributed, paddle.nn.functional
S, R = dist.Shard, dist.Replicate()
SPLIT_EVERYTHING = distir.CostModel(latency=0.0, flops=1.0)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4, strict=True)


def paddle_ops(block):
    """The names of the ops that Paddle runs."""
    segments = [node for node in with_paddle_kernels(block).walk() if node.name == SEGMENT]
    return {node.name for segment in segments for node in segment.attrs["kernel"].nodes}


def resnet():
    block = paddle.vision.models.resnet.BottleneckBlock
    shortcut = nn.Sequential(nn.Conv2D(8, 16, 1, 2), nn.BatchNorm2D(16))
    stem = nn.Conv2D(3, 8, 7, 2, 3), nn.BatchNorm2D(8), nn.ReLU(), nn.MaxPool2D(3, 2, 1)
    head = nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(16, 6)
    return nn.Sequential(*stem, block(8, 4, 2, shortcut), block(16, 4), *head), (3, 32, 32)


def mobilenet():
    block = paddle.vision.models.mobilenetv3.InvertedResidual
    blocks = block(8, 16, 8, 3, 1, True, nn.Hardswish, nn.BatchNorm2D), nn.Conv2D(8, 8, 3, 2, groups=8)
    head = nn.ReLU6(), nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(8, 6)
    return nn.Sequential(nn.Conv2D(3, 8, 3, 2, 1), *blocks, *head), (3, 16, 16)


def transformer():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 32, activation="gelu"), 2), (6, 16)


@pytest.mark.parametrize("batch", [5, None])
@pytest.mark.parametrize("make", [resnet, mobilenet, transformer])
def test_saved_models_match_paddle_when_sharded(make, batch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paddle.seed(0)
    model, shape = make()
    x = normal(5, *shape)
    model(paddle.to_tensor(x))  # gives the batch norms statistics of their own
    model.eval()
    want = model(paddle.to_tensor(x)).numpy()
    paddle.jit.save(model, "model", [paddle.static.InputSpec([batch, *shape], "float32", "x")])
    np.savez("in.npz", x=x)
    # Five rows on four ranks leave the last with none.
    sharding = [
        "--mesh",
        "dp=4,tp=2",
        "--shard",
        "x=S[0],R",
        "--shard",
        "linear*w_0=R,S[1]",
        "--flops",
        "1e6",
    ]
    assert main(["partition", "model.json", *sharding, "-o", "ranks"]) == 0
    for program in ["ranks"], ["ranks", "--kernels", "paddle"], ["model.json", "--kernels", "paddle"]:
        assert main(["run", *program, "--inputs", "in.npz", "--outputs", "out.npz"]) == 0
        (got,) = np.load("out.npz").values()
        assert_close(got, want)


class Recurrent(nn.Layer):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 6, 2)

    def forward(self, x):
        return paddle.polygamma(self.lstm(x)[0] + 2, 1)


@pytest.mark.skipif(not MPIEXEC, reason="needs mpiexec")
def test_a_folder_keeps_the_kinds_of_an_op_that_only_paddle_has_on_mpi(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x = Recurrent(), normal(4, 3, 4)
    model.eval()
    paddle.jit.save(model, "model", [paddle.static.InputSpec(x.shape, "float32", "x")])
    np.savez("in.npz", x=x)
    assert main(["partition", "model.json", "--mesh", "dp=2", "--shard", "x=S[0]", "-o", "ranks"]) == 0
    files = ["--inputs", "in.npz", "--outputs", "out.npz"]
    done = launch(2, SCRIPTS / "distir", "run", "ranks", "--backend", "mpi", "--kernels", "paddle", *files)
    assert (done.returncode, done.stderr) == (0, "")
    assert_close(np.load("out.npz")["fetch_name_0"], model(paddle.to_tensor(x)).numpy())


def test_weights_of_every_dtype_are_read_as_saved(tmp_path):
    names = [
        "bool",
        "int8",
        "uint8",
        "int16",
        "int32",
        "int64",
        "float16",
        "bfloat16",
        "float64",
        "complex64",
    ]
    tensors = {name: paddle.to_tensor([[0, 1, 100]]).astype(name) for name in sorted(names)}
    contents = [tensor.get_tensor() for tensor in tensors.values()]
    paddle.base.core.save_combine_func(contents, list(tensors), str(tmp_path / "m"), True, False, False)
    for name, array in read_parameters(tmp_path / "m", names).items():
        np.testing.assert_array_equal(array, np.array([[0, 1, 100]]).astype(name), strict=True)


@contextmanager
def tracing():
    program = paddle.static.Program()
    paddle.enable_static()
    try:
        with paddle.static.program_guard(program, paddle.static.Program()):
            yield program
    finally:
        paddle.disable_static()


def trace(model, inputs, mesh=None):
    """`model(place, **inputs)` gives the output y. Without a mesh, `place` does nothing."""

    def place(x, *placements):
        if mesh is None:
            return x
        return (dist.reshard if x.is_dist() else dist.shard_tensor)(x, mesh, list(placements))

    with tracing() as program:
        values = {name: paddle.static.data(name, x.shape, x.dtype.name) for name, x in inputs.items()}
        paddle._pir_ops.set_persistable_value(y := model(place, **values), "y")
        want = None if mesh else paddle.static.Executor().run(program, dict(inputs), [y])[0]
    return program, want


def live(model, **inputs):
    """The module of the annotated program, and Paddle's result on one device."""
    mesh = dist.ProcessMesh([[0, 1], [2, 3]], dim_names=["dp", "mp"])
    return distir.from_paddle(trace(model, inputs, mesh)[0]), trace(model, inputs)[1]


def mlp(place, x, up, down):
    h = functional.gelu(paddle.matmul(place(x, S(0), R), place(up, R, S(1))))
    h = paddle.matmul(h, place(down, R, S(0))) * (1 / 3)
    return functional.softmax(paddle.concat(paddle.split(h, 2, axis=1)[::-1], axis=1).reshape([-1, 2, 4]))


MLP_INPUTS = {"x": normal(6, 8), "up": normal(8, 12), "down": normal(12, 8)}


@pytest.mark.parametrize("cost", [None, SPLIT_EVERYTHING])
def test_a_live_program_runs_on_paddles_kernels_on_a_2x2_mesh(cost):
    module, want = live(mlp, **MLP_INPUTS)
    plan = distir.partition(module, cost)
    assert plan.manifest.inputs["x"].layout.mesh.names == ("dp", "mp")
    assert plan.report.collectives
    assert {"pd_op.matmul", "pd_op.gelu", "pd_op.split_with_num"} <= paddle_ops(plan.graph(3))
    # Where everything is split, the concat is split along its own axis, and so becomes a splice.
    assert ("pd_op.concat" in paddle_ops(plan.graph(3))) == (cost is None)
    assert_close(distir.run(plan, MLP_INPUTS, kernels="paddle")["y"], want)
    assert paddle.in_dynamic_mode()


def test_constants_are_exact_and_no_call_stack_is_kept():
    x = np.arange(-4, 4).reshape(4, 2)
    module, want = live(lambda place, x: place(x, S(0), R) + paddle.full([1], 123456789, "int64"), x=x)
    np.testing.assert_array_equal(distir.run(distir.partition(module), {"x": x})["y"], want)
    assert "callstack" not in distir.to_pir(module)
    assert read(module).nodes[-2].location.file == __file__


def test_two_mesh_axes_on_one_dimension_are_kept():
    module, _ = live(lambda place, x: place(place(x * 2, R, R), S(0), S(0)), x=normal(8, 2))
    assert str(distir.partition(module).manifest.outputs["y"].layout) == "S[0], S[0]"


def test_control_flow_runs_on_paddles_kernels():
    def model(place, x, w):
        def step(i, h):
            return i + 1, paddle.tanh(paddle.matmul(h, w))

        x, w = place(x, S(0), R), place(w, R, R)
        _, h = paddle.static.nn.while_loop(lambda i, _: i < 3, step, [paddle.zeros([1], "int64"), x])
        return h

    inputs = {"x": normal(4, 6), "w": normal(6, 6)}
    module, want = live(model, **inputs)
    plan = distir.partition(module)
    assert "pd_op.tanh" in paddle_ops(plan.graph(0))
    assert_close(distir.run(plan, inputs, kernels="paddle")["y"], want)


def unknown_to_distir(_, x):
    return paddle.polygamma(paddle.abs(x) + 1, 2) * 2


def test_an_op_without_a_kernel_runs_on_paddle_unless_its_kinds_are_lost():
    x = normal(4, 3)
    program, want = trace(unknown_to_distir, {"x": x})
    module = distir.annotate(distir.from_paddle(program), distir.Mesh([0, 1]), {"x": "S[0]"})
    assert_close(distir.run(distir.partition(module), {"x": x}, kernels="paddle")["y"], want)
    with pytest.raises(distir.DistirError, match="has no kernel"):
        distir.run(module, {"x": x})
    with pytest.raises(distir.DistirError, match=r"pd_op.polygamma .* the kind of its attribute n"):
        distir.run(distir.parse(distir.to_pir(module)), {"x": x}, kernels="paddle")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('"pd_op.no_such_op" (%0) {} : (tensor<2xf32>)', "Paddle has no such op"),
        ('"pd_op.inverse" (<<NULL VALUE>>) {} : (<<NULL TYPE>>)', "Paddle refuses it"),
        ('"pd_op.polygamma" (%0) {} : (tensor<2xf32>)', "lacks Paddle's attribute n"),
        ('"pd_op.polygamma" (%0) {n:true} : (tensor<2xf32>)', "Paddle refuses it: .*Int32Attribute"),
        ('"pd_op.matrix_nms" (%0) {} : (tensor<2xf32>)', "takes 2 operands"),
        ('"pd_op.polygamma_grad" (%0, %0) {n:true} : (tensor<2xf32>, tensor<2xf32>)', "gradient op"),
    ],
)
def test_what_would_crash_paddle_is_refused(line, cause):
    module = distir.parse(
        '{\n(%0) = "pd_op.data" () {name:"x"} : () -> tensor<2xf32>\n'
        f"(%1) = {line} -> tensor<2xf32>\n"
        '() = "builtin.shadow_output" (%1) {output_name:"y"} : (tensor<2xf32>) -> \n}\n'
    )
    with pytest.raises(distir.DistirError, match=cause):
        distir.run(module, {"x": normal(2)}, kernels="paddle")


def test_a_failure_in_paddle_is_one_message():
    inputs = {"table": normal(4, 2), "ids": np.array([1, 3])}
    program, _ = trace(lambda _, table, ids: functional.embedding(ids, table), inputs)
    with pytest.raises(distir.DistirError, match=r"Paddle failed .* but got 9"):
        distir.run(distir.from_paddle(program), inputs | {"ids": np.array([1, 9])}, kernels="paddle")


def test_only_programs_are_taken():
    with pytest.raises(distir.DistirError, match="not a Linear"):
        distir.from_paddle(nn.Linear(2, 2))


@pytest.mark.parametrize("view", ["reshape", "flatten", "squeeze", "assign", "cast", "itself"])
def test_paddle_overwrites_no_array_that_it_is_lent(view):
    """Its Executor runs an op in place wherever it finds the operand dead."""
    from paddle_training import Oracle

    def build():
        x = paddle.static.data("x", [1, 64, 64])
        views = {"reshape": lambda: x.reshape([-1]), "cast": lambda: x.astype("float32"), "itself": lambda: x}
        return {"y": paddle.tanh(paddle.exp(views[view]() if view in views else getattr(paddle, view)(x)))}

    x = np.ones((1, 64, 64), "float32")
    y = distir.run(Oracle(build).module, {"x": x}, kernels="paddle")["y"]
    assert np.allclose(y, np.tanh(np.e)) and (x == 1).all()
