"""Scans and sorts."""

from distir.ops.aten.entries import Cast, Like, define_as, dtype_of
from distir.ops.aten.promotion import fractional
from distir.ops.aten.reductions import accumulating
from distir.ops.carries import LOGARITHMIC, PRODUCT, SUM, Scan, SplitScan
from distir.ops.rule_helpers import axis_of
from distir.ops.tracing import Term, Traced
from distir.planning.splice import Run


class _SplitScan(SplitScan):
    """A split scan whose ranks run torch's op. That has no exclusive form, so carries are shifted a row."""

    def _scanned(self, x: Traced, exclusive: bool, counts: dict[int, int]) -> Term:
        totals, n = self._each(f"aten.{self._scan.op}", [x], {"dim": self._dim}, counts), x.shape[self._dim]
        return self._spliced(totals, n, [Run(0, 0, 1, n - 1)], self._scan.identity) if exclusive else totals


def _define_scan(scan: Scan) -> None:
    def terms(x: Term, dtype: str | None) -> Cast:
        return Cast(x, fractional(dtype_of(x))) if scan is LOGARITHMIC else accumulating(x, dtype)

    def bind(x: Term, *, dim: int, dtype: str | None = None) -> Like:
        axis = [dim] if scan is SUM else []  # Paddle spells it in three ways
        plain = {"flatten": False, "exclusive": False, "reverse": False}
        return Like(scan.op, terms(x, dtype), *axis, dim=dim, axis=dim, **plain)

    def expand(x: Traced, *, dim: int, dtype: str | None = None) -> Term:
        split = _SplitScan(x.builder, x.value, axis_of(dim, x.ndim), scan, exclusive=False, reverse=False)
        return split.of(Traced(x.builder, x.cast(terms(x, dtype).dtype)))

    define_as(scan.op, bind, formula=expand)


for _scan in (SUM, PRODUCT, LOGARITHMIC):
    _define_scan(_scan)
define_as("cummax", lambda x, *, dim: Like("cummax", x, axis=dim, dtype="int64"))
define_as("cummin", lambda x, *, dim: Like("cummin", x, axis=dim, dtype="int64"))
define_as(
    "sort sort.stable",
    lambda x, *, dim=-1, descending=False: Like("argsort", x, axis=dim, descending=descending),
)
define_as("topk", lambda x, *, k, dim=-1, largest=True: Like("topk", x, k, axis=dim, largest=largest))
