import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from resharding import layout, layouts, meshes, rows, shapes

from distir import Layout, Mesh, Partial, Replicate, Shard
from distir.errors import LayoutError


@settings(derandomize=True, deadline=None)
@given(data=st.data(), mesh=meshes(), shape=shapes)
def test_every_view_of_a_box_agrees(data, mesh, shape):
    drawn = data.draw(layouts(mesh, len(shape)))
    for rank, starts, stops, size in zip(mesh.ids, *drawn.boxes(shape), drawn.sizes(shape)):
        held = [rows(n, drawn, dim, rank).tolist() for dim, n in enumerate(shape)]
        assert [list(range(*span)) for span in drawn.box(shape, rank)] == held
        assert drawn.essential.box(shape, rank) == drawn.box(shape, rank) == tuple(zip(starts, stops))
        assert drawn.local_shape(shape, rank) == tuple(map(len, held))
        assert size == np.prod(drawn.local_shape(shape, rank))
    assert drawn.local_shape(shape) == drawn.local_shape(shape, mesh.ids[0])
    assert drawn.is_even(shape) == (len({drawn.local_shape(shape, rank) for rank in mesh.ids}) == 1)


@pytest.mark.parametrize(
    ("mesh", "text", "n", "sizes"),
    [("4", "S0", 5, [2, 2, 1, 0]), ("4", "S0", 10, [3, 3, 3, 1]), ("2x2", "S0, S0", 10, [3, 2, 3, 2])],
)
def test_uneven_splits_are_nested_ceilings(mesh, text, n, sizes):
    assert layout(text, mesh, 1).sizes((n,)).tolist() == sizes


def test_a_dynamic_extent_stays_dynamic():
    assert layout("S0, S1", "2x2", 2).local_shape((-1, 5), 3) == (-1, 2)


def test_placements():
    placements = (Shard(1), Replicate(), Partial("max"))
    made = Layout.from_placements(Mesh.from_shape((2, 2, 2)), placements, 2)
    assert (made.placements, made.idle_axes, made.is_replicated) == (placements, (1,), False)


@pytest.mark.parametrize(("dims", "pending"), [(((0,), (0,)), ()), (((0,),), ((0, "sum"),)), (((1,),), ())])
def test_each_axis_of_the_mesh_is_used_at_most_once(dims, pending):
    with pytest.raises(LayoutError):
        Layout(Mesh([0, 1]), dims, pending)


def test_groups_keep_mesh_order():
    mesh = Mesh([[5, 1], [4, 0]])
    assert (mesh.group(0, [0]), mesh.group(0, [1, 0]), mesh.coordinate(4)) == ((1, 0), (5, 4, 1, 0), (1, 0))


def test_equality_ignores_names_but_not_shape():
    named = Mesh([0, 1], names=("dp",))
    assert {named} == {Mesh([0, 1])} != {Mesh([[0, 1]])}
    assert named.key != Mesh([0, 1]).key


@pytest.mark.parametrize("ids", [[0, 0], [[0], [1, 2]], [], [-1], [0.5], 3, "ab", [1 << 31]])
def test_bad_ids(ids):
    with pytest.raises(LayoutError):
        Mesh(ids)
