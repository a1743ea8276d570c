"""Meshes and layouts as people type them."""

import json
import re

from distir.errors import LayoutError
from distir.layout.layout import Layout
from distir.layout.mesh import Mesh
from distir.layout.placement import Partial, Placement, Replicate, Shard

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
_AXIS = re.compile(r"\s*(?:([^\W\d]\w*)\s*=\s*)?([0-9]{1,9})\s*")
_IDS = re.compile(r"\s*([0-9]{1,10})\s*(?:-\s*([0-9]{1,10})\s*)?")


def parse_layout(text: str, mesh: Mesh, ndim: int) -> Layout:
    """One placement for each mesh axis, as TVM, OneFlow or Paddle spells them.

    Axes that split one dimension nest in mesh order, unless each gives its turn: `S[0]@1, S[0]@0`.
    """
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


def parse_mesh(text: str) -> Mesh:
    """Axes, as `dp=2,tp=4` or `2x4`; ids as a nest, `[[0,1],[2,3]]`; or both, `dp=2,tp=2:4-7`."""
    axes_text, colon, ids_text = text.partition(":")
    if not colon and text.lstrip().startswith("["):
        return Mesh(_nest(text))
    axes = [_AXIS.fullmatch(word) for word in re.split(r"," if "=" in axes_text else r"[,xX]", axes_text)]
    if not all(axes):
        raise LayoutError(
            f"cannot read the mesh {text!r:.80}: write dp=2,tp=4 or 2x4, and for other ids "
            "than 0, 1, 2... dp=2,tp=2:4-7 or [[4,5],[6,7]]"
        )
    names, shape = [axis[1] for axis in axes if axis and axis[1]], [int(axis[2]) for axis in axes if axis]
    mesh = Mesh.from_shape(shape, None, names or None)
    return Mesh.from_shape(shape, _ids(ids_text, mesh.size), mesh.names) if colon else mesh


def _nest(text: str) -> object:
    try:
        if re.fullmatch(r"[\[\]0-9,\s-]*", text):
            return json.loads(text)
    except (ValueError, RecursionError):
        pass
    raise LayoutError(f"cannot read the process ids {text!r:.80}: write them as [[0,1],[2,3]]")


def _ids(text: str, count: int) -> list[int]:
    """Ids and inclusive ranges between commas, or a nest."""
    if text.lstrip().startswith("["):
        return list(Mesh(_nest(text)).ids)
    ids: list[int] = []
    for word in text.split(","):
        match = _IDS.fullmatch(word)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise LayoutError(f"cannot read the process ids {word!r:.80}: write them as 0,2,4-7")
        if len(ids) + len(span) > count:
            raise LayoutError(f"the mesh has {count} ranks, but {text!r:.80} names more")
        ids += span
    return ids
