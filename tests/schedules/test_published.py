"""What the published runs need of pipelines and marks."""

from collections import Counter
from functools import partial

import numpy as np
from random_programs import assert_same
from random_steps import Step, perceptron

import distir
from distir.graph.nodes import Block

SLOW_NETWORK = "machines=2,devices=2,intra=1e9,inter=1e3,latency=0,flops=1e6"


def counts(plan, rank=0):
    return Counter(node.name.removeprefix("pd_op.") for node in Block(plan.graph(rank).nodes).walk())


def checked(module, inputs, mesh="2", shard=None, **options):
    plan = distir.partition(distir.annotate(module, mesh, shard), **options)
    assert_same(distir.run(plan, inputs, state=True), distir.run(module, inputs, state=True))
    return plan


def marked_step(rows=8, width=6):
    step = Step(rows, width)
    return step, step.data("x", step.numbers.standard_normal((rows, width)))


def test_a_rate_that_is_a_parameter_leaves_the_backward_pass_on_its_stages():
    step, x = marked_step()
    rate = step.b.parameter("rate", [1], "float64")
    step.inputs["rate"], full = np.array([0.5]), step.b.full
    step.b.full = lambda shape, value, dtype: rate if value == 0.5 else full(shape, value, dtype)
    for _ in range(4):
        x = step.tanh(step.matmul(x, step.weight(6, 6)))
    module = step.finish(x, step.squared_error, clips=True)
    plan = checked(module, step.inputs, stages=["w0", "w2"], micro_batches=2)
    assert [counts(plan, rank)["matmul_grad"] for rank in (0, 1)] == [2, 2]


def test_replicas_share_a_transfer_between_machines():
    module, inputs = perceptron()
    whole = {"x": "R, R", "w*": "R, R"}
    plan = checked(module, inputs, "2x2", whole, stages=["w0", "w2"], micro_batches=2, cluster=SLOW_NETWORK)
    hand_overs = [node for node in plan.scheduled.walk() if node.attrs.get("async")]
    activations = [node.results[0] for node in hand_overs if node.results[0].shape == (4, 6)]
    assert len(activations) >= 2
    assert not any(value.layout.is_replicated for value in activations)


def test_an_expanded_op_keeps_its_mark():
    step, x = marked_step(rows=512)
    x, attrs = step.matmul(x, step.weight(6, 6)), {"mode": "upscale_in_train"}
    y, mask = step.b.multi("dropout", x, None, 0.25, fwd_recompute_id=0, **attrs)
    step.note(y, [x], lambda g: [step.b.op("dropout_grad", mask, g, 0.25, **attrs)])
    module = step.finish(step.matmul(y, step.weight(6, 6)), step.squared_error)
    options = {"shard": {"x": "S[0]"}, "cost": distir.CostModel(0.0, 10.0, 1e3)}
    plans = [checked(module, step.inputs, recompute=mode, **options) for mode in ("none", "marked")]
    assert [counts(plan)["prim.random"] for plan in plans] == [1, 2]
    assert distir.parse(plans[1].text(0))


def test_a_region_within_another_keeps_its_result():
    step, x = marked_step()
    for region in (1, 0):
        x = step.tanh(step.matmul(x, step.weight(6, 6), fwd_recompute_id=0), fwd_recompute_id=region)
    x = step.matmul(step.tanh(x, fwd_recompute_id=0), step.weight(6, 6))
    plan = checked(step.finish(x, step.squared_error), step.inputs, "1", recompute="marked")
    assert (counts(plan)["matmul"], counts(plan)["tanh"]) == (3 + 1, 3 + 1)


def test_an_op_is_not_repeated_for_its_statistics_alone():
    step, x = marked_step(width=32)
    x, gain = step.matmul(x, step.weight(32, 32)), step.weight(32)
    y, *saved = step.b.multi("layer_norm", x, gain, None, fwd_recompute_id=0)
    step.note(y, [x, gain], lambda g: step.b.multi("layer_norm_grad", x, gain, None, *saved, g))
    module = step.finish(step.matmul(y, step.weight(32, 32)), step.squared_error)
    assert counts(checked(module, step.inputs, "1", recompute="marked"))["layer_norm"] == 1


def test_work_on_saved_values_waits_for_the_backward_task_that_needs_it():
    step, x = marked_step()
    b = step.b

    def gradient(x, w, g):
        slope = b.op("cos", x)
        through, w_grad = b.multi("matmul_grad", b.op("sin", x), w, g)
        return b.op("multiply", slope, through), w_grad

    x = step.matmul(x, step.weight(6, 6))
    for w in [step.weight(6, 6) for _ in range(4)]:
        x = step.note(b.op("matmul", b.op("sin", x), w), [x, w], partial(gradient, x, w))
    module, stages = step.finish(x, step.squared_error), ["w0", "w2", "w3", "w4"]
    plan = checked(module, step.inputs, stages=stages, micro_batches=2, schedule="interleaved")
    tasks = [Counter(node.name for node in task) for phase in plan.timeline.phases for task in phase.tasks]
    assert [task["pd_op.cos"] for task in tasks if task["pd_op.matmul_grad"]] == [1] * 4
