"""The ways in which resharding is known to go wrong, with the data that shows each."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from resharding import check_reshard, compile_reshard, compile_reshards, kinds, layout, run_reshard

from distir import CostModel, Tensor, plan_reshard, run
from distir.dtypes import dtype_named
from distir.errors import LayoutError
from distir.layout import DYNAMIC, REDUCTIONS
from distir.planning.traffic import peak_bytes, total_traffic


def reshard(shape, dtype, mesh, source, target, pieces, new_mesh=None):
    """Lists in and out, in the order of each mesh's ids."""
    old, new = layout(source, mesh, len(shape)), layout(target, new_mesh or mesh, len(shape))
    given = {rank: np.array(piece, dtype) for rank, piece in zip(old.mesh.ids, pieces, strict=True)}
    results, _ = run_reshard(Tensor(shape, dtype), old, new, given)
    assert all(result.dtype == dtype for result in results.values())
    return [results[rank].tolist() for rank in new.mesh.ids]


def checked(declared, mesh, source, target, new_mesh=None, **options):
    ends = layout(source, mesh, len(declared)), layout(target, new_mesh or mesh, len(declared))
    return check_reshard(Tensor(declared), *ends, **options)


@pytest.mark.parametrize("kind", REDUCTIONS[:5])
def test_integers_survive_being_made_partial(kind):
    big = 2**53 + 1
    terms = reshard((), "int64", "3", "R", f"P({kind})", [big] * 3)
    assert reshard((), "int64", "3", f"P({kind})", "R", terms) == [big] * 3


def test_a_sum_becomes_an_average_of_the_same_value():
    assert reshard((), "float32", "2", "P", "P(avg)", [1, 3]) == [2, 6]
    assert reshard((), "float32", "2", "P(avg)", "P", [2, 6]) == [1, 3]
    assert reshard((), "int32", "2", "P", "P(avg)", [1, 3]) == [4, 4]


def test_mixed_kinds_reduce_the_last_axis_first():
    assert reshard((), "int32", "2x2", "P, P(max)", "R, R", [3, 0, 0, 3]) == [6] * 4
    assert reshard((), "int32", "2x2", "P(max), P", "R, R", [3, 0, 0, 3]) == [3] * 4
    assert reshard((), "int32", "2x2", "P, P(max)", "R, P(max)", [3, 0, 0, 3]) == [6] * 4


def test_numbers_cannot_become_a_logical_reduction():
    with pytest.raises(LayoutError, match="only bool"):
        plan_reshard(Tensor((4,)), layout("R", "2", 1), layout("P(any)", "2", 1))


def test_terms_are_reduced_before_they_are_sliced():
    assert reshard((2,), "int32", "2", "P", "S0", [[1, 2], [10, 20]]) == [[11], [22]]


def test_empty_ranks_join_a_reduction():
    terms = [[-1, -5, -9], [-4, -2, -8], [-7, -6, -3], [-9, -9, -9]]
    assert reshard((3,), "int32", "4", "P(max)", "S0", terms) == [[-1], [-2], [-3], []]


@pytest.mark.parametrize(("source", "target"), [("S0", "R"), ("S0", "S1"), ("P", "S0")])
def test_short_shards_lose_and_leak_nothing(source, target):
    assert checked((5, 2), "4", source, target).collectives == 1


@pytest.mark.parametrize(("n", "sizes"), [(10, [3, 3, 3, 1]), (6, [2, 2, 2, 0])])
def test_chunks_are_ceilings(n, sizes):
    assert list(map(len, reshard((n,), "int32", "4", "R", "S0", [range(n)] * 4))) == sizes


def test_nested_chunks_are_gathered_whole():
    assert reshard((5,), "int32", "2x2", "S0, S0", "R, R", [[0, 1], [2], [3], [4]]) == [[0, 1, 2, 3, 4]] * 4


def test_a_change_of_order_moves_data():
    assert reshard((4,), "int32", "2x2", "S0, S0", "S0@1, S0@0", [[0], [1], [2], [3]]) == [[0], [2], [1], [3]]


def test_removing_the_outer_axis_regroups():
    assert reshard((4,), "int32", "2x2", "S0, S0", "R, S0", [[0], [1], [2], [3]]) == [[0, 1], [2, 3]] * 2


def test_groups_keep_mesh_order():
    pieces = reshard((4,), "int32", "[2,0,3,1]", "R", "S0", [range(4)] * 4)
    assert pieces == [[0], [1], [2], [3]]
    assert reshard((4,), "int32", "[2,0,3,1]", "S0", "R", pieces) == [[0, 1, 2, 3]] * 4


def test_members_are_not_numbered_by_their_ids():
    assert reshard((2,), "int32", "[2,3]", "P", "S0", [[1, 2], [10, 20]]) == [[11], [22]]


def test_an_axis_of_one_rank_communicates_nothing():
    assert kinds(checked((4,), "1x2", "P, S0", "R, S0")) == ["relabel"]


def test_a_scalar_may_be_pending_but_not_split():
    assert reshard((), "int32", "2", "P", "R", [5, -2]) == [3, 3]
    with pytest.raises(LayoutError, match="cannot split"):
        layout("S0", "2", 0)


def test_overlapping_meshes():
    assert reshard((4,), "int32", "[0,1]", "S0", "S0", [[0, 1], [2, 3]], "[1,2]") == [[0, 1], [2, 3]]
    plan = checked((4,), "[0,1]", "S0", "S0", "[1,2]")
    traffic = total_traffic(plan.steps, Tensor((4,)))
    assert (traffic.ranks.tolist(), traffic.sent.tolist(), traffic.received.tolist()) == (
        [0, 1, 2], [8, 8, 0], [0, 8, 8]
    )  # fmt: skip


def test_ranks_that_swap_do_not_both_send_first():
    assert reshard((2,), "int32", "[0,1]", "S0", "S0", [[5], [7]], "[1,0]") == [[5], [7]]


def run_together(*moves):
    """Each move is a shape, then placements and a mesh for each end. Returns the plan."""
    ends = {
        key: (Tensor(shape, "int32"), layout(source, mesh, len(shape)), layout(target, new_mesh, len(shape)))
        for key, (shape, source, mesh, target, new_mesh) in enumerate(moves)
    }
    rng, plan = np.random.default_rng(0), compile_reshards(ends)
    inputs = {f"x{key}": rng.integers(-50, 50, tensor.shape, "int32") for key, (tensor, *_) in ends.items()}
    outputs = run(plan, inputs)
    for key in ends:
        np.testing.assert_array_equal(outputs[f"y{key}"], inputs[f"x{key}"], strict=True)
    return plan


def test_crossed_sends_neither_block_nor_swap():
    there, back = ((4,), "R", "[0]", "R", "[1]"), ((4,), "R", "[1]", "R", "[0]")
    plan = run_together(there, back, there)
    sends = [
        [node.name for node in plan.graph(rank).nodes if node.name.startswith("comm.")] for rank in (0, 1)
    ]
    assert sorted(sends[0]) == ["comm.recv", "comm.send", "comm.send"]
    assert all(first != second for first, second in zip(*sends, strict=True))


def test_a_rank_on_neither_mesh_takes_no_part():
    plan = run_together(((4,), "S0", "[0,1]", "S0", "[1,2]"), ((4,), "R", "4", "S0", "4"))
    assert [plan.loads[rank].collectives for rank in range(4)] == [1, 1, 1, 0]


@pytest.mark.parametrize(("source", "target"), [("P", "R"), ("P", "S{0}"), ("S{0}", "R"), ("S{0}", "S{1}")])
def test_fused_steps_keep_their_own_dimensions(source, target):
    moves = [
        (shape, source.format(*dims), "[2,0,1]", target.format(*dims), "[2,0,1]")
        for shape, dims in (((5, 7), (0, 1)), ((2, 3, 4), (2, 0)))
    ]
    assert run_together(*moves).report.collectives == 1


def test_programs_do_not_depend_on_hash_order():
    script = """
from distir import Tensor
from resharding import compile_reshard, layout
ends = layout("P(max), P, S0, R", "2x2x2x2", 2), layout("S1, P(prod), P(min), S0", "2x2x2x2:3-18", 2)
print(compile_reshard(Tensor((5, 7)), *ends).text(3))
"""
    texts = {
        subprocess.check_output(
            [sys.executable, "-c", script],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"PYTHONHASHSEED": seed},
        )
        for seed in "12"
    }
    assert len(texts) == 1
    assert b"comm.exchange" in texts.pop()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "complex64", "uint8", "bool"])
@pytest.mark.parametrize(
    ("source", "target"), [("S0, R", "P, P"), ("S0, S1", "S1, R"), ("P, R", "P(avg), S0")]
)
def test_elements_keep_their_type(dtype, source, target):
    x = np.arange(15).reshape(5, 3).astype(dtype_named(dtype))
    plan = compile_reshard(Tensor(x.shape, dtype), layout(source, "2x2", 2), layout(target, "2x2", 2))
    np.testing.assert_array_equal(run(plan, {"x": x})["y"], x, strict=True)


def test_no_rank_holds_the_whole_tensor():
    tensor, ends = Tensor((8, 8, 8)), (layout("S2, S0", "4x2", 3), layout("S1, S1", "4x2", 3))
    plan = check_reshard(tensor, *ends)
    assert (
        peak_bytes(tensor, ends[0], plan.steps)
        == compile_reshard(tensor, *ends).report.peak_bytes
        == 2 * 64 * 4
    )


def test_the_report_describes_the_one_reduce_scatter():
    tensor, ends = Tensor((8,)), (layout("P", "2", 1), layout("S0", "2", 1))
    plan, report = check_reshard(tensor, *ends), compile_reshard(tensor, *ends).report
    assert kinds(plan) == ["reduce_scatter"]
    assert (report.collectives, report.received_bytes, report.seconds) == (1, 16, pytest.approx(plan.seconds))


def test_flattening_moves_only_the_rows_that_differ():
    plan = checked((10,), "2x2", "S0, S0", "S0", "4")
    assert total_traffic(plan.steps, Tensor((10,))).received.tolist() == [0, 4, 4, 0]


def test_flattening_is_free_only_for_static_extents():
    assert kinds(checked((DYNAMIC,), "2x2", "S0, S0", "S0", "4", shape=(10,))) == ["exchange"]
    assert kinds(checked((DYNAMIC, 8), "2x2", "S1, S1", "S1", "4", shape=(3, 8))) == ["relabel"]


def test_ranks_that_are_empty_at_the_nominal_extent_still_get_their_data():
    ends = layout("S0, S1", "1024x2", 2), layout("S0, S0", "1024x2", 2)
    assert plan_reshard(Tensor((DYNAMIC, 1)), *ends).collectives == 1


def test_an_all_reduce_wins_a_tie():
    assert kinds(checked((8,), "4", "P", "R", cost=CostModel(latency=0.0))) == ["all_reduce"]
