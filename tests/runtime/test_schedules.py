"""The loop over micro-batches and async collectives, on the simulator."""

import numpy as np
import pytest
from distir.passes.usual_sizes import at_usual_sizes
from hypothesis import given, settings
from hypothesis import strategies as st
from resharding import layouts, meshes
from runtime.programs import by_hand, comm, like, numbers
from runtime.schedules import (
    FIRST,
    Boxed,
    Writer,
    one_f_one_b,
    overlapped,
    pipeline,
    pipeline_inputs,
    pipeline_outputs,
    resharded,
)

import distir
from distir import Tensor
from distir.convert.from_xdsl import read
from distir.convert.to_xdsl import write
from distir.errors import CompileError, RunError
from distir.formats.mlir import parse_mlir
from distir.graph.nodes import MICRO_BATCHES, WAIT, port
from distir.graph.phases import Phase, unrolled
from distir.runtime.check.checking import check
from distir.runtime.folder.files import write_folder
from distir.runtime.interpreter import Routine
from distir.runtime.memory import need_of
from distir.runtime.simulator import RankTraffic, simulate
from distir.runtime.verify import comm_sites, verify_comm_sites

QUICK = settings(max_examples=40, deadline=None, derandomize=True, database=None)


def assert_gradients(program, rows):
    inputs = pipeline_inputs(rows)
    got = distir.run(program, inputs)
    for name, want in pipeline_outputs(**inputs).items():
        np.testing.assert_allclose(got[name], want, rtol=1e-4, atol=1e-4)


@st.composite
def orders(draw, trips):
    """Any order in which no task of a chain of four overtakes the one before it."""
    done, order = [0] * 4, []
    while ready := [task for task, most in enumerate([trips, *done[:3]]) if done[task] < most]:
        order.append(draw(st.sampled_from(ready)))
        done[order[-1]] += 1
    return order


@QUICK
@given(st.data(), st.integers(1, 4), st.booleans())
def test_every_order_gives_the_whole_batch(data, trips, is_dynamic):
    rows = data.draw(st.integers(0, 7)) if is_dynamic else 4 * trips
    block = pipeline(-1 if is_dynamic else rows, trips, data.draw(orders(trips)))
    assert_gradients(Boxed(block), rows)
    assert_gradients(block, rows)


@pytest.mark.parametrize("order", [(), one_f_one_b(3)])
def test_a_pipeline_survives_text_and_folders(order, tmp_path):
    module = write(pipeline(12, 3, order))
    for again in distir.parse(distir.to_pir(module)), parse_mlir(distir.to_mlir(module)):
        assert distir.to_pir(write(read(again))) == distir.to_pir(module)
        assert_gradients(Boxed(read(again)), 12)
    write_folder(Boxed(read(module)), tmp_path / "ranks")
    assert_gradients(tmp_path / "ranks", 12)


def test_a_pipeline_is_checked_and_counted():
    program = Boxed(pipeline(12, 3, one_f_one_b(3)))
    assert {each.name for each in check(program)} == {"y", "dw1", "dw2"}
    traffic, rows = simulate(program, pipeline_inputs(12)).traffic, 6 * 3 * 4
    assert traffic[0] == RankTraffic(7, rows + 48, rows + 48)
    assert traffic[3] == RankTraffic(7, rows + 24, rows + 24)


def test_one_f_one_b_holds_less_than_all_forward_passes_first():
    orders = one_f_one_b(8), sorted(one_f_one_b(8))
    least, most = (need_of(Routine(Boxed(pipeline(256, 8, each)).graph(0)), 1).peak for each in orders)
    assert least < most / 2


def test_a_dynamic_pipeline_is_priced_at_its_usual_batch():
    priced = at_usual_sizes(pipeline(-1, 3, ()), {"x": (7, 4)})
    assert port(priced.outputs()["y"]).shape == (7, 2)
    assert [node.results[0].shape for node in priced.walk() if node.name == WAIT] == [(3, 3)] * 2


def test_a_wrong_order_is_refused_before_it_runs():
    with pytest.raises(CompileError, match="task 1 runs trip 1 before task 0"):
        unrolled(pipeline(4, 2, [0, 1, 1, 0, 2, 2, 3, 3]))


@pytest.mark.parametrize("reduction", ["sum", "max", "min", "prod"])
def test_an_uneven_batch_is_two_loops(reduction):
    """Of 7 rows of 2 elements, one micro-batch has 3 and the others 2."""
    b, whole, total = Writer(), None, None
    x = b.input("x", (3, 14), FIRST, "S[0]")
    for first, trips in (0, 1), (1, 2):
        b.phases.append(Phase([[]], trips))
        cut = {"dim": 1, "rows": 7, "of": 3, "first": first}
        rows = b.op("prim.micro_batch", "S[0]", x, **cut)
        whole = b.op("prim.collect", "S[0]", rows, whole, **cut)
        summed = b.op("prim.sum", "S[0]", rows, axes=(1,), keepdims=False)
        total = b.op("prim.accumulate", "S[0]", summed, total, reduce=reduction)
        b.phases.append(Phase([[]]))
    b.output("whole", whole)
    b.output("total", total)
    array = numbers(3, 14)
    sums = [array.reshape(3, 7, 2)[:, first::3].sum((1, 2)) for first in range(3)]
    got = distir.run(Boxed(b.block()), {"x": array})
    np.testing.assert_array_equal(got["whole"], array)
    np.testing.assert_allclose(got["total"], getattr(np, reduction)(sums, 0), rtol=1e-5)


def test_every_trip_draws_what_the_op_draws_outside_the_loop():
    b = Writer()

    def key():
        value = like(Tensor((2,), "int64"))
        return b.add("prim.random_key", [None], [value], salt=5)

    b.output("outside", key())
    b.phases.append(Phase([[]], 3))
    drawn = key()
    ends = {name: b.add("prim.accumulate", [drawn], [like(drawn)], reduce=name) for name in ("min", "max")}
    b.phases.append(Phase([[]]))
    for name, value in ends.items():
        b.output(name, value)
    got = distir.run(b.block(), {}, seed=3)
    assert got["min"].tolist() == got["max"].tolist() == got["outside"].tolist()


def test_tasks_share_no_constant_and_overwrite_nothing_of_each_other():
    b = Writer()
    x = b.input("x", (4, 2), distir.Mesh([0]), "R")
    b.phases.append(Phase([[]], 2, [0, 0, 2, 2, 1, 1]))
    rows, totals = b.op("prim.micro_batch", "R", x, dim=0, rows=4, of=2, first=0), []
    for name in "pd_op.tanh", "pd_op.exp_":
        b.task()
        summed = b.op("prim.sum", "R", b.op(name, "R", rows), axes=(0,), keepdims=False)
        totals.append(b.op("prim.accumulate", "R", summed, reduce="sum"))
    b.phases.append(Phase([[]]))
    for at, total in enumerate(totals):
        b.output(f"y{at}", total)
    text = Boxed(b.block()).text(0)
    assert text.count("pd_op.full_int_array") == 2 and text.count("pd_op.assign") == 1
    got = distir.run(distir.parse(text), {"x": (array := numbers(4, 2))})
    np.testing.assert_allclose(
        [got["y0"], got["y1"]], [np.tanh(array).sum(0), np.exp(array).sum(0)], atol=1e-5
    )


@pytest.mark.parametrize(("waits_first", "copies"), [(True, 0), (False, 1)])
def test_a_tensor_in_flight_is_neither_overwritten_nor_freed(waits_first, copies):
    b = Writer()
    x = b.op("pd_op.tanh", "S[0]", b.input("x", (8,), FIRST, "S[0]"))
    started = b.start("all_gather", x, FIRST, "R")
    whole = b.wait(started) if waits_first else None
    b.output("y", b.op("pd_op.exp_", "S[0]", x))
    b.output("whole", whole or b.wait(started))
    assert Boxed(b.block()).text(0).count("pd_op.assign") == copies


def test_a_task_does_not_overwrite_what_another_has_yet_to_wait_for():
    b = Writer()
    x = b.input("x", (8,), FIRST, "S[0]")
    b.phases.append(Phase([[]], 1, [0, 2, 1]))
    started = b.start("all_gather", x := b.op("pd_op.tanh", "S[0]", x), FIRST, "R")
    b.task()
    b.wait(started)
    b.task()
    b.op("pd_op.exp_", "S[0]", x)
    assert Boxed(b.block()).text(0).count("pd_op.assign") == 1


def test_a_wait_takes_no_memory_and_ends_the_life_of_what_was_sent():
    b = Writer()
    x = b.input("x", (8,), FIRST, "S[0]")
    started = b.start("all_gather", b.op("pd_op.tanh", "S[0]", x), FIRST, "R")
    b.output("y", b.op("pd_op.exp", "S[0]", x))
    b.output("whole", b.wait(started))
    footprints = Routine(Boxed(b.block()).graph(0)).footprints(lambda value: value.tensor.nbytes)
    assert [(during, after) for _, during, after in footprints] == [(16, 16), (48, 48), (64, 64), (64, 48)]


@QUICK
@given(st.data(), st.sampled_from([(5, 8), (-1, 8)]))
def test_async_steps_give_the_bits_and_the_traffic_of_blocking_ones(data, shape):
    mesh = data.draw(meshes(6))
    source = data.draw(layouts(mesh, 2))
    target = data.draw(layouts(data.draw(st.one_of(st.just(mesh), meshes(6))), 2, ()))
    block, inputs = (
        resharded(Tensor(shape), source, target),
        {"x0": numbers(5, 8), "x1": numbers(5, 8, seed=1)},
    )
    want, got = (simulate(Boxed(each), inputs) for each in (block, read(write(overlapped(block)))))
    assert got.traffic == want.traffic
    for at in 0, 1:
        np.testing.assert_array_equal(got.outputs[f"y{at}"], want.outputs[f"y{at}"])
        np.testing.assert_allclose(got.outputs[f"y{at}"], inputs[f"x{at}"], atol=1e-4)


def started(op):
    name, takes, gives, attrs = op
    return name, takes, gives, {**attrs, "async": True}


SUM, WAITS = comm("all_reduce", group=(0, 1), reduce="sum"), comm("wait")
SEND, RECV = (
    [comm(name, takes=name == "send", gives=name == "recv", peer=peer) for peer in (0, 1)]
    for name in ("send", "recv")
)


def test_an_async_send_does_not_wait_for_its_receive():
    program = by_hand({0: [started(SEND[1]), RECV[1]], 1: [started(SEND[0]), started(RECV[0]), WAITS]})
    assert distir.run(program, {"x": np.arange(4)})["y"].tolist() == [2, 3, 0, 1]


@pytest.mark.parametrize(
    ("ranks", "message"),
    [
        (
            {0: [started(RECV[1]), WAITS, started(SEND[1])], 1: [started(RECV[0]), WAITS, started(SEND[0])]},
            r"deadlock: rank 0 waits in comm\.send/recv.* for rank 1, which waits in",
        ),
        ({0: [started(SEND[1])], 1: []}, "deadlock: rank 0 .* for rank 1, which has finished"),
        ({0: [RECV[1], started(SUM), WAITS], 1: [started(SUM), WAITS, SEND[0]]}, "deadlock"),
        ({0: [started(SUM), WAITS], 1: [SUM]}, r"mismatched.*reduce=sum, async\).*reduce=sum\)"),
    ],
)
def test_the_verifier_refuses_async_ops_that_cannot_end(ranks, message):
    with pytest.raises(RunError, match=message):
        distir.Session(by_hand(ranks))


@pytest.mark.parametrize(
    ("order", "message"),
    [((0, 1, 2) * 3, None), (sorted((0, 1, 2) * 3), "which waits in"), ((0, 1, 2) * 2, "which has finished")],
)
def test_the_verifier_follows_the_order_of_each_rank(order, message):
    """The first stage is one trip ahead, so the second may not wait for three before it answers."""
    program = Boxed(pipeline(12, 3, one_f_one_b(3)))
    graphs = {rank: program.graph(rank) for rank in range(4)}
    for rank in 2, 3:
        (loop,) = (node for node in graphs[rank].nodes if node.name == MICRO_BATCHES)
        loop.attrs = {"trips": len(order) // 3, "order": order}
    sites = {rank: comm_sites(graph, rank) for rank, graph in graphs.items()}
    if message is None:
        verify_comm_sites(sites)
    else:
        with pytest.raises(RunError, match=message):
            verify_comm_sites(sites)
