"""Reasons are held to what happens when one acts on them, and plans again."""

import random
from functools import cache
from pathlib import Path

import pytest
from random_steps import random_step

import distir
from distir.convert.from_xdsl import read
from distir.passes import CauseKind, Verdict

COSTS = [distir.CostModel(), distir.CostModel(1e-7, 1e9, 1e9), distir.CostModel(1e-6, 1e8, 1e10)]


def with_lines(module):
    return distir.parse(distir.to_pir(module), "step.pir")


def changes(explanation):
    """Each change of a placement, with the line that made its tensor."""
    return {
        (location.line, axis, move.before.placements[axis], move.after.placements[axis])
        for collective in explanation.collectives
        for move in collective.moves
        for location in move.maker.locations
        for axis in range(move.before.mesh.ndim)
    }


def test_data_parallelism_that_does_not_pay_is_put_down_to_its_price():
    b = distir.Builder()
    x, flags = b.input("x", [8, 16]), {"transpose_x": False, "transpose_y": False}
    weights, hidden = [b.parameter(f"w{at}", [16, 16]) for at in range(3)], [x]
    for weight in weights:
        hidden.append(b.op("matmul", hidden[-1], weight, **flags))
    gradient = hidden.pop()
    for weight in reversed(weights):
        gradient, own = b.multi("matmul_grad", hidden.pop(), weight, gradient, **flags)
        b.op("sgd_", weight, b.full([1], 0.5, "float32"), own, None)

    def planned(cost, **placements):
        placements = {"x": "S[0]", "w*": "R"} | placements
        return distir.partition(distir.annotate(b.module(), distir.parse_mesh("dp=2"), placements), cost)

    plan = planned(distir.CostModel())
    (gather,) = distir.explain(plan).collectives
    (move,) = gather.moves
    assert (gather.kind, move.name.name) == ("all_gather", "x")
    assert [(r.side, r.kind) for r in move.reasons] == [
        ("before", CauseKind.INPUT),
        ("after", CauseKind.SEARCH),
    ]
    assert "R on dp: the search gave up the split on cost" in str(distir.explain(plan))
    # Data parallelism halves the work, and sums the three gradients.
    other = move.alternative.report
    assert move.alternative[:3] == ("activations", 0, False)
    assert (other.received_bytes, other.seconds > plan.report.seconds) == (3 * 16 * 16 * 4, True)
    assert other.flops < 0.6 * plan.report.flops
    assert not distir.explain(planned(distir.CostModel(), x="R")).collectives


def test_weights_that_force_one_sum_together_are_not_blamed_alone():
    b, flags = distir.Builder(), {"transpose_x": False, "transpose_y": False}
    x = b.input("x", [8, 1024])
    terms = [b.op("matmul", x, b.parameter(name, [1024, 1024]), **flags) for name in ("left", "right")]
    b.fetch("y", b.op("add", *terms))

    def collectives(**placements):
        module = distir.annotate(b.module(), distir.Mesh([0, 1]), {"x": "R"} | placements)
        return distir.explain(distir.partition(module)).collectives

    (total,) = collectives(left="S[0]", right="S[0]")
    assert (total.moves[0].reasons[0].kind, total.moves[0].reasons[0].verdict) == (
        CauseKind.INPUT,
        Verdict.SHARED,
    )
    assert [each.kind for each in collectives(left="R", right="S[0]")] == ["all_reduce"]
    assert not collectives(left="R", right="R")


def test_a_later_need_is_named_only_if_it_decides():
    def collectives(*outputs, **placements):
        b = distir.Builder()
        hidden = b.op("tanh", b.input("x", [512, 512]))
        for name in outputs:
            b.fetch(name, b.op("exp", hidden))
        module = distir.annotate(b.module(), distir.Mesh([0, 1]), {"x": "P"} | placements)
        found = distir.explain(distir.partition(module)).collectives
        return [(each.kind, each.moves[0].reasons[1].kind) for each in found]

    assert collectives("y") == [("all_reduce", CauseKind.FETCH)]
    assert collectives("y", y="S[0]")[0][0] == "reduce_scatter"
    assert collectives("y", "z") == [("all_reduce", CauseKind.SEARCH)]
    assert collectives("y", "z", y="S[0]")[0][0] == "all_reduce"


def test_an_annotation_that_the_search_would_follow_anyway_is_not_blamed():
    def gather(x):
        mesh, module = (
            distir.parse_mesh("dp=2,tp=4"),
            distir.load(Path(__file__).parents[2] / "examples/mlp.pir"),
        )
        found = distir.explain(
            distir.partition(distir.annotate(module, mesh, {"x": x, "w1": "R, S[1]"}))
        ).collectives
        return next(each.moves[0] for each in found if each.kind == "all_gather")

    before = gather("S[0], R").reasons[0]
    assert (before.kind, before.site.name) == (CauseKind.SEARCH, "x")
    assert gather("R, R").step == gather("S[0], R").step


def test_a_reason_says_so_if_the_effort_ran_out(mlp, monkeypatch):
    monkeypatch.setattr("distir.passes.explain.trials.EFFORT", 0)
    text = str(distir.explain(distir.partition(mlp(layers=2))))
    assert "input l0_down is annotated [R, S[0]]; the nearest cause, not tested" in text


def acted_on(seed):
    """For each annotation that is named as the cause of a split, whether that change goes without it."""
    draw, module = random.Random(seed), with_lines(random_step(seed)[0])
    mesh, cost, inputs = (
        distir.Mesh(draw.choice(["2", "4", "2x2"])),
        draw.choice(COSTS),
        read(module).inputs(),
    )
    placements = {name: draw.sample(["R", "R", "R", "S[0]"], mesh.ndim) for name in inputs}

    @cache
    def explained(whole=(), axis=None):
        spelled = {
            name: ", ".join("R" if name in whole and at == axis else word for at, word in enumerate(words))
            for name, words in placements.items()
        }
        return distir.explain(distir.partition(distir.annotate(module, mesh, spelled), cost))

    for move in (move for collective in explained().collectives for move in collective.moves):
        for reason in move.reasons:
            if reason.kind is CauseKind.INPUT and reason.verdict is not Verdict.UNTESTED:
                named = [name for name, node in inputs.items() if node.location in reason.site.locations]
                axis = reason.axes[0]
                ends = move.before.placements[axis], move.after.placements[axis]
                own = {(location.line, axis, *ends) for location in move.maker.locations}
                later = explained(tuple(named if reason.verdict is Verdict.HOLDS else inputs), axis)
                yield not own <= changes(later)


@pytest.mark.parametrize("seed", range(4))
def test_without_a_named_annotation_the_collective_changes(seed):
    assert all(acted_on(seed))
