"""Formulas: kernels that serve as their own expansions.

A formula is NumPy code that keeps to what `Traced` supports. Called on arrays it is the kernel. Called on
`Traced` values it appends them to a builder as `prim` ops, where a sum over a split dimension becomes a
pending sum like any other.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from distir.graph.nodes import Value, leaves
from distir.layout import DYNAMIC, Shape
from distir.ops.analysis import infer, tensors_of
from distir.ops.builder import NodeBuilder
from distir.ops.kernel_helpers import ints, working_dtype
from distir.ops.registry import all_ops, define
from distir.ops.rule import Call
from distir.ops.rule_helpers import RuleOf

Term = Any
"""An array, or a `Traced` value."""

Axes = tuple[int, ...]


_REDUCTIONS: dict[np.ufunc, str] = {np.add: "sum", np.maximum: "max", np.minimum: "min"}


class Traced(NDArrayOperatorsMixin):
    """A global value that acts as an array does. As in kernels, arithmetic on narrow floats is float32."""

    def __init__(self, builder: NodeBuilder, value: Value) -> None:
        self.builder, self.value = builder, value
        self.shape, self.ndim = value.shape, value.ndim
        self.dtype = np.dtype(working_dtype(value.dtype))
        self._casts = {value.dtype: value}

    def cast(self, dtype: str) -> Value:
        if dtype not in self._casts:
            self._casts[dtype] = self.builder.op("prim.cast", self.value, dtype=dtype)
        return self._casts[dtype]

    def then(self, name: str, *operands: Any, **attrs: Any) -> "Traced":
        """The result of the `prim` op of this name."""
        return Traced(self.builder, self.builder.op(f"prim.{name}", *operands, **attrs))

    def item(self) -> Any:
        (element,) = self.value.tensor.value or ()
        return element

    def astype(self, dtype: Any, copy: bool = False) -> "Traced":
        return Traced(self.builder, self.cast(np.dtype(dtype).name))

    def reshape(self, shape: Shape) -> "Traced":
        if shape == self.shape:
            return self
        kept = tuple(dim for dim, (old, new) in enumerate(zip(self.shape, shape)) if old == new == DYNAMIC)
        return self.then("reshape", self.value, shape=tuple(shape), kept=kept)

    def transpose(self, order: Axes) -> "Traced":
        return self.then("transpose", self.value, perm=order)

    def squeeze(self, axes: Axes) -> "Traced":
        return self.then("squeeze", self.value, axes=axes) if axes else self

    def repeat(self, repeats: int, axis: int) -> "Traced":
        return self.then("repeat", self.value, repeats=repeats, axis=axis)

    def sum(self, axes: Axes, keepdims: bool = False) -> "Traced":
        return self._reduced("sum", axes, keepdims)

    def max(self, axes: Axes, keepdims: bool = False, initial: float = -np.inf) -> "Traced":
        return self._reduced("max", axes, keepdims)

    def _reduced(self, name: str, axes: Axes, keepdims: bool) -> "Traced":
        operand = self.cast(self.dtype.name) if name == "sum" else self.value
        return self.then(name, operand, axes=tuple(axes), keepdims=keepdims) if axes else self

    def _promoted(self, terms: Sequence[Term]) -> list[Value]:
        dtype = np.result_type(*(t.dtype if isinstance(t, Traced) else t for t in terms)).name
        return [t.cast(dtype) if isinstance(t, Traced) else self.builder.full((), t, dtype) for t in terms]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *terms: Term, **options: Any) -> "Traced":
        """`out=` is ignored, so a formula must use what a ufunc returns."""
        if method == "reduce":
            return self._reduced(_REDUCTIONS[ufunc], options["axis"], options["keepdims"])
        if ufunc is np.negative:
            ufunc, terms = np.multiply, (self, -1)
        elif ufunc is np.square:
            ufunc, terms = np.multiply, (self, self)
        return self.then(ufunc.__name__, *self._promoted(terms))

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], options: Any) -> Term:
        if function is np.where:
            return self.then("select", args[0].value, *self._promoted(args[1:]))
        if function is np.expand_dims:
            return self.then("expand_dims", self.value, axes=tuple(args[1])) if args[1] else self
        if function is np.zeros_like:
            dtype = np.dtype(args[1] if args[1:] else self.dtype).name
            return self.then("zeros_like", self.value, dtype=dtype)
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


def iota(beside: Term, size: Term) -> Term:
    """0, 1, 2... up to `size`, as a term of the sort that `beside` is."""
    if not isinstance(beside, Traced):
        return np.arange(size)
    return beside.then(
        "iota", size.value if isinstance(size, Traced) else beside.builder.full((), size, "int64")
    )


def extent(x: Term, dim: int) -> Term:
    """The global size of a dimension."""
    return (
        Traced(x.builder, x.builder.extent(x.value, dim)) if isinstance(x, Traced) else np.int64(x.shape[dim])
    )


def count(x: Term, axes: Axes) -> Term:
    """How many elements a reduction over `axes` takes in, as a divisor for terms of the dtype of `x`."""
    total = float(math.prod(x.shape[dim] for dim in axes if x.shape[dim] != DYNAMIC))
    return math.prod((extent(x, dim).astype(x.dtype) for dim in axes if x.shape[dim] == DYNAMIC), start=total)


def integer_count(x: Term, axes: Sequence[int]) -> Term:
    """How many elements a reduction over `axes` takes in, exactly: a number, or an int64 term."""
    dynamic = [dim for dim in axes if x.shape[dim] == DYNAMIC]
    known = math.prod(x.shape[dim] for dim in axes if dim not in dynamic)
    return math.prod((extent(x, dim) for dim in dynamic), start=known)


def known_ints(operand: Term | list[Term]) -> tuple[int, ...]:
    """The elements of a shape or axes operand, or of a `vec` of them. Traced ones must be constants."""
    terms: list[Any] = leaves([operand])
    if terms and isinstance(terms[0], Traced):
        return tuple(int(n) for term in terms for n in term.value.tensor.value or ())
    return ints(operand)


def repeated(x: Term, like: Term, axes: Axes) -> Term:
    """`x`, which may have a size of 1 along `axes`, in the shape of `like`."""
    if not isinstance(x, Traced):
        return np.broadcast_to(x, like.shape)
    return (
        x
        if x.shape == like.shape
        else x.then("broadcast_like", like.value, x.cast(like.value.dtype), axes=axes)
    )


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
    stacked = apply("prim.stack", [term.astype(terms[0].dtype) for term in terms], axis=0)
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


def define_formula(
    name: str,
    formula: Callable[..., Any],
    rule: RuleOf,
    kernel: Callable[..., Any] | None = None,
    **parts: Any,
) -> None:
    """Enter an op whose expansion is a formula. So is its kernel, unless a quicker one is given."""
    define(name, kernel or formula, rule, expand=expansion_of(name, formula, rule), **parts)
