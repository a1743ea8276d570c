"""Ops that need a global position or a whole dimension, compiled with that dimension split."""

import numpy as np
import pytest
from ops.harness import floats, integers

import distir
from distir.runtime.simulator import simulate

PAIR, SQUARE = distir.Mesh([0, 1]), distir.Mesh([[0, 1], [2, 3]])
SLOW_COMPUTE = distir.CostModel(latency=0.0, flops=1.0)
"""Makes the planner split every op that it can."""


def compiled(build, inputs, placements, mesh=PAIR, cost=None):
    b = distir.Builder()
    b.output("y", build(b, *(b.input(name, x.shape, x.dtype.name) for name, x in inputs.items())))
    module = b.module()
    return module, distir.partition(distir.annotate(module, mesh, placements), cost)


def collectives(plan):
    return [node.name for node in plan.graph(0).nodes if node.name.startswith("comm.")]


def sliced(b, x):
    return b.op("slice", x, (1,), (3,), axes=(0,), infer_flags=(1,), decrease_axis=())


@pytest.mark.parametrize("cost", [None, SLOW_COMPUTE])
@pytest.mark.parametrize(
    ("build", "x", "expected"),
    [
        (lambda b, x: b.op("argmax", x, 0, keepdims=False, flatten=False, dtype="int64"), [1, 7, 9, 2], 2),
        (lambda b, x: b.multi("topk", x, 3, axis=0, largest=True)[1], [5, 1, 4, 3], [0, 2, 3]),
        (
            lambda b, x: b.op("cumsum", x, 0, flatten=False, exclusive=False, reverse=False),
            [1] * 4,
            [1, 2, 3, 4],
        ),
        (lambda b, x: b.op("softmax", x, axis=0), [0] * 4, [0.25] * 4),
        (lambda b, x: b.op("layer_norm", x, None, None, begin_norm_axis=0), [1, 1, 3, 3], [-1, -1, 1, 1]),
        (sliced, [0, 1, 2, 3], [1, 2]),
        (lambda b, x: b.op("concat", [x, x], 0), [0, 1, 2], [0, 1, 2, 0, 1, 2]),
        (lambda b, x: b.op("pad", x, 9.0, paddings=(1, 2)), [0, 1, 2], [9, 0, 1, 2, 9, 9]),
        (lambda b, x: b.op("tril", x, diagonal=0), np.ones((4, 4)), np.tri(4)),
    ],
)
def test_the_first_dimension_is_split(build, x, expected, cost):
    inputs = {"x": np.float32(x)}
    _, plan = compiled(build, inputs, {"x": "S[0]"}, cost=cost)
    np.testing.assert_allclose(distir.run(plan, inputs)["y"], expected, atol=1e-4)


def test_the_padding_index_is_global():
    inputs = {"ids": np.array([1, 4]), "table": floats(6, 2)}
    _, plan = compiled(
        lambda b, *x: b.op("embedding", *x, padding_idx=1), inputs, {"ids": "R", "table": "S[0]", "y": "P"}
    )
    assert collectives(plan) == []
    np.testing.assert_array_equal(distir.run(plan, inputs)["y"], [[0, 0], inputs["table"][4]])


def test_replicas_share_a_dropout_mask_and_shards_do_not():
    inputs = {"x": np.ones(64, np.float32)}
    module, plan = compiled(
        lambda b, x: b.op("dropout", x, None, 0.5, mode="upscale_in_train"),
        inputs,
        {"[xy]": "S[0], R"},
        SQUARE,
    )
    outputs, shards, _ = simulate(plan, inputs, seed=3)
    masks = [shards[rank]["y"].tolist() for rank in range(4)]
    assert masks[0] == masks[1] != masks[2] == masks[3]
    assert collectives(plan) == []
    np.testing.assert_array_equal(outputs["y"], distir.run(module, inputs, seed=3)["y"])
    assert not np.array_equal(outputs["y"], distir.run(module, inputs, seed=4)["y"])


def test_two_random_ops_draw_different_values():
    inputs = {"x": np.full(64, 0.5, np.float32)}
    module, plan = compiled(
        lambda b, x: b.op("subtract", b.op("bernoulli", x), b.op("bernoulli", x)), inputs, {"[xy]": "S[0]"}
    )
    difference = distir.run(plan, inputs)["y"]
    assert set(difference) == {-1, 0, 1}
    np.testing.assert_array_equal(difference, distir.run(module, inputs)["y"])


def test_a_split_vocabulary_is_never_gathered():
    def step(b, ids, table):
        hidden = b.op("layer_norm", b.op("embedding", ids, table), None, None, begin_norm_axis=1)
        logits = b.op("matmul", hidden, table, transpose_x=False, transpose_y=True)
        labels = b.op("unsqueeze", ids, (1,))
        softmax, loss = b.multi("cross_entropy_with_softmax", logits, labels)
        return b.op("cross_entropy_with_softmax_grad", labels, softmax, loss)

    inputs = {"ids": integers(6, low=0, high=1001), "table": floats(1001, 8)}
    placements = {"ids": "R", "table": "S[0]", "y": "S[1]"}
    module, plan = compiled(step, inputs, placements, cost=distir.CostModel(latency=1e-9))
    assert collectives(plan) == ["comm.all_reduce"] * 3
    assert plan.report.received_bytes == 4 * 6 * (8 + 1 + 2)
    np.testing.assert_allclose(distir.run(plan, inputs)["y"], distir.run(module, inputs)["y"], atol=1e-3)


def test_topk_gathers_only_candidates():
    inputs = {"x": floats(2, 48_000)}
    module, plan = compiled(
        lambda b, x: b.multi("topk", x, 3)[1], inputs, {"x": "S[1]"}, cost=distir.CostModel(latency=0.0)
    )
    assert plan.report.received_bytes < inputs["x"].nbytes / 100
    np.testing.assert_array_equal(distir.run(plan, inputs)["y"], distir.run(module, inputs)["y"])


@pytest.mark.parametrize(("is_test", "state"), [(False, {"mean", "variance"}), (True, set())])
def test_batch_norm_updates_its_statistics_only_in_training(is_test, state):
    inputs = {"x": floats(5, 3), "mean": floats(3), "variance": floats(3, low=1)}
    _, plan = compiled(
        lambda b, *x: b.op("batch_norm_", *x, None, None, is_test=is_test, momentum=0.75),
        inputs,
        {"[xy]": "S[0]"},
        cost=SLOW_COMPUTE,
    )
    results = distir.run(plan, inputs, state=True)
    assert set(results) == {"y", *state}
    if state:
        np.testing.assert_allclose(
            results["mean"], 0.75 * inputs["mean"] + 0.25 * inputs["x"].mean(0), atol=1e-6
        )


def test_unique_has_the_dtypes_that_paddle_gives_and_not_those_it_declares():
    module = distir.parse(
        """{
    (%0) = "pd_op.data" () {dtype:int64,name:"x",shape:[3]} : () -> tensor<3xi64>
    (%1, %2, %3, %4) = "pd_op.unique" (%0) {axis:[],dtype:int32} : (tensor<3xi64>)
        -> tensor<-1xf32>, <<NULL TYPE>>, tensor<3xf32>, <<NULL TYPE>>
    () = "builtin.shadow_output" (%1) {output_name:"values"} : (tensor<-1xf32>) ->
    () = "builtin.shadow_output" (%3) {output_name:"inverse"} : (tensor<3xf32>) ->
}""".replace("\n        ->", " ->")
    )
    results = distir.run(module, {"x": np.array([2**40 + 1, 5, 5])})
    np.testing.assert_array_equal(results["values"], np.array([5, 2**40 + 1]), strict=True)
    np.testing.assert_array_equal(results["inverse"], np.int32([1, 0, 0]), strict=True)
