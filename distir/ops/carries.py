"""Scans along a split dimension. Each rank scans its own shard, and carries in the totals of earlier ones."""

import math
from typing import Any, NamedTuple

import numpy as np

from distir.graph.nodes import Value
from distir.ops.builder import NodeBuilder
from distir.ops.prim.blockwise import blockwise
from distir.ops.prim.splice import splice
from distir.ops.tracing import Term, Traced, along, positions
from distir.planning.splice import Run, shards


class Scan(NamedTuple):
    """The op that scans, and the identity of what it accumulates."""

    op: str
    identity: float


SUM, PRODUCT, LOGARITHMIC = Scan("cumsum", 0), Scan("cumprod", 1), Scan("logcumsumexp", -math.inf)


class SplitScan:
    """A scan of tensors that are split along `dim` as the operand `like` is.

    Each shard becomes a block of one length, in which spare rows hold the identity.
    """

    def __init__(
        self, builder: NodeBuilder, like: Value, dim: int, scan: Scan, exclusive: bool, reverse: bool
    ) -> None:
        self._builder, self._dim, self._scan = builder, dim, scan
        self._exclusive, self._reverse, self._size = exclusive, reverse, like.shape[dim]
        spans = shards(self._size, builder.cuts(like, dim))
        self._parts, self._rows = len(spans), max(-(-self._size // len(spans)), 1)
        self._into_blocks = [
            Run(0, start, block * self._rows, stop - start) for block, (start, stop) in enumerate(spans)
        ]
        self._totals = Run(0, 0 if reverse else self._rows - 1, 0, self._parts, self._rows)
        """From the last row that is scanned in each block, to a row for each."""
        self._shift = [
            Run(0, start + int(reverse), start + int(not reverse), self._rows - 1)
            for start in range(0, self._parts * self._rows, self._rows)
        ]
        """From an inclusive scan of each block to an exclusive one."""

    def of(self, x: Term) -> Traced:
        """The scan of `x`."""
        _, local, _, carries = self._stages(x)
        out = self._joined(self._combined(local, carries))
        if self._exclusive and self._scan is LOGARITHMIC:  # the op starts from the lowest finite number
            return self._starting(out, float(np.finfo(out.dtype).min))
        return out

    def product_gradient(self, x: Term, dout: Term) -> Traced:
        """The gradient of a product's scan: each stage's own in turn, so that nothing is divided by."""
        blocks, local, totals, carries = self._stages(x)
        seeds, counts = self._blocks(dout, 0), {self._dim: self._parts}
        by_block = self._each("prim.sum", [seeds * local], {"axes": (self._dim,), "keepdims": True}, counts)
        attrs = {"dim": self._dim, "exclusive": True, "reverse": self._reverse}
        of_totals = self._each("cumprod_grad", [totals, carries, by_block], attrs, {})
        seeds = self._each("prim.multiply", [seeds, carries], {}, counts)
        if self._exclusive:
            seeds = self._spliced(seeds, seeds.shape[self._dim], [run.reversed() for run in self._shift], 0)
        ends = self._each("prim.broadcast_like", [seeds, of_totals], {"axes": (self._dim,)}, counts)
        is_end = positions(seeds, self._dim) % self._rows == self._totals.source
        seeds = np.where(along(is_end, self._dim, seeds.ndim), seeds + ends, seeds)
        operands = [blocks, self._scanned(blocks, False, counts) if self._exclusive else local, seeds]
        return self._joined(self._each("cumprod_grad", operands, attrs | {"exclusive": False}, counts))

    def _stages(self, x: Term) -> tuple[Term, Term, Term, Term]:
        """`x` in blocks, each block's scan and its total, and what earlier blocks carry into each."""
        identity, blocks = self._scan.identity, self._blocks(x, self._scan.identity)
        local = self._scanned(blocks, False, {self._dim: self._parts})
        totals = self._spliced(local, self._parts, [self._totals], 0)
        carries = self._scanned(totals, True, {})
        if self._scan is LOGARITHMIC:
            carries = self._starting(carries, identity)
        if self._exclusive:
            local = self._spliced(local, local.shape[self._dim], self._shift, identity)
        return blocks, local, totals, carries

    def _combined(self, local: Term, carries: Term) -> Term:
        counts = {self._dim: self._parts}
        if self._scan is not LOGARITHMIC:
            return self._each(
                "prim.add" if self._scan is SUM else "prim.multiply", [local, carries], {}, counts
            )
        carries = self._each("prim.broadcast_like", [local, carries], {"axes": (self._dim,)}, counts)
        gap = np.where(local == carries, 0, np.absolute(local - carries))  # equal infinities have none
        return np.maximum(local, carries) + np.log1p(np.exp(-gap))

    def _starting(self, x: Term, first: float) -> Traced:
        """`x` with another value in the row that is scanned first."""
        is_first = positions(x, self._dim) == (x.shape[self._dim] - 1 if self._reverse else 0)
        found: Any = np.where(along(is_first, self._dim, x.ndim), first, x)
        return Traced(self._builder, found.value)

    def _scanned(self, x: Traced, exclusive: bool, counts: dict[int, int]) -> Term:
        attrs: dict[str, Any] = {"exclusive": exclusive, "reverse": self._reverse}
        if self._scan is PRODUCT:
            return self._each(self._scan.op, [x], attrs | {"dim": self._dim}, counts)
        attrs["flatten"] = False
        if self._scan is LOGARITHMIC:
            return self._each(self._scan.op, [x], attrs | {"axis": self._dim}, counts)
        operands = [x.value, self._builder.full((1,), self._dim, "int64")]
        (out,) = blockwise(self._builder, self._scan.op, operands, attrs, counts, shared=(1,))
        return Traced(self._builder, out)

    def _each(self, name: str, terms: list[Term], attrs: dict[str, Any], counts: dict[int, int]) -> Term:
        (out,) = blockwise(self._builder, name, [term.value for term in terms], attrs, counts)
        return Traced(self._builder, out)

    def _spliced(self, x: Traced, size: int, runs: list[Run], fill: float) -> Traced:
        return Traced(self._builder, splice(self._builder, [x.value], self._dim, size, runs, fill))

    def _blocks(self, x: Traced, fill: float) -> Term:
        return self._spliced(x.astype(x.dtype), self._parts * self._rows, self._into_blocks, fill)

    def _joined(self, blocks: Traced) -> Traced:
        return self._spliced(blocks, self._size, [run.reversed() for run in self._into_blocks], 0)
