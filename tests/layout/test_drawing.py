from xml.etree import ElementTree

from resharding import layout

from distir import Layout, Mesh
from distir.layout.drawing import layout_svg, layout_text, mesh_text


def words(text):
    return [line.replace("|", " ").split() for line in text.splitlines() if "+-" not in line]


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg) if element.text]


def test_blocks_show_their_ranges_and_holders():
    assert words(layout_text(layout("S1, R, S0", "2x2x2", 2), (3, -1))) == [
        ["d1[1/2]", "d1[2/2]"],
        ["d0[0:2]", "0,2", "4,6"],
        ["d0[2:3]", "1,3", "5,7"],
    ]


def test_blocks_follow_the_order_of_the_cuts():
    lines = words(layout_text(layout("S0@1, S0@0", "2x2", 1), (5,)))[1:]
    assert lines == [["d0[0:2]", "0"], ["d0[2:3]", "2"], ["d0[3:4]", "1"], ["d0[4:5]", "3"]]


def test_a_mesh_shows_its_names():
    lines = words(mesh_text(Mesh([[3, 1], [2, 0]], ("dp", "tp"))))
    assert lines == [["tp=0", "tp=1"], ["dp=0", "3", "1"], ["dp=1", "2", "0"]]


def test_large_meshes_are_cut_short():
    large = layout("S0, S1, R", "64x64x16", 2)
    lines = words(layout_text(large, (64, 64)))
    assert len(lines) == 9
    assert lines[-1][-3:] == ["65520,65521,65522", "+13", "more"]
    assert max(len(layout_svg(large)), len(large.mesh._repr_html_())) < 50_000


def test_names_stay_text():
    mesh = Mesh([0, 1], names=('<b a="&">',))
    assert '<b a="&">=1' in texts(mesh._repr_html_())
    assert texts(Layout(mesh, ((0,),))._repr_html_())[0] == 'S[0] on <b a="&">=2'


def test_each_rank_has_its_colour():
    rects = ElementTree.fromstring(layout_svg(layout("S0, R", "2x2", 1), (4,))).findall("{*}rect")
    assert len({rect.get("fill") for rect in rects} - {"none"}) == 4
