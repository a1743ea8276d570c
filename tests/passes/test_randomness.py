"""Which random ops draw alike, and that replicas never draw apart."""

import numpy as np
import pytest

import distir
from distir.ops import registry

MESH, SPLIT_ALL = distir.Mesh([[0, 1], [2, 3]]), distir.CostModel(latency=0.0, flops=1.0)


def twice(draw):
    """Whether two like ops draw alike, and whether two calls do."""
    b = distir.Builder()
    x, shared = b.input("x", [8, 32]), b.op("seed", seed=0)
    for name in "a", "b":
        b.output(name, b.op("add", draw(b, x, shared), x))
    inputs = {"x": np.ones((8, 32))}
    with distir.Session(
        distir.partition(distir.annotate(b.module(), MESH, {"x": "S[0], S[1]"}), SPLIT_ALL)
    ) as session:
        first, second = session(inputs), session(inputs)
    assert np.array_equal(first["a"], distir.run(b.module(), inputs)["a"])
    return np.array_equal(first["a"], first["b"]), np.array_equal(first["a"], second["a"])


@pytest.mark.parametrize(
    ("draw", "alike"),
    [
        (lambda b, x, s: b.op("dropout", x, None, 0.5), (False, False)),
        (lambda b, x, s: b.op("dropout", x, None, 0.5, seed=42, fix_seed=False), (False, False)),
        (lambda b, x, s: b.op("dropout", x, None, 0.5, seed=42, fix_seed=True), (True, True)),
        (lambda b, x, s: b.op("dropout", x, b.full([1], 7, "int32"), 0.5), (True, True)),
        (lambda b, x, s: b.op("dropout", x, b.full([1], 0, "int32"), 0.5), (False, False)),
        (lambda b, x, s: b.op("dropout", x, s, 0.5), (True, False)),
        (lambda b, x, s: b.op("fused_dropout_add", x, x, s, p=0.5), (True, False)),
        (lambda b, x, s: b.op("fused_dropout_add", x, x, None, p=0.5, seed=3, fix_seed=True), (True, True)),
        (lambda b, x, s: b.op("uniform", x.shape, 0.0, 1.0, dtype="float32", seed=5), (True, True)),
        (lambda b, x, s: b.op("gaussian", x.shape, dtype="float32", seed=5), (True, True)),
        (lambda b, x, s: b.op("gaussian", x.shape, dtype="float32", seed=0), (False, False)),
    ],
)
def test_ops_with_one_seed_draw_alike(draw, alike):
    assert twice(draw) == alike


def test_a_shuffle_loses_no_row():
    b = distir.Builder()
    b.output("y", b.op("index_select", b.input("x", [64]), b.op("randperm", n=64, dtype="int64"), axis=0))
    plan = distir.partition(distir.annotate(b.module(), MESH, {"x": "S[0], S[0]"}), SPLIT_ALL)
    y = distir.run(plan, {"x": np.arange(64)})["y"].tolist()
    assert sorted(y) == list(range(64)) != y


def test_an_op_with_a_generator_of_its_own_is_drawn_once():
    draws, rng = [], np.random.default_rng(0)

    def noise(x):
        draws.append(rng.standard_normal(x.shape, np.float32))
        return draws[-1]

    distir.register_op("test.noise", noise, random=True)
    try:
        module = distir.parse(
            '{\n(%0) = "pd_op.data" () {name:"x"} : () -> tensor<4x6xf32>\n'
            '(%1) = "test.noise" (%0) {} : (tensor<4x6xf32>) -> tensor<4x6xf32>\n'
            '(%2) = "pd_op.add" (%0, %1) {} : (tensor<4x6xf32>, tensor<4x6xf32>) -> tensor<4x6xf32>\n'
            '() = "builtin.shadow_output" (%2) {output_name:"y"} : (tensor<4x6xf32>) -> \n}\n'
        )
        plan = distir.partition(distir.annotate(module, MESH, {"x": "S[0], R", "y": "S[0], R"}))
        y = distir.run(plan, {"x": np.zeros((4, 6))})["y"]
    finally:
        del registry._OPS["test.noise"]
    assert len(draws) == 1 and np.array_equal(y, draws[0])


@pytest.mark.parametrize(
    "draw",
    [
        lambda paddle, x: paddle.multinomial(paddle.ones_like(x), 16).astype("float32"),
        lambda paddle, x: paddle.nn.functional.gumbel_softmax(x),
        lambda paddle, x: paddle.nn.functional.rrelu(x - 1, training=True),
        lambda paddle, x: paddle.standard_gamma(x + 2),
        lambda paddle, x: paddle._C_ops.exponential_(x + 1, 1.0),
    ],
)
def test_replicas_agree_on_what_only_paddle_can_draw(draw):
    paddle = pytest.importorskip("paddle")
    paddle.enable_static()
    with paddle.static.program_guard(program := paddle.static.Program()):
        x = paddle.static.data("x", [4, 16])
        paddle._pir_ops.set_persistable_value(draw(paddle, x) + x, "y")
    paddle.disable_static()
    plan = distir.partition(distir.annotate(distir.from_paddle(program), MESH, {"x": "S[0], R", "y": "R, R"}))
    # The simulator refuses replicas of an output that differ.
    assert np.ptp(distir.run(plan, {"x": np.zeros((4, 16))}, kernels="paddle")["y"], axis=0).any()
