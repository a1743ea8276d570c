"""Under every schedule, an explanation, its history and its trace add up to the plan's report."""

import json
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest
from distir.passes.explain.charts import _cover
from distir.passes.explain.roles import Part
from hypothesis import given, settings
from hypothesis import strategies as st
from random_steps import perceptron, random_plan, random_step

import distir

SLOW_LINKS = distir.CostModel(1e-6, 1e7, 1e7, overlap=True)


def explained(mesh="pp=2,dp=2", weights="R, R", layers=4, **options):
    module = distir.parse(distir.to_pir(perceptron(layers, rows=64, width=16)[0]), "step.pir")
    module = distir.annotate(module, distir.parse_mesh(mesh), {"x": "R, S[0]", "w*": weights})
    return distir.explain(distir.partition(module, SLOW_LINKS, **options))


def moves(explanation, kind):
    return [move for each in explanation.collectives if each.kind == kind for move in each.moves]


def check_totals(plan):
    explanation, report = distir.explain(plan), plan.report
    totals = [sum(each.busiest[at] for each in explanation.collectives) for at in range(3)]
    assert totals == [report.collectives, report.received_bytes, report.sent_bytes]
    for track in explanation.history.tracks:
        load, runs = plan.loads[track.ranks[0]], track.runs
        assert runs[-1].end == pytest.approx(load.seconds)
        assert all(earlier.end <= later.start * (1 + 1e-9) for earlier, later in pairwise(runs))
        assert max(run.course.held.max() + run.extra for run in runs) == load.peak_bytes
        work = sum((run.course.worked - run.course.begins).sum() for run in runs)
        assert work == pytest.approx(track.lane.work_seconds)
        assert sum(track.waits.values()) == pytest.approx(track.lane.traffic_seconds)
    check_trace(json.loads(explanation.trace())["traceEvents"], report)
    assert explanation.html().rstrip().endswith("</html>") and "Ranks" in str(explanation)


def check_trace(events, report):
    threads = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            assert event["dur"] > 0  # Perfetto nests an empty slice in its neighbour
            start = round(event["ts"] * 1000)
            threads[event["pid"], event["tid"]].append((start, start + round(event["dur"] * 1000)))
    named = {(event["pid"], event["tid"]) for event in events if event["name"] == "thread_name"}
    assert named.issuperset(threads)
    for slices in threads.values():  # Perfetto drops a slice that overlaps another without lying within it
        ends = []
        for start, end in slices:
            ends = [each for each in ends if each > start]
            assert all(end <= each for each in ends)
            ends.append(end)
    begun, ended = ({e["id2"]["local"]: e["ts"] for e in events if e["ph"] == ph} for ph in "be")
    assert begun.keys() == ended.keys() and all(begun[flight] <= ended[flight] for flight in begun)
    assert len(begun) == sum(event["ph"] == "b" for event in events)
    ends = [end for slices in threads.values() for _, end in slices]
    last = max([*ends, *(round(end * 1000) for end in ended.values())], default=0)
    assert last == pytest.approx(report.seconds * 1e9, abs=2)
    assert max(event["args"]["bytes"] for event in events if event["ph"] == "C") == report.peak_bytes


@pytest.mark.parametrize("seed", [0, 2, 4, 6, 7, 8, 9, 11])  # the others take long to plan
def test_totals_agree_with_the_report(seed):
    check_totals(random_plan(random_step(seed)[0], seed)[0])


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zero-bubble"])
def test_totals_agree_in_each_order_of_a_pipeline(schedule):
    check_totals(
        explained(weights="R, S[0]", stages=2, micro_batches=3, schedule=schedule, recompute="all").plan
    )


def test_weights_that_are_gathered_again_count_each_time():
    module = distir.annotate(
        perceptron(rows=4096, width=64)[0], distir.parse_mesh("dp=8"), {"x": "S[0]", "w*": "S[0]"}
    )
    once = distir.partition(
        module, cluster="machines=2,devices=4,intra=1e9,inter=1e8,flops=1e9", micro_batches=4
    )
    plan = once.with_settings({"regather": 10**9})
    check_totals(plan)
    gathers = {
        (move.part, move.trips)
        for move in moves(distir.explain(plan), "all_gather")
        if move.name.op == "weight"
    }
    assert gathers == {
        (Part.FORWARD, 1),
        (Part.FORWARD, 4),
    }  # between machines once, and within them each time


def test_stages_fold_into_one_entry_for_each_direction():
    explanation = explained("pp=4,dp=2", layers=8, stages=4, micro_batches=8)
    told = {(move.name.op, move.part, move.times, move.trips) for move in moves(explanation, "send")}
    assert told == {
        ("activation near", Part.FORWARD, 24, 8),
        ("activation gradient near", Part.BACKWARD, 24, 8),
    }
    text = str(explanation)
    assert "4 stages, 8 micro-batches, schedule 1f1b" in text and "0-1 to 2-3; 2-3 to 4-5; 4-5 to 6-7" in text
    assert {
        move.trips for c in explanation.collectives for move in c.moves if move.name.op == "gradient of"
    } == {1}
    first, *_, last = explanation.history.tracks
    warm_up = [[run.trip for run in track.runs if run.trip is not None][:4] for track in (first, last)]
    assert warm_up[0] == [0, 1, 2, 3] and warm_up[1][-1] < 4
    assert first.peak > last.peak


def test_recomputed_work_is_told_apart():
    def parts(**options):
        events = json.loads(explained("pp=1,dp=2", **options).trace())["traceEvents"]
        return {event["args"]["part"] for event in events if event["name"].startswith("pd_op.")}

    assert parts() == {"forward", "backward", "update"}
    assert parts(recompute="all") == {"forward", "recomputed", "backward", "update"}


def test_what_is_live_at_the_peak_adds_up_to_it():
    explanation = explained("pp=1,dp=2")
    live = {held.name[:2]: held for held in explanation.live_at_peak}
    assert sum(held.size for held in explanation.live_at_peak) == explanation.plan.report.peak_bytes
    assert live["weight", "w*"][::5] == (4, 4 * 16 * 16 * 8)


def test_ops_shorter_than_a_nanosecond_are_left_out_of_the_trace():
    module = distir.annotate(perceptron(2, rows=4, width=4)[0], "dp=2", {"x": "S[0]"})
    plan = distir.partition(module, distir.CostModel(1e-6, 1e9, 1e12))
    check_trace(json.loads(distir.explain(plan).trace())["traceEvents"], plan.report)


def test_stages_show_their_axes_and_only_the_program_s_own_ops():
    text = str(explained(weights="R, S[0]", stages=2, micro_batches=4))
    assert "4 ranks on 2 copies of mesh [pp=1,dp=2]" in text
    assert "needed by   pd_op.mean" in text and "prim." not in text


def test_the_loop_s_ops_are_named_in_words():
    explanation = explained("pp=1,dp=2", micro_batches=4)
    assert "the loop over micro-batches" in explanation.html()


def test_the_page_and_the_trace_hardly_grow_with_the_micro_batches(monkeypatch):
    monkeypatch.setattr("distir.passes.explain.trace.MOST_OPS", 100)
    few, many = (explained(stages=2, micro_batches=count) for count in (4, 32))
    assert len(many.html()) < 1.5 * len(few.html())
    events = json.loads(many.trace())["traceEvents"]
    assert sum(event["name"].startswith("pd_op.") for event in events) <= 100
    assert "forward 31" in {event["name"] for event in events}


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 20)), max_size=8))
def test_a_column_is_as_high_as_its_share_of_the_time(spans):
    busy = np.zeros(60)
    for start, length in spans:
        busy[start : start + length] = 1
    starts, lengths = np.array(spans, float).reshape(-1, 2).T
    assert _cover(starts, starts + lengths, np.arange(0.0, 61, 5)) == pytest.approx(
        busy.reshape(-1, 5).mean(1)
    )
