"""Thin entries: an op of one dialect that means what an op of another does, and shares its rule."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from distir.layout import Tensor
from distir.ops.entry import OpDef
from distir.ops.registry import define, defined
from distir.ops.rule import Call, Rule


class Use(NamedTuple):
    """The operands and attributes of an op. A number or a tuple of integers is a constant operand."""

    operands: Sequence[Any]
    attrs: Mapping[str, Any] = {}


Bind = Callable[..., Use]
"""Takes one op's operands, and its attributes as keyword-only parameters, and gives them as another's."""


def as_array(operand: Any) -> Any:
    """A constant operand as an array. Any other is returned as it is."""
    if type(operand) is tuple:
        return np.array(operand, np.int64)
    return np.array([operand]) if isinstance(operand, int | float) else operand


def as_type(operand: Any) -> Any:
    """A constant operand as its type, which holds its elements. Any other is returned as it is."""
    array = as_array(operand)
    return operand if array is operand else Tensor(array.shape, array.dtype.name, tuple(array.tolist()))


def define_like(name: str, like: str, bind: Bind | None = None, **parts: Any) -> None:
    """Enter an op that takes its kernel, rule and folding from `like`. Without `bind` they are used alike."""
    other = defined(like)
    if bind is None:
        define(name, other.kernel, other.rule, fold=other.fold, bounded=other.bounded, **parts)
        return
    named = OpDef(name, bind, None).kernel_attrs

    def bound(call: Call) -> Call:
        operands, attrs = bind(*call.operands, **{key: call.attrs[key] for key in named & call.attrs.keys()})
        return Call(other.name, list(map(as_type, operands)), attrs, call.results, call.location)

    def through(part: Any) -> Any:
        return (lambda call: part(bound(call))) if callable(part) else part

    def rule(call: Call) -> Rule:
        assert other.rule is not None
        found = other.rule(bound(call))
        # This op has no expansion, so what the kernel needs whole stays whole.
        return replace(found, expanded=(), units={**found.units, **dict.fromkeys(found.expanded, 1)})

    @functools.wraps(bind)
    def kernel(*arrays: Any, **given: Any) -> Any:
        assert other.kernel is not None
        operands, attrs = bind(*arrays, **given)
        return other.kernel(
            *map(as_array, operands), **{key: attrs[key] for key in other.kernel_attrs & attrs.keys()}
        )

    count = bind.__code__.co_argcount
    define(
        name,
        kernel,
        rule,
        fold=through(other.fold),
        bounded=through(other.bounded),
        operand_count=count,
        **parts,
    )
