"""An explanation as one HTML page. The template escapes all that it is given but the drawings."""

from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from distir.graph.nodes import RESHARD, leaves
from distir.layout import Layout, Tensor
from distir.layout.drawing import layout_svg, mesh_svg

from . import words as words
from .explanation import Explanation

_MOST = {"collectives": 200, "moves": 40, "ranks": 64, "meshes": 8, "ops": 2000, "tensors": 8}
"""Where each list is cut, so that a page of any model opens at once."""
_DRAWING_BYTES = 1 << 20
"""What the drawings of the collectives may take, and again those of the ops."""


class _Album:
    """Draws until its share of the page is spent."""

    def __init__(self) -> None:
        self.spent = 0
        self.kept: dict[tuple[Tensor, Layout], tuple[int, str]] = {}

    def draw(self, tensor: Tensor, layout: Layout) -> str:
        drawing = layout_svg(layout, tensor.shape) if self.spent < _DRAWING_BYTES else ""
        self.spent += len(drawing)
        return drawing

    def number(self, tensor: Tensor, layout: Layout) -> int | None:
        """The number of a drawing that all like tensors share, counted from 1."""
        key = Tensor(tensor.shape, tensor.dtype), layout
        if key not in self.kept and (drawing := self.draw(*key)):
            self.kept[key] = len(self.kept) + 1, drawing
        return self.kept[key][0] if key in self.kept else None


def page(explanation: Explanation) -> str:
    """An explanation as one HTML document."""
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    stretches, room = [], _MOST["ops"]
    for stretch in explanation.stretches:
        stretches += [(stretch, ops)] if (ops := stretch.ops[:room]) else []
        room -= len(ops)
    return template.render(
        explanation=explanation,
        report=explanation.plan.report,
        home=words.source_file(explanation),
        stretches=stretches,
        words=words,
        most=_MOST,
        figures=_Album(),
        album=_Album(),
        mesh_svg=mesh_svg,
        leaves=leaves,
        RESHARD=RESHARD,
    )
