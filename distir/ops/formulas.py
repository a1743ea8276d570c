"""Formulas: kernels that serve as their own expansions.

A formula is NumPy code that keeps to what `Traced` supports. Called on arrays it is the kernel. Called on
`Traced` values it appends the same steps to a builder, where a sum over a split dimension becomes a
pending sum like any other.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from distir.graph.builder import NodeBuilder
from distir.graph.nodes import Value, leaves
from distir.layout import DYNAMIC, Shape
from distir.ops.analysis import infer, tensors_of
from distir.ops.patterns import Array, RuleOf, dims_of, working_dtype
from distir.ops.registry import all_ops, define
from distir.ops.rule import Call, Rule

Term = Any
"""An array, or a `Traced` value."""

Axes = tuple[int, ...]

_PADDLE_NAMES = {
    "absolute": "abs",
    "greater": "greater_than",
    "less": "less_than",
    "power": "elementwise_pow",
}
"""The ufuncs that Paddle calls something else."""


class Traced(NDArrayOperatorsMixin):
    """A global value that acts as an array does. As in kernels, arithmetic on narrow floats is float32."""

    def __init__(self, builder: NodeBuilder, value: Value) -> None:
        self.builder, self.value = builder, value
        self.shape, self.ndim = value.shape, value.ndim
        self.dtype = np.dtype(working_dtype(value.dtype))
        self._casts = {value.dtype: value}

    def cast(self, dtype: str) -> Value:
        if dtype not in self._casts:
            self._casts[dtype] = self.builder.op("cast", self.value, dtype=dtype)
        return self._casts[dtype]

    def then(self, name: str, *operands: Any, **attrs: Any) -> "Traced":
        return Traced(self.builder, self.builder.op(name, *operands, **attrs))

    def item(self) -> Any:
        (element,) = self.value.tensor.value or ()
        return element

    def astype(self, dtype: Any, copy: bool = False) -> "Traced":
        return Traced(self.builder, self.cast(np.dtype(dtype).name))

    def reshape(self, shape: Shape) -> "Traced":
        if shape == self.shape:
            return self
        # Paddle's 0 copies a size, so any number of dynamic dimensions may stay where they are.
        sizes = [0 if n == DYNAMIC and self.shape[at : at + 1] == (n,) else n for at, n in enumerate(shape)]
        return self.then("reshape", self.value, sizes)

    def transpose(self, order: Axes) -> "Traced":
        return self.then("transpose", self.value, perm=order)

    def squeeze(self, axes: Axes) -> "Traced":
        return self.then("squeeze", self.value, axes) if axes else self

    def repeat(self, repeats: int, axis: int) -> "Traced":
        return self.then("repeat_interleave", self.value, repeats=repeats, axis=axis, output_size=-1)

    def sum(self, axes: Axes, keepdims: bool = False) -> "Traced":
        wide = self.cast(self.dtype.name)
        return self.then("sum", wide, axes, dtype=wide.dtype, keepdim=keepdims) if axes else self

    def max(self, axes: Axes, keepdims: bool = False, initial: float = -np.inf) -> "Traced":
        return self.then("max", self.value, axes, keepdim=keepdims) if axes else self

    def _promoted(self, terms: Sequence[Term]) -> list[Value]:
        dtype = np.result_type(*(t.dtype if isinstance(t, Traced) else t for t in terms)).name
        return [t.cast(dtype) if isinstance(t, Traced) else self.builder.full((), t, dtype) for t in terms]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *terms: Term, **options: Any) -> "Traced":
        """`out=` is ignored, so a formula must use what a ufunc returns."""
        if ufunc is np.negative:
            return self.__array_ufunc__(np.multiply, method, self, -1)
        attrs = {"transpose_x": False, "transpose_y": False} if ufunc is np.matmul else {}
        return self.then(_PADDLE_NAMES.get(ufunc.__name__, ufunc.__name__), *self._promoted(terms), **attrs)

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], options: Any) -> Term:
        if function is np.where:
            return self.then("where", args[0].value, *self._promoted(args[1:]))
        if function is np.expand_dims:
            return self.then("unsqueeze", self.value, args[1]) if args[1] else self
        if function is np.zeros_like:
            dtype = np.dtype(args[1] if args[1:] else self.dtype).name
            return self.then("full_like", self.value, 0.0, dtype=dtype)
        return NotImplemented


def _each(convert: Callable[[Any], Any], slots: Sequence[Any]) -> list[Any]:
    return [s if s is None else list(map(convert, s)) if isinstance(s, list) else convert(s) for s in slots]


def apply(name: str, *operands: Term, **attrs: Any) -> Term:
    """What the kernel of a registered op, named in full, returns. A number is a constant operand."""
    traced = next((term for term in leaves(operands) if isinstance(term, Traced)), None)
    if traced is not None:
        given = _each(lambda term: term.value if isinstance(term, Traced) else term, operands)
        results = _each(lambda v: Traced(traced.builder, v), traced.builder.multi(name, *given, **attrs))
        return tuple(results) if len(results) > 1 else results[0]
    entry = all_ops()[name]
    assert entry.kernel is not None
    arrays = [np.asarray(term) if isinstance(term, int | float) else term for term in operands]
    return entry.kernel(*arrays, **{key: attrs[key] for key in attrs.keys() & entry.kernel_attrs})


def positions(x: Term, dim: int) -> Term:
    """The global indices along a dimension."""
    return (
        Traced(x.builder, x.builder.positions(x.value, dim))
        if isinstance(x, Traced)
        else np.arange(x.shape[dim])
    )


def extent(x: Term, dim: int) -> Term:
    return (
        Traced(x.builder, x.builder.extent(x.value, dim)) if isinstance(x, Traced) else np.int64(x.shape[dim])
    )


def count(x: Term, axes: Axes) -> Term:
    """How many elements a reduction over `axes` takes in, as a divisor for terms of the dtype of `x`."""
    total = float(math.prod(x.shape[dim] for dim in axes if x.shape[dim] != DYNAMIC))
    return math.prod((extent(x, dim).astype(x.dtype) for dim in axes if x.shape[dim] == DYNAMIC), start=total)


def along(vector: Term, dim: int, ndim: int) -> Term:
    """A vector that broadcasts along one of `ndim` dimensions."""
    return np.expand_dims(vector, tuple(at for at in range(ndim) if at != dim))


def dot(x: Term, y: Term, axes: Axes) -> Term:
    """The sum of `x * y` along `axes`, which are kept. Arrays skip the product where that loses no digits."""
    if isinstance(x, np.ndarray) and isinstance(y, np.ndarray) and x.shape == y.shape and x.dtype.kind == "f":
        if axes == (x.ndim - 1,):
            return np.vecdot(x, y)[..., None]
        if axes and x.ndim - 1 not in axes:
            dims = list(range(x.ndim))
            return np.expand_dims(np.einsum(x, dims, y, dims, [dim for dim in dims if dim not in axes]), axes)
    return (x * y).sum(axes, keepdims=True)


def together(*terms: Term) -> Sequence[Term]:
    """Sums of one shape, unchanged. Where they are pending, one collective completes them all."""
    if not isinstance(terms[0], Traced):
        return terms
    stacked = apply("pd_op.stack", [term.astype(terms[0].dtype) for term in terms], axis=0)
    return [apply("prim.row", stacked, index=index) for index in range(len(terms))]


def expansion_of(name: str, formula: Callable[..., Any], rule: RuleOf) -> Callable[..., Any]:
    """An `OpDef.expand` that traces a formula. The rule may read only attributes that the formula names."""

    @functools.wraps(formula)
    def expand(builder: NodeBuilder, *operands: Any, **attrs: Any) -> tuple[Any, ...]:
        call = Call(name, tensors_of(operands), attrs)
        found = formula(*_each(lambda value: Traced(builder, value), operands), **attrs)

        def result(term: Term, tensor: Any) -> Any:
            if term is None or tensor is None:
                return None
            if isinstance(term, list):
                return list(map(result, term, tensor))
            return (
                term.cast(tensor.dtype) if isinstance(term, Traced) else builder.full((), term, tensor.dtype)
            )

        return tuple(map(result, found if isinstance(found, tuple) else (found,), infer(call, rule(call))))

    return expand


def define_formula(name: str, formula: Callable[..., Any], rule: RuleOf, **parts: Any) -> None:
    define(name, formula, rule, expand=expansion_of(name, formula, rule), **parts)


def _row(stacked: Array, *, index: int) -> Any:
    return stacked[index]


def _row_rule(call: Call) -> Rule:
    """Lets nothing pending through, so that the rows share one reduction of the stack."""
    dims = dims_of(call.tensor(0).shape, whole={0})
    return Rule([dims], [dims[1:]])


define("prim.row", _row, _row_rule)
