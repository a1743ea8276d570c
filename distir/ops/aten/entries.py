"""How an ATen op is entered: as a use of another op, whose rule, kernel and expansion it then shares.

A *bind* takes an op's operands, and its attributes as keyword-only parameters, and returns that use. It is
given types for the rule, arrays for the kernel and traced values for the expansion, so it reads only shapes
and dtypes.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distir.graph.nodes import Value, leaves, regroup
from distir.layout import Shape, Tensor
from distir.ops.analysis import infer
from distir.ops.binding import as_array, as_type
from distir.ops.builder import NodeBuilder
from distir.ops.domains import Domain
from distir.ops.entry import Changes, OpDef
from distir.ops.kernel_helpers import converted
from distir.ops.registry import define, defined
from distir.ops.rule import Call, Rule
from distir.ops.rule_helpers import RuleOf, declared_shape
from distir.ops.tracing import Term, Traced, expansion_of

PASSES_ON = Domain(passes_on=True)


@dataclass(frozen=True)
class Filled:
    """An operand that the ATen op lacks. With no value, only its shape is read."""

    shape: Shape
    dtype: str
    value: Any = None


@dataclass(frozen=True)
class Cast:
    """An operand, or a list of them, in the dtype that the op works in."""

    source: Any
    dtype: str


class Like:
    """A use of an op, named as `define` takes it. A number or a tuple of integers is a constant operand."""

    def __init__(self, name: str, /, *operands: Any, **attrs: Any) -> None:
        self.entry, self.operands, self.attrs = defined(name), operands, attrs

    def result(self) -> Term:
        """What the kernel gives for arrays, or the expansion for traced values."""
        terms = leaves([x.source if isinstance(x, Cast) else x for x in self.operands])
        builder = next((term.builder for term in terms if isinstance(term, Traced)), None)
        if builder is None:
            assert self.entry.kernel is not None
            return self.entry.kernel(
                *map(_array, self.operands), **_picked(self.attrs, self.entry.kernel_attrs)
            )
        assert self.entry.expand is not None
        values = [_value(builder, operand) for operand in self.operands]
        made = self.entry.expand(builder, *values, **_picked(self.attrs, self.entry.expand_attrs))
        slots = made if isinstance(made, tuple) else (made,)
        results = tuple(regroup(slots, [Traced(builder, value) for value in leaves(slots)]))
        return results if len(results) > 1 else results[0]


Bind = Callable[..., Like]


def _picked(attrs: Mapping[str, Any], names: frozenset[str]) -> dict[str, Any]:
    return {name: attrs[name] for name in names & attrs.keys()}


def _each(convert: Callable[[Any], Any], slot: Any) -> Any:
    return list(map(convert, slot)) if isinstance(slot, list) else convert(slot)


def _type(operand: Any) -> Any:
    if isinstance(operand, Filled):
        return Tensor(operand.shape, operand.dtype, None if operand.value is None else (operand.value,))
    if isinstance(operand, Cast):
        return _each(lambda x: Tensor(x.shape, operand.dtype), operand.source)
    return as_type(operand)


def _array(operand: Any) -> Any:
    if isinstance(operand, Filled):
        return np.broadcast_to(converted(operand.value or 0, operand.dtype), operand.shape)
    if isinstance(operand, Cast):
        return _each(lambda x: converted(x, operand.dtype), operand.source)
    return as_array(operand)


def _value(b: NodeBuilder, operand: Any) -> Value | list[Value] | None:
    if isinstance(operand, Filled):
        if operand.value is None:
            return b.op("prim.empty", shape=operand.shape, dtype=operand.dtype)
        return b.full(operand.shape, operand.value, operand.dtype)
    if isinstance(operand, Cast):
        operand = _each(lambda x: Traced(b, x.cast(operand.dtype)), operand.source)
    if isinstance(constant := as_type(operand), Tensor):
        return b.op("prim.constant", shape=constant.shape, values=constant.value, dtype=constant.dtype)
    values: Value | list[Value] | None = None if operand is None else _each(lambda x: x.value, operand)
    return values


def dtype_of(x: Any) -> str:
    """The dtype of a type, an array or a traced value."""
    return str(x.value.dtype if isinstance(x, Traced) else x.dtype)


def on_call(function: Callable[..., Any], extra_attrs: tuple[str, ...] = ()) -> Callable[[Call], Any]:
    """A function of operands and attributes, as one of a call."""
    named = OpDef("", function, None, extra_attrs=extra_attrs).kernel_attrs
    return lambda call: function(*call.operands, **_picked(call.attrs, named))


def borrowed(bind: Bind, extra_attrs: tuple[str, ...] = ()) -> RuleOf:
    """The rule of the op that `bind` uses, on this op's operands."""
    bound = on_call(bind, extra_attrs)

    def rule(call: Call) -> Rule:
        # Copies, so that the same tensor in two places can be told apart.
        own = [Tensor(*slot) if isinstance(slot, Tensor) else slot for slot in call.operands]
        use: Like = bound(replace(call, operands=own))
        other = Call(use.entry.name, list(map(_type, use.operands)), use.attrs)
        assert use.entry.rule is not None
        found = use.entry.rule(other)
        sources = [x.source if isinstance(x, Cast) else x for x in use.operands]
        places = {
            at: mine for at, x in enumerate(sources) for mine, slot in enumerate(own) if slot and x is slot
        }
        entries = {mine: found.operands[at] for at, mine in places.items() if at < len(found.operands)}
        is_cast = any(_dtypes(other.operands[at]) != _dtypes(own[mine]) for at, mine in places.items())

        def ours(group: Any) -> set[int]:
            return {places[at] for at in group if at in places}

        return replace(
            found,
            operands=[entries.get(at) for at in range(len(own))],
            linear=[
                (kind, ours(group))
                for kind, group in found.linear
                if not is_cast and places.keys() >= {*group}
            ],
            addends=ours(found.addends),
            multipliers=ours(found.multipliers),
            dtypes=[next(iter(_dtypes(slot)), None) for slot in infer(other, found)],
        )

    return rule


def _dtypes(slot: Any) -> list[str]:
    return [tensor.dtype for tensor in leaves([slot])]


def masked(rule: RuleOf) -> RuleOf:
    """The rule of a backward op that gives only the gradients in its `output_mask`."""
    return lambda call: replace(found := rule(call), results=kept(found.results, call.attrs["output_mask"]))


def kept(results: Sequence[Any], output_mask: Sequence[bool]) -> tuple[Any, ...]:
    """Some gradients, with None for those that are not asked for."""
    return tuple(result if is_wanted else None for result, is_wanted in zip(results, output_mask))


def local_size(attribute: str) -> Callable[[Call, Call], Changes]:
    """For `OpDef.localize`: this attribute spells the shape of the result."""
    return lambda _, local: {attribute: declared_shape(local)}


def define_op(
    names: str,
    kernel: Callable[..., Any],
    rule: RuleOf,
    formula: Callable[..., Any] | None = None,
    dialect: str = "aten",
    **facts: Any,
) -> None:
    """Enter ops, named without their dialect. `formula` is the expansion.

    Results have the dtypes that they are declared with, since torch's differ by device and by its settings.
    """

    def typed(call: Call) -> Rule:
        found = rule(call)
        if call.results is None:
            return found
        return replace(found, dtypes=[next(iter(_dtypes(slot)), None) for slot in call.results])

    for name in (f"{dialect}.{each}" for each in names.split()):
        expand = {"expand": expansion_of(name, formula, rule)} if formula else {}
        define(name, kernel, typed, **expand, **facts)


def define_as(
    names: str,
    bind: Bind,
    amend: Callable[[Rule], Rule] = lambda rule: rule,
    formula: Callable[..., Any] | None = None,
    **facts: Any,
) -> None:
    """Enter ops that are the use that `bind` gives. `amend` changes its rule, and `formula` its expansion."""
    rule = borrowed(bind, facts.get("extra_attrs", ()))

    @functools.wraps(bind)
    def kernel(*operands: Any, **attrs: Any) -> Term:
        return bind(*operands, **attrs).result()

    count = bind.__code__.co_argcount
    define_op(names, kernel, lambda call: amend(rule(call)), formula or kernel, operand_count=count, **facts)
