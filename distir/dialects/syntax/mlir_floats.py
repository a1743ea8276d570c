"""MLIR's hexadecimal floats, which spell a number's bits: `0xFF800000 : f32` is minus infinity.

xDSL prints them everywhere, but reads them rightly only as scalars.
"""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

from xdsl.dialects.builtin import AnyFloat, ComplexType, DenseIntOrFPElementsAttr, FloatAttr, IntegerAttr
from xdsl.ir import Attribute
from xdsl.parser import AttrParser, Parser
from xdsl.utils.lexer import Span

from distir.dialects.xdsl_internals import HookedParser, TensorElement, remember, resume_from

_HEXADECIMAL = re.compile(r"(-\s*)?0[xX][0-9a-fA-F]+")
_TYPE_FIRST = re.compile(r"(?:array\s*<|#complex\.number\s*<\s*:)\s*(\w+)")
"""The attributes that name the type of their numbers before the numbers."""


def _from_bits(parser: AttrParser, literal: Span, type: AnyFloat) -> float:
    if literal.text.startswith("-"):
        parser.raise_error("a hexadecimal float has its sign among its bits", literal)
    if (bits := int(literal.text, 16)).bit_length() > type.bitwidth:
        parser.raise_error(f"this hexadecimal float has more bits than {type}", literal)
    return next(type.iter_unpack(bits.to_bytes(type.compile_time_size, "little")))


class _Number(TensorElement):
    def to_type(self, parser: AttrParser, type: Any) -> Any:
        if _HEXADECIMAL.match(self.span.text) and isinstance(type, AnyFloat):
            return _from_bits(parser, self.span, type)
        if isinstance(type, ComplexType):
            parser.raise_error("expected a complex number, such as (1.0, 2.0)", self.span)
        return super().to_type(parser, type)


@dataclass
class _Complex:
    real: _Number
    imaginary: _Number

    def to_type(self, parser: AttrParser, type: Any) -> Any:
        if not isinstance(type, ComplexType):
            parser.raise_error(f"a complex number is not of the type {type}", self.real.span)
        return tuple(part.to_type(parser, type.element_type) for part in (self.real, self.imaginary))


def _repeats(data: bytes, size: int) -> bool:
    return data[size:] == data[:-size]


def with_exact_splat(dense: DenseIntOrFPElementsAttr) -> DenseIntOrFPElementsAttr:
    """xDSL compares values, and so would print [0.0, -0.0] as a splat of 0.0. This one compares bits."""
    size = dense.get_element_type().compile_time_size
    return remember(dense, is_splat=partial(_repeats, dense.data.data, size))


class FloatParser(HookedParser):
    """A parser that reads a hexadecimal literal of a float type as bits, wherever it stands."""

    _element: str | None = None
    """The type of the numbers in the attribute that is being read, if it comes before them."""

    def parse_optional_attribute(self) -> Attribute | None:
        outer, found = self._element, _TYPE_FIRST.match(self.lexer.input.content, self.pos)
        self._element = found[1] if found else None
        attribute = super().parse_optional_attribute()
        self._element = outer
        return attribute

    def parse_float(self, *, allow_negative: bool = True) -> float:
        if self._element and (literal := self._hexadecimal()):
            type = Parser(self.ctx, self._element).parse_type()
            assert isinstance(type, AnyFloat)
            resume_from(self, literal.end)
            return _from_bits(self, literal, type)
        return super().parse_float(allow_negative=allow_negative)

    def parse_optional_builtin_int_or_float_attr(self) -> IntegerAttr | FloatAttr | None:
        literal, attribute = self._hexadecimal(), super().parse_optional_builtin_int_or_float_attr()
        if literal and isinstance(attribute, FloatAttr):
            return FloatAttr(_from_bits(self, literal, attribute.type), attribute.type)
        return attribute

    def parse_dense_int_or_fp_elements_attr(self, type: Any) -> DenseIntOrFPElementsAttr:
        return with_exact_splat(super().parse_dense_int_or_fp_elements_attr(type))

    def parse_tensor_element(self) -> Any:
        if not self.parse_optional_punctuation("("):
            return self._number()
        real = self._number()
        self.parse_punctuation(",")
        number = _Complex(real, self._number())
        self.parse_punctuation(")")
        return number

    def _number(self) -> _Number:
        value, span = self.parse_number_with_span()
        return _Number(value < 0, value, span)

    def _hexadecimal(self) -> Span | None:
        """The hexadecimal literal that comes next, if one does."""
        found = _HEXADECIMAL.match(self.lexer.input.content, self.pos)
        return Span(*found.span(), self.lexer.input) if found else None
