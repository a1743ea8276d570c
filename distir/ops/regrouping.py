"""Which dimensions a reshape keeps whole runs of, so that they can be split alike before and after it."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from distir.layout import DYNAMIC, Shape
from distir.ops.rule import Dim, Dims


@dataclass(frozen=True)
class Monomial:
    """A size that is no plain integer: a fraction times powers of the dynamic sizes, which are numbered."""

    coefficient: Fraction
    powers: frozenset[tuple[int, int]]

    def __mul__(self, other: "Size") -> "Size":
        return _product(self, other, 1)

    __rmul__ = __mul__


Size = int | Monomial


def _dynamic(number: int) -> Monomial:
    return Monomial(Fraction(1), frozenset({(number, 1)}))


def _product(left: Size, right: Size, exponent: int) -> Size:
    """`left * right**exponent`, as an integer where it is one."""
    first, second = (
        n if isinstance(n, Monomial) else Monomial(Fraction(n), frozenset()) for n in (left, right)
    )
    coefficient, powers = first.coefficient * second.coefficient**exponent, Counter(dict(first.powers))
    for number, power in second.powers:
        powers[number] += power * exponent
    if not coefficient or (coefficient.denominator == 1 and not any(powers.values())):
        return int(coefficient)
    return Monomial(coefficient, frozenset(item for item in powers.items() if item[1]))


def total(sizes: Sequence[Any]) -> Size:
    """The product of some sizes."""
    product: Size = math.prod(sizes)
    return product


def symbolic(shape: Shape) -> list[Size]:
    """A shape in which each dynamic size is an unknown of its own."""
    return [_dynamic(dim) if n == DYNAMIC else n for dim, n in enumerate(shape)]


def declared(size: Size) -> int:
    """A size as a type states it."""
    return DYNAMIC if isinstance(size, Monomial) else size


def solved(source: Sequence[Size], spec: Sequence[Size]) -> list[Size]:
    """Fill in the size that is -1. Where there are several, nothing relates them to those of `source`."""
    if spec.count(DYNAMIC) != 1:
        return [_dynamic(len(source) + dim) if n == DYNAMIC else n for dim, n in enumerate(spec)]
    # The other sizes of an empty tensor keep their product.
    rest = [n for n in spec if n != DYNAMIC]
    missing = _product(total([n for n in source if n]), total([n for n in rest if n]), -1)
    return [n if n != DYNAMIC else 0 if source.count(0) > rest.count(0) else missing for n in spec]


def regrouped(source: Sequence[Size], target: Sequence[Size]) -> tuple[Dims, Dims]:
    """The dimensions of a reshape's rule. Two are split alike if each is the outermost of one run of
    elements."""
    before: list[Dim] = list(map(declared, source))
    after: list[Dim] = list(map(declared, target))
    if 0 in source:
        return tuple(before), tuple(after)
    for i, n in enumerate(source):
        for j, m in enumerate(target):
            if 1 in (n, m) or (n != m and DYNAMIC in (declared(n), declared(m))):
                continue
            if total(source[:i]) == total(target[:j]) or total(source[i:]) == total(target[j:]):
                before[i], after[j] = (f"d{i}", declared(n)), (f"d{i}", declared(m))
    return tuple(before), tuple(after)
