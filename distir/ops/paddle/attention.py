"""Flash attention and its gradient. Under any split, no rank holds its whole matrix of scores.

| Split | What the expansion does |
|---|---|
| Queries | Takes the keys and values whole. If causal, ranks first trade queries to even their work |
| Keys | Finds each query's highest score, and then sums over each rank's keys |
| Heads, past those of the keys | Repeats the heads of the keys and values, so that each rank has its own |
"""

import math
from collections.abc import Sequence
from typing import Any

from distir.layout import DYNAMIC, Tensor
from distir.layout.tensor import nominal, shapes_agree
from distir.ops.prim.attention import FACTORS, divisor, per_key, per_query, per_score, product_flops
from distir.ops.prim.random import key_for
from distir.ops.prim.splice import splice
from distir.ops.rule import Call, Rule
from distir.ops.rule_helpers import gradient_rule
from distir.ops.tracing import Term, Traced, apply, define_formula, extent, positions
from distir.planning.causal import Sharing, sharing
from distir.planning.pending import SHORT_RANGE, WIDE
from distir.planning.splice import Cuts, Run


def _cuts(x: Term, dim: int) -> Cuts:
    return x.builder.cuts(x.value, dim) if isinstance(x, Traced) else ()


def _spliced(x: Term, dim: int, size: int, runs: Sequence[Run]) -> Term:
    """`x` with its rows rearranged, if there are any runs."""
    return Traced(x.builder, splice(x.builder, [x.value], dim, size, runs)) if runs else x


def _sharing(queries: int, keys: int, query_cuts: Cuts = (), key_cuts: Cuts = ()) -> Sharing:
    """That of causal attention. A dynamic number of queries cannot be traded."""
    assumed, least = nominal((queries, keys))
    keys = max(assumed, least) if DYNAMIC in (queries, keys) else keys
    return sharing(assumed, keys, query_cuts, key_cuts, trade=queries != DYNAMIC)


def head_copies(heads: int, shared: int, parts: int) -> int:
    """How often each shared head must be repeated for every part of the heads to find its own."""
    if shared in (1, heads):
        return 1
    group = heads // shared
    return next((n for n in range(1, group) if group % n == 0 and shared * n % parts == 0), group)


class _Attention:
    """A use of attention, with its operands arranged for the `prim` ops."""

    def __init__(
        self, q: Term, k: Term, v: Term, mask: Term, key: Term, dropout: float, causal: bool
    ) -> None:
        causal = causal and q.shape[1] != 1  # the last query sees every key
        query_cuts, key_cuts = _cuts(q, 1), _cuts(k, 1)
        self.splits_keys = bool(key_cuts)
        dealt = _sharing(q.shape[1], k.shape[1], query_cuts, key_cuts) if causal else Sharing((), 1.0)
        self._trades = dealt.runs
        self._shared = k.shape[2]
        self._copies = head_copies(q.shape[2], self._shared, math.prod(_cuts(q, 2)))
        self._repeats = [Run(0, 0, at, self._shared, 1, self._copies) for at in range(self._copies)]

        places = [positions(q, 0), positions(q, 2)] if dropout else []
        if dropout or causal:
            places += [self._query_positions(q), positions(k, 1)]
        if mask is not None and mask.ndim > 1 and mask.shape[-2] == q.shape[1]:
            mask = self.traded(mask, mask.ndim - 2)
        shift = extent(k, 1) - extent(q, 1) if causal else None
        self._scoring = self.traded(q), self._repeated(k), mask, places or None, shift
        self._mixing = self._repeated(v), key if dropout else None
        self._attrs = {"share": dealt.share} if causal else {}
        self._dropout = {"dropout": dropout} if dropout else {}

    def traded(self, x: Term, dim: int = 1) -> Term:
        """A tensor with a row for each query, dealt out evenly, or else dealt back."""
        return _spliced(x, dim, x.shape[dim], self._trades)

    def _query_positions(self, q: Term) -> Term:
        """Each rank works out all of them, which is quicker than trading its own."""
        rows = self.traded(positions(q, 1), 0)
        return apply("prim.whole_along", rows, dim=0) if self._trades else rows

    def _repeated(self, x: Term) -> Term:
        if self._copies == 1:
            return x
        x = _spliced(x, 2, self._shared * self._copies, self._repeats)
        return x.astype(WIDE) if x.value.dtype in SHORT_RANGE else x  # its gradient is the term of a sum

    def unrepeated(self, grad: Term) -> Term:
        """The gradient of the keys or values, from that of their repeated heads."""
        runs = [run.reversed() for run in self._repeats]
        return grad if self._copies == 1 else _spliced(grad, 2, self._shared, runs)

    def peaks(self) -> Term:
        """The highest score of each query."""
        return apply("prim.attention_peaks", *self._scoring, **self._attrs)

    def apply(self, name: str, *operands: Term) -> Any:
        """The results of a `prim` op that takes these operands after those of the use."""
        return apply(name, *self._scoring, *self._mixing, *operands, **self._attrs, **self._dropout)


def _flash_attn(
    q: Term, k: Term, v: Term, fixed_key: Term, mask: Term,
    *, dropout: float = 0.0, causal: bool = False, is_test: bool = False, salt: int = 0, run_seed: int = 0,
    call_index: int = 0,
) -> tuple[Term, ...]:  # fmt: skip
    key = key_for(q, None, 0, salt, run_seed, call_index) if fixed_key is None else fixed_key
    use = _Attention(q, k, v, mask, key, 0 if is_test else dropout, causal)
    mixed, totals = use.apply("prim.attention", use.peaks() if use.splits_keys else None)
    return use.traded(mixed / divisor(totals) if use.splits_keys else mixed), None, None, key


def _flash_attn_grad(
    q: Term, k: Term, v: Term, out: Term, log_sums: Term, key: Term, mask: Term, grad: Term,
    *, dropout: float = 0.0, causal: bool = False,
) -> tuple[Term, ...]:  # fmt: skip
    use = _Attention(q, k, v, mask, key, dropout, causal)
    grad, peaks, totals, slopes = use.traded(grad), None, None, None
    if use.splits_keys:
        peaks = use.peaks()
        totals, slopes = use.apply("prim.attention_slopes", peaks, grad)
        slopes /= divisor(totals)
    q_grad, k_grad, v_grad = use.apply("prim.attention_grad", peaks, totals, slopes, grad)
    return use.traded(q_grad), use.unrepeated(k_grad), use.unrepeated(v_grad)


def _flash_attn_rule(call: Call) -> Rule:
    q, k, v = map(call.tensor, range(3))
    (_, queries, heads, width), (_, keys, shared, _) = q.shape, k.shape
    if width == DYNAMIC or (heads % shared if shared else heads) or shared == DYNAMIC != heads:
        raise ValueError(f"queries {q} do not go with keys {k}")
    if not shapes_agree(k.shape[:3], v.shape[:3]):
        raise ValueError(f"keys {k} do not go with values {v}")
    if isinstance(mask := call.operands[4], Tensor) and not mask.is_float:
        raise ValueError(f"the mask is added to the scores, so it cannot be {mask}")
    causal, draws = call.attrs.get("causal"), call.attrs.get("dropout") and not call.attrs.get("is_test")
    ragged = {"head": 1 if draws else shared} if 1 < shared < heads and shared == v.shape[2] else {}
    share = _sharing(queries, keys).share if causal and queries != 1 else 1
    return Rule(
        [per_query(None), per_key(k), per_key(v), None, per_score(mask)],
        [per_query(v.shape[3]), None, None, (2,)],
        reductions=dict.fromkeys(FACTORS),
        expanded=FACTORS if draws else ["key", *(["query"] if causal else []), *ragged],
        dtypes=[q.dtype, None, None, "int64"],
        flops=product_flops(q, k, width + v.shape[3], share),
        ragged=ragged,
    )


define_formula("flash_attn", _flash_attn, _flash_attn_rule)
define_formula(
    "flash_attn_grad",
    _flash_attn_grad,
    gradient_rule(_flash_attn_rule, "x0 x1 x2 y0 y2 y3 x4 g0", "x0 x1 x2"),
)
