import re

import pytest
from distir.passes.timeline.links import Link
from distir.passes.timeline.meter import Transfer
from random_programs import assert_same
from random_steps import Step, perceptron

import distir
from distir.errors import CompileError

SLOW = distir.CostModel(latency=0.0, bandwidth=1e9, flops=1e9)


def count(plan, op):
    return plan.text(0).count(f'"{op}"')


def assert_right(module, plan, inputs):
    assert_same(distir.run(plan, inputs, state=True), distir.run(module, inputs, state=True))


def sharded(layers, rows, width):
    module, inputs = perceptron(layers, rows, width)
    return distir.annotate(module, "dp=4", {"x": "S[0]", "w*": "S[0]"}), inputs


def test_cheap_ops_are_recomputed_before_dear_ones():
    step = Step(512, 32)
    x = step.data("x", step.numbers.standard_normal((512, 32)))
    for _ in range(12):
        x = step.matmul(step.dropout(step.tanh(x)), step.weight(32, 32))
    module = distir.annotate(step.finish(x, step.squared_error), "1")
    free = distir.partition(module, SLOW)
    plans = [
        distir.partition(module, SLOW, memory=free.report.peak_bytes * share, micro_batches=1)
        for share in (0.7, 0.4)
    ]
    assert count(plans[0], "pd_op.matmul") == 12 < count(plans[1], "pd_op.matmul") <= 24
    assert free.report.seconds < plans[0].report.seconds < plans[1].report.seconds
    assert count(plans[1], "pd_op.dropout") > 12
    for plan in plans:
        assert_right(module, plan, step.inputs)


def test_a_long_chain_keeps_about_the_root_of_its_length():
    module, inputs = perceptron(layers=64, rows=2048, width=4)
    plan = distir.partition(
        distir.annotate(module, "1"), SLOW, memory=22 * inputs["x"].nbytes, micro_batches=1
    )
    assert count(plan, "pd_op.matmul") <= 2 * 64


def test_marks_are_honoured_without_a_bound():
    module, inputs = perceptron(layers=6, rows=256, marked=range(4))
    module = distir.annotate(module, "1")
    plans = {mode: distir.partition(module, recompute=mode) for mode in ("none", "marked", "auto")}
    # Each region's output is kept, since the next region starts from it.
    assert [count(plan, "pd_op.tanh") for plan in plans.values()] == [6, 8, 8]
    assert plans["auto"].report.peak_bytes == plans["none"].report.peak_bytes - 2 * inputs["x"].nbytes
    assert_right(module, plans["auto"], inputs)


def test_none_refuses_what_only_recomputation_fits_and_says_what_takes_the_memory():
    module, inputs = perceptron(layers=16, rows=1024, width=8)
    options = {"memory": 12 * inputs["x"].nbytes, "micro_batches": 1}
    assert distir.partition(distir.annotate(module, "1"), **options).has_recomputed
    with pytest.raises(
        CompileError, match=r"with 1\.\d+ MB of activations, .* the largest is 1024x8xfloat64"
    ):
        distir.partition(distir.annotate(module, "1"), recompute="none", **options)


def test_sharded_weights_are_gathered_again_and_gradients_reduced_as_they_are_made():
    module, inputs = sharded(layers=16, rows=256, width=128)
    weight, activation = inputs["w0"].nbytes, inputs["x"].nbytes // 4
    plan = distir.partition(
        module,
        distir.CostModel(0.0, 1e12, 1e9),
        memory=7 * weight + 19 * activation,
        recompute="none",
        micro_batches=1,
    )
    ops = re.findall(r'"(?:pd_op|comm)\.(matmul_grad|reduce_scatter)"', plan.text(0))
    assert ops == ["matmul_grad", "reduce_scatter"] * 16
    assert_right(module, plan, inputs)


def test_traffic_hides_behind_work_within_the_bound():
    module, inputs = sharded(layers=8, rows=1024, width=256)
    figures = {"latency": 0.0, "bandwidth": 4e7, "flops": 2e9}
    blocking = distir.partition(module, distir.CostModel(**figures))
    work = blocking.report.flops / figures["flops"]
    for memory in None, blocking.report.peak_bytes * 0.9:
        plan = distir.partition(module, distir.CostModel(**figures, overlap=True), memory=memory)
        assert plan.report.seconds < 1.1 * work < 0.85 * blocking.report.seconds
        assert "comm.wait" in plan.text(0) and plan.report.peak_bytes <= (memory or float("inf"))
    assert "comm.wait" not in blocking.text(0)
    assert_right(module, plan, inputs)


def test_groups_share_a_link_and_one_groups_transfers_take_turns():
    link = Link()
    flights = [link.start(now, Transfer(2.0, None, group)) for now, group in [(0, "a"), (0, "a"), (1, "b")]]
    assert [flight.landing() for flight in flights] == [3, 6, 5]
