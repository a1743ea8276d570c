"""The values that an op's operands may take, so that `distir check` can draw inputs that make sense."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from distir.ops.rule import Call

FRACTION, RATE, SCALE = (0.1, 0.9), (0.01, 0.02), (0.5, 2.0)
"""Spans for a probability or a variance, for a learning rate, and for a divisor."""


class Domain(NamedTuple):
    """What an op's operands must be like to make sense, so that `distir check` can draw such inputs."""

    ranges: Mapping[int, tuple[float, float]] = {}
    """Operands that are rates, variances, probabilities or the like, with the span to draw them from."""
    skip_flag: int | None = None
    """The operand that calls the op off, which would leave nothing to compare."""
    index_bound: Callable[[Call, int], int | None] | None = None
    """From a call and the number of an integer operand, what that operand must stay below."""
    passes_on: bool = False
    """Whether the result holds the first operand's elements, so that the result's users decide."""


def indexing(axis: int, table: int = 0, axis_operand: int | None = None) -> Domain:
    """The domain of an op whose integer operands index a dimension of the operand `table`.

    That is `axis`, unless the operand `axis_operand` or the attribute `axis` names another.
    """

    def index_bound(call: Call, operand: int) -> int | None:
        shape = call.tensor(table).shape
        if operand == table or not shape:
            return None
        named = (
            call.tensor(axis_operand).value if axis_operand and axis_operand < len(call.operands) else None
        )
        return shape[int(named[0]) if named else call.attrs.get("axis", axis)]

    return Domain(index_bound=index_bound)
