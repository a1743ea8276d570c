"""Element types: their NumPy dtypes and their reductions."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distir.errors import RunError

Array = NDArray[Any]

NARROW = frozenset({"float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"})
"""Types that are stored as they are, but computed in float32."""

REDUCERS: dict[str, np.ufunc] = {
    "sum": np.add, "avg": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply,
    "any": np.logical_or, "all": np.logical_and,
}  # fmt: skip


@cache
def dtype_named(name: str) -> np.dtype[Any]:
    """NumPy's dtype for one of distir's names."""
    if name == "undefined":
        raise RunError("a tensor of undefined element type cannot be computed")
    if name in NARROW and name != "float16":
        import_module("ml_dtypes")  # teaches NumPy these names
    return np.dtype("int64" if name == "index" else name)


@cache
def name_of(dtype: np.dtype[Any]) -> str:
    """`dtype.name`, which NumPy takes microseconds to work out each time."""
    return dtype.name


def widened(array: Array) -> Array:
    """An array in the type that it is computed in, which for narrow floats is float32."""
    return array.astype(np.float32) if name_of(array.dtype) in NARROW else array


def identity_of(shape: Sequence[int], dtype: np.dtype[Any], number: int = 0) -> Array:
    """Terms that change no sum (`number` is 0) or no product (1). Adding +0 would turn -0 into +0."""
    is_signed_zero = number == 0 and dtype.kind not in "biu"
    return np.full(shape, (-0j if dtype.kind == "c" else -0.0) if is_signed_zero else number, dtype)


def combined(terms: Sequence[Array], reduction: str, out: Array | None = None) -> Array:
    """The reduction of terms, taken in order and rounded once. Every backend reduces by this.

    `out` gets the result, and may be one of the first two terms.
    """
    dtype = terms[0].dtype
    if reduction == "avg" and dtype.kind != "b":
        total = _mean(terms)
    else:
        reducer, total = REDUCERS[reduction], widened(terms[0])
        scratch = out if total.dtype == dtype else None
        for term in terms[1:]:
            total = scratch = np.asarray(reducer(total, widened(term), out=scratch))
    if out is None or total is out:
        return np.asarray(total, dtype)
    out[...] = total
    return out


def _mean(terms: Sequence[Array]) -> Any:
    """The sum of the terms need not fit in their type. Integers are rounded down."""
    count, kind = len(terms), terms[0].dtype.kind
    if kind in "iu":
        quotients, remainders = zip(*(np.divmod(term.astype(f"{kind}8"), count) for term in terms))
        return sum(quotients) + sum(remainders) // count
    total = combined([term.astype(np.complex128 if kind == "c" else np.float64) for term in terms], "sum")
    for part in (total.real, total.imag) if kind == "c" else (total,):  # complex division loses a -0
        part /= count
    return total
