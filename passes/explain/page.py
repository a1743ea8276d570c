"""An explanation as one HTML page. The template escapes all that it is given but the drawings."""

from collections.abc import Iterator, Sequence
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from distir.graph.nodes import Node, leaves
from distir.layout import DYNAMIC, Layout, Mesh, Tensor
from distir.layout.drawing import layout_svg, mesh_svg

from . import words
from .causes import op_name
from .charts import COLUMNS, HEIGHT, WAITING, chart
from .explanation import Collective, Explanation, Move, Op
from .roles import Part

_MOST = {
    "collectives": 100,
    "moves": 20,
    "ranks": 64,
    "meshes": 4,
    "ops": 1500,
    "tensors": 8,
    "tracks": 16,
    "held": 20,
}
"""Where each list is cut, so that a page of any model opens at once."""
_DRAWING_BYTES = 1 << 19
"""What the drawings of the collectives may take, and again those of the ops."""


class _Album:
    """Makes the drawings of layouts, until they have taken `_DRAWING_BYTES` of the page."""

    def __init__(self) -> None:
        self.spent = 0
        self.kept: dict[tuple[Tensor, Layout], tuple[int, str]] = {}

    def of(self, move: Move) -> Iterator[tuple[str, Layout, str]]:
        """A tensor before and after a collective. Of several groups, the first stands for all."""
        for caption, layout in ("before", move.step.source), ("after", move.step.target):
            tensor, title = move.tensor, ""
            if move.route.axes and len(groups := move.route.groups()) > 1:
                tensor, layout = _in_first_group(tensor, layout, move.route.axes)
                title = f"the part of group {{{words.ranks(groups[0].tolist())}}}"
            yield self._draw(tensor, layout, title), layout, caption

    def number(self, tensor: Tensor, layout: Layout) -> int | None:
        """The number of a drawing that all like tensors share, counted from 1."""
        key = Tensor(tensor.shape, tensor.dtype), layout
        if key not in self.kept and (drawing := self._draw(*key)):
            self.kept[key] = len(self.kept) + 1, drawing
        return self.kept[key][0] if key in self.kept else None

    def _draw(self, tensor: Tensor, layout: Layout, title: str = "") -> str:
        title = title or f"[{layout}] on ranks {words.ranks(layout.mesh.ids)}"
        drawing = layout_svg(layout, tensor.shape, title) if self.spent < _DRAWING_BYTES else ""
        self.spent += len(drawing)
        return drawing


def _in_first_group(tensor: Tensor, layout: Layout, axes: Sequence[int]) -> tuple[Tensor, Layout]:
    """The part of a tensor that the first group along some axes holds, and how it lies there."""
    mesh = layout.mesh
    group = Mesh.from_shape([mesh.shape[axis] for axis in axes], mesh.groups(axes)[0].tolist())
    others = Layout(mesh, tuple(tuple(axis for axis in cuts if axis not in axes) for cuts in layout.dims))
    shape = [n if n == DYNAMIC else part for n, part in zip(tensor.shape, others.local_shape(tensor.shape))]
    dims = tuple(tuple(axes.index(axis) for axis in cuts if axis in axes) for cuts in layout.dims)
    pending = tuple((axes.index(axis), kind) for axis, kind in layout.pending if axis in axes)
    return Tensor(tuple(shape), tensor.dtype), Layout(group, dims, pending)


def _entries(collectives: Sequence[Collective], ops: Sequence[Op]) -> dict[Node, dict[int, str]]:
    """For the first node of each row, the numbers and kinds of the entries that it gives rise to."""
    firsts, found = {node: op.nodes[0] for op in ops for node in op.nodes}, dict[Node, dict[int, str]]()
    for number, collective in enumerate(collectives, 1):
        for mover in {each.mover for move in collective.moves for each in move.ops}.intersection(firsts):
            found.setdefault(firsts[mover], {})[number] = collective.kind
    return found


def page(explanation: Explanation) -> str:
    """An explanation as one HTML document."""
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template, style = (
        files(__package__).joinpath(name).read_text("utf-8") for name in ("page.html", "page.css")
    )
    stretches, shown = [], list[Op]()
    for stretch in explanation.stretches:
        if ops := stretch.ops[: _MOST["ops"] - len(shown)]:
            stretches.append((stretch, ops))
            shown += ops
    report, history = explanation.plan.report, explanation.history
    charts = [
        (track, chart(track, report.seconds, report.peak_bytes))
        for track in explanation.tracks(_MOST["tracks"])
    ]
    drawn = {name for _, each in charts for name, _ in each.activities}
    return environment.from_string(template).render(
        explanation=explanation,
        style=style,
        report=report,
        busiest=history.of(explanation.busiest_rank),
        home=words.source_file(explanation),
        charts=charts,
        box=f"{COLUMNS} {HEIGHT}",
        legend=[*(part.value for part in Part if part.value in drawn), WAITING, "idle", "traffic"],
        stretches=stretches,
        rows={node: at for at, op in enumerate(shown) for node in op.nodes},
        entries=_entries(explanation.collectives[: _MOST["collectives"]], shown),
        words=words,
        most=_MOST,
        figures=_Album(),
        album=_Album(),
        mesh_svg=mesh_svg,
        leaves=leaves,
        op_name=op_name,
    )
