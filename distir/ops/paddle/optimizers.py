"""Optimizer steps. Their state is split as the weight is, and only Lamb's norms join the shards."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from distir.dtypes import Array
from distir.layout import Tensor
from distir.ops.domains import FRACTION, RATE, SCALE, Domain
from distir.ops.kernel_helpers import batches
from distir.ops.paddle.in_place import OVERWRITES
from distir.ops.registry import amend, define
from distir.ops.rule import Call, Entry, Rule
from distir.ops.rule_helpers import RuleOf, dims_of, factors_in
from distir.ops.tracing import Term, apply, define_formula, together

Results = Sequence[Any]
ADAM_ATTRS = {"lazy_mode": False, "min_row_size_to_use_multithread": 1000}
"""What Paddle wants of every `adam_`, although it bears on sparse gradients alone."""


def _step_rule(name: str, shaped: Collection[int]) -> RuleOf:
    """`shaped` are the operands like the weight. Each result has the type of the operand that it replaces."""
    targets = OVERWRITES[f"pd_op.{name}"].values()

    def rule(call: Call) -> Rule:
        dims = dims_of(call.tensor(0).shape)
        tensors = [slot if isinstance(slot, Tensor) else None for slot in call.operands]
        entries: list[Entry] = [t and (dims if at in shaped else t.shape) for at, t in enumerate(tensors)]
        if odd := [t for at in shaped if (t := tensors[at]) and t.shape != call.tensor(0).shape]:
            raise ValueError(f"{odd[0]} is not the shape of the parameter, {call.tensor(0)}")
        return Rule(
            entries,
            [entries[at] for at in targets],
            reductions=dict.fromkeys(factors_in(dims)),
            dtypes=[tensor.dtype if (tensor := tensors[at]) else None for at in targets],
        )

    return rule


def _define(
    name: str, update: Callable[..., Results], shaped: Collection[int], skip: int | None = None, **parts: Any
) -> None:
    """Enter an elementwise step, whose operand `skip` can call it off.

    `update` neither takes that flag nor takes or gives the master weight, which is the op's last result.
    """
    targets = list(OVERWRITES[f"pd_op.{name}"].values())
    master = targets[-1]

    @functools.wraps(update)
    def kernel(
        *operands: Any, multi_precision: bool = False, writable: Collection[int] = (), **attrs: Any
    ) -> tuple[Any, ...]:
        if skip is not None and operands[skip] is not None and operands[skip].item():
            return tuple(operands[at] for at in targets)
        is_mastered = multi_precision and operands[master] is not None
        sources = {at: at for at in range(len(operands)) if at not in (master, skip)}
        sources[0] = master if is_mastered else 0
        given = {at: operands[source] for at, source in sources.items()}
        into = {at: given[at] for at, source in sources.items() if source in writable}
        results = _in_batches(functools.partial(update, **attrs), given, shaped, targets, into)
        return (*results, results[0] if is_mastered else operands[master])

    define(
        name,
        kernel,
        parts.pop("rule", _step_rule(name, shaped)),
        extra_attrs=("multi_precision", "writable"),
        operand_count=update.__code__.co_argcount + (1 if skip is None else 2),
        keeps_types=True,
        optimizer_state=[at for at in shaped if at in targets[1:]],
        **parts,
    )


def _in_batches(
    update: Callable[..., Results], operands: Mapping[int, Any], shaped: Collection[int], targets: list[int],
    into: Mapping[int, Array],
) -> Results:  # fmt: skip
    """Run an elementwise update on so few elements at a time that its temporaries stay in the cache.

    The operands in `into` may be overwritten with their results.
    """
    shape, size = operands[0].shape, operands[0].size
    if len(cuts := batches(size)) <= 1:
        return update(*operands.values())
    flat = {at: x.reshape(size) for at, x in operands.items() if at in shaped and x is not None}
    whole: dict[int, Array] = {}
    for cut in cuts:
        parts = update(*(flat[at][cut] if at in flat else x for at, x in operands.items()))
        for at, part in zip(targets, parts):
            if at in flat and part is not None:
                if at not in whole:
                    is_fit = at in into and into[at].flags.carray and into[at].dtype == part.dtype
                    whole[at] = into[at] if is_fit else np.empty(shape, part.dtype)
                whole[at].reshape(size)[cut] = part
    return [whole.get(at, part) for at, part in zip(targets, parts)]


def _averaged(average: Array, sample: Array, decay: float) -> Any:
    """An exponential moving average, one sample on."""
    average = decay * average
    average += (1 - decay) * sample
    return average


def _sgd(param: Array, rate: Array, grad: Array) -> Results:
    return (param - rate.item() * grad,)


def _momentum(
    param: Array, grad: Array, velocity: Array, rate: Array,
    *, mu: float, use_nesterov: bool = False, regularization_method: str = "",
    regularization_coeff: float = 0.0,
) -> Results:  # fmt: skip
    """As in Paddle's CPU kernel, `rescale_grad` has no effect."""
    if regularization_method == "l2_decay":
        grad = grad + regularization_coeff * param
    velocity = mu * velocity + grad
    return param - rate.item() * (grad + mu * velocity if use_nesterov else velocity), velocity


def _adam(
    param: Array, grad: Array, rate: Array, first: Array, second: Array, peak: Array | None, power1: Array,
    power2: Array, beta1: Array, beta2: Array, epsilon: Array,
    *, lr_ratio: float = 1.0, coeff: float = 0.01, with_decay: bool = False,
    use_global_beta_pow: bool = False, amsgrad: bool = False,
) -> Results:  # fmt: skip
    """Adam, and with `with_decay` AdamW. As in Paddle's CPU kernel, `lr_ratio` scales only the decay."""
    first, second = _averaged(first, grad, beta1.item()), _averaged(second, np.square(grad), beta2.item())
    if amsgrad and peak is not None:
        peak = np.maximum(peak, second)
    step, correction = rate.item(), np.sqrt(1 - power2.item()).item()
    move = first / (np.sqrt(peak if amsgrad and peak is not None else second) + epsilon.item() * correction)
    move *= np.divide(step * correction, 1 - power1.item()).item()
    param = (param * (1 - step * lr_ratio * coeff) if with_decay else param) - move
    if not use_global_beta_pow:
        power1, power2 = power1 * beta1.item(), power2 * beta2.item()
    return param, first, second, peak, power1, power2


def _adamax(
    param: Array, grad: Array, rate: Array, first: Array, peak: Array, power: Array,
    *, beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-8,
) -> Results:  # fmt: skip
    first, peak = _averaged(first, grad, beta1), np.maximum(np.abs(grad), beta2 * peak + epsilon)
    return param - (rate / (1 - power)).item() * (first / peak), first, peak


def _adagrad(param: Array, grad: Array, squares: Array, rate: Array, *, epsilon: float = 1e-6) -> Results:
    squares = squares + np.square(grad)
    return param - rate.item() * grad / (np.sqrt(squares) + epsilon), squares


def _adadelta(
    param: Array, grad: Array, grad_squares: Array, move_squares: Array, rate: Array,
    *, rho: float = 0.95, epsilon: float = 1e-6,
) -> Results:  # fmt: skip
    grad_squares = _averaged(grad_squares, np.square(grad), rho)
    move = np.sqrt((move_squares + epsilon) / (grad_squares + epsilon)) * grad
    return param - rate.item() * move, grad_squares, _averaged(move_squares, np.square(move), rho)


def _rmsprop(
    param: Array, squares: Array, grad: Array, velocity: Array, rate: Array, mean: Array,
    *, epsilon: float = 1e-10, decay: float = 0.9, momentum: float = 0.0, centered: bool = False,
) -> Results:  # fmt: skip
    squares = _averaged(squares, np.square(grad), decay)
    centre = _averaged(mean, grad, decay) if centered else None
    variance = squares if centre is None else squares - np.square(centre)
    velocity = momentum * velocity + rate.item() * grad / np.sqrt(variance + epsilon)
    return param - velocity, velocity, squares, centre


_RMSPROP_SHAPED, _MEAN_GRAD = {0, 1, 2, 3, 5, 6}, 3


def _rmsprop_overwrites(attrs: Mapping[str, Any]) -> Mapping[int, int]:
    """Unless it is centred, RMSProp leaves the mean gradient alone, and that result is a by-product."""
    pairs = OVERWRITES["pd_op.rmsprop_"].items()
    return {result: at for result, at in pairs if result != _MEAN_GRAD or attrs.get("centered")}


def _rmsprop_rule(call: Call) -> Rule:
    rule, written = _step_rule("rmsprop_", _RMSPROP_SHAPED)(call), _rmsprop_overwrites(call.attrs)
    return replace(rule, results=[dims if at in written else None for at, dims in enumerate(rule.results)])


def _collapsed(x: Array) -> Any:
    """One element in place of a tensor of equal ones. NAdam and RAdam keep their step's scalars in such."""
    return x.flat[0] if x.size and x.min() == x.max() else x


def _nadam(
    param: Array, grad: Array, rate: Array, decay_power: Array, power2: Array, product: Array, first: Array,
    second: Array,
    *, beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-8, momentum_decay: float = 0.004,
) -> Results:  # fmt: skip
    decay_power, power2 = _collapsed(decay_power) * 0.96, _collapsed(power2) * beta2
    fading = 0.5 * decay_power**momentum_decay
    mu, next_mu = beta1 * (1 - fading), beta1 * (1 - fading * math.pow(0.96, momentum_decay))
    product = _collapsed(product) * mu
    first, second = _averaged(first, grad, beta1), _averaged(second, np.square(grad), beta2)
    move = next_mu / (1 - product * next_mu) * first + (1 - mu) / (1 - product) * grad
    param = param - rate.item() * move / (np.sqrt(second / (1 - power2)) + epsilon)
    return param, *(np.full(param.shape, x) for x in (decay_power, power2, product)), first, second


def _radam(
    param: Array, grad: Array, rate: Array, power1: Array, power2: Array, rho: Array, first: Array,
    second: Array,
    *, beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-8,
) -> Results:  # fmt: skip
    # The length is a small difference of large numbers, so it needs Paddle's float32 attribute to the bit.
    decay = power2.dtype.type(np.float32(beta2))
    power1, power2 = _collapsed(power1) * beta1, _collapsed(power2) * decay
    rho = (_collapsed(rho) * (decay - power2) + power2) / (1 - power2)
    longest = 2 / (1 - decay) - 1
    length = longest - 2 * rho
    first, second = _averaged(first, grad, beta1), _averaged(second, np.square(grad), decay)
    move = rate.item() / (1 - power1) * first
    if np.any(is_tractable := length > 5):
        rectifier = np.sqrt((length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length))
        adapted = move * (rectifier * np.sqrt(1 - power2)) / (np.sqrt(second) + epsilon)
        move = adapted if np.all(is_tractable) else np.where(is_tractable, adapted, move)
    return param - move, *(np.full(param.shape, x) for x in (power1, power2, rho)), first, second


def _asgd(param: Array, grad: Array, rate: Array, total: Array, oldest: Array, count: Array) -> Results:
    total = total - oldest + grad
    return param - (rate / count).item() * total, total, grad


def _rprop(param: Array, grad: Array, last: Array, rates: Array, limits: Array, etas: Array) -> Results:
    (least, most), (shrink, grow) = limits.ravel().tolist(), etas.ravel().tolist()
    agreement = grad * last
    turned = agreement < 0
    factors = np.array([1, grow, shrink], rates.dtype).take((agreement > 0) + turned * np.uint8(2))
    rates, grad = np.clip(rates * factors, least, most), np.where(turned, 0, grad)
    return param - np.sign(grad) * rates, grad, rates


def norms(*tensors: Term) -> list[Term]:
    """The L2 norms of tensors. One collective completes them all."""
    squares = [apply("pd_op.squared_l2_norm", x.astype(x.dtype, copy=False)) for x in tensors]
    return [np.sqrt(square) for square in together(*squares)]


def _is_adaptive(weight_decay: float, always_adapt: bool) -> bool:
    return weight_decay > 0 or always_adapt


def _lamb(
    param: Term, grad: Term, rate: Term, first: Term, second: Term, power1: Term, power2: Term, master: Term,
    skip: Term,
    *, weight_decay: float = 0.01, beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-6,
    always_adapt: bool = False, multi_precision: bool = False,
) -> tuple[Term, ...]:  # fmt: skip
    """Lamb is SGD along Adam's step, at a rate that is scaled by the ratio of two norms."""
    weight = master if multi_precision and master is not None else param
    direction, first, second, _, power1, power2, _ = apply(
        "pd_op.adam_", np.zeros_like(weight), grad, np.zeros_like(rate) - 1, first, second, None, power1,
        power2, None, skip, float(beta1), float(beta2), float(epsilon),
        multi_precision=False, use_global_beta_pow=False, amsgrad=False, **ADAM_ATTRS,
    )  # fmt: skip
    if weight_decay:
        direction = direction + weight_decay * weight
    if _is_adaptive(weight_decay, always_adapt):
        size, length = norms(weight, direction)
        rate = rate * np.where(np.minimum(size, length) > 0, size / length, 1)
    if skip is not None:
        rate = np.where(skip, 0, rate)
    param, master = apply("pd_op.sgd_", param, rate, direction, master, multi_precision=multi_precision)
    return param, first, second, power1, power2, master


def _lamb_rule(call: Call) -> Rule:
    rule = _step_rule("lamb_", {0, 1, 3, 4, 7})(call)
    adapts = _is_adaptive(call.attrs.get("weight_decay", 0.01), call.attrs.get("always_adapt", False))
    return replace(rule, expanded=list(rule.reductions)) if adapts else rule


_define("sgd_", _sgd, {0, 2, 3})
_define("momentum_", _momentum, {0, 1, 2, 4})
for _name in ("adam_", "adamw_"):
    _define(_name, _adam, {0, 1, 3, 4, 5, 8}, skip=9)
_define("adamax_", _adamax, {0, 1, 3, 4, 6})
_define("adagrad_", _adagrad, {0, 1, 2, 4})
_define("adadelta_", _adadelta, {0, 1, 2, 3, 5})
_define("rmsprop_", _rmsprop, _RMSPROP_SHAPED, rule=_rmsprop_rule, overwrites=_rmsprop_overwrites)
_define("nadam_", _nadam, {0, 1, 3, 4, 5, 6, 7, 8})
_define("radam_", _radam, {0, 1, 3, 4, 5, 6, 7, 8})
_define("asgd_", _asgd, {0, 1, 3, 4, 6})
_define("rprop_", _rprop, {0, 1, 2, 3, 4})
define_formula("lamb_", _lamb, _lamb_rule, keeps_types=True, optimizer_state=(3, 4, 7))

amend("adadelta_", domain=Domain({2: FRACTION, 3: FRACTION, 4: RATE}))
amend("adagrad_", domain=Domain({2: FRACTION, 3: RATE}))
amend(
    "adam_ adamw_",
    domain=Domain({2: RATE, **dict.fromkeys((4, 5, 6, 7, 10, 11), FRACTION), 12: RATE}, skip_flag=9),
)
amend("adamax_", domain=Domain({2: RATE, 4: FRACTION, 5: FRACTION}))
amend("asgd_", domain=Domain({2: RATE, 5: SCALE}))
amend("lamb_", domain=Domain({2: RATE, **dict.fromkeys((4, 5, 6), FRACTION)}, skip_flag=8))
amend("momentum_ rprop_", domain=Domain({3: RATE}))
amend("nadam_", domain=Domain({2: RATE, **dict.fromkeys((3, 4, 5, 7), FRACTION)}))
amend("radam_", domain=Domain({2: RATE, 3: FRACTION, 4: (0.5, 0.5), 5: (1.0, 1.0), 7: FRACTION}))
amend("rmsprop_", domain=Domain({1: SCALE, 4: RATE, 5: (-0.5, 0.5)}))
amend("sgd_", domain=Domain({1: RATE}))
