"""Optimizer steps on lists of weights, each of which is compiled as one step for each weight."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from distir.graph.nodes import leaves
from distir.ops.paddle.in_place import OVERWRITES
from distir.ops.paddle.optimizers import ADAM_ATTRS, norms
from distir.ops.rule import Call, Entry, Rule
from distir.ops.rule_helpers import dims_of, factors_in
from distir.ops.tracing import Term, apply, define_formula

Terms = list[Term]


def lists_rule(call: Call, name: str, shaped: Collection[int]) -> Rule:
    """The rule of an in-place op whose operands `shaped` are lists of tensors like those of the first."""
    shapes = [tensor.shape for tensor in call.tensors(0)]
    each = [dims_of(shape, prefix=f"t{index}d") for index, shape in enumerate(shapes)]
    entries: list[Entry] = []
    for at, slot in enumerate(call.operands):
        if slot is not None and at in shaped:
            if [tensor.shape for tensor in call.tensors(at)] != shapes:
                raise ValueError(f"the tensors of operand {at} do not have the shapes of those of operand 0")
            entries.append(each)
        else:
            entries.append(
                [tensor.shape for tensor in slot] if isinstance(slot, list) else slot and slot.shape
            )
    targets, factors = OVERWRITES[f"pd_op.{name}"].values(), factors_in(dim for dims in each for dim in dims)
    return Rule(
        entries,
        [entries[at] for at in targets],
        reductions=dict.fromkeys(factors),
        expanded=factors,
        dtypes=[next((tensor.dtype for tensor in leaves([call.operands[at]])), None) for at in targets],
    )


def define_on_lists(name: str, formula: Callable[..., Any], rule: Callable[[Call], Rule]) -> None:
    """Enter an op on lists of tensors, whose formula says it in ops on single tensors."""
    # Paddle types the lists that it returns as scalars, and its kernels give them so.
    define_formula(name, formula, rule, always_expanded=True, keeps_types=True, own_kernel_only=True)


def _rows(*columns: Sequence[Any] | None) -> Iterable[tuple[Any, ...]]:
    """The operands of each weight's step. A list of one serves all weights, and an omitted list none."""
    count = len(columns[0] or ())
    filled = [list(column or [None]) for column in columns]
    return zip(*(column * count if len(column) == 1 else column for column in filled), strict=True)


def _columns(rows: Iterable[Sequence[Term]]) -> tuple[Terms | None, ...]:
    return tuple(None if column[0] is None else list(column) for column in zip(*rows))


def _merged_adam(
    params: Terms, grads: Terms, rates: Terms, firsts: Terms, seconds: Terms, peaks: Terms | None,
    powers1: Terms, powers2: Terms, masters: Terms | None, beta1: Term, beta2: Term, epsilon: Term,
    *, multi_precision: bool = False, use_global_beta_pow: bool = False, amsgrad: bool = False,
) -> tuple[Term, ...]:  # fmt: skip
    attrs = {
        "multi_precision": multi_precision,
        "use_global_beta_pow": use_global_beta_pow,
        "amsgrad": amsgrad,
    }
    return _columns(
        apply("pd_op.adam_", *row, None, beta1, beta2, epsilon, **attrs, **ADAM_ATTRS)
        for row in _rows(params, grads, rates, firsts, seconds, peaks, powers1, powers2, masters)
    )


def _fused_adam(
    params: Terms, grads: Terms, rate: Term, firsts: Terms, seconds: Terms, peaks: Terms | None,
    powers1: Terms, powers2: Terms, masters: Terms | None, skip: Term,
    *, beta1: float, beta2: float, epsilon: float, weight_decay: float = 0.0, use_adamw: bool = False,
    multi_precision: bool = False, use_global_beta_pow: bool = False, amsgrad: bool = False,
) -> tuple[Term, ...]:  # fmt: skip
    attrs = {
        "multi_precision": multi_precision,
        "use_global_beta_pow": use_global_beta_pow,
        "amsgrad": amsgrad,
    }
    decay = {"with_decay": use_adamw, "coeff": weight_decay, "lr_ratio": 1.0}
    scalars = float(beta1), float(beta2), float(epsilon)
    return _columns(
        apply("pd_op.adamw_", *row, skip, *scalars, **attrs, **decay, **ADAM_ATTRS)
        for row in _rows(params, grads, [rate], firsts, seconds, peaks, powers1, powers2, masters)
    )


def _momentum(*operands: Term, method: str = "", coeff: float = 0.0, **attrs: Any) -> Any:
    decay = {"regularization_method": method, "regularization_coeff": coeff}
    return apply("pd_op.momentum_", *operands, **decay, rescale_grad=1.0, **attrs)


def _merged_momentum(
    params: Terms, grads: Terms, velocities: Terms, rates: Terms, masters: Terms | None,
    *, mu: float, use_nesterov: bool = False, regularization_method: Sequence[str] = (),
    regularization_coeff: Sequence[float] = (), multi_precision: bool = False, rescale_grad: float = 1.0,
) -> tuple[Term, ...]:  # fmt: skip
    """As in Paddle's CPU kernel, `rescale_grad` counts only for plain momentum at one rate."""
    if rescale_grad != 1 and len(rates) == 1 and not use_nesterov and not regularization_method:
        grads = [grad * rescale_grad for grad in grads]
    attrs = {"mu": mu, "use_nesterov": use_nesterov, "multi_precision": multi_precision}
    decays = regularization_method or [""], regularization_coeff or [0.0]
    return _columns(
        _momentum(*row, method=method, coeff=coeff, **attrs)
        for *row, method, coeff in _rows(params, grads, velocities, rates, masters, *decays)
    )


def _lars(
    params: Terms, grads: Terms, velocities: Terms, rates: Terms, masters: Terms | None,
    *, mu: float, lars_coeff: float = 0.001, lars_weight_decay: Sequence[float] = (0.0005,),
    epsilon: float = 0.0, multi_precision: bool = False, rescale_grad: float = 1.0,
) -> tuple[Term, ...]:  # fmt: skip
    """LARS is momentum on a gradient that is scaled by the rate and by the ratio of two norms."""

    def step(param: Term, grad: Term, velocity: Term, rate: Term, master: Term, decay: float) -> Any:
        weight = master if multi_precision and master is not None else param
        grad = grad if rescale_grad == 1 else grad * rescale_grad
        if decay > 0:
            size, slope = norms(weight, grad)
            trust = lars_coeff * size / (slope + decay * size + epsilon)
            rate = rate * np.where(np.minimum(size, slope) > 0, trust, 1)
        move = (grad + decay * weight) * rate.reshape(())
        attrs: dict[str, Any] = {"mu": mu, "use_nesterov": False, "multi_precision": multi_precision}
        return _momentum(param, move, velocity, 1.0, master, **attrs)

    return _columns(step(*row) for row in _rows(params, grads, velocities, rates, masters, lars_weight_decay))


for _name, _formula in (("merged_adam_", _merged_adam), ("fused_adam_", _fused_adam)):
    define_on_lists(_name, _formula, partial(lists_rule, name=_name, shaped={0, 1, 3, 4, 5, 8}))
for _name, _step in (("merged_momentum_", _merged_momentum), ("lars_momentum_", _lars)):
    define_on_lists(_name, _step, partial(lists_rule, name=_name, shaped={0, 1, 2, 4}))
