"""Ops that make a tensor from nothing, or from the shape or the dtype of another."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from distir.ops.aten.entries import define_op, local_size
from distir.ops.aten.pointwise import define_pointwise, first
from distir.ops.aten.promotion import DEFAULT_FLOAT, scalar_dtype
from distir.ops.rule import Call, Rule
from distir.ops.rule_helpers import HUGE, dims_of, factors_in

_FILLS = {"zeros": 0, "ones": 1, "empty": 0, "full": 0}
"""What each fills with, unless it is given a value. What `empty` holds is never read."""


def _value(attrs: Mapping[str, Any], default: int = 0) -> Any:
    return next((attrs[key] for key in ("fill_value", "value", "s") if key in attrs), default)


def _is_finite(call: Call) -> bool:
    return bool(abs(_value(call.attrs)) < HUGE)


def _sized_rule(call: Call) -> Rule:
    """An operand gives only its dtype, so it may lie in any way."""
    operands = [dims_of(call.tensor(0).shape, prefix="like")] if call.operands else []
    plain = scalar_dtype(call.attrs["fill_value"]) if "fill_value" in call.attrs else DEFAULT_FLOAT
    return Rule(
        operands,
        [dims_of(call.attrs.get("size", ()))],
        reductions=dict.fromkeys(factors_in(sum(operands, ()))),
        dtypes=[first(call) if operands else call.attrs.get("dtype", plain)],
        flops=math.prod(call.attrs.get("size", ())),
    )


def _define_fills(name: str, default: int) -> None:
    def kernel(*_: Any, **attrs: Any) -> Any:
        return np.full(attrs.get("size", ()), _value(attrs, default))

    facts: dict[str, Any] = {"bounded": _is_finite, "extra_attrs": ("size", "fill_value")}
    sized: dict[str, Any] = facts | {"localize": local_size("size")}
    plain = "empty.memory_format" if name == "empty" else name
    define_op(plain, kernel, _sized_rule, operand_count=0, rematerialized=True, **sized)
    define_op(f"new_{name}", kernel, _sized_rule, operand_count=1, shape_only=(0,), **sized)
    define_pointwise(
        f"{name}_like",
        lambda self, fill_value=default: fill_value,
        dtype=first,
        shape_only=(0,),
        bounded=_is_finite,
    )


for _name, _default in _FILLS.items():
    _define_fills(_name, _default)
define_op("scalar_tensor", lambda *, s: np.array(s), _sized_rule, bounded=_is_finite, rematerialized=True)
define_pointwise("zero", lambda self: 0, dtype=first, shape_only=(0,), bounded=True)
define_pointwise("fill.Scalar", lambda self, value: value, dtype=first, shape_only=(0,), bounded=_is_finite)
define_pointwise("fill.Tensor", lambda self, value: value, "self value", first, shape_only=(0,))


def _length(start: Any, end: Any, step: Any) -> int:
    return max(math.ceil((end - start) / step), 0)


def _arange(*, start: Any = 0, end: Any, step: Any = 1) -> Any:
    return start + step * np.arange(_length(start, end, step))


def _arange_rule(call: Call) -> Rule:
    bounds = call.attrs.get("start", 0), call.attrs["end"], call.attrs.get("step", 1)
    return Rule([], [(_length(*bounds),)], dtypes=[call.attrs.get("dtype", scalar_dtype(*bounds))])


# Their elements depend on position, so they are made whole, and a rank then takes its part for free.
define_op("arange arange.start arange.start_step", _arange, _arange_rule, bounded=True)
define_op(
    "linspace",
    lambda *, start, end, steps: np.linspace(start, end, steps),
    lambda call: Rule([], [(call.attrs["steps"],)]),
)
define_op(
    "eye eye.m",
    lambda *, n, m=None: np.eye(n, m),
    lambda call: Rule([], [(call.attrs["n"], call.attrs.get("m", call.attrs["n"]))]),
    bounded=True,
)
