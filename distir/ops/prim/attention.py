"""Attention as `prim` ops, which work through the queries in blocks and so hold no whole matrix of scores.

Tensors are batch x length x heads x width, and several heads of queries may share one of keys and values.
The ops take positions as operands, so a rank may hold any queries, and any run of the keys:

- `places` lists the positions of the queries and of the keys. For dropout, those of the batch and of the
  heads come before them.
- With a `shift`, the query at p sees the keys up to p + shift. A block skips those that it cannot see.
- With `peaks`, each query's highest score among all keys, the results are sums over the keys at hand.
- `share` is the part of its scores that the busiest rank works out. It only prices the op.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from distir.dtypes import Array
from distir.layout import Tensor
from distir.ops.kernel_helpers import working_dtype
from distir.ops.registry import define
from distir.ops.rule import Call, Dims, Entry, Rule
from distir.ops.tracing import apply

_MOST_QUERIES, _MOST_SCORES = 64, 1 << 22
"""A block has at most this many queries and, unless it is of one query, this many scores."""
_HEADS_FIRST = (0, 2, 1, 3)
FACTORS = ("batch", "head", "query", "key")
"""The dimensions of the scores."""


class _Block(NamedTuple):
    """Some queries, and the keys that the last of them sees."""

    queries: slice
    keys: slice
    scores: Array
    """Batch x heads x queries x keys."""
    places: list[Array]

    def of_queries(self, x: Array) -> Array:
        return x[:, self.queries].transpose(_HEADS_FIRST)

    def of_keys(self, x: Array) -> Array:
        return x[:, self.keys].transpose(_HEADS_FIRST)

    def peaks(self) -> Any:
        """The highest score of each query. It is finite for one that sees no key."""
        return self.scores.max(3, keepdims=True, initial=np.finfo(self.scores.dtype).min)

    def powers(self, peaks: Array | None) -> Array:
        """The exponentials of the scores less their peaks, in the place of the scores."""
        np.subtract(self.scores, self.peaks() if peaks is None else self.of_queries(peaks), out=self.scores)
        return np.exp(self.scores, out=self.scores)

    def kept(self, key: Array | None, dropout: float) -> Any:
        """What dropout multiplies each weight by."""
        draws = apply("prim.random", key, self.places, None, distribution="uniform", dtype="float32")
        rate = self.scores.dtype.type(dropout)
        return (draws >= rate) / (1 - rate if rate < 1 else rate)


def _by_group(x: Array, groups: int) -> Array:
    """The rows of all heads that share one head of keys, as one matrix."""
    batch, heads, rows, columns = x.shape
    return x.reshape(batch, groups, heads // max(groups, 1) * rows, columns)


def _times_shared(x: Array, shared: Array) -> Array:
    """The product of each head of `x` with the head of `shared` that it uses."""
    product: Array = _by_group(x, shared.shape[1]) @ shared
    return product.reshape(*x.shape[:3], shared.shape[3])


def _onto_shared(x: Array, y: Array, groups: int) -> Any:
    """The product of `x` transposed with `y`, summed over each group, and shaped as the keys are."""
    return (_by_group(x, groups).mT @ _by_group(y, groups)).transpose(_HEADS_FIRST)


def _blocks(
    q: Array, k: Array, mask: Array | None, places: list[Array] | None, shift: Array | None
) -> Iterator[_Block]:
    """The scores, block by block. The queries of a block are at consecutive positions."""
    (batch, length, heads, width), keys = q.shape, k.shape[1]
    *outer, rows, columns = places or [np.arange(length), np.arange(keys)]
    height = min(max(_MOST_SCORES // max(batch * heads * keys, 1), 1), _MOST_QUERIES)
    seams = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), length]
    masks = None if mask is None else np.broadcast_to(mask, (batch, heads, length, keys))
    for first, end in itertools.pairwise(seams):
        for top in range(first, end, height):
            these = slice(top, min(top + height, end))
            limits = None if shift is None else rows[these] + shift
            seen = slice(keys if limits is None else np.searchsorted(columns, limits[-1], "right"))
            scaled = q[:, these].transpose(_HEADS_FIRST) * (1 / math.sqrt(width))
            scores = _times_shared(scaled, k[:, seen].transpose(0, 2, 3, 1))
            if masks is not None:
                scores += masks[:, :, these, seen]
            if limits is not None:
                edge = slice(np.searchsorted(columns, limits[0], "right"), seen.stop)
                np.copyto(scores[..., edge], -np.inf, where=columns[edge] > limits[:, None])
            yield _Block(these, seen, scores, [*outer, rows[these], columns[seen]])


def divisor(totals: Any) -> Any:
    """What turns powers into weights. A query that sees no key attends to none."""
    return np.maximum(totals, np.finfo(totals.dtype).tiny)


def _attention_peaks(
    q: Array, k: Array, mask: Array | None, places: list[Array] | None, shift: Array | None
) -> Array:
    peaks = np.empty((*q.shape[:3], 1), q.dtype)
    for block in _blocks(q, k, mask, places, shift):
        block.of_queries(peaks)[...] = block.peaks()
    return peaks


def _attention(
    q: Array, k: Array, mask: Array | None, places: list[Array] | None, shift: Array | None,
    v: Array, key: Array | None, peaks: Array | None, *, dropout: float = 0.0,
) -> tuple[Array, Array]:  # fmt: skip
    """The mixed values, and each query's total of powers. With `peaks` they are not yet divided by it."""
    mixed, totals = (np.empty((*q.shape[:3], width), q.dtype) for width in (v.shape[3], 1))
    for block in _blocks(q, k, mask, places, shift):
        powers = block.powers(peaks)
        block.of_queries(totals)[...] = powers.sum(3, keepdims=True)
        if dropout:
            powers *= block.kept(key, dropout)
        block.of_queries(mixed)[...] = _times_shared(powers, block.of_keys(v))
    if peaks is None:
        mixed /= divisor(totals)
    return mixed, totals


def _attention_slopes(
    q: Array, k: Array, mask: Array | None, places: list[Array] | None, shift: Array | None,
    v: Array, key: Array | None, peaks: Array, grad: Array, *, dropout: float = 0.0,
) -> tuple[Array, Array]:  # fmt: skip
    """Each query's total of powers, and its powers dotted with the gradient of its weights."""
    totals, slopes = np.empty_like(peaks), np.empty_like(peaks)
    for block in _blocks(q, k, mask, places, shift):
        powers, through = block.powers(peaks), _times_shared(block.of_queries(grad), block.of_keys(v).mT)
        if dropout:
            through *= block.kept(key, dropout)
        block.of_queries(totals)[...] = powers.sum(3, keepdims=True)
        block.of_queries(slopes)[...] = np.vecdot(powers, through)[..., None]
    return totals, slopes


def _attention_grad(
    q: Array, k: Array, mask: Array | None, places: list[Array] | None, shift: Array | None,
    v: Array, key: Array | None, peaks: Array | None, totals: Array | None, slopes: Array | None, grad: Array,
    *, dropout: float = 0.0,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """The three gradients. With `peaks` come `totals`, and `slopes` that are divided by them."""
    q_grad, k_grad, v_grad = np.empty_like(q), np.zeros_like(k), np.zeros_like(v)
    for block in _blocks(q, k, mask, places, shift):
        weights, seed = block.powers(peaks), block.of_queries(grad)
        weights /= divisor(weights.sum(3, keepdims=True) if totals is None else block.of_queries(totals))
        thinned, through = weights, _times_shared(seed, block.of_keys(v).mT)
        if dropout:
            kept = block.kept(key, dropout)
            thinned, through = weights * kept, through * kept
        v_grad[:, block.keys] += _onto_shared(thinned, seed, v.shape[2])
        through -= np.vecdot(weights, through)[..., None] if slopes is None else block.of_queries(slopes)
        through *= weights
        block.of_queries(q_grad)[...] = _times_shared(through, block.of_keys(k))
        k_grad[:, block.keys] += _onto_shared(through, block.of_queries(q), k.shape[2])
    scale = 1 / math.sqrt(q.shape[3] or 1)
    q_grad *= scale
    k_grad *= scale
    return q_grad, k_grad, v_grad


def per_query(width: int | None) -> Dims:
    """The factors of the queries, or of a tensor with `width` numbers for each."""
    return "batch", "query", "head", width


def per_key(x: Tensor, factor: str | None = "key") -> Dims:
    """The factors of the keys or the values. Every rank has a head that all queries share."""
    return "batch", factor, 1 if x.shape[2] == 1 else "head", x.shape[3]


def per_score(mask: Any) -> Entry:
    """The factors of a mask, if there is one."""
    return mask and tuple(1 if n == 1 else dim for n, dim in zip(mask.shape, FACTORS[4 - mask.ndim :]))


def product_flops(q: Tensor, k: Tensor, width: int, share: float) -> int:
    """The work of products over `width` elements for a share of the scores."""
    return round(2 * Tensor((*q.shape[:3], k.shape[1])).size * width * share)


def _scoring(call: Call, key: str | None) -> list[Entry]:
    """The factors of the operands that give the scores, which all these ops take first."""
    mask, places = per_score(call.operands[2]), call.operands[3]
    if isinstance(mask, tuple):
        mask = tuple(key if dim == "key" else dim for dim in mask)
    lines: list[Dims] = [("batch",), ("head",), ("query",), (key,)]
    listed = lines[-len(places) :] if isinstance(places, list) else None
    return [per_query(None), per_key(call.tensor(1), key), mask, listed, None]


def _flops(call: Call, width: int) -> int:
    return product_flops(call.tensor(0), call.tensor(1), width, call.attrs.get("share", 1))


def _peaks_rule(call: Call) -> Rule:
    q = call.tensor(0)
    return Rule(
        _scoring(call, "key"),
        [per_query(1)],
        {"key": "max"},
        dtypes=[working_dtype(q.dtype)],
        flops=_flops(call, q.shape[3]),
    )


def _attention_rule(call: Call) -> Rule:
    q, v, key = call.tensor(0), call.tensor(5), "key" if call.operands[7] else None
    wide = working_dtype(q.dtype)
    return Rule(
        [*_scoring(call, key), per_key(v, key), None, per_query(1)],
        [per_query(v.shape[3]), per_query(1)],
        dtypes=[wide if key else q.dtype, wide],
        flops=_flops(call, q.shape[3] + v.shape[3]),
    )


def _slopes_rule(call: Call) -> Rule:
    q, v = call.tensor(0), call.tensor(5)
    return Rule(
        [*_scoring(call, "key"), per_key(v), None, per_query(1), per_query(None)],
        [per_query(1)] * 2,
        dtypes=[call.tensor(7).dtype] * 2,
        flops=_flops(call, q.shape[3] + v.shape[3]),
    )


def _attention_grad_rule(call: Call) -> Rule:
    q, k, v, key = call.tensor(0), call.tensor(1), call.tensor(5), "key" if call.operands[7] else None
    return Rule(
        [*_scoring(call, key), per_key(v, key), None, *[per_query(1)] * 3, per_query(None)],
        [per_query(q.shape[3]), *(_sized(per_key(x, key), x) for x in (k, v))],
        dtypes=[q.dtype, k.dtype, v.dtype],
        flops=2 * _flops(call, q.shape[3] + v.shape[3]),
    )


def _sized(dims: Dims, x: Tensor) -> Dims:
    return tuple((dim, n) if isinstance(dim, str) else n for dim, n in zip(dims, x.shape))


define("prim.attention_peaks", _attention_peaks, _peaks_rule)
define("prim.attention", _attention, _attention_rule)
define("prim.attention_slopes", _attention_slopes, _slopes_rule)
define("prim.attention_grad", _attention_grad, _attention_grad_rule)
