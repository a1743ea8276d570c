import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from resharding import layouts, meshes, shapes
from runtime.programs import MEGATRON, by_hand, comm, mlp, mlp_inputs, numbers, planned

import distir
from distir import Layout, Mesh, parse_layout
from distir.dtypes import dtype_named
from distir.errors import RunError
from distir.graph.nodes import IF, Block, Node
from distir.layout import REDUCTIONS
from distir.runtime.comparison import differing
from distir.runtime.packing import Packing
from distir.runtime.shards import assemble, index_of, part_of
from distir.runtime.simulator import RankTraffic, simulate
from distir.runtime.verify import comm_sites, verify_comm_sites

SUM = comm("all_reduce", group=(0, 1), reduce="sum")


def send(peer):
    return comm("send", gives=False, peer=peer)


def recv(peer):
    return comm("recv", takes=False, peer=peer)


def verify_ranks(graphs):
    verify_comm_sites({rank: list(comm_sites(block, rank)) for rank, block in graphs.items()})


def verify(ranks):
    verify_ranks({rank: by_hand(ranks).graph(rank) for rank in ranks})


def test_traffic_is_what_the_report_says():
    plan = planned(mlp(), [0, 1, 2], MEGATRON, cost=distir.CostModel(latency=0.0, flops=1.0))
    traffic, report = simulate(plan, mlp_inputs()).traffic.values(), plan.report
    assert report.collectives > 0
    for field in "collectives", "received_bytes", "sent_bytes":
        assert max(getattr(each, field) for each in traffic) == getattr(report, field)


def test_each_kind_of_op_is_counted():
    group = (2, 0, 1)
    total = comm("all_reduce", group=group, reduce="sum")
    ranks = {rank: [total, comm("broadcast", takes=rank == 1, group=group, root=1)] for rank in range(3)}
    ranks[0].append(send(2))
    ranks[2].append(recv(0))
    result = simulate(by_hand(ranks), {"x": np.arange(6)})
    assert result.shards[2]["y"].tolist() == [6, 9]
    ring = 11  # 2 * 2/3 of 8 bytes, rounded up
    assert result.traffic == {
        0: RankTraffic(3, ring + 8, ring + 8),
        1: RankTraffic(2, ring, ring + 8),
        2: RankTraffic(3, ring + 16, ring),
    }


def test_sends_arrive_in_order():
    program = by_hand({0: [send(1), recv(1), send(1)], 1: [send(0), recv(0)]})
    with pytest.raises(RunError, match=r"deadlock: rank 0 waits in comm\.send.* for rank 1, which waits in"):
        distir.run(program, {"x": np.arange(4)})
    program = by_hand({0: [recv(1), SUM, send(1)], 1: [send(0), SUM, recv(0)]})
    assert distir.run(program, {"x": np.arange(4)})["y"].tolist() == [4, 6, 4, 6]


@pytest.mark.parametrize(
    ("ranks", "message"),
    [
        ({0: [SUM], 1: []}, "deadlock: .* for rank 1, which has finished"),
        ({0: [SUM]}, "for rank 1, which is not part of this run"),
        ({0: [SUM], 1: [comm("all_reduce", group=(1, 0), reduce="sum")]}, "deadlock"),
        (
            {0: [SUM], 1: [comm("all_reduce", group=(0, 1), reduce="max")]},
            "mismatched.*reduce=sum.*reduce=max",
        ),
        ({0: [SUM], 1: [comm("broadcast", group=(0, 1), root=1)]}, "mismatched.*all_reduce.*broadcast"),
        ({0: [], 2: [SUM]}, r"rank 2 cannot run comm\.all_reduce in the group \[0, 1\]"),
        ({0: [send(1), recv(2)], 1: [send(2), recv(0)], 2: [send(0), recv(1)]}, "deadlock"),
    ],
)
def test_the_verifier_refuses(ranks, message):
    with pytest.raises(RunError, match=message):
        verify(ranks)


def test_collectives_match_only_in_the_same_branch():
    nodes = by_hand({0: [SUM]}).graph(0).nodes
    first, second = (Block([Node(IF, [], [], {}, blocks=[Block(nodes), Block()][::way])]) for way in (1, -1))
    verify_ranks({0: first, 1: first})
    with pytest.raises(RunError, match=r"then-branch.*else-branch"):
        verify_ranks({0: first, 1: second})


def test_sizes_that_differ_only_at_run_time_are_a_mismatch():
    with pytest.raises(RunError, match=r"rank 0 runs comm\.all_reduce of 8 bytes.*rank 1 runs .* 4 bytes"):
        distir.run(by_hand({0: [SUM], 1: [SUM]}, (-1,)), {"x": np.arange(3)})


def test_replicas_must_agree_but_may_be_nan():
    layout, nan = Layout.replicated(Mesh([3, 1]), 1), np.float32([1, np.nan])
    assert np.isnan(assemble({3: nan, 1: nan.copy()}, layout, "y")[1])
    with pytest.raises(RunError, match="ranks 3 and 1 should hold the same values of y"):
        assemble({3: nan, 1: np.float32([1, 2])}, layout, "y")


def test_tolerance_goes_by_type():
    assert differing(np.int64([2**53 + 1]), np.int64([2**53])).all()
    assert differing(np.float64([1 + 1e-6]), np.float64([1])).all()
    assert not differing(np.float32([1 + 1e-6, np.inf]), np.float32([1, np.inf])).any()
    assert differing(np.float32([1e9, 1.01, 1]), np.float32([1e9, 1, 1])).tolist() == [False, True, False]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.data(), meshes(), shapes, st.sampled_from(REDUCTIONS))
def test_pieces_assemble_to_what_was_cut(data, mesh, shape, reduction):
    dtypes = ["bool"] if reduction in ("any", "all") else ["float32", "bfloat16", "int64", "uint16"]
    whole = numbers(*shape, dtype="int64").astype(dtype_named(data.draw(st.sampled_from(dtypes))))
    layout = data.draw(layouts(mesh, len(shape), (reduction,)))
    pieces = {rank: piece_of(whole, layout, rank) for rank in mesh.ids}
    np.testing.assert_array_equal(assemble(pieces, layout, "x"), whole, strict=True)


@pytest.mark.parametrize("dtype", ["int8", "int64", "float16", "float32"])
@pytest.mark.parametrize("placement", ["P", "P(max)", "P(min)", "P(prod)"])
def test_partial_inputs_have_unequal_parts_and_stay_exact_at_the_extremes(dtype, placement):
    info = np.iinfo(dtype) if "int" in dtype else np.finfo(dtype)
    whole, layout = np.array([3, -5, info.max, info.min], dtype), parse_layout(placement, Mesh([0, 1, 2]), 1)
    with np.errstate(all="ignore"):
        pieces = {rank: piece_of(whole, layout, rank) for rank in range(3)}
    assert (pieces[0][:2] != whole[:2]).all()
    np.testing.assert_array_equal(assemble(pieces, layout, "x"), whole, strict=True)


def test_contiguous_boxes_travel_without_a_copy():
    x = numbers(5, 3)
    rows = Packing([x.shape], [x.dtype], [[((3, 5), (0, 3))], [((0, 3), (0, 3))]])
    assert np.shares_memory(rows.pack([x]), x) and rows.spans.starts == (36, 0)
    assert np.shares_memory(rows.unpack(rows.pack([x]))[0], x)
    columns = Packing([x.shape], [x.dtype], [[((0, 5), (0, 2))], [((0, 5), (2, 3))]])
    np.testing.assert_array_equal(columns.unpack(columns.pack([x]))[0], x)


def piece_of(whole, layout, rank):
    return part_of(whole[index_of(layout.box(whole.shape, rank))], layout, rank)
