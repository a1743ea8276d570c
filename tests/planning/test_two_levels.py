"""Traffic across machines: the slow links carry only each device's share."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from resharding import check_reshard, kinds, layout, layouts

from distir import CostModel, Tensor, load_cluster, parse_mesh, plan_reshard
from distir.planning.reshard import reshard_seconds
from distir.planning.step import LOCAL_KINDS
from distir.planning.step_rules import step_fault
from distir.planning.topology import Topology
from distir.planning.traffic import step_channel, step_traffic

FAST, SLOW = 400e9, 10e9
WEIGHT = Tensor((8192, 4096))


def machines(count, each, latency=5e-6, dealt=False):
    line = f"machines={count},devices={each},intra={FAST},inter={SLOW},latency={latency}"
    devices = np.arange(count * each).reshape(count, each)
    in_order = (devices.T if dealt else devices).ravel().tolist()
    return CostModel(topology=Topology(load_cluster(line), dict(enumerate(in_order))))


def moved(plan, tensor, cost):
    """The link and the busiest rank's bytes for each step that communicates."""
    steps = (step for step in plan.steps if step.kind not in LOCAL_KINDS)
    return [(step_channel(step, cost), step_traffic(step, tensor).received.max()) for step in steps]


def slow_share(plan, tensor, cost):
    return sum(size for link, size in moved(plan, tensor, cost) if link.bandwidth == SLOW) / tensor.nbytes


@pytest.mark.parametrize(
    ("mesh", "count", "split", "dealt"),
    [
        ("128", 16, "S0", False),
        ("128", 16, "S0", True),
        ("128x2", 32, "S0, S0", False),
        ("128x2", 32, "S0, S0", True),
        ("128x2", 32, "S0, S1", False),
        ("128x2", 32, "S1@1, S1@0", False),
        ("32x8", 32, "S1, S1", False),
    ],
)
def test_gathers_and_reductions_leave_the_slow_link_a_share(mesh, count, split, dealt):
    cost, axes = machines(count, 8, dealt=dealt), split.count(",") + 1
    parts, whole, pending = (layout(text, mesh, 2) for text in (split, *(",".join(x * axes) for x in "RP")))
    least = (count - 1) / count / 8
    for source, target, trips in ((parts, whole, 1), (pending, parts, 1), (pending, whole, 2)):
        assert slow_share(plan_reshard(WEIGHT, source, target, cost), WEIGHT, cost) == trips * least


def test_inner_cuts_step_aside_so_that_machines_gather_first():
    plan = check_reshard(Tensor((16, 4)), layout("S0", "8", 2), layout("R", "8", 2), machines(2, 4, 0))
    assert kinds(plan) == ["relabel", "all_to_all", "all_gather", "all_gather", "relabel"]


def test_a_vector_crosses_machines_in_an_exchange():
    tensor, cost = Tensor((16,)), machines(2, 4, 0)
    plan = check_reshard(tensor, layout("S0", "8", 1), layout("R", "8", 1), cost)
    assert kinds(plan) == ["relabel", "exchange", "all_gather", "relabel"]
    assert slow_share(plan, tensor, cost) == 1 / 4


def test_a_small_gather_stays_one_collective():
    plan = plan_reshard(Tensor((16, 4)), layout("S0", "8", 2), layout("R", "8", 2), machines(2, 4))
    assert kinds(plan) == ["all_gather"]


def test_a_send_is_priced_by_its_pairs():
    cost, here = machines(2, 4), layout("S0", "2:0,4", 2)
    for text, kind, bandwidth in (("S0", "send", FAST), ("S1", "exchange", SLOW)):
        plan = plan_reshard(WEIGHT, here, layout(text, "2:1,5", 2), cost)
        assert kinds(plan) == [kind]
        assert plan.seconds == pytest.approx(5e-6 + WEIGHT.nbytes / 2 / bandwidth)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    data=st.data(),
    meshes=st.sampled_from(
        [(mesh, mesh) for mesh in ("12", "6x2", "2x6", "3x4", "4x3", "2x3x2")]
        + [("3x2:0,1,4,5,8,9", "3x2:2,3,6,7,10,11"), ("6", "6:6-11")]
    ),
    shape=st.sampled_from([(24,), (12, 24), (24, 12, 12), (12, 5), (7, 9), (-1, 12), (12, -1, 4)]),
    cost=st.builds(machines, st.just(3), st.just(4), st.sampled_from([0, 1e-9]), st.booleans()),
)
def test_random_reshards_are_right_and_priced_as_emitted(data, meshes, shape, cost):
    tensor = Tensor(shape, "int64")
    sources, targets = ([data.draw(layouts(parse_mesh(mesh), len(shape))) for _ in "ab"] for mesh in meshes)
    for (row, column), seconds in np.ndenumerate(reshard_seconds(tensor, sources, targets, cost)):
        actual = tuple(5 if n < 0 else n for n in shape)
        plan = check_reshard(tensor, sources[row], targets[column], cost, actual)
        assert not any(step_fault(step, tensor) for step in plan.steps)
        emitted = sum(link.seconds(1, size) for link, size in moved(plan, tensor, cost))
        assert [seconds, emitted] == pytest.approx([plan.seconds] * 2, rel=1e-9, abs=0)
