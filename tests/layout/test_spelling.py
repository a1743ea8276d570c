import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from resharding import layouts, meshes

from distir import Layout, Mesh, parse_layout, parse_mesh
from distir.errors import LayoutError
from distir.layout import REDUCTIONS
from distir.layout.drawing import describe_mesh

CUBE = Mesh.from_shape((2, 2, 2))
seeded = settings(derandomize=True, deadline=None)


@pytest.mark.parametrize(
    "text",
    [
        "S[1], R, P",
        "(S(1), B, P)",
        "[Shard(dim=1), Replicate(), Partial(reduce_type=SUM)]",
        "Shard(1),Replicate,Partial()",
        " s [ -1 ] r p( Sum ) ",
        "S1,R,P,",
        "S[1]RP",
        "[dist.Shard(1), dist.Replicate(), Partial('sum')]",
        "(oneflow.sbp.split(dim=1), oneflow.sbp.broadcast, oneflow.sbp.partial_sum)",
    ],
)
def test_spellings_agree(text):
    assert parse_layout(text, CUBE, 2) == Layout(CUBE, ((), (0,)), ((2, "sum"),))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "0 placements"),
        ("R, R, R, R", "4 placements"),
        ("R, R, S[2]", "cannot split dimension 2"),
        ("R, R, S[]", "placement 'S\\[\\]'"),
        ("R, Rep, R", "placement 'Rep'"),
        ("R, R, S[1", "placement 'S\\[1'"),
        ("R, R, P(mean)", "unknown reduction 'mean'"),
        ("S[0]@1, S[0], R", "turns @0 to @1"),
        ("S[0]@0, S[0]@0, R", "turns @0 to @1"),
        ("R@0, R, R", "placement 'R@0'"),
        (f"R, R, S[{'9' * 5000}]", "cannot read"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_placements(text, cause):
    with pytest.raises(LayoutError, match=cause):
        parse_layout(text, CUBE, 2)


@pytest.mark.parametrize(
    ("text", "ids", "names"),
    [
        ("dp=2, tp = 2", [[0, 1], [2, 3]], ("dp", "tp")),
        ("x=2,xy=1", [[0], [1]], ("x", "xy")),
        ("2x2", [[0, 1], [2, 3]], None),
        ("2,1", [[0], [1]], None),
        ("3", [0, 1, 2], None),
        ("[[4, 5], [7, 6]]", [[4, 5], [7, 6]], None),
        ("a=2,b=2:9,4-6", [[9, 4], [5, 6]], ("a", "b")),
        ("a=2,b=1:[[3],[1]]", [[3], [1]], ("a", "b")),
    ],
)
def test_meshes(text, ids, names):
    assert parse_mesh(text).key == (Mesh(ids), names)


@pytest.mark.parametrize(
    "text",
    ["", "dp", "dp=0", "a=2,a=2", "a=2,2", "2:0", "2:0-999999999", "2:1,1", "2:3-2", "[[0],[1,2]]",
     "[0.5]", "[]", "[true]", "[-1]", "999999x999999", "[" * 5000, "[" * 99 + "0" + "]" * 99],
    ids=lambda text: text[:20],
)  # fmt: skip
def test_bad_meshes(text):
    with pytest.raises(LayoutError):
        parse_mesh(text)


@seeded
@given(data=st.data(), mesh=meshes())
def test_what_is_printed_reads_back(data, mesh):
    layout = data.draw(layouts(mesh, 2, REDUCTIONS[:2]))
    assert parse_layout(str(layout), parse_mesh(describe_mesh(mesh)), 2) == layout


@settings(seeded, max_examples=400)
@given(
    st.lists(st.sampled_from([*"SRPBx[](),=@:-012 '\u0663\u017f", "Shard", "dim", "max", "a="])).map("".join)
)
def test_any_text_reads_back_or_is_refused(text):
    with contextlib.suppress(LayoutError):
        layout = parse_layout(text, Mesh([0, 1]), 2)
        assert parse_layout(str(layout), layout.mesh, 2) == layout
    with contextlib.suppress(LayoutError):
        assert parse_mesh(describe_mesh(parse_mesh(text))).key == parse_mesh(text).key
