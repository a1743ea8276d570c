"""`distir.explain`: an explanation that shows itself as text, in colour or as a page."""

from html import escape
from typing import TYPE_CHECKING

from distir.arguments import as_flag
from distir.errors import CompileError

from ..plan import Plan
from .explanation import Explanation

if TYPE_CHECKING:
    from rich.console import Group


class Explained(Explanation):
    """An explanation that can show itself. With `everything`, no list of its text is cut short."""

    def __init__(self, plan: Plan, everything: bool = False) -> None:
        super().__init__(plan)
        self.everything = everything

    def html(self) -> str:
        """One page, which loads nothing and runs no script."""
        from .page import page

        return page(self)

    def trace(self) -> str:
        """The timeline as JSON in the trace event format, which Perfetto opens."""
        from .trace import trace

        return trace(self)

    def __rich__(self) -> "Group":
        from .text import render

        return render(self, self.everything)

    def __repr__(self) -> str:
        from .text import plain

        return plain(self.__rich__())

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and the notebook's apart.
        # Without the base, a link within the page would load the notebook's address.
        document = escape(f'<base href="about:srcdoc">{self.html()}')
        style = "width:100%;height:40em;border:0;resize:vertical"
        return f'<iframe sandbox title="distir explain" style="{style}" srcdoc="{document}"></iframe>'


def explain(plan: Plan, *, everything: bool = False) -> Explained:
    """Why each collective of a plan is there. The result prints as text, and draws itself in a notebook."""
    if not isinstance(plan, Plan):
        raise CompileError(f"expected a plan, as distir.partition gives, not a {type(plan).__name__}")
    return Explained(plan, as_flag(everything, "everything"))
