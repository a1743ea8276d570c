"""distir: one annotated tensor program in, one program per rank out.

Names load on first use, so that a command pays only for what it needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distir.errors import DistirError as DistirError
    from distir.graph.program import Builder as Builder
    from distir.layout import Layout as Layout
    from distir.layout import Mesh as Mesh
    from distir.passes import Plan as Plan
    from distir.passes import annotate as annotate
    from distir.passes import partition as partition

_HOMES = {
    "Builder": "graph.program",
    "Plan": "passes.plan",
    "annotate": "passes.annotate",
    "partition": "passes.pipeline",
    "DistirError": "errors",
    "Layout": "layout",
    "Mesh": "layout",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'distir' has no attribute {name!r}")
    return getattr(import_module(f"distir.{_HOMES[name]}"), name)
