"""Element types: their NumPy dtypes, their reductions, and when two results count as the same."""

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

TOLERANCES = {
    "float8_e5m2": 0.5, "float8_e4m3fn": 0.25, "bfloat16": 5e-2, "float16": 1e-2,
    "float32": 1e-4, "complex64": 1e-4, "float64": 1e-9, "complex128": 1e-9,
}  # fmt: skip
"""The relative error that summing in another order may cause. Other types are exact."""


@cache
def dtype_named(name: str) -> np.dtype[Any]:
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
    return array.astype(np.float32) if name_of(array.dtype) in NARROW else array


def combined(parts: Sequence[Array], reduction: str) -> Array:
    """Reduce parts in order. An "avg" is left as a sum, for `finished` to divide."""
    total = widened(parts[0])
    for part in parts[1:]:
        total = REDUCERS[reduction](total, widened(part))
    return np.asarray(total, parts[0].dtype)


def _headroom(dtype: np.dtype[Any], count: int) -> int:
    """A power of two by which the terms of a mean are divided first, where their sum could overflow."""
    return 1 << (count - 1).bit_length() if dtype == np.float16 else 1


def started(part: Array, reduction: str, count: int) -> Array:
    """A term as it enters a reduction."""
    scale = _headroom(part.dtype, count) if reduction == "avg" else 1
    return part if scale == 1 else np.asarray(widened(part) / scale, part.dtype)


def finished(total: Array, reduction: str, count: int) -> Array:
    if reduction != "avg" or total.dtype.kind == "b":
        return total
    if total.dtype.kind in "iu":
        return np.asarray(total // count, total.dtype)
    return np.asarray(widened(total) / (count / _headroom(total.dtype, count)), total.dtype)


def differing(got: Array, want: Array, tolerance: float | None = None) -> Array:
    """Which elements differ. NaN equals NaN, and integers must be exact.

    An element may be off by `tolerance` times the sum of its own size and of a typical element's,
    since a small result of cancellation carries the rounding error of its large terms.
    """
    name = name_of(want.dtype)
    if name not in TOLERANCES:
        return np.asarray(got != want)
    got, want = widened(got), widened(want)
    if np.array_equal(got, want):
        return np.zeros(want.shape, bool)
    relative = TOLERANCES[name] if tolerance is None else tolerance
    sizes = np.abs(want[np.isfinite(want) & (want != 0)])
    typical = max(1.0, float(np.median(sizes))) if sizes.size else 1.0
    return np.asarray(~np.isclose(got, want, relative, relative * typical, equal_nan=True))
