"""Takes a function of upstream ops through every pass, and holds what comes out to expected results."""

import numpy as np
from distir.passes.box import BoxPass
from distir.passes.fuse import FusePass
from distir.passes.lower import LowerPass
from distir.passes.propagate import PropagatePass
from xdsl.context import Context

import distir
from distir.convert.from_xdsl import read
from distir.formats.mlir import parse_mlir
from distir.runtime.program import Program

UPSTREAM = {"builtin", "func", "arith", "math", "linalg", "tensor", "scf", "cf", "comm"}
EAGER = {"latency": 0.0, "flops": 1.0}
"""Costs under which the search splits all that it can."""


def assert_results(got, want, tolerance):
    assert list(got) == [f"result{at}" for at in range(len(want))]
    for array, expected in zip(got.values(), want):
        assert array.shape == np.shape(expected)
        np.testing.assert_allclose(array.astype(float), np.asarray(expected, float), tolerance, tolerance)


def after(each_pass, text):
    """What a pass makes of some text. xDSL's own verifier must accept it."""
    each_pass.apply(Context(), module := parse_mlir(text))
    module.verify()
    return distir.to_mlir(module)


def check(text, inputs, want, mesh, placements, costs=EAGER, tolerance=1e-9):
    """The plan, once the passes one by one have printed its ranks, and those have given `want`."""
    module = distir.annotate(parse_mlir(text), mesh, placements)
    module.verify()
    plan = distir.partition(module, distir.CostModel(**costs))
    text = distir.to_mlir(module)
    for each_pass in PropagatePass(**costs), BoxPass(), FusePass():
        text = after(each_pass, text)
    assert_results(distir.run(parse_mlir(text), inputs), want, tolerance)
    ranks = {rank: after(LowerPass(rank), text) for rank in plan.ranks}
    assert ranks == {rank: plan.text(rank) for rank in plan.ranks}
    modules = {rank: parse_mlir(own) for rank, own in ranks.items()}
    assert {op.name.partition(".")[0] for each in modules.values() for op in each.walk()} <= UPSTREAM
    assert_results(distir.run(plan, inputs), want, tolerance)
    assert_results(
        distir.run(Program(plan.manifest, lambda rank: read(modules[rank])), inputs), want, tolerance
    )
    return plan
