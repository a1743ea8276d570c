"""Rules and expansions for ops that only rearrange rows, such as a slice, a pad or a roll."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from distir.graph.nodes import Value
from distir.layout import DYNAMIC, Shape
from distir.ops.analysis import tensors_of
from distir.ops.builder import NodeBuilder
from distir.ops.prim.splice import ragged_dim, replaced, splice
from distir.ops.registry import amend, defined
from distir.ops.rule import Call, Rule
from distir.ops.rule_helpers import RuleOf, gradient_rule
from distir.planning.splice import Run, is_cut


class Rows(NamedTuple):
    """Along one dimension, how many rows the result has, and where they come from."""

    dim: int
    size: int
    runs: Sequence[Run]


class Rearrangement(NamedTuple):
    """What an op does along each dimension that it changes, and the dimensions that it then drops."""

    steps: Sequence[Rows]
    fill: float = 0
    dropped: Shape = ()


def spliced(rule: Rule, factors: Mapping[str, int]) -> Rule:
    """A rule in which these factors are split by an expansion into splices, which leaves nothing pending."""
    return replace(rule, expanded=list(factors), ragged=factors, reductions=dict.fromkeys(factors))


def spliced_along(
    rule: Rule, shape: Shape, sizes: Mapping[int, int], aligned: Mapping[int, int] = {}, dropped: Shape = ()
) -> Rule:
    """The rule of an op on one tensor, in which the dimensions that it works along split too.

    `sizes` has the result's size along each. They all stay whole if one is dynamic.
    """
    if any(DYNAMIC in (shape[dim], size) for dim, size in sizes.items()):
        return rule
    before: Any = rule.operands[0]
    after: Any = rule.results[0]
    cut = [dim for dim in sizes if is_cut(shape[dim])]
    for dim in cut:
        before = replaced(before, dim, ragged_dim(dim, shape[dim]))
        if dim not in dropped:
            after = replaced(after, dim - sum(gone < dim for gone in dropped), ragged_dim(dim, sizes[dim]))
    rule = replace(rule, operands=[before], results=[after])
    return spliced(rule, {f"d{dim}": aligned.get(dim, 1) for dim in cut})


def spliced_gradient_rule(forward: RuleOf, operands: str) -> RuleOf:
    """As `gradient_rule`, for the gradient of the first operand of an op whose rule is `spliced`."""
    derived = gradient_rule(forward, operands, "x0")

    def rule(call: Call) -> Rule:
        found = derived(call)
        return spliced(found, found.ragged)

    return rule


def _rearranged(builder: NodeBuilder, x: Value, like: Value, steps: Sequence[Rows], fill: float) -> Value:
    """`x` after each step, with the exchanges made while it is smallest. It is split as `like` is."""

    def turn(step: Rows) -> int:
        if builder.cuts(like, step.dim):
            return 1 if is_cut(x.shape[step.dim]) else 3
        return 0 if step.size <= x.shape[step.dim] else 2

    for step in sorted(steps, key=turn):
        x = splice(builder, [x], *step, fill)
    return x


def expand_by_splices(name: str, describe: Callable[[Call], Rearrangement], gradient: bool = True) -> None:
    """Give an op its expansion, and its gradient too, which takes the result's gradient as operand 1."""

    def forward(builder: NodeBuilder, x: Value, *rest: Any, **attrs: Any) -> Value:
        steps, fill, dropped = describe(Call(name, tensors_of([x, *rest]), attrs))
        out = _rearranged(builder, x, x, steps, fill)
        return builder.op("prim.squeeze", out, axes=dropped) if dropped else out

    def backward(builder: NodeBuilder, x: Value, dout: Value, *rest: Any, **attrs: Any) -> Value:
        steps, _, dropped = describe(Call(name, tensors_of([x, *rest]), attrs))
        dout = builder.op("prim.expand_dims", dout, axes=dropped) if dropped else dout
        back = [Rows(dim, x.shape[dim], [run.reversed() for run in runs]) for dim, _, runs in steps]
        return _rearranged(builder, dout, x, back, 0)

    expand_as_kernel(name, forward)
    if gradient:
        expand_as_kernel(f"{name}_grad", backward)


def expand_as_kernel(name: str, expand: Callable[..., Any]) -> None:
    """Give an op an expansion that takes, as `**attrs`, the attributes that its kernel names."""
    kernel = defined(name).kernel
    assert kernel is not None
    amend(name, expand=functools.wraps(kernel)(lambda *operands, **attrs: expand(*operands, **attrs)))
