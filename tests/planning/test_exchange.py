import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from resharding import layout, layouts, meshes, shapes

from distir.errors import LayoutError
from distir.planning.exchange import Exchange


def exchange(mesh, source, target, new_mesh=None, ndim=2):
    return Exchange(layout(source, mesh, ndim), layout(target, new_mesh or mesh, ndim))


@settings(derandomize=True, deadline=None)
@given(data=st.data(), shape=shapes, mesh=meshes())
def test_what_one_rank_sends_its_peer_expects(data, shape, mesh):
    ends = (data.draw(layouts(on, len(shape), ())) for on in (mesh, data.draw(st.just(mesh) | meshes())))
    planned = Exchange(*ends)
    assert Exchange.from_attrs(planned.attrs()) == planned
    sent, received = [], []
    for rank in planned.group:
        sends, receives = planned.transfers(shape, rank)
        assert (len(dict(sends)), len(dict(receives))) == (len(sends), len(receives))
        sent += [(rank, peer, box) for peer, box in sends]
        received += [(peer, rank, box) for peer, box in receives]
    assert sorted(sent) == sorted(received)
    assert all(start < stop for *_, box in sent for start, stop in box)


@pytest.mark.parametrize(
    ("planned", "most"),
    [
        (exchange("4x4", "S0, R", "R, S0"), 16),  # not three blocks from each rank of the diagonal
        (exchange("4", "R", "R", "8:4-11"), 128),
        (exchange("2x2", "S0, R", "S1", "4:4-7"), 16),
    ],
)
def test_replicas_share_the_sending(planned, most):
    assert planned.sent((8, 8)).max() == most
    assert planned.sent((8, 8)).sum() == planned.received((8, 8)).sum()


def test_data_stays_within_an_axis_that_does_not_change():
    planned = exchange("2x2x2", "R, S0, S1", "R, S1, S0")
    assert all(peer // 4 == rank // 4 for rank in range(8) for peer, _ in planned.transfers((4, 4), rank)[0])


def test_terms_keep_apart_on_a_mesh_of_another_shape():
    planned = Exchange.from_attrs(exchange("2x2", "P, S0", "S1, P", "3x2:4-9").attrs())
    assert [peer for peer, _ in planned.transfers((6, 6), 2)[0]] == [5, 7, 9]


def test_terms_cannot_be_dropped():
    with pytest.raises(LayoutError, match="no exchange"):
        exchange("2", "P", "R")


def test_thousands_of_ranks():
    planned = exchange("64x64", "S0, R", "R, S0")
    assert np.bincount(planned.sent((64, 1))).tolist() == [64, 4096 - 64]
