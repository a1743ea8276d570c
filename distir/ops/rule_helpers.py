"""The helpers that the families of ops build their rules from."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from distir.graph.nodes import leaves, regroup
from distir.layout import DYNAMIC, Shape, Tensor
from distir.ops.kernel_helpers import converted
from distir.ops.registry import lookup
from distir.ops.rule import Call, Dim, Dims, Entry, NoRule, Operand, Rule

RuleOf = Callable[[Call], Rule]
Linear = list[tuple[str, Collection[int]]]

FOLD_LIMIT = 64
"""Constants of up to this many elements are known to rules, and made afresh wherever they are needed."""
HUGE = 2.0**64
"""A number from here up, such as the lowest float in a mask, stands in for infinity."""
CUT_LIMITS = {"int32": 2.14748e09, "int64": 9.22337e18}
"""The limits of these types, as pir text prints them."""


def axis_of(axis: int, ndim: int) -> int:
    """An axis counted from the front. As in Paddle, a scalar has the axis 0, or -1."""
    ndim = max(ndim, 1)
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis {axis} is out of range for {ndim} dimensions")
    return int(axis) % ndim


def channel_of(data_format: str, ndim: int) -> int:
    """The channel dimension of an image in a format such as "NCHW" or "NHWC"."""
    return ndim - 1 if data_format.endswith("C") else min(1, ndim - 1)


def axes_of(axes: Iterable[int], ndim: int) -> tuple[int, ...]:
    """The dimensions that a reduction removes, in order. No axes means all of them."""
    named = {axis_of(axis, ndim) for axis in axes}
    return tuple(dim for dim in range(ndim) if dim in named or not named)


def dims_of(shape: Shape, whole: Collection[int] = (), prefix: str = "d") -> Dims:
    """The factors d0, d1... for all dimensions but those in `whole`. Serves operands and results alike."""
    return tuple(n if dim in whole else (f"{prefix}{dim}", n) for dim, n in enumerate(shape))


def factor_of(dim: Dim) -> str | None:
    """The name of a dimension's factor, unless it is never split."""
    return dim if isinstance(dim, str) else dim[0] if isinstance(dim, tuple) else None


def factors_in(dims: Iterable[Dim]) -> list[str]:
    """The names of the factors of those dimensions that have one."""
    return [factor for dim in dims if (factor := factor_of(dim))]


def reduced_dims(dims: Dims, axes: Collection[int], keepdim: bool) -> Dims:
    """The dimensions that a reduction over `axes` leaves."""
    return tuple(1 if at in axes else dim for at, dim in enumerate(dims) if keepdim or at not in axes)


def broadcast(*shapes: Shape, prefix: str = "d") -> tuple[list[Dims], Dims]:
    """The dimensions of operands that broadcast against each other, and those of their result.

    A dynamic size that meets a static one may turn out to be 1, so that factor is never split.
    """
    ndim = max(map(len, shapes), default=0)
    result = [1] * ndim
    for shape in shapes:
        for at, n in enumerate(shape, ndim - len(shape)):
            if n == 1 or n == result[at]:
                continue
            if result[at] in (1, DYNAMIC):
                result[at] = n
            elif n != DYNAMIC:
                raise ValueError(f"shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast")
    operands: list[Dims] = [
        tuple([1 if n == 1 else f"{prefix}{at}" for at, n in enumerate(shape, ndim - len(shape))])
        for shape in shapes
    ]
    return operands, dims_of(tuple(result), prefix=prefix)


def declared_shape(call: Call, index: int = 0) -> Shape:
    """The shape of a result that the operands' types do not determine."""
    result = call.results[index] if call.results else None
    if not isinstance(result, Tensor):
        raise NoRule("the shape of the result is known only at run time")
    return result.shape


def common_shape(shapes: Sequence[Shape]) -> Shape:
    """The one shape that all of these must be, with every size that any of them knows."""
    for sizes in zip(*shapes):
        if len(set(sizes) - {DYNAMIC}) > 1 or len(set(map(len, shapes))) > 1:
            raise ValueError(f"shapes {' and '.join(str(list(s)) for s in shapes)} differ")
    return tuple(map(max, zip(*shapes)))


def known(call: Call, index: int) -> tuple[Any, ...] | None:
    """The elements of an operand, unless it is computed at run time."""
    try:
        return call.constant(index)
    except NoRule:
        return None


def is_bounded(tensor: Tensor) -> bool:
    """Whether its type, or its being a constant, shows that a tensor holds nothing near infinity."""
    return not tensor.is_float or (tensor.value is not None and all(abs(n) < HUGE for n in tensor.value))


def shape_operand(call: Call, index: int) -> Shape:
    """The result shape that an operand spells out. Where that is no constant, the declared one."""
    return declared_shape(call) if known(call, index) is None else call.ints(index)


def local_shape(shape: Shape, local: Call) -> Shape:
    """A rank's part of the result shape that an op spells out. Its type may leave an unsplit size open."""
    return tuple(whole if n == DYNAMIC else n for whole, n in zip(shape, declared_shape(local)))


def run_kernel(call: Call, arrays: list[Any]) -> list[Any]:
    """The results of a call on these tensors, or none if they do not fit: the rule says what is wrong."""
    entry = lookup(call.name)
    if not entry or not entry.kernel:
        return []
    attrs = {name: call.attrs[name] for name in entry.kernel_attrs if name in call.attrs}
    try:
        with np.errstate(all="ignore"):
            made = entry.kernel(*regroup(call.operands, arrays), **attrs)
    except (ValueError, IndexError, TypeError, ArithmeticError):
        return []
    return leaves(made if isinstance(made, tuple) else [made])


def fold_integers(call: Call) -> list[int] | None:
    """For `OpDef.fold`: run the kernel on integer constants, as shapes and axes are computed."""
    tensors = leaves(call.operands)
    if tensors[0].is_float or any(t.value is None for t in tensors):
        return None
    made = run_kernel(call, [converted(t.value, t.dtype).reshape(t.shape) for t in tensors])
    result = np.ravel(made[:1])
    return list(result.tolist()) if result.dtype.kind in "iu" and result.size <= FOLD_LIMIT else None


def summing(tensor: Tensor, *groups: Collection[int]) -> Linear:
    """For `Rule.linear`: the op is linear in each of these groups of operands."""
    kinds = ("sum", "avg") if tensor.is_float else () if tensor.dtype == "bool" else ("sum",)
    return [(kind, group) for kind in kinds for group in groups]


def moving(tensor: Tensor, group: Collection[int] = (0,)) -> Linear:
    """For `Rule.linear`: the op only moves the elements of these operands, so any reduction passes."""
    kinds = ("any", "all") if tensor.dtype == "bool" else ("max", "min", "prod")
    return summing(tensor, group) + [(kind, group) for kind in kinds]


def elementwise(
    count: int | None = None,
    *,
    dtype: str | None = None,
    linear: Sequence[Collection[int]] = (),
    multipliers: Collection[int] = (),
) -> RuleOf:
    """The rule of an op whose first `count` operands, or all, broadcast to its one result."""

    def rule(call: Call) -> Rule:
        tensors = [call.tensor(at) for at in range(len(call.operands) if count is None else count)]
        operands, result = broadcast(*(tensor.shape for tensor in tensors))
        passed = [entry for group in linear for entry in summing(tensors[min(group)], group)]
        dtypes = [dtype or tensors[0].dtype]
        return Rule(operands, [result], linear=passed, multipliers=multipliers, dtypes=dtypes)

    return rule


def amended(rule: RuleOf, **fields: Any) -> RuleOf:
    """Another op's rule with some fields replaced."""
    return lambda call: replace(rule(call), **fields)


def retyped(rule: RuleOf, dtype: Callable[[Call], str]) -> RuleOf:
    """Another op's rule with another result type."""
    return lambda call: replace(rule(call), dtypes=[dtype(call)])


def promoting(rule: RuleOf) -> RuleOf:
    """The rule of an op whose result is fractional. Which type it has for integers differs by op."""

    def dtype(call: Call) -> str:
        if call.tensor(0).is_float:
            return call.tensor(0).dtype
        return leaves(call.results)[0].dtype if call.results else "float32"

    return retyped(rule, dtype)


def _sized(entry: Entry, operand: Operand) -> Entry:
    """An operand's entry as a result's, which needs every size."""

    def sized(dims: Dims | None, tensor: Tensor) -> Dims:
        factors = map(factor_of, dims or (None,) * tensor.ndim)
        return tuple((factor, n) if factor else n for factor, n in zip(factors, tensor.shape))

    if isinstance(operand, list):
        return list(map(sized, entry if isinstance(entry, list) else [entry] * len(operand), operand))
    return None if operand is None or isinstance(entry, list) else sized(entry, operand)


def gradient_rule(forward: RuleOf, operands: str, results: str, **fields: Any) -> RuleOf:
    """The rule of a gradient op, from that of its forward op.

    `operands` says what each operand is: "x1" the forward op's operand 1, "y0" its result 0, and "g0"
    the gradient of that. `results` names the forward operands whose gradients it gives, so matmul has
    `gradient_rule(rule, "x0 x1 g0", "x0 x1")`. The forward rule sees None for operands not named.
    Pending sums in the "g" operands pass, and the other operands multiply them unless the forward op is
    linear or a contraction. `fields` replace those of the rule, as `expanded=()` does.
    """
    roles = [(word[0], int(word[1:])) for word in operands.split()]
    wanted = [int(word[1:]) for word in results.split()]
    seeds = [at for at, (kind, _) in enumerate(roles) if kind == "g"]

    def gather(call: Call, kinds: str) -> list[Operand]:
        found = {
            n: slot for (kind, n), slot in zip(roles, call.operands) if kind in kinds and slot is not None
        }
        count = max((n + 1 for kind, n in roles if kind in kinds), default=0)
        return [found.get(n) for n in range(count)]

    def rule(call: Call) -> Rule:
        inputs = gather(call, "x")
        ahead = forward(Call(call.name, inputs, call.attrs, gather(call, "yg")))

        def entry(kind: str, n: int) -> Entry:
            entries = ahead.operands if kind == "x" else ahead.results
            return entries[n] if n < len(entries) else None

        # A bias is added after the contraction, so its gradient is whole wherever that is split.
        kept = factors_in(dim for dims in leaves(ahead.results[:1]) for dim in dims)
        every = factors_in(dim for dims in leaves(ahead.operands) for dim in dims)
        needed = sum(slot is not None for slot in call.results) if call.results else len(wanted)
        is_linear = bool(ahead.flops or ahead.linear) and not ahead.multipliers
        derived = Rule(
            [entry(kind, n) for kind, n in roles],
            [_sized(entry("x", n), inputs[n]) for n in wanted],
            reductions={factor: None for factor in every if ahead.addends and factor not in kept},
            linear=summing(leaves(call.operands[at] for at in seeds)[0], seeds),
            multipliers=() if is_linear else [at for at in range(len(roles)) if at not in seeds],
            expanded=ahead.expanded,
            units=ahead.units,
            ragged=ahead.ragged,
            dtypes=[next((tensor.dtype for tensor in leaves([inputs[n]])), None) for n in wanted],
            flops=None if ahead.flops is None else ahead.flops * min(needed, 2),
        )
        return replace(derived, **fields) if fields else derived

    return rule
