"""Optimizer steps. All are elementwise, so state may be split in any way."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from distir.layout import Tensor
from distir.ops.patterns import Array, dims_of, factors_in
from distir.ops.registry import define
from distir.ops.rule import Call, Entry, Rule


def _define(
    name: str, kernel: Callable[..., Any], overwrites: Mapping[int, int], shaped: Collection[int]
) -> None:
    """`shaped` are the operands like the parameter. Each result has the type of the operand it replaces."""

    def dtypes(call: Call) -> list[str]:
        """Paddle declares float32 for a float64 parameter of `momentum_`."""
        return [call.tensor(at).dtype if call.operands[at] else "float32" for at in overwrites.values()]

    def rule(call: Call) -> Rule:
        dims = dims_of(call.tensor(0).shape)
        tensors = [slot if isinstance(slot, Tensor) else None for slot in call.operands]
        entries: list[Entry] = [t and (dims if at in shaped else t.shape) for at, t in enumerate(tensors)]
        if odd := [t for at in shaped if (t := tensors[at]) and t.shape != call.tensor(0).shape]:
            raise ValueError(f"{odd[0]} is not the shape of the parameter, {call.tensor(0)}")
        return Rule(
            entries,
            [entries[at] for at in overwrites.values()],
            reductions=dict.fromkeys(factors_in(dims)),
            dtypes=dtypes(call),
        )

    define(name, kernel, rule, overwrites=overwrites, dtypes=dtypes)


def _precise(param: Array, master: Array | None, multi_precision: bool) -> Array:
    """The copy of a parameter that a step starts from."""
    return master if multi_precision and master is not None else param


def _sgd(
    param: Array, rate: Array, grad: Array, master: Array | None, *, multi_precision: bool = False
) -> Any:
    param = _precise(param, master, multi_precision) - rate.item() * grad
    return param, param if multi_precision else master


def _momentum(
    param: Array, grad: Array, velocity: Array, rate: Array, master: Array | None,
    *, mu: float, use_nesterov: bool = False, regularization_method: str = "",
    regularization_coeff: float = 0.0, multi_precision: bool = False,
) -> Any:  # fmt: skip
    """As in Paddle's CPU kernel, `rescale_grad` has no effect."""
    param = _precise(param, master, multi_precision)
    if regularization_method == "l2_decay":
        grad = grad + regularization_coeff * param
    velocity = mu * velocity + grad
    param = param - rate.item() * (grad + mu * velocity if use_nesterov else velocity)
    return param, velocity, param if multi_precision else master


def _adam(
    param: Array, grad: Array, rate: Array, first: Array, second: Array, peak: Array | None, power1: Array,
    power2: Array, master: Array | None, skip: Array | None, beta1: Array, beta2: Array, epsilon: Array,
    *, lr_ratio: float = 1.0, coeff: float = 0.01, with_decay: bool = False, multi_precision: bool = False,
    use_global_beta_pow: bool = False, amsgrad: bool = False,
) -> Any:  # fmt: skip
    """Adam, and with `with_decay` AdamW. As in Paddle's CPU kernel, `lr_ratio` scales only the decay."""
    if skip is not None and skip.item():
        return param, first, second, peak, power1, power2, master
    param, step = _precise(param, master, multi_precision), rate.item()
    first = beta1.item() * first + (1 - beta1.item()) * grad
    second = beta2.item() * second + (1 - beta2.item()) * np.square(grad)
    if amsgrad and peak is not None:
        peak = np.maximum(peak, second)
    correction = math.sqrt(1 - power2.item())
    move = first / (np.sqrt(peak if amsgrad and peak is not None else second) + epsilon.item() * correction)
    move *= step * correction / (1 - power1.item())
    param = (param * (1 - step * lr_ratio * coeff) if with_decay else param) - move
    if not use_global_beta_pow:
        power1, power2 = power1 * beta1.item(), power2 * beta2.item()
    return param, first, second, peak, power1, power2, param if multi_precision else master


_define("sgd_", _sgd, {0: 0, 1: 3}, shaped={0, 2, 3})
_define("momentum_", _momentum, {0: 0, 1: 2, 2: 4}, shaped={0, 1, 2, 4})
for _name in ("adam_", "adamw_"):
    _define(_name, _adam, dict(enumerate((0, 3, 4, 5, 6, 7, 8))), shaped={0, 1, 3, 4, 5, 8})
