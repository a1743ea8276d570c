"""Which plan is chosen, and that no plan of the same steps is cheaper."""

import itertools
import json
import math

import numpy as np
import pytest
from cluster_files import cluster_dict
from hypothesis import given, settings
from hypothesis import strategies as st
from resharding import check_reshard, kinds, layout, layouts

from distir import CostModel, DistirError, Layout, Mesh, Tensor, parse_mesh, plan_reshard
from distir.formats.cluster_json import parse_cluster
from distir.planning.reshard import reshard_seconds
from distir.planning.step import fusion_key
from distir.planning.topology import Topology
from distir.planning.traffic import step_channel, step_traffic, total_traffic

LARGE = Tensor((4096, 1024))
seeded = settings(derandomize=True, deadline=None, max_examples=60)


def planned(mesh, source, target, tensor=LARGE, **options):
    return plan_reshard(
        tensor, layout(source, mesh, tensor.ndim), layout(target, mesh, tensor.ndim), **options
    )


def two_machines(latency=5e-6):
    cluster = parse_cluster(json.dumps(cluster_dict([range(4), range(4, 8)])), "cluster.json")
    return CostModel(topology=Topology(cluster, {rank: rank for rank in range(8)}, CostModel(latency)))


def test_slicing_first_moves_a_quarter():
    plan = planned("2x4", "P, R", "R, S0")
    assert kinds(plan) == ["slice", "all_reduce"]
    assert total_traffic(plan.steps, LARGE).received.max() == LARGE.nbytes / 4


def test_idle_axes_share_a_reduction_only_where_that_pays():
    assert kinds(planned("4x4", "P, R", "R, R")) == ["slice", "reduce_scatter", "all_gather"]
    assert kinds(planned("4x4", "P, R", "R, R", Tensor((16, 16)))) == ["all_reduce"]


def test_a_sum_stays_pending_through_a_move():
    assert kinds(planned("2x4", "P, S0", "P, S1")) == ["all_to_all"]


def test_a_scatter_looks_ahead_to_a_mesh_of_another_shape():
    plan = check_reshard(Tensor((8, 8)), layout("P, P", "2x2", 2), layout("S1", "4", 2))
    assert kinds(plan) == ["reduce_scatter", "relabel"]


def test_steps_keep_the_names_of_their_mesh():
    for mesh in ("a=2,b=4", "c=2,d=4"):
        steps = planned(mesh, "P, R", "R, S0").steps
        assert {end.mesh.names for step in steps for end in step[1:]} == {parse_mesh(mesh).names}


def test_eight_axes():
    source, target = ", ".join(f"S0@{7 - axis}" for axis in range(8)), ", ".join(["S0"] * 8)
    plan = planned("2x2x2x2x2x2x2x2", source, target, Tensor((255,), "int8"), cost=CostModel(0.0, 1.0))
    assert (kinds(plan), plan.seconds) == (["exchange"], 1)


def test_steps_fuse_only_with_their_like():
    def key(source, target, tensor=LARGE):
        return fusion_key(planned("2x4", source, target, tensor).steps[-1], tensor)

    assert key("R, S0", "R, R") == key("S0, S1", "S0, R", Tensor((3, 5))) is not None
    assert key("R, S0", "R, R") != key("S0, R", "R, R")
    assert key("S0, P", "S0, R") != key("S0, P(max)", "S0, R")
    assert key("S0, P", "S0, R") != key("S0, P", "S0, R", LARGE._replace(dtype="int32"))
    assert key("S0, S1", "S1, S0") is None


def extensions(start, axes):
    """Every way to cut `start` further along all of `axes`."""
    for order in itertools.permutations(axes):
        for dims in itertools.product(range(len(start.dims)), repeat=len(axes)):
            added = [tuple(a for a, d in zip(order, dims) if d == dim) for dim in range(len(start.dims))]
            yield Layout(start.mesh, tuple(old + new for old, new in zip(start.dims, added)))


@settings(seeded, max_examples=200)
@given(data=st.data(), shape=st.sampled_from([(64, 64), (512, 512), (4096, 4096), (1 << 20,), (128,) * 3]))
def test_no_other_reduction_and_move_is_cheaper(data, shape):
    tensor, mesh, cost = Tensor(shape), Mesh.from_shape((2, 4, 4)), CostModel()
    source = data.draw(layouts(mesh, len(shape), ("sum",)).filter(lambda drawn: drawn.pending))
    target = data.draw(layouts(mesh, len(shape), ()))
    pending = [axis for axis, _ in source.pending]
    n, best = mesh.parts(pending), math.inf
    for count in range(len(source.idle_axes) + 1):
        for sliced in itertools.combinations(source.idle_axes, count):
            for axes, share in ((sliced, 2 * (n - 1) / n), ((*sliced, *pending), n - 1)):
                middles = list(extensions(source, axes))
                received = share * 4 * math.prod(middles[0].local_shape(shape))
                move = reshard_seconds(tensor, middles, [target]).min()
                best = min(best, cost.latency + received / cost.bandwidth + move)
    assert plan_reshard(tensor, source, target).seconds == pytest.approx(best)


def test_a_reduction_across_machines_goes_in_stages():
    plan = planned("2x4", "P, P", "R, R", cost=two_machines())
    assert [(step.kind, step.group_axes) for step in plan.steps] == [
        ("reduce_scatter", (1,)), ("all_reduce", (0,)), ("all_gather", (1,))
    ]  # fmt: skip
    assert kinds(planned("2x4", "P, P", "R, R", Tensor((8,)), cost=two_machines())) == ["all_reduce"]


def test_one_axis_across_machines_is_split_for_the_stages():
    plan = check_reshard(Tensor((64, 8)), layout("P", "8", 2), layout("R", "8", 2), two_machines(0.0))
    assert kinds(plan) == ["relabel", "reduce_scatter", "all_reduce", "all_gather", "relabel"]


@seeded
@given(
    data=st.data(),
    mesh=st.sampled_from(["8", "2x4", "4x2", "2x2x2"]).map(parse_mesh),
    shape=st.sampled_from([(64,), (16, 24), (5, 7), (-1, 8), ()]),
    reductions=st.sampled_from([("sum", "sum"), ("sum", "max")]),
)
def test_plans_on_a_cluster_are_right_and_priced_as_emitted(data, mesh, shape, reductions):
    tensor, cost = Tensor(shape, "int64"), two_machines(0.0)
    sources, targets = (
        [data.draw(layouts(mesh, len(shape), kind)) for _ in "ab"] for kind in (reductions, ())
    )
    for (row, column), seconds in np.ndenumerate(reshard_seconds(tensor, sources, targets, cost)):
        actual = tuple(5 if n < 0 else n for n in shape)
        plan = check_reshard(tensor, sources[row], targets[column], cost, actual)
        emitted = sum(
            step_traffic(step, tensor).received.max() / step_channel(step, cost)[1] for step in plan.steps
        )
        assert [seconds, emitted] == pytest.approx([plan.seconds] * 2, rel=1e-9, abs=0)


@pytest.mark.parametrize(
    "figures", [{"latency": -1}, {"bandwidth": 0}, {"flops": math.nan}, {"latency": math.inf}, {"flops": "1"}]
)
def test_a_cost_model_needs_sound_figures(figures):
    with pytest.raises(DistirError, match=f"{next(iter(figures))} must be"):
        CostModel(**figures)
