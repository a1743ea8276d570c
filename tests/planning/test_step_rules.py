"""The verifier of steps passes all that the planner makes, and only steps that compute the right values."""

import itertools
import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from resharding import FLAT, block, layouts, meshes, scatter, shapes, term, value

from distir import Session, Tensor, plan_reshard
from distir.graph.nodes import DATA, SHADOW_OUTPUT, STEP, Block, Node, Value
from distir.passes import Plan
from distir.planning.step import KINDS, Step
from distir.planning.step_rules import step_fault

SEEDED = settings(max_examples=300, derandomize=True, deadline=None)


@st.composite
def reshards(draw):
    """A tensor, the sizes that its dynamic dimensions get, and two layouts."""
    shape, first = draw(shapes), draw(meshes(most=8))
    declared = tuple(-1 if draw(st.integers(0, 4)) == 0 else n for n in shape)
    second = draw(st.one_of(st.just(first), st.just(first), meshes(most=8)))
    reductions = draw(st.sampled_from([(), ("sum",), ("sum", "avg"), ("sum", "max")]))
    ends = [draw(layouts(mesh, len(shape), reductions)) for mesh in (first, second)]
    return Tensor(declared, "float64"), shape, *ends


@SEEDED
@given(reshards())
def test_every_planned_step_passes(case):
    tensor, _, source, target = case
    assert [
        step_fault(step, tensor)
        for step in plan_reshard(tensor, source, target).steps
        if step_fault(step, tensor)
    ] == []


def assert_right(step, tensor, shape):
    kind, source, target = step
    x, y = Value(tensor, source), Value(tensor, target)
    program = Block([
        Node(DATA, [], [x], {"name": "x"}),
        Node(STEP, [x], [y], {"kind": kind}),
        Node(SHADOW_OUTPUT, [y], [], {"output_name": "y"}),
    ])  # fmt: skip
    full = (*(source.mesh.shape[axis] for axis, _ in source.pending), *shape)
    terms = np.random.default_rng(0).permutation(math.prod(full)).reshape(full) - math.prod(full) / 3
    pieces = {rank: {"x": piece} for rank, piece in scatter(np.asarray(terms), source).items()}
    shards = Session(Plan(program, program, FLAT, {})).run_shards(pieces)
    found = np.zeros((*(target.mesh.shape[axis] for axis, _ in target.pending), *shape))
    for rank in target.mesh.ids:
        found[(*term(target, rank), *block(shape, target, rank))] = shards[rank]["y"]
    for rank, piece in scatter(found, target).items():
        np.testing.assert_array_equal(shards[rank]["y"], piece, strict=True)
    np.testing.assert_allclose(value(found, target), value(terms, source), atol=1e-9)


@SEEDED
@given(reshards())
def test_every_step_that_passes_is_right(case):
    """Any kind is tried between any two layouts on the planner's way, and backwards too."""
    tensor, shape, source, target = case
    stops = {source: None, **{step.target: None for step in plan_reshard(tensor, source, target).steps}}
    for kind, ends in itertools.product(KINDS, itertools.permutations(stops, 2)):
        if step_fault(step := Step(kind, *ends), tensor) is None:
            assert_right(step, tensor, shape)
