"""Dimensions that are several factors: a reshape moves nothing wherever a layout can say its result."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import distir
from distir.layout import Layout, Tensor
from distir.ops.analysis import factors_of, infer, rule_of
from distir.ops.rule import Call

MESH = distir.parse_mesh("a=2,b=2,c=3")


def reshape_factors(shape, spec):
    call = Call("pd_op.reshape", [Tensor(shape), Tensor((len(spec),), "int64", spec)], {})
    rule = rule_of(call)
    return factors_of(Call(call.name, call.operands, {}, infer(call, rule)), rule)


@st.composite
def two_shapes(draw):
    sizes = draw(st.lists(st.sampled_from([1, 2, 2, 3, 4, 5]), min_size=2, max_size=4))

    def grouped(order):
        cuts = [0, *(at for at in range(1, len(order)) if draw(st.booleans())), len(order)]
        return tuple(math.prod(order[start:stop]) for start, stop in itertools.pairwise(cuts))

    return grouped(sizes), grouped(draw(st.permutations(sizes)) if draw(st.booleans()) else sizes)


def shard(array, layout, rank):
    return array[tuple(slice(*span) for span in layout.box(array.shape, rank))]


@settings(max_examples=120, deadline=None, derandomize=True)
@given(two_shapes(), st.integers(-1, 3), st.integers(0, 3))
def test_every_split_leaves_each_rank_its_elements_and_is_followed_both_ways(shapes, hidden, inferred):
    source, target = shapes
    declared = tuple(-1 if dim == hidden else n for dim, n in enumerate(source))
    spec = tuple(-1 if dim == inferred % len(target) else n for dim, n in enumerate(target))
    factors, x = reshape_factors(declared, spec), np.arange(math.prod(source)).reshape(source)
    for split in factors.splits(MESH, factors.unsplit, range(3), reorder=True):
        if any(split[len(factors.sizes) :]):
            continue
        (need, _), (give,) = factors.layouts(MESH, split)
        for rank in MESH.ids:
            assert (
                shard(x, need, rank).ravel().tolist() == shard(x.reshape(target), give, rank).ravel().tolist()
            )
        assert factors.follow(MESH, [need]) == factors.follow(MESH, [None, None, give]) == split


@pytest.mark.parametrize("minor", [6, 7, 2, -1])
def test_a_minor_factor_is_split_once_the_major_one_is_wholly_split(minor):
    factors = reshape_factors((4, minor), (-1,))
    whole, half = (factors.follow(MESH, [Layout(MESH, (major, (2,)))]) for major in ((1, 0), (0,)))
    assert factors.layouts(MESH, whole)[1] == [Layout(MESH, ((1, 0, 2),))]
    assert factors.layouts(MESH, half)[1] == [Layout(MESH, ((0,),))]


@pytest.mark.parametrize(("declared", "length"), [(6, 6), (5, 5), (2, 2), (-1, 7), (-1, 1), (-1, 0)])
def test_merging_and_parting_move_nothing(declared, length):
    b = distir.Builder()
    x = b.input("x", [2, declared, 4])
    flat = b.op("flatten", x, start_axis=0, stop_axis=1)
    b.output("flat", flat)
    b.output("parted", b.op("reshape", flat, [2, -1, 4]))
    b.output("back", b.op("flatten_grad", x, flat))
    layouts = {"x": "S[0],S[1]", "flat": "S[0],S[0]", "parted": "S[0],S[1]", "back": "S[0],S[1]"}
    plan = distir.partition(distir.annotate(b.module(), distir.parse_mesh("a=2,b=3"), layouts))
    assert plan.report.collectives == 0
    array = np.arange(8 * length, dtype="float32").reshape(2, length, 4) - 9
    results = distir.run(plan, {"x": array})
    for name, expected in {"flat": array.reshape(-1, 4), "parted": array, "back": array}.items():
        np.testing.assert_array_equal(results[name], expected)
