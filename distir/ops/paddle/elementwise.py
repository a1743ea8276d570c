"""Ops that combine tensors element by element, broadcasting them."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from distir.dtypes import NARROW, Array
from distir.layout import DYNAMIC, Shape
from distir.ops.domains import FRACTION, SCALE, Domain
from distir.ops.kernel_helpers import conjugate, converted, limits_of, unbroadcast
from distir.ops.paddle.unary import integer_power, leaky
from distir.ops.registry import amend, define
from distir.ops.rule import Call, Rule
from distir.ops.rule_helpers import (
    CUT_LIMITS,
    HUGE,
    RuleOf,
    amended,
    broadcast,
    common_shape,
    dims_of,
    elementwise,
    fold_integers,
    gradient_rule,
    known,
    moving,
    promoting,
    retyped,
    summing,
)
from distir.planning.pending import SHORT_RANGE

_PLAIN = elementwise()
_FIRST = elementwise(1)
_ADDITIVE = elementwise(linear=[{0, 1}])
_TEST = elementwise(2, dtype="bool")


def _gradient(name: str, partials: Callable[..., Any], operands: str = "x0 x1 g0", **fields: Any) -> None:
    """The gradient op of a binary op. `partials` gives both gradients in the shape of the result."""

    def kernel(x: Array, y: Array, *rest: Array, unused: Collection[int] = ()) -> tuple[Any, ...]:
        pairs = enumerate(zip(partials(x, y, *rest), (x, y)))
        return tuple(None if at in unused else unbroadcast(grad, of.shape) for at, (grad, of) in pairs)

    define(f"{name}_grad", kernel, gradient_rule(_PLAIN, operands, "x0 x1", **fields))


def _divide_rule(call: Call) -> Rule:
    x, divisors = call.tensor(0), known(call, 1)
    passes = x.is_float and divisors is not None and all(abs(n) * HUGE > 1 for n in divisors)
    return replace(promoting(_PLAIN)(call), linear=summing(x, {0}) if passes else ())


def _divide_partials(x: Array, y: Array, out: Array | None, dout: Array) -> tuple[Array, Array]:
    dx = dout / conjugate(y)
    return dx, -dx * conjugate(x / y if out is None else out)


def _dividing(divide: Callable[[Array, Array], Any]) -> Callable[[Array, Array], Any]:
    """A kernel that refuses an integer divisor of 0, for which NumPy gives 0."""

    def kernel(x: Array, y: Array) -> Any:
        result = np.asarray(divide(x, y))
        if result.dtype.kind in "iu" and result.size and not y.all():
            raise ValueError("integer division by zero")
        return result

    return kernel


def _remainder_partials(x: Array, y: Array, dout: Array) -> tuple[Array, Array]:
    """Paddle rounds the quotient before it takes the floor."""
    return dout, -dout * (np.floor(x / y) if x.dtype.kind == "f" else x // y)


def _trunc_divide(x: Array, y: Array) -> Any:
    return np.trunc(x / y) if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


def _power(x: Array, y: Array) -> Any:
    return x**y if np.result_type(x, y).kind in "fc" else integer_power(x, y)


def _power_partials(x: Array, y: Array, dout: Array) -> tuple[Array, Array]:
    by_x = np.where(y == 0, 0, y * _power(x, y - 1))
    by_y = np.where((x == 0) & (y >= 0), 0, _power(x, y) * np.log(x))
    return dout * conjugate(by_x), dout * conjugate(by_y)


def _shared(wins: np.ufunc) -> Callable[..., Any]:
    """A tie gives each operand half."""
    return lambda x, y, dout: [np.where(x == y, dout / 2, dout * wins(*pair)) for pair in ((x, y), (y, x))]


def _chosen(first: Array, dout: Array) -> tuple[Array, Array]:
    return np.where(first, dout, 0), np.where(first, 0, dout)


def _extremum_rule(kind: str) -> RuleOf:
    return amended(_PLAIN, linear=[(kind, {0, 1})])


define("add", np.add, _ADDITIVE, fold=fold_integers)
define("subtract", np.subtract, _ADDITIVE, fold=fold_integers)
define("multiply", np.multiply, elementwise(linear=[{0}, {1}], multipliers={0, 1}), fold=fold_integers)
define("divide", np.true_divide, _divide_rule)
define("floor_divide", _dividing(np.floor_divide), _PLAIN, fold=fold_integers)
define("trunc_divide", _dividing(_trunc_divide), _PLAIN)
define("remainder", _dividing(np.remainder), _PLAIN, fold=fold_integers)
define("elementwise_pow", _power, _PLAIN)
define("maximum", np.maximum, _extremum_rule("max"))
define("minimum", np.minimum, _extremum_rule("min"))
define("fmax", np.fmax, _PLAIN)
define("fmin", np.fmin, _PLAIN)
define("atan2", np.arctan2, promoting(_PLAIN))
define("copysign", np.copysign, promoting(_PLAIN))
define("nextafter", np.nextafter, _PLAIN)
define("heaviside", lambda x, y: np.where(x == 0, y, x > 0), _PLAIN)
define(
    "complex",
    lambda x, y: np.stack(np.broadcast_arrays(x, y), -1).view(np.result_type(x, np.complex64))[..., 0],
    retyped(_ADDITIVE, lambda call: "complex128" if call.tensor(0).dtype == "float64" else "complex64"),
)
for _name in ("bitwise_and", "bitwise_or", "bitwise_xor"):
    define(_name, getattr(np, _name), _PLAIN)
for _name in (
    "equal",
    "not_equal",
    "less_equal",
    "greater_equal",
    "logical_and",
    "logical_or",
    "logical_xor",
):
    define(_name, getattr(np, _name), _TEST)
define("less_than", np.less, _TEST)
define("greater_than", np.greater, _TEST)
define(
    "isclose",
    lambda x, y, rtol, atol, *, equal_nan: np.isclose(x, y, rtol.item(), atol.item(), equal_nan),
    _TEST,
)

_gradient("add", lambda x, y, dout: (dout, dout), multipliers=())
_gradient("subtract", lambda x, y, dout: (dout, -dout), multipliers=())
_gradient("multiply", lambda x, y, dout: (dout * conjugate(y), dout * conjugate(x)))
_gradient("divide", _divide_partials, "x0 x1 y0 g0", linear=())
_gradient("remainder", _remainder_partials, linear=())
_gradient("elementwise_pow", _power_partials, linear=())
_gradient("maximum", _shared(np.greater), linear=())
_gradient("minimum", _shared(np.less), linear=())
_gradient("fmax", lambda x, y, dout: _chosen((x >= y) | np.isnan(y), dout), multipliers=())
_gradient("fmin", lambda x, y, dout: _chosen((x <= y) | np.isnan(y), dout), multipliers=())
_gradient("atan2", lambda x, y, dout: (dout * y / (x * x + y * y), -dout * x / (x * x + y * y)), linear=())
_gradient("heaviside", lambda x, y, dout: (np.zeros_like(dout), dout * (x == 0)))


def _add_n_rule(call: Call) -> Rule:
    terms = call.tensors(0)
    dims = dims_of(common_shape([term.shape for term in terms]))
    return Rule([dims], [dims], linear=summing(terms[0], {0}))


def _scale(x: Array, scale: Array, *, bias: float = 0.0, bias_after_scale: bool = True) -> Any:
    """Paddle casts both numbers to the type of `x`, so integers stay exact."""
    factor, offset = scale.reshape(()).astype(x.dtype), np.asarray(bias).astype(x.dtype)
    if not offset:
        return x * factor
    return x * factor + offset if bias_after_scale else (x + offset) * factor


def _scale_rule(call: Call) -> Rule:
    linear = () if call.attrs.get("bias") else summing(call.tensor(0), {0})
    return replace(_FIRST(call), linear=linear, multipliers={1})


def _cast_rule(call: Call) -> Rule:
    x, dtype = call.tensor(0), call.attrs["dtype"]
    widens = (x.dtype in NARROW and dtype == "float32") or ("float" in x.dtype and dtype == "float64")
    linear = moving(x) if dtype == x.dtype else summing(x, {0}) if widens else ()
    return replace(_FIRST(call), linear=linear, dtypes=[dtype])


def _cast_bounded(call: Call) -> bool | set[int]:
    """A cast keeps a bound, unless the new type has too short a range for it."""
    is_small = call.tensor(0).dtype in ("bool", "int8", "uint8")
    return is_small or (call.attrs["dtype"] not in SHORT_RANGE and {0})


def _bound(bound: Array, x: Array) -> Any:
    """A bound of clip, which Paddle keeps as a float even for integers. It fills in the type's limit."""
    least, greatest = limits_of(x.dtype)
    if (cut := CUT_LIMITS.get(x.dtype.name)) and abs(bound) == bound.dtype.type(cut):
        return x.dtype.type(greatest if bound > 0 else least)
    return x.dtype.type(min(max(bound.item(), least), greatest))


def _clip(x: Array, low: Array, high: Array) -> Any:
    least, greatest = _bound(low, x), _bound(high, x)
    if least > greatest:
        raise ValueError(f"the lower bound {least} is above the upper bound {greatest}")
    return np.clip(x, least, greatest)


def _clip_grad(x: Array, dout: Array, low: Array, high: Array) -> Any:
    return np.where((x >= _bound(low, x)) & (x <= _bound(high, x)), dout, 0)


define("add_n", lambda terms: reduce(np.add, terms), _add_n_rule)
define("scale", _scale, _scale_rule, fold=fold_integers)
define("cast", lambda x, *, dtype: converted(x, dtype), _cast_rule, fold=fold_integers, bounded=_cast_bounded)
define("clip", _clip, _FIRST, bounded={1, 2}, open_ended=True)
define("clip_grad", _clip_grad, elementwise(2, linear=[{1}]))


def _unbroadcast_all(grads: Sequence[Array], operands: Sequence[Array]) -> tuple[Array, ...]:
    return tuple(unbroadcast(grad, operand.shape) for grad, operand in zip(grads, operands))


def _masked_fill_rule(call: Call) -> Rule:
    return replace(_PLAIN(call), linear=summing(call.tensor(0), {0} if known(call, 2) == (0,) else {0, 2}))


_WHERE = retyped(elementwise(linear=[{1, 2}]), lambda call: call.tensor(1).dtype)
define("where", lambda condition, x, y: np.where(condition, x, y), _WHERE)
define(
    "where_grad",
    lambda condition, x, y, dout: _unbroadcast_all(_chosen(condition, dout), (x, y)),
    gradient_rule(_WHERE, "x0 x1 x2 g0", "x1 x2"),
)
define("masked_fill", lambda x, mask, value: np.where(mask, value.astype(x.dtype), x), _masked_fill_rule)
define(
    "masked_fill_grad",
    lambda x, mask, value, dout: _unbroadcast_all(_chosen(~mask, dout), (x, value)),
    gradient_rule(_PLAIN, "x0 x1 x2 g0", "x0 x2", multipliers=()),
)
define("lerp", lambda x, y, weight: x + weight * (y - x), amended(_ADDITIVE, multipliers={2}))
define(
    "lerp_grad",
    lambda x, y, weight, _, dout: _unbroadcast_all((dout * (1 - weight), dout * weight), (x, y)),
    gradient_rule(_PLAIN, "x0 x1 x2 y0 g0", "x0 x1"),
)


def _slope_shape(x: Shape, alpha: Shape, data_format: str, mode: str) -> Shape:
    """The shape in which prelu's slopes broadcast against its input."""
    if mode == "channel":  # Paddle reads the slopes in order, whatever their shape
        channels = DYNAMIC if DYNAMIC in alpha else math.prod(alpha)
        return (channels, *[1] * (len(x) - 2)) if data_format.startswith("NC") else (channels,)
    return () if mode == "all" else alpha


def _prelu(x: Array, alpha: Array, *, data_format: str, mode: str) -> Any:
    return leaky(x, alpha.reshape(_slope_shape(x.shape, alpha.shape, data_format, mode)))


def _prelu_grad(x: Array, alpha: Array, dout: Array, *, data_format: str, mode: str) -> tuple[Array, Array]:
    shape = _slope_shape(x.shape, alpha.shape, data_format, mode)
    dalpha = unbroadcast(np.where(x > 0, 0, x * dout), shape)
    return np.where(x > 0, dout, dout * alpha.reshape(shape)), dalpha.reshape(alpha.shape)


def _prelu_rule(call: Call) -> Rule:
    x, alpha = call.tensor(0).shape, call.tensor(1).shape
    shape = _slope_shape(x, alpha, call.attrs["data_format"], call.attrs["mode"])
    (dims, slopes), result = broadcast(x, shape)
    if call.attrs["mode"] == "channel":
        if sum(n != 1 for n in alpha) > 1:
            raise ValueError(f"the slopes of the channels must form a vector, not {call.tensor(1)}")
        slopes = tuple(1 if n == 1 else slopes[0] for n in alpha)
    return Rule([dims, slopes or None], [result])


define("prelu", _prelu, _prelu_rule)
define("prelu_grad", _prelu_grad, gradient_rule(_prelu_rule, "x0 x1 g0", "x0 x1"))

amend("add_grad subtract_grad", shape_only=(0, 1))
amend("multiply_grad", reads={0: (1, 2), 1: (0, 2)})
amend("divide_grad", reads={0: (1, 3), 1: (0, 1, 2, 3)})
amend("where_grad", shape_only=(1, 2))
amend("cast", moves_sizes=True)
amend("floor_divide multiply scale", multiplies_sizes=True)
amend("cast", domain=Domain(passes_on=True))
amend("elementwise_pow", domain=Domain({0: FRACTION}))
amend("divide", domain=Domain({1: SCALE}))
