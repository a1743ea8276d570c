"""The dtype that torch gives the result of an op on operands of several dtypes."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from distir.dtypes import NARROW
from distir.layout import Tensor

DEFAULT_FLOAT = "float32"
_OF_SCALAR = {bool: "bool", int: "int64", float: DEFAULT_FLOAT, complex: "complex64"}


def _category(dtype: str) -> int:
    """Torch's order of the kinds of dtype: booleans, integers, floats and complex numbers."""
    if "complex" in dtype:
        return 3
    if "float" in dtype:
        return 2
    return 0 if dtype == "bool" else 1


def _promoted(first: str, second: str) -> str:
    if first == second:
        return first
    low, high = sorted((first, second), key=_category)
    if _category(low) < min(_category(high), 2):
        return high
    return np.promote_types(*("float32" if dtype in NARROW else dtype for dtype in (low, high))).name


def common_dtype(dtypes: Iterable[str]) -> str:
    """The least dtype that holds all of these."""
    return reduce(_promoted, dtypes)


def scalar_dtype(*scalars: Any) -> str:
    """The dtype of a tensor that is made from Python numbers."""
    return common_dtype(next(_OF_SCALAR[kind] for kind in _OF_SCALAR if isinstance(n, kind)) for n in scalars)


def result_dtype(tensors: Sequence[Tensor], scalars: Sequence[Any] = ()) -> str:
    """Tensors without dimensions, and then numbers, count only if they are of a higher category."""
    tiers = (
        [x.dtype for x in tensors if x.ndim],
        [x.dtype for x in tensors if not x.ndim],
        list(map(scalar_dtype, scalars)),
    )
    found, *weaker = (common_dtype(tier) for tier in tiers if tier)
    for dtype in weaker:
        if _category(dtype) > _category(found):
            found = _promoted(found, dtype)
    return found


def fractional(dtype: str) -> str:
    """The dtype of a quotient, or of a function such as exp."""
    return dtype if _category(dtype) > 1 else DEFAULT_FLOAT


def accumulated(dtype: str) -> str:
    """The dtype of a sum or a product."""
    return dtype if _category(dtype) > 1 else "int64"
