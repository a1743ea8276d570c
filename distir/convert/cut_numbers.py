"""Refuses integers that pir text has cut to six digits."""

from collections.abc import Iterable
from typing import Any

from xdsl.ir import Attribute

from distir.dialects.attributes import value_of
from distir.dialects.xdsl_internals import kept_on_attribute
from distir.errors import CompileError
from distir.graph.nodes import Node, Rounded, Value, leaves
from distir.ops.registry import lookup
from distir.ops.rule_helpers import CUT_LIMITS


def cut_numbers(values: Iterable[Any]) -> set[float]:
    """The numbers among attribute values that may be integers with their last digits missing."""
    found: set[float] = set()
    for value in values:
        if isinstance(value, tuple):
            found |= cut_numbers(value)
        elif isinstance(value, Rounded) and abs(value) < 2.0**64:
            found.add(value)
    return found


@kept_on_attribute("distir_has_cut_numbers")
def has_cut_numbers(attr: Attribute) -> bool:
    """Whether an attribute holds such a number."""
    return bool(cut_numbers([value_of(attr)]))


class CutNumbers:
    """Follows such numbers through constants. Paddle passes even an integer op its scalars as floats."""

    def __init__(self) -> None:
        self._held: dict[Value, set[float]] = {}

    def follow(self, node: Node) -> None:
        """Take note of a program's next node, and refuse it if it makes integers from a cut number."""
        operands, results = leaves(node.operands), leaves(node.results)
        numbers = cut_numbers(node.attrs.values())
        if results and not (results[0].tensor.value and operands):  # else it measures them, as `shape` does
            numbers = numbers.union(*(self._held.get(value, ()) for value in operands))
        if not numbers or not results:
            return
        if "int" not in results[0].dtype:
            if all(value in self._held or value.tensor.value is not None for value in operands):
                self._held.update(dict.fromkeys(results, numbers))
            return
        entry = lookup(node.name)
        no_bound = CUT_LIMITS.get(results[0].dtype) if entry and entry.open_ended else None
        if doubtful := [number for number in numbers if abs(number) != no_bound]:
            raise CompileError(
                f"{node.name} has an integer constant that was printed to six digits, {doubtful[0]:g}, "
                "so some may be lost. Write it out in full, or load the program from Paddle's JSON or with "
                "distir.from_paddle"
            )
