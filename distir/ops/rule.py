"""How an op may be split: its factors, and the pending reductions that it lets through."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from distir.errors import CompileError, Location
from distir.layout import DYNAMIC, Tensor


@dataclass(frozen=True, slots=True)
class Product:
    """A dimension that is several factors, major to minor: `Product((("b", 8), ("s", 128)))`.

    A factor can be split evenly where those before it are cut into single elements, and the last one unevenly
    too. One whose name is None is never split.
    """

    factors: tuple[tuple[str | None, int], ...]

    @property
    def size(self) -> int:
        sizes = [size for _, size in self.factors]
        return DYNAMIC if DYNAMIC in sizes else math.prod(sizes)


Dim = str | int | tuple[str, int] | Product | None
"""One dimension in a rule.

- `"i"`: the factor i. Every dimension with that factor is split alike.
- `None`, or a size: never split. A result needs the size, which may be `DYNAMIC`.
- `("i", 32)`: the factor i in a result whose size is not that of the operands.
- A `Product`: several factors.

Where the sizes of one factor differ (6x4 reshaped to 4x6), it is split only into a number of
parts that divides them all. Sizes that are all `DYNAMIC` count as equal.
"""

Dims = tuple[Dim, ...]
Entry = Dims | list[Dims] | None
"""The dimensions of a tensor, or a list of those for a `vec`.

`None` for an operand means that it is needed whole. For a result it means a by-product, such as a
cache, that distir does not compute.
"""

Operand = Tensor | list[Tensor] | None


@dataclass(frozen=True, slots=True)
class Call:
    """One use of an op, as its rule sees it. `results` are the declared ones; a builder has none yet."""

    name: str
    operands: Sequence[Operand]
    attrs: Mapping[str, Any]
    results: Sequence[Operand] | None = None
    location: Location | None = field(default=None, compare=False)

    def fault(self, cause: str) -> CompileError:
        return CompileError(f"{self.name} {cause}", self.location)

    def tensor(self, index: int) -> Tensor:
        operand = self.operands[index]
        if not isinstance(operand, Tensor):
            raise ValueError(f"operand {index} must be a tensor")
        return operand

    def tensors(self, index: int) -> list[Tensor]:
        operand = self.operands[index]
        if not isinstance(operand, list):
            raise ValueError(f"operand {index} must be a vec")
        return operand

    def constant(self, index: int) -> tuple[Any, ...]:
        """The elements of a constant operand, or of a `vec` of constants."""
        operand = self.operands[index]
        values = [t.value for t in (operand if isinstance(operand, list) else [self.tensor(index)])]
        if any(value is None for value in values):
            raise NoRule(f"operand {index} is not a constant")
        return tuple(element for value in values for element in value or ())

    def ints(self, index: int) -> tuple[int, ...]:
        return tuple(map(int, self.constant(index)))


class NoRule(Exception):
    """A rule cannot describe this call, so the op runs on replicas."""


@dataclass(frozen=True, slots=True)
class Rule:
    """The factors of an op, such as `Rule([("i", "k"), ("k", "j")], [("i", "j")])`.

    Operands past the end of `operands` are needed whole.
    """

    operands: Sequence[Entry]
    results: Sequence[Entry]
    reductions: Mapping[str, str | None] = field(default_factory=dict)
    """What is pending on a result that lacks a split factor: "sum" unless given. None means nothing
    is: every rank has the whole value."""
    linear: Sequence[tuple[str, Collection[int]]] = ()
    """Reductions let through. `("sum", {0, 1})`: if operands 0 and 1 are pending sums along an axis
    and the others are whole along it, every result is a pending sum."""
    addends: Collection[int] = ()
    """Operands that are added to a sum, as a bias is: they must be pending too where they lack a split
    factor that the first result lacks."""
    multipliers: Collection[int] = ()
    """Operands by which the terms of a pending sum are multiplied, element by element. A sum is let through
    only where they cannot be infinite: zero times infinity would turn a term into NaN."""
    expanded: Collection[str] = ()
    """Factors that the kernel needs whole. To split one, the op is replaced by its expansion."""
    units: Mapping[str, int] = field(default_factory=dict)
    """Factors made of blocks, such as channel groups: the number of parts must divide this count."""
    ordered: Collection[str] = ()
    """Factors of which the kernel needs consecutive rows, so that they are never kept parted."""
    dtypes: Sequence[str | None] = ()
    """Result dtypes. The default is the `dtype` attribute, else that of the first operand."""
    flops: int | None = None
    """The work on one device. The default is one for each element of the largest tensor."""
    ragged: Mapping[str, int] = field(default_factory=dict)
    """Factors that split into any number of parts although their sizes differ, since rows are spliced across
    shards. Where the number of parts divides the count given, no row crosses, and the op is not expanded."""

    @property
    def moved(self) -> Collection[int] | None:
        """The operands whose elements the op only picks or moves, if it does nothing else.

        Only such an op lets both a maximum and a product through.
        """
        passed = dict(self.linear)
        return passed["max"] if "max" in passed and "prod" in passed else None
