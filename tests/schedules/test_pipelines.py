import pytest
from models import assert_matches_one_device, mlp_module, random_inputs
from random_programs import assert_same
from random_steps import Step, perceptron

import distir

FREE_LINKS = distir.CostModel(latency=0.0, bandwidth=1e18, flops=1e9)


def staged(module, stages, cost=FREE_LINKS, **options):
    return distir.partition(distir.annotate(module, f"pp={stages}"), cost, stages=stages, **options)


def homes(plan):
    return {name: port.layout.mesh.ids for name, port in plan.manifest.inputs.items()}


def assert_right(module, plan, inputs):
    assert_same(distir.run(plan, inputs, state=True), distir.run(module, inputs, state=True))


def test_stages_that_wait_for_each_other_are_no_quicker_than_one_device():
    module = mlp_module(1, 64, 64, layers=4)
    alone = distir.partition(distir.annotate(module, "1"), FREE_LINKS).report.seconds
    assert staged(module, 4, micro_batches=1).report.seconds == pytest.approx(alone)


@pytest.mark.parametrize(
    ("schedule", "idle"), [("1f1b", 3), ("interleaved:1", 3), ("interleaved", 1.5), ("zero-bubble", 1)]
)
def test_the_bubble_is_that_of_the_formula(schedule, idle):
    """Four stages idle for so many times one micro-batch's work on a stage."""
    module, _ = perceptron(layers=8, rows=16 * 128, width=256)
    plan = staged(module, 4, micro_batches=16, schedule=schedule)
    work = max(lane.work_seconds for lane in plan.timeline.timed_lanes)
    assert plan.report.seconds / work == pytest.approx(1 + idle / 16, abs=0.02)


@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
def test_memory_does_not_grow_with_the_number_of_micro_batches(schedule):
    def held(count):
        module, inputs = perceptron(layers=8, rows=64 * count, width=16)
        plan = staged(module, 4, micro_batches=count, schedule=schedule)
        return [plan.loads[rank].peak_bytes - inputs["x"].nbytes * (rank == 0) for rank in plan.ranks]

    one_transfer = 64 * 16 * 8  # a receive may be posted a task earlier or later
    assert held(64) == pytest.approx(held(8), abs=one_transfer)


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zero-bubble", "zero-bubble:2"])
def test_tied_weights_and_skip_connections(schedule):
    step = Step(8, 6)
    table = step.weight(7, 6)
    x = first = step.embedded(step.data("ids", step.numbers.integers(7, size=(8, 3))), table)
    for _ in range(8):
        x = step.tanh(step.matmul(x, step.weight(6, 6)))
    module = step.finish(step.matmul(step.add(x, first), table, flipped=True), step.cross_entropy, clips=True)
    plan = staged(module, 3, micro_batches=4, schedule=schedule)
    for rank in plan.ranks:
        own = [name for name, ranks in homes(plan).items() if name[0] == "w" and ranks == (rank,)]
        assert plan.text(rank).count('"pd_op.sgd_"') == len(own) > 0
    assert_right(module, plan, step.inputs)


def test_annotated_stages_make_their_own_gradients_and_send_only_activations():
    module, inputs = perceptron(layers=4, rows=4, width=64)
    for rank, weights in enumerate(["w[01]", "w[23]"]):
        module = distir.annotate(module, [rank], {weights: "R"})
    for options in {}, {"micro_batches": 2}, {"schedule": "zero-bubble"}:
        plan = distir.partition(module, **options)
        assert [plan.text(rank).count('"pd_op.sgd_"') for rank in (0, 1)] == [2, 2]
        assert [load.received_bytes for load in plan.loads.values()] == [inputs["x"].nbytes] * 2
        assert_right(module, plan, inputs)


def test_stages_are_balanced_by_cost_or_begin_where_they_are_named():
    step = Step(8, 16)
    x = step.data("x", step.numbers.standard_normal((8, 16)))
    for _ in range(5):
        x = step.tanh(step.matmul(x, step.weight(16, 16)))
    module = step.finish(step.matmul(x, step.weight(16, 64)), step.squared_error)
    assert [homes(staged(module, 2))[f"w{at}"] for at in (4, 5)] == [(0,), (1,)]
    named = distir.partition(distir.annotate(module, "2"), stages=["w0", "w2"])
    assert [homes(named)[f"w{at}"] for at in (1, 2)] == [(0,), (1,)]


def test_a_forward_program_pipelines_too():
    module = mlp_module(64, 32, 32, layers=4)
    alone = distir.partition(distir.annotate(module, "1"), FREE_LINKS).report.seconds
    plan = staged(module, 4, micro_batches=16)
    assert plan.report.seconds == pytest.approx(alone / 4 * (1 + 3 / 16), rel=0.02)
    assert_matches_one_device(module, plan, {name: x / 2 for name, x in random_inputs(module).items()})


def test_more_micro_batches_in_flight_hide_the_transfers():
    module, _ = perceptron(layers=4, rows=32 * 16, width=64)
    cost = distir.CostModel(latency=0.0, bandwidth=1e8, flops=1e9, overlap=True)
    seconds = {
        name: staged(module, 2, cost, micro_batches=32, schedule=name).report.seconds
        for name in ("1f1b", "interleaved:1")
    }
    assert seconds["interleaved:1"] < 0.95 * seconds["1f1b"]


def test_both_loops_of_an_uneven_batch_are_pipelined():
    module, inputs = perceptron(layers=4, rows=7, width=64)
    annotated = distir.annotate(distir.annotate(module, [0], {"w[01]": "R"}), [1], {"w[23]": "R"})
    for plan in staged(module, 2, micro_batches=3), distir.partition(annotated, micro_batches=3):
        assert [load.received_bytes for load in plan.loads.values()] == [inputs["x"].nbytes] * 2
        assert_right(module, plan, inputs)
