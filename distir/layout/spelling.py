"""Meshes and layouts as people type them."""

import re
from collections.abc import Sequence

from distir.arguments import as_tuple
from distir.errors import LayoutError
from distir.layout.layout import Layout
from distir.layout.mesh import Mesh, MeshLike, as_mesh
from distir.layout.placement import Partial, Placement, Replicate, Shard
from distir.layout.tensor import as_ndim

_PLACEMENT = re.compile(
    r"""(?:(?:oneflow|flow|dist)\.(?:sbp\.)?)?(?:
        (?:shard|split|s)\s*(?:
            \[\s*(?P<tvm>[+-]?\d{1,9})\s*\] | \(\s*(?:(?:dim|axis)\s*=\s*)?(?P<call>[+-]?\d{1,9})\s*\)
            | (?P<bare>\d{1,9})
        )(?:\s*@\s*(?P<turn>\d{1,9}))?
        | (?P<partial>partial_sum|partial|p)
          (?:\s*\(\s*(?:reduce_type\s*=\s*)?(?P<quote>['"]?)(?:reducetype\.kred)?(?P<kind>\w*)(?P=quote)\s*\))?
        | (?:replicate|broadcast|r|b)(?:\s*\(\s*\))?
    )[\s,]*""",
    re.IGNORECASE | re.VERBOSE | re.ASCII,
)
_ON = re.compile(r"\son\s+(?=[\d\[]|\w+\s*=)[^()]*\Z")
"""The mesh at the end of a layout: `S[0], R on 2x2:4-7`."""

LayoutLike = Layout | str | Placement | Sequence[Placement | str]


def parse_layout(text: LayoutLike, mesh: MeshLike | None, ndim: int) -> Layout:
    """The layout of a tensor of `ndim` dimensions, from one placement for each axis of the mesh.

    They are text as TVM, OneFlow or Paddle spells them, or a list. Axes that split one dimension nest in
    mesh order, unless each gives its turn: `S[0]@1, S[0]@0`. A `Layout`, and text that ends with a mesh as
    `S[0] on 2:4,5` does, keep their own mesh.
    """
    ndim = as_ndim(ndim)
    if isinstance(text, Layout):
        if len(text.dims) != ndim:
            raise LayoutError(f"the layout is for {len(text.dims)} dimensions, not {ndim}")
        return text
    if not isinstance(text, str):
        # Paddle's placements too print as they are read.
        each = [text] if hasattr(text, "is_shard") or isinstance(text, Placement) else text
        text = ", ".join(map(str, as_tuple(each, "placements, such as 'S[0], R'", LayoutError)))
    if found := _ON.search(text):
        text, mesh = text[: found.start()], found[0].strip().removeprefix("on")
    if mesh is None:
        raise LayoutError(f"the placements {text!r:.80} need a mesh, as in 'S[0], R on dp=2,tp=4'")
    return _read_layout(text, as_mesh(mesh), ndim)


def names_mesh(layout: object) -> bool:
    """Whether a layout, in any of its forms, says which mesh it is on."""
    return isinstance(layout, Layout) or (isinstance(layout, str) and bool(_ON.search(layout)))


def spell_layout(layout: Layout, usual: Mesh | None) -> str:
    """A layout as `parse_layout` reads it where the mesh at hand is `usual`."""
    from distir.layout.drawing import describe_mesh

    mesh = layout.mesh
    if mesh == usual:
        return str(layout)
    if not all(name.isascii() and name.isidentifier() for name in mesh.names or ()):
        mesh = Mesh.from_shape(mesh.shape, mesh.ids)
    return f"{layout} on {describe_mesh(mesh)}"


def _read_layout(text: str, mesh: Mesh, ndim: int) -> Layout:
    body = text.strip()
    if body[:1] + body[-1:] in ("()", "[]"):
        body = body[1:-1]
    body = body.lstrip(", \t\r\n")
    placements: list[Placement] = []
    turns: dict[int, int] = {}
    at = 0
    while at < len(body):
        match = _PLACEMENT.match(body, at)
        if match is None:
            start = body.rfind(",", 0, at) + 1
            raise LayoutError(
                f"cannot read the placement {body[start:].split(',')[0].strip()!r:.60} in {text!r:.80}: "
                "write S[dim], R or P"
            )
        if match["turn"]:
            turns[len(placements)] = int(match["turn"])
        if dim := match["tvm"] or match["call"] or match["bare"]:
            placements.append(Shard(int(dim)))
        else:
            placements.append(Partial((match["kind"] or "sum").lower()) if match["partial"] else Replicate())
        at = match.end()
    layout = Layout.from_placements(mesh, placements, ndim)
    return Layout(mesh, tuple(_in_turn(axes, turns, text) for axes in layout.dims), layout.pending)


def _in_turn(axes: tuple[int, ...], turns: dict[int, int], text: str) -> tuple[int, ...]:
    given = sorted(turns[axis] for axis in axes if axis in turns)
    if not given:
        return axes
    if given != list(range(len(axes))):
        raise LayoutError(
            f"the axes that split one dimension need the turns @0 to @{len(axes) - 1} in {text!r:.80}"
        )
    return tuple(sorted(axes, key=turns.__getitem__))


def parse_mesh(text: MeshLike) -> Mesh:
    """Axes, as `dp=2,tp=4` or `2x4`; ids as a nest, `[[0,1],[2,3]]`; or both, `dp=2,tp=2:4-7`."""
    return as_mesh(text)
