"""The search finds the cheapest plan: against brute force, and on models whose best plan is known."""

import itertools
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import SPLIT_ALL, assert_matches_one_device, collectives, matmul, mlp, mlp_module

import distir
from distir.convert.from_xdsl import read
from distir.graph.nodes import leaves, port
from distir.ops.analysis import call_of, factors_of, rule_of
from distir.planning import elimination
from distir.planning.elimination import minimize

LINE = distir.Mesh(range(8))


@st.composite
def cost_tables(draw):
    sizes = draw(st.lists(st.integers(2, 3), min_size=1, max_size=6))
    scope = st.lists(st.integers(0, len(sizes) - 1), min_size=1, max_size=2, unique=True).map(tuple)
    random = np.random.default_rng(draw(st.integers(0, 99)))
    scopes = draw(st.lists(scope, min_size=1, max_size=14))
    return sizes, [(each, random.integers(0, 50, [sizes[v] for v in each]).astype(float)) for each in scopes]


def total(tables, choices):
    return sum(costs[tuple(choices[v] for v in scope)] for scope, costs in tables)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(cost_tables())
def test_elimination_equals_brute_force(problem):
    sizes, tables = problem
    solution = minimize(sizes, tables, [0] * len(sizes))
    best = min(total(tables, choices) for choices in itertools.product(*map(range, sizes)))
    assert solution.exact
    assert solution.cost == total(tables, solution.choices) == best


def test_a_graph_too_wide_to_solve_is_never_made_worse(monkeypatch):
    monkeypatch.setattr(elimination, "MAX_WIDE_WORK", 30)
    random = np.random.default_rng(0)
    tables = [
        (pair, random.integers(0, 50, (3, 3)).astype(float)) for pair in itertools.combinations(range(7), 2)
    ]
    solution = minimize([3] * 7, tables, [1] * 7)
    assert not solution.exact
    assert solution.cost == total(tables, solution.choices) < total(tables, [1] * 7)


def brute_force(module, mesh, cost):
    """The least time of a chain of ops over every combination of their splits."""
    program = read(module)
    ops = [node for node in program.nodes if node.operands and node.name.startswith("pd_op.")]
    options = []
    for node in ops:
        factors = factors_of(call := call_of(node), rule_of(call))
        splits = factors.splits(mesh, factors.unsplit, range(mesh.ndim), reorder=True)
        work = [factors.flops / math.prod(map(mesh.parts, split[: len(factors.sizes)])) for split in splits]
        options.append([(*factors.layouts(mesh, s), flops / cost.flops) for s, flops in zip(splits, work)])

    def seconds(choice):
        layouts = {port(node): port(node).layout for node in program.inputs().values()}
        spent = 0.0
        for node, (needs, gives, work) in zip(ops, choice):
            for value, need in zip(leaves(node.operands), needs):
                spent += distir.plan_reshard(value.tensor, layouts[value], need, cost).seconds
            layouts |= zip(leaves(node.results), gives)
            spent += work
        last = ops[-1].results[0]
        return (
            spent
            + distir.plan_reshard(
                last.tensor, layouts[last], port(program.outputs()["y"]).layout, cost
            ).seconds
        )

    return min(map(seconds, itertools.product(*options)))


@pytest.mark.parametrize("seed", range(8))
def test_plans_are_as_quick_as_the_best_of_all(seed):
    random = np.random.default_rng(seed)
    mesh = distir.Mesh.from_shape([2, 4]) if seed % 4 == 0 else LINE
    placements = {
        n: ",".join(random.choice(["R", "S[0]", "S[1]"], mesh.ndim)) for n in ("x", "w1", "w2", "y")
    }
    module = distir.annotate(mlp_module(int(random.choice([64, 4096])), 1024, 4096), mesh, placements)
    cost = distir.CostModel()
    assert distir.partition(module, cost).report.seconds <= brute_force(module, mesh, cost) * (1 + 1e-9)


@pytest.mark.parametrize(("tokens", "gathers_weights"), [(64, False), (131072, True)])
def test_the_smaller_of_activations_and_weights_moves(tokens, gathers_weights):
    plan = distir.partition(distir.annotate(mlp_module(tokens, 4096, 16384), LINE, {"*": "S[0]"}))
    weights = 2 * 4096 * 16384 * 4 * 7 // 8
    assert (
        plan.report.received_bytes == weights
        if gathers_weights
        else plan.report.received_bytes < weights / 50
    )


def test_two_row_parallel_branches_and_a_residual_are_reduced_once():
    b = distir.Builder()
    x = b.input("x", [4096, 4096])
    b.fetch("y", b.op("add", b.op("add", x, mlp(b, x, 16384, "a_")), mlp(b, x, 16384, "b_")))
    plan = distir.partition(distir.annotate(b.module(), LINE, {"x": "R", "*w1": "S[1]", "*w2": "S[0]"}))
    assert collectives(plan) == ["all_reduce"]


def test_a_gather_that_three_ops_share_is_paid_once():
    b = distir.Builder()
    x = b.input("x", [4096, 4096])
    for name in "qkv":
        b.output(name, matmul(b, x, b.input(f"w{name}", [4096, 4096])))
    plan = distir.partition(distir.annotate(b.module(), LINE, {"x": "S[0]", "w?": "S[1]", "[qkv]": "S[1]"}))
    assert collectives(plan) == ["all_gather"]
    assert plan.report.received_bytes == 4096 * 4096 * 4 * 7 // 8


def test_work_spreads_over_an_idle_axis():
    mesh = distir.Mesh.from_shape([2, 4])
    plan = distir.partition(distir.annotate(mlp_module(4096, 4096, 16384), mesh, {"x": "S[0], R"}))
    assert plan.report.flops < 1.01 * 4 * 4096 * 4096 * 16384 / 8


def test_a_vocabulary_parallel_loss_gathers_neither_table_nor_logits():
    b = distir.Builder()
    h = b.op("embedding", b.input("ids", [4096], "int64"), b.input("table", [32768, 4096]), padding_idx=-1)
    logits, labels = matmul(b, h, b.input("head", [4096, 32768])), b.input("labels", [4096, 1], "int64")
    options = {"axis": -1, "ignore_index": -100, "soft_label": False, "use_softmax": True}
    b.fetch("loss", b.multi("cross_entropy_with_softmax", logits, labels, **options)[1])
    plan = distir.partition(distir.annotate(b.module(), LINE, {"table": "S[0]", "head": "S[1]"}))
    assert plan.report.received_bytes < 1.01 * 2 * 4096 * 4096 * 4 * 7 / 8


@pytest.mark.parametrize("shape", [[2, 2, 2], [2, 2, 2, 2], [2, 1, 2, 2, 2]])
def test_many_axes_split_the_work_evenly_and_rightly(shape):
    mesh = distir.Mesh.from_shape(shape)
    turns = ["S[0]", "S[1]", "R"] * 3
    placements = {
        name: ",".join(turns[at : at + mesh.ndim]) for at, name in enumerate(["x", "w1", "w2", "y"])
    }
    module = distir.annotate(mlp_module(16, 16, 32), mesh, placements)
    plan = distir.partition(module, SPLIT_ALL)
    assert plan.report.flops == (4 * 16 * 16 * 32 + 16 * 32) // mesh.size
    assert_matches_one_device(module, plan)


def test_the_programs_do_not_depend_on_hash_order():
    example = Path(__file__).parents[2] / "examples/transformer.pir"
    script = (
        "import sys, distir; p = distir.partition(distir.load(sys.argv[1])); print(*map(p.text, p.ranks))"
    )
    texts = {
        subprocess.check_output(
            [sys.executable, "-c", script, example], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(texts) == 1
