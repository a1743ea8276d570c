"""Drawn shapes, meshes and layouts, run in the simulator."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from resharding import block, check_reshard, layouts, meshes, shapes

from distir import CostModel, Mesh, Tensor, plan_reshard
from distir.errors import LayoutError
from distir.layout import DYNAMIC
from distir.planning.reshard import reshard_seconds
from distir.planning.traffic import least_received, step_channel, step_traffic, total_traffic

seeded = settings(derandomize=True, deadline=None, max_examples=100)
costs = st.sampled_from([CostModel(), CostModel(latency=0.0)])
ELEMENTS = [
    ("int64", ("sum",)),
    ("int64", ("sum", "max", "prod")),
    ("float64", ("sum", "avg")),
    ("float64", ("avg", "min", "sum")),
    ("bool", ("any", "all")),
]


@st.composite
def ends(draw, ndim, reductions):
    mesh = draw(meshes())
    other = draw(st.one_of(st.just(mesh), meshes()))
    return draw(layouts(mesh, ndim, reductions)), draw(layouts(other, ndim, reductions))


def priced(plan, tensor, cost):
    """The time of the steps that a plan has, from what they move."""
    total = 0.0
    for step in plan.steps:
        (latency, bandwidth), traffic = step_channel(step, cost), step_traffic(step, tensor)
        total += (traffic.collectives * latency + traffic.received / bandwidth).max()
    return total


@pytest.mark.parametrize(("dtype", "reductions"), ELEMENTS)
@seeded
@given(data=st.data(), shape=shapes, cost=costs)
def test_every_rank_gets_its_values_at_the_reported_price(dtype, reductions, data, shape, cost):
    tensor = Tensor(shape, dtype)
    plan = check_reshard(tensor, *data.draw(ends(len(shape), reductions)), cost)
    assert plan.seconds == pytest.approx(priced(plan, tensor, cost), rel=1e-9, abs=0)


@seeded
@given(data=st.data(), shape=shapes, cost=costs)
def test_dynamic_extents_are_right_at_any_size(data, shape, cost):
    declared = tuple(data.draw(st.sampled_from([DYNAMIC, n])) for n in shape)
    check_reshard(Tensor(declared, "int64"), *data.draw(ends(len(shape), ("sum",))), cost, shape)


@seeded
@given(data=st.data(), shape=shapes)
def test_each_rank_receives_just_what_it_lacks_in_one_step(data, shape):
    tensor, (source, target) = Tensor(shape, "int8"), data.draw(ends(len(shape), ()))
    plan = plan_reshard(tensor, source, target)
    traffic = total_traffic(plan.steps, tensor)
    received, lacking = dict(zip(traffic.ranks, traffic.received)), {}
    for rank in target.mesh.ids:
        lacks = np.zeros(shape, bool)
        lacks[block(shape, target, rank)] = True
        if rank in source.mesh:
            lacks[block(shape, source, rank)] = False
        lacking[rank] = lacks.sum()
    assert {rank: received.get(rank, 0) for rank in lacking} == lacking
    assert plan.collectives == any(lacking.values())
    assert least_received(tensor, source, target) == max(lacking.values())


@settings(seeded, max_examples=60)
@given(
    data=st.data(), shape=shapes, cost=costs, elements=st.sampled_from([*ELEMENTS, ("int32", ("avg", "any"))])
)
def test_the_matrix_of_prices_is_that_of_the_plans(data, shape, cost, elements):
    dtype, reductions = elements
    tensor = Tensor(tuple(data.draw(st.sampled_from([n, n, DYNAMIC])) for n in shape), dtype)
    sources, targets = (
        data.draw(st.lists(layouts(end.mesh, len(shape), reductions), min_size=3, max_size=5))
        for end in data.draw(ends(0, ()))
    )

    def seconds(source, target):
        try:
            return plan_reshard(tensor, source, target, cost).seconds
        except LayoutError:
            return math.inf

    expected = [[seconds(source, target) for target in targets] for source in sources]
    np.testing.assert_allclose(reshard_seconds(tensor, sources, targets, cost), expected, rtol=1e-12)


@settings(seeded, max_examples=100)
@given(
    data=st.data(),
    mesh_shape=st.sampled_from([(7, 12), (5, 6, 8), (16, 2, 9), (4, 4, 5, 3)]),
    shape=st.lists(st.sampled_from([1, 7, 33, 50, 96, 481, 1440]), min_size=1, max_size=3).map(tuple),
)
def test_prices_are_exact_for_uneven_shapes_on_large_meshes(data, mesh_shape, shape):
    tensor, mesh = Tensor(shape), Mesh.from_shape(mesh_shape)
    sources, targets = (
        data.draw(st.lists(layouts(mesh, len(shape), ()), min_size=3, max_size=3)) for _ in "st"
    )
    expected = [[least_received(tensor, source, target) for target in targets] for source in sources]
    cost = CostModel(latency=0.0, bandwidth=1.0)
    np.testing.assert_array_equal(reshard_seconds(tensor, sources, targets, cost), expected)
