import numpy as np
import pytest
from ml_dtypes import bfloat16
from models import assert_matches_one_device, mlp_module
from random_programs import assert_same
from random_steps import Step, perceptron

import distir
from distir.errors import CompileError
from distir.graph.nodes import MICRO_BATCHES

PAIR = distir.Mesh([0, 1])
SLOW = distir.CostModel(latency=0.0, flops=1e6)


def cut(module, count, **options):
    return distir.partition(distir.annotate(module, PAIR), SLOW, auto=True, micro_batches=count, **options)


def loops(plan):
    return [node for node in plan.graph(0).nodes if node.name == MICRO_BATCHES]


def names_in_loops(plan):
    return [node.name for loop in loops(plan) for node in loop.blocks[0].nodes]


def assert_right(module, plan, inputs):
    assert_same(distir.run(plan, inputs, state=True), distir.run(module, inputs, state=True))


def test_the_body_stands_once_and_bounds_the_activations():
    module, inputs = perceptron(rows=256)
    plans = {count: cut(module, count) for count in (1, 4, 16)}
    assert len(plans[4].text(0).splitlines()) == len(plans[16].text(0).splitlines())
    assert plans[16].report.peak_bytes < plans[4].report.peak_bytes < plans[1].report.peak_bytes / 2
    assert_right(module, plans[16], inputs)


@pytest.mark.parametrize(("rows", "count", "trips"), [(7, 3, [1, 2]), (10, 4, [2, 2]), (3, 8, [3])])
def test_an_uneven_batch_gives_the_result_of_the_whole(rows, count, trips):
    module, inputs = perceptron(rows=rows)
    plan = cut(module, count)
    assert [loop.attrs["trips"] for loop in loops(plan)] == trips
    assert_right(module, plan, inputs)


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("criterion", ["cross_entropy", "squared_error"])
def test_a_count_over_the_batch_does_not_part_forward_from_backward(criterion, is_dynamic):
    step = Step(12, 5, is_dynamic=is_dynamic)
    x = step.embedded(step.data("ids", step.numbers.integers(7, size=(12, 3))), step.weight(7, 5))
    x = step.matmul(step.dropout(step.tanh(x)), step.weight(5, 5))
    module = step.finish(x, getattr(step, criterion), clips=True)
    plan = cut(module, 5)
    assert {"pd_op.matmul", "pd_op.matmul_grad", "prim.random"} <= set(names_in_loops(plan))
    assert "pd_op.sgd_" not in names_in_loops(plan)
    assert_right(module, plan, step.inputs)


def test_batch_norm_is_never_cut():
    b = distir.Builder()
    x, stats = b.input("x", [8, 4]), [b.parameter(name, [4]) for name in ("mean", "variance", "gain", "bias")]
    attrs = {"is_test": False, "momentum": 0.9, "epsilon": 1e-5, "data_format": "NCHW"}
    y = b.op("batch_norm", x, *stats, use_global_stats=False, trainable_statistics=False, **attrs)
    b.output("y", b.op("matmul", y, b.parameter("w", [4, 64])))
    plan = distir.partition(distir.annotate(b.module(), distir.Mesh([0])), micro_batches=4)
    assert [name for name in names_in_loops(plan) if not name.startswith("prim.")] == ["pd_op.matmul"]
    assert "pd_op.batch_norm" in [node.name for node in plan.graph(0).nodes]
    assert_matches_one_device(b.module(), plan)


def test_narrow_gradients_are_added_up_in_float32():
    step = Step(512, 1, dtype="bfloat16")
    x = step.matmul(step.data("x", np.ones((512, 1), bfloat16)), step.weight(1, 1))
    step.inputs["w0"] = np.ones((1, 1), bfloat16)
    plan = distir.partition(distir.annotate(step.finish(x, step.squared_error), "1"), micro_batches=512)
    assert distir.run(plan, step.inputs, state=True)["w0"].item() == 0  # in bfloat16 the sum would stop at 1


def test_dynamic_inputs_that_would_broadcast_are_refused():
    b = distir.Builder()
    b.output("y", b.op("add", b.input("a", [-1, 4]), b.input("b", [-1, 4])))
    plan = distir.partition(distir.annotate(b.module(), "1"), micro_batches=4)
    with pytest.raises(distir.DistirError, match="differ in size"):
        distir.run(plan, {"a": np.ones((4, 4), "float32"), "b": np.ones((1, 4), "float32")})


def test_a_step_that_does_not_fit_whole_is_cut_unasked():
    module, inputs = perceptron(layers=1, rows=4096)
    module = distir.annotate(module, PAIR, {"x": "S[0]"})
    plan = distir.partition(module, SLOW, memory=inputs["x"].nbytes)
    assert loops(plan) and plan.report.peak_bytes <= inputs["x"].nbytes
    assert_right(module, plan, inputs)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"micro_batches": 0}, "a number from 1 to 16384 for micro_batches"),
        ({"micro_batches": 2.5}, "a number from 1 to 16384 for micro_batches"),
        ({"stages": 3}, "3 stages do not divide the mesh's first axis, d0=2"),
        ({"stages": ["w2", "w1"]}, "the stage of 'w1' must begin after that of 'w2'"),
        ({"stages": "w1,nothing"}, "no weight matches 'nothing'"),
        ({"stages": 2, "schedule": "interleaved:4"}, "cannot be cut into 8 pieces"),
        ({"stages": "w1,w2,x", "schedule": "interleaved"}, "needs 2 names for each stage"),
        ({"schedule": "gpipe"}, r"1f1b, interleaved\[:CHUNKS\] or zero-bubble"),
        ({"recompute": True}, "auto, marked, all or none"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(distir.DistirError, match=cause):
        distir.partition(distir.annotate(mlp_module(8, 4, 6), PAIR), **options)


def test_stages_are_cut_from_one_mesh():
    module = distir.annotate(distir.annotate(mlp_module(8, 4, 6), PAIR, {"w1": "R"}), [2, 3], {"w2": "R"})
    with pytest.raises(CompileError, match="stages are cut from one mesh, but the program has 2"):
        distir.partition(module, stages=2)


def test_the_choice_says_how_many_micro_batches_there_really_are():
    assert cut(perceptron(rows=3)[0], 8).choice.micro_batches == 3
    b = distir.Builder()
    b.output("y", b.op("softmax", b.input("x", [4]), axis=0))
    assert cut(b.module(), 2).choice.micro_batches == 1
