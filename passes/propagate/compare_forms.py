"""Chooses among the plans of a program's forms, in which merged dimensions are parted or not."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from distir.errors import CompileError
from distir.graph.nodes import port
from distir.layout import DYNAMIC, Shape
from distir.layout.tensor import NOMINAL_EXTENT, nominal

from ..options import size_settings, stored_shapes
from ..plan import Plan
from ..usual_sizes import usual_shapes


def quickest_form(plans: Sequence[Plan]) -> Plan:
    """The quickest plan, or the first of those that tie.

    A dynamic size is assumed to be the same whether it is merged or a part, which makes a merged form look
    small. So the plans are compared at sizes that follow from those of the inputs, where any do.
    """
    if len(plans) == 1:
        return plans[0]
    for assume in nominal, _nominal_together:
        with suppress(CompileError):  # the sizes of two inputs do not fit each other
            seconds = [_seconds(plan, assume) for plan in plans]
            return plans[seconds.index(min(seconds))]
    return min(plans, key=lambda plan: plan.report.seconds)


def _nominal_together(shape: Shape) -> Shape:
    """Sizes whose product is that of an input that comes merged."""
    extent = round(NOMINAL_EXTENT ** (1 / shape.count(DYNAMIC)))
    return tuple(extent if n == DYNAMIC else n for n in shape)


def _seconds(plan: Plan, assume: Callable[[Shape], Shape]) -> float:
    program = plan.propagated
    usual = usual_shapes(program, stored_shapes(program))
    shapes = {name: port(node).shape for name, node in program.inputs().items()} | usual
    assumed = {name: assume(shape) for name, shape in shapes.items() if DYNAMIC in shape}
    if not assumed:
        return plan.report.seconds
    sized = replace(program, settings={**program.settings, **size_settings(usual | assumed)})
    return Plan(plan.source, sized, plan.cost, plan.fallbacks).report.seconds
