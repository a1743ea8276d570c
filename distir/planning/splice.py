"""Splices, which copy ranges of rows, and the rows that ranks pass each other when those are split."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from distir.layout import chunk

Cuts = tuple[int, ...]
"""The size of each mesh axis that splits a dimension, outermost first."""


class Run(NamedTuple):
    """`rows` rows of an operand, `source_step` apart from `source` on, and where they lie in the result."""

    operand: int
    source: int
    target: int
    rows: int
    source_step: int = 1
    target_step: int = 1

    @property
    def sources(self) -> range:
        return range(self.source, self.source + self.rows * self.source_step, self.source_step)

    @property
    def targets(self) -> range:
        return range(self.target, self.target + self.rows * self.target_step, self.target_step)

    def reversed(self, operand: int = 0) -> "Run":
        """The run that takes these rows back, as a gradient does."""
        return Run(operand, self.target, self.source, self.rows, self.target_step, self.source_step)


class Piece(NamedTuple):
    """The part of a run that goes from one member of a group to one, counted from their shards' starts."""

    sender: int
    receiver: int
    run: Run


def is_cut(size: int) -> bool:
    """Whether a splice's tensor of so many rows is split. A single row is whole on every rank."""
    return size > 1


def shards(size: int, cuts: Cuts) -> list[tuple[int, int]]:
    """The start and the stop of each member's rows."""
    spans = [(0, size)]
    for parts in cuts:
        spans = [chunk(start, stop, parts, index) for start, stop in spans for index in range(parts)]
    return spans


def _holder(row: int, size: int, cuts: Cuts) -> tuple[int, int, int]:
    """The member that holds a row, and the start and the stop of its shard."""
    member, start, stop = 0, 0, size
    for parts in cuts:
        step = -((start - stop) // parts)
        index = (row - start) // step
        member, start = member * parts + index, start + index * step
        stop = min(start + step, stop)
    return member, start, stop


def _staying(row: int, step: int, start: int, stop: int) -> int:
    """How many rows, `step` apart from `row` on, lie in a shard."""
    return (stop - 1 - row) // step + 1 if step > 0 else (row - start) // -step + 1


class Splice(NamedTuple):
    """Runs from operands of `sizes` rows to a result of `size` rows, all split by `cuts`."""

    sizes: tuple[int, ...]
    size: int
    runs: tuple[tuple[int, ...], ...]
    """Each has the fields of a `Run`."""
    cuts: Cuts = ()

    @classmethod
    def from_attrs(cls, attrs: Mapping[str, Any]) -> "Splice":
        """The splice of a `comm.splice`."""
        return cls(attrs["sizes"], attrs["size"], attrs["runs"], attrs["parts"])

    def check(self) -> None:
        """Raise a ValueError unless every run lies within its operand and the result."""
        if min((self.size, *self.sizes)) < 0:
            raise ValueError("the numbers of rows must be known")
        for fields in self.runs:
            if len(fields) != len(Run._fields) or not all(type(field) is int for field in fields):
                raise ValueError(f"a run is {len(Run._fields)} integers, not {list(fields)}")
            run = Run(*fields)
            fits = 0 <= run.operand < len(self.sizes) and run.rows > 0 and run.source_step and run.target_step
            if not fits or not all(
                0 <= rows[0] < size and 0 <= rows[-1] < size
                for rows, size in ((run.sources, self.sizes[run.operand]), (run.targets, self.size))
            ):
                raise ValueError(f"the run {list(fields)} does not lie within its tensors")

    def rows_held(self, size: int, member: int) -> int:
        """How many rows a member has of one of the tensors."""
        start, stop, inner = 0, size, math.prod(self.cuts)
        for parts in self.cuts if is_cut(size) else ():
            inner //= parts
            start, stop = chunk(start, stop, parts, member // inner % parts)
        return stop - start

    def pieces(self) -> Iterator[Piece]:
        """Every run in turn, parted wherever it crosses from one shard to another."""
        for fields in self.runs:
            operand, source, target, left, source_step, target_step = fields
            size = self.sizes[operand]
            while left:
                sender, first, last = _holder(source, size, self.cuts)
                receiver, start, stop = _holder(target, self.size, self.cuts)
                rows = min(
                    left,
                    _staying(source, source_step, first, last),
                    _staying(target, target_step, start, stop),
                )
                run = Run(operand, source - first, target - start, rows, source_step, target_step)
                for member in (receiver,) if is_cut(self.size) else range(math.prod(self.cuts)):
                    yield Piece(sender if is_cut(size) else member, member, run)
                source, target, left = source + rows * source_step, target + rows * target_step, left - rows


class Routing(NamedTuple):
    """A splice's pieces by member, in the order of its runs, and how many rows travel."""

    arriving: Mapping[int, Sequence[Piece]]
    """With those that stay on the member."""
    leaving: Mapping[int, Sequence[Piece]]
    received: Mapping[int, int]
    sent: Mapping[int, int]


@lru_cache(maxsize=1024)
def routing(splice: Splice) -> Routing:
    """Who sends what to whom. Members with nothing to do are left out."""
    arriving: dict[int, list[Piece]] = {}
    leaving: dict[int, list[Piece]] = {}
    received, sent = Counter[int](), Counter[int]()
    for piece in splice.pieces():
        arriving.setdefault(piece.receiver, []).append(piece)
        if piece.sender != piece.receiver:
            leaving.setdefault(piece.sender, []).append(piece)
            received[piece.receiver] += piece.run.rows
            sent[piece.sender] += piece.run.rows
    return Routing(arriving, leaving, received, sent)
