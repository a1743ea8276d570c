"""Each collective is put down to what really binds the layouts around it."""

from pathlib import Path

import pytest
from cluster_files import cluster_dict, write_cluster
from distir.passes.explain.folding import runs
from distir.passes.names import glob
from distir.passes.splices import split_splice
from hypothesis import given, settings
from hypothesis import strategies as st
from random_programs import COSTS, RandomProgram

import distir
from distir.graph.nodes import STEP, WHILE, Block, Node, Value
from distir.passes import CauseKind
from distir.planning.step import LOCAL_KINDS

PAIR = distir.Mesh([0, 1], names=("tp",))
FREE_TALK = distir.CostModel(latency=0, flops=1e6)


def matmul(b, x, y):
    return b.op("matmul", x, y, transpose_x=False, transpose_y=False)


def explained(b, placements, **options):
    module = distir.parse(distir.to_pir(b.module()), "model.pir")
    return distir.explain(distir.partition(distir.annotate(module, PAIR, placements), **options))


def reasons(collective):
    (move,) = collective.moves
    return {reason.side: (reason.kind, reason.site.name or reason.site.op) for reason in move.reasons}


def lines(sites):
    return [location.line for location in sites.locations]


def test_megatron_all_reduce_lies_between_two_weights(mlp):
    inner, last = distir.explain(distir.partition(mlp(layers=4))).collectives
    (move,) = inner.moves
    assert (inner.kind, inner.axes, inner.times, last.times) == ("all_reduce", (1,), 3, 1)
    assert (str(move.before), str(move.after)) == ("S[0], P", "S[0], R")
    assert (move.maker.op, move.user.op, lines(move.user)) == ("pd_op.matmul", "pd_op.tanh", [8, 14, 20])
    assert reasons(inner) == {
        "before": (CauseKind.INPUT, "l*_down"),
        "after": (CauseKind.INPUT, "l*_up"),
        "here": (CauseKind.RULE, "pd_op.tanh"),
    }
    before, after, _ = move.reasons
    assert (lines(before.site), lines(after.site), lines(after.through)) == (
        [6, 12, 18],
        [9, 15, 21],
        [10, 16, 22],
    )
    assert reasons(last)["after"] == (CauseKind.OUTPUT, "y")
    assert inner.dearest.received_bytes == move.received_bytes == 3 * 32 * 4096 * 4


def test_an_inherited_split_is_put_down_to_the_annotation_that_it_came_from():
    b = distir.Builder()
    hidden = b.op("tanh", matmul(b, b.input("x", [8, 64]), b.parameter("w1", [64, 256])))
    b.fetch("y", matmul(b, hidden, b.parameter("w2", [256, 64])))
    (collective,) = explained(b, {"w1": "S[1]"}).collectives
    assert reasons(collective) == {"before": (CauseKind.INPUT, "w1"), "after": (CauseKind.FETCH, "y")}


def test_a_split_that_nothing_asks_for_is_the_searchs_own():
    b = distir.Builder()
    b.fetch("y", matmul(b, b.input("x", [64, 64]), b.parameter("w", [64, 64])))
    (collective,) = explained(b, {"x": "R", "w": "R"}, cost=FREE_TALK).collectives
    assert reasons(collective) == {"before": (CauseKind.SEARCH, ""), "after": (CauseKind.FETCH, "y")}


def test_a_layout_that_auto_chose_is_not_called_an_annotation():
    b = distir.Builder()
    b.fetch("y", matmul(b, b.input("x", [8, 64]), b.parameter("w", [64, 1024])))
    (collective,) = explained(b, {"x": "R"}, auto=True, memory=200_000).collectives
    assert reasons(collective)["before"] == (CauseKind.FREE_INPUT, "w")


def test_a_replicated_weight_is_not_blamed_for_a_gather():
    b = distir.Builder()
    b.fetch("y", b.op("add", b.op("tanh", b.input("x", [8, 8])), b.parameter("bias", [8])))
    text = distir.to_pir(b.module()).replace("pd_op.tanh", "my.scan")
    explanation = distir.explain(
        distir.partition(distir.annotate(distir.parse(text), PAIR, {"x": "S[0]", "bias": "R"}))
    )
    assert reasons(explanation.collectives[0]) == {
        "before": (CauseKind.INPUT, "x"),
        "after": (CauseKind.NO_RULE, "my.scan"),
    }
    assert [(count, sites.op, lines(sites)) for count, sites in explanation.fallbacks] == [
        (1, "my.scan", [3])
    ]


def test_a_shard_tensor_on_an_input_is_given_its_own_line():
    b = distir.Builder()
    x = b.shard(b.input("x", [8, 8]), PAIR, "S[0]")
    b.output("y", b.op("tanh", b.reshard(x, PAIR, "S[1]")))
    module = distir.parse(distir.to_pir(b.module()))
    (collective,) = distir.explain(distir.partition(module)).collectives
    assert [(r.kind, lines(r.site)) for r in collective.moves[0].reasons] == [
        (CauseKind.INPUT, [3]),
        (CauseKind.WRITTEN, [4]),
    ]


def test_an_output_with_no_annotation_still_needs_the_sum():
    b = distir.Builder()
    b.output("y", b.op("assign", b.input("x", [])))
    (collective,) = explained(b, {"x": "P"}).collectives
    assert reasons(collective)["after"] == (CauseKind.FREE_OUTPUT, "y")


def test_an_input_that_is_updated_in_place_holds_its_layout():
    b = distir.Builder()
    b.op("add_", b.parameter("w", [8, 8]), b.input("g", [8, 8]))
    (collective,) = explained(b, {"w": "R", "g": "S[0]"}).collectives
    assert reasons(collective)["after"] == (CauseKind.STATE, "w")


def test_a_kept_type_is_named():
    b = distir.Builder()
    kept = b.op("tanh", b.shard(b.input("x", [8, 8]), PAIR, "S[0]"))
    kept.layout = distir.parse_layout("S[1]", PAIR, 2)
    b.output("y", b.op("exp", kept))
    (collective,) = distir.explain(distir.partition(b.module(), keep=True)).collectives
    assert reasons(collective)["after"] == (CauseKind.WRITTEN, "pd_op.tanh")


def test_a_pipeline_is_put_down_to_its_stages():
    b, later = distir.Builder(), distir.Mesh([2, 3])
    x = b.op("tanh", b.shard(b.input("x", [8, 8]), PAIR, "S[0]"))
    b.output("y", b.op("exp", b.reshard(x, later, "S[0]")))
    explanation = distir.explain(distir.partition(b.module()))
    (send,) = explanation.collectives
    assert (send.kind, send.mesh, send.target_mesh) == ("send", PAIR, later)
    assert reasons(send) == {
        "before": (CauseKind.INPUT, "x"),
        "after": (CauseKind.WRITTEN, "dist_op.reshard"),
    }
    assert [(ranks, load.received_bytes) for ranks, load in explanation.ranks] == [([2, 3], 128), ([0, 1], 0)]


def test_a_split_is_followed_into_a_loop():
    b, body = distir.Builder(), distir.Builder()
    x, go = b.input("x", [4096, 4096]), b.input("go", [], "bool")
    carried, result = Value(x.tensor), Value(x.tensor)
    halved = body.op("multiply", carried, body.full([], 0.5, "float32"))
    again = body.op(
        "any", body.op("greater_than", halved, body.full([], 1, "float32")), axis=[], keepdim=False
    )
    b.nodes.append(Node(WHILE, [go, x], [result], {}, blocks=[Block(body.nodes, [carried], [again, halved])]))
    b.output("y", result)
    (collective,) = explained(b, {"x": "S[0]"}).collectives
    assert collective.moves[0].within.op == WHILE
    assert reasons(collective) == {"before": (CauseKind.INPUT, "x"), "after": (CauseKind.CONDITION, WHILE)}


def test_every_step_across_machines_has_the_reasons_of_its_reshard(tmp_path):
    b = distir.Builder()
    b.fetch("y", b.input("x", [4096, 4096]))
    cluster = distir.load_cluster(write_cluster(tmp_path, cluster_dict([[0, 1, 2, 3], [4, 5, 6, 7]])))
    module = distir.annotate(b.module(), distir.parse_mesh("dp=8"), {"x": "P"})
    explanation = distir.explain(distir.partition(module, cluster=cluster))
    expected = {"before": (CauseKind.INPUT, "x"), "after": (CauseKind.FETCH, "y")}
    assert list(map(reasons, explanation.collectives)) == [expected] * 3
    assert (
        str(explanation).count("with the ranks arranged as mesh [2x4]")
        == 3
        == str(explanation).count(" over part of dp")
    )


def test_each_tensor_of_a_fused_collective_keeps_its_own_reasons():
    b = distir.Builder()
    for name in ("left", "right1", "right2"):
        b.fetch(f"{name}_sum", b.input(name, [8]))
    (collective,) = explained(b, {"left": "P", "right?": "P"}).collectives
    assert (collective.fused, collective.times, collective.dearest.received_bytes) == (True, 1, 96)
    told = [(move.times, *(reason.site.name for reason in move.reasons)) for move in collective.moves]
    assert told == [(2, "right*", "right*_sum"), (1, "left", "left_sum")]


@pytest.mark.parametrize("seed", range(40))
def test_totals_agree_with_the_report(seed):
    plan = distir.partition(RandomProgram(seed).b.module(), COSTS[seed % 3], auto=seed % 5 == 0)
    explanation, report = distir.explain(plan), plan.report
    shares = [collective.busiest for collective in explanation.collectives]
    totals = [sum(share[at] for share in shares) for at in range(4)]
    assert totals[:3] == [report.collectives, report.received_bytes, report.sent_bytes]
    busy = totals[3] + report.flops / plan.cost.flops
    assert busy <= report.seconds * (1 + 1e-9)  # the rest is spent waiting for ranks that have other work
    if len(plan.timeline.lanes) == 1 and len({load.received_bytes for load in plan.loads.values()}) == 1:
        assert busy == pytest.approx(report.seconds)
    steps = [
        node for node in plan.boxed.walk() if node.name == STEP and node.attrs["kind"] not in LOCAL_KINDS
    ]
    splices = sum(each.communicates for each in filter(None, map(split_splice, plan.boxed.walk())))
    moves = [move for collective in explanation.collectives for move in collective.moves]
    assert sum(move.times for move in moves) == sum(len(node.results) for node in steps) + splices
    assert all({"before", "after"} <= {reason.side for reason in move.reasons} for move in moves)
    assert sorted(rank for ranks, _ in explanation.ranks for rank in ranks) == list(plan.ranks)
    assert str(explanation).count("made by") >= min(len(explanation.collectives), 10)


def test_layers_fold_whatever_their_number(mlp):
    few, many = (distir.explain(distir.partition(mlp(layers))) for layers in (8, 96))
    assert len(str(few).splitlines()) == len(str(many).splitlines()) < 50
    assert [(stretch.times, len(stretch.ops)) for stretch in many.stretches] == [(1, 1), (96, 7)]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.text("abc", min_size=1, max_size=5), st.integers(1, 12)), max_size=5))
def test_runs_spell_out_the_sequence(pieces):
    text = "".join(piece * times for piece, times in pieces)
    assert "".join(text[start : start + period] * times for start, period, times in runs(text)) == text


def test_only_numbers_that_vary_become_stars():
    assert glob(["l0_ln1_g", "l10_ln1_g"]) == "l*_ln1_g"


def test_a_function_s_arguments_and_results_are_not_called_ops():
    module = distir.load(Path(__file__).parents[2] / "examples/linalg_mlp.mlir")
    plan = distir.partition(distir.annotate(module, "tp=2", {"x": "S[1]", "up": "S[1]", "result0": "R"}))
    text = str(distir.explain(plan))
    assert "made by     input x" in text and "needed by   output result0" in text
    assert "pd_op" not in text and "shadow_output" not in text


def test_a_merged_op_is_called_as_in_the_program():
    b = distir.Builder()
    rows = b.op("reshape", b.input("x", [2, 64, 32]), [128, 32])
    b.output("y", b.op("reshape", b.op("matmul", rows, b.parameter("w", [32, 32])), [2, 64, 32]))
    shards = {"x": "S[1], S[2]", "w": "R, S[0]", "y": "S[1], R"}
    plan = distir.partition(distir.annotate(b.module(), "sp=4,tp=2", shards))
    assert any(node.name.startswith("prim.merged.") for node in plan.propagated.walk())
    explanation = distir.explain(plan)
    assert "prim.merged." not in str(explanation) + explanation.html() + explanation.trace()


def test_an_optimizer_s_state_is_not_called_a_weight():
    b = distir.Builder()
    x, w, velocity = b.input("x", [8, 4]), b.parameter("w", [4, 4]), b.parameter("velocity", [4, 4])
    gradient = b.op("matmul", x, b.op("matmul", x, w), transpose_x=True)
    b.multi("momentum_", w, gradient, velocity, b.input("rate", [1]), None, mu=0.9)
    plan = distir.partition(distir.annotate(b.module(), "dp=2", {"x": "S[0]"}))
    names = {held.name[:2] for held in distir.explain(plan).live_at_peak}
    assert {("weight", "w"), ("state", "velocity")} <= names
