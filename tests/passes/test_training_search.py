"""On training steps, whose graphs are too wide to solve exactly, no annotation beats the search."""

import itertools
import random
import tracemalloc

import numpy as np
import pytest
from models import assert_matches_one_device

import distir
from distir.planning import elimination
from distir.planning.relaxation import FORBIDDEN, relax


def training_step(tokens, width, hidden, layers):
    """Residual MLPs with norms, their gradients clipped by the global norm, and an update."""
    b = distir.Builder()
    x, saved, weights = b.input("x", [tokens, width]), [], {}
    for at in range(layers):
        up = weights[f"up{at}"] = b.parameter(f"up{at}", [width, hidden])
        down = weights[f"down{at}"] = b.parameter(f"down{at}", [hidden, width])
        scale = b.op("rsqrt", b.op("mean", b.op("multiply", x, x), (1,), keepdim=True))
        normed = b.op("multiply", x, scale)
        inner = b.op("tanh", b.op("matmul", normed, up))
        saved.append((at, scale, normed, inner))
        x = b.op("add", x, b.op("matmul", inner, down))
    grad, grads = b.op("subtract", x, b.input("target", [tokens, width])), {}
    for at, scale, normed, inner in reversed(saved):
        grads[f"down{at}"] = b.op("matmul", inner, grad, transpose_x=True)
        back = b.op("tanh_grad", inner, b.op("matmul", grad, weights[f"down{at}"], transpose_y=True))
        grads[f"up{at}"] = b.op("matmul", normed, back, transpose_x=True)
        back = b.op("matmul", back, weights[f"up{at}"], transpose_y=True)
        along = b.op("mean", b.op("multiply", back, normed), (1,), keepdim=True)
        grad = b.op(
            "add", grad, b.op("multiply", b.op("subtract", back, b.op("multiply", normed, along)), scale)
        )
    squares = [
        b.op("sum", b.op("multiply", g, g), (), keepdim=False, dtype="float32") for g in grads.values()
    ]
    rate = b.op("rsqrt", b.op("add_n", squares))
    for name, weight in weights.items():
        b.multi("subtract_", weight, b.op("multiply", grads[name], rate))
    b.output("grad", grad)
    return b.module()


def drawn(seed):
    """A step, a mesh, costs, and a maker of random annotations."""
    rng = random.Random(seed)
    mesh = distir.parse_mesh(rng.choice(["a=8", "a=2,b=4", "a=4,b=4"]))
    sizes = rng.choice([2048, 16384, 131072]), rng.choice([1024, 4096]), rng.choice([4096, 16384])
    cost = distir.CostModel(bandwidth=10 ** rng.uniform(10, 11.6), memory_bandwidth=rng.choice([None, 2e12]))

    def annotation(words=("R", "S[0]", "S[1]")):
        return {name: ",".join(rng.choices(words, k=mesh.ndim)) for name in ("x", "up*", "down*")}

    return training_step(*sizes, rng.choice([2, 3, 5])), mesh, cost, annotation


@pytest.mark.parametrize("seed", range(6))
def test_fixing_a_layout_gives_no_quicker_plan(seed):
    module, mesh, cost, annotation = drawn(seed)
    plan = distir.partition(distir.annotate(module, mesh), cost, auto=True)
    chosen = {name: port.layout for name, port in plan.manifest.inputs.items()}
    rows = ",".join(["S[0]"] * mesh.ndim)
    for fixed, auto in [(chosen, False), ({"x": rows}, False), (annotation(), True), ({"up0": rows}, True)]:
        rival = distir.partition(distir.annotate(module, mesh, fixed), cost, auto=auto)
        assert plan.report.seconds <= 1.01 * rival.report.seconds, fixed


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_bound_that_a_plain_annotation_meets_is_met(seed):
    _, mesh, cost, annotation = drawn(seed)
    module, fixed = training_step(2048, 1024, 4096, 1), annotation(("S[0]", "S[1]"))
    peak = distir.partition(distir.annotate(module, mesh, fixed), cost).report.peak_bytes
    plan = distir.partition(distir.annotate(module, mesh), cost, auto=True, memory=peak)
    assert plan.report.peak_bytes <= peak


def test_a_bound_is_met_that_no_price_on_bytes_finds():
    b, mesh = distir.Builder(), distir.parse_mesh("a=4")
    y = b.input("x", [256, 256])
    for at in range(3):
        y = b.op("relu", b.op("matmul", y, b.parameter(f"w{at}", [256, 256])))
    b.output("y", y)
    peak = distir.partition(distir.annotate(b.module(), mesh, {"x": "S[1]", "w*": "S[1]"})).report.peak_bytes
    assert (
        distir.partition(distir.annotate(b.module(), mesh), auto=True, memory=peak).report.peak_bytes <= peak
    )


@pytest.mark.parametrize("cluster", [None, "machines=1,devices=2,intra=100e9"])
def test_one_fused_gather_of_weights_beats_a_chain_of_reductions(cluster):
    """Unfused, the twelve gathers would cost twice the six reductions, which cannot be fused."""
    b = distir.Builder()
    y = b.input("x", [8, 16])
    for at in range(6):
        y = b.op("tanh", b.op("matmul", y, b.parameter(f"up{at}", [16, 32])))
        y = b.op("tanh", b.op("matmul", y, b.parameter(f"down{at}", [32, 16])))
    b.output("y", y)
    annotated = distir.annotate(b.module(), "tp=2", {"x": "R", "up*": "S[1]", "down*": "S[0]", "y": "R"})
    plan = distir.partition(annotated, cluster=cluster)
    assert plan.report.collectives == 1
    assert_matches_one_device(b.module(), plan)


def test_the_plan_of_a_wide_graph_is_right():
    module = training_step(12, 6, 10, 3)
    cost = distir.CostModel(latency=0, flops=1e9, bandwidth=1e9)
    plan = distir.partition(distir.annotate(module, distir.parse_mesh("a=2,b=2")), cost, auto=True)
    assert plan.report.collectives
    assert_matches_one_device(module, plan)


@pytest.mark.parametrize("seed", range(10))
def test_the_relaxation_bounds_every_solution(seed):
    rng = np.random.default_rng(seed)
    own = {v: rng.integers(0, 50, 3).astype(float) for v in range(6)}
    pairs = {pair: rng.integers(0, 50, (3, 3)).astype(float) for pair in itertools.combinations(own, 2)}
    pairs[0, 1][0, 0] = FORBIDDEN

    def total(choices):
        return sum(own[v][choices[v]] for v in own) + sum(
            t[choices[u], choices[v]] for (u, v), t in pairs.items()
        )

    ranked, bound = relax(own, pairs, 0)
    best = min(map(total, itertools.product(range(3), repeat=6)))
    assert 0.7 * best < bound <= best + 1e-6
    assert total([ranked[v][0] for v in own]) <= 1.15 * best


def test_a_grid_that_wants_to_agree_is_solved_whole(monkeypatch):
    """No variable gains by changing alone, so holding variables at their values would stay at the start."""
    monkeypatch.setattr(elimination, "MAX_WIDE_WORK", 30)
    side, disagreement, own = 9, 100.0 * (1 - np.eye(5)), np.array([2.0, 2, 2, 1, 2])
    tables = [((v,), own) for v in range(side**2)]
    tables += [((v, v + 1), disagreement) for v in range(side**2) if (v + 1) % side]
    tables += [((v, v + side), disagreement) for v in range(side**2 - side)]
    solution = elimination.minimize([5] * side**2, tables, [0] * side**2)
    assert solution.choices == [3] * side**2
    assert solution.is_settled


def test_random_skip_connections_take_little_memory():
    rng, b = random.Random(0), distir.Builder()
    values = [b.input("x", [1024, 512])]
    for at in range(120):
        weight = b.parameter(f"w{at}", [512, 512]) if at % 3 == 0 else None
        values.append(b.op("matmul" if weight else "add", rng.choice(values), weight or values[-1]))
    b.output("y", b.op("add_n", values[-20:]))
    module = distir.annotate(b.module(), distir.parse_mesh("a=2,b=4"), {"x": "S[0],R"})
    tracemalloc.start()
    try:
        distir.partition(module)
        assert tracemalloc.get_traced_memory()[1] < 150e6
    finally:
        tracemalloc.stop()
