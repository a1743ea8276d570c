"""Random draws, attention, scans and fused ops in simpler ops. Attention holds all of a rank's scores."""

import math
from typing import Any

import numpy as np

from distir.graph.nodes import Node, Value, leaves
from distir.layout import DYNAMIC, Shape
from distir.ops.builder import NodeBuilder
from distir.ops.kernel_helpers import working_dtype
from distir.ops.prim.attention import divisor
from distir.ops.prim.random import LAST_SHIFT, MIXING
from distir.ops.tracing import Term, Traced, along
from distir.paddle.spellings.shapes import Spelling, cast, constant, cut, joined, scalar, shaped, sizes_of


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _shifted(b: NodeBuilder, bits: Value, by: int) -> Value:
    """A logical shift to the right. The division is exact, so it does not matter how it rounds."""
    even = b.op("bitwise_and", bits, scalar(b, -(1 << by)))
    return b.op(
        "bitwise_and", b.op("prim.floor_divide", even, scalar(b, 1 << by)), scalar(b, (1 << 64 - by) - 1)
    )


def _mixed(b: NodeBuilder, bits: Value) -> Value:
    for shift, factor in MIXING:
        bits = b.op(
            "prim.multiply", b.op("bitwise_xor", bits, _shifted(b, bits, shift)), scalar(b, _signed(factor))
        )
    return b.op("bitwise_xor", bits, _shifted(b, bits, LAST_SHIFT))


def _shares(b: NodeBuilder, bits: Value, dtype: str) -> Term:
    digits = np.finfo(dtype).nmant + 1
    return Traced(b, cast(b, _shifted(b, bits, 64 - digits), dtype)) * 2.0**-digits


def _random(
    b: NodeBuilder,
    key: Value,
    places: list[Value] | None,
    like: Value | None,
    *,
    distribution: str,
    dtype: str,
) -> Value:
    """The same hash as the kernel's, in int64 arithmetic that wraps."""
    if distribution == "poisson":
        raise ValueError("Paddle lacks the quantiles of Poisson's distribution")
    bits, step = (b.op("prim.row", key, index=at) for at in (0, 1))
    odd = b.op("bitwise_or", step, scalar(b, 1))
    for place in places or ():
        rows = b.op("prim.expand_dims", bits, axes=(bits.ndim,))
        bits = _mixed(b, b.op("prim.add", rows, b.op("prim.multiply", place, odd)))
    bits = bits if places else _mixed(b, bits)
    drawn = _shares(b, bits, dtype)
    if distribution == "normal":
        turn = _shares(b, _mixed(b, b.op("prim.add", bits, step)), dtype)
        drawn = np.sqrt(-2 * np.log1p(-drawn)) * np.cos(2 * np.pi * turn)
    return drawn.cast(dtype)  # type: ignore[no-any-return]


def _power_sums(b: NodeBuilder, x: Value, *, axes: Shape) -> Value:
    wide = Traced(b, cast(b, x, "float64"))
    return b.op("prim.stack", [term.sum(axes, keepdims=True).value for term in (wide, wide * wide)], axis=0)


def _quarter_turn(b: NodeBuilder, x: Value, *, adjacent: bool) -> Value:
    if (width := x.shape[-1]) == DYNAMIC:
        raise ValueError("its last size is known only at run time")
    places = np.arange(width)
    partners = places ^ 1 if adjacent else (places + width // 2) % max(width, 1)
    signs = constant(b, np.where(places < partners, -1.0, 1.0), x.dtype)
    return b.op("prim.multiply", b.op("index_select", x, constant(b, partners), axis=x.ndim - 1), signs)


class _Attention:
    """One rank's scores, as batch x heads x queries x keys."""

    def __init__(
        self,
        b: NodeBuilder,
        q: Value,
        k: Value,
        mask: Value | None,
        places: list[Value] | None,
        shift: Value | None,
    ) -> None:
        self.b, self.heads, self.dtype = b, q.shape[2], working_dtype(q.dtype)
        if DYNAMIC in (q.shape[2], q.shape[3], k.shape[2]):
            raise ValueError("the number or the width of its heads is known only at run time")
        self.places = places or [b.positions(q, 1), b.positions(k, 1)]
        self.scale = 1 / math.sqrt(q.shape[3] or 1)
        self.scores = (self.swapped(q) * self.scale) @ _transposed(self.shared(k))
        if mask:
            self.scores = self.scores + Traced(b, mask).astype(self.dtype)
        if shift:
            rows, columns = (Traced(b, line) for line in self.places[-2:])
            is_hidden = along(columns, 3, 4) > along(rows + Traced(b, shift), 2, 4)
            self.scores = np.where(is_hidden, -np.inf, self.scores)

    def swapped(self, x: Value | Traced) -> Term:
        """`x` with its heads and its length in each other's places."""
        return (Traced(self.b, x) if isinstance(x, Value) else x).astype(self.dtype).transpose((0, 2, 1, 3))

    def shared(self, x: Value) -> Term:
        """The keys or the values that each head uses."""
        return (
            self.swapped(x)
            if x.shape[2] in (1, self.heads)
            else self.swapped(x).repeat(self.heads // x.shape[2], 1)
        )

    def onto(self, like: Value, product: Term) -> Value:
        """A gradient for each head, summed for each head of `like`."""
        value, groups = self.swapped(product).value, like.shape[2]
        if groups != self.heads:
            batch, length, _, width = sizes_of(self.b, value)
            sizes = [batch, length, groups, self.heads // groups, width]
            parted = shaped(self.b, "reshape", value, sizes)
            value = self.b.op("prim.sum", parted, axes=(3,), keepdims=False)
        return cast(self.b, value, like.dtype)

    def peaks(self) -> Term:
        return np.maximum(self.scores.max((3,), True), float(np.finfo(self.dtype).min))

    def powers(self, peaks: Value | None) -> Term:
        """Paddle's exp of minus infinity is not quite 0 on the CPU."""
        powers = np.exp(self.scores - (self.swapped(peaks) if peaks else self.peaks()))
        return np.where(self.scores == -np.inf, 0, powers)

    def thinned(self, x: Term, key: Value | None, dropout: float) -> Term:
        if not dropout:
            return x
        draws = Traced(
            self.b, self.b.op("prim.random", key, self.places, None, distribution="uniform", dtype="float32")
        )
        return x * (draws >= dropout).astype(self.dtype) / (1 - dropout if dropout < 1 else dropout)


def _transposed(x: Term) -> Term:
    return x.transpose((0, 1, 3, 2))


def _attention_peaks(b: NodeBuilder, *scoring: Any) -> Value:
    own = _Attention(b, *scoring)
    return own.swapped(own.peaks()).value  # type: ignore[no-any-return]


def _attention(b: NodeBuilder, *operands: Any, dropout: float = 0.0) -> tuple[Value, Value]:
    own, (v, key, peaks) = _Attention(b, *operands[:5]), operands[5:]
    powers = own.powers(peaks)
    mixed, totals = own.thinned(powers, key, dropout) @ own.shared(v), powers.sum((3,), True)
    return own.swapped(mixed if peaks else mixed / divisor(totals)).value, own.swapped(totals).value


def _attention_slopes(b: NodeBuilder, *operands: Any, dropout: float = 0.0) -> tuple[Value, Value]:
    own, (v, key, peaks, grad) = _Attention(b, *operands[:5]), operands[5:]
    powers = own.powers(peaks)
    through = own.thinned(own.swapped(grad) @ _transposed(own.shared(v)), key, dropout)
    return own.swapped(powers.sum((3,), True)).value, own.swapped((powers * through).sum((3,), True)).value


def _attention_grad(b: NodeBuilder, *operands: Any, dropout: float = 0.0) -> tuple[Value, Value, Value]:
    own, (q, k) = _Attention(b, *operands[:5]), operands[:2]
    v, key, peaks, totals, slopes, grad = operands[5:]
    powers, seed = own.powers(peaks), own.swapped(grad)
    weights = powers / divisor(own.swapped(totals) if totals else powers.sum((3,), True))
    through = own.thinned(seed @ _transposed(own.shared(v)), key, dropout)
    mean = own.swapped(slopes) if slopes else (weights * through).sum((3,), True)
    through = (through - mean) * weights * own.scale
    return (
        own.onto(q, through @ own.shared(k)),
        own.onto(k, _transposed(through) @ own.swapped(q)),
        own.onto(v, _transposed(own.thinned(weights, key, dropout)) @ seed),
    )


def _delayed(b: NodeBuilder, x: Value, dim: int, is_reversed: bool, identity: int) -> Value:
    """`x` one row later, whose inclusive scan is the exclusive scan of `x`. Paddle's is wrong in place."""
    size = b.extent(x, dim)
    if is_reversed:
        longer, start, stop = joined(b, x, dim, [x, (1, identity)]), 1, b.op("prim.add", size, scalar(b, 1))
        return cut(b, longer, dim, start, stop)
    return cut(b, joined(b, x, dim, [(1, identity), x]), dim, 0, size)


def _cumsum(
    b: NodeBuilder,
    x: Value,
    axis: Value,
    *,
    flatten: bool = False,
    exclusive: bool = False,
    reverse: bool = False,
) -> Value | None:
    if not exclusive:
        return None
    if flatten:
        x, axis = b.op("flatten", x, start_axis=0, stop_axis=-1), scalar(b, 0)
    if not x.ndim:
        return b.full((), 0, x.dtype)
    if axis.tensor.value is None:
        raise ValueError("it is exclusive, and its axis is known only at run time")
    x = _delayed(b, x, int(axis.tensor.value[0]) % x.ndim, reverse, 0)
    return b.op("cumsum", x, axis, flatten=False, exclusive=False, reverse=reverse)


def _cumprod(
    b: NodeBuilder, x: Value, *, dim: int, exclusive: bool = False, reverse: bool = False
) -> Value | None:
    if not exclusive or not x.ndim:
        return None
    return b.op(
        "cumprod", _delayed(b, x, dim % x.ndim, reverse, 1), dim=dim, exclusive=False, reverse=reverse
    )


def _blockwise(
    b: NodeBuilder,
    *operands: Any,
    op: str,
    attributes: Any,
    blocks: Shape,
    shared: Shape = (),
    summed: Shape = (),
) -> tuple[Value, ...]:
    def block(x: Value, place: Shape) -> Value:
        for dim, (at, count) in enumerate(zip(place, blocks)):
            size = x.shape[dim] // count
            x = cut(b, x, dim, at * size, (at + 1) * size) if count > 1 else x
        return x

    def together(at: int, parts: list[Value]) -> Value:
        if at in summed:
            return b.op("add_n", parts)
        for dim, count in reversed(list(enumerate(blocks))):
            parts = [
                joined(b, parts[0], dim, parts[first : first + count])
                for first in range(0, len(parts), count)
            ]
        return parts[0]

    each = [
        leaves(
            b.multi(
                op,
                *(x if at in shared else block(x, place) for at, x in enumerate(operands)),
                **dict(attributes),
            )
        )
        for place in np.ndindex(*blocks)
    ]
    return tuple(together(at, list(parts)) for at, parts in enumerate(zip(*each)))


def _einsum_grad(b: NodeBuilder, operands: list[Value], _: Any, grad: Value, *, equation: str) -> list[Value]:
    """Paddle's gradient reads caches of the forward op, for which distir passes the operands themselves."""
    caches, shapes, gradients = ([Value(x.tensor) for x in operands] for _ in range(3))
    attrs = {"equation": equation}
    b.nodes.append(Node("pd_op.einsum", [operands], [Value(grad.tensor), caches, shapes], attrs))
    b.nodes.append(Node("pd_op.einsum_grad", [shapes, caches, grad], [gradients], attrs))
    return gradients


ARITHMETIC: dict[str, Spelling] = {
    "pd_op.einsum_grad": _einsum_grad,
    "pd_op.cumsum": _cumsum,
    "pd_op.cumsum_": _cumsum,
    "pd_op.cumprod": _cumprod,
    "prim.random": _random,
    "prim.power_sums": _power_sums,
    "prim.quarter_turn": _quarter_turn,
    "prim.attention_peaks": _attention_peaks,
    "prim.attention": _attention,
    "prim.attention_slopes": _attention_slopes,
    "prim.attention_grad": _attention_grad,
    "prim.blockwise": _blockwise,
}
