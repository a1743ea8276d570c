"""The factors that a reshape keeps, so that they can be split alike before and after it."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from distir.layout import DYNAMIC, Shape
from distir.ops.rule import Dim, Dims, Product


@dataclass(frozen=True)
class Monomial:
    """A size that is no plain integer: a fraction times powers of the dynamic sizes, which are numbered."""

    coefficient: Fraction
    powers: frozenset[tuple[int, int]]

    def __mul__(self, other: "Size") -> "Size":
        return _product(self, other, 1)

    __rmul__ = __mul__

    def __floordiv__(self, other: "Size") -> "Size":
        """The quotient, if it is sure to be whole. A ValueError otherwise."""
        found = quotient(self, other)
        if isinstance(found, Monomial) and (found.coefficient % 1 or any(n < 0 for _, n in found.powers)):
            raise ValueError("the quotient may be rounded")
        return found


Size = int | Monomial


def unknown(number: int) -> Monomial:
    """The dynamic size of this number."""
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


def quotient(left: Size, right: Size) -> Size:
    """`left / right`, exactly."""
    return _product(left, right, -1)


def total(sizes: Sequence[Any]) -> Size:
    """The product of some sizes."""
    product: Size = math.prod(sizes)
    return product


def symbolic(shape: Shape) -> list[Size]:
    """A shape in which each dynamic size is an unknown of its own."""
    return [unknown(dim) if n == DYNAMIC else n for dim, n in enumerate(shape)]


def declared(size: Size) -> int:
    """A size as a type states it."""
    return DYNAMIC if isinstance(size, Monomial) else size


def solved(source: Sequence[Size], spec: Sequence[Size]) -> list[Size]:
    """Fill in the size that is -1. Where there are several, nothing relates them to those of `source`."""
    if spec.count(DYNAMIC) != 1:
        return [unknown(len(source) + dim) if n == DYNAMIC else n for dim, n in enumerate(spec)]
    # The other sizes of an empty tensor keep their product.
    rest = [n for n in spec if n != DYNAMIC]
    missing = _product(total([n for n in source if n]), total([n for n in rest if n]), -1)
    return [n if n != DYNAMIC else 0 if source.count(0) > rest.count(0) else missing for n in spec]


_Parts = dict[int, list[tuple[str | None, int]]]
"""The factors found so far in each dimension of a shape."""


def _divides(part: Size, whole: Size, following: Sequence[Size]) -> bool:
    """Whether a static size is surely a major factor of `whole`, given the sizes that follow it."""
    if isinstance(part, Monomial):
        return False
    if isinstance(whole, int):
        return whole % part == 0
    return any(total([part, *following[:count]]) == whole for count in range(1, len(following) + 1))


def _factor_run(
    shapes: Sequence[Sequence[Size]], starts: Sequence[int], found: Sequence[_Parts], prefix: str
) -> None:
    """Note the factors that two shapes share, from two dimensions that start at the same element."""
    at = list(starts)
    left = [shape[dim] for shape, dim in zip(shapes, at)]
    while True:
        name = f"{prefix}{at[0]}_{at[1]}"
        ending = [s for s in (0, 1) if _divides(left[s], left[1 - s], shapes[s][at[s] + 1 :])]
        side = ending[0] if len(ending) == 1 else 0
        later = [dim for dim, n in enumerate(shapes[side]) if dim > at[side] and n != 1]
        if len(ending) != 1 or not later:
            is_shared = left[0] == left[1] or DYNAMIC not in map(declared, left)
            for parts, dim, n in zip(found, at, left):
                parts.setdefault(dim, []).append((name if is_shared else None, declared(n)))
            return
        for parts, dim in zip(found, at):
            parts.setdefault(dim, []).append((name, declared(left[side])))
        left[1 - side] = _product(left[1 - side], left[side], -1)
        at[side], left[side] = later[0], shapes[side][later[0]]


def _dim(size: Size, parts: Sequence[tuple[str | None, int]]) -> Dim:
    if len(parts) > 1:
        return Product(tuple(parts))
    return (parts[0][0], declared(size)) if parts and parts[0][0] else declared(size)


def regrouped(source: Sequence[Size], target: Sequence[Size], prefix: str = "d") -> tuple[Dims, Dims]:
    """The dimensions of a reshape's rule, in the factors that the two shapes share."""
    before: _Parts = {}
    after: _Parts = {}
    for i, n in enumerate(() if 0 in source or 0 in target else source):
        for j, m in enumerate(target):
            if 1 in (n, m) or i in before or j in after:
                continue
            if total(source[:i]) == total(target[:j]) or total(source[i:]) == total(target[j:]):
                _factor_run((source, target), (i, j), (before, after), prefix)
    return (
        tuple(_dim(n, before.get(i, ())) for i, n in enumerate(source)),
        tuple(_dim(m, after.get(j, ())) for j, m in enumerate(target)),
    )


def factor_names(dims: Dims) -> list[str]:
    """The names of all factors of a reshape's dimensions."""
    pairs = [pair for dim in dims for pair in (dim.factors if isinstance(dim, Product) else [dim])]
    return [pair[0] for pair in pairs if isinstance(pair, tuple) and pair[0]]
