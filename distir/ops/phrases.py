"""Short ways to emit the ops that expansions are made of, each with all that Paddle wants of it."""

import math
from collections.abc import Sequence

from distir.graph.builder import NodeBuilder
from distir.graph.nodes import Value
from distir.layout import DYNAMIC
from distir.ops.patterns import working_dtype


def known_ints(operand: Value | Sequence[Value]) -> tuple[int, ...]:
    """The elements of a constant operand, or of a `vec` of constants."""
    values = [operand] if isinstance(operand, Value) else operand
    return tuple(int(n) for value in values for n in value.tensor.value or ())


def cast(b: NodeBuilder, x: Value, dtype: str) -> Value:
    return x if x.dtype == dtype else b.op("cast", x, dtype=dtype)


def widen(b: NodeBuilder, x: Value) -> Value:
    """`x` in the precision that a kernel would compute in."""
    return cast(b, x, working_dtype(x.dtype))


def scale(b: NodeBuilder, x: Value, factor: float, bias: float = 0.0) -> Value:
    return b.op("scale", x, float(factor), bias=float(bias), bias_after_scale=True)


def reduce(b: NodeBuilder, name: str, x: Value, axes: Sequence[int], keepdim: bool = False) -> Value:
    """A "sum", "mean", "max" or "min" over `axes`; none means all."""
    attrs = {"dtype": "Undefined"} if name == "sum" else {}
    return b.op(name, x, tuple(axes), keepdim=keepdim, **attrs)


def unsqueeze(b: NodeBuilder, x: Value, axes: Sequence[int]) -> Value:
    return b.op("unsqueeze", x, tuple(axes)) if axes else x


def masked(b: NodeBuilder, x: Value, mask: Value, value: float) -> Value:
    """A constant where the mask is set and `x` elsewhere, broadcast together, as Paddle's where is not."""
    return b.op("masked_fill", x, mask, b.full((), value, x.dtype))


def select(b: NodeBuilder, condition: Value, x: Value, otherwise: float) -> Value:
    """`x` where the condition holds and a constant elsewhere, broadcast together."""
    return masked(b, x, b.op("logical_not", condition), otherwise)


def positions(b: NodeBuilder, x: Value, dim: int) -> Value:
    """The global indices along a dimension, shaped to broadcast against `x`."""
    return unsqueeze(b, b.positions(x, dim), range(1, x.ndim - dim % x.ndim))


def count(b: NodeBuilder, x: Value, axes: Sequence[int]) -> Value:
    """The product of the global sizes of some dimensions, as an int64 scalar."""
    total = b.full((), math.prod(x.shape[dim] for dim in axes if x.shape[dim] != DYNAMIC), "int64")
    for dim in axes:
        if x.shape[dim] == DYNAMIC:
            total = b.op("multiply", total, b.extent(x, dim))
    return total


def per_element(b: NodeBuilder, total: Value, x: Value, axes: Sequence[int], less: float = 0) -> Value:
    """`total` divided by the number of elements of `x` along `axes`, less `less` but not below 0."""
    sizes = [x.shape[dim] for dim in axes]
    if DYNAMIC not in sizes:
        divisor = math.prod(sizes) - less
        return scale(b, total, 1 / divisor if divisor > 0 else math.inf)
    size = cast(b, count(b, x, axes), total.dtype)
    return b.op("divide", total, b.op("relu", scale(b, size, 1, -less)) if less else size)
