"""Pictures of which rank holds which block, as text and as SVG."""

import itertools
import math
from collections.abc import Iterable
from html import escape
from typing import NamedTuple

import numpy as np

from distir.errors import printable
from distir.layout.layout import Layout, chunk
from distir.layout.mesh import Mesh
from distir.layout.tensor import DYNAMIC, Shape

_MOST_LINES = 8
"""Rows or columns drawn; of more, those in the middle are left out."""
_MOST_RANKS = 4
_GAP = "..."
_CHARACTER, _LINE = 8, 28
"""The width of a character and the height of a row, in pixels."""


class _Cell(NamedTuple):
    text: str
    ranks: tuple[int, ...] = ()


_Picture = list[list[_Cell]]


def mesh_text(mesh: Mesh) -> str:
    """A picture of a mesh's ranks, in characters."""
    return _text(_mesh_picture(mesh))


def layout_text(layout: Layout, shape: Shape | None = None) -> str:
    """A table of blocks and their holders. Without a shape, blocks are numbered."""
    return _text(_layout_picture(layout, shape))


def mesh_svg(mesh: Mesh, title: str = "") -> str:
    """A picture of a mesh's ranks, as SVG."""
    return _svg(_mesh_picture(mesh), title or f"mesh {describe_mesh(mesh)}")


def layout_svg(layout: Layout, shape: Shape | None = None, title: str = "") -> str:
    """An `<svg>` element, fit to go into HTML, in which each rank has its own colour."""
    return _svg(_layout_picture(layout, shape), title or f"{layout} on {describe_mesh(layout.mesh)}")


def describe_mesh(mesh: Mesh) -> str:
    """A mesh as `parse_mesh` reads it."""
    sizes = list(map(str, mesh.shape))
    axes = ",".join(f"{name}={n}" for name, n in zip(mesh.names, sizes)) if mesh.names else "x".join(sizes)
    if mesh.ids == tuple(range(mesh.size)):
        return axes
    return f"{axes}:{','.join(rank_runs(mesh.ids))}"


def rank_runs(ranks: Iterable[int]) -> list[str]:
    """Ranks in the order given, with `4-7` for consecutive ones."""
    runs = [list(run) for _, run in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    return [f"{run[0][1]}-{run[-1][1]}" if run[1:] else f"{run[0][1]}" for run in runs]


def _mesh_picture(mesh: Mesh) -> _Picture:
    def label(axes: list[int], index: int) -> str:
        coordinate = np.unravel_index(index, [mesh.shape[axis] for axis in axes])
        return " ".join(f"{printable(mesh.axis_name(axis)):.24}={at}" for axis, at in zip(axes, coordinate))

    *down, across = range(mesh.ndim)
    rows = {row: label(down, row) if down else "" for row in _shown(mesh.parts(down))}
    return _table(mesh, down, [across], rows, {at: label([across], at) for at in _shown(mesh.shape[across])})


def _layout_picture(layout: Layout, shape: Shape | None) -> _Picture:
    """The last split dimension runs across, unless it is the first; all other split ones run down."""
    mesh, extents = layout.mesh, shape or (DYNAMIC,) * len(layout.dims)
    split = [dim for dim, axes in enumerate(layout.dims) if axes]
    across = [dim for dim in split[-1:] if dim]
    down = [dim for dim in split if dim not in across]

    def span(dim: int, index: int) -> str:
        sizes = [mesh.shape[axis] for axis in layout.dims[dim]]
        if extents[dim] == DYNAMIC:
            return f"{index + 1}/{math.prod(sizes)}"
        start, stop = 0, extents[dim]
        for parts, pick in zip(sizes, np.unravel_index(index, sizes)):
            start, stop = chunk(start, stop, parts, int(pick))
        return f"{start}:{stop}"

    def labels(dims: list[int]) -> dict[int, str]:
        counts = [mesh.parts(layout.dims[dim]) for dim in dims]
        return {
            at: " ".join(f"d{dim}[{span(dim, int(i))}]" for dim, i in zip(dims, np.unravel_index(at, counts)))
            or "all"
            for at in _shown(math.prod(counts))
        }

    rows, columns = ([axis for dim in dims for axis in layout.dims[dim]] for dims in (down, across))
    return _table(mesh, rows, columns, labels(down), labels(across))


def _shown(count: int) -> list[int]:
    return list(range(count)) if count <= _MOST_LINES else [*range(_MOST_LINES - 2), count - 1]


def _table(
    mesh: Mesh, down: list[int], across: list[int], rows: dict[int, str], columns: dict[int, str]
) -> _Picture:
    """The ranks at some positions along two groups of axes, under headings."""
    others = [axis for axis in range(mesh.ndim) if axis not in down + across]
    holders = mesh.grid.transpose(down + across + others).reshape(mesh.parts(down), mesh.parts(across), -1)
    picture = [[_Cell(""), *map(_Cell, columns.values())]]
    picture += [[_Cell(rows[row]), *(_cell(holders[row, at].tolist()) for at in columns)] for row in rows]
    if len(columns) < holders.shape[1]:
        picture = [[*line[:-1], _Cell(_GAP), line[-1]] for line in picture]
    if len(rows) < holders.shape[0]:
        picture.insert(-1, [_Cell(_GAP)] * len(picture[0]))
    return picture


def _cell(ranks: list[int]) -> _Cell:
    shown = ranks if len(ranks) <= _MOST_RANKS else ranks[: _MOST_RANKS - 1]
    more = f" +{len(ranks) - len(shown)} more" if shown != ranks else ""
    return _Cell(",".join(map(str, shown)) + more, tuple(shown))


def _widths(picture: _Picture) -> list[int]:
    return [max(len(cell.text) for cell in column) for column in zip(*picture)]


def _text(picture: _Picture) -> str:
    margin, *widths = _widths(picture)
    rule = " " * margin + " +" + "+".join("-" * (width + 2) for width in widths) + "+"
    lines = []
    for at, (heading, *cells) in enumerate(picture):
        bar = " | " if at else "   "
        middle = bar.join(cell.text.center(width) for cell, width in zip(cells, widths))
        lines += [f"{heading.text:>{margin}}{bar}{middle}{bar}".rstrip(), rule]
    return "\n".join(lines)


def _colour(rank: int) -> str:
    return f"hsl({rank * 137.508 % 360:.0f},70%,80%)"  # the golden angle keeps neighbours apart


def _svg(picture: _Picture, title: str) -> str:
    title = printable(title)
    title = title if len(title) <= 100 else title[: 100 - len(_GAP)] + _GAP
    edges = list(itertools.accumulate(((n + 2) * _CHARACTER for n in _widths(picture)), initial=1))
    width, height = max(edges[-1] + 1, len(title) * _CHARACTER), (len(picture) + 1) * _LINE + 1
    shapes = [f'<text x="1" y="{_LINE // 2}" fill="currentColor" dy=".35em">{escape(title)}</text>']
    for row, line in enumerate(picture, 1):
        for (text, ranks), (left, right) in zip(line, itertools.pairwise(edges)):
            band = f'y="{row * _LINE}" height="{_LINE}"'
            for at, rank in enumerate(ranks):
                stripe = (right - left) / len(ranks)
                shapes.append(
                    f'<rect x="{left + at * stripe:g}" width="{stripe:g}" {band} fill="{_colour(rank)}"/>'
                )
            if ranks:
                shapes.append(f'<rect x="{left}" width="{right - left}" {band} fill="none" stroke="#444"/>')
            shapes.append(
                f'<text x="{(left + right) // 2}" y="{row * _LINE + _LINE // 2}" dy=".35em" '
                f'text-anchor="middle" fill="{"#111" if ranks else "currentColor"}">{escape(text)}</text>'
            )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" aria-label="{escape(title)}" width="{width}" '
        f'height="{height}" viewBox="0 0 {width} {height}" font-family="monospace" font-size="13">'
        f"{''.join(shapes)}</svg>"
    )
