"""Ops that make a tensor from nothing."""

import math
from typing import Any

import numpy as np

from distir.layout import Shape
from distir.ops.registry import define
from distir.ops.rule import Call, Dims, Rule

FOLD_LIMIT = 64
"""Constants of up to this many elements are known to rules, and made afresh wherever they are needed."""


def fresh(shape: Shape) -> Dims:
    """A factor of its own for each dimension of a result."""
    return tuple((f"d{dim}", n) for dim, n in enumerate(shape))


def _full(*, shape: Shape, value: Any) -> Any:
    return np.full(shape, value)


def _fold_full(call: Call) -> list[Any] | None:
    size = math.prod(call.attrs["shape"])
    return [call.attrs["value"]] * size if 0 <= size <= FOLD_LIMIT else None


def _int_array(*, value: tuple[int, ...]) -> Any:
    return np.array(value, np.int64)


define(
    "full",
    _full,
    lambda call: Rule([], [fresh(call.attrs["shape"])]),
    localize=lambda _, local: {"shape": local.results[0].shape},
    fold=_fold_full,
)
define(
    "full_int_array",
    _int_array,
    lambda call: Rule([], [(len(call.attrs["value"]),)]),
    fold=lambda call: call.attrs["value"],
)
