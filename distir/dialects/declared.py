"""Ops whose numbers are builtin attributes in MLIR syntax, although pir text gives them no types."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, Self

from xdsl.dialects.builtin import I64, ArrayAttr, DenseArrayBase, IntegerAttr, i64
from xdsl.ir import Attribute
from xdsl.irdl import IRDLOperation

from distir.dialects.attributes import value_of
from distir.dialects.xdsl_internals import kept_on_attribute

Integers = DenseArrayBase[I64]
Rows = ArrayAttr[Integers]
FUNCTIONAL = "attr-dict `:` functional-type(operands, results)"
"""How the assembly formats of ops on several tensors end."""


def _builtin(value: Any, is_rows: bool) -> Attribute | None:
    """The builtin attribute of an integer, of a list of them or, if `is_rows`, of a list of such lists."""
    if type(value) is int:
        return IntegerAttr(value, i64) if abs(value) < 2**63 else None
    if type(value) is not tuple:
        return None
    if is_rows:
        rows = [_builtin(row, False) for row in value]
        return None if None in rows else ArrayAttr([row for row in rows if row is not None])
    is_list = all(type(item) is int and abs(item) < 2**63 for item in value)
    return DenseArrayBase.from_list(i64, value) if is_list else None


_as_list = kept_on_attribute("distir_as_list")(lambda attr: _builtin(value_of(attr), False))
_as_rows = kept_on_attribute("distir_as_rows")(lambda attr: _builtin(value_of(attr), True))


@cache
def _converters(op: type[IRDLOperation]) -> dict[str, Callable[[Attribute], Attribute | None]]:
    return {
        name: _as_rows if each.constr.verifies(ArrayAttr([])) else _as_list
        for name, each in op.get_irdl_definition().attributes.items()
    }


class DeclaredOp(IRDLOperation):
    """An op whose attributes are, in Python, integers, strings and tuples."""

    @classmethod
    def as_declared(cls, attributes: Mapping[str, Attribute]) -> dict[str, Attribute]:
        """Some attributes of the op, with builtin types for their numbers."""
        converted = dict(attributes)
        for name, convert in _converters(cls).items():
            if name in attributes and (builtin := convert(attributes[name])) is not None:
                converted[name] = builtin
        return converted

    @classmethod
    def create(cls, *, attributes: Mapping[str, Attribute] = {}, **parts: Any) -> Self:
        """Also takes numbers as `#pir.value`, which is how format version 1 has them in generic syntax."""
        return super().create(attributes=cls.as_declared(attributes), **parts)

    def value(self, name: str) -> Any:
        """The Python value of an attribute."""
        return value_of(self.attributes[name])
